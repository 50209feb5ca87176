"""Overrides for small runs, and helpers that interrupt, resume and compare runs."""

import itertools

import torch

from dsn_cli import load
from dsn_cli.runs.job import Job
from dsn_cli.runs.stored_data import load_run_raw_data

QUICK_OVERRIDES = (
    "data=wine",
    "model.hidden=[6]",
    "train.epochs=5",
    "tracking.plots=false",
    "device=cpu",
)
SMALL_OVERRIDES = ("data=s_shape", "model.hidden=[4,4]", "train.lr=0.03", "train.epochs=20")
# Trains for several seconds, so that a signal can arrive during the run.
LONG_OVERRIDES = (
    *SMALL_OVERRIDES[:3], "train.batch_size=10", "train.epochs=160", "train.log_every=20",
    "tracking.plots=false", "device=cpu",
)  # fmt: skip


def stop_after_steps(step_count):
    """Return a `should_stop` function that is true from its call number `step_count` on."""
    counter = itertools.count(1)
    return lambda: next(counter) >= step_count


def resume_run(run, should_stop=lambda: False):
    """Resume `run` in this process, without MLflow."""
    job = Job(run.read_config(), load_run_raw_data(run.read_config(), run), 1, run=run)
    job.attach_run(run)
    job.execute_run(run, should_stop)


def assert_same_run(run, expected_run):
    """Assert that both runs have bitwise equal models, metrics and knot counts."""
    torch.testing.assert_close(
        load(run.path).state_dict(), load(expected_run.path).state_dict(), rtol=0, atol=0
    )
    actual_rows, expected_rows = (
        [row | {"time": 0} for row in directory.read_rows("metrics.csv")]
        for directory in (run, expected_run)
    )
    assert actual_rows == expected_rows
    assert run.read_rows("knots.csv") == expected_run.read_rows("knots.csv")
