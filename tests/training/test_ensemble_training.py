"""An ensemble's folds, its out-of-fold scores, and the pilots that choose its settings."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import log_loss

from dsn_cli.config import Config
from dsn_cli.data.partition import NO_FOLD
from dsn_cli.data.splits import Split
from dsn_cli.tasks import load_raw_data, prepare_dataset
from dsn_cli.training.fit import TrainingSession
from dsn_cli.training.folds import MemberFolds, assign_row_folds
from dsn_cli.training.loop import Trainer
from dsn_cli.training.pilot import Pilot
from dsn_cli.training.setup import create_network

CPU = torch.device("cpu")
FIXED_VALUES = {
    "model.hidden": [16],
    "model.members": 4,
    "model.dropout": 0.0,
    "reg.lambda": 1e-3,
    "train.epochs": 4,
    "train.batch_size": 32,
    "train.weight_decay": 0.1,
    "train.log_every": 1,
}


def make_frame(row_count=160, noise=0.1):
    rng = np.random.default_rng(0)
    a, b, errors = rng.normal(size=(3, row_count))
    return pd.DataFrame({"a": a, "b": b, "y": np.sin(3 * a) * b + noise * errors})


@pytest.fixture
def prepare_table(tmp_path):
    """Return a function from a frame and config changes to the config and the dataset."""

    def prepare(frame, changes=FIXED_VALUES, **data):
        frame.to_csv(path := tmp_path / "t.csv", index=False)
        data = {"name": "csv", "path": str(path), "target": "y"} | data
        config = Config(data=data, device="cpu").replace_values(changes)
        return config, prepare_dataset(load_raw_data(config), config)

    return prepare


def train_to_end(config, dataset):
    session = TrainingSession(config, dataset)
    session.run()
    return session.trainer


@pytest.mark.parametrize(
    ("values", "members", "val_fraction"),
    [
        ({}, 8, 0),
        ({"model": {"members": 1}}, 1, 0.1),
        ({"model": {"members": 2}, "data": {"val_fraction": 0.3}}, 2, 0.3),
        ({"data": {"time": "t"}}, 8, 0.1),
        ({"activation": {"name": "groupsort"}}, 1, 0.1),
        ({"recipe": "plain"}, 1, 0.1),
    ],
)
def test_only_an_ensemble_has_no_default_validation_split(values, members, val_fraction):
    data = {"name": "csv", "path": "t.csv", "target": "y"} | values.get("data", {})
    config = Config(**values | {"data": data})
    assert (config.model.members, config.data.val_fraction) == (members, val_fraction)


def test_folds_are_stratified_and_keep_groups_together(prepare_table):
    frame = make_frame(400).assign(patient=np.arange(400) // 5)
    frame["y"] = np.where(frame.patient % 4, "no", "yes")
    config, dataset = prepare_table(frame, group="patient")
    rows = frame.iloc[dataset.rows["train"]].assign(
        fold=assign_row_folds(config, dataset, 8).numpy()
    )
    assert (rows.groupby("patient").fold.nunique() == 1).all()
    assert (pd.crosstab(rows.fold, rows.y).to_numpy() == [30, 10]).all()


def test_folds_by_time_are_consecutive_periods(prepare_table):
    frame = make_frame().assign(day=np.random.default_rng(0).permutation(160))
    config, dataset = prepare_table(frame, time="day")
    folds = assign_row_folds(config, dataset, 4).numpy()
    assert (np.diff(folds[frame.day.values[dataset.rows["train"]].argsort()]) >= 0).all()
    assert np.bincount(folds).tolist() == [28] * 4


def test_pilot_scores_a_split_by_time_on_the_later_rows(prepare_table):
    changes = FIXED_VALUES | {"reg.lambda": "auto", "train.epochs": 1}
    config, dataset = prepare_table(make_frame().assign(day=np.arange(160)), changes, time="day")
    dataset.splits["val"].targets.add_(100)
    losses = [trial.loss for trial in Pilot(config, dataset).run(CPU) if trial]
    assert losses == pytest.approx([100**2] * 4, rel=0.02)


def test_tiny_table_trains_every_member_on_all_rows(prepare_table):
    config, dataset = prepare_table(make_frame(12))
    assert (assign_row_folds(config, dataset, 8) == NO_FOLD).all()
    assert "loss/val" not in train_to_end(config, dataset).evaluate_epoch(True).metrics


def test_member_does_not_depend_on_the_targets_of_its_fold(prepare_table):
    config, dataset = prepare_table(make_frame())
    trainer, train = train_to_end(config, dataset), dataset.splits["train"]
    targets = train.targets + 5 * trainer.folds.is_held_out[:, 1:2]
    dataset.splits["train"] = Split(train.inputs, targets)
    outputs = [
        t.compute_member_outputs(train.inputs) for t in (trainer, train_to_end(config, dataset))
    ]
    assert ((outputs[0] - outputs[1]).abs().amax((0, 2)) < 1e-4).tolist() == [0, 1, 0, 0]


def test_gradient_scale_divides_lambda(prepare_table):
    config, dataset = prepare_table(make_frame(), FIXED_VALUES | {"knots.rounds": 0})
    row_folds, outputs = assign_row_folds(config, dataset, 4), []
    for lam, scale in ((0.001, 0.125), (0.008, 1.0), (0.001, 1.0)):
        config = config.replace_values({"reg.lambda": lam, "train.optimizer": "adam"})
        folds = MemberFolds(row_folds, torch.arange(4), torch.full((4,), scale))
        trainer = Trainer(config, create_network(config, dataset), dataset, CPU, folds)
        list(trainer.run(logs_epochs=False))
        outputs.append(trainer.compute_member_outputs(dataset.splits["train"].inputs))
    assert (outputs[0] - outputs[1]).abs().max() < 0.02 * (outputs[0] - outputs[2]).abs().max()


def test_validation_scores_and_temperature_come_from_out_of_fold_outputs(prepare_table):
    frame = make_frame(600, noise=1).assign(y=lambda f: np.where(f.y + f.a > 0, "yes", "no"))
    config, dataset = prepare_table(frame, FIXED_VALUES | {"train.lr": 0.05, "train.epochs": 8})
    trainer, train = train_to_end(config, dataset), dataset.splits["train"]
    rows, members = trainer.folds.is_held_out.nonzero().T
    with torch.no_grad():
        logits = trainer.body[:-1](train.inputs).view(-1, 4, 2)[rows, members].double()

    def compute_log_loss(scale):
        return log_loss(train.targets[rows], (scale * logits).softmax(1))

    scale, metrics = trainer.body[-1].scale[0].item(), trainer.evaluate_epoch(True).metrics
    assert len(rows) == len(train) // 2
    assert metrics["loss/val"] == pytest.approx(compute_log_loss(scale), rel=1e-5)
    best_scale = minimize_scalar(compute_log_loss, bounds=(0.1, 5)).x
    assert 0.5 < np.log(scale) / np.log(best_scale) < 1  # the prior shrinks it toward 1


def test_resumed_ensemble_equals_an_uninterrupted_one(train_run, make_job, tmp_path):
    make_frame().assign(y=lambda f: f.y > 0).to_csv(path := tmp_path / "t.csv", index=False)
    overrides = ["data=csv", f"data.path={path}", "data.target=y", "model.hidden=[16]"]
    overrides += ["reg.lambda=1e-3", "train.epochs=4"]
    polls = iter(range(100))
    run, expected = (
        train_run(*overrides, should_stop=lambda: next(polls) == 9),
        train_run(*overrides),
    )
    assert run.read_status() == "interrupted"
    values = [f"{key}={value}" for key, value in run.read_record()["chosen"].items()]
    job = make_job(*overrides, *values)
    job.attach_run(run)
    assert job.trainer.step == 10
    job.execute_run(run, lambda: False)
    assert run.read_summary()["metrics"] == expected.read_summary()["metrics"]


@pytest.mark.slow
def test_pilots_choose_more_capacity_for_signal_than_for_noise(prepare_table):
    configs = []
    for noise in (0.02, 30):
        pilot = Pilot(*prepare_table(make_frame(400, noise), {"model.hidden": [16]}))
        assert sum(trial is not None for trial in pilot.run(CPU)) == 6
        configs.append(pilot.best_config)
    signal, noise = configs
    assert not signal.list_auto_keys()
    assert signal.train.epochs > 2 * noise.train.epochs and signal.reg.lam < noise.reg.lam


def test_values_that_the_user_sets_need_no_pilot(prepare_table):
    pilot = Pilot(*prepare_table(make_frame(), {"reg.lambda": 0.0123, "train.epochs": 7}))
    assert not list(pilot.run(CPU))
    assert (pilot.best_config.reg.lam, pilot.best_config.train.epochs) == (0.0123, 7)


def test_additive_model_gets_no_automatic_weight_decay(prepare_table):
    changes = {"model.hidden": [], "model.sums_columns": True}
    config = Pilot(*prepare_table(make_frame(), changes)).best_config
    assert (config.train.weight_decay, config.model.dropout) == (0, 0)


def test_column_that_is_constant_in_training_keeps_zero_weights(prepare_table):
    frame = make_frame().assign(constant=3.0, kind=np.resize(["u", "v", "w"], 160))
    config, dataset = prepare_table(frame, FIXED_VALUES | {"model.input_splines": False})
    weight = train_to_end(config, dataset).body[1].weight
    assert weight.any(0).tolist() == [name != "constant" for name in dataset.interface.features]
