"""The extension point for proximal steps."""

import torch
from torch import nn

from dsn_cli import Spline, SplineOptimizer
from dsn_cli.optim.proximal import ProximalStep, create_proximal_step


class NonNegativeScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))


@create_proximal_step.register(NonNegativeScale)
class ProjectedGradientStep(ProximalStep):
    def __init__(self, module):
        self.parameter = module.scale

    def apply(self, buffers, rates, lam, thresholds):
        buffers.values.data.sub_(rates.lr * self.parameter.grad).clamp_(min=0)


def test_registered_step_replaces_parameter_update():
    module = NonNegativeScale()
    module.scale.grad = torch.tensor([1.0, 8.0])
    SplineOptimizer(nn.Sequential(module), 0.1, lr=0.25, weight_decay=0.5).step()
    assert module.scale.tolist() == [0.75, 0]


def test_slope_limits_set_between_steps_are_enforced():
    spline = Spline(1)
    optimizer = SplineOptimizer(spline, 0, lr=0.1)
    for limits in (None, (0.0, 1.0)):
        spline.slopes = limits
        (-spline(torch.full((1, 1), 5.0))).sum().backward()
        optimizer.step()
        _, left_slope, amplitudes, _ = spline.coefficients()
        assert (left_slope + amplitudes.sum() > 1) == (limits is None)
