"""Tests each layer's rule, as a module and as a function, against its full Jacobians."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from dsn_cli import Centring, Spline, lipschitz_bounds, paper_form
from dsn_cli.lipschitz.bounds import analysis
from dsn_cli.lipschitz.bounds.logged import GraphBoundLogger
from dsn_cli.lipschitz.rules.build import build_graph

NORM_ORDERS = {"l1": 1, "l2": 2, "linf": math.inf}
SHAPE_1D, SHAPE_2D, SHAPE_3D = (2, 6), (2, 4, 6), (2, 2, 3, 4)


class FunctionModule(nn.Module):
    def __init__(self, function, *weight_shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(weight_shape))

    def forward(self, x):
        return self.function(x, self.weight) if self.weight.dim() else self.function(x)


def convolve_circular(x, weight):
    return functional.conv2d(functional.pad(x, (2, 0, 1, 1), "circular"), weight)


def convolve_padded_channels(x, weight):
    return functional.conv1d(functional.pad(x, (1, 1, 1, 0), "circular"), weight)


def create_random_spline(width, **options):
    return Spline.from_coefficients(*torch.randn(2, width), *torch.randn(2, width, 2), **options)


# Each case is (layer factory, input shape). The path bound of these is exact in ℓ1 and ℓ∞.
EXACT_CASES = {
    "transposed 1d": (lambda: nn.ConvTranspose1d(2, 3, 4, 3, 1, 2), SHAPE_1D),
    "transposed": (lambda: nn.ConvTranspose2d(2, 4, 3, (2, 1), 1, (1, 0), 2, dilation=2), SHAPE_2D),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 1, 2, 2), SHAPE_3D),
    "transposed function": (
        lambda: FunctionModule(
            lambda x, w: functional.conv_transpose2d(x, w, stride=2), 2, 1, 3, 3
        ),
        SHAPE_2D,
    ),
    "linear function": (lambda: FunctionModule(functional.linear, 3, 6), SHAPE_1D),
    "nearest": (lambda: nn.Upsample(scale_factor=2), SHAPE_2D),
    "nearest to a size": (
        lambda: FunctionModule(lambda x: functional.interpolate(x, 10)),
        SHAPE_1D,
    ),
    "bilinear": (lambda: nn.UpsamplingBilinear2d((5, 7)), SHAPE_2D),
    "shuffles": (lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.PixelShuffle(2)), SHAPE_2D),
    "unshuffle function": (
        lambda: FunctionModule(lambda x: functional.pixel_unshuffle(x, 2)),
        SHAPE_2D,
    ),
    "reflect": (lambda: nn.ReflectionPad2d((1, 2, 3, 0)), SHAPE_2D),
    "circular padding": (lambda: nn.CircularPad1d(4), SHAPE_1D),
    "constant": (lambda: nn.ConstantPad3d(1, 7.0), SHAPE_3D),
    "circular": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), SHAPE_2D),
    "circular stride": (lambda: nn.Conv2d(2, 3, 3, 2, 1, padding_mode="circular"), SHAPE_2D),
    "circular function": (lambda: FunctionModule(convolve_circular, 3, 2, 3, 3), SHAPE_2D),
    "average 1d": (lambda: nn.AvgPool1d(3, 2, 1), SHAPE_1D),
    "average 3d": (lambda: nn.Sequential(nn.AvgPool3d(2, 1), nn.AdaptiveAvgPool3d(1)), SHAPE_3D),
    "norm 1d": (lambda: nn.BatchNorm1d(2), SHAPE_1D),
    "norm 3d": (lambda: nn.BatchNorm3d(2), SHAPE_3D),
    "dropouts": (lambda: nn.Sequential(nn.Dropout1d(), nn.AlphaDropout(), nn.Dropout()), SHAPE_1D),
    "permute": (lambda: FunctionModule(lambda x: x.permute(0, 3, 1, 2)[..., [0, 0, 2]]), SHAPE_2D),
    "concatenation": (
        lambda: FunctionModule(lambda x: torch.cat([x, 3 * x, x[..., :2]], -1)),
        SHAPE_1D,
    ),
    "sizes": (
        lambda: FunctionModule(lambda x: x.view(x.size(0), x.shape[2] // 2, -1).sum(2)),
        SHAPE_1D,
    ),
}
INEXACT_CASES = {
    "circular, wide padding": (
        lambda: nn.Conv1d(2, 2, 2, padding=4, padding_mode="circular"),
        SHAPE_1D,
    ),
    "circular, odd stride": (lambda: nn.Conv1d(2, 2, 3, 4, 2, padding_mode="circular"), SHAPE_1D),
    "circular, long kernel": (lambda: nn.Conv1d(2, 2, 9, 1, 4, padding_mode="circular"), SHAPE_1D),
    "circular channels": (lambda: FunctionModule(convolve_padded_channels, 2, 3, 3), SHAPE_1D),
    "reflected": (lambda: nn.Conv2d(2, 2, 3, padding="same", padding_mode="reflect"), SHAPE_2D),
    "replicated": (lambda: nn.Conv3d(2, 2, 2, padding=1, padding_mode="replicate"), SHAPE_3D),
    "max 1d": (lambda: nn.MaxPool1d(3, 2, 1), SHAPE_1D),
    "max 3d": (lambda: FunctionModule(lambda x: functional.max_pool3d(x, 2, 1)), SHAPE_3D),
    "gelu": (nn.GELU, SHAPE_1D),
    "silu": (lambda: nn.SiLU(inplace=True), SHAPE_1D),
    "tanh": (nn.Tanh, SHAPE_1D),
    "sigmoid": (nn.Sigmoid, SHAPE_1D),
    "functions": (
        lambda: FunctionModule(lambda x: functional.gelu(x.tanh() - torch.sigmoid(x))),
        SHAPE_1D,
    ),
    "tokens": (lambda: nn.Sequential(nn.Linear(3, 3), create_random_spline(3, dim=-1)), (3, 3)),
    "across tokens": (lambda: nn.Sequential(nn.Linear(3, 3), create_random_spline(3)), (3, 3)),
    "middle axis": (lambda: create_random_spline(4, dim=2), SHAPE_2D),
}


def build_seeded_model(create_model):
    """Return a seeded float64 model in evaluation mode, with random running variances."""
    torch.manual_seed(0)
    model = create_model().double().eval()
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_var.uniform_(0.01, 2)
    return model


def measure_max_slopes(model, shape, count):
    """Return the largest Jacobian norm at random points, by norm. Also check the graph's values."""
    x = 2 * torch.randn(count, *shape, dtype=torch.float64)
    jacobians = torch.autograd.functional.jacobian(lambda x: model(x + 0).flatten(1).sum(0), x)
    jacobians = jacobians.flatten(2).transpose(0, 1)
    torch.testing.assert_close(build_graph(model, shape).forward(x.flatten(1)), model(x).flatten(1))
    return {
        norm: torch.linalg.matrix_norm(jacobians, p).max().item() for norm, p in NORM_ORDERS.items()
    }


