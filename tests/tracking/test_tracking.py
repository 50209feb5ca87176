"""Tests with a real SQLite store: resolving it, relocating it, and the hints when it fails."""

import os
import shutil
import socket
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from dsn_cli.cli.main import main
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.tracking.stores import format_sqlite_uri
from tests.support.mlflow_store import assert_synced, get_stored_run, list_artifact_paths

QUICK_OVERRIDES = ("data=iris", "model.hidden=[3]", "train.epochs=3", "tracking.plots=false")


@pytest.mark.slow
def test_train_uploads_complete_run(mlflow_client, capsys):
    overrides = ["data=circle", "model.hidden=[5]", "train.epochs=20", "reg.lambda=1e-3"]
    assert main(["train", *overrides, "tracking.max_neurons=6", "hydra.run.dir=r"]) == 0
    assert "dsn inspect r" in capsys.readouterr().out
    assert_synced(mlflow_client, run := RunDirectory.open("r"))
    stored_run = mlflow_client.get_run(run_id := run.read_summary()["mlflow_run_id"])
    assert stored_run.info.run_name == "r: circle hidden=[5] epochs=20 λ=1e-3"
    assert (stored_run.data.params["reg.lambda"], stored_run.data.params["model.hidden"]) == (
        "0.001",
        "[5]",
    )
    assert stored_run.data.metrics["hparam/lambda"] == 1e-3
    assert stored_run.data.tags["dsn.data_hash"] == run.read_record()["data_hash"]
    assert "version.torch" in stored_run.data.tags
    artifact_paths = {
        artifact.path
        for artifact_directory in (None, "plots")
        for artifact in mlflow_client.list_artifacts(run_id, artifact_directory)
    }
    assert artifact_paths >= {
        "config.yaml",
        "model.pt",
        "knots.csv",
        "plots/knots.png",
        "plots/fit.png",
    }
    assert sum(key.startswith("neuron_knots/") for key in stored_run.data.metrics) == 6
    assert stored_run.inputs.dataset_inputs[0].dataset.name == "circle"


def test_sync_is_idempotent_and_moved_run_syncs_to_new_store(
    mlflow_client, train_run, monkeypatch, empty_store
):
    run = RunDirectory(Path(shutil.move(train_run(*QUICK_OVERRIDES).path, "moved")))
    for _ in range(2):
        assert main(["sync", "moved"]) == 0
        assert_synced(mlflow_client, run)
    Path("a?b%20c").mkdir()
    shutil.copy(empty_store, "a?b%20c")
    monkeypatch.chdir("a?b%20c")
    Path("../mlflow.db").unlink()
    assert main(["sync", "../moved"]) == 0
    assert Path("mlflow.db").read_bytes() != empty_store.read_bytes()
    assert list(Path("mlartifacts").rglob("model.pt"))


@pytest.mark.slow
def test_failed_run_has_failed_status_and_error_description(mlflow_client, capsys):
    assert (
        main(["train", *QUICK_OVERRIDES, "train.optimizer=sgd", "train.lr=1e30", "hydra.run.dir=r"])
        == 1
    )
    assert "Lower train.lr" in capsys.readouterr().err
    failed_run = get_stored_run(mlflow_client, RunDirectory.open("r"))
    assert failed_run.info.status == "FAILED"
    assert "Lower train.lr" in failed_run.data.tags["mlflow.note.content"]


