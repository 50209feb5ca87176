"""Tests that `dsn resume` validates before it writes, and leaves no stale results."""

import json
import shutil
from pathlib import Path

import pytest

from dsn_cli.cli.main import main
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.stored_data import load_run_dataset
from dsn_cli.runs.sweep_directory import SweepDirectory

TINY_OVERRIDES = (
    "data=csv",
    "data.target=y",
    "model.hidden=[2]",
    "train.epochs=2",
    "tracking.plots=false",
)


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory, empty_store):
    """A finished sweep over two tables, in a directory with a comma in its name."""
    directory = tmp_path_factory.mktemp("a,b")
    shutil.copy(empty_store, directory)
    for name, power in (("a", 1), ("b", 2)):
        rows = "".join(f"{i / 7},{(i / 9) ** power}\n" for i in range(30))
        (directory / f"{name}.csv").write_text("x,y\n" + rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        hydra_overrides = ["hydra/launcher=basic", "hydra.sweep.dir=s"]
        assert (
            main(["train", "-m", *TINY_OVERRIDES, "data.path=a.csv,b.csv", *hydra_overrides]) == 0
        )
    return directory


@pytest.fixture
def sweep(original_directory, working_directory):
    shutil.copytree(original_directory / "s", "s", ignore=shutil.ignore_patterns("mlflow.json"))
    for name in ("a.csv", "b.csv"):
        shutil.copy(original_directory / name, name)
    return SweepDirectory(Path("s"))


def read_sweep_files():
    return {
        path: path.read_bytes()
        for path in Path("s").rglob("*")
        if path.is_file() and path.name != ".lock"
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["s", "data.path=typo/a.csv", "train.epochs=3"], "typo"),
        (["s", "data.path=typo.csv", "train.epochs=3"], "not clear which"),
        (["s", "data.path=swapped/a.csv"], "data has changed"),
        (["s", "train.epochs=1"], "already reached epoch 2"),
        (["s", "train.epochs=3", "device=cuda:99"], "not available"),
        (["s", "train.epochs=3", "hydra.launcher.n_jobs=2"], "does not support"),
        (["s", "train.epochs=3", "hydra/launcher=joblib", "hydra.launcher.n_jobs=x"], "n_jobs"),
        (["s/0", "data.path=typo.csv"], "typo.csv"),
        (["s/0", "data.path=b.csv"], "data has changed"),
        (["s/0", "data.path=b.csv", "train.epochs=3"], "data has changed"),
        (["s/0", "hydra.launcher.n_jobs=2"], "cannot change"),
    ],
)
def test_failed_validation_changes_no_files(sweep, arguments, message, capsys):
    Path("swapped").mkdir()
    shutil.copy("b.csv", "swapped/a.csv")
    original_files = read_sweep_files()
    assert main(["resume", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert read_sweep_files() == original_files


@pytest.mark.slow
def test_moved_data_paths_are_matched_to_finished_jobs(sweep, working_directory):
    models = [(job.path / "model.pt").read_bytes() for job in sweep.list_jobs()]
    assert main(["resume", "s", "data.path=b.csv,a.csv", "device=cpu"]) == 0
    for job, name, model in zip(sweep.list_jobs(), ("a.csv", "b.csv"), models, strict=True):
        assert (job.read_config().data.path, job.read_config().device) == (
            str(working_directory / name),
            "auto",
        )
        assert load_run_dataset(job).fingerprint == job.read_record()["data_hash"]
        assert (job.path / "model.pt").read_bytes() == model


@pytest.mark.slow
def test_epochs_can_be_lowered_and_report_is_regenerated(sweep, monkeypatch):
    test_losses = [job.read_summary()["metrics"]["loss/test"] for job in sweep.list_jobs()]
    with monkeypatch.context() as patch:
        patch.setattr("dsn_cli.sweeps.sweep._launch_jobs", lambda *_: None)  # interrupted at launch
        assert main(["resume", "s", "train.epochs=100000"]) == 130
    assert not Path("s/report").exists()
    assert main(["resume", "s", "train.epochs=2"]) == 0
    assert [job.read_summary()["metrics"]["loss/test"] for job in sweep.list_jobs()] == test_losses

    assert main(["resume", "s/1", "train.epochs=4"]) == 0
    loss = RunDirectory(Path("s/1")).read_summary()["metrics"]["loss/test"]
    assert loss != test_losses[1]
    assert str(loss) in Path("s/report/runs.csv").read_text()


@pytest.mark.parametrize(
    ("jobs", "message"),
    [({"0": {"train.epochs": 2}}, "keeps its own"), ({"../other": {}}, "not inside")],
)
@pytest.mark.slow
def test_resume_rejects_swept_key_and_external_job_path(sweep, jobs, message, capsys):
    shutil.copytree("s/0", "other")
    Path("s/sweep.json").write_text(json.dumps(sweep.read_record() | {"jobs": jobs}))
    assert main(["resume", "s", "train.epochs=3"]) == 2
    assert message in capsys.readouterr().err
    assert Path("other/model.pt").exists()


def test_untrusted_code_is_not_imported_and_results_are_preserved(sweep, capsys):
    Path("untrusted.py").write_text("open('imported', 'w')")
    job = sweep.list_jobs()[1]
    job.write_config(
        job.read_config().replace_values({"model": {"name": "custom", "_target_": "untrusted.f"}})
    )
    original_files = read_sweep_files()
    assert main(["resume", "s", "train.epochs=3"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert read_sweep_files() == original_files
    assert not Path("imported").exists()
