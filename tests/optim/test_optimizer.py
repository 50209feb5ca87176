"""The fused penalty and update against autograd and torch's optimizers."""

import copy

import pytest
import torch
from torch import nn

from dsn_cli import Spline, SplineOptimizer, paper_form, penalty
from dsn_cli.optim import gradients, update
from tests.support.networks import randomize_state

MODELS = {
    "dense": lambda: nn.Sequential(
        nn.Linear(18, 20), Spline(20, 3), nn.Linear(20, 4, bias=False), Spline(4, 3)
    ),
    "baselines": lambda: nn.Sequential(
        nn.Linear(18, 5), nn.ReLU(), nn.Linear(5, 5), nn.PReLU(5), nn.Linear(5, 4)
    ),
    "convolutions": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 6, 2), Spline(6, 3),
        nn.Conv2d(6, 4, 2), nn.BatchNorm2d(4), Spline(4, 3), nn.Flatten(),
    ).to(memory_format=torch.channels_last),
}  # fmt: skip


def compute_loss(model):
    x = torch.randn(30, 18, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return model(x).tanh().square().mean()


def train_model(model, optimizer, step_count=10):
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("mu", "weight_norm"), [(0, "l2"), (0.2, "l2"), (0.2, "l1")])
def test_penalty_gradients_match_autograd(name, mu, weight_norm):
    model = randomize_state(MODELS[name]())
    value = penalty(model, 0.3, mu, weight_norm)
    expected = torch.autograd.grad(compute_loss(model) + value, list(model.parameters()))
    penalty_gradients = SplineOptimizer(model, 0.3, mu, weight_norm=weight_norm).penalty
    compute_loss(model).backward()
    assert float(penalty_gradients.add_gradients()) == pytest.approx(value.item())
    for table, threshold in penalty_gradients.thresholds.items():
        table.grad += threshold * table.detach().sign()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_zero_penalty_matches_torch_optimizer(method):
    model = randomize_state(MODELS["dense"]())
    reference = copy.deepcopy(model)
    train_model(model, SplineOptimizer(model, 0, lr=0.01, method=method))
    if method == "adam":
        train_model(reference, torch.optim.Adam(reference.parameters(), 0.01))
    else:
        train_model(reference, torch.optim.SGD(reference.parameters(), 0.01, momentum=0.9))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_unfused_update_matches_fused_update(name, method, monkeypatch):
    fused = randomize_state(MODELS[name]())
    unfused = copy.deepcopy(fused)
    options = {"lam": 0.05, "mu": 0.01, "lr": 0.02, "method": method, "spline_lr_scale": 3}
    train_model(fused, SplineOptimizer(fused, **options))
    for module in (gradients, update):
        monkeypatch.setattr(module, "is_fusable", lambda _: False)
    train_model(unfused, SplineOptimizer(unfused, **options))
    torch.testing.assert_close(fused.state_dict(), unfused.state_dict())


@pytest.mark.parametrize(("mu", "weight_norm"), [(0, "l2"), (0.2, "l2"), (0.2, "l1")])
def test_stacked_layers_match_separate_penalties_and_gradients(mu, weight_norm):
    def build_block(input_count, width, eps=1e-5, max_knots=3):
        return nn.Linear(input_count, width), nn.BatchNorm1d(width, eps), Spline(width, max_knots)

    blocks = (
        build_block(18, 5),
        build_block(5, 5),
        build_block(5, 5, 0.5),
        build_block(5, 5, max_knots=2),
        build_block(5, 4),
    )
    model = randomize_state(nn.Sequential(*(nn.Sequential(*modules) for modules in blocks))).eval()
    value = sum(penalty(block, 0.3, mu, weight_norm) for block in model)
    expected = torch.autograd.grad(compute_loss(model) + value, list(model.parameters()))
    penalty_gradients = SplineOptimizer(model, 0.3, mu, weight_norm=weight_norm).penalty
    compute_loss(model).backward()
    assert float(penalty_gradients.add_gradients()) == pytest.approx(value.item())
    for (*_, spline), paper_layer in zip(blocks, paper_form(model), strict=True):
        threshold = torch.zeros_like(spline.table)
        threshold[1] = spline.live == 0
        threshold[2 : 2 + spline.max_knots] = torch.arange(spline.max_knots)[:, None] < spline.live
        torch.testing.assert_close(
            penalty_gradients.thresholds[spline.table], 0.3 * paper_layer.scale * threshold
        )
        spline.table.grad += (
            penalty_gradients.thresholds[spline.table] * spline.table.detach().sign()
        )
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))


def test_large_penalty_gives_exactly_zero_amplitudes():
    model = randomize_state(MODELS["dense"]())
    train_model(model, SplineOptimizer(model, 1.0, lr=0.02), step_count=300)
    amplitudes = model[3].coefficients()[2][model[3].live > 0, 0]
    assert (amplitudes == 0).float().mean() > 0.5


def test_thread_count_affects_only_rounding():
    model = nn.Sequential(nn.Linear(18, 4099), Spline(4099, 3), nn.Linear(4099, 17), Spline(17, 3))
    models, previous_thread_count = (
        [randomize_state(model), copy.deepcopy(model)],
        torch.get_num_threads(),
    )
    try:
        for thread_count, model in enumerate(models, 1):
            torch.set_num_threads(thread_count)
            train_model(model, SplineOptimizer(model, 0.3, 0.2, lr=0.01), step_count=3)
    finally:
        torch.set_num_threads(previous_thread_count)
    torch.testing.assert_close(*(list(model.parameters()) for model in models))
