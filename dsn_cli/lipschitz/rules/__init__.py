"""Rules: for each layer type, its function and an enclosure of its Jacobians."""
