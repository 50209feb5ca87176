"""Tests of `Spline(dim=…)` and `Spline(slopes=…)`, including the optimizer and knot moves."""

import copy
import math
import pickle
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from dsn_cli import KnotMover, Spline, SplineOptimizer
from dsn_cli.errors import DsnError

SLOPE_LIMITS = [(-1, 1), (0, 1), (0.1, 0.7), (0, math.inf), (-math.inf, -0.3), (-300, 1e-3)]


def create_random_spline(seed=0, **options):
    torch.manual_seed(seed)
    return Spline.from_coefficients(*torch.randn(2, 5), *torch.randn(2, 5, 6), **options)


def compute_exact_slopes(spline):
    """Yield every segment slope of every neuron as a `Fraction`."""
    for _, b2, a, tau in zip(*(values.tolist() for values in spline.coefficients()), strict=True):
        increments = [
            b2,
            *(
                amplitude
                for _, amplitude in sorted(zip(tau, a, strict=True), key=lambda knot: knot[0])
            ),
        ]
        yield from accumulate(map(Fraction, increments))


def iterate_training(model, x, y, step_count, lam=1e-4):
    """Train `model`, yielding after each optimizer step and each round of knot moves."""
    optimizer = SplineOptimizer(model, lam, lr=0.02)
    knot_mover = KnotMover(model, optimizer, lam)
    for step in range(1, step_count + 1):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        yield
        if step % 30 == 0 and step < 0.8 * step_count:
            knot_mover.step(x, y, mse_loss, population=len(x))
            yield


@pytest.mark.parametrize(
    ("dim", "shape"),
    [
        (-1, (5,)),
        (-1, (3, 5)),
        (-1, (5, 5, 5)),
        (2, (2, 3, 5, 4)),
        (-3, (2, 5, 5, 5)),
        (-1, (0, 2, 5)),
    ],
)
def test_dim_selects_feature_dimension(dim, shape):
    spline, x = create_random_spline(dim=dim), torch.randn(shape, requires_grad=True)
    (b1, b2, a, tau), u = spline.coefficients(), x.movedim(dim, -1)
    expected = (b1 + b2 * u + (a * torch.relu(u[..., None] - tau)).sum(-1)).movedim(-1, dim)
    torch.testing.assert_close(y := spline(x), expected)
    grads = (
        torch.autograd.grad(out.mul_(2).sin().sum(), [x, spline.table]) for out in (y, expected)
    )
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-3)


def test_training_and_knot_moves_are_independent_of_dim():
    torch.manual_seed(0)
    x = torch.randn(40, 4, 4).double()
    channels_last, channels_first = Spline(4, dim=-1).double(), Spline(4).double()
    y = (x * torch.arange(1, 5)).sin()
    list(iterate_training(channels_last, x, y, 80))
    list(iterate_training(channels_first, x.mT, y.mT, 80))
    assert channels_last.live.tolist() == channels_first.live.tolist() != [8] * 4
    torch.testing.assert_close(channels_last.table, channels_first.table)
    certificates = [
        KnotMover(model, None, 1e-4).largest_pulls(*batch, mse_loss)
        for model, *batch in ((channels_last, x, y), (channels_first, x.mT, y.mT))
    ]
    np.testing.assert_allclose(*certificates, rtol=1e-5)


@pytest.mark.parametrize(("low", "high"), SLOPE_LIMITS)
@pytest.mark.parametrize("seed", range(5))
def test_clipping_is_exact_and_preserves_value_at_zero(low, high, seed):
    unconstrained = create_random_spline(seed)
    constrained = create_random_spline(seed, slopes=(low, high))
    slopes = list(compute_exact_slopes(constrained))
    assert low <= min(slopes) and max(slopes) <= high
    expected = np.clip(np.array(list(compute_exact_slopes(unconstrained)), float), low, high)
    np.testing.assert_allclose(np.array(slopes, float), expected, atol=2e-6)
    torch.testing.assert_close(constrained(torch.zeros(1, 5)), unconstrained(torch.zeros(1, 5)))


