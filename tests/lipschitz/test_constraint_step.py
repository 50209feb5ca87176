"""Tests the constrained training step with various optimizers and learning rates."""

import math

import pytest
import torch
from torch import nn

from dsn_cli import Spline, SplineOptimizer, hold_lipschitz
from dsn_cli.lipschitz.constraints import weights
from dsn_cli.lipschitz.constraints.projection import ConstrainedParameter, Constraint, FeasibleSet
from tests.support.jacobians import measure_max_slope

SHAPE = (2, 6)
CONSTANT = 9.0  # so that each of the two layers has a gain of 3


def create_problem():
    """Return a small model, and a closure that computes its loss and gradients."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), Spline(4, init="abs"), nn.Flatten(), nn.Linear(16, 2))
    inputs = torch.randn(32, *SHAPE)

    def compute_loss():
        model.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), 5 * inputs[:, 0, 2:4].abs())
        loss.backward()
        return loss.detach()

    return model, compute_loss


def create_spline_optimizer(model, **options):
    return SplineOptimizer(model, 1e-3, 1e-3, lr=0.02, **options)


def create_adam(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.02, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"lr": 0.01}) for name in ("Adafactor", "Adagrad", "Adam", "RMSprop", "Rprop")),
        ("Adam", {"lr": 0.01, "fused": True}),
        ("SGD", {"lr": 0.002, "momentum": 0.5, "weight_decay": 0.1}),
        ("LBFGS", {"lr": 0.1, "max_iter": 3}),
        ("LBFGS", {"max_iter": 3, "line_search_fn": "strong_wolfe"}),
    ],
)
def test_torch_optimizers_learn_and_evaluate_only_feasible_weights(name, options):
    model, compute_loss = create_problem()
    optimizer = getattr(torch.optim, name)(model.named_parameters(), **options)
    constraint, losses = hold_lipschitz(model, optimizer, SHAPE, CONSTANT), []

    def evaluate_loss():
        assert torch.linalg.svdvals(model[3].weight).tolist() == pytest.approx([3, 3], rel=1e-4)
        losses.append(compute_loss())
        return losses[-1]

    for _ in range(8):
        optimizer.step(evaluate_loss)
    assert losses[-1] < 0.95 * losses[0]
    assert measure_max_slope(model, SHAPE) <= constraint.compute_proven_constant() <= CONSTANT
    assert len(optimizer.param_groups[0]["param_names"]) == len(list(model.parameters()))


@pytest.mark.parametrize("create_optimizer", [create_spline_optimizer, create_adam])
def test_closures_schedulers_and_repeated_registration_do_not_change_the_step(create_optimizer):
    states = []
    for variant in ("no closure", "positional", "keyword", "scheduler first", "registered twice"):
        model, compute_loss = create_problem()
        optimizer = create_optimizer(model)
        if variant == "scheduler first":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        constraint = hold_lipschitz(model, optimizer, SHAPE, CONSTANT)
        if variant != "scheduler first":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        if variant == "registered twice":
            constraint.register_hooks(optimizer)
        for _ in range(3):
            if variant == "positional":
                optimizer.step(compute_loss)
            elif variant == "keyword":
                optimizer.step(closure=compute_loss)
            else:
                compute_loss()
                optimizer.step()
            scheduler.step()
        states.append(model.state_dict())
    torch.testing.assert_close(states[1:], states[:1] * 4, rtol=0, atol=0)


def test_sgd_step_is_the_riemannian_step_on_the_normalized_weight():
    torch.manual_seed(0)
    layer = nn.Linear(5, 3, bias=False).double()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    hold_lipschitz(layer, optimizer, (5,), 4.0)
    gain = torch.linalg.matrix_norm(layer.weight.detach(), 2)
    q, layer.weight.grad = layer.weight.detach() / gain, torch.randn(3, 5).double()
    grad = gain * layer.weight.grad
    factors = torch.linalg.qr((q - 0.01 * (grad - (grad @ q.T + q @ grad.T) @ q / 2)).T)
    optimizer.step()
    torch.testing.assert_close(layer.weight, gain * (factors.Q * factors.R.diagonal().sign()).T)


@pytest.mark.parametrize("create_optimizer", [create_spline_optimizer, create_adam])
def test_other_step_hooks_observe_feasible_weights(create_optimizer):
    model, compute_loss = create_problem()
    optimizer, norms = create_optimizer(model), []

    def record_norm(*_):
        norms.append(torch.linalg.matrix_norm(model[3].weight, 2).item())

    optimizer.register_step_post_hook(record_norm)
    hold_lipschitz(model, optimizer, SHAPE, CONSTANT)
    optimizer.register_step_pre_hook(record_norm)
    compute_loss()
    optimizer.step()
    assert norms == pytest.approx([3, 3], rel=1e-4)


class InterruptedSGD(torch.optim.Optimizer):
    """Updates all parameters, then raises."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad
        raise KeyboardInterrupt