@pytest.mark.slow
def test_deleted_experiment_is_reported(mlflow_client, capsys):
    mlflow_client.delete_experiment(mlflow_client.create_experiment("dsn"))
    assert main(["train", *QUICK_OVERRIDES]) == 2
    assert "was deleted" in capsys.readouterr().err
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_unreachable_server_fails_early_and_hides_password(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{closed_socket.getsockname()[1]}"
        )
        assert main(["train", *QUICK_OVERRIDES]) == 2
    message = capsys.readouterr().err
    assert "MLFLOW_TRACKING_URI" in message
    assert "secret" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_concurrent_runs_create_store_and_sync(tmp_path, monkeypatch, start_dsn):
    monkeypatch.chdir(tmp_path)
    for process in [start_dsn("train", *QUICK_OVERRIDES, f"seed={seed}") for seed in range(8)]:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    run_paths = list(tmp_path.glob("outputs/*/*"))
    assert len(run_paths) == 8
    for run_path in run_paths:
        assert_synced(MlflowClient(f"sqlite:///{tmp_path}/mlflow.db"), RunDirectory.open(run_path))


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_moved_or_copied_project_relocates_artifacts(
    transfer, is_released, train_run, empty_store, tmp_path, monkeypatch
):
    old_directory, new_directory = tmp_path / "old é", tmp_path / "new %20"
    shutil.move(train_run(*QUICK_OVERRIDES).path, old_directory / "first")
    shutil.copy(empty_store, old_directory)
    monkeypatch.chdir(old_directory)
    assert main(["sync", "first"]) == 0
    if is_released:
        execute_sql(old_directory / "mlflow.db", "DELETE FROM experiment_tags")
    monkeypatch.chdir(tmp_path)
    transfer(old_directory, new_directory)
    _artifact_repos_cache.clear()  # as in a new process
    original_files = {
        path: path.read_bytes() for path in old_directory.rglob("*") if path.is_file()
    }

    run_id = (first_run := RunDirectory(new_directory / "first")).read_summary()["mlflow_run_id"]
    (new_directory / "first" / "plots").mkdir()
    (new_directory / "first" / "plots" / "later.png").write_bytes(b"")
    assert main(["sync", str(first_run.path)]) == 0
    monkeypatch.chdir(new_directory)
    second_run = RunDirectory(
        Path(shutil.move(train_run(*QUICK_OVERRIDES).path, new_directory / "second"))
    )
    assert main(["sync", "second"]) == 0

    mlflow_client = MlflowClient(format_sqlite_uri(new_directory / "mlflow.db"))
    assert first_run.read_summary()["mlflow_run_id"] == run_id
    assert {"model.pt", "plots/later.png"} <= list_artifact_paths(mlflow_client, first_run)
    for run in (first_run, second_run):
        assert get_stored_run(mlflow_client, run).info.artifact_uri.startswith(
            new_directory.as_uri()
        )
    assert {
        path: path.read_bytes() for path in old_directory.rglob("*") if path.is_file()
    } == original_files
    assert old_directory.exists() == (transfer is shutil.copytree)


def test_custom_artifact_location_is_preserved(mlflow_client, working_directory, train_run):
    mlflow_client.create_experiment(
        "dsn", (artifact_directory := working_directory / "share" / "mlartifacts").as_uri()
    )
    assert main(["sync", str(train_run(*QUICK_OVERRIDES).path)]) == 0
    assert list(artifact_directory.rglob("model.pt"))


def test_sqlite_uri_options_are_excluded_from_file_name(
    mlflow_client, working_directory, train_run, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db?timeout=30")
    run = train_run(*QUICK_OVERRIDES)
    assert main(["sync", str(run.path)]) == 0
    assert_synced(mlflow_client, run)
    assert not list(working_directory.glob("*timeout*"))


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


def test_error_hints_distinguish_outdated_and_corrupt_stores(working_directory, train_run, capsys):
    run = train_run(*QUICK_OVERRIDES)
    execute_sql("mlflow.db", "UPDATE alembic_version SET version_num = '451aebb31d03'")
    assert main(["sync", str(run.path)]) == 2
    message = capsys.readouterr().err
    assert f"mlflow db upgrade sqlite:///{working_directory}/mlflow.db" in message
    assert "rename" not in message
    Path("mlflow.db").write_bytes(b"not a store" * 1000)
    assert main(["sync", str(run.path)]) == 2
    assert "is damaged. Restore it from a copy, or rename it" in capsys.readouterr().err


def test_read_only_run_is_synced_without_duplicates(train_run, empty_store, monkeypatch):
    with (
        tempfile.TemporaryDirectory() as directory_name
    ):  # accessible to other users, unlike tmp_path
        monkeypatch.chdir(directory_name)
        for copy_name in ("writable", "run"):
            shutil.copytree(train_run(*QUICK_OVERRIDES).path, copy_name)
        shutil.copy(empty_store, ".")
        assert main(["sync", "writable"]) == 0  # imports modules that other users cannot read
        for path in [Path(directory_name), *Path(directory_name).rglob("*")]:
            path.chmod(0o555 if "run" in path.parts else 0o777)
        user_id = os.geteuid()
        os.seteuid(user_id or 65534)  # root ignores file permissions
        try:
            exit_codes = [main(["sync", "run"]) for _ in range(2)]
        finally:
            os.seteuid(user_id)
        assert exit_codes == [0, 0]
        assert not Path("run/mlflow.json").exists()
        mlflow_client = MlflowClient(format_sqlite_uri(Path("mlflow.db")))
        assert [run.info.status for run in mlflow_client.search_runs(["1"])] == ["FINISHED"] * 2


def test_symlink_outside_run_is_not_uploaded(mlflow_client, working_directory, train_run):
    run = train_run(*QUICK_OVERRIDES)
    (working_directory / "private").mkdir()
    (working_directory / "private" / "notes.txt").write_text("private")
    (run.path / "plots").symlink_to(working_directory / "private")
    assert main(["sync", str(run.path)]) == 0
    assert "plots/notes.txt" not in list_artifact_paths(mlflow_client, run)
