"""Tests that unsupported models raise an error that names the layer and the reason."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from dsn_cli import Spline, lipschitz_bounds
from dsn_cli.errors import DsnError


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def modify_module(module, modify):
    modify(module)
    return module


def add_to_alias(x):
    alias = x
    alias += 9 * x
    return x


def read_after_relu(x):
    return nn.functional.relu(x.view(-1, 2, 4), inplace=True) - x


# Maps a pattern of the expected error message to a model factory.
UNSUPPORTED_MODELS = {
    r"Softmax \(1\)": lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)),
    "LayerNorm": lambda: nn.LayerNorm(4),
    "Upsample.*negative": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2)), nn.Upsample(scale_factor=2, mode="bicubic")
    ),
    "cat in.*mixes the samples": lambda: FunctionModule(lambda x: torch.cat([x, x])),
    "cat in.*depend on": lambda: FunctionModule(lambda x: torch.cat([x, torch.ones(3, 2, 4)], 1)),
    "transpose in": lambda: FunctionModule(lambda x: x[..., :3].transpose(0, 2)),
    "ConstantPad1d.*infinite": lambda: nn.ConstantPad1d(1, -torch.inf),
    "ReLU.*no rule": lambda: modify_module(nn.ReLU(), lambda m: setattr(m, "forward", torch.exp)),
    "Linear.*hook": lambda: modify_module(
        nn.Linear(4, 4), lambda m: m.register_forward_hook(print)
    ),
    "Sequential.*hook": lambda: modify_module(
        nn.Sequential(), lambda m: m.register_forward_pre_hook(id)
    ),
    "Conv2d.*spatial dimensions": lambda: nn.Conv2d(1, 1, 1),
    "track_running_stats": lambda: nn.BatchNorm1d(2, track_running_stats=False),
    "Spline.*3 channels": lambda: Spline(3),
    "Linear.*shapes": lambda: nn.Linear(5, 1),
    "Linear.*not finite": lambda: modify_module(
        nn.Linear(4, 1), lambda m: m.bias.data.fill_(torch.nan)
    ),
    "Flatten.*mixes the samples": lambda: nn.Flatten(0),
    "sin in FunctionModule": lambda: FunctionModule(torch.sin),
    "mul in FunctionModule.*only be added": lambda: FunctionModule(lambda x: x * x),
    "truediv": lambda: FunctionModule(lambda x: 1 / x),
    "mul in FunctionModule.*no rule": lambda: FunctionModule(lambda x: x * x.size(0)),
    "mean": lambda: FunctionModule(lambda x: x.mean(0)),
    "add in": lambda: FunctionModule(lambda x: torch.add(x, x, alpha=5)),
    "dropout.*training=self.training": lambda: FunctionModule(
        lambda x: nn.functional.dropout(x, 0.5)
    ),
    "return one tensor": lambda: FunctionModule(lambda x: (x.mul_(5), x)[1]),
    "FunctionModule: it must": lambda: FunctionModule(lambda x: (x[:, :1].mul_(5), x)[1]),
    "getitem.*mixes the samples": lambda: FunctionModule(lambda x: x[:100]),
    "random numbers": lambda: FunctionModule(lambda x: x * torch.rand(4)),
    "model's state": lambda: FunctionModule(lambda x: torch.zeros(2, 4).add_(x)),
    "LSTM.*no rule": lambda: nn.LSTM(4, 4),
    "changed in place": lambda: FunctionModule(read_after_relu),
    "no later in-place change": lambda: FunctionModule(add_to_alias),
    "one tensor": lambda: FunctionModule(lambda x: (x, x)),
    "FunctionModule.*cannot trace": lambda: FunctionModule(lambda x: x if x.sum() > 0 else -x),
}


@pytest.mark.parametrize("message", UNSUPPORTED_MODELS)
def test_unsupported_model_error_names_layer_and_reason(message):
    model = UNSUPPORTED_MODELS[message]()
    with pytest.raises(DsnError, match=message):
        lipschitz_bounds(model, (2, 4))
    assert model.training


def test_invalid_norm_and_input_shape_raise():
    with pytest.raises(DsnError, match="l1, l2, linf"):
        lipschitz_bounds(nn.ReLU(), (2,), "l3")
    with pytest.raises(DsnError, match="input_shape"):
        lipschitz_bounds(nn.ReLU(), ())


@pytest.mark.slow
def test_import_loads_neither_hydra_nor_mlflow():
    code = "import sys; from dsn_cli import lipschitz_bounds; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in module_names
    assert not {"hydra", "mlflow"} & set(module_names)