@pytest.mark.parametrize("source", ["update", "hook", "closure", "retraction"])
def test_step_that_raises_leaves_feasible_weights(source, monkeypatch):
    model, compute_loss = create_problem()
    optimizer = {
        "update": InterruptedSGD,
        "closure": lambda model: torch.optim.LBFGS(model.parameters()),
    }.get(source, create_spline_optimizer)(model)
    constraint, arguments = hold_lipschitz(model, optimizer, SHAPE, CONSTANT), []
    compute_loss()

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    if source == "hook":
        optimizer.register_update_pre_hook(raise_interrupt)
    elif source == "closure":
        calls = iter([compute_loss, raise_interrupt])
        arguments = [lambda: next(calls)()]
    elif source == "retraction":
        optimizer.lr = 0
        monkeypatch.setattr(torch.linalg, "cholesky_ex", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(*arguments)
    assert torch.linalg.svdvals(model[3].weight).tolist() == pytest.approx([3, 3], rel=1e-4)
    assert constraint.compute_proven_constant() <= CONSTANT


@pytest.mark.parametrize("create_optimizer", [create_spline_optimizer, create_adam])
def test_weight_decay_that_zeroes_the_weights_keeps_the_constant(create_optimizer):
    model, compute_loss = create_problem()
    optimizer = create_optimizer(model, weight_decay=50)  # 1 − lr·weight_decay = 0
    constraint = hold_lipschitz(model, optimizer, SHAPE, CONSTANT)
    for _ in range(3):
        optimizer.step(compute_loss)
        assert (
            0 < measure_max_slope(model, SHAPE) <= constraint.compute_proven_constant() <= CONSTANT
        )


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("lr", [10, 1e3, 1e8, 1e25])
@pytest.mark.parametrize(
    ("create_layer", "shape"),
    [
        (lambda: nn.Linear(24, 16, bias=False), (24,)),
        (lambda: nn.Linear(8, 20, bias=False), (8,)),
        (lambda: nn.Conv2d(3, 8, 3, padding=2, bias=False), (3, 2, 2)),
        (lambda: nn.Conv1d(4, 6, 2, 2, bias=False), (4, 4)),
    ],
)
def test_constant_holds_after_every_step_at_any_learning_rate(create_layer, shape, lr, norm):
    torch.manual_seed(0)
    layer = create_layer()
    optimizer = torch.optim.SGD(layer.parameters(), lr=lr)
    hold_lipschitz(layer, optimizer, shape, 2.0, norm)
    for _ in range(4):
        optimizer.zero_grad()
        (layer(torch.randn(1, *shape)) - 5).square().sum().backward()  # a low-rank gradient
        optimizer.step()
        assert 1.999 < measure_max_slope(layer, shape, norm) <= 2


@pytest.mark.parametrize("is_branch_free", [False, True])
@pytest.mark.parametrize("shape", [(3, 3), (16, 40), (100, 64)])
def test_retraction_bounds_the_norm_at_any_condition_number(shape, is_branch_free, monkeypatch):
    torch.manual_seed(0)
    retract = weights.UNIT_MATRICES["l2"].retract
    orthonormal = nn.init.orthogonal_(torch.empty(shape))
    left, right = torch.randn(shape[0], 1), torch.randn(1, shape[1])
    matrices = [orthonormal + 10 ** (power / 2) * left @ right for power in range(-6, 14)]
    matrices += [orthonormal * 1e-22, orthonormal * 1e30, left @ right, torch.zeros(shape)]
    reference_result = retract(matrices[0])
    if is_branch_free:  # the code path for GPUs
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert torch.equal(retract(matrices[0]), reference_result)
    for matrix in matrices:
        singular_values = torch.linalg.svdvals(retract(matrix).double())
        assert singular_values.max() <= 1 + 8e-6
        assert is_branch_free or singular_values.min() >= 1 - 8e-6
    assert retract(orthonormal * math.nan).isnan().all()  # so that training reports divergence


@pytest.mark.slow
def test_retraction_does_not_synchronize_with_accelerator():
    retract = weights.UNIT_MATRICES["l2"].retract
    assert retract(torch.empty(5, 3, device="meta")).shape == (5, 3)


def test_base_constraint_keeps_a_network_monotone():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 4), Spline(4, slopes=(0, math.inf)), nn.Linear(4, 1))
    non_negative = FeasibleSet(torch.relu, lambda weight, grad: grad, torch.relu)
    parameters = [ConstrainedParameter(layer.weight, 1.0, non_negative) for layer in model[::2]]
    optimizer, inputs = create_adam(model), torch.linspace(-3, 3, 100)[:, None]
    Constraint(parameters, [model[1]]).register_hooks(optimizer)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.square()).backward()
        optimizer.step()
        assert model(inputs).diff(dim=0).min() >= -1e-6
