"""`penalty`, `SplineOptimizer` and `KnotMover` after the model has changed."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from dsn_cli import Centring, KnotMover, Spline, SplineOptimizer, penalty
from dsn_cli.optim import layer_cache

INPUTS = torch.randn(8, 2, generator=torch.Generator().manual_seed(0))


class SwitchableModel(nn.Module):
    uses_second_by_default = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.spline = nn.Linear(2, 3), nn.Linear(2, 3), Spline(3)
        self.head = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1), nn.Linear(3, 3))
        self.uses_second, self.slope, self.unread_counter = False, 0.1, 0
        self.config, self.outputs = SimpleNamespace(paths={"second": False}), [None] * 64

    def select_linear(self):
        switches = self.uses_second, self.uses_second_by_default, self.config.paths["second"]
        return self.second if any(switches) or not self.training else self.first

    def forward(self, x):
        self.outputs.append(None)
        return nn.functional.leaky_relu(self.head(self.spline(self.select_linear()(x))), self.slope)


CHANGES = {
    "flag": lambda model: setattr(model, "uses_second", True),
    "class default": lambda model: setattr(model, "uses_second_by_default", True),
    "nested setting": lambda model: model.config.paths.update(second=True),
    "mode": lambda model: model.eval(),
    "module slope": lambda model: setattr(model.head[1], "negative_slope", -3.0),
    "functional slope": lambda model: setattr(model, "slope", -3.0),
    "replaced module": lambda model: model.head.__setitem__(1, nn.LeakyReLU(-3.0)),
    "removed module": lambda model: model.head.__delitem__(1),
    "replaced buffer": lambda model: setattr(model.spline, "live", 0 * model.spline.live),
}


@pytest.mark.parametrize("change", CHANGES)
def test_penalty_matches_new_copy_after_model_change(change):
    model = SwitchableModel()
    initial_penalty = penalty(model, 1.0, 0.5)
    CHANGES[change](model)
    expected = penalty(copy.deepcopy(model), 1.0, 0.5)
    assert expected != initial_penalty
    assert penalty(model, 1.0, 0.5) == expected


@pytest.mark.parametrize("change", CHANGES)
def test_optimizer_matches_new_optimizer_after_model_change(change):
    model = SwitchableModel()
    optimizer = SplineOptimizer(model, 1.0, 0.5, method="sgd")
    CHANGES[change](model)
    expected = copy.deepcopy(model)
    for step_optimizer in (optimizer, SplineOptimizer(expected, 1.0, 0.5, method="sgd")):
        step_optimizer.model(INPUTS).sum().backward()
        step_optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_knot_mover_uses_current_layers():
    mover = KnotMover(model := SwitchableModel(), None, 0.1)
    assert mover.layers[0].sources[0].linear is model.first
    model.uses_second = True
    assert mover.layers[0].sources[0].linear is model.second


def test_long_growing_list_and_unread_attributes_do_not_invalidate_cache():
    model, cache = SwitchableModel(), layer_cache.LayerCache()
    layers = cache.get_layers(model)
    model(INPUTS)
    model.unread_counter += 1
    model.slope = float("0.1")
    assert cache.get_layers(model) is layers
    assert "__getattribute__" not in vars(nn.Module)


@pytest.mark.parametrize("build_model", [SwitchableModel, lambda: Spline(3)])
def test_penalty_holds_no_strong_reference_to_model(build_model):
    penalty(model := build_model(), 1.0)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_penalty_ignores_the_running_variance_of_centring():
    model = nn.Sequential(nn.Linear(2, 3), Centring(3), Spline(3))
    expected = penalty(model, 1.0)
    model[1].running_var.fill_(4)
    assert penalty(model, 1.0) == expected
