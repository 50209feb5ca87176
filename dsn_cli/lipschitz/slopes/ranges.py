"""Proven ranges of the slopes in single inputs. `docs/slopes.md` has the derivation.

Only the verified graph and the stored slopes of the input splines are read: no config, slope limit
or constraint.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.primitives import (
    Affine,
    Elementwise,
    Linear,
    PairSort,
    PiecewiseLinear,
    Rule,
    WindowMaximum,
)
from dsn_cli.lipschitz.rules.weighted import BlockDense, Dense
from dsn_cli.lipschitz.slopes.arithmetic import (
    Interval,
    add_intervals,
    apply_bilinear,
    multiply_intervals,
    round_outward,
)
from dsn_cli.splines.columns import ColumnSplines

# In the graph of a `Network` with input splines, the steps of the scaling, the splines and the
# dense layer that reads them.
_SCALING_STEP, SPLINE_STEP, _DENSE_STEP = 1, 3, 4


class InputSegments(NamedTuple):
    """The splines of one input, with their exact slopes in the scaled input."""

    neurons: Tensor  # (N,), indices into the output of the input splines
    breakpoints: Tensor  # (S − 1,), strictly increasing, in scaled units
    slopes: Tensor  # (S, N); the first and the last segment are unbounded


def read_input_segments(graph: Graph) -> dict[int, InputSegments]:
    """Return the segments by input index, or {} unless a `Network` starts with input splines.

    The slopes are the stored ones, because the rule holds their differences, which are rounded.

    Raises:
        DsnError: if the stored slopes disagree with the verified rule.
    """
    steps, consumer_counts = graph.steps, graph.count_consumers()
    if not (
        len(steps) > _DENSE_STEP
        and isinstance(module := steps[SPLINE_STEP].module, ColumnSplines)
        and isinstance(rule := steps[SPLINE_STEP].rule, PiecewiseLinear)
        and isinstance(steps[_DENSE_STEP].rule, Dense | BlockDense)
        and all(consumer_counts[index] == 1 for index in range(_DENSE_STEP))
    ):
        return {}
    neuron_inputs, segments = module.get_input_indices().cpu(), {}
    for part in module.get_parts():
        stored = (tensor.detach().cpu().double() for tensor in (part.places, part.slopes))
        for index, breakpoints, slopes in zip(part.columns.tolist(), *stored, strict=True):
            slopes = torch.nn.functional.pad(slopes[breakpoints.diff() > 0], (0, 0, 1, 1))
            neurons = (neuron_inputs == index).nonzero()[:, 0]
            segments[index] = InputSegments(neurons, breakpoints.unique(), slopes)
            if (breakpoints.diff() < 0).any() or not _matches_rule(segments[index], rule):
                raise DsnError(
                    f"The splines of input {index} disagree with their rule. Report this as a bug "
                    "in dsn unless the model was modified."
                )
    return segments


def _matches_rule(segments: InputSegments, rule: PiecewiseLinear) -> bool:
    a, tau = rule.a[:, segments.neurons], rule.tau[:, segments.neurons]
    ends = torch.nn.functional.pad(segments.breakpoints, (0, 1), value=math.inf)
    rule_slopes = rule.b2[segments.neurons] + (a * (tau < ends[:, None, None])).sum(1)
    return bool(((rule_slopes - segments.slopes).abs() <= 1e-10 * a.abs().sum(0)).all())


def _enclose_activation_slopes(rule: Elementwise) -> Interval:
    """Return each entry's slope range. A spline's sums are correctly rounded, with exact signs."""
    if not isinstance(rule, PiecewiseLinear):
        return round_outward(rule.low, rule.high)
    tau, order = rule.tau.T.sort(dim=1)
    terms = torch.cat([rule.b2[:, None], rule.a.T.gather(1, order)], 1)
    # Between coincident knots there is no segment.
    is_segment = torch.ones_like(terms, dtype=torch.bool)
    is_segment[:, 1:-1] = tau.diff() > 0
    slopes = [
        [math.fsum(row[:count]) for count, flag in enumerate(flags, 1) if flag]
        for row, flags in zip(terms.tolist(), is_segment.tolist(), strict=True)
    ]
    return round_outward(*terms.new_tensor([list(map(min, slopes)), list(map(max, slopes))]))


def _backpropagate_rule(rule: Rule, gradient: Interval) -> Interval:
    """Enclose g·J for every Jacobian J of `rule` and every row g in `gradient`."""
    if isinstance(rule, Elementwise):
        return multiply_intervals(gradient, _enclose_activation_slopes(rule))
    if isinstance(rule, Linear):
        weight = round_outward(rule.weight)
        return apply_bilinear(rule.apply_transpose, gradient, weight, rule.output_size)
    assert isinstance(rule, PairSort | WindowMaximum)  # their Jacobians have the entries 0 and 1

    def bound_magnitude(rows: Tensor, weight: Tensor) -> Tensor:
        return rule.backpropagate_interval(torch.zeros_like(rows), rows)[1] * weight

    selection = Interval(*gradient.low.new_tensor([0.0, 1.0]))
    return apply_bilinear(bound_magnitude, gradient, selection, rule.output_size)


def enclose_gradient(graph: Graph, objectives: Tensor, step_index: int) -> Interval:
    """Enclose the gradient of `objectives`·output at a step that lies on every path.

    `objectives` has shape (R, outputs), and the result has shape (R, the step's size).
    """
    gradients = {len(graph.steps) - 1: round_outward(objectives)}
    for index in range(len(graph.steps) - 1, step_index, -1):
        step, gradient = graph.steps[index], gradients.pop(index)
        if step.rule:
            gradient = _backpropagate_rule(step.rule, gradient)
        for source in step.sources:
            previous = gradients.get(source)
            gradients[source] = gradient if previous is None else add_intervals(previous, gradient)
    return gradients[step_index]


def prove_slope_ranges(
    graph: Graph, objectives: Tensor, segments: dict[int, InputSegments], indices: Sequence[int]
) -> Iterator[Interval]:
    """Yield, for each input in `indices`, an interval (R,) that holds its slopes at every point.

    Args:
        graph: the graph of a `Network`, so the slopes are in the data's units.
        objectives: (R, outputs), the linear combinations of the outputs to differentiate.
        segments: the result of `read_input_segments`.
    """
    if not segments:
        gradient = enclose_gradient(graph, objectives, 0)
        yield from (Interval(gradient.low[:, index], gradient.high[:, index]) for index in indices)
        return
    gradient = enclose_gradient(graph, objectives, _DENSE_STEP).transform(Tensor.t)
    scaling, dense = graph.steps[_SCALING_STEP].rule, graph.steps[_DENSE_STEP].rule
    assert isinstance(scaling, Affine) and isinstance(dense, Dense | BlockDense)
    for index in indices:
        # On one segment the dense layer's output moves along a known direction, in which the
        # input's splines can cancel.
        neurons, _, slopes = segments[index]
        weights = round_outward(_gather_weight_columns(dense, neurons))
        directions = apply_bilinear(torch.mm, round_outward(slopes), weights, len(neurons))
        low, high = apply_bilinear(torch.mm, directions, gradient, dense.output_size)
        hull = Interval(low.amin(0), high.amax(0))
        yield multiply_intervals(hull, round_outward(scaling.slope[index]))


def _gather_weight_columns(rule: Dense | BlockDense, columns: Tensor) -> Tensor:
    """Return the `columns` of the rule's matrix, with shape (len(columns), output_size)."""
    block_width = rule.weight.shape[1]
    blocks = rule.weight.unflatten(0, (rule.input_size // block_width, -1))
    block_indices, result = (
        columns // block_width,
        blocks.new_zeros(len(columns), *blocks.shape[:2]),
    )
    result[range(len(columns)), block_indices] = blocks[block_indices, :, columns % block_width]
    return result.flatten(1)
