"""Tests the bounds on logit differences, the certified radii and the attack."""

import itertools
import math

import pytest
import torch
from torch import nn

from dsn_cli import Spline
from dsn_cli.lipschitz.bounds.analysis import Analysis
from dsn_cli.lipschitz.robustness import assessment
from dsn_cli.lipschitz.robustness.assessment import assess_robustness
from dsn_cli.lipschitz.robustness.radii import compute_certified_radii, compute_pair_bounds
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.networks.network import Interface, Network, Scaling
from tests.support.networks import make_body_builder

NORM_ORDERS = {"l1": 1, "l2": 2, "linf": math.inf}
DUAL_ORDERS = {"l1": math.inf, "l2": 2, "linf": 1}
CLASSIFIERS = {
    "two inputs": (make_body_builder(hidden=(5,), max_knots=2), (2,)),
    "mlp": (make_body_builder(hidden=(6, 5), max_knots=2), (4,)),
    "cnn": (make_body_builder("cnn", (), (2,), batch_norm=True, max_knots=2), (1, 4, 4)),
    "resnet": (make_body_builder("resnet", (), (2,), depth=8, activation="relu"), (1, 3, 3)),
}


def create_classifier(build_body, shape, sample_count=100):
    """Return a random float64 network, random inputs, and its predicted classes as labels."""
    torch.manual_seed(0)
    interface = Interface(shape, 3, list("abc"))
    body = build_body(interface).double().eval()
    for spline in (module for module in body.modules() if isinstance(module, Spline)):
        spline.table.data[1:].normal_()
    scale = 10 ** torch.randn(shape[0] if len(shape) == 1 else 1)
    network = Network(body, interface, Scaling([3.0], scale), Scaling())
    inputs = 3 + 3 * scale * torch.randn(sample_count, *shape, dtype=torch.float64)
    return network, inputs, network(inputs).argmax(1)


