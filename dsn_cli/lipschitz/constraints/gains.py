"""Distributes a Lipschitz constant over the linear layers of a model."""

import math

import torch
from torch import nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.trace import Linear
from dsn_cli.lipschitz.constraints.layers import SlopeLimited
from dsn_cli.lipschitz.constraints.weights import GAIN_FACTOR
from dsn_cli.lipschitz.norms import to_log10
from dsn_cli.lipschitz.rules.graph import Graph, Step
from dsn_cli.lipschitz.rules.weighted import ColumnGather
from dsn_cli.splines.members import MemberAverage

_LOG10_RANGE = 30.0


def compute_shared_gain(graph: Graph, constant: float, norm: str) -> float:
    """Return the largest norm, equal for all linear layers, that keeps the bound below `constant`.

    Raises:
        DsnError: if the paths without a linear layer alone reach `constant`.
    """
    fixed_logs = [_compute_fixed_log10(step, norm) for step in graph.steps]

    def compute_log_excess(log_gain: float) -> float:
        logs = [log_gain if log is None else log for log in fixed_logs]
        return graph.propagate_log10(logs, norm)[-1] - math.log10(constant)

    low, high = -_LOG10_RANGE, _LOG10_RANGE
    if compute_log_excess(low) > -1e-4:
        raise DsnError(
            f"The paths that skip every Linear and Conv layer already reach constant={constant:g}. "
            "Increase it, average the branches as in (x + f(x)) / 2, or end the model with such "
            "a layer."
        )
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if compute_log_excess(middle) > 0 else (middle, high)
    return GAIN_FACTOR * 10**low


def _compute_fixed_log10(step: Step, norm: str) -> float | None:
    """Return log10 of the largest norm that `step` can reach, or None for a linear layer."""
    if isinstance(step.module, Linear):
        return None
    if isinstance(step.module, MemberAverage):  # each member has the entire constant
        return to_log10(step.module.scale.max())
    # The slope limits of input splines account for the copies of each input.
    is_limited = isinstance(step.module, SlopeLimited | nn.PReLU) or isinstance(
        step.rule, ColumnGather
    )
    if step.rule is None or is_limited:
        return 0.0
    ones = (torch.ones(1, size).double() for size in (step.rule.input_size, step.rule.output_size))
    return to_log10(step.rule.bound_norm(norm, *ones))
