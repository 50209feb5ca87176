"""Fused CPU and GPU kernels for the spline op and the optimizer, with a torch reference."""
