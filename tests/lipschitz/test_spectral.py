"""Tests the spectral LipSDP bound against dense matrices and worst-case slope choices."""

import pytest
import torch
from torch import nn

from dsn_cli import Spline
from dsn_cli.lipschitz.bounds.lipsdp import build_relaxation
from dsn_cli.lipschitz.bounds.product import compute_layer_product
from dsn_cli.lipschitz.bounds.spectral.relaxation import SpectralRelaxation
from dsn_cli.lipschitz.norms import MethodNotApplicable
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.lipschitz.rules.primitives import Elementwise, WindowMaximum
from dsn_cli.networks.models.resnet import Residual, Subsample


def create_random_spline(width):
    return Spline.from_coefficients(*torch.randn(2, width), *torch.randn(2, width, 2))


def add_linear_head(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(3))


def build_seeded_graph(create_model, shape, seed=0):
    torch.manual_seed(seed)
    (model := create_model())(torch.randn(2, *shape))
    return build_graph(model, shape)


def compute_spectral_bound(graph, budget=1e9):
    factor = SpectralRelaxation(graph, budget).compute_factor(torch.eye(graph.output_size).double())
    return torch.linalg.matrix_norm(factor, 2).item()


def search_worst_case_gain(graph):
    """Return the largest gain that an ascent finds when slopes and pooling choices are free."""
    x, gradients = torch.randn(8, graph.input_size).double(), {}
    for _ in range(25):
        x, differences = nn.functional.normalize(x).requires_grad_(), {}

        def apply_rule(rule, dx, gradients=gradients, differences=differences):
            gradient = gradients.get(rule, torch.ones(1, rule.output_size))
            if isinstance(rule, Elementwise):
                differences[rule] = dx * torch.where(gradient * dx > 0, rule.high, rule.low)
            elif isinstance(rule, WindowMaximum):
                windows = rule.gather_windows(dx, 0)
                best_indices = (windows * gradient[..., None]).argmax(2, keepdim=True)
                differences[rule] = windows.gather(2, best_indices)[..., 0]
            return differences[rule] if rule in differences else rule.compute_jvp(dx, dx)

        output_norms = graph.fold(x, apply_rule, torch.add).norm(dim=1)
        x, *layer_gradients = torch.autograd.grad(output_norms.sum(), [x, *differences.values()])
        gradients = dict(zip(differences, layer_gradients, strict=True))
    return output_norms.max().item()


LINEAR_CASES = [
    (lambda: add_linear_head(nn.Conv2d(2, 3, (3, 2), 2, (2, 1)), nn.AvgPool2d(2)), (2, 7, 9)),
    (
        lambda: add_linear_head(
            nn.Conv1d(2, 3, 3, padding="same", dilation=2), nn.Conv1d(3, 2, 2, 3)
        ),
        (2, 11),
    ),
    (lambda: add_linear_head(nn.Conv3d(1, 2, 2), nn.AdaptiveAvgPool3d(1)), (1, 3, 4, 3)),
]


@pytest.mark.parametrize(("create_model", "shape"), LINEAR_CASES)
def test_linear_network_bound_is_close_to_matrix_norm(create_model, shape):
    """Grid inputs outside the image also vary, so the bound is exact only without padding."""
    graph = build_seeded_graph(create_model, shape)
    matrix = graph.forward(torch.eye(graph.input_size).double()) - graph.forward(
        torch.zeros(1, graph.input_size).double()
    )
    exact_norm = torch.linalg.matrix_norm(matrix, 2).item()
    assert (
        exact_norm
        <= compute_spectral_bound(graph)
        <= exact_norm * (1 + 1e-6 if len(shape) == 4 else 1.6)
    )


def create_residual_model():
    branch = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), create_random_spline(4), nn.Conv2d(4, 4, 3, 1, 1)
    )
    return add_linear_head(
        *(nn.Conv2d(1, 3, 3, 1, 1), nn.BatchNorm2d(3), nn.ReLU()),
        Residual(nn.Sequential(nn.Conv2d(3, 3, 3, 1, 1)), nn.Sequential()),
        Residual(branch, nn.Sequential(Subsample(), nn.Conv2d(3, 4, 1))),
        create_random_spline(4),
    )


NONLINEAR_CASES = [
    (create_residual_model, (1, 5, 7)),
    (
        lambda: add_linear_head(
            nn.Conv2d(1, 3, 3, 1, 1),
            create_random_spline(3),
            nn.MaxPool2d(2),
            nn.Conv2d(3, 2, 3, 1, 1),
            nn.Tanh(),
        ),
        (1, 5, 6),
    ),
    (
        lambda: add_linear_head(
            nn.Conv1d(2, 2, 1),
            nn.MaxPool1d(3),
            nn.Flatten(),
            nn.Linear(2, 5),
            create_random_spline(5),
        ),
        (2, 3),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("create_model", "shape"), NONLINEAR_CASES)
def test_bound_dominates_worst_case_slopes_and_maxima(create_model, shape, seed):
    graph = build_seeded_graph(create_model, shape, seed)
    worst_case_gain = search_worst_case_gain(graph)
    assert worst_case_gain <= compute_spectral_bound(graph, 2e8) <= 4 * worst_case_gain


def test_bound_lies_between_dense_lipsdp_and_layer_product():
    graph = build_seeded_graph(create_residual_model, (1, 4, 4))
    dense_bound = torch.linalg.matrix_norm(
        build_relaxation(graph).compute_factor(torch.eye(3).double()), 2
    )
    assert (
        0.999 * dense_bound
        <= compute_spectral_bound(graph)
        <= 0.5 * 10 ** compute_layer_product(graph, "l2").total_log
    )


@pytest.mark.parametrize(
    "layer", [nn.MaxPool2d(3, 2), nn.Upsample(scale_factor=2), nn.Conv2d(2, 2, 1, groups=2)]
)
def test_unsupported_layer_raises_method_not_applicable(layer):
    with pytest.raises(MethodNotApplicable):
        compute_spectral_bound(
            build_seeded_graph(lambda: add_linear_head(nn.Conv2d(1, 2, 1), layer), (1, 7, 7))
        )
