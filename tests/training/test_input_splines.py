"""Input splines on a table's columns, and the automatic settings of a table's run."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli import SplineOptimizer, lipschitz_bounds, load, paper_form, penalty
from dsn_cli.cli.main import main
from dsn_cli.data import outliers
from dsn_cli.networks.export.paper_json import build_checked_paper_json
from dsn_cli.optim.fused_lasso import solve_fused_lasso
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.sweeps.plan import make_plan

SMALL_OVERRIDES = (
    "model.hidden=[12]",
    "reg.lambda=1e-3",
    "train.epochs=30",
    "train.weight_decay=0.5",
)


def make_frame(row_count=400):
    rng = np.random.default_rng(0)
    size, noise, irrelevant = rng.normal(size=(3, row_count))
    kind = rng.choice(["oak", "=elm", "ash"], row_count)
    y = 3 * abs(size) + (kind == "oak") + 0.1 * noise
    return pd.DataFrame({"irrelevant": irrelevant, "kind": kind, "size": 100 + 10 * size, "y": y})


@pytest.fixture(scope="module")
def write_table(tmp_path_factory):
    """Return a function that writes a frame to a CSV file and returns its data overrides."""

    def write_csv(frame):
        frame.to_csv(path := tmp_path_factory.mktemp("table") / "t.csv", index=False)
        return "data=csv", f"data.path={path}", "data.target=y"

    return write_csv


@pytest.fixture(scope="module")
def run(train_run, write_table):
    return train_run(*write_table(make_frame()), *SMALL_OVERRIDES, "tracking.plots=true")


@pytest.mark.parametrize("seed", range(12))
def test_fused_lasso_matches_convex_solver(seed):
    rng = np.random.default_rng(seed)
    size, lam = rng.integers(1, 30), 10 ** rng.uniform(-2, 1)
    y, weights = rng.normal(size=size).cumsum(), 10 ** rng.uniform(-2, 2, size)
    cvxpy = pytest.importorskip("cvxpy")
    s = cvxpy.Variable(size)
    variation = cvxpy.norm1(cvxpy.diff(cvxpy.hstack([0, s, 0])))
    problem = cvxpy.Problem(cvxpy.Minimize(weights @ cvxpy.square(s - y) / 2 + lam * variation))
    optimum = problem.solve()
    solve_fused_lasso(solution := y.copy(), weights, lam, np.empty((5, 2 * size + 3)))
    s.value = solution
    assert problem.objective.value <= optimum + 1e-7


def test_single_spline_reaches_convex_optimum_with_few_knots():
    x, lam = torch.linspace(-2, 2, 17)[:, None], 0.01
    y, layer = x.clamp(-1, 0.5) + 0.05 * (9 * x).sin(), ColumnSplines([True], 16, 1)
    layer.get_parts()[0].initialize_from_data(x)
    optimizer = SplineOptimizer(layer, lam)
    for step in range(1500):
        optimizer.lr = 0.02 * (1 - step / 1500)
        optimizer.zero_grad()
        (loss := (layer(x) - y).square().mean()).backward()
        optimizer.step()
    cvxpy = pytest.importorskip("cvxpy")
    values = cvxpy.Variable(17)  # 8 is x = 0, and 12 is x = 1
    slopes = cvxpy.hstack([0, cvxpy.diff(values) * 4, 0])
    norm = cvxpy.norm1(cvxpy.diff(slopes)) + cvxpy.abs(values[12])
    cost = cvxpy.sum_squares(values - y[:, 0].numpy()) / 17 + lam * norm
    optimum = cvxpy.Problem(cvxpy.Minimize(cost), [values[8] == 0]).solve()
    assert (loss + penalty(layer, lam)).item() == pytest.approx(optimum, rel=2e-3)
    assert paper_form(layer)[0].knots() <= 6


@pytest.mark.slow
def test_paper_json_matches_logged_knots_and_theorem1_bound(run):
    document, metrics = build_checked_paper_json(run.load_network()), run.read_summary()["metrics"]
    weights = np.array(document["layers"][0]["weights"])
    assert weights.sum(0).tolist() == [64, 8, 8, 8, 64] and (weights.sum(1) == 1).all()

    def compute_bv2_norm(neuron):
        anchor_values = [
            neuron["b2"] * s + np.maximum(s - np.array(neuron["tau"]), 0) @ neuron["a"]
            for s in (0, 1)
        ]
        return (
            np.abs(neuron["a"]).sum()
            + abs(neuron["b1"] + anchor_values[0])
            + abs(anchor_values[1] - anchor_values[0])
        )

    layers = [layer["neurons"] for layer in document["layers"]]
    assert np.prod([sum(map(compute_bv2_norm, layer)) for layer in layers]) == pytest.approx(
        metrics["lipschitz/theorem1"]
    )
    logged_knot_counts = list(run.read_rows("knots.csv")[-1].values())[1:]
    assert [len(neuron["a"]) for layer in layers[:-1] for neuron in layer] == logged_knot_counts


@pytest.mark.parametrize(("norm", "order"), [("l1", 1), ("l2", 2), ("linf", np.inf)])
def test_all_bounds_exceed_autograd_slopes(run, norm, order):
    network = run.load_network().double()
    x = network.input_scaling.denormalize(torch.randn(2000, 5, generator=torch.manual_seed(0)))
    (gradients,) = torch.autograd.grad(network(x.requires_grad_()).sum(), x)
    max_slope = torch.linalg.matrix_norm(gradients[:, None], order).max()
    assert 0 < max_slope <= min(lipschitz_bounds(network, (5,), norm).values())


def test_run_fits_data_and_ranks_columns_by_effect(run):
    assert run.read_summary()["metrics"]["error/rmse_test"] < 0.4
    ranking = pd.read_csv(run.path / "plots" / "columns.csv")
    assert ranking.column.tolist() == ["size", "kind", "irrelevant"]
    assert ranking.effect[0] == pytest.approx(2**0.5 * 3 * (1 - 2 / np.pi) ** 0.5, rel=0.2)
    assert (run.path / "plots" / "columns.png").exists()


def test_larger_lambda_reduces_input_knot_count(run, train_run, write_table):
    low_lambda_run = train_run(*write_table(make_frame()), *SMALL_OVERRIDES, "reg.lambda=1e-6")
    assert (
        run.read_summary()["metrics"]["knots/layer1"]
        < low_lambda_run.read_summary()["metrics"]["knots/layer1"] / 3
    )


def test_outlier_input_is_clipped_to_training_range(run):
    x = torch.tensor([[0, 0, 0, 1, size] for size in (200, 1e9, 1e300)], dtype=torch.float64)
    assert len({load(run.path)(row[None]).item() for row in x}) == 1


@pytest.mark.parametrize("limits_targets", [False, True])
def test_training_is_robust_to_outliers(train_run, write_table, tmp_path, limits_targets):
    frame = make_frame(600)
    frame.loc[:5, "size"] = -999999
    if limits_targets:
        frame.loc[6:8, "y"] = 1e7
    frame[400:].to_csv(test_path := tmp_path / "test.csv", index=False)
    overrides = [f"data.test_path={test_path}", f"train.limit_targets={limits_targets}"]
    run = train_run(*write_table(frame[:400]), *overrides, *SMALL_OVERRIDES)
    assert run.read_summary()["metrics"]["error/rmse_test"] < 0.5
    assert ("far beyond all others" in " ".join(run.read_record()["notes"])) == limits_targets


def test_long_tail_and_rare_event_are_not_clipped():
    for values in (np.random.default_rng(0).lognormal(0, 2, 5000), np.r_[np.zeros(999), 1e6]):
        assert (values.clip(*outliers.compute_clip_limits(values)) == values).all()


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_lipschitz_constraint_includes_input_splines(train_run, write_table, norm):
    run = train_run(
        *write_table(make_frame()), *SMALL_OVERRIDES, "lipschitz.max=0.1", f"lipschitz.norm={norm}"
    )
    network = run.load_network().double()
    x = network.input_scaling.denormalize(torch.randn(2000, 5, generator=torch.manual_seed(0)))
    (gradients,) = torch.autograd.grad(network(x.requires_grad_()).sum(), x)
    assert isinstance(network.body[0], ColumnSplines)
    assert 0.03 < torch.linalg.matrix_norm(gradients[:, None], int(norm[1])).max() <= 0.1


def compose_config(*overrides):
    return make_plan(list(overrides), False).jobs[0].config


def test_table_recipe_is_default_only_for_user_tables(write_table):
    csv_overrides = write_table(make_frame(30))
    assert (
        compose_config(*csv_overrides).model.input_splines
        and len(compose_config(*csv_overrides).list_auto_keys()) == 6
    )
    assert compose_config("data=iris", "recipe=table").model.input_splines
    assert not compose_config(*csv_overrides, "activation=relu").model.input_splines
    builtin_config = compose_config("data=iris")
    for config in (
        compose_config(*csv_overrides, "recipe=plain"),
        compose_config(*csv_overrides, "model=mlp", "train.finish=1"),
    ):
        assert (config.model, config.reg, config.train.lr) == (
            builtin_config.model,
            builtin_config.reg,
            builtin_config.train.lr,
        )
    model_config = compose_config("experiment=spline_1d", *csv_overrides, "train.finish=0").model
    assert model_config.hidden == [] and not model_config.input_splines


@pytest.mark.slow
def test_tuning_ignores_test_rows_and_selects_larger_lambda_for_noise(
    train_run, write_table, tmp_path
):
    frame, trials = make_frame(160), []
    noise_frame = frame.assign(y=np.random.default_rng(1).normal(size=160))
    short_overrides = ("model.hidden=[12]", "train.epochs=12", "train.weight_decay=0.5")
    for test_frame in (frame, noise_frame):
        # Shifted, because copies of test rows are excluded from training.
        test_frame = test_frame.assign(size=test_frame["size"] + 0.5)
        test_frame.to_csv(path := tmp_path / "test.csv", index=False)
        run = train_run(*write_table(frame), f"data.test_path={path}", *short_overrides)
        trials.append(run.read_rows("trials.csv"))
    assert trials[0] == trials[1] and len(trials[0]) > 2
    best_trial = min(trials[0], key=lambda row: row["held_out_loss"])
    assert (
        run.read_config().reg.lam == best_trial["reg.lambda"]
        and run.read_config().train.epochs == 12
    )
    assert (
        train_run(*write_table(noise_frame), *short_overrides).read_config().reg.lam
        > run.read_config().reg.lam
    )


@pytest.mark.slow
def test_run_interrupted_during_tuning_resumes_and_logs_chosen_values(
    train_run, write_table, mlflow_client, capsys
):
    overrides = (
        *write_table(make_frame(100)),
        "model.hidden=[4]",
        "reg.lambda=0.01",
        "train.batch_size=50",
    )
    overrides += ("train.weight_decay=0", "data.val_fraction=0.4", "data.test_fraction=0.15")
    interrupted, uninterrupted = (
        train_run(*overrides, should_stop=lambda: True),
        train_run(*overrides),
    )
    assert interrupted.read_status() == "interrupted" and main(["sync", str(interrupted.path)]) == 0
    assert main(["resume", str(interrupted.path)]) == 0
    assert "Chosen: train.epochs=" in capsys.readouterr().out
    assert interrupted.read_summary()["metrics"] == uninterrupted.read_summary()["metrics"]
    mlflow_data = mlflow_client.get_run(interrupted.read_summary()["mlflow_run_id"]).data
    assert mlflow_data.params["train.epochs"] == str(uninterrupted.read_config().train.epochs)
    assert (
        mlflow_data.metrics["hparam/lambda"] == 0.01
        and "neuron_knots/layer1/000" in mlflow_data.metrics
    )


@pytest.mark.slow
def test_certify_inspect_and_export_support_input_splines(run, working_directory):
    for command in (["certify", "--quick"], ["inspect"]):
        assert main([command[0], str(run.path), *command[1:]]) == 0
    certificate = json.loads((run.path / "certificates" / "l1.json").read_text())
    assert 0.25 < certificate["lower"] <= certificate["upper"]
    pytest.importorskip("onnxruntime")
    assert main(["export", str(run.path), "--format", "onnx"]) == 0
