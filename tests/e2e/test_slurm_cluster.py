"""Sweeps on a real one-node Slurm cluster. Each training job takes seconds, so tests use few."""

import json
import os
import signal
from pathlib import Path

import pytest

from dsn_cli.cli.main import main
from dsn_cli.files import read_json
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.launch.slurm import run_on_slurm
from dsn_cli.sweeps.plan import make_plan
from tests.support.concurrency import run_with_scenario
from tests.support.runs import LONG_OVERRIDES, QUICK_OVERRIDES
from tests.support.slurm_cluster import get_host_address, get_unavailable_reason, run_cluster

pytestmark = pytest.mark.slow

SLURM_OVERRIDES = ("hydra/launcher=submitit_slurm", "hydra.sweep.dir=s")
ENDLESS_OVERRIDES = (
    *LONG_OVERRIDES,
    "train.epochs=100000",
    "train.checkpoint_seconds=0.2",
    "threads=1",
)
ONE_JOB_AT_A_TIME = "hydra.launcher.cpus_per_task=2"
SWEEP = SweepDirectory(Path("s"))


@pytest.fixture(scope="module")
def running_cluster():
    if reason := get_unavailable_reason():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with run_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, working_directory, monkeypatch):
    for name in list(os.environ):  # the tests themselves may run in a job of another cluster
        if name.startswith(("SLURM_", "SBATCH_", "SRUN_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(running_cluster.config_path))
    monkeypatch.setattr("dsn_cli.sweeps.launch.slurm._MIN_QUERY_SECONDS", 0.5)
    monkeypatch.setattr("dsn_cli.sweeps.launch.slurm._MAX_QUERY_SECONDS", 0.5)
    yield running_cluster
    print(running_cluster.read_logs())  # pytest shows this only on failure
    running_cluster.cancel_all_jobs()


def run_dsn(arguments, run_scenario):
    return run_with_scenario(lambda: main(arguments), run_scenario, SWEEP)


def read_job_ids():
    """Return the Slurm IDs in the order of the sweep's jobs, or [] before the submission."""
    job_ids = read_json(SWEEP.queue_path) if SWEEP.queue_path.exists() else {}
    return [job_ids[path] for path in sorted(job_ids)]


def read_statuses():
    return [run.read_status() for run in SWEEP.list_jobs()]


def read_process_id(run):
    return run.started_marker.exists() and int(run.started_marker.read_text() or 0)


def count_submissions():
    return len(list(Path("s/.submitit").glob("*/*_submission.sh")))


def test_search_completes_without_accounting_or_warnings(cluster, capfd, caplog, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")  # a default filter must not hide jobs
    assert (
        main(["train", *QUICK_OVERRIDES, "train.lr=0.01,0.02", "search.trials=2", *SLURM_OVERRIDES])
        == 0
    )
    assert read_statuses() == ["finished", "finished"]
    assert {run.read_config().train.lr for run in SWEEP.list_jobs()} == {0.01, 0.02}
    assert Path("s/report/table.md").exists()
    output = capfd.readouterr()
    assert "sacct" not in output.out + caplog.text
    assert output.err == ""


def test_killed_and_canceled_jobs_fail_and_suspended_job_finishes(cluster, wait_until):
    def run_scenario():
        killed_id, suspended_id, canceled_id = wait_until(read_job_ids)
        process_id = wait_until(lambda: read_process_id(SWEEP.get_job("0")))
        hosts = {address.rpartition(":")[0] for address in cluster.list_listening_addresses()}
        assert hosts == {get_host_address()}  # srun listens too
        os.kill(process_id, signal.SIGKILL)
        wait_until(SWEEP.get_job("1").started_marker.exists)
        cluster.run_command("scontrol", "hold", canceled_id)  # a suspension frees the CPUs
        cluster.run_command("scontrol", "suspend", suspended_id)
        wait_until(SWEEP.get_job("0").read_summary)
        assert read_statuses() == ["failed", "unfinished", "unfinished"]
        assert f"{killed_id} is FAILED" in SWEEP.get_job("0").read_summary()["error"]

        cluster.run_command("scancel", canceled_id)
        # This takes two queries, which also report SUSPENDED.
        wait_until(SWEEP.get_job("2").read_summary)
        assert f"{canceled_id} is CANCELLED" in SWEEP.get_job("2").read_summary()["error"]
        assert cluster.get_state(suspended_id) == "SUSPENDED"
        assert read_statuses() == ["failed", "unfinished", "failed"]
        cluster.run_command("scontrol", "resume", suspended_id)

    assert (
        run_dsn(
            ["train", "-m", *QUICK_OVERRIDES, "seed=0,1,2", *SLURM_OVERRIDES, ONE_JOB_AT_A_TIME],
            run_scenario,
        )
        == 1
    )
    assert read_statuses() == ["failed", "finished", "failed"]
    assert count_submissions() == 1


def test_preempted_job_is_requeued_and_resumes_from_its_checkpoint(cluster, wait_until):
    """With timeout_min=10, submitit's default handler treats every signal as a timeout."""
    run = SWEEP.get_job("0")

    def run_scenario():
        (job_id,) = wait_until(read_job_ids)
        first_row = wait_until(lambda: run.read_rows("metrics.csv"))[0]
        process_id = read_process_id(run)
        cluster.run_command("sbatch", "--partition=urgent", "--cpus-per-task=2", "--wrap=true")
        wait_until(lambda: read_process_id(run) not in (0, process_id) or run.read_summary())
        assert run.read_summary() is None
        assert "Restarts=1" in cluster.run_command("scontrol", "show", "job", job_id)
        row_count = len(run.read_rows("metrics.csv"))
        wait_until(lambda: len(run.read_rows("metrics.csv")) > row_count)
        # The row's `time` would differ after a restart from epoch 1.
        assert run.read_rows("metrics.csv")[0] == first_row
        os.kill(os.getpid(), signal.SIGINT)

    arguments = [
        "train",
        "-m",
        *ENDLESS_OVERRIDES,
        *SLURM_OVERRIDES,
        "hydra.launcher.timeout_min=10",
    ]
    assert run_dsn(arguments, run_scenario) == 130
    assert read_statuses() == ["interrupted"]


@pytest.mark.parametrize(
    ("settings", "reaches_limit"),
    [
        (["timeout_min=10"], False),
        (["timeout_min=60", "signal_delay_s=3540", "max_num_timeout=1"], True),
    ],
)
def test_warning_signal_counts_as_a_timeout_only_near_the_limit(
    settings, reaches_limit, cluster, wait_until
):
    run = SWEEP.get_job("0")

    def run_scenario():
        (job_id,) = wait_until(read_job_ids)
        process_id = wait_until(lambda: read_process_id(run))
        cluster.run_command("scancel", "--signal=USR2", job_id)
        wait_until(lambda: read_process_id(run) not in (0, process_id) or run.read_summary())
        assert run.read_summary() is None
        cluster.run_command("scancel", *["--signal=USR2"] * reaches_limit, job_id)

    overrides = [f"hydra.launcher.{setting}" for setting in settings]
    assert (
        run_dsn(["train", "-m", *ENDLESS_OVERRIDES, *SLURM_OVERRIDES, *overrides], run_scenario)
        == 1
    )
    expected = "max_num_timeout, which is 1" if reaches_limit else "is CANCELLED"
    assert expected in run.read_summary()["error"]


def test_resume_adopts_queued_jobs_and_sigint_cancels_them(cluster, wait_until, start_dsn):
    process = start_dsn(
        "train", "-m", *ENDLESS_OVERRIDES, "seed=0,1,2", *SLURM_OVERRIDES, ONE_JOB_AT_A_TIME
    )
    running_id, pending_id, canceled_id = wait_until(read_job_ids)
    process.kill()
    process.wait()
    cluster.run_command("scancel", canceled_id)
    wait_until(SWEEP.get_job("0").started_marker.exists)

    def run_scenario():
        wait_until(lambda: canceled_id not in read_job_ids())
        assert read_job_ids()[:2] == [running_id, pending_id]
        resubmitted_id = read_job_ids()[2]
        os.kill(os.getpid(), signal.SIGINT)
        wait_until(lambda: cluster.get_state(resubmitted_id) == "CANCELLED")

    assert run_dsn(["resume", "s"], run_scenario) == 130
    assert read_statuses() == ["interrupted", "unfinished", "unfinished"]
    assert count_submissions() == 2
    wait_until(lambda: not cluster.run_command("squeue", "--noheader"))
    assert cluster.get_state(running_id) == "COMPLETED"  # it checkpointed and exited normally
    assert not list(Path("s/.submitit", pending_id).glob("*.out"))


def test_large_sweep_splits_into_arrays_with_shared_parallelism_limit(cluster, wait_until):
    sweep = SweepDirectory(Path("s").absolute())
    runs = [sweep.get_job(str(index)) for index in range(1003)]
    launcher = make_plan([*SLURM_OVERRIDES, "hydra.launcher.array_parallelism=10"], True).launcher
    launcher["additional_parameters"] = {"hold": True}

    def list_queued_states():
        return cluster.run_command("squeue", "--noheader", "--array", "--format=%T").split()

    def run_scenario():
        wait_until(lambda: len(read_job_ids()) == 1003)
        assert list_queued_states() == ["PENDING"] * 1003
        sweep.stop_marker.touch()

    run_with_scenario(lambda: run_on_slurm(sweep, runs, launcher), run_scenario, sweep)
    assert list_queued_states() == []
    scripts = [path.read_text() for path in Path("s/.submitit").glob("*/*_submission.sh")]
    assert ["%5\n" in script for script in scripts] == [True, True]


def test_sbatch_error_is_reported_and_stored_commands_need_trust(cluster, capsys, monkeypatch):
    monkeypatch.setenv("DSN_TRUST", "0")
    settings = ["hydra.launcher.partition=absent", "hydra.launcher.setup=[module load mine]"]
    assert main(["train", "-m", *QUICK_OVERRIDES, *SLURM_OVERRIDES, *settings]) == 1
    assert "invalid partition" in capsys.readouterr().out
    assert main(["resume", "s"]) == 1  # this user's setup lines are trusted

    record = json.loads((path := Path("s/sweep.json")).read_text())
    for changes, message in (
        ({"setup": ["echo untrusted"]}, "--trust"),
        ({"additional_parameters": {"wrap": "echo untrusted"}}, "--trust"),
        ({"comment": "a\necho untrusted"}, "--trust"),
        ({"teardown": "echo untrusted"}, "no setting teardown"),
        ({"_target_": "untrusted.Launcher"}, "no launcher untrusted.Launcher"),
    ):
        path.write_text(json.dumps(record | {"launcher": record["launcher"] | changes}))
        assert main(["resume", "s"]) == 2
        assert message in capsys.readouterr().err
    changes = {
        "setup": ["echo untrusted", "exit 1"],
        "comment": "${oc.env:HOME}",
        "partition": "main",
    }
    path.write_text(json.dumps(record | {"launcher": record["launcher"] | changes}))
    assert main(["resume", "s", "--trust"]) == 1
    (script,) = (path.read_text() for path in Path("s/.submitit").glob("*/*_submission.sh"))
    assert "\necho untrusted\n" in script
    assert "--comment='${oc.env:HOME}'" in script
