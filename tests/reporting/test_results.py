"""Tests of `load_results`, `load_curves` and `load_knot_counts`, against the runs' files."""

import re
import shutil
from pathlib import Path

import pytest

from dsn_cli import load_curves, load_knot_counts, load_results
from dsn_cli.errors import DsnError
from dsn_cli.files import write_json
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from tests.support.runs import QUICK_OVERRIDES

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def trained_run(train_run):
    return train_run(*QUICK_OVERRIDES, "reg.lambda=0.03")


@pytest.fixture
def sweep(trained_run, tmp_path):
    """A sweep whose jobs are finished, failed, an unsampled trial, damaged and missing."""
    sweep = SweepDirectory(tmp_path / "multirun" / "sweep")
    sweep.initialize_record({"jobs": {str(index): {"seed": index} for index in range(5)}})
    for name in "0123":
        shutil.copytree(trained_run.path, sweep.path / name)
    sweep.get_job("1").write_summary("failed", {"accuracy/val": 1.0}, error="out of memory")
    (sweep.path / "2" / "summary.json").unlink()
    sweep.get_job("2").update_record(trial=0)
    (sweep.path / "3" / "config.yaml").write_text("{")
    return sweep


def test_run_has_column_for_each_key_and_metric(trained_run):
    (row,) = load_results(trained_run.path).to_dict("records")
    expected = trained_run.read_config().as_flat_dict() | trained_run.read_summary()["metrics"]
    for key, value in expected.items():
        assert row[key] == (tuple(value) if isinstance(value, list) else value), key
    assert (row["run"], row["status"]) == (str(trained_run.path), "finished")
    assert row["time/train_seconds"] > 0


def test_only_finished_jobs_have_metrics(sweep):
    (sweep.path / "0" / "certificates").mkdir()
    write_json(sweep.path / "0" / "certificates" / "l2.json", {"upper": 7.5})
    results = load_results(sweep.path)
    assert list(results["status"]) == ["finished", "failed", "unfinished", "damaged", "missing"]
    assert list(results["accuracy/val"].notna()) == [True, False, False, False, False]
    assert list(results["reg.lambda"].notna()) == [True, True, False, False, False]
    assert (results["error"][1], results["seed"][4]) == ("out of memory", 4)
    assert set(results["sweep"]) == {str(sweep.path)}
    assert results.groupby("model.hidden")["certify/l2/upper"].mean().to_dict() == {(6,): 7.5}


def test_directories_are_searched_and_each_run_is_listed_once(sweep, trained_run, tmp_path):
    for name in ("outputs/a", "outputs/a/earlier/1", "mlartifacts/id/artifacts"):
        shutil.copytree(trained_run.path, tmp_path / name)
    results = load_results(sweep.path / "0", tmp_path, str(sweep.path))
    expected = [*(job.path for job in sweep.list_jobs()), tmp_path / "outputs" / "a"]
    assert list(results["run"]) == list(map(str, expected))
    assert list(results["sweep"].notna()) == [True] * 5 + [False]
    with pytest.raises(DsnError, match="absent contains no run"):
        load_results(tmp_path, tmp_path / "absent")


def test_paths_may_be_iterables(sweep):
    runs = load_results([sweep.path / "0", sweep.path / "1"])["run"]
    assert list(runs) == [str(sweep.path / name) for name in "01"]
    assert load_curves(runs).equals(load_curves(*runs))
    assert load_knot_counts(sweep.path.glob("0")).equals(load_knot_counts(runs[0]))


def test_curves_and_knot_counts_equal_logged_rows(sweep, trained_run):
    curves, counts = load_curves(sweep.path), load_knot_counts(sweep.path)
    rows = curves[curves["run"] == str(sweep.path / "0")].drop(columns="run")
    assert [row.dropna().to_dict() for _, row in rows.iterrows()] == trained_run.read_rows(
        "metrics.csv"
    )
    assert list(counts) == ["run", "epoch", "layer", "neuron", "knots"]
    assert len(counts) == 4 * 5 * (6 + 3)
    totals = counts[counts["layer"] == 1].groupby(["run", "epoch"])["knots"].sum()
    assert list(totals) == list(curves["knots/layer1"])
    last_counts = counts.tail(9).itertuples()
    assert {f"layer{row.layer}/{row.neuron:03}": row.knots for row in last_counts} | {
        "epoch": 5
    } == trained_run.read_rows("knots.csv")[-1]


def test_run_without_epochs_has_empty_curves(trained_run, tmp_path):
    RunDirectory.create(tmp_path, trained_run.read_config(), "new", [])
    assert load_curves(tmp_path)["epoch"].empty and load_knot_counts(tmp_path)["knots"].empty


def test_documented_example_runs(sweep, trained_run, tmp_path, monkeypatch):
    shutil.copytree(trained_run.path, tmp_path / "outputs" / "a")
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text("utf-8")
    exec(re.findall(r"(?s)```python\n(.*?)```", page)[0], namespace := {})
    assert namespace["summary"].shape == (1, 4) and namespace["knots"].shape == (5, 2)


def test_released_runs_are_loaded():
    results = load_results(RELEASED)
    finished_results = results[results["status"] == "finished"]
    assert "damaged" not in set(results["status"])
    assert len(finished_results) > 3 and finished_results["loss/train"].notna().all()
    assert set(finished_results["run"]) <= set(load_curves(RELEASED)["run"])
