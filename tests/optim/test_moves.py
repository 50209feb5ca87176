"""Properties of the knot moves, and the one-neuron problem against a convex solver."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from benchmarks.convex_baseline import solve_single_neuron
from dsn_cli import KnotMover, Spline, SplineOptimizer, paper_form, penalty
from dsn_cli.optim.knots import edits
from dsn_cli.optim.knots.dual_certificate import find_certificate_peaks
from dsn_cli.optim.knots.lasso import fit_spline


def evaluate_hinge_basis(s, tau):
    """Return h(s, τ) of eq. 11."""
    return np.maximum(s - tau, 0) - (1 - s) * np.maximum(-tau, 0) - s * np.maximum(1 - tau, 0)


def evaluate_spline(column, u):
    b1, b2, a, t = np.split(column, [1, 2, len(column) // 2 + 1])
    return b1 + b2 * u + np.maximum(u[:, None] - t, 0) @ a


def build_single_spline(a, tau, b2=0.0):
    return Spline.from_coefficients([0.0], [b2], [a], [tau]).double()


def move_knots(model, x, y, lam, optimizer=None, **options):
    KnotMover(model, optimizer, lam).step(x, y, mse_loss, population=len(x), **options)


@pytest.mark.parametrize("seed", range(20))
def test_merge_preserves_total_variation_and_values_outside_knot_pair(seed):
    rng = np.random.default_rng(seed)
    a, t, slot = rng.normal(size=4), np.sort(rng.normal(size=4)), seed % 3
    a[slot + 1] = np.copysign(a[slot + 1], a[slot])
    original = np.concatenate([rng.normal(size=2), a, t])
    edits.apply_move(merged := original.copy(), edits.MERGE, slot, np.zeros(8))
    u = np.linspace(-5, 5, 999)
    u = u[(u <= t[slot]) | (u >= t[slot + 1])]
    assert np.count_nonzero(merged[2:6]) == 3
    assert np.abs(merged[2:6]).sum() == pytest.approx(np.abs(a).sum())
    np.testing.assert_allclose(evaluate_spline(merged, u), evaluate_spline(original, u), atol=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_certificate_peak_matches_finite_difference_and_is_global_maximum(seed):
    rng, lam = np.random.default_rng(seed), 0.01
    s, y = rng.normal(rng.normal(), 2, 40), rng.normal(size=40)
    m, beta, outputs = rng.uniform(0.1, 3), rng.normal(), np.sin(s)
    g = 2 * (outputs - y) / 40
    (t,), (peak,) = find_certificate_peaks(
        (m * s + beta)[None], g[None], np.array([m]), np.array([beta])
    )

    def estimate_eta(tau, step=1e-7):
        change = (
            np.mean((outputs + step * evaluate_hinge_basis(s, tau) - y) ** 2 - (outputs - y) ** 2)
            + lam * step
        )
        return 1 - change / (lam * step)

    assert peak / lam == pytest.approx(estimate_eta((t - beta) / m), rel=1e-4)
    assert max(abs(estimate_eta(tau)) for tau in np.linspace(-9, 9, 500)) <= abs(peak / lam) * (
        1 + 1e-4
    )


def test_batched_certificate_matches_unbatched():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 5), Spline(5), nn.Linear(5, 1), Spline(1))
    x, mover = torch.randn(3000, 2), KnotMover(model, None, 1e-3)
    unbatched, batched = (
        mover.largest_pulls(x, x[:, :1].sin(), mse_loss, batch_size) for batch_size in (None, 700)
    )
    np.testing.assert_allclose(np.concatenate(batched), np.concatenate(unbatched), rtol=1e-3)


def test_insertion_locates_missing_knot_and_preserves_outputs():
    spline, x = Spline(1, init="identity").double(), torch.linspace(-2, 0, 201).double()[:, None]
    y = x + torch.exp(-(((x + 1.2) * 30) ** 2)) - 3 * torch.exp(-(((x + 1.0) * 30) ** 2))
    y += 3 * torch.exp(-(((x + 0.8) * 30) ** 2)) - torch.exp(-(((x + 0.6) * 30) ** 2))
    initial_outputs = spline(x)
    move_knots(spline, x, y, 1e-4)
    assert spline.live.item() == 1
    assert -1.2 < spline.coefficients()[3][0, 0] < -0.6
    assert torch.equal(spline(x), initial_outputs)


def test_no_insertion_when_certificate_is_below_one():
    spline, x = Spline(1, init="identity").double(), torch.linspace(-2, 2, 99).double()[:, None]
    move_knots(spline, x, x + 1e-4 * x.abs(), 1e-2)
    assert spline.live.item() == 0


def test_pruning_removes_only_redundant_knots():
    # Two nearly coincident knots, a necessary knot, one beyond each end of the data, an empty slot.
    spline = build_single_spline(
        [0.5, -2.0, 0.5, 3.0, 4.0, 0.0], [0.3, 1.5, 0.3001, -9.0, 9.0, 1.0]
    )
    x = torch.linspace(-2, 3, 500).double()[:, None]
    y = spline(x).detach()
    move_knots(spline, x, y, 1e-4, insert=False)
    _, _, a, tau = spline.coefficients()
    assert a[0].tolist() == [1, -2, 0, 0, 0, 0]
    assert tau[0, :2].tolist() == pytest.approx([0.30005, 1.5])
    torch.testing.assert_close(spline(x), y, atol=1e-4, rtol=0)


def test_larger_lambda_allows_costlier_merge():
    x, knot_counts = torch.linspace(-2, 2, 200).double()[:, None], []
    for lam in (1e-5, 1e-1):
        spline = build_single_spline([1.0, 1.0], [-0.8, -0.6])
        move_knots(spline, x, spline(x).detach(), lam, insert=False)
        knot_counts.append(spline.live.item())
    assert knot_counts == [2, 1]


@pytest.mark.parametrize("seed", range(5))
def test_objective_increase_of_round_is_within_tolerance(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 6), Spline(6), nn.Linear(6, 1), Spline(1)).double()
    x, lam = torch.randn(300, 2).double(), 1e-3
    y, optimizer = (x[:, :1] * x[:, 1:]).sin(), SplineOptimizer(model, lam, lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
    knot_count, penalty_value = (
        sum(layer.knots().sum() for layer in paper_form(model)),
        penalty(model, lam),
    )
    initial_objective = mse_loss(model(x), y) + penalty_value
    move_knots(model, x, y, lam, optimizer)
    removed_count = knot_count - sum(layer.knots().sum() for layer in paper_form(model))
    assert removed_count > 0
    assert (
        mse_loss(model(x), y) + penalty(model, lam)
        <= initial_objective + removed_count * 0.003 * lam
    )


@pytest.mark.parametrize(
    "create_optimizer",
    [lambda m: SplineOptimizer(m, 0), lambda m: torch.optim.Adam(m.parameters())],
)
def test_optimizer_state_is_remapped_to_new_slots(create_optimizer):
    spline = build_single_spline([0.0, 2.0, -1.0], [0.0, 1.0, -1.0])
    x = torch.linspace(-2, 2, 99).double()[:, None]
    optimizer, spline.table.grad = create_optimizer(spline), torch.zeros_like(spline.table)
    optimizer.step()
    for name in ("exp_avg", "exp_avg_sq"):
        optimizer.state[spline.table][name].copy_(torch.arange(8.0)[:, None])
    move_knots(spline, x, spline(x).detach(), 1e-6, optimizer, insert=False)
    state = optimizer.state[spline.table]
    assert state["exp_avg"].flatten().tolist() == [0, 1, 4, 3, 0, 7, 6, 0]
    assert state["exp_avg_sq"].flatten().tolist() == [0, 1, 4, 3, 1, 7, 6, 1]


@pytest.mark.parametrize("values", [[0.0], [3.0] * 9, [1.0, 1.0, -1.0, -1.0], [1e-20, 1e6]])
@pytest.mark.parametrize("lam", [0, 1e-3])
def test_parameters_stay_finite_on_constant_or_repeated_inputs(values, lam):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 3), Spline(3), nn.Linear(3, 1), Spline(1))
    model[0].weight.data[0] = 0
    x = torch.tensor(values)[:, None]
    for population in (len(x), 1000):
        KnotMover(model, None, lam).step(x, torch.randn_like(x), mse_loss, population=population)
        assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("lam", [1e-4, 1e-2, 3])
@pytest.mark.parametrize("distinct_count", [1, 2, 7, 80])
def test_lasso_reaches_convex_optimum(lam, distinct_count):
    pytest.importorskip("cvxpy")
    rng = np.random.default_rng(distinct_count)
    s = rng.choice(rng.normal(size=distinct_count), 80)
    y = np.sign(s) + rng.normal(0.5, 0.3, 80)
    b1, b2, a, tau = fit_spline(s, y, lam, 100)
    column = np.concatenate([[b1, b2], a, tau])
    at_zero, at_one = evaluate_spline(column, np.array([0.0, 1.0]))
    norm = np.abs(a).sum() + abs(at_zero) + abs(at_one - at_zero)
    objective = np.mean((evaluate_spline(column, s) - y) ** 2) + lam * norm
    assert objective == pytest.approx(solve_single_neuron(s, y, lam)[0], rel=1e-4)


@pytest.mark.parametrize("lam", [1e-4, 1e-3, 1e-2, 1e-1])
def test_spline_1d_preset_is_optimal_with_no_more_knots_than_solver(train_run, make_job, lam):
    pytest.importorskip("cvxpy")
    overrides = ("experiment=spline_1d", f"reg.lambda={lam}")
    metrics = train_run(*overrides).read_summary()["metrics"]
    train_split = make_job(*overrides).dataset.splits["train"]
    optimum, knot_count = solve_single_neuron(
        *(x.flatten().double().numpy() for x in (train_split.inputs, train_split.targets)), lam
    )
    assert len(train_split) == 200
    assert optimum * (1 - 1e-5) <= metrics["loss/objective"] <= optimum * 1.01
    assert metrics["knots/total"] <= knot_count
