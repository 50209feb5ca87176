"""Searches for the largest local slope, which is a lower bound on the Lipschitz constant.

The slope ‖J(x)·v‖ is piecewise constant in x. Gradient ascent therefore uses the derivative of a
network with smoothed knots and maxima, while all slopes that are compared are exact.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dsn_cli.lipschitz.bounds.interval import compute_path_column_sums, split_into_batches
from dsn_cli.lipschitz.norms import (
    DUAL_NORMS,
    compute_ascent_directions,
    compute_operator_norms,
    compute_vector_norms,
)
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.primitives import Affine, PiecewiseLinear, Rule, WindowMaximum
from dsn_cli.lipschitz.rules.weighted import Dense

TensorPair = tuple[Tensor, Tensor]
MAX_SEARCH_ROWS = 4096  # the search reads the first rows, which it assumes to be shuffled
SAMPLE_COUNT = 64  # samples that estimate the activation scales, or pieces that are evaluated
MAX_SCREENED_OUTPUTS = 10
# (initial, final) values of geometric schedules, relative to the activation and input scales.
SMOOTHING_SCHEDULE = (0.5, 0.05)
STEP_SIZE_SCHEDULE = (0.5, 0.05)


@dataclass(frozen=True)
class SearchBudget:
    """The limits of one search. Costs are in the unit of `Graph.estimate_cost`.

    Attributes:
        screening_cost: the cost limit for evaluating candidate start points.
        max_starts: the number of start points, which is reduced for a large network.
        max_steps: the number of ascent steps, which is reduced to stay within `ascent_cost`.
        ascent_cost: the cost limit for all ascent steps.
    """

    screening_cost: float
    max_starts: int
    max_steps: int
    ascent_cost: float


QUICK_SEARCH = SearchBudget(3e8, 32, 20, 5e9)
FULL_SEARCH = SearchBudget(4e10, 256, 50, 1e11)
CONVOLUTIONAL_SEARCH = SearchBudget(4e10, 256, 250, 1e11)  # convolutions have many more knots


@dataclass(frozen=True)
class Witness:
    """Attains a lower bound: ‖J(point)·direction‖ = slope, with ‖direction‖ = 1.

    `point` and `direction` are float64 tensors of shape (input_size,).
    """

    slope: float
    point: Tensor
    direction: Tensor


def search_witness(graph: Graph, inputs: Tensor, norm: str, budget: SearchBudget) -> Witness:
    """Evaluate a sample of `inputs` and noisy copies of it, then ascend from the best points.

    `inputs` has shape (batch, *input_shape). The result is deterministic.
    """
    generator, inputs = torch.Generator().manual_seed(0), inputs[:MAX_SEARCH_ROWS]
    start_count = max(2, min(budget.max_starts, 10**6 * budget.max_starts // graph.estimate_cost()))
    max_screened_count = int(budget.screening_cost / graph.estimate_cost() / MAX_SCREENED_OUTPUTS)
    candidate_count = max(2 * start_count, min(2 * MAX_SEARCH_ROWS, max_screened_count))
    row_count = candidate_count // 2
    row_indices = torch.randperm(max(row_count, len(inputs)), generator=generator)[:row_count]
    data = inputs.detach()[row_indices.to(inputs.device) % len(inputs)].cpu().double().flatten(1)
    noise = torch.randn(data.shape, generator=generator, dtype=data.dtype)
    noise = compute_input_scales(graph) * noise
    # Data can lie on a knot, where the one-sided slopes need not belong to a single affine piece.
    data = data + 1e-4 * noise
    activation_scales = _measure_activation_scales(graph, data[:SAMPLE_COUNT])
    basis = _build_search_basis(graph, data[:SAMPLE_COUNT])
    noise_scales = torch.logspace(-1, 2, len(data), dtype=data.dtype)[:, None]
    candidates = torch.cat([data, data + noise_scales * noise.roll(1, 0)])
    screened_batches = [
        _screen_points(graph, batch, norm) for batch in split_into_batches(graph, candidates)
    ]
    slopes, directions = map(torch.cat, zip(*screened_batches, strict=True))
    # The top candidates are similar to each other, so half of the starts are data samples.
    start_indices = torch.cat(
        [slopes.topk(start_count // 2).indices, torch.arange(start_count - start_count // 2)]
    )
    points = candidates[start_indices]
    directions = directions[start_indices]
    step_count = min(
        budget.max_steps, 1 + int(budget.ascent_cost / (start_count * graph.estimate_cost()))
    )
    if norm == "l1":
        directions[start_count // 2 :] = _select_top_columns(graph, start_count - start_count // 2)
    best = Witness(0.0, points[0], directions[0])
    first_moment = second_moment = torch.zeros((), dtype=data.dtype)
    for step in range(step_count):
        progress = step / max(step_count - 1, 1)
        smoothing, step_size = (
            initial * (final / initial) ** progress
            for initial, final in (SMOOTHING_SCHEDULE, STEP_SIZE_SCHEDULE)
        )
        rows, ascent = _compute_gradients(
            graph, points, directions, norm, activation_scales, smoothing
        )
        slopes = compute_vector_norms(rows, DUAL_NORMS[norm])
        new_directions = torch.where(
            slopes[:, None] > 0, compute_ascent_directions(rows, norm), directions
        )
        if (slope := float(slopes.max())) > best.slope:
            best = Witness(slope, points[slopes.argmax()], new_directions[slopes.argmax()])
        # An ℓ1 direction selects one input. Early updates would lock in the start point's best one.
        if norm != "l1" or progress > 0.5:
            directions = new_directions
        ascent = compute_ascent_directions(ascent @ basis.T if basis.dim() == 2 else ascent, "l2")
        first_moment = 0.5 * first_moment + 0.5 * ascent
        second_moment = 0.9 * second_moment + 0.1 * ascent.square()
        update = step_size * first_moment / (second_moment / (1 - 0.9 ** (step + 1)) + 1e-30).sqrt()
        points = points + (update @ basis if basis.dim() == 2 else update * basis)
    return best


def select_witness(graph: Graph, points: Tensor, jacobians: Tensor, norm: str) -> Witness:
    """Return the witness with the largest slope among `points`, re-evaluated on `graph`.

    Args:
        points: of shape (count, input_size).
        jacobians: the Jacobians at `points`, of shape (count, output_size, input_size).
    """
    best_indices = compute_operator_norms(jacobians, norm).argsort(descending=True)[:SAMPLE_COUNT]
    points = points[best_indices]
    directions = _compute_max_gain_directions(jacobians[best_indices], norm)
    _, output_tangents = graph.fold(
        (points, directions),
        lambda rule, pair: (rule.forward(pair[0]), rule.compute_jvp(*pair)),
        _add_pairs,
    )
    slope, index = compute_vector_norms(output_tangents, norm).nan_to_num(0, 0).max(0)
    return Witness(float(slope), points[index], directions[index])


def _compute_max_gain_directions(jacobians: Tensor, norm: str) -> Tensor:
    """Return a unit v that maximizes ‖J·v‖ for each J in (points, output_size, input_size)."""
    if norm == "l1":
        return compute_ascent_directions(jacobians.abs().sum(1), norm)
    if norm == "l2":
        jacobians = jacobians / jacobians.abs().amax((1, 2), keepdim=True).clamp_min(1e-300)
        duals = torch.linalg.eigh(jacobians @ jacobians.mT).eigenvectors[..., -1]
    else:
        duals = compute_ascent_directions(jacobians.abs().sum(2), "l1")
    return compute_ascent_directions((duals[:, None] @ jacobians)[:, 0], norm)


@torch.enable_grad()
def _screen_points(graph: Graph, points: Tensor, norm: str) -> TensorPair:
    """Estimate each point's largest slope and its direction from the first few outputs."""
    x = points.clone().requires_grad_()
    outputs = graph.forward(x).sum(0)[:MAX_SCREENED_OUTPUTS]
    rows = [torch.autograd.grad(output, x, retain_graph=True)[0] for output in outputs]
    jacobians = torch.stack(rows, 1).nan_to_num(0, 0, 0)
    directions = _compute_max_gain_directions(jacobians, norm)
    return compute_vector_norms((jacobians @ directions[..., None])[..., 0], norm), directions


