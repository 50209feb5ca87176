"""The bounds and the Lipschitz constraint of an ensemble."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dsn_cli import SplineOptimizer, hold_lipschitz, lipschitz_bounds, paper_form
from dsn_cli.lipschitz.bounds import analysis
from dsn_cli.lipschitz.bounds.exact import enumerate_affine_pieces
from dsn_cli.lipschitz.bounds.logged import GraphBoundLogger
from dsn_cli.lipschitz.norms import NORM_ORDERS, MethodNotApplicable
from dsn_cli.lipschitz.robustness.radii import compute_pair_bounds
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.lipschitz.rules.members import split_members
from dsn_cli.networks.network import Interface, Network, Scaling
from tests.support.ensembles import IS_NUMBER, build_ensemble, copy_members, sample_inputs

SHAPE = (len(IS_NUMBER),)


def compute_jacobians(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x).sum(0), x).transpose(0, 1)


def measure_slope(model, x, norm):
    return torch.linalg.matrix_norm(compute_jacobians(model, x), NORM_ORDERS[norm]).max()


@pytest.mark.parametrize("input_splines", [True, False])
def test_member_graphs_are_the_scaled_members(input_splines):
    ensemble, x = build_ensemble(input_splines=input_splines), sample_inputs()
    ensemble[-1].scale.copy_(torch.tensor([0.5, 3.0]))
    actual = [graph.forward(x) for graph in split_members(build_graph(ensemble, SHAPE))]
    networks = copy_members(ensemble, input_splines=input_splines)
    assert_close(actual, [network(x) * ensemble[-1].scale / 3 for network in networks])
    assert not split_members(build_graph(networks[0], SHAPE))
    scaling = Scaling([1.0, -2.0], [3.0, 0.1])
    network = Network(ensemble, Interface(SHAPE, 2), Scaling([0.3], [2.0]), scaling)
    assert_close(sum(g.forward(x) for g in split_members(build_graph(network, SHAPE))), network(x))


def test_layer_that_mixes_members_prevents_the_split():
    ensemble = build_ensemble()
    ensemble.insert(2, nn.Sequential(nn.Linear(18, 18), nn.Tanh()))
    assert not split_members(build_graph(ensemble.double(), SHAPE))


@pytest.mark.parametrize("norm", ["l1", "l2", "linf"])
def test_bounds_exceed_autograd_slopes(norm):
    ensemble, x = build_ensemble(members=2, hidden=(3,)), torch.randn(500, *SHAPE).double()
    ensemble[-1].scale.fill_(2.5)
    result = analysis.Analysis(build_graph(ensemble, SHAPE), norm)
    bounds = result.compute_bounds()
    assert "lipsdp" in bounds and min(bounds.values()) >= measure_slope(ensemble, x, norm)
    gradients = compute_jacobians(ensemble, x).diff(dim=1)[:, 0]
    dual_order = {"l1": math.inf, "l2": 2, "linf": 1}[norm]
    assert compute_pair_bounds(result)[0, 1] >= gradients.norm(dual_order, 1).max()
    assert not result.failures


def test_lipsdp_is_the_mean_of_the_members_bounds():
    ensemble = build_ensemble(outputs=1)
    models = [ensemble, *copy_members(ensemble, outputs=1)]
    bound, *member_bounds = (lipschitz_bounds(model, SHAPE, "l2")["lipsdp"] for model in models)
    assert bound == pytest.approx(sum(member_bounds) / 3, rel=0.01)


def test_members_have_exact_constants_if_the_ensemble_has_too_many_pieces(monkeypatch):
    ensemble = build_ensemble(input_splines=False, hidden=(3,))
    networks = copy_members(ensemble, input_splines=False, hidden=(3,))
    projection = nn.Linear(2, *SHAPE).double()
    ensemble, *networks = (nn.Sequential(projection, model) for model in (ensemble, *networks))
    exact, *constants = (lipschitz_bounds(m, (2,), "l2")["exact"] for m in (ensemble, *networks))

    def enumerate_narrow_graph(graph, max_knots):
        if graph.max_step_size > 6:
            raise MethodNotApplicable
        return enumerate_affine_pieces(graph, max_knots)

    monkeypatch.setattr(analysis, "enumerate_affine_pieces", enumerate_narrow_graph)
    assert exact <= lipschitz_bounds(ensemble, (2,), "l2")["member_exact"]
    assert lipschitz_bounds(ensemble, (2,), "l2")["member_exact"] == pytest.approx(
        sum(constants) / 3
    )


def test_logged_theorem1_is_that_of_the_current_paper_form():
    ensemble = build_ensemble()
    logger = GraphBoundLogger(ensemble, SHAPE)
    ensemble[-1].scale.fill_(1.7)
    ensemble[1].weight.data *= 2
    expected = math.prod(float(layer.bv2().sum()) for layer in paper_form(ensemble))
    assert logger.compute_epoch_metrics()["lipschitz/theorem1"] == pytest.approx(expected)


@pytest.mark.parametrize("norm", ["l1", "l2"])
@pytest.mark.parametrize("input_splines", [True, False])
def test_each_member_has_the_constraint_of_a_single_network(norm, input_splines):
    ensemble, x = build_ensemble(members=2, input_splines=input_splines), sample_inputs()
    networks = copy_members(ensemble, input_splines=input_splines)
    for model in (ensemble, *networks):
        optimizer = SplineOptimizer(model, 1e-3, lr=0.05)
        constraint = hold_lipschitz(model, optimizer, SHAPE, 0.7, norm)
        for _ in range(4):
            optimizer.zero_grad()
            outputs = model[:-1](x) if model is ensemble else model(x)
            (outputs - 5 * x[:, :1]).square().sum().backward()
            optimizer.step()
        assert measure_slope(model, x, norm) <= constraint.compute_proven_constant() <= 0.7
    assert_close(ensemble[:-1](x), torch.cat([network(x) for network in networks], 1))


@pytest.mark.parametrize(("norm", "constant"), [("l2", 0.7), ("l1", 1e4)])
def test_constant_of_a_run_holds_in_data_units(train_run, norm, constant):
    settings = [f"lipschitz.max={constant}", f"lipschitz.norm={norm}", "model.members=2"]
    run = train_run(*settings, "data=linnerud", "model.hidden=[4]", "train.epochs=3")
    network = run.load_network().double()
    x = network.input_scaling.denormalize(torch.randn(100, 3))
    guaranteed = run.read_summary()["metrics"]["lipschitz/guaranteed"]
    assert 0 < measure_slope(network, x, norm) <= guaranteed <= constant
