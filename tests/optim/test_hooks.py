"""The hooks around `SplineOptimizer.step`."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dsn_cli import Spline, SplineOptimizer, penalty


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), Spline(3), nn.Linear(3, 1))


def run_backward(model):
    model.zero_grad()
    model(torch.ones(4, 2)).square().mean().backward()


def test_update_pre_hook_runs_after_penalty_gradient_and_before_update():
    model = build_model()
    expected = copy.deepcopy(model)
    run_backward(expected)
    penalty(expected, 0.1, 0.1).backward()
    optimizer, hook_calls = SplineOptimizer(model, 0.1, 0.1), []
    weight = model[0].weight
    handle = optimizer.register_update_pre_hook(
        lambda caller: hook_calls.append((caller, weight.detach().clone(), weight.grad.clone()))
    )
    optimizer.step(lambda: run_backward(model))
    handle.remove()
    optimizer.step(closure=lambda: run_backward(model))
    [(caller, recorded_weight, recorded_gradient)] = hook_calls
    assert caller is optimizer
    assert torch.equal(recorded_weight, expected[0].weight)
    torch.testing.assert_close(recorded_gradient, expected[0].weight.grad)


class OverridingOptimizer(SplineOptimizer):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("optimizer_class", [SplineOptimizer, OverridingOptimizer])
@pytest.mark.parametrize(
    ("register_hook", "expected"),
    [
        (lambda optimizer, hook: optimizer.register_step_pre_hook(hook), [0]),
        (lambda optimizer, hook: optimizer.register_step_post_hook(hook), [1]),
        (lambda optimizer, hook: register_optimizer_step_pre_hook(hook), [0]),
        (lambda optimizer, hook: register_optimizer_step_post_hook(hook), [1]),
    ],
)
def test_each_torch_step_hook_runs_once(optimizer_class, register_hook, expected):
    optimizer, step_counts = optimizer_class(build_model(), 0.1), []
    with register_hook(optimizer, lambda caller, args, kwargs: step_counts.append(caller.steps)):
        optimizer.step()
    assert step_counts == expected


def test_profiler_records_the_step():
    optimizer = SplineOptimizer(build_model(), 0.1)
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SplineOptimizer.step" in [
        event.name for event in profile.function_events
    ]
