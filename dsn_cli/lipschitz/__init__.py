"""Lipschitz bounds and certificates."""
