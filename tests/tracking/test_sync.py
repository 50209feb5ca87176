"""Tests that MLflow converges to the run directory, with a SQLite store and a real server."""

import http.client
import http.server
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput

from dsn_cli.cli.main import main
from dsn_cli.files import read_json, write_json
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory, open_run_or_sweep
from dsn_cli.tracking import upload
from dsn_cli.tracking.stores import resolve_store_uri
from dsn_cli.tracking.sync import sync_directory
from tests.support.mlflow_store import (
    assert_synced,
    get_metric_points,
    get_stored_run,
    list_artifact_paths,
)

QUICK_OVERRIDES = ("data=iris", "model.hidden=[3]", "train.epochs=12", "reg.lambda=1e-2")
WINDOWS_UI_SCRIPT = (
    "import os, signal, sys; del signal.SIGHUP, os.killpg;"
    "from dsn_cli.cli.main import main; sys.exit(main(['ui']))"
)


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    """A proxy in front of the test's MLflow server that can inject faults.

    `server.inject_fault(method, path)` returns None to forward the request, an HTTP status to
    respond with, or 0 to close the connection.
    """

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content = self.server.inject_fault(self.command, self.path), b""
        if status is None:
            connection = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
            connection.request(self.command, self.path, body, dict(self.headers))
            with connection.getresponse() as response:
                status, content = response.status, response.read()
            connection.close()
        if status:
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, empty_store):
    """A proxy to a real `dsn ui` server, which must start and stop without POSIX-only APIs."""
    shutil.copy(empty_store, directory := tmp_path_factory.mktemp("server"))
    command = [sys.executable, "-c", WINDOWS_UI_SCRIPT]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as ui_process:
        try:
            link = next(line for line in ui_process.stdout if "http://" in line)
            port = int(re.search(r"127\.0\.0\.1:(\d+)/#/experiments/0/runs\?workflowType", link)[1])
            with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
                proxy.target_port = port
                threading.Thread(target=proxy.serve_forever, daemon=True).start()
                yield proxy
                proxy.shutdown()
        finally:
            ui_process.terminate()
    assert ui_process.returncode == 0
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port))


@pytest.fixture
def server_client(proxy, working_directory, monkeypatch):
    proxy.inject_fault = lambda method, path: None
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    return MlflowClient(resolve_store_uri())


