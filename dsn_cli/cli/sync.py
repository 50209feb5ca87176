"""Upload a run or a sweep to MLflow: whatever a store is missing, or everything to a new store.

The store is MLFLOW_TRACKING_URI if it is set, else the mlflow.db that has the run, else the one in
the working directory.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn sync` to `parser`."""
    parser.add_argument(
        "directory", metavar="RUN_OR_SWEEP", help="the directory that `dsn train` printed"
    )


def main(args: argparse.Namespace) -> int:
    """Run `dsn sync` and return the exit code."""
    from dsn_cli.runs.sweep_directory import open_run_or_sweep
    from dsn_cli.tracking.stores import resolve_store_uri, strip_credentials

    directory = open_run_or_sweep(args.directory)
    from dsn_cli.tracking.sync import DELETED_MESSAGE, sync_directory

    uri = resolve_store_uri(directory)
    deleted_paths = sync_directory(uri, directory.path, force=True)
    for path in deleted_paths:
        print(path, DELETED_MESSAGE)
    if directory.path not in deleted_paths:
        print(f"{directory.path} is in {strip_credentials(uri)}")
    return 0
