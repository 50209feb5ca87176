"""Tests that `build_graph` rejects a graph that does not compute the model's function."""

import copy
import operator

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

from dsn_cli import Centring, Spline, hold_lipschitz, lipschitz_bounds
from dsn_cli.errors import DsnError
from dsn_cli.graph import affine
from dsn_cli.lipschitz.bounds.logged import GraphBoundLogger
from dsn_cli.lipschitz.rules import operations, primitives, weighted
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.networks.network import Interface, Network, Scaling


class Branching(nn.Module):
    """Applies `transform` between two layers if `condition` holds. The last weight is zero."""

    def __init__(self, condition, transform=lambda x: 4 * x):
        super().__init__()
        self.condition, self.transform = condition, transform
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)
        nn.init.zeros_(self.last.weight)

    def forward(self, x):
        hidden = self.first(x)
        return self.last(self.transform(hidden) if self.condition(x) else hidden) + 1e12


CONDITIONS = {
    "isinstance": lambda x: isinstance(x, torch.Tensor),
    "is_tensor": torch.is_tensor,
    "not a proxy": lambda x: not isinstance(x, torch.fx.Proxy),
    "gradients": lambda x: torch.is_grad_enabled(),
    "no gradients": lambda x: not torch.is_grad_enabled(),
    "inference": lambda x: torch.is_inference_mode_enabled(),
    "requires_grad": lambda x: torch.is_tensor(x) and x.requires_grad,
    "tensor without gradients": lambda x: torch.is_tensor(x) and not torch.is_grad_enabled(),
    "one sample": lambda x: torch.is_tensor(x) and len(x) == 1,
    "large input": lambda x: torch.is_tensor(x) and x.abs().max() > 1e20,
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_untraced_branch_is_rejected(name):
    with pytest.raises(DsnError, match=r"Branching.*differs from its torch\.fx trace"):
        lipschitz_bounds(Branching(CONDITIONS[name]), (4,), quick=True)


def scale_view(x):
    x.view(-1).mul_(4)
    return x


def assign_column(x):
    x[:, 0] = x[:, 1]
    return x


TRANSFORMS = {
    "factor near one": lambda x: x * (1 + 1e-12),
    "distant knot": lambda x: x + (x - 1e30).relu(),
    "in place": lambda x: x.relu_(),
    "augmented assignment": lambda x: operator.imul(x, 4),
    "power assignment": lambda x: operator.ipow(x, 2),
    "data assignment": lambda x: setattr(x, "data", 4 * x) or x,
    "out": lambda x: torch.mul(x, 4, out=x),
    "foreach": lambda x: (torch._foreach_mul_([x], 4), x)[1],
    "view": scale_view,
    "assignment": assign_column,
    "data": lambda x: (x.data.mul_(4), x)[1],
    "rounding": lambda x: x.half().float(),
    "permutation": lambda x: x.T.reshape(-1, 4),
    "numpy": lambda x: torch.from_numpy(4 * x.detach().numpy()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_untraced_transform_of_any_magnitude_is_rejected(name):
    with pytest.raises(DsnError, match="differs from"):
        build_graph(Branching(torch.is_tensor, TRANSFORMS[name]), (4,))


@pytest.mark.parametrize("convert", [float, torch.tensor])
def test_gradient_mode_dependent_constant_is_rejected(convert):
    model = Branching(lambda x: True, lambda x: x * convert(1.001 ** torch.is_grad_enabled()))
    with pytest.raises(DsnError, match=r"with gradients enabled.*mul has other arguments"):
        build_graph(model, (4,))


def test_every_entry_point_rejects_trace_mismatch():
    model = Branching(torch.is_tensor)
    with pytest.raises(DsnError, match="differs from"):
        hold_lipschitz(model, torch.optim.SGD(model.parameters()), (4,))
    assert "differs from" in GraphBoundLogger(model, (4,)).unsupported_reason
    network = Network(model, Interface((4,), 2), Scaling(), Scaling())
    with pytest.raises(DsnError, match="differs from"):
        lipschitz_bounds(network, (4,))
    model.condition = lambda x: False
    constraint = hold_lipschitz(model, torch.optim.SGD(model.parameters()), (4,))
    model.condition = torch.is_tensor
    with pytest.raises(DsnError, match="differs from"):
        constraint.settle()


EQUIVALENT_BRANCHES = {
    "cast": (torch.is_tensor, lambda x: torch.as_tensor(x).float().contiguous()),
    "copy": (torch.is_tensor, lambda x: x.detach().clone().view(len(x), -1)),
    "unused result": (torch.is_tensor, lambda x: (x.norm(), x)[1]),
    "in place": (lambda x: True, lambda x: functional.relu(x, not torch.is_grad_enabled())),
    "dropout": (torch.is_tensor, lambda x: functional.dropout(x, 0.5, False, True)),
    "checkpoint": (
        lambda x: True,
        lambda x: (
            checkpoint(torch.tanh, x, use_reentrant=True)
            if x.__class__ is torch.Tensor
            else x.tanh()
        ),
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", EQUIVALENT_BRANCHES)
def test_branch_without_effect_is_accepted(name):
    assert build_graph(Branching(*EQUIVALENT_BRANCHES[name]), (4,)).output_size == 2


def build_cnn():
    torch.manual_seed(0)
    spline = Spline.from_coefficients(*torch.randn(2, 3), *torch.randn(2, 3, 2))
    features = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), spline, nn.MaxPool1d(2), Centring(3)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(9, 2), nn.Sigmoid())


def scale_result(function, factor):
    def call_and_scale(*args):
        result = function(*args)
        return tuple(factor * t for t in result) if isinstance(result, tuple) else factor * result

    return call_and_scale


@pytest.mark.parametrize(
    ("target", "name", "factor", "message"),
    [
        (primitives.Affine, "forward", 1 - 1e-6, "BatchNorm1d.*values"),
        (primitives.PiecewiseLinear, "forward", 1 - 1e-6, "Spline.*values"),
        (primitives.PiecewiseLinear, "compute_jvp", 1 - 1e-6, "Spline.*slopes"),
        (primitives, "compute_slope_range", 0.9, "Spline.*slopes"),
        (primitives.Linear, "propagate_radius", 0.5, "Conv1d.*slopes"),
        (primitives.Linear, "backpropagate_interval", 1 - 1e-6, "Conv1d.*slopes"),
        (primitives.WindowMaximum, "backpropagate_interval", 0.9, "MaxPool1d.*slopes"),
        (weighted.Dense, "apply_transpose", 1 - 1e-6, "Linear.*slopes"),
        (Centring, "forward", 1 + 1e-6, "Centring.*values"),
        (affine, "fold_batch_norm", 1 - 1e-6, "BatchNorm1d.*paper form"),
        (Network, "forward", 1 + 1e-6, "Network.*values"),
    ],
)
def test_incorrect_rule_is_rejected(monkeypatch, target, name, factor, message):
    network = Network(build_cnn(), Interface((2, 8), 2), Scaling([3.0], [2.0]), Scaling())
    if target is not weighted.Dense:  # masks every earlier layer in the network's output
        nn.init.zeros_(network.body[-2].weight)
    assert build_graph(network, (2, 8)).output_size == 2
    monkeypatch.setattr(target, name, scale_result(getattr(target, name), factor))
    with pytest.raises(DsnError, match=message):
        build_graph(network, (2, 8))


def test_incorrect_slope_range_of_narrow_smooth_layer_is_rejected(monkeypatch):
    monkeypatch.setitem(operations._SMOOTH_SLOPE_RANGES, "sigmoid", (0, 0.24))
    with pytest.raises(DsnError, match=r"Sigmoid.*slopes"):
        build_graph(nn.Sigmoid(), (1,))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("exponent", [-1, 0, 0.99])
def test_extreme_weights_are_accepted_in_every_dtype(dtype, exponent):
    model = build_cnn().to(dtype)
    for parameter in model.parameters():
        parameter.data.uniform_(-1, 1).mul_(torch.finfo(dtype).max ** exponent)
    assert build_graph(model, (2, 8)).output_size == 2


def test_canceling_terms_and_computed_weights_are_accepted():
    amplitudes = torch.tensor([[1e9 / 3, 1e9 / 7, -1e9 / 3 - 1e9 / 7]], dtype=torch.float64)
    spline = Spline.from_coefficients([0.0], [0.0], amplitudes, torch.full((1, 3), -1e9))
    norm = nn.BatchNorm1d(1)
    norm.running_mean.fill_(1e15)
    norm.bias.data.fill_(1e15)
    register_parametrization(norm, "weight", nn.Softplus())
    assert build_graph(nn.Sequential(nn.Linear(2, 1).half(), spline, norm), (2,)).output_size == 1


def test_verification_works_in_inference_mode():
    with torch.inference_mode():
        assert build_graph(build_cnn(), (2, 8)).output_size == 2


def test_verification_changes_neither_the_model_nor_the_random_state():
    model = Branching(None, None)
    model.history, model.transform = [], nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Spline(4))
    model.condition = lambda x: model.history.append(x) is None
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    build_graph(model, (4,))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.get_rng_state().equal(random_state) and model.history == []
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
