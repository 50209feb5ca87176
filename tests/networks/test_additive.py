"""`model.hidden=[]` on a table is a sum of one sparse spline for each column."""

import itertools

import numpy as np
import pytest
import torch
import yaml

from dsn_cli.config import Config
from dsn_cli.config.migrations import restore_config
from dsn_cli.networks.storage import load_network, serialize_network
from dsn_cli.optim.knots.breakpoints import select_breakpoints
from dsn_cli.splines.module import Spline
from dsn_cli.tasks import load_raw_data, prepare_dataset
from dsn_cli.training.setup import create_network
from tests.support.runs import assert_same_run, resume_run, stop_after_steps
from tests.support.tables import create_normal_table, write_table

OVERRIDES = ("model.hidden=[]", "reg.lambda=1e-5", "train.batch_size=128", "train.epochs=2")


def create_additive_table(row_count):
    frame = create_normal_table(row_count)
    frame["kind"] = np.resize(["p", "q", "r"], row_count)
    signal = frame.a.abs() - frame.b.clip(-1, 1) + (frame.kind == "q")
    return frame.assign(y=signal + 0.2 * frame.y), signal


def test_piecewise_linear_effects_are_recovered_with_few_knots(make_job, tmp_path):
    frame, signal = create_additive_table(2000)
    job = make_job(*write_table(frame, tmp_path / "table.csv", *OVERRIDES, "train.epochs=30"))
    list(job.trainer.run(logs_epochs=False))
    inputs = np.column_stack([frame.a, frame.b, frame.c, *(frame.kind == k for k in "pqr")])
    errors = job.network.eval()(torch.from_numpy(inputs)).detach()[:, 0].numpy() - signal
    assert np.sqrt(np.mean(errors**2)) < 0.06
    knot_counts = list(job.trainer.evaluate_epoch().neuron_knots.values())
    assert not any("no Spline" in note for note in job.notes)
    assert sum(knot_counts[:3]) <= 35  # of 771 breakpoints


@pytest.mark.parametrize(
    ("target", "members", "spline_count"),
    [("y", 1, 6), ("sign", 1, 6), ("kind", 1, 9), ("[y,c]", 1, 10), ("[y,c]", 2, 20)],
)
def test_outputs_are_sums_over_the_columns(target, members, spline_count, make_job, tmp_path):
    frame, _ = create_additive_table(300)
    frame = frame.assign(sign=frame.y > 1, y=frame.y + frame.a * frame.b)
    excluded = [name for name in ("y", "sign") if name not in target]
    overrides = f"data.target={target}", f"data.exclude={excluded}", f"model.members={members}"
    job = make_job(*write_table(frame, tmp_path / "table.csv", *OVERRIDES, *overrides))
    list(job.trainer.run(logs_epochs=False))
    network = load_network(
        serialize_network(job.network, job.config.model, job.config.activation)
    ).double()
    assert network.body[0].num_features == spline_count
    origin = torch.zeros(len(network.interface.features)).double()
    x = torch.linspace(0.5, 1, len(origin)).double()
    single_changes = network(origin + (x - origin).diag()) - network(origin[None])
    torch.testing.assert_close(
        network(x[None]) - network(origin[None]), single_changes.sum(0)[None]
    )
    assert single_changes.all()


def test_rare_class_is_learned_by_the_intercept(make_job, tmp_path):
    frame = create_normal_table(1000).eval("y = y > 1.9")
    job = make_job(*write_table(frame, tmp_path / "table.csv", *OVERRIDES, "train.epochs=6"))
    list(job.trainer.run(logs_epochs=False))
    assert job.network(torch.zeros(1, 3)).softmax(1)[0, 1] < 2 * frame.y.mean()


@pytest.mark.slow
def test_run_resumes_exactly_after_the_pruning(train_run, tmp_path):
    frame, _ = create_additive_table(300)
    overrides = write_table(frame, tmp_path / "table.csv", *OVERRIDES, "train.epochs=10")
    run = train_run(*overrides, should_stop=stop_after_steps(18))
    resume_run(run)
    assert_same_run(run, train_run(*overrides))


def test_stored_config_is_a_valid_experiment(make_job, tmp_path):
    config = make_job(*write_table(create_normal_table(50), tmp_path / "t.csv", *OVERRIDES)).config
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config.as_dict()))
    assert make_job(f"experiment={path}").config.model.is_additive


def test_earlier_runs_and_other_recipes_keep_their_trained_layer(tmp_path):
    create_normal_table(50).to_csv(path := tmp_path / "table.csv", index=False)
    data = {"name": "csv", "path": str(path), "target": "y"}
    stored = Config(data=data, model={"hidden": []}, train={"batch_size": 8}).as_dict()
    assert stored["model"].pop("sums_columns")
    plain = Config(recipe="plain", data=data, model={"hidden": [], "input_splines": True})
    for config in (restore_config(stored), plain):
        body = create_network(config, prepare_dataset(load_raw_data(config), config)).body
        assert body[0].num_features > 3 and isinstance(body[-1], Spline)


@pytest.mark.parametrize("knot_cost", [1e-3, 0.05, 0.3, 10])
def test_selected_breakpoints_are_the_best_of_all_subsets(knot_cost):
    generator = np.random.default_rng(0)
    x, y = generator.lognormal(size=9).cumsum(), generator.normal(size=(9, 2))
    weights = generator.uniform(size=9)

    def compute_cost(indices):
        errors = [np.interp(x, x[indices], column[indices]) - column for column in y.T]
        return weights @ np.square(errors).mean(0) + knot_cost * len(indices)

    subsets = (np.flatnonzero([1, *mask, 1]) for mask in itertools.product([0, 1], repeat=7))
    expected = min(subsets, key=compute_cost)
    assert select_breakpoints(x, y, weights, knot_cost).tolist() == expected.tolist()
