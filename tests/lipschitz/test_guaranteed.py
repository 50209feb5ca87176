"""Tests training runs with `lipschitz.max`."""

import copy

import numpy as np
import pytest
import torch

from dsn_cli import SplineOptimizer, hold_lipschitz, lipschitz_bounds, load
from dsn_cli.lipschitz.constraints.units import NetworkConstraint
from dsn_cli.lipschitz.constraints.weights import UNIT_MATRICES, create_norm_ball


def measure_run_slope(run, norm="l2"):
    """Return the largest Jacobian norm at random points near the data, in the data's units."""
    network = load(run.path).double()
    x = torch.randn(300, *network.interface.input_shape, generator=torch.manual_seed(0))
    x = network.input_scaling.denormalize(x)
    jacobians = torch.autograd.functional.jacobian(lambda x: network(x).sum(0), x)
    return torch.linalg.matrix_norm(jacobians.flatten(2).transpose(0, 1), int(norm[1])).max()


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize(
    "overrides",
    [["data=wine"], ["data=linnerud"], ["data=digits", "activation=prelu"], ["data=wave"]],
)
def test_constant_holds_in_data_units(train_run, norm, overrides):
    settings = ["lipschitz.max=0.7", f"lipschitz.norm={norm}", "model.hidden=[20,6]"]
    run = train_run(*settings, *overrides, "train.epochs=10", "train.lr=0.05")
    assert (
        0
        < measure_run_slope(run, norm)
        <= min(run.read_summary()["metrics"]["lipschitz/guaranteed"], 0.7)
    )


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_binding_constant_is_attained(train_run, norm):
    settings = ["lipschitz.max=0.05", f"lipschitz.norm={norm}", "model.hidden=[]"]
    network = load(train_run("data=wave", *settings, "train.epochs=200").path).double()
    x = torch.linspace(-1, 1, 2001, dtype=torch.float64)
    assert 0.049 < (network(x[:, None]).flatten().diff() / x.diff()).abs().max() <= 0.05


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("activation", ["spline", "relu"])
def test_loose_constant_does_not_degrade_regression(train_run, norm, activation):
    settings = ["data=diabetes", f"activation={activation}", f"lipschitz.norm={norm}"]
    run = train_run(*settings, "lipschitz.max=1e5")
    metrics = run.read_summary()["metrics"]
    assert metrics["loss/val"] < 0.9  # predicting the mean gives about 1
    assert measure_run_slope(run, norm) <= min(metrics["lipschitz/guaranteed"], 1e5)


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("l1", 1)])
def test_norm_ball_rescales_only_infeasible_matrices(norm, order):
    q = torch.randn(3, 7, generator=torch.manual_seed(0))
    assert torch.equal(create_norm_ball(norm, 50).retract(q), q)
    assert torch.linalg.matrix_norm(create_norm_ball(norm, 1.5).retract(q), order) == pytest.approx(
        1.5
    )


def test_constrained_classifier_learns_with_adaptive_knots(train_run):
    run = train_run("lipschitz.max=1", "model.hidden=[32]", "train.epochs=10")
    assert run.read_summary()["metrics"]["accuracy/test"] > 0.9
    assert run.read_rows("knots.csv")[0] != run.read_rows("knots.csv")[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "constant"), [("classification", 1), ("regression", 5)])
@pytest.mark.parametrize("recipe", ["table", "plain"])
def test_large_scale_column_does_not_dominate_small_scale_column(
    train_run, tmp_path, task, constant, recipe
):
    age, income = np.random.default_rng(0).normal([[40], [5e4]], [[10], [2e4]], (2, 400))
    y = np.where(age > 40, "old", "young") if task == "classification" else age
    rows = (",".join(map(str, row)) for row in zip(age, income, y, strict=True))
    (path := tmp_path / "mixed.csv").write_text("\n".join(["age,income,y", *rows]))
    overrides = ["data=csv", f"data.path={path}", "data.target=y", "model.hidden=[8]"]
    overrides += ["reg.lambda=1e-4", "train.weight_decay=0", f"recipe={recipe}", "data.keep=age"]
    run = train_run(*overrides, f"lipschitz.max={constant}", "train.epochs=100", "train.lr=0.02")
    metrics = run.read_summary()["metrics"]
    assert metrics.get("accuracy/test", 1) > 0.93 and metrics.get("error/rmse_test", 0) < 2
    assert measure_run_slope(run) <= constant


def test_tf32_rounding_excess_is_projected_after_training(train_run, monkeypatch):
    exact_set = UNIT_MATRICES["l2"]

    def round_to_tf32(q):  # 10 mantissa bits
        return (q.view(torch.int32) + 2**12 & -(2**13)).view_as(q).view(q.dtype)

    def retract_in_tf32(q):
        return (
            exact_set.retract(q)
            if q.dtype == torch.float64
            else round_to_tf32(exact_set.retract(q).contiguous())
        )

    monkeypatch.setitem(UNIT_MATRICES, "l2", exact_set._replace(retract=retract_in_tf32))
    run = train_run("data=digits", "lipschitz.max=1", "model.hidden=[16]", "train.epochs=2")
    assert run.read_status() == "finished"
    network = load(run.path).double()
    norms = [torch.linalg.matrix_norm(m.weight, 2) for m in network.body[1::2]]
    assert 0.999 < np.prod(torch.stack(norms).tolist()) <= 1


