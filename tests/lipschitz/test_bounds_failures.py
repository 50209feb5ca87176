"""Tests that the failure of one bounding method is reported and does not affect the others."""

import math

import pytest
import torch
from torch import nn

from dsn_cli import lipschitz_bounds
from dsn_cli.lipschitz.bounds import analysis, interval
from dsn_cli.lipschitz.robustness import assessment, radii
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.networks.network import Interface, Network, Scaling


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(1, 2, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten())
        self.first, self.second = nn.Linear(4, 2), nn.Linear(4, 2)

    def forward(self, x):
        features = self.features(x)
        return self.first(features) + self.second(features)


def test_pooled_feature_map_can_feed_two_dense_layers():
    torch.manual_seed(0)
    result = analysis.Analysis(build_graph(model := TwoHeads(), (1, 6)), "l2")
    jacobians = torch.func.vmap(torch.func.jacrev(model))(torch.randn(50, 1, 1, 6))
    slope = torch.linalg.matrix_norm(jacobians.view(50, 2, 6), 2).max()
    assert min(result.compute_bounds().values()) >= slope and result.failures == {}


def build_classifier():
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 2))
    return Network(body, Interface((2,), 2), Scaling(), Scaling())


def raise_memory_error(*args):
    raise MemoryError("cannot allocate")


@pytest.mark.parametrize(
    ("method", "module", "name", "replacement"),
    [
        ("theorem1", analysis, "compute_theorem1_log10", lambda graph: math.nan),
        ("layer_product", analysis, "compute_layer_product", raise_memory_error),
        ("path", interval, "compute_path_log10", raise_memory_error),
        ("interval", interval, "compute_jacobian_box", lambda graph: {}["key"]),
        ("exact", analysis, "enumerate_affine_pieces", raise_memory_error),
        ("lipsdp", analysis, "build_relaxation", raise_memory_error),
    ],
)
def test_failed_method_is_omitted_with_warning(monkeypatch, method, module, name, replacement):
    expected = lipschitz_bounds(build_classifier(), (2,), "l2")
    del expected[method]
    monkeypatch.setattr(module, name, replacement)
    with pytest.warns(RuntimeWarning, match=f"{method} failed"):
        assert lipschitz_bounds(build_classifier(), (2,), "l2") == expected


def test_certificate_tolerates_search_attack_and_pair_bound_failures(monkeypatch):
    network, inputs = build_classifier(), torch.randn(20, 2)
    labels = torch.arange(20) % 2
    result = analysis.Analysis(build_graph(network, (2,)), "l2", quick=True)
    expected = assessment.assess_robustness(network, result, inputs, labels)
    monkeypatch.setattr(analysis, "select_witness", raise_memory_error)
    monkeypatch.setattr(assessment, "compute_attack_radii", raise_memory_error)
    monkeypatch.setattr(radii, "_compute_product_interval_log10", raise_memory_error)
    actual = assessment.assess_robustness(network, result, inputs, labels)
    # The exact method determines both results.
    torch.testing.assert_close(actual.certified_radii, expected.certified_radii)
    is_correct = (network(inputs).argmax(1) == labels)[actual.attacked_rows]
    assert actual.attack_radii.equal(torch.where(is_correct, math.inf, 0).double())
    assert result.find_lower_bound(inputs).slope == 0
    reason = "MemoryError: cannot allocate"
    assert result.failures == dict.fromkeys(["pair_product", "attack", "lower_bound"], reason)