def test_feasible_initialization_is_unchanged():
    assert torch.equal(Spline(3, slopes=(0, 1)).table, Spline(3).table)


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), SLOPE_LIMITS[:4])
def test_training_and_knot_moves_respect_slope_limits(low, high):
    x = torch.linspace(-2, 2, 60)[:, None]
    y, spline = 2 * (1.5 * x).sin(), Spline(1, slopes=(low, high))
    for _ in iterate_training(spline, x, y, 600):
        assert all(low <= slope <= high for slope in compute_exact_slopes(spline))


@pytest.mark.parametrize("seed", range(4))
def test_constrained_step_equals_exact_proximal_step(seed):
    cp = pytest.importorskip("cvxpy")

    spline, lam, lr = create_random_spline(seed, slopes=(-1, 1)).double(), 0.3, 0.2
    x, grad_output = torch.randn(2, 9, 5).double()
    _, b2, a, tau = (values.detach().clone() for values in spline.coefficients())
    tau, order = tau.sort(1)
    slopes = torch.cat([b2[:, None], a.gather(1, order)], 1).cumsum(1).requires_grad_()
    endpoints = torch.nn.functional.pad(tau, (1, 1), value=9e9)
    endpoints[:, 0] *= -1

    def integrate_slopes(u):  # ρ(u) − ρ(0), summed over the segments
        clamped = (v[..., None].clamp(endpoints[:, :-1], endpoints[:, 1:]) for v in (u, 0 * u))
        return (torch.sub(*clamped) * slopes).sum(-1)

    (
        (integrate_slopes(x) * grad_output).sum()
        + lam * integrate_slopes(torch.ones(5).double()).abs().sum()
    ).backward()
    (spline(x) * grad_output).sum().backward()
    SplineOptimizer(spline, lam, lr=lr, method="sgd", betas=(0, 0)).step()
    actual_slopes = np.array(list(compute_exact_slopes(spline)), float).reshape(5, 7)
    for gradient_step, neuron_slopes in zip(
        (slopes - lr * slopes.grad).detach().numpy(), actual_slopes, strict=True
    ):
        s = cp.Variable(7)
        cost = cp.sum_squares(s - gradient_step) / (2 * lr) + lam * cp.norm1(cp.diff(s))
        cp.Problem(cp.Minimize(cost), [cp.abs(s) <= 1]).solve(cp.CLARABEL)
        np.testing.assert_allclose(neuron_slopes, s.value, atol=1e-3)
        assert ((np.diff(neuron_slopes) == 0) == (abs(np.diff(s.value)) < 1e-4)).all()


def test_slope_limits_apply_per_spline():
    torch.manual_seed(0)
    limits = [(0, 0.5), None, (0, 0.5), (-0.25, 2)]
    model, x = nn.Sequential(*(Spline(2, slopes=pair) for pair in limits)), torch.randn(50, 2)
    list(iterate_training(model, x, 9 * x, 100))
    assert [max(compute_exact_slopes(model[n])) for n in (0, 2, 3)] == pytest.approx(
        [0.5, 0.5, 2], abs=0.05
    )
    assert max(compute_exact_slopes(model[1])) > 2


@pytest.mark.parametrize(
    "options", [{"dim": 0}, *({"slopes": s} for s in (1, (1,), (1, -1), (0, math.nan)))]
)
def test_invalid_options_raise(options):
    with pytest.raises(DsnError, match=next(iter(options))):
        Spline(2, **options)


def test_legacy_pickle_loads_with_default_options():
    spline, x = create_random_spline(), torch.randn(3, 5, 2)
    legacy_spline = copy.deepcopy(spline)
    for name in ("dim", "slopes"):
        vars(legacy_spline).pop(name, None)
    loaded = pickle.loads(pickle.dumps(legacy_spline))
    assert torch.equal(loaded(x), spline(x))
    assert (loaded.dim, loaded.slopes, repr(loaded)) == (1, None, "Spline(5, max_knots=6)")
