"""Networks with `model.increasing` and `model.decreasing` are monotone after every step."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.constraints.signs import FREE, create_signed_ball
from dsn_cli.tasks import create_task
from tests.support.monotone import (
    MONOTONE_OVERRIDES,
    SMALL_TABLE_OVERRIDES,
    create_wave_table,
    measure_violation,
    sweep_input,
)
from tests.support.runs import assert_same_run, resume_run, stop_after_steps
from tests.support.tables import create_normal_table, write_table

TOLERANCE = 1e-9
TARGETS = {
    "value": lambda frame: frame,
    "class": lambda frame: frame.assign(y=np.where(frame.y > 1, "yes", "no")),
    "count": lambda frame: frame.assign(y=np.exp(frame.y / 3)),
    "pair": lambda frame: frame.assign(z=frame.c - frame.y / 2 + frame.a),
}
CASES = {
    "regression": ("value",),
    "ensemble": ("class", "model.members=3"),
    "poisson": ("count", "train.loss=poisson"),
    "two targets": ("pair", "data.target=[y,z]", "model.members=2"),
    "plain recipe": ("class", "recipe=plain"),
    "one neuron": ("class", "recipe=plain", "model.hidden=[]"),
    "shared inputs": ("value", "model.input_splines=false", "model.members=2"),
    "relu": ("value", "activation=relu"),
    "prelu": ("class", "activation=prelu", "train.lr=0.3"),
    "sgd": ("value", "train.optimizer=sgd"),
    "additive": ("class", "model.hidden=[]"),
    "l2": ("value", "lipschitz.max=3"),
    "l2 ensemble": ("class", "lipschitz.max=2", "model.members=2", "model.input_splines=false"),
    "l1": ("pair", "data.target=[y,z]", "lipschitz.max=300", "lipschitz.norm=l1"),
    "l2 additive": ("value", "lipschitz.max=1", "model.hidden=[]", "model.members=2"),
}


def train_network(job):
    list(job.trainer.run(logs_epochs=False))
    return job.network.eval()


@pytest.fixture
def list_overrides(tmp_path):
    def write_case(target, *overrides):
        frame = TARGETS[target](create_wave_table())
        return write_table(frame, tmp_path / "table.csv", *SMALL_TABLE_OVERRIDES, *overrides)

    return write_case


@pytest.mark.parametrize("case", CASES)
def test_network_is_monotone_throughout_training(case, make_job, list_overrides):
    trainer = make_job(*list_overrides(*CASES[case]), *MONOTONE_OVERRIDES).trainer
    assert measure_violation(trainer.network) <= TOLERANCE
    for _ in trainer.run(logs_epochs=False):
        assert measure_violation(trainer.network) <= TOLERANCE
    if trainer.constraint is not None:
        assert trainer.constraint.compute_proven_constant() <= trainer.config.lipschitz.max
    assert sweep_input(trainer.network, 0).max() > 1e-6
    assert sweep_input(trainer.network, 1).min() < -1e-6


@pytest.mark.slow
@pytest.mark.parametrize("override", ["model.members=2", "lipschitz.max=2"])
def test_calibrated_probability_is_monotone(override, train_run, list_overrides):
    network = train_run(*list_overrides("class", override), *MONOTONE_OVERRIDES).load_network()
    assert network.interface.logit_scales or (network.body[-1].scale != 1).all()
    inputs = torch.linspace(-4, 4, 200)[:, None] * torch.tensor([1, -1, 0])
    changes = create_task(network).compute_predictions(inputs)[:, 1].diff()
    assert changes.min() >= -1e-6 and changes.sum() > 0.01


def test_unconstrained_network_violates_the_directions(make_job, list_overrides):
    assert measure_violation(train_network(make_job(*list_overrides("value")))) > 0.01


@pytest.mark.parametrize("activation", ["spline", "relu"])
def test_monotone_network_fits_a_function_that_is_neither_convex_nor_concave(
    activation, make_job, tmp_path
):
    frame = create_normal_table(800)
    frame["y"] = np.tanh(2 * (frame.a - frame.b)) + np.cos(2 * frame.c)
    overrides = "model.hidden=[24,24]", "model.dropout=0", "train.epochs=12", "train.lr=0.02"
    table = write_table(frame, tmp_path / "table.csv", *SMALL_TABLE_OVERRIDES, *overrides)
    job = make_job(*table, *MONOTONE_OVERRIDES, f"activation={activation}")
    test = job.trainer.splits["test"]
    assert (train_network(job).body(test.inputs) - test.targets).square().mean() < 0.05


def test_initial_outputs_of_a_deep_network_keep_their_scale(make_job, list_overrides):
    overrides = list_overrides("value", "model.hidden=[64,64,64,64,64]")
    trainers = [make_job(*overrides, *extra).trainer for extra in ((), MONOTONE_OVERRIDES)]
    expected, actual = (t.body.eval()(t.splits["train"].inputs).detach() for t in trainers)
    assert 0.5 < actual.std() / expected.std() < 2
    assert (actual.mean() - expected.mean()).abs() < expected.std()


@pytest.mark.slow
def test_resumed_run_equals_an_uninterrupted_one(train_run, list_overrides):
    overrides = *list_overrides("value", "model.members=2"), *MONOTONE_OVERRIDES
    run = train_run(*overrides, should_stop=stop_after_steps(7))
    resume_run(run)
    assert_same_run(run, train_run(*overrides))
    assert measure_violation(run.load_network()) <= TOLERANCE


@pytest.mark.slow
def test_fine_tuning_inherits_the_directions(train_run, make_job, list_overrides, tmp_path):
    parent = train_run(*list_overrides("value"), *MONOTONE_OVERRIDES)
    frame = create_wave_table(400)[200:].eval("y = -y")
    table = write_table(frame, tmp_path / "reversed.csv", f"train.start_from={parent.path}")
    for extra in ((), ("lipschitz.max=2",)):
        network = train_network(make_job(*table, *SMALL_TABLE_OVERRIDES, *extra))
        assert network.interface.monotone == {"a": "increasing", "b": "decreasing"}
        assert measure_violation(network) <= TOLERANCE
    experiment = tmp_path / "experiment.yaml"
    experiment.write_text("model: {increasing: [c]}")
    for override in ("model.increasing=[a,c]", f"experiment={experiment}"):
        with pytest.raises(
            DsnError, match=r"keeps that run's network, with model.increasing=\['a'\]"
        ):
            make_job(*table, override)


@pytest.mark.parametrize("input_splines", [True, False])
def test_dates_booleans_and_empty_cells(input_splines, make_job, tmp_path):
    frame = create_normal_table(300)
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta((frame.a + 4) * 200, "D").dt.round("h")
    is_empty = frame.c > 1
    y = frame.a + 3 * (day.dt.day_of_week > 4) + (frame.b > 0) + frame.c - 8 * is_empty
    frame = pd.DataFrame({"day": day, "flag": frame.b > 0, "c": frame.c.mask(is_empty), "y": y})
    overrides = "model.increasing=[day,c]", "model.decreasing=flag", "model.dropout=0"
    table = write_table(frame, tmp_path / "table.csv", *SMALL_TABLE_OVERRIDES, *overrides)
    network = train_network(make_job(*table, f"model.input_splines={input_splines}"))
    changes = {name: sweep_input(network, i) for i, name in enumerate(network.interface.features)}
    assert min(changes[name].min() for name in ("day", "flag=False", "c")) >= -TOLERANCE
    assert changes["flag=True"].max() <= TOLERANCE
    assert not changes["day (weekday)"].any()
    assert changes["c (empty)"].min() < -0.01


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (1, 5)])
@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("l1", 1)])
def test_signed_ball_contains_its_projections(shape, norm, order):
    generator = torch.Generator().manual_seed(0)
    rows, columns = shape
    indices = torch.randint(4, (2 * rows, columns), generator=generator)
    signs = torch.tensor([1, -1, 0, FREE])[indices]
    for radius, scale in itertools.product((1, 3), (0.1, 3, 1e30)):
        project = create_signed_ball(signs, norm, radius, members=2).project
        q = project(scale * torch.randn(signs.shape, generator=generator))
        assert not (q * signs < 0).any() and not q[signs == 0].any()
        assert torch.linalg.matrix_norm(q.view(2, *shape).double(), order).max() <= radius * (
            1 + 1e-6
        )
        torch.testing.assert_close(project(q), q)
    assert project(torch.full_like(signs, torch.nan)).isnan().any()  # reported as a divergence
