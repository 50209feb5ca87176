"""Compares eq. 8, the paper form and the penalties with known values and direct formulas."""

import pytest
import torch
from torch import nn

from dsn_cli import Spline, paper_form, penalty
from dsn_cli.graph.layers import find_layers
from dsn_cli.networks.network import Interface
from tests.support.networks import make_body_builder, randomize_state


@pytest.mark.parametrize(
    ("b1", "b2", "a", "tau", "norm"),
    [(0, 0, 1, 0, 2), (1, -1, 0, 0, 2), (-1, 2, 0, 0, 3), (0, 0, 1, -1, 3), (0, 0, 1, 0.5, 1.5)],
)
def test_bv2_norm_matches_known_values(b1, b2, a, tau, norm):
    spline = Spline.from_coefficients([b1], [b2], [[a]], [[tau]])
    assert penalty(spline, lam=1).item() == norm
    assert paper_form(spline)[0].bv2().item() == norm


@pytest.mark.parametrize("activation", ["spline", "relu", "leaky_relu", "prelu"])
@pytest.mark.parametrize("seed", range(3))
def test_paper_form_preserves_function_and_normalizes_weights(activation, seed):
    build_body = make_body_builder(hidden=(6, 5), activation=activation, max_knots=3)
    body = randomize_state(build_body(Interface((4,), 3)), seed)
    body[1].weight.data[2] = 0
    z = x = torch.randn(50, 4, dtype=torch.float64)
    norm_sum = weight_sum = 0
    for layer in paper_form(body):
        assert layer.weights.abs().amax(1).tolist() == [1] * len(layer.b1)
        z = layer.evaluate_activation(layer.weights @ z.T).T
        values_at_0_and_1 = layer.evaluate_activation(
            torch.tensor([0.0, 1.0]).double().expand(len(layer.b1), 2)
        )
        norm_sum += (
            layer.a.abs().sum()
            + values_at_0_and_1[:, 0].abs().sum()
            + values_at_0_and_1.diff().abs().sum()
        )
        weight_sum += layer.weights.abs().sum()
    torch.testing.assert_close(z, body(x))
    torch.testing.assert_close(penalty(body, 0.3, 0.7, "l1"), 0.3 * norm_sum + 0.7 * weight_sum)


def test_batch_norm_folds_into_convolution():
    model = randomize_state(nn.Sequential(nn.Conv2d(2, 5, 3), nn.BatchNorm2d(5), Spline(5, 3)))
    patches, (layer,) = torch.randn(20, 2, 3, 3).double(), paper_form(model)
    outputs = layer.evaluate_activation(layer.weights @ patches.flatten(1).T).T
    torch.testing.assert_close(outputs, model(patches).flatten(1))


def test_skip_connection_adds_one_weight_per_neuron():
    class ResidualBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.spline, self.linear = Spline(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            return self.spline(self.linear(x) + x)

    model, x = randomize_state(ResidualBlock()), torch.randn(9, 3).double()
    (layer,) = paper_form(model)
    s = layer.weights[:, :3] @ x.T + layer.weights[:, 3:] * x.T
    torch.testing.assert_close(layer.evaluate_activation(s).T, model(x))


def test_resnet_layer_count_equals_depth():
    body = make_body_builder("resnet", channels=(16, 32, 64))(Interface((3, 32, 32), 10))
    assert [layer.width for layer in find_layers(body)] == [16] * 7 + [32] * 6 + [64] * 6 + [10]


def test_penalties_are_invariant_to_neuron_rescaling():
    model = randomize_state(nn.Sequential(nn.Linear(4, 5), Spline(5, 3)))
    initial_penalty = penalty(model, 1, 1)
    with torch.no_grad():
        model[0].weight *= 7
        model[0].bias *= 7
        model[1].table[1:5] /= 7
        model[1].table[5:] *= 7
    torch.testing.assert_close(penalty(model, 1, 1), initial_penalty)


def test_slope_range_ignores_zero_length_segments():
    spline = Spline.from_coefficients([0.0], [1.0], [[-3.0, 9.0, -9.0]], [[2.0, 0.0, 0.0]])
    assert [bound.item() for bound in paper_form(spline)[0].slope_range()] == [-2, 1]
