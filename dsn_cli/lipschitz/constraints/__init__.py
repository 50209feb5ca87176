"""Constraints that guarantee a Lipschitz constant during training."""
