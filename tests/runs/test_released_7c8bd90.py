"""Tests that runs written by release 0.1.0 still work. `outputs.json` has its outputs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.runs.directory import RunDirectory
from tests.support.runs import resume_run

RELEASE_DIRECTORY = Path(__file__).parents[1] / "released" / "7c8bd90"
OUTPUTS = json.loads((RELEASE_DIRECTORY / "outputs.json").read_text())
FINISHED_RUNS = ("table", "resnet", "guaranteed", "sweep/1")


@pytest.fixture(autouse=True)
def copy_release(working_directory):
    shutil.copytree(RELEASE_DIRECTORY, working_directory, dirs_exist_ok=True)


def assert_released_outputs(name, tolerance):
    inputs, expected = (
        torch.tensor(values, dtype=torch.float64) for values in OUTPUTS[name].values()
    )
    torch.testing.assert_close(load(name)(inputs), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_run_predicts_certifies_and_exports(name):
    assert_released_outputs(name, 1e-5)
    assert main(["certify", name, "--quick", "--norm", "l2"]) == 0
    assert main(["export", name, "--format", "pt2" if name == "resnet" else "json"]) == 0


def test_table_predictions_and_export_match_release():
    assert main(["predict", "table", "table.csv", "--out", "actual.csv"]) == 0
    expected = pd.read_csv("table_predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), expected, rtol=1e-6)
    assert main(["export", "table", "--format", "json", "--out", "actual.json"]) == 0
    actual, expected = (
        json.loads(Path(path).read_text()) for path in ("actual.json", "table/export/model.json")
    )
    assert {key: actual[key] for key in expected} == expected


def test_constrained_run_has_released_upper_bound():
    expected = json.loads(Path("guaranteed/certificates/l2.json").read_text())
    assert main(["certify", "guaranteed", "--norm", "l2", "--quick", "--out", "actual.json"]) == 0
    actual = json.loads(Path("actual.json").read_text())
    assert (
        actual["upper"] == pytest.approx(expected["upper"])
        and actual["accuracy"] == expected["accuracy"]
    )


def test_resumed_run_matches_released_outputs():
    resume_run(run := RunDirectory.open("interrupted"))
    assert [row["epoch"] for row in run.read_rows("metrics.csv")] == list(range(1, 21))
    assert_released_outputs("interrupted", 2e-3)


def test_resumed_constrained_run_reaches_released_objective():
    """The outputs differ in the last digits, because the optimizer now updates the slopes."""
    resume_run(run := RunDirectory.open("interrupted_guaranteed"))
    assert [row["epoch"] for row in run.read_rows("metrics.csv")] == list(range(1, 21))
    actual, expected = (
        directory.read_summary()["metrics"] for directory in (run, RunDirectory.open("guaranteed"))
    )
    assert actual["loss/objective"] <= 1.01 * expected["loss/objective"]
    assert actual["lipschitz/guaranteed"] <= run.read_config().lipschitz.max


def test_extended_run_keeps_splits():
    run = RunDirectory.open("table")
    original_record = run.read_record()
    run.write_config(run.read_config().replace_values({"train.epochs": 32}))
    resume_run(run)
    assert run.read_status() == "finished" and run.read_rows("metrics.csv")[-1]["epoch"] == 32
    assert all(run.read_record()[key] == original_record[key] for key in ("rows", "data_hash"))


def test_deleted_model_is_restored_from_checkpoint():
    Path("resnet/model.pt").unlink()
    resume_run(RunDirectory.open("resnet"))
    assert_released_outputs("resnet", 1e-5)


@pytest.mark.slow
def test_sweep_syncs_resumes_and_reports(mlflow_client):
    assert main(["sync", "sweep"]) == 0
    experiment_id = mlflow_client.get_experiment_by_name("dsn").experiment_id
    assert [run.info.status for run in mlflow_client.search_runs([experiment_id])] == [
        "FINISHED"
    ] * 3
    assert main(["resume", "sweep", "train.epochs=4"]) == 0
    assert [
        RunDirectory.open(f"sweep/{job_name}").read_rows("metrics.csv")[-1]["epoch"]
        for job_name in "01"
    ] == [
        4,
        4,
    ]
    assert len(mlflow_client.search_runs([experiment_id])) == 3


def test_missing_key_defaults_to_released_value():
    run, path = RunDirectory.open("sweep/0"), Path("sweep/0/config.yaml")
    expected, stored_config = run.read_config().model_dump(), yaml.safe_load(path.read_text())
    del (
        stored_config["knots"],
        stored_config["lipschitz"],
        stored_config["train"]["warmup"],
        stored_config["data"]["flip"],
    )
    path.write_text(yaml.safe_dump(stored_config))
    assert run.read_config().model_dump() == expected
    assert main(["inspect", "sweep/0"]) == 0