@pytest.mark.parametrize(
    ("data", "constant", "units"),
    [("digits", 1, "scaled"), ("digits", 1, "raw"), ("linnerud", 30, "scaled")],
)
def test_constrained_fine_tuning_starts_from_parent_network(train_run, data, constant, units):
    overrides = [f"data={data}", f"lipschitz.max={constant}", "model.hidden=[16]", "knots.rounds=0"]
    parent_run = train_run(*overrides, f"lipschitz.units={units}", "train.epochs=3")
    fine_tuned_run = train_run(
        *overrides, f"train.start_from={parent_run.path}", "train.epochs=1", "train.lr=1e-9"
    )
    parent, fine_tuned = load(parent_run.path), load(fine_tuned_run.path)
    x = parent.input_scaling.denormalize(torch.rand(20, *parent.interface.input_shape))
    torch.testing.assert_close(fine_tuned(x), parent(x), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_fine_tuning_can_add_and_remove_constraint(train_run):
    overrides = ["data=wine", "model.hidden=[8]", "train.epochs=1", "train.lr=1e-9"]
    unconstrained_run = train_run(*overrides[:2], "train.epochs=20")
    constrained_run = train_run(
        *overrides, f"train.start_from={unconstrained_run.path}", "lipschitz.max=1"
    )
    untrained_run = train_run(*overrides, "lipschitz.max=1")
    accuracy_gain = (
        constrained_run.read_summary()["metrics"]["accuracy/train"]
        - untrained_run.read_summary()["metrics"]["accuracy/train"]
    )
    # The projection onto orthonormal weights preserves only part of the accuracy.
    assert accuracy_gain > 0.25 and measure_run_slope(constrained_run) <= 1
    unconstrained_network = load(
        train_run(*overrides, f"train.start_from={constrained_run.path}").path
    )
    assert (
        unconstrained_network.output_scaling.scale == 1
    )  # its probabilities equal those in the loss


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("activation", ["abs", "groupsort"])
def test_abs_and_groupsort_satisfy_constant_and_have_bounds(train_run, activation, norm):
    settings = [f"activation={activation}", f"lipschitz.norm={norm}", "model.hidden=[7,4]"]
    run = train_run("data=iris", "lipschitz.max=1", *settings, "train.epochs=40", "train.lr=0.05")
    bounds = lipschitz_bounds(load(run.path), (4,), norm)
    assert 0.2 < measure_run_slope(run, norm) <= min(bounds.values()) <= 1
    assert run.read_summary()["metrics"]["accuracy/train"] > 0.8


@pytest.mark.parametrize(
    "overrides",
    [
        "model.hidden=[8] lipschitz.norm=l2",
        "model.hidden=[8] lipschitz.norm=l1 activation=prelu train.optimizer=sgd",
        "model=cnn model.channels=[2] model.hidden=[8] model.batch_norm=false",
    ],
)
def test_trainer_and_hold_lipschitz_take_identical_steps(make_job, overrides):
    settings = "lipschitz.max=3 lipschitz.units=raw knots.rounds=0 reg.lambda=1e-3 reg.mu=1e-4"
    settings += " train.weight_decay=0.1 train.lr=0.05 train.epochs=1"
    trainer = make_job(*settings.split(), *overrides.split()).trainer
    config, split, model = trainer.config, trainer.splits["train"], copy.deepcopy(trainer.body)
    optimizer = SplineOptimizer(
        model,
        lam=0,
        weight_decay=0.1,
        method=config.train.optimizer,
        spline_lr_scale=config.train.spline_lr_scale,
    )
    shape = trainer.network.interface.input_shape
    hold_lipschitz(model, optimizer, shape, trainer.constraint.gain, config.lipschitz.norm)
    model.load_state_dict(initial_state := copy.deepcopy(trainer.body.state_dict()))
    for rows in trainer.sample_batches(0)[:5]:
        trainer.train_step(rows)
        optimizer.lr, penalty = trainer.optimizer.lr, trainer.optimizer.penalty
        optimizer.penalty.lam, optimizer.penalty.mu = penalty.lam, penalty.mu
        optimizer.zero_grad()
        trainer.loss(model(split.inputs[rows]), split.targets[rows]).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), trainer.body.state_dict(), rtol=0, atol=0)
    assert not any(torch.equal(p, initial_state[name]) for name, p in model.named_parameters())


def test_loose_constant_holds_when_the_last_layer_is_called_twice(make_job):
    trainer = make_job("data=linnerud", "lipschitz.max=1e5", "model.hidden=[]").trainer
    network, layer = trainer.network, torch.nn.Linear(3, 3)
    network.body = torch.nn.Sequential(layer, torch.nn.ReLU(), layer)
    constraint = NetworkConstraint(network, trainer.config.lipschitz, False, limits_gain=True)
    layer.weight.data.mul_(1e9)
    constraint.project()
    assert 1e4 < constraint.compute_proven_constant() <= 1e5
