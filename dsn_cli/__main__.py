"""Entry point of `python -m dsn_cli`, which is equivalent to `dsn`."""

from dsn_cli.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
