"""Tests of resuming after interruptions, signals, corrupt checkpoints and full disks."""

import os
import resource
import signal
from pathlib import Path

import pytest
import torch

from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from dsn_cli.runs.directory import RunDirectory
from tests.support.runs import (
    LONG_OVERRIDES,
    SMALL_OVERRIDES,
    assert_same_run,
    resume_run,
    stop_after_steps,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        SMALL_OVERRIDES,
        (*SMALL_OVERRIDES, "train.finish=30"),
        (*SMALL_OVERRIDES, "lipschitz.max=2", "train.optimizer=sgd"),
        ("model=cnn", "model.channels=[4]", "train.epochs=3", "data.crop=1", "data.flip=true"),
        ("model=cnn", "model.channels=[4]", "train.epochs=3", "lipschitz.max=1"),
    ],
)
def test_repeated_resume_reproduces_uninterrupted_run(train_run, overrides):
    run = train_run(*overrides, should_stop=stop_after_steps(7))
    assert run.read_status() == "interrupted"
    while run.read_status() == "interrupted":
        resume_run(run, stop_after_steps(47))
    assert_same_run(run, train_run(*overrides))


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_resume_after_signal_continues_same_mlflow_run(
    signal_number, mlflow_client, start_dsn, wait_until, uninterrupted_run
):
    process = start_dsn(
        "train", *LONG_OVERRIDES, "train.checkpoint_seconds=0.05", "hydra.run.dir=r"
    )
    run = RunDirectory(Path("r").absolute())
    wait_until(lambda: run.read_rows("metrics.csv") and run.read_sync_state())
    os.killpg(process.pid, signal_number)
    output, run_id = process.communicate()[0], run.read_sync_state()["run_id"]
    if signal_number != signal.SIGKILL:
        assert (process.returncode, run.read_status()) == (130, "interrupted"), output
        assert "dsn resume r" in output
        assert mlflow_client.get_run(run_id).info.status == "KILLED"
    assert "Traceback" not in output

    assert main(["resume", "r"]) == 0
    assert_same_run(run, uninterrupted_run)
    assert run.read_summary()["mlflow_run_id"] == run_id
    assert mlflow_client.get_run(run_id).info.status == "FINISHED"
    steps = sorted(metric.step for metric in mlflow_client.get_metric_history(run_id, "loss/train"))
    assert steps == list(range(20, 161, 20))


@pytest.mark.slow
def test_finished_run_accepts_only_more_epochs(mlflow_client, train_run, capsys):
    run = train_run(*SMALL_OVERRIDES)
    for override, message in (("reg.lambda=1", "cannot change"), ("train.epochs=5", "epoch 20")):
        assert main(["resume", str(run.path), override]) == 2
        assert message in capsys.readouterr().err
    assert main(["sync", str(run.path)]) == 0
    run_id = run.read_summary()["mlflow_run_id"]
    assert main(["resume", str(run.path), "train.epochs=23"]) == 0
    assert [row["epoch"] for row in run.read_rows("metrics.csv")] == list(range(1, 24))
    logged_metrics = mlflow_client.get_run(run_id).data.metrics
    assert logged_metrics["hparam/epochs"] == 23
    assert logged_metrics["loss/test"] == run.read_summary()["metrics"]["loss/test"]


@pytest.mark.parametrize("corruption", ["truncation", "bit_flip"])
def test_corrupt_checkpoint_is_reported_and_unchanged(train_run, corruption):
    run = train_run(should_stop=stop_after_steps(7))
    content = bytearray((path := run.path / "checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content := content[: -500 if corruption == "truncation" else None])
    with pytest.raises(DsnError, match=r"checkpoint\.pt is damaged"):
        resume_run(run)
    assert path.read_bytes() == content


def test_newer_checkpoint_format_is_rejected(train_run):
    run = train_run(*SMALL_OVERRIDES, should_stop=stop_after_steps(7))
    stored = torch.load(run.path / "checkpoint.pt", weights_only=True)
    torch.save(stored | {"format": stored["format"] + 1}, run.path / "checkpoint.pt")
    with pytest.raises(DsnError, match="Upgrade dsn"):
        resume_run(run)


def test_full_disk_preserves_last_checkpoint(train_run):
    run = train_run("train.epochs=2", should_stop=stop_after_steps(7))
    resume_run(run, stop_after_steps(1))  # compiles the kernels before the limit is set
    original_content = (run.path / "checkpoint.pt").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(original_content) // 2, limits[1]))
    try:
        resume_run(run, stop_after_steps(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "free space" in run.read_summary()["error"]
    assert (run.path / "checkpoint.pt").read_bytes() == original_content
    assert not list(run.path.glob(".*.pt"))
    resume_run(run)
    assert_same_run(run, train_run("train.epochs=2"))


def test_train_rejects_existing_run_directory(train_run, working_directory, capsys):
    run = train_run(*SMALL_OVERRIDES)
    original_content = {path: path.read_bytes() for path in run.path.iterdir()}
    assert main(["train", f"hydra.run.dir={run.path}"]) == 2
    assert "already holds" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in run.path.iterdir()} == original_content
