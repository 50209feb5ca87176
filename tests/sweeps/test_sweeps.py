"""Execution, interruption and worker allocation of sweeps on the local launchers."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dsn_cli.cli.main import main
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.launch import local
from dsn_cli.sweeps.launch.local import allocate_workers, plan_workers
from dsn_cli.sweeps.plan import make_plan
from tests.support.runs import LONG_OVERRIDES, QUICK_OVERRIDES, assert_same_run

CHECKPOINT_OVERRIDES = (*LONG_OVERRIDES, "train.checkpoint_seconds=0.05", "hydra.sweep.dir=s")


def read_process_id(run):
    return int(run.started_marker.read_text())


@pytest.mark.slow
def test_sweep_logs_parent_run_and_continues_after_failed_job(mlflow_client, train_run, capsys):
    sweep_overrides = ["train.lr=0.01,1e30", "reg.lambda=1e-4,1e-2"]
    assert (
        main(
            [
                "train",
                "-m",
                *QUICK_OVERRIDES,
                "train.optimizer=sgd",
                *sweep_overrides,
                "hydra.sweep.dir=s",
            ]
        )
        == 1
    )
    output, sweep = capsys.readouterr().out, SweepDirectory.open("s")
    assert [job.read_status() for job in sweep.list_jobs()] == ["finished"] * 2 + ["failed"] * 2
    assert "job 3 (train.lr=1e+30 reg.lambda=0.01) failed: The loss is not finite" in output
    single_run = train_run(
        *QUICK_OVERRIDES, "train.optimizer=sgd", "train.lr=0.01", "reg.lambda=1e-2"
    )
    assert_same_run(sweep.list_jobs()[1], single_run)

    parent = mlflow_client.get_run(sweep.read_summary()["mlflow_run_id"])
    query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    children = {
        run.info.run_name: run
        for run in mlflow_client.search_runs([parent.info.experiment_id], query)
    }
    assert len(children) == 4
    metrics = children["1: lr=0.01 λ=0.01"].data.metrics
    assert (metrics["hparam/lambda"], metrics["hparam/lambda_log10"]) == (0.01, -2)
    assert children["3: lr=1e+30 λ=0.01"].info.status == parent.info.status == "FAILED"
    report_paths = {
        artifact.path for artifact in mlflow_client.list_artifacts(parent.info.run_id, "report")
    }
    assert report_paths >= {"report/runs.csv", "report/table.tex", "report/lambda.pdf"}


@pytest.mark.parametrize(
    ("signal_number", "send_signal"), [(signal.SIGINT, os.killpg), (signal.SIGKILL, os.kill)]
)
@pytest.mark.slow
def test_stopped_sweep_resumes_after_move_and_skips_finished_jobs(
    signal_number, send_signal, mlflow_client, start_dsn, wait_until, uninterrupted_run
):
    process = start_dsn(
        "train", "-m", *CHECKPOINT_OVERRIDES, "seed=1,0,2", "hydra.launcher.n_jobs=1"
    )
    wait_until(lambda: RunDirectory(Path("s/1")).read_rows("metrics.csv"))
    send_signal(process.pid, signal_number)
    output = process.communicate(timeout=60)[0]  # returns when all workers have closed the pipe
    if signal_number == signal.SIGINT:
        assert process.returncode == 130
        assert "dsn resume s" in output
        assert "Traceback" not in output
        statuses = [job.read_status() for job in SweepDirectory.open("s").list_jobs()]
        assert statuses == ["finished", "interrupted", "unfinished"]
        shutil.move("s", "moved")
    sweep = SweepDirectory.open("moved" if signal_number == signal.SIGINT else "s")
    model_mtime = (sweep.path / "0/model.pt").stat().st_mtime_ns
    assert main(["resume", str(sweep.path), "hydra.launcher.n_jobs=2"]) == 0
    assert (sweep.path / "0/model.pt").stat().st_mtime_ns == model_mtime
    assert_same_run(sweep.list_jobs()[1], uninterrupted_run)
    assert [run.info.status for run in mlflow_client.search_runs(["1"])] == ["FINISHED"] * 4


@pytest.mark.slow
def test_sigterm_to_process_group_waits_for_checkpoints(mlflow_client, start_dsn, wait_until):
    process = start_dsn("train", "-m", *CHECKPOINT_OVERRIDES, "train.epochs=1000000", "seed=0")
    wait_until(lambda: RunDirectory(Path("s/0")).read_rows("metrics.csv"))
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130, output
    assert "[1/1]" in output
    assert [run.info.status for run in mlflow_client.search_runs(["1"])] == ["KILLED"] * 2


@pytest.mark.slow
def test_killed_worker_fails_only_its_current_job(working_directory, start_dsn, wait_until):
    process = start_dsn("train", "-m", *CHECKPOINT_OVERRIDES, "seed=0,1", "hydra.launcher.n_jobs=1")
    wait_until(lambda: RunDirectory(Path("s/0")).read_rows("metrics.csv"))
    os.kill(read_process_id(RunDirectory(Path("s/0"))), signal.SIGKILL)
    output = process.communicate()[0]
    assert process.returncode == 1, output
    assert [job.read_status() for job in SweepDirectory.open("s").list_jobs()] == [
        "failed",
        "finished",
    ]
    assert "Its process died" in output


@pytest.mark.slow
def test_submitit_requeues_preempted_job(mlflow_client, start_dsn, wait_until, uninterrupted_run):
    process = start_dsn("train", "-m", *CHECKPOINT_OVERRIDES, "hydra/launcher=submitit_local")
    run = RunDirectory(Path("s/0"))
    wait_until(lambda: run.read_rows("metrics.csv"))
    os.kill(read_process_id(run), signal.SIGUSR2)  # Slurm's signal before a preemption
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "requeue" in "".join(
        path.read_text().lower() for path in Path("s/.submitit").rglob("*.out")
    )
    assert_same_run(run, uninterrupted_run)
    assert mlflow_client.get_run(run.read_summary()["mlflow_run_id"]).info.status == "FINISHED"


@pytest.mark.slow
def test_submitit_local_inherits_visible_gpus_and_exits_with_parent(
    working_directory, start_dsn, wait_until
):
    Path("sitecustomize.py").write_text(
        "import atexit, os\n"
        "if 'SUBMITIT_LOCAL_JOB_ID' in os.environ:\n"
        "    atexit.register(lambda: os.mkdir('devices ' + os.environ['CUDA_VISIBLE_DEVICES']))"
    )
    arguments = (
        *LONG_OVERRIDES,
        "train.epochs=100000",
        "hydra.sweep.dir=a,b",
        "train.checkpoint_seconds=0",
    )
    environment = {"CUDA_VISIBLE_DEVICES": "2,3", "PYTHONPATH": str(working_directory)}
    process = start_dsn("train", "-m", *arguments, "hydra/launcher=submitit_local", **environment)
    wait_until(Path("a,b/0/checkpoint.pt").exists)
    process.kill()
    process.communicate(timeout=60)
    assert RunDirectory(Path("a,b/0")).read_status() == "interrupted"
    assert Path("devices 2,3").exists()


@pytest.mark.parametrize(
    ("sweep_overrides", "expected_gpu_indices"),
    [
        ("threads=1,4", [None] * 2),
        ("threads=4,1", [None] * 2),
        ("device=cpu,cuda", [0, 1, 2, *[None] * 5]),
        ("device=auto", [None] * 5),
        ("device=auto model=resnet train.batch_size=512", [0, 1, 2]),
        ("device=cuda:1", [0]),
    ],
)
def test_worker_pool_matches_job_devices_and_threads(
    sweep_overrides, expected_gpu_indices, tmp_path, monkeypatch
):
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr(local.shutil, "which", lambda name: name)
    plan = make_plan(["device=cpu", *sweep_overrides.split(), "seed=range(5)"], True)
    runs = [RunDirectory.create(tmp_path / job.path, job.config, "", []) for job in plan.jobs]
    workers = plan_workers(SweepDirectory(tmp_path), runs, plan.launcher)
    assert [worker.gpu_index for worker in workers] == expected_gpu_indices


@pytest.mark.parametrize("interrupt_count", [1, 2])
@pytest.mark.slow
def test_sweep_resumes_after_sigint_during_directory_creation(interrupt_count, working_directory):
    write_config = RunDirectory.write_config

    def write_config_with_sigint(run, config):
        for _ in range(interrupt_count * (run.path.name == "1")):
            signal.raise_signal(signal.SIGINT)
        write_config(run, config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunDirectory, "write_config", write_config_with_sigint)
        arguments = [*QUICK_OVERRIDES, "seed=range(3)", "hydra.sweep.dir=s", "hydra/launcher=basic"]
        assert main(["train", "-m", *arguments]) == 130
    assert main(["resume", "s"]) == 0
    jobs = SweepDirectory.open("s").list_jobs()
    assert [(job.read_config().seed, job.read_status()) for job in jobs] == [
        (seed, "finished") for seed in range(3)
    ]


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
@pytest.mark.slow
def test_sweep_trains_custom_models(launcher, working_directory):
    Path("mine.py").write_text(
        "from torch import nn\nfrom dsn_cli import Spline\n"
        "def build_narrow(shape, outputs, width):\n"
        "    first, last = nn.Linear(*shape, width), nn.Linear(width, outputs)\n"
        "    return nn.Sequential(first, Spline(width), last)\n"
        "def build_wide(shape, outputs, width):\n"
        "    return build_narrow(shape, outputs, 2 * width)\n"
    )
    sweep_overrides = [
        "model=custom",
        "model._target_=mine.build_narrow,mine.build_wide",
        "+model.width=3,4",
    ]
    launcher_overrides = ["hydra.sweep.dir=s", f"hydra/launcher={launcher}", "threads=2"]
    assert (
        main(
            [
                "train",
                "-m",
                "data=iris",
                "train.epochs=1",
                *QUICK_OVERRIDES[3:],
                *sweep_overrides,
                *launcher_overrides,
            ]
        )
        == 0
    )
    jobs = SweepDirectory.open("s").list_jobs()
    # The other four columns are the epoch and the three output neurons.
    assert [len(job.read_rows("knots.csv")[0]) - 4 for job in jobs] == [3, 4, 6, 8]


@pytest.mark.slow
def test_worker_does_not_import_mlflow():
    code = (
        "import sys, dsn_cli.sweeps.launch.worker, dsn_cli.runs.job; print('mlflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("job_count", "core_count", "gpu_count", "n_jobs", "threads_per_job", "expected"),
    [
        (30, 8, 0, -1, None, (8, 1)),
        (2, 8, 0, -1, None, (2, 4)),
        (30, 8, 0, -1, 4, (2, 4)),
        (30, 8, 0, -2, None, (7, 1)),
        (30, 16, 2, -1, None, (2, 8)),
        (30, 16, 2, 4, None, (4, 4)),
        (30, 1, 0, 3, None, (3, 1)),
    ],
)
def test_allocate_workers_divides_cores_and_gpus(
    job_count, core_count, gpu_count, n_jobs, threads_per_job, expected
):
    assert allocate_workers(job_count, core_count, gpu_count, n_jobs, threads_per_job) == expected
