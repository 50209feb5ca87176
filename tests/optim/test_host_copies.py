"""The device-to-host copies of an optimizer step, each of which synchronizes a GPU."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from dsn_cli import Centring, Shrinkage, Spline, SplineOptimizer, penalty
from dsn_cli.splines.columns import ColumnSplines


class HostCopyCounter(TorchDispatchMode):
    """Counts the copies from `meta` to the CPU, which return zeros. Any other read raises."""

    def __init__(self):
        super().__init__()
        self.copy_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_copy = function is torch.ops.aten._to_copy.default and args[0].is_meta
        if is_copy and kwargs.get("device") == torch.device("cpu"):
            self.copy_count += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        return function(*args, **kwargs)


def build_mlp(*hidden_modules):
    return nn.Sequential(nn.Linear(4, 3), *hidden_modules, nn.Linear(3, 1))


def build_input_spline_model():
    inputs = ColumnSplines([True] * 4, 3, 1)
    return nn.Sequential(inputs, nn.Linear(4, 1))


# The model, a sample's shape, and the copies in each step of `SplineOptimizer`. A limited spline
# copies its table, two moments, gradient, thresholds and `live`; input splines copy their slopes,
# two moments, gradient and breakpoints.
MODEL_CASES = {
    "spline": (lambda: build_mlp(Spline(3)), (4,), 0),
    "fixed activations": (lambda: build_mlp(nn.LeakyReLU(), nn.Linear(3, 3), nn.PReLU()), (4,), 0),
    "batch norm": (lambda: build_mlp(nn.BatchNorm1d(3), Spline(3)), (4,), 0),
    "centering": (lambda: build_mlp(Centring(3), Spline(3)), (4,), 0),
    "limited spline": (lambda: build_mlp(Spline(3, slopes=(0, 1))), (4,), 6),
    "denoiser block": (lambda: Shrinkage(filters=8, size=3), (1, 6, 6), 6),
    "input splines": (build_input_spline_model, (4,), 5),
}


@pytest.mark.parametrize("method", ["adam", "sgd"])
@pytest.mark.parametrize("case", MODEL_CASES)
def test_only_limited_splines_and_input_splines_copy_to_the_host(case, method):
    build_model, sample_shape, expected_copy_count = MODEL_CASES[case]
    model, inputs = build_model().to("meta"), torch.empty(5, *sample_shape, device="meta")
    optimizer = SplineOptimizer(model, 0.1, 0.1, method=method, weight_decay=0.1)
    with HostCopyCounter() as counter:
        (model(inputs).sum() + penalty(model, 0.1, 0.1)).backward()
        assert counter.copy_count == 0
        optimizer.step()
    assert counter.copy_count == expected_copy_count
