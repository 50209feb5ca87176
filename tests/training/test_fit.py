"""`fit` in memory, and its callbacks."""

from itertools import islice

import pytest
import torch

from dsn_cli.sweeps.plan import make_plan
from dsn_cli.tasks import load_raw_data, prepare_dataset
from dsn_cli.training import loop
from dsn_cli.training.callbacks import Callback, TrainingInterrupted
from dsn_cli.training.fit import fit
from dsn_cli.training.pilot import Pilot

IRIS_OVERRIDES = ("data=iris", "model.hidden=[4]", "train.epochs=3", "device=cpu")


def prepare_fit_arguments(*overrides):
    config = make_plan([*IRIS_OVERRIDES, *overrides], False).jobs[0].config
    return config, prepare_dataset(load_raw_data(config), config)


class EventLog(Callback):
    def __init__(self, stop_after=None):
        self.events, self.stop_after = [], stop_after

    def should_stop(self):
        return len(self.events) == self.stop_after

    def on_trial_end(self, trial):
        self.events.append("trial")

    def on_tuning_end(self, config, chosen_values):
        self.events.append(list(chosen_values))

    def on_step_end(self, trainer, record):
        self.events.append((trainer.step, record and record.epoch))

    def on_pause(self, trainer):
        self.events.append("pause")

    def on_train_end(self, trainer, record):
        self.events.append(("end", record.epoch, "accuracy/test" in record.metrics))


@pytest.mark.parametrize("override", ["seed=1", "lipschitz.max=1", "reg.lambda=auto"])
def test_fit_returns_the_network_of_a_run_without_side_effects(
    override, train_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config, dataset = prepare_fit_arguments(override)
    random_state, output_scale = torch.get_rng_state(), dataset.output_scaling.scale.clone()
    network = fit(config, dataset)
    assert not network.training and not any(tmp_path.iterdir())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(network.output_scaling.scale, output_scale)
    expected = train_run(*IRIS_OVERRIDES, override).load_network()
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_callbacks_receive_the_events_in_order():
    fit(*prepare_fit_arguments("reg.lambda=auto"), [log := EventLog()])
    trial_count = log.events.count("trial")
    steps = [(1, None), (2, 1), (3, None), (4, 2), (5, None), (6, None)]
    assert trial_count > 1
    assert log.events == ["trial"] * trial_count + [["reg.lambda"], *steps, ("end", 3, True)]


def test_stop_request_pauses_and_interrupts():
    with pytest.raises(TrainingInterrupted):
        fit(*prepare_fit_arguments(), [log := EventLog(stop_after=2)])
    assert log.events == [(1, None), (2, 1), "pause"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=1", [True]),
        ("train.log_every=auto", [True]),
        ("reg.lambda=auto", [False, True, True]),
    ],
)
def test_job_builds_a_second_trainer_only_after_a_pilot(override, expected, train_run, monkeypatch):
    trainers, initialize = [], loop.Trainer.__init__

    def record_trainer(trainer, *arguments):
        trainers.append(trainer)
        initialize(trainer, *arguments)

    monkeypatch.setattr(loop.Trainer, "__init__", record_trainer)
    train_run(*IRIS_OVERRIDES, override)
    assert [trainer.step == trainer.total_steps for trainer in trainers] == expected


def test_tuning_precedes_the_refinement():
    fit(*prepare_fit_arguments("reg.lambda=auto", "train.finish=2"), [log := EventLog()])
    assert log.events.count("trial") > 1
    assert log.events[-2:] == ["pause", ("end", 3, True)]


def test_a_critics_first_pilot_spans_two_orders_of_magnitude_of_lambda():
    config = make_plan(["experiment=wasserstein", "model.hidden=[]"], False).jobs[0].config
    pilot = Pilot(config, prepare_dataset(load_raw_data(config), config))
    trials = islice(filter(None, pilot.run(torch.device("cpu"))), 3)
    lambdas = [trial.values["reg.lambda"] for trial in trials]
    assert max(lambdas) > 100 * min(lambdas)
