"""In-memory training: tuning, the training loop and the full-batch refinement."""
