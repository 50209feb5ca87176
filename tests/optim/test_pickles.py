"""Pickles of `SplineOptimizer` and `KnotMover`: new ones, and those of da70bc6."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from dsn_cli import KnotMover, Spline, SplineOptimizer

# A `KnotMover` with its optimizer and model, a batch, and the model's state after `train_once`.
RELEASED_PICKLE = Path(__file__).parent / "fixtures/da70bc6_knot_mover.pt"


def train_once(mover, inputs, targets):
    mover.optimizer.zero_grad()
    mse_loss(mover.model(inputs), targets).backward()
    mover.optimizer.step()
    mover.step(inputs, targets, mse_loss, population=len(inputs))


def test_released_knot_mover_reproduces_released_training_step():
    mover, inputs, targets, expected = torch.load(RELEASED_PICKLE, weights_only=False)
    train_once(mover, inputs, targets)
    torch.testing.assert_close(mover.model.state_dict(), expected)


@pytest.mark.slow
def test_released_pickle_loads_before_the_package_is_imported():
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False)[0].lam)"
    output = subprocess.check_output([sys.executable, "-c", code, RELEASED_PICKLE], text=True)
    assert float(output) == 0.01


def test_new_pickle_names_only_documented_classes():
    mover, inputs, targets, _ = torch.load(RELEASED_PICKLE, weights_only=False)
    train_once(mover, inputs, targets)
    class_names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("dsn_cli"):
                class_names.add(name)
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(mover))).load()
    assert class_names == {"KnotMover", "Spline", "SplineOptimizer"}


def test_model_that_holds_its_optimizer_and_mover_can_be_pickled():
    model = nn.Sequential(nn.Linear(2, 3), Spline(3))
    model.mover = KnotMover(model, SplineOptimizer(model, 0.1, 0.2, weight_norm="l1"), 0.1)
    restored = pickle.loads(pickle.dumps(model))
    for instance in (model, restored):
        train_once(instance.mover, torch.eye(2), torch.ones(2, 3))
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
