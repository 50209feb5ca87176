"""Spline activations and related torch modules, and the paper form with its norms."""
