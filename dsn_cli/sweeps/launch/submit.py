"""Submission of workers through submitit, to Slurm or to local processes."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.launch.settings import LauncherSettings, get_launcher_name
from dsn_cli.sweeps.launch.worker import Worker

if TYPE_CHECKING:
    import submitit


@contextmanager
def block_sigint() -> Iterator[None]:
    """Block SIGINT within the context, so that child processes inherit the blocked signal.

    This process receives a pending SIGINT on exit, and is responsible for stopping its children.
    """
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def get_log_directory(sweep: SweepDirectory) -> Path:
    """Return submitit's log directory template, in which `%j` stands for the job ID."""
    return sweep.path.absolute() / ".submitit" / "%j"


def submit_workers(workers: Sequence[Worker], settings: LauncherSettings) -> list[submitit.Job]:
    """Submit `workers` as one job array, and return their submitit jobs in the same order."""
    import submitit

    common_keys = {field.name for field in fields(BaseQueueConf)}
    options = {
        key if key in common_keys else f"slurm_{key}": value
        for key, value in settings.items()
        if key not in ("_target_", "submitit_folder", "max_num_timeout")
    }
    executor = submitit.AutoExecutor(
        get_log_directory(workers[0].sweep),
        cluster=get_launcher_name(settings).removeprefix("submitit_"),
    )
    executor.update_parameters(**options)
    with block_sigint():
        return executor.submit_array(workers)
