"""SOAP against its definition in NumPy, and as a method of `SplineOptimizer`."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from dsn_cli import SplineOptimizer
from dsn_cli.optim import soap
from tests.support.ensembles import build_ensemble, copy_members, sample_inputs


def take_steps(model, optimizer, compute_loss, step_count):
    for _ in range(step_count):
        optimizer.zero_grad()
        (loss := compute_loss(model)).backward()
        optimizer.step()
    return loss.item()


def test_steps_equal_adam_in_the_eigenbases():
    rng, layer = np.random.default_rng(0), nn.Linear(16, 16, bias=False).double()
    optimizer = SplineOptimizer(layer, 0, lr=0.1, weight_decay=0.5, method="soap")
    expected = layer.weight.detach().numpy().copy()
    mean, square, left, right = np.zeros((4, 16, 16))
    for step in range(1, 71):
        grad = rng.normal(size=(16, 16)) * np.arange(1, 17)
        layer.weight.grad = torch.tensor(grad)
        optimizer.step()
        if step % 4 == 1:
            left, right = 0.85 * left + grad @ grad.T, 0.85 * right + grad.T @ grad
        if step in (1, 17, 65):
            u, v = np.linalg.eigh(left)[1], np.linalg.eigh(right)[1]
        mean = 0.9 * mean + 0.1 * grad
        square = 0.999 * square + 0.001 * (u.T @ grad @ v) ** 2
        direction = (u.T @ mean @ v) / (1 - 0.9**step)
        direction /= np.sqrt(square / (1 - 0.999**step)) + 1e-8
        expected = 0.95 * expected - 0.1 * u @ direction @ v.T
    np.testing.assert_allclose(layer.weight.detach(), expected, atol=1e-3)


def test_correlated_inputs_converge_faster_than_with_adam():
    torch.manual_seed(0)
    x = torch.randn(256, 20).cumsum(1).cumsum(1) / 20
    y, layer, losses = x @ torch.randn(20, 16), nn.Linear(20, 16), {}
    for method in ("adam", "soap"):
        model = copy.deepcopy(layer)
        optimizer = SplineOptimizer(model, 0, lr=0.03, betas=(0.9, 0.95), method=method)
        take_steps(model, optimizer, lambda model: (model(x) - y).square().mean(), 150)
        losses[method] = (model.weight.T - torch.linalg.lstsq(x, y).solution).square().mean()
    assert losses["soap"] < losses["adam"] / 3


@pytest.mark.parametrize("input_splines", [True, False])
def test_members_are_updated_as_separate_networks(input_splines):
    options = {"input_splines": input_splines, "hidden": (16, 16)}
    ensemble, x = build_ensemble(2, **options), sample_inputs(200)
    members = copy_members(ensemble, **options)
    for model in (ensemble[:-1], *members):
        # A larger eps hides the rounding errors in the null space of a gradient.
        optimizer = SplineOptimizer(model, 1e-3, lr=1e-3, eps=1e-3, method="soap")
        take_steps(model, optimizer, lambda model: (model(x) - x[:, :1].sin()).square().sum(), 1)
        assert len(soap.find_soap_matrices(model)) == 2
    torch.testing.assert_close(ensemble[:-1](x), torch.cat([member(x) for member in members], 1))


def test_saved_state_continues_exactly():
    model, x = build_ensemble(2, hidden=(16, 16)).float(), sample_inputs().float()
    optimizer = SplineOptimizer(model, 1e-3, method="soap")
    take_steps(model, optimizer, lambda model: model(x).square().mean(), 6)
    restored = copy.deepcopy(model)
    torch.save(optimizer.state_dict(), buffer := io.BytesIO())
    restored_optimizer = SplineOptimizer(restored, 1e-3, method="soap")
    restored_optimizer.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    for pair in ((model, optimizer), (restored, restored_optimizer)):
        take_steps(*pair, lambda model: model(x).square().mean(), 14)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("value", [0.0, float("nan"), 1e30])
def test_degenerate_gradient_does_not_raise(value):
    layer = nn.Linear(300, 16)
    optimizer = SplineOptimizer(layer, 0, method="soap")
    layer.weight.grad = torch.full_like(layer.weight, value)
    optimizer.step()
    assert layer.weight.isfinite().all() == (value == value)
    assert "right_basis" not in optimizer.state[layer.weight]
