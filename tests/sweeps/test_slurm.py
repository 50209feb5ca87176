"""Job states and controller failures that the one-node test cluster cannot produce on demand."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from dsn_cli.files import write_json
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.launch import slurm
from dsn_cli.sweeps.launch.slurm_commands import SlurmCommandError, query_job_states

SETTINGS = {
    "array_parallelism": 2,
    "additional_parameters": {},
    "signal_delay_s": 120,
    "max_num_timeout": 0,
}
OUTAGE = SlurmCommandError("squeue failed: Unable to contact slurm controller")


class FakeController:
    """A Slurm controller that replays `responses`, and then finishes the remaining jobs."""

    def __init__(self, sweep):
        self.sweep, self.runs = sweep, [sweep.get_job("0"), sweep.get_job("1")]
        self.responses, self.submitted_runs = [], []
        for run in self.runs:
            run.path.mkdir()

    def submit_workers(self, workers, _settings):
        self.submitted_runs += [worker.queue[0] for worker in workers]
        return [SimpleNamespace(job_id=f"1_{worker.queue[0].path.name}") for worker in workers]

    def query_job_states(self, _clusters):
        if not self.responses:
            for run in self.runs:
                if run.read_summary() is None:
                    run.write_summary("finished", {})
            return {}
        if (state := self.responses.pop(0)) is OUTAGE:
            raise OUTAGE
        return {"1_1": "RUNNING"} | ({"1_0": state} if state else {})

    def run_sweep(self, responses):
        """Run the sweep and return the job statuses.

        `responses` are the successive states of job 1_0, with None for an unknown job.
        """
        self.responses = list(responses)
        slurm.run_on_slurm(self.sweep, self.runs, SETTINGS)
        return [run.read_status() for run in self.runs]


@pytest.fixture
def controller(tmp_path, monkeypatch):
    controller = FakeController(SweepDirectory(tmp_path))
    monkeypatch.setattr(slurm, "submit_workers", controller.submit_workers)
    monkeypatch.setattr(slurm, "query_job_states", controller.query_job_states)
    for name in ("_FILE_POLL_SECONDS", "_MIN_QUERY_SECONDS", "_MAX_QUERY_SECONDS"):
        monkeypatch.setattr(slurm, name, 0)
    return controller


def write_queue_file(controller):
    job_ids = {str(run.path): f"1_{run.path.name}" for run in controller.runs}
    write_json(controller.sweep.queue_path, job_ids)


@pytest.mark.parametrize(
    "state", ["BOOT_FAIL", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"]
)
def test_terminal_state_fails_only_that_job(state, controller):
    controller.runs[0].started_marker.touch()
    assert controller.run_sweep(["RUNNING", state, None]) == ["failed", "finished"]
    assert f"1_0 is {state}" in controller.runs[0].read_summary()["error"]
    assert controller.submitted_runs == controller.runs


def test_purged_job_fails_without_affecting_others(controller):
    assert controller.run_sweep(["RUNNING", None, None]) == ["failed", "finished"]
    assert "no longer known" in controller.runs[0].read_summary()["error"]


@pytest.mark.parametrize(
    "states",
    [
        *([state] * 3 for state in ("REQUEUED", "REQUEUE_HOLD", "STOPPED", "CONFIGURING")),
        ["PREEMPTED", "PENDING", "RUNNING", "NODE_FAIL", "PENDING", None, "RUNNING"],
    ],
)
def test_job_that_may_run_again_does_not_fail(states, controller):
    assert controller.run_sweep(states) == ["finished", "finished"]


def test_controller_outage_fails_no_job_and_warns_once(controller, capsys):
    assert controller.run_sweep([OUTAGE] * 5 + ["RUNNING", OUTAGE]) == ["finished", "finished"]
    assert capsys.readouterr().err.count("Unable to contact") == 1


@pytest.mark.parametrize(("state", "submission_count"), [("SUSPENDED", 0), ("NODE_FAIL", 1)])
def test_resume_waits_for_controller_before_resubmitting(state, submission_count, controller):
    write_queue_file(controller)
    assert controller.run_sweep([OUTAGE, OUTAGE, state]) == ["finished", "finished"]
    assert controller.submitted_runs == controller.runs[:submission_count]


def test_stop_during_outage_keeps_queue_file(controller, monkeypatch):
    def cancel_jobs(*_):
        raise OUTAGE

    monkeypatch.setattr(slurm, "cancel_jobs", cancel_jobs)
    write_queue_file(controller)
    controller.sweep.stop_marker.touch()
    for responses in ([OUTAGE], ["PENDING", OUTAGE]):
        assert controller.run_sweep(responses) == ["unfinished", "unfinished"]
        assert controller.sweep.queue_path.exists()


@pytest.mark.slow
def test_squeue_receives_cluster_name_and_raises_on_failure(tmp_path, monkeypatch):
    script = Path(tmp_path, "squeue")
    script.write_text('#!/bin/sh\n[ "$SLURM_CLUSTERS" = other ] && echo "7_0|RUNNING"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert query_job_states("other") == {"7_0": "RUNNING"}
    with pytest.raises(SlurmCommandError, match="squeue failed"):
        query_job_states("absent")
