"""Trains a run as `dsn train` does, but on one thread and without MLflow or plots."""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from dsn_cli.networks.network import Network
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.job import Job
from dsn_cli.runs.stored_data import load_run_raw_data
from dsn_cli.startup import tune_process
from dsn_cli.sweeps.plan import make_plan


class TrainingResult(NamedTuple):
    """The final metrics, trained network and duration of a run."""

    metrics: dict[str, float]
    network: Network
    seconds: float  # CPU time


def train_run(*overrides: str) -> TrainingResult:
    """Train in a temporary run directory, with the config that the Hydra `overrides` compose."""
    tune_process()
    config = make_plan(["tracking.plots=false", *overrides], False).jobs[0].config
    start = time.process_time()
    job = Job(config, load_run_raw_data(config), 1)
    with tempfile.TemporaryDirectory() as directory:
        run = RunDirectory.create(Path(directory), config, "benchmark", list(overrides))
        job.attach_run(run)
        job.execute_run(run, lambda: False)
        return TrainingResult(
            run.read_summary()["metrics"], run.load_network(), time.process_time() - start
        )