@pytest.mark.parametrize("name", EXACT_CASES | INEXACT_CASES)
def test_bounds_dominate_jacobian_norms(name):
    create_layer, shape = (EXACT_CASES | INEXACT_CASES)[name]
    layer = build_seeded_model(create_layer)
    composed_model = build_seeded_model(
        lambda: nn.Sequential(create_random_spline(shape[0]), layer, nn.LeakyReLU(-2))
    )
    for model in (layer, composed_model):
        for norm, slope in measure_max_slopes(model, shape, 8).items():
            bounds = lipschitz_bounds(model, shape, norm, quick=True)
            assert min(bounds.values()) >= slope * (1 - 1e-10), (norm, bounds)
            if name in EXACT_CASES and model is layer and norm != "l2":
                assert bounds["path"] == pytest.approx(slope)


@pytest.mark.parametrize("name", ["circular", "circular stride", "circular function", "nearest"])
def test_circular_convolution_and_upsampling_l2_norms_are_exact(name):
    create_layer, shape = EXACT_CASES[name]
    product = lipschitz_bounds(model := build_seeded_model(create_layer), shape, "l2", quick=True)[
        "layer_product"
    ]
    assert product == pytest.approx(measure_max_slopes(model, shape, 1)["l2"])


def test_transposed_convolution_l2_norm_is_nearly_exact():
    model, shape = build_seeded_model(lambda: nn.ConvTranspose1d(3, 2, 4, 2)), (3, 30)
    product = lipschitz_bounds(model, shape, "l2", quick=True)["layer_product"]
    assert 1 <= product / measure_max_slopes(model, shape, 1)["l2"] < 1.02


@pytest.mark.parametrize(("norm", "expected"), [("l1", 7), ("l2", 5), ("linf", 4)])
def test_concatenation_combines_bounds_in_requested_norm(norm, expected):
    model = FunctionModule(lambda x: torch.cat([3 * x, 4 * x], dim=1))
    assert lipschitz_bounds(model, (3,), norm)["layer_product"] == pytest.approx(expected)


@pytest.mark.parametrize("layer", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Sigmoid()])
def test_smooth_activation_slope_range_is_tight(layer):
    x = torch.linspace(-30, 30, 60001, dtype=torch.float64, requires_grad=True)
    low, high = torch.autograd.grad(layer(x).sum(), x)[0].aminmax()
    rule = build_graph(layer, (1,)).steps[-1].rule
    assert low - 2e-4 < rule.low <= low and high <= rule.high < high + 2e-4


def test_lipsdp_and_search_bracket_smooth_network(monkeypatch):
    monkeypatch.setattr(analysis, "BUDGET", 1e9)
    layers = nn.Linear(2, 6), nn.GELU(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2), nn.SiLU(True)
    model = build_seeded_model(lambda: nn.Sequential(*layers))
    max_slopes = measure_max_slopes(model, (2,), 2000)
    for norm, slope in max_slopes.items():
        bounds = lipschitz_bounds(model, (2,), norm)
        assert "exact" not in bounds and slope <= bounds["lipsdp"] < 10 * slope
    metrics = GraphBoundLogger(model, (2,)).compute_final_metrics(torch.randn(50, 2))
    assert metrics["lipschitz/lower"] == pytest.approx(max_slopes["l1"], rel=0.2)


@pytest.mark.parametrize("variance", [0.0, 0.2, 9.0])
def test_centring_ignores_a_loaded_running_variance(variance):
    model = build_seeded_model(lambda: nn.Sequential(nn.Linear(3, 3), Centring(3), nn.Tanh()))
    model[1].running_var.fill_(1)
    expected_bounds = lipschitz_bounds(model, (3,), quick=True)
    expected_scale = paper_form(model)[0].scale
    model[1].running_var.fill_(variance)
    assert lipschitz_bounds(model, (3,), quick=True) == expected_bounds
    assert min(expected_bounds.values()) >= measure_max_slopes(model, (3,), 50)["l1"]
    assert paper_form(model)[0].scale.equal(expected_scale)