def _select_top_columns(graph: Graph, count: int) -> Tensor:
    """Return `count` one-hot vectors for the inputs with the largest total path weight."""
    order = compute_path_column_sums(graph).compute_magnitude()[0].argsort(descending=True)
    columns = order[torch.arange(count) % graph.input_size]
    return torch.nn.functional.one_hot(columns, graph.input_size).double()


def _add_pairs(first: TensorPair, second: TensorPair) -> TensorPair:
    return first[0] + second[0], first[1] + second[1]


def compute_input_scales(graph: Graph) -> Tensor:
    """Return the inverse gain of the first step if it is a scaling, else ones: (input_size,)."""
    first_rule = graph.steps[1].rule if graph.steps[1:] else None
    if isinstance(first_rule, Affine) and first_rule.gain.all():
        return 1 / first_rule.gain
    return torch.ones(graph.input_size, dtype=torch.float64)


def _measure_activation_scales(graph: Graph, data: Tensor) -> dict[Rule, Tensor]:
    """Return the smoothing scales: the RMS distance to the first knot, or a maximum's std."""
    scales: dict[Rule, Tensor] = {}

    def record_scale(rule: Rule, x: Tensor) -> Tensor:
        if isinstance(rule, PiecewiseLinear) and len(rule.a):
            scales[rule] = (x - rule.tau[0]).square().mean(0).sqrt().clamp_min(1e-100)
        elif isinstance(rule, WindowMaximum):
            scales[rule] = rule.forward(x).std(0, correction=0).clamp_min(1e-100)
        return rule.forward(x)

    graph.fold(data, record_scale, Tensor.add)
    return scales


