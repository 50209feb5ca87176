"""Tracing of custom modules: the layers that the penalty and the bound of eq. 15 use."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from dsn_cli import Spline, lipschitz_bounds, paper_form, penalty
from dsn_cli.graph.layers import Source, find_layers
from dsn_cli.lipschitz.bounds import logged
from dsn_cli.lipschitz.bounds.logged import GraphBoundLogger


class FunctionModule(nn.Module):
    """A module whose `forward` is `function(self, x)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def wrap_in_branch(module):
    """Return a module that calls `module` under data-dependent control flow."""
    return FunctionModule(lambda self, x: self.inner(x) if x.sum() > 0 else x, inner=module)


def build_block(**options):
    return nn.Sequential(nn.Linear(4, 4), Spline(4, **options))


def check_spline_sources(model):
    """Assert that each spline is in a layer, and return whether each has a linear source."""
    layers = [layer for layer in find_layers(model) if isinstance(layer.activation, Spline)]
    assert {layer.activation for layer in layers} == {
        module for module in model.modules() if isinstance(module, Spline)
    }
    assert penalty(model, 1, 1).isfinite()
    return [layer.sources != (Source(),) for layer in layers]


def build_shared_spline_model():
    spline = Spline(4)
    return nn.Sequential(nn.Linear(4, 4), spline, nn.Linear(4, 4), spline)


def build_transformer_layer():
    return nn.TransformerEncoderLayer(4, 2, 8, activation=Spline(8, dim=-1))


MODEL_CASES = {
    "beside control flow": (
        lambda: nn.Sequential(*build_block(), wrap_in_branch(build_block())),
        [True, True],
    ),
    "nested control flow": (
        lambda: wrap_in_branch(nn.ModuleList([wrap_in_branch(build_block())])),
        [True],
    ),
    "repeated call": (
        lambda: FunctionModule(lambda self, x: self.cell(self.cell(x)), cell=build_block()),
        [True],
    ),
    "shared spline": (build_shared_spline_model, [False]),
    "unused spline": (lambda: FunctionModule(lambda self, x: x, unused=Spline(2)), [False]),
    "features last": (lambda: build_block(dim=-1), [True]),
    "mismatched width": (lambda: nn.Sequential(nn.Linear(4, 4), Spline(7)), [False]),
    "mismatched axis": (lambda: nn.Sequential(nn.Conv1d(4, 4, 1), Spline(4, dim=-1)), [False]),
    "batch statistics": (
        lambda: nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), Spline(4)),
        [False],
    ),
    "inside a torch layer": (
        lambda: nn.Sequential(*build_block(), build_transformer_layer()),
        [True, False],
    ),
    "DataParallel": (lambda: nn.DataParallel(build_block()), [True]),
    "module created in forward": (
        lambda: FunctionModule(lambda self, x: nn.ReLU()(self.block(x)), block=build_block()),
        [True],
    ),
    "keyword arguments": (
        lambda: FunctionModule(
            lambda self, x: self.block[1](x=self.block[0](input=x)), block=build_block()
        ),
        [True],
    ),
    "recurrent layer": (
        lambda: FunctionModule(
            lambda self, x: self.block(self.rnn(x)[0]), block=build_block(), rnn=nn.LSTM(4, 4)
        ),
        [True],
    ),
}


@pytest.mark.parametrize("name", MODEL_CASES)
def test_each_spline_belongs_to_one_layer(name):
    build_model, expected = MODEL_CASES[name]
    assert check_spline_sources(build_model()) == expected


def test_shared_spline_is_penalized_separately_from_its_sources():
    model = build_shared_spline_model()
    assert penalty(model, 1).item() == pytest.approx(sum(penalty(m, 1).item() for m in model[:3]))


def forward_with_side_effects(self, x):
    self.call_count.add_(1)
    self.last_output = self.block(x) * torch.ones(4)
    return self.last_output


def test_tracing_preserves_model_state():
    model = FunctionModule(
        forward_with_side_effects, block=build_block(), call_count=nn.Buffer(torch.zeros(()))
    )
    call_count, attribute_names = model.call_count, set(vars(model))
    penalty(model, 1)
    lipschitz_bounds(model, (4,), quick=True)
    assert model.call_count is call_count and call_count == 0
    assert set(vars(pickle.loads(pickle.dumps(model)))) == attribute_names


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "normalize", [parametrizations.spectral_norm, nn.utils.spectral_norm, nn.utils.weight_norm]
)
def test_normalized_weight_is_recomputed_without_power_iteration(normalize):
    torch.manual_seed(0)
    model = nn.Sequential(normalize(nn.Linear(4, 3)), nn.ReLU())
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    state = copy.deepcopy(model.state_dict())
    bounds, penalty_value = lipschitz_bounds(model, (4,), "l2", quick=True), penalty(model, 1)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training
    reference = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    reference[0].bias.data = model[0].bias.data
    reference[0].weight.data = (model[0].eval()(torch.eye(4)) - model[0].bias).detach().T
    assert bounds == pytest.approx(lipschitz_bounds(reference, (4,), "l2", quick=True), rel=1e-5)
    assert penalty_value.item() == pytest.approx(penalty(reference, 1).item(), rel=1e-5)
    (penalty_value + model.train()(torch.eye(4)).sum()).backward()


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return 100 * super().forward(x)


def test_bound_of_subclass_uses_overridden_forward():
    model = ScaledLinear(4, 1)
    slope = 100 * model.weight.abs().max().item()
    assert min(lipschitz_bounds(model, (4,), quick=True).values()) == pytest.approx(slope)


def compute_theorem1_bound(logger):
    return logger.compute_epoch_metrics()["lipschitz/theorem1"]


def test_logged_theorem1_bound_covers_long_skip_connection_without_retracing(monkeypatch):
    model = FunctionModule(
        lambda self, x: self.c[1](self.c[0](self.b(self.a(x))) + x),
        a=build_block(),
        b=build_block(),
        c=build_block(),
    )
    logger = GraphBoundLogger(model, (4,))
    monkeypatch.delattr(logged, "build_graph")
    for parameter in model.parameters():
        parameter.data.normal_()
    a, b, c = (layer.bv2().sum().item() for layer in paper_form(model))
    assert compute_theorem1_bound(logger) == pytest.approx(c * (a * b + 1))


@pytest.mark.parametrize("tensor_class", [nn.Parameter, nn.Buffer])
def test_logged_theorem1_bound_tracks_weights_outside_neurons(tensor_class):
    model = FunctionModule(
        lambda self, x: self.block(x) * self.gain.exp(),
        block=build_block(),
        gain=tensor_class(torch.zeros(4)),
    )
    logger = GraphBoundLogger(model, (4,))
    initial_bound = compute_theorem1_bound(logger)
    model.gain.data[2] = 1
    assert compute_theorem1_bound(logger) == pytest.approx(initial_bound * torch.e)


def test_unsupported_layer_disables_bound_logging():
    logger = GraphBoundLogger(nn.Sequential(*build_block(), nn.LayerNorm(4)), (4,))
    assert "LayerNorm (2)" in logger.unsupported_reason
    assert logger.compute_epoch_metrics() == logger.compute_final_metrics(torch.zeros(3, 4)) == {}
