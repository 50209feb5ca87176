"""Continue a run or a sweep from its checkpoints, in the same MLflow runs.

A sweep skips its finished jobs. A finished run continues if it is given more epochs.

examples:
  dsn resume outputs/2030-01-01/12-00-00-a1b2c3
  dsn resume RUN train.epochs=100
  dsn resume SWEEP hydra.launcher.n_jobs=4
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn resume` to `parser`."""
    parser.add_argument(
        "directory", metavar="RUN_OR_SWEEP", help="the directory that `dsn train` printed"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="train.epochs, train.checkpoint_seconds, device, threads, the path of moved data, "
        "or a sweep's launcher settings",
    )


def main(args: argparse.Namespace) -> int:
    """Run `dsn resume` and return the exit code."""
    from dsn_cli.cli.single_run import print_outcome, train_run
    from dsn_cli.compose.overrides import parse_override
    from dsn_cli.runs.sweep_directory import SweepDirectory, open_run_or_sweep
    from dsn_cli.sweeps.resume import prepare_run_resume, resume_sweep
    from dsn_cli.tracking.stores import resolve_store_uri

    directory = open_run_or_sweep(args.directory)
    overrides = list(map(parse_override, args.overrides))
    if isinstance(directory, SweepDirectory):
        return resume_sweep(directory, overrides)
    with prepare_run_resume(directory, overrides) as config:
        if config is not None:
            return train_run(config, resolve_store_uri(directory), lambda: directory, directory)
    print("The run has finished. To continue, give it more epochs with train.epochs=N.")
    return print_outcome(directory)