def _build_search_basis(graph: Graph, data: Tensor) -> Tensor:
    """Return the ascent's basis, (vectors, input_size), or a diagonal basis, (input_size,).

    If the first layer reduces the dimension, each basis vector changes only one of its neurons.
    Without this whitening, nearly dependent rows make some activation patterns slow to reach.
    """
    input_scales = compute_input_scales(graph)
    step = next((s for s in graph.steps[1:3] if not isinstance(s.rule, Affine)), graph.steps[0])
    rule = step.rule
    if (
        isinstance(rule, Dense)
        and rule.shape == (graph.input_size,)
        and rule.output_size < rule.input_size
    ):
        rows = compute_ascent_directions(rule.weight, "l2")
        gram = rows @ rows.T + 1e-6 * torch.eye(len(rows), dtype=rows.dtype)
        neuron_scales = ((data / input_scales) @ rows.T).std(0).nan_to_num(1)
        return neuron_scales[:, None] * torch.linalg.solve(gram, rows) * input_scales
    return input_scales * (data / input_scales).std(0).mean().clamp_min(0.1)


@torch.enable_grad()
def _compute_gradients(
    graph: Graph,
    points: Tensor,
    directions: Tensor,
    norm: str,
    activation_scales: dict[Rule, Tensor],
    smoothing: float,
) -> TensorPair:
    """Return the exact u·J, for the unit dual vector u of J·v, and the smoothed ∂(u·J·v)/∂x."""

    def apply_rule(rule: Rule, pair: TensorPair) -> TensorPair:
        x, dx = pair
        dy = rule.compute_jvp(x, dx)
        if isinstance(rule, PiecewiseLinear) and rule in activation_scales:
            with torch.no_grad():
                width = smoothing * activation_scales[rule]
                knots = zip(rule.a, rule.tau, strict=True)
                curvature = sum(a / (1 + ((x - tau) / width).square()) for a, tau in knots)
                curvature = (curvature / width * dx).nan_to_num(0, 0, 0)
            dy = dy + curvature * (x - x.detach())
        elif rule in activation_scales:  # smooth the maximum with a softmax-weighted mean
            assert isinstance(rule, WindowMaximum)
            width = smoothing * activation_scales[rule][:, None]
            softmax_weights = (rule.gather_windows(x, -math.inf) / width).softmax(2)
            smoothed = (softmax_weights * rule.gather_windows(dx.detach(), 0)).sum(2)
            dy = dy + (smoothed - smoothed.detach())
        return rule.forward(x), dy

    x, v = points.clone().requires_grad_(), directions.clone().requires_grad_()
    y, dy = graph.fold((x, v), apply_rule, _add_pairs)
    # Where J·v = 0, an arbitrary u can still give a nonzero u·J.
    dual = compute_ascent_directions(
        torch.where(dy.any(1, keepdim=True), dy.detach(), 1), DUAL_NORMS[norm]
    )
    rows, ascent = torch.autograd.grad((dy * dual).sum(), (v, x), materialize_grads=True)
    is_finite = y.isfinite().all(1) & (compute_vector_norms(rows, DUAL_NORMS[norm]) < math.inf)
    return torch.where(is_finite[:, None], rows, 0), ascent.nan_to_num(0, 0, 0)
