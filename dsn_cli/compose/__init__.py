"""Composition of a validated `Config` from Hydra overrides, for single runs and sweeps."""
