"""Tests that MLflow's durations exclude the pause before resuming, with a shifted clock."""

import time

import pytest

from dsn_cli.cli.main import main
from dsn_cli.files import write_json
from dsn_cli.runs.sweep_directory import SweepDirectory
from tests.support.mlflow_store import get_stored_run
from tests.support.runs import QUICK_OVERRIDES, resume_run, stop_after_steps

DAY_SECONDS, TRAIN_SECONDS = 86_400, 3_600
TOLERANCE_SECONDS = 900  # for the time that really passes


@pytest.fixture
def advance_clock(monkeypatch):
    def add_offset(seconds):
        get_time = time.time
        monkeypatch.setattr(time, "time", lambda: get_time() + seconds)

    return add_offset


def get_duration_seconds(client, directory):
    assert main(["sync", str(directory.path)]) == 0
    info = get_stored_run(client, directory).info
    return (info.end_time - info.start_time) / 1000


@pytest.mark.parametrize("is_released", [False, True])
def test_run_duration_excludes_pauses(is_released, mlflow_client, train_run, advance_clock):
    run = train_run(*QUICK_OVERRIDES, should_stop=stop_after_steps(3))
    if is_released:
        record = {key: value for key, value in run.read_record().items() if key != "saved"}
        write_json(run.path / "run.json", record)
    advance_clock(DAY_SECONDS)
    resume_run(run, should_stop=lambda: advance_clock(TRAIN_SECONDS) or True)
    (run.path / "summary.json").unlink()  # as after SIGKILL
    advance_clock(DAY_SECONDS)
    resume_run(run)
    duration_seconds = get_duration_seconds(mlflow_client, run)
    assert TRAIN_SECONDS < duration_seconds < TRAIN_SECONDS + TOLERANCE_SECONDS
    metrics = get_stored_run(mlflow_client, run).data.metrics
    assert metrics["time/train_seconds"] == pytest.approx(duration_seconds, abs=0.01)


def test_sweep_duration_excludes_pause(mlflow_client, working_directory, advance_clock):
    sweep = SweepDirectory(working_directory / "sweep")
    sweep.initialize_record({"name": "sweep", "experiment": "dsn", "jobs": {}})
    advance_clock(TRAIN_SECONDS)
    sweep.write_summary("interrupted", {})
    advance_clock(DAY_SECONDS)
    sweep.reopen()
    sweep.write_summary("finished", {})
    duration_seconds = get_duration_seconds(mlflow_client, sweep)
    assert duration_seconds == pytest.approx(TRAIN_SECONDS, abs=TOLERANCE_SECONDS)
