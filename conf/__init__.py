"""Hydra's primary config, installed as `dsn_cli.conf`."""
