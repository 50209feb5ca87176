"""Serialization of the result of `to_splines`."""

import copy
import pickle

import pytest
import torch
from torch import nn

from dsn_cli import Spline, lipschitz_bounds, to_splines


class ResidualModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.PReLU(4))
        self.gain = nn.Parameter(torch.rand(4))

    def forward(self, x):
        y = self.block(x) * self.gain
        y += x
        return y.relu()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_converted_model_can_be_duplicated_repeatedly(duplicate):
    torch.manual_seed(0)
    model, inputs = ResidualModel(), torch.randn(5, 4)
    converted = to_splines(model, inputs)
    restored = duplicate(duplicate(converted))
    torch.testing.assert_close(restored(inputs), model(inputs))
    assert sum(isinstance(module, Spline) for module in restored.modules()) == 2
    assert restored.state_dict().keys() == converted.state_dict().keys()
    bounds = [lipschitz_bounds(module, (4,), quick=True) for module in (restored, converted)]
    assert bounds[0] == bounds[1]