@pytest.fixture(
    params=["mlflow_client", pytest.param("server_client", marks=pytest.mark.slow)],
    ids=["sqlite", "server"],
)
def store_client(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def trained_run(train_run):
    return train_run(*QUICK_OVERRIDES)


@pytest.fixture
def run(trained_run, working_directory):
    return RunDirectory(shutil.copytree(trained_run.path, working_directory / "r"))


@pytest.fixture
def sweep(trained_run, working_directory):
    """A sweep of three jobs that have logged their epochs and have no summary yet."""
    sweep = SweepDirectory(working_directory / "s")
    sweep.initialize_record(
        {
            "name": "s",
            "experiment": "dsn",
            "jobs": {str(index): {"seed": index} for index in range(3)},
        }
    )
    for job in sweep.list_jobs():
        shutil.copytree(trained_run.path, job.path, ignore=shutil.ignore_patterns("summary.json"))
    return sweep


def finish_sweep(sweep, trained_run):
    for job in sweep.list_jobs():
        shutil.copy(trained_run.path / "summary.json", job.path)
    sweep.write_summary("finished", {})


def sync_incrementally(directory):
    """Sync `directory` as the tracker does every second during training."""
    return sync_directory(resolve_store_uri(), directory.path)


@pytest.fixture
def resume_training(make_job):
    """Return a function that resumes a run with `epochs`, and stops at `stop_epoch`."""

    def resume_job(run, epochs, stop_epoch=math.inf):
        job = make_job(*QUICK_OVERRIDES, f"train.epochs={epochs}")
        job.attach_run(run)
        run.write_config(job.config)
        job.execute_run(run, lambda: job.trainer.step >= stop_epoch * job.trainer.steps_per_epoch)

    return resume_job


def test_sparse_knot_metrics_interpolate_exactly(store_client, run):
    assert main(["sync", "r"]) == 0
    assert_synced(store_client, run)
    knot_rows, run_id = run.read_rows("knots.csv"), run.read_summary()["mlflow_run_id"]
    point_counts = [
        len(get_metric_points(store_client, run_id, f"neuron_knots/{name}"))
        for name in list(knot_rows[0])[1:]
    ]
    assert 2 * len(point_counts) < sum(point_counts) < len(knot_rows) * len(point_counts)


def test_recorded_times_are_preserved_across_syncs(store_client, run):
    run.update_record(created=900.0, started=1000.0)
    write_json(run.path / "summary.json", run.read_summary() | {"ended": 1042.5})
    for command in (["sync", "r"], ["certify", "r", "--quick"], ["sync", "r"]):
        assert main(command) == 0
        info = get_stored_run(store_client, run).info
        assert (info.start_time, info.end_time) == (1_000_000, 1_042_500)


@pytest.mark.parametrize("name", ["guaranteed", "sweep"])
def test_released_directories_use_epoch_times(store_client, name):
    directory = open_run_or_sweep(
        shutil.copytree(Path(__file__).parents[1] / "released" / "7c8bd90" / name, name)
    )
    assert main(["sync", name]) == 0
    runs = directory.list_jobs() if name == "sweep" else [directory]
    for run in runs:
        assert_synced(store_client, run)
    times = [int(row["time"] * 1000) for run in runs for row in run.read_rows("metrics.csv")]
    info = get_stored_run(store_client, directory).info
    assert (info.start_time, info.end_time) == (min(times), max(times))


def test_resume_after_failed_save_syncs_completely(store_client, run, resume_training, monkeypatch):
    for name in ("checkpoint.pt", "metrics.csv", "knots.csv"):
        (run.path / name).unlink()
    with monkeypatch.context() as patch:
        patch.setattr("dsn_cli.runs.recorder.save_network", lambda *_: 1 / 0)
        resume_training(run, 12)
    sync_incrementally(run)
    failed_info = get_stored_run(store_client, run).info
    assert failed_info.status == "FAILED"
    resume_training(run, 12)
    sync_incrementally(run)
    assert_synced(store_client, run)
    assert {"lipschitz/upper", "lipschitz/lower"} <= run.read_summary()["metrics"].keys()
    assert run.read_summary()["mlflow_run_id"] == failed_info.run_id
    assert "error.txt" not in list_artifact_paths(store_client, run)


def test_forced_sync_repairs_missing_metrics(store_client, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(upload, "upload_metrics", lambda *_: None)
        sync_incrementally(run)
    assert not get_stored_run(store_client, run).data.metrics
    assert main(["sync", "r"]) == 0
    assert_synced(store_client, run)


@pytest.mark.slow
@pytest.mark.parametrize("stop_epoch", [12.5, 14])
def test_extension_invalidates_earlier_metrics_and_artifacts(
    store_client, run, resume_training, stop_epoch
):
    assert main(["certify", "r", "--quick", "--eps", "0.1"]) == 0
    original_run = get_stored_run(store_client, run)
    certificate = read_json(run.path / "certificates/l1.json")
    assert original_run.data.metrics["certify/l1/upper"] == certificate["upper"]
    certified = original_run.data.metrics["certify/l1/accuracy_at_0.1"]
    assert certified == certificate["certified_accuracy"]["0.1"]
    assert {"model.pt", "certificates/l1.json"} <= list_artifact_paths(store_client, run)
    run_id, experiment_id = original_run.info.run_id, original_run.info.experiment_id
    model_id = store_client.create_logged_model(experiment_id, "model", run_id).model_id
    store_client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
    store_client.log_text(run_id, "user content", "notes.txt")

    resume_training(run, 20, stop_epoch)
    sync_incrementally(run)
    displayed_metrics = get_stored_run(store_client, run).data.metrics
    final_metric_keys = [
        "lipschitz/upper",
        "lipschitz/lower",
        "certificate/eta_max",
        "accuracy/test",
    ]
    assert all(
        math.isnan(displayed_metrics[key]) for key in [*final_metric_keys, "certify/l1/upper"]
    )
    assert not {"model.pt", "certificates"} & list_artifact_paths(store_client, run)
    assert model_id not in [
        logged_model.model_id for logged_model in store_client.search_logged_models([experiment_id])
    ]

    resume_training(run, 20)
    sync_incrementally(run)
    assert_synced(store_client, run)
    resumed_run = get_stored_run(store_client, run)
    assert (resumed_run.info.run_id, resumed_run.data.metrics["hparam/epochs"]) == (run_id, 20)
    assert math.isnan(resumed_run.data.metrics["certify/l1/accuracy_at_0.1"])
    assert {"model.pt", "notes.txt"} <= list_artifact_paths(store_client, run)


def test_locally_deleted_model_remains_in_mlflow(mlflow_client, run):
    sync_incrementally(run)
    (run.path / "model.pt").unlink()
    assert main(["sync", "r"]) == 0
    assert "model.pt" in list_artifact_paths(mlflow_client, run)


def test_repeated_epoch_replaces_mlflow_run(store_client, run, resume_training):
    resume_training(run, 1000, stop_epoch=14)
    sync_incrementally(run)
    first_run_id = run.read_summary()["mlflow_run_id"]
    store_client.set_tag(first_run_id, "user_tag", "value")
    (run.path / "checkpoint.pt").unlink()
    resume_training(run, 14)
    sync_incrementally(run)
    assert_synced(store_client, run)
    assert get_stored_run(store_client, run).data.tags["user_tag"] == "value"
    assert store_client.get_run(first_run_id).info.lifecycle_stage == "deleted"


def test_resumed_copy_gets_separate_mlflow_run(store_client, run, resume_training):
    sync_incrementally(run)
    resume_training(copy := RunDirectory(shutil.copytree(run.path, run.path.with_name("copy"))), 14)
    sync_incrementally(copy)
    assert_synced(store_client, copy)
    assert_synced(store_client, run)


def test_abandoned_run_is_marked_killed(mlflow_client, run):
    (run.path / "summary.json").unlink()
    with run.acquire_lock():
        assert main(["sync", "r"]) == 0
        assert get_stored_run(mlflow_client, run).info.status == "RUNNING"
    assert main(["sync", "r"]) == 0
    assert get_stored_run(mlflow_client, run).info.status == "KILLED"


@pytest.mark.parametrize("is_during_sync", [False, True])
def test_deleted_job_is_skipped_and_other_jobs_sync(
    store_client, sweep, trained_run, capsys, monkeypatch, is_during_sync
):
    sync_incrementally(sweep)
    deleted_job, *other_jobs = sweep.list_jobs()
    run_id, upload_metadata = deleted_job.read_sync_state()["run_id"], upload.upload_metadata

    def delete_then_upload(client, run, view):
        if run.info.run_id == run_id:
            store_client.delete_run(run_id)
        upload_metadata(client, run, view)

    if is_during_sync:
        monkeypatch.setattr(upload, "upload_metadata", delete_then_upload)
    else:
        store_client.delete_run(run_id)
    finish_sweep(sweep, trained_run)
    assert sync_incrementally(sweep) == [deleted_job.path]
    for job in other_jobs:
        assert_synced(store_client, job)
    parent_info = get_stored_run(store_client, sweep).info
    assert parent_info.status == "FINISHED"
    assert main(["sync", "s/0"]) == 0
    assert "was deleted in MLflow" in capsys.readouterr().out
    query = f"tags.`dsn.folder` = '{deleted_job.path}'"
    assert not store_client.search_runs([parent_info.experiment_id], query)


@pytest.mark.slow
def test_failed_upload_does_not_affect_other_jobs(proxy, server_client, sweep, trained_run, capsys):
    sync_incrementally(sweep)
    failing_job, *other_jobs = sweep.list_jobs()
    run_id = failing_job.read_sync_state()["run_id"]
    proxy.inject_fault = lambda method, path: 500 if method == "PUT" and run_id in path else None
    finish_sweep(sweep, trained_run)
    assert main(["sync", "s"]) == 2
    message = capsys.readouterr().err
    assert "s/0: Cannot upload files" in message
    assert "Start the server" not in message
    assert {
        get_stored_run(server_client, directory).info.status
        for directory in [sweep, *sweep.list_jobs()]
    } == {"FINISHED"}
    assert all("model.pt" in list_artifact_paths(server_client, job) for job in other_jobs)
    proxy.inject_fault = lambda method, path: None
    sync_incrementally(sweep)
    assert "model.pt" in list_artifact_paths(server_client, failing_job)


@pytest.mark.slow
def test_sync_tolerates_rate_limits_and_slow_uploads(proxy, server_client, run):
    rejected_paths = set()

    def inject_fault(method, path):
        if path not in rejected_paths:
            rejected_paths.add(path)
            return 429
        return time.sleep(9 * path.endswith("model.pt"))

    proxy.inject_fault = inject_fault
    assert main(["sync", "r"]) == 0
    proxy.inject_fault = lambda method, path: None
    assert_synced(server_client, run)
    assert "model.pt" in list_artifact_paths(server_client, run)


@pytest.mark.parametrize(
    ("status", "error_hint"),
    [(0, "Start the server"), (401, "MLFLOW_TRACKING_TOKEN"), (429, "busy"), (503, "its log")],
)
@pytest.mark.slow
def test_error_hint_matches_http_status(proxy, server_client, run, capsys, status, error_hint):
    proxy.inject_fault = lambda method, path: status
    assert main(["sync", "r"]) == 2
    assert error_hint in capsys.readouterr().err


@pytest.mark.slow
def test_server_outage_loses_no_metrics(proxy, server_client, start_dsn, wait_until):
    overrides = ("data=circle", "train.epochs=100000", "train.log_every=80", "tracking.plots=false")
    process = start_dsn("train", *overrides, "train.checkpoint_seconds=0.1", "hydra.run.dir=r")
    run = RunDirectory(Path("r"))
    epoch = wait_until(lambda: run.read_sync_state().get("epoch"))
    proxy.inject_fault = lambda method, path: 0
    next(line for line in process.stdout if "Training continues" in line)
    wait_until(lambda: run.read_rows("metrics.csv")[-1]["epoch"] > epoch + 160)
    os.killpg(process.pid, signal.SIGINT)
    assert "dsn sync r" in process.stdout.read()

    run_id, proxy.inject_fault = run.read_summary()["mlflow_run_id"], lambda method, path: None
    assert main(["sync", "r"]) == 0
    assert server_client.get_run(run_id).info.status == "KILLED"
    losses = [(row["epoch"], row["loss/train"]) for row in run.read_rows("metrics.csv")]
    assert get_metric_points(server_client, run_id, "loss/train") == losses
