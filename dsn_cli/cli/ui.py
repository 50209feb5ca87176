"""Start the MLflow UI on this machine's loopback address, for the working directory's runs."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn ui` to `parser`."""
    parser.add_argument("--port", type=int, help="default: 5000, or any free port")


def main(args: argparse.Namespace) -> int:
    """Run `dsn ui` and return the exit code."""
    from dsn_cli.tracking.stores import resolve_store_uri
    from dsn_cli.tracking.ui import show_runs

    show_runs(resolve_store_uri(), args.port)
    return 0