@pytest.mark.parametrize("norm", NORM_ORDERS)
def test_linear_classifier_radius_equals_distance_to_boundary(norm):
    network, inputs, labels = create_classifier(make_body_builder(activation="relu"), (5,))
    robustness = assess_robustness(
        network, Analysis(build_graph(network, (5,)), norm), inputs, labels
    )
    rows, logits = network.body[1].weight / network.input_scaling.scale, network(inputs)
    difference_norms = (rows[labels, None] - rows).norm(DUAL_ORDERS[norm], dim=2)
    distances = (
        ((logits.amax(1, True) - logits) / difference_norms).nan_to_num(math.inf).amin(1).detach()
    )
    torch.testing.assert_close(robustness.certified_radii, distances)
    torch.testing.assert_close(
        robustness.attack_radii, distances[robustness.attacked_rows], rtol=0.005, atol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORM_ORDERS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_attacks_fail_within_certified_radius(name, norm):
    build_body, shape = CLASSIFIERS[name]
    network, inputs, labels = create_classifier(build_body, shape)
    robustness = assess_robustness(
        network, Analysis(build_graph(network, shape), norm), inputs, labels
    )
    assert (robustness.certified_radii > 0).all()
    assert (robustness.attack_radii >= robustness.certified_radii[robustness.attacked_rows]).all()
    # An independent attack: gradient steps on the boundary of each certified ball.
    perturbation = torch.randn_like(inputs).flatten(1)
    for _ in range(20):
        direction = perturbation / perturbation.norm(NORM_ORDERS[norm], dim=1, keepdim=True)
        point = inputs + (direction * robustness.certified_radii[:, None] * (1 - 1e-9)).view_as(
            inputs
        )
        logits = network(point.requires_grad_())
        assert logits.argmax(1).equal(labels)
        loss = nn.functional.cross_entropy(logits, labels)
        gradient = torch.autograd.grad(loss, point)[0].flatten(1)
        gradient = gradient / gradient.abs().amax(1, True).clamp_min(1e-300)
        perturbation = (
            direction + {"l1": gradient**9, "l2": gradient, "linf": gradient.sign()}[norm] / 2
        )


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1, 1e11])
@pytest.mark.parametrize("norm", NORM_ORDERS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_pair_bounds_dominate_gradient_norms(name, norm, budget):
    build_body, shape = CLASSIFIERS[name]
    network, inputs, _ = create_classifier(build_body, shape, 500)
    analysis = Analysis(build_graph(network, shape), norm)
    analysis.budget = budget
    bounds, logit_sums = compute_pair_bounds(analysis), network(inputs.requires_grad_()).sum(0)
    for i, j in itertools.permutations(range(3), 2):
        gradient = torch.autograd.grad(logit_sums[i] - logit_sums[j], inputs, retain_graph=True)[0]
        assert gradient.flatten(1).norm(DUAL_ORDERS[norm], dim=1).max() <= bounds[i, j]


@pytest.mark.parametrize("quick", [True, False])
def test_pair_bounds_use_last_layer_row_differences(quick):
    torch.manual_seed(0)
    first_layer, last_layer = nn.Linear(8, 8), nn.Linear(8, 3)
    nn.init.orthogonal_(first_layer.weight)
    last_layer.weight.data += 5  # the common offset must cancel in row differences
    output_spline = Spline.from_coefficients(
        [0.0] * 3, [1.0] * 3, [[0.0], [0.25], [-0.5]], [[0.0]] * 3
    )
    model = nn.Sequential(first_layer, Spline(8, init="abs"), last_layer, output_spline)
    bounds = compute_pair_bounds(Analysis(build_graph(model, (8,)), "l2", quick))
    slopes = [(1,), (1, 1.25), (0.5, 1)]
    for i, j in itertools.combinations(range(3), 2):
        corners = itertools.product(slopes[i], slopes[j])
        expected = max(
            (a * last_layer.weight[i] - b * last_layer.weight[j]).norm() for a, b in corners
        )
        assert bounds[i, j] <= expected * (1 + 1e-5)


def test_certified_radii_handle_errors_ties_nan_and_zero_bounds():
    logits = torch.tensor([[3.0, 1, 0], [0, 1, 0], [2, 2, 0], [math.nan, 0, 0]]).double()
    bounds, labels = torch.tensor([[0.0, 4, 0], [4, 0, 1], [0, 1, 0]]), torch.zeros(4).long()
    assert compute_certified_radii(logits, labels, bounds).tolist() == [0.5, 0, 0, 0]


def test_attack_within_certified_radius_raises(monkeypatch):
    network, inputs, labels = create_classifier(make_body_builder(activation="relu"), (5,))
    monkeypatch.setattr(assessment, "compute_pair_bounds", lambda a: 0.9 * compute_pair_bounds(a))
    with pytest.raises(RuntimeError, match="within their certified radius"):
        assess_robustness(network, Analysis(build_graph(network, (5,)), "l2"), inputs, labels)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "dual_order"), [("l1", torch.inf), ("l2", 2), ("linf", 1)])
def test_many_classes_use_last_layer_pair_bounds(norm, dual_order):
    torch.manual_seed(0)
    output_spline = Spline.from_coefficients(*torch.randn(2, 400), *torch.randn(2, 400, 1))
    model = torch.nn.Sequential(torch.nn.Linear(5, 400), output_spline).double()
    bounds = compute_pair_bounds(Analysis(build_graph(model, (5,)), norm, quick=True))
    _, left_slopes, amplitudes, _ = output_spline.coefficients()
    rows = torch.stack([left_slopes, left_slopes + amplitudes[:, 0]])[:, :, None] * model[0].weight
    expected = (rows[:, None, :, None] - rows[None, :, None]).norm(dual_order, -1).amax((0, 1))
    torch.testing.assert_close(bounds, expected.detach().fill_diagonal_(0))
