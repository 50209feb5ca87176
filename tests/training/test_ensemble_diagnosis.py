"""The neuron diagnostics of an ensemble."""

import numpy as np
from torch import nn

from dsn_cli import KnotMover
from dsn_cli.training.diagnosis import diagnose_neurons


def test_eta_of_a_member_is_that_of_its_own_loss_and_rows(make_job):
    job = make_job("data=wine", "model.members=2", "model.hidden=[3]", "reg.lambda=1e-3")
    trainer = job.session.trainer
    metrics, (hidden_arrays, _) = diagnose_neurons(trainer)
    samples = trainer.splits["train"][(~trainer.folds.is_held_out[:, 1]).nonzero()[:, 0]]
    expected, _ = KnotMover(trainer.body[:-1], None, 1e-3).largest_pulls(
        samples.inputs, samples.targets, lambda y, t: nn.functional.cross_entropy(y[:, 3:], t)
    )
    np.testing.assert_allclose(hidden_arrays["eta"][3:], expected[3:], rtol=0.02)
    assert metrics["certificate/eta_max"] >= hidden_arrays["eta"].max() > 0
