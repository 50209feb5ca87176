"""Hyperparameter search with `search.trials`, and reports over several run directories."""

import csv
import math
from pathlib import Path

import pytest

from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps import sweep as sweep_module
from dsn_cli.sweeps.plan import make_plan
from dsn_cli.sweeps.search.trials import assign_trial_values

QUICK_OVERRIDES = (
    "data=wine",
    "model.hidden=[4]",
    "train.epochs=3",
    "tracking.plots=false",
    "device=cpu",
)
LAMBDA_INTERVAL = "reg.lambda=tag(log,interval(1e-5,1))"


def create_pending_search(monkeypatch, *overrides):
    """Create and return the directory of a search, without starting any job."""
    with monkeypatch.context() as patch:
        patch.setattr(sweep_module, "_launch_jobs", lambda *_: None)
        assert main(["train", "-m", *QUICK_OVERRIDES, *overrides, "hydra.sweep.dir=s"]) == 130
    return SweepDirectory.open("s")


@pytest.mark.slow
def test_search_converges_on_validation_score_and_avoids_failures(working_directory, monkeypatch):
    sweep, log_lambdas = create_pending_search(monkeypatch, LAMBDA_INTERVAL, "search.trials=40"), []
    for run in sweep.list_jobs():
        assign_trial_values(sweep, run)
        log_lambdas.append(log_lambda := math.log10(run.read_config().reg.lam))
        scores = {
            "accuracy/train": 1,
            "accuracy/val": -abs(log_lambda + 4),
            "accuracy/test": log_lambda,
        }
        run.write_summary("failed" if log_lambda > -1 else "finished", scores)
    # Random search has a median distance of 1.5.
    assert sorted(abs(log_lambda + 4) for log_lambda in log_lambdas[20:])[10] < 0.5
    assert min(log_lambdas) >= -5 and sum(log_lambda > -1 for log_lambda in log_lambdas[20:]) < 4


@pytest.mark.slow
def test_search_resumes_with_lists_seeds_and_two_objectives(mlflow_client, monkeypatch, capsys):
    axes = [
        LAMBDA_INTERVAL,
        "activation=spline,relu",
        "train.batch_size=range(16,65,16)",
        "seed=3,4",
    ]
    sweep = create_pending_search(
        monkeypatch, *axes, "search.trials=4", "search.aims=score_and_bound"
    )
    assign_trial_values(sweep, sweep.list_jobs()[0])
    first_lambda = sweep.list_jobs()[0].read_config().reg.lam
    assert main(["resume", "s", "reg.lambda=1"]) == 2
    assert main(["resume", "s", "train.epochs=4", "hydra.launcher.n_jobs=2"]) == 0
    configs = [job.read_config() for job in sweep.list_jobs()]
    assert [config.seed for config in configs] == [3, 4] * 4 and configs[0].reg.lam == first_lambda
    assert all(
        first_config.replace_values({"seed": 4}) == second_config
        for first_config, second_config in zip(configs[::2], configs[1::2], strict=True)
    )
    rows = list(csv.DictReader(Path("s/report/runs.csv").read_text().splitlines()))
    assert len({row["reg.lambda"] for row in rows}) == 4
    for row, config, job in zip(rows, configs, sweep.list_jobs(), strict=True):
        assert (float(row["reg.lambda"]), row["activation"]) == (
            config.reg.lam,
            config.activation.name,
        )
        assert config.train.batch_size in (16, 32, 48, 64) and config.train.epochs == 4
        logged_data = mlflow_client.get_run(job.read_summary()["mlflow_run_id"]).data
        assert (
            float(logged_data.params["reg.lambda"])
            == logged_data.metrics["hparam/lambda"]
            == config.reg.lam
        )
    assert Path("s/report/pareto.pdf").exists() and "Best on validation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([LAMBDA_INTERVAL], "Add search.trials"),
        (["search.trials=3", "seed=1,2"], "Nothing to search"),
        (["search.trials=3", "reg.mu=tag(log,interval(0,1))"], "above 0 with log"),
        (["search.trials=3", "train.warmup=interval(0,2)"], "train.warmup=2"),
        (["search.trials=3", LAMBDA_INTERVAL, "data=wine,iris"], "Set data.name to one value"),
        (["search.trials=3", LAMBDA_INTERVAL, "data.val_fraction=0"], "validation data"),
        (["search.trials=3", LAMBDA_INTERVAL, "reg.mu=${reg.lambda}"], "reg.mu depends on"),
    ],
)
def test_invalid_search_is_rejected(overrides, message):
    with pytest.raises(DsnError, match=message):
        make_plan(overrides, True)


def test_report_groups_runs_by_differing_settings(train_run, tmp_path):
    settings = [("seed=0",), ("seed=1",), ("activation=relu",)]
    runs = [train_run(*QUICK_OVERRIDES, *overrides) for overrides in settings]
    assert (
        main(["report", *(str(run.path) for run in [*runs, runs[0]]), "--out", str(tmp_path)]) == 0
    )
    heading, _, *rows = (tmp_path / "table.md").read_text().splitlines()[:4]
    mean_percent = sum(run.read_summary()["metrics"]["accuracy/val"] for run in runs[:2]) * 50
    assert heading.startswith("| activation | n |")
    assert rows[0].startswith(f"| spline | 2 | {mean_percent:.2f} ±") and rows[1].startswith(
        "| relu | 1 |"
    )


@pytest.mark.slow
def test_custom_model_argument_is_searchable(working_directory, monkeypatch):
    monkeypatch.setattr(sweep_module, "generate_report", lambda *_: None)
    Path("searched.py").write_text(
        "from torch.nn import *\n"
        "def build(shape, outputs, width):\n"
        "    return Sequential(Linear(*shape, width), ReLU(), Linear(width, outputs))"
    )
    model_overrides = [
        "model=custom",
        "model._target_=searched.build",
        "+model.width=int(interval(2,99))",
    ]
    common_overrides = [
        *QUICK_OVERRIDES[2:],
        "search.trials=2",
        "hydra/launcher=basic",
        "hydra.sweep.dir=s",
    ]
    assert main(["train", "-m", "data=wine", *model_overrides, *common_overrides]) == 0
    for job in SweepDirectory.open("s").list_jobs():
        assert (
            job.load_network().body[0].out_features
            == job.read_config().as_flat_dict()["model.width"]
            > 2
        )
