"""Presets and sweeps, installed as `dsn_cli.experiments`."""
