"""Tests that files written by release da70bc6 still work. `outputs.json` has its outputs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from dsn_cli import Centring, Shrinkage, Spline, SplineOptimizer, hold_lipschitz, load
from dsn_cli.cli.main import main
from dsn_cli.runs.directory import RunDirectory
from tests.support.runs import resume_run

RELEASE_DIRECTORY = Path(__file__).parents[1] / "released" / "da70bc6"
OUTPUTS = json.loads((RELEASE_DIRECTORY / "outputs.json").read_text())
FINISHED_RUNS = ("table", "constrained_table", "constrained_cnn", "denoiser", "wasserstein")


@pytest.fixture(autouse=True)
def copy_release(working_directory):
    shutil.copytree(RELEASE_DIRECTORY, working_directory, dirs_exist_ok=True)


def assert_released_outputs(module, name, tolerance=1e-5, dtype=torch.float64):
    inputs, expected = (torch.tensor(values, dtype=dtype) for values in OUTPUTS[name].values())
    torch.testing.assert_close(module.eval()(inputs), expected, rtol=tolerance, atol=tolerance)


def build_library_module():
    convolution = nn.Conv2d(1, 2, 3, padding=1), Centring(2), Spline(2, slopes=(-1, 1))
    return nn.Sequential(
        Shrinkage(1, 8, 3), *convolution, nn.Flatten(), nn.Linear(72, 3), Spline(3)
    )


def assert_training_continues(module, optimizer):
    inputs = torch.tensor(OUTPUTS["library/module"]["inputs"])
    for _ in range(5):
        optimizer.zero_grad()
        module(inputs).square().mean().backward()
        optimizer.step()
    assert_released_outputs(module, "library/module_after_5_steps", 1e-3, torch.float32)


@pytest.mark.parametrize("name", [*FINISHED_RUNS, "search/1"])
@pytest.mark.slow
def test_run_predicts_certifies_and_inspects(name):
    assert_released_outputs(load(name), name)
    assert main(["certify", name, "--quick", "--norm", "l2"]) == 0
    assert main(["inspect", name]) == 0


@pytest.mark.parametrize(("name", "stem"), [("table", "houses"), ("constrained_table", "groups")])
def test_table_predictions_match_release(name, stem):
    assert main(["predict", name, f"{stem}.csv", "--out", "actual.csv"]) == 0
    expected = pd.read_csv(f"{stem}_predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("actual.csv"), expected, rtol=1e-5)


def test_json_export_is_superset_of_released_export():
    assert main(["export", "table", "--format", "json", "--out", "actual.json"]) == 0
    actual = json.loads(Path("actual.json").read_text())
    expected = json.loads(Path("table/export/model.json").read_text())
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["denoiser", "constrained_cnn"])
def test_certificate_has_the_released_upper_bound(name):
    expected = json.loads(Path(name, "certificates/l2.json").read_text())
    assert main(["certify", name, "--norm", "l2", "--quick", "--out", "actual.json"]) == 0
    actual = json.loads(Path("actual.json").read_text())
    assert actual["upper"] == pytest.approx(expected["upper"])
    assert actual.get("accuracy") == expected.get("accuracy")


@pytest.mark.parametrize(
    ("name", "uninterrupted"), [("interrupted", "table"), ("interrupted_cnn", "constrained_cnn")]
)
def test_resumed_run_matches_uninterrupted_run(name, uninterrupted):
    resume_run(RunDirectory.open(name))
    assert_released_outputs(load(name), uninterrupted, 2e-3)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_extended_run_keeps_splits(name):
    run = RunDirectory.open(name)
    record, epochs = run.read_record(), run.read_config().train.epochs + 1
    splits = {path: path.read_text() for path in run.path.glob("splits.csv")}
    run.write_config(run.read_config().replace_values({"train.epochs": epochs}))
    resume_run(run)
    assert run.read_status() == "finished" and run.read_rows("metrics.csv")[-1]["epoch"] == epochs
    assert all(run.read_record()[key] == record[key] for key in ("rows", "data_hash"))
    assert splits == {path: path.read_text() for path in splits}


@pytest.mark.slow
def test_search_syncs_resumes_and_reports(mlflow_client):
    assert main(["sync", "search"]) == 0
    experiment_id = mlflow_client.get_experiment_by_name("dsn").experiment_id
    assert [run.info.status for run in mlflow_client.search_runs([experiment_id])] == [
        "FINISHED"
    ] * 4
    assert main(["resume", "search", "train.epochs=3"]) == 0
    rows = [RunDirectory.open(f"search/{job}").read_rows("metrics.csv")[-1] for job in range(3)]
    assert [row["epoch"] for row in rows] == [3, 3, 3]
    assert len(pd.read_csv("search/report/runs.csv")) == 3


@pytest.mark.parametrize("name", ["module", "converted"])
def test_pickled_module_matches_released_outputs(name):
    module = torch.load(f"library/{name}.pt", weights_only=False)
    assert_released_outputs(module, f"library/{name}", dtype=torch.float32)


@pytest.mark.parametrize("name", ["table", "denoiser"])
def test_pickled_network_matches_released_outputs(name):
    assert_released_outputs(torch.load(f"library/{name}_network.pt", weights_only=False), name)


def test_state_dicts_continue_training():
    module = build_library_module()
    module.load_state_dict(torch.load("library/module_state.pt"))
    optimizer = SplineOptimizer(module, lam=1e-3, lr=1e-2)
    optimizer.load_state_dict(torch.load("library/optimizer_state.pt"))
    assert_training_continues(module, optimizer)


def test_pickled_optimizer_continues_training():
    optimizer = torch.load("library/optimizer.pt", weights_only=False)
    assert_training_continues(optimizer.model, optimizer)


def test_state_dict_of_a_constrained_module_loads():
    layers = nn.Conv2d(1, 2, 3, padding=1), Spline(2, init="abs"), nn.Flatten(), nn.Linear(72, 3)
    module = nn.Sequential(*layers)
    hold_lipschitz(module, SplineOptimizer(module, lam=1e-3), (1, 6, 6))
    module.load_state_dict(torch.load("library/constrained_state.pt"))
    assert_released_outputs(module, "library/constrained", dtype=torch.float32)
