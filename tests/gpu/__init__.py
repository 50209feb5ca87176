"""Tests for a GPU. They need only torch, Triton, NumPy and pytest."""
