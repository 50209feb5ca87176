"""Plots, tables and console output for runs and sweeps."""
