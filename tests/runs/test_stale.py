"""Tests that files derived from a model are archived or removed when the model is replaced."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.data.sources.registry import load_source_data
from dsn_cli.errors import DsnError
from dsn_cli.runs import recorder
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.job import Job
from tests.support.runs import resume_run, stop_after_steps

IRIS_OVERRIDES = ("data=iris", "model.hidden=[4]", "train.epochs=5")


def extend_run(run, epochs, should_stop=lambda: False):
    """Resume `run` with `train.epochs` set to `epochs`."""
    run.write_config(run.read_config().replace_values({"train.epochs": epochs}))
    resume_run(run, should_stop)


@pytest.mark.slow
def test_extension_archives_model_and_derived_files(working_directory, train_run, capsys):
    run = train_run(*IRIS_OVERRIDES)
    for command in (["certify", "--quick"], ["export", "--format", "json"], ["inspect"]):
        assert main([*command, str(run.path)]) == 0
    directories = [run.path / name for name in ("certificates", "export", "inspect")]
    files = [run.path / "model.pt", *(path for parent in directories for path in parent.iterdir())]
    contents = {path.relative_to(run.path): path.read_bytes() for path in files}
    assert main(["resume", str(run.path), "train.epochs=8"]) == 0
    archive = RunDirectory.open(run.path / "earlier" / "1")
    assert str(archive.path) in capsys.readouterr().out
    assert not any(path.exists() for path in directories)
    extend_run(run, 9)
    assert contents == {name: (archive.path / name).read_bytes() for name in contents}
    assert archive.read_config().train.epochs == archive.read_rows("metrics.csv")[-1]["epoch"] == 5
    assert main(["export", str(archive.path), "--format", "json", "--out", "archived.json"]) == 0
    assert Path("archived.json").read_bytes() == contents[Path("export/model.json")]
    assert RunDirectory.open(run.path / "earlier" / "2").read_rows("metrics.csv")[-1]["epoch"] == 8


def test_earlier_model_file_of_da70bc6_is_archived(train_run):
    run = train_run(*IRIS_OVERRIDES)
    expected = load(run.path).state_dict()
    (run.path / "summary.json").unlink()
    (run.path / "model.pt").rename(run.path / "earlier_model.pt")
    extend_run(run, 6)
    torch.testing.assert_close(load(*run.list_earlier_models()).state_dict(), expected)


@pytest.mark.slow
def test_interrupted_extension_has_no_model_and_can_be_shortened(
    working_directory, train_run, capsys
):
    run = train_run(*IRIS_OVERRIDES)
    earlier_state = load(run.path).state_dict()
    extend_run(run, 100_000, stop_after_steps(5))
    assert main(["certify", str(run.path)]) == 2
    message = capsys.readouterr().err
    assert "the run is interrupted" in message and "earlier/1/model.pt" in message
    torch.testing.assert_close(load(run.path / "earlier" / "1").state_dict(), earlier_state)
    assert main(["resume", str(run.path), "train.epochs=7"]) == 2
    assert "train.epochs=8 or more" in capsys.readouterr().err
    assert main(["resume", str(run.path), "train.epochs=10"]) == 0
    assert (
        run.read_rows("metrics.csv")[-1]["epoch"] == 10
        and "accuracy/test" in run.read_summary()["metrics"]
    )


def test_resume_to_reached_epoch_logs_final_metrics(train_run):
    run = train_run(*IRIS_OVERRIDES, should_stop=stop_after_steps(6))
    extend_run(run, 3)
    assert [row["epoch"] for row in run.read_rows("metrics.csv")] == [1, 2, 3]
    assert {"accuracy/test", "lipschitz/upper"} <= run.read_summary()["metrics"].keys()


def test_lock_model_rejects_outdated_stamp(train_run):
    run = train_run(*IRIS_OVERRIDES)
    stamp = run.get_model_stamp()
    extend_run(run, 6)
    with pytest.raises(DsnError, match="meanwhile"), run.lock_model(stamp, run.path / "export"):
        pass


def test_resume_after_failed_save_logs_final_metrics(train_run, monkeypatch):
    def raise_disk_full(*_):
        raise DsnError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(recorder, "save_network", raise_disk_full)
        run = train_run(*IRIS_OVERRIDES)
    assert run.read_status() == "failed" and "loss/test" not in run.read_rows("metrics.csv")[-1]
    resume_run(run)
    assert run.read_summary()["metrics"] == train_run(*IRIS_OVERRIDES).read_summary()["metrics"]


def test_extension_after_refinement_resets_momentum(train_run):
    run = train_run(*IRIS_OVERRIDES, "train.finish=12")
    config = run.read_config().replace_values({"train.epochs": 6})
    job = Job(config, load_source_data(config), 1)
    job.attach_run(run)
    for layer in job.trainer.layers:
        assert not job.trainer.optimizer.state[layer.activation.table]["exp_avg"].any()


def test_read_only_run_can_be_inspected(train_run, monkeypatch, capsys):
    def raise_permission_error(**_):  # root ignores file permissions
        raise PermissionError

    run = train_run(*IRIS_OVERRIDES)
    monkeypatch.setattr("tempfile.TemporaryFile", raise_permission_error)
    assert main(["inspect", str(run.path)]) == 0
    output = capsys.readouterr().out
    assert "BV²" in output and "--out" in output and not (run.path / "inspect").exists()


@pytest.mark.slow
def test_narrow_resnet_trains_on_one_thread_with_avx2(working_directory):
    overrides = [
        "model=resnet",
        "model.depth=8",
        "model.channels=[4,4,8]",
        "threads=1",
        "device=cpu",
    ]
    command = [sys.executable, "-m", "dsn_cli", "train", *overrides, "train.epochs=2"]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run([*command, "tracking.plots=false"], env=environment, check=False)
    assert result.returncode == 0
