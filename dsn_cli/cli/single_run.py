"""Trains one new or resumed run in the current process."""

import sys
import threading
from collections.abc import Callable
from importlib import import_module

from dsn_cli.config import Config
from dsn_cli.data.messages import format_count
from dsn_cli.errors import EXIT_INTERRUPTED
from dsn_cli.formatting import quote_path
from dsn_cli.reporting.console import print_results
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.signals import handle_stop_signals
from dsn_cli.tracking.tracker import Tracker


def train_run(
    config: Config,
    store_uri: str,
    open_directory: Callable[[], RunDirectory],
    run: RunDirectory | None = None,
) -> int:
    """Train one run while syncing it to MLflow, and return the exit code.

    Args:
        store_uri: the MLflow tracking URI.
        open_directory: creates or opens the run directory. It is called only after the data, the
            model and the store have been validated.
        run: the existing directory of a run that is resumed.
    """
    stop_event = threading.Event()
    with Tracker(store_uri, config.tracking.experiment) as tracker:
        import torch

        from dsn_cli.reporting.progress import show_progress
        from dsn_cli.runs.job import Job
        from dsn_cli.runs.stored_data import load_run_raw_data

        job = Job(config, load_run_raw_data(config, run), torch.get_num_threads(), run=run)
        # Creating a new store takes longer than the steps above, so use the time.
        notes = job.notes  # traces the network
        if config.tracking.plots:
            import_module("dsn_cli.reporting.run_plots")
        tracker.wait_until_open()
        run = open_directory()
        with run.acquire_lock(), handle_stop_signals(stop_event.set):
            job.attach_run(run)
            if archive_directory := run.reopen():
                print(
                    "The earlier model, with its certificates and exports, "
                    f"is now in {archive_directory}"
                )
            run.write_config(config)
            tracker.start_sync(run.path)
            split_sizes = ", ".join(
                f"{len(rows):,} {name}" for name, rows in job.dataset.rows.items()
            )
            threads_text = format_count(job.session.thread_count, "thread")
            unit = "rows" if len(job.dataset.interface.input_shape) < 3 else "images"
            heading = (
                f"{config.data.name}: {split_sizes} {unit}; {job.trainer.device}, {threads_text}"
            )
            print(f"Run: {run.path}", heading, *notes, sep="\n", flush=True)
            with show_progress() as progress_callback:
                job.execute_run(run, stop_event.is_set, [progress_callback])
    return print_outcome(run)


def print_outcome(run: RunDirectory) -> int:
    """Print the outcome of an ended run and the suggested commands, and return the exit code."""
    summary, quoted_path = run.read_summary(), quote_path(run.path)
    assert summary is not None
    if summary["status"] == "failed":
        print(f"dsn: the run in {quoted_path} failed. {summary['error']}", file=sys.stderr)
        return 1
    if summary["status"] == "interrupted":
        print(f"Interrupted, with a checkpoint. Continue with: dsn resume {quoted_path}")
        return EXIT_INTERRUPTED
    print_results(summary["metrics"], run.read_config())
    print(
        f"\nSaved in {run.path}\nNext: dsn ui\n"
        f"      dsn inspect {quoted_path}\n      dsn certify {quoted_path}"
    )
    return 0
