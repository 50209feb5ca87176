"""Compare runs: write runs.csv, a table over seeds as Markdown and LaTeX, and the figures.

Pass any number of runs and sweeps. Only their directories are read, so a sweep may have been moved
or still be running. For a single run, the data is reloaded and the run's plots are regenerated.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from dsn_cli.cli.output_directory import add_force_argument, stage_outputs

if TYPE_CHECKING:
    from dsn_cli.runs.directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn report` to `parser`."""
    parser.add_argument(
        "directories",
        nargs="+",
        metavar="RUN_OR_SWEEP",
        help="directories that `dsn train` printed",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="default: RUN_OR_SWEEP/report, or ./report for several",
    )
    add_force_argument(parser)


def main(args: argparse.Namespace) -> int:
    """Run `dsn report` and return the exit code."""
    from dsn_cli.reporting.comparison import read_compared_runs
    from dsn_cli.reporting.sweep_report import generate_report, write_report
    from dsn_cli.reporting.sweep_table import read_runs
    from dsn_cli.runs.sweep_directory import SweepDirectory, open_run_or_sweep

    directories = list(map(open_run_or_sweep, args.directories))
    first_directory, *other_directories = directories
    if isinstance(first_directory, SweepDirectory) and not other_directories:
        runs = read_runs(first_directory)
    else:
        runs = read_compared_runs(directories)
    if args.out or other_directories:
        output_directory = (args.out or Path("report")).expanduser()
        with stage_outputs(output_directory, args.force) as staging_directory:
            write_report(runs, staging_directory)
        print(f"\nTables and figures: {output_directory}")
        return 0
    generate_report(runs, first_directory.path / "report")
    if not isinstance(first_directory, SweepDirectory):
        _regenerate_run_plots(first_directory)
    return 0


def _regenerate_run_plots(run: RunDirectory) -> None:
    from dsn_cli.reporting.run_plots import write_run_plots
    from dsn_cli.runs.stored_data import load_run_dataset

    with run.lock_model(run.get_model_stamp(), run.path):
        write_run_plots(run, run.load_network(), load_run_dataset(run))
    print(f"The run's plots, as PNG and PDF: {run.path / 'plots'}")
