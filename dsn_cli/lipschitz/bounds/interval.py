"""Bounds that enclose the Jacobian elementwise: the path bound and the interval Jacobian."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dsn_cli.lipschitz.norms import MethodNotApplicable, compute_operator_norms, to_log10
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.primitives import Elementwise, Rule

MAX_ENTRIES = 2**23  # per box
MAX_SIGNED_OUTPUTS = 12
# Rescaling must not flush a small entry to 0, since a later zero weight can cancel the large ones.
MIN_RADIUS = 1e-150


@dataclass(frozen=True)
class Box:
    """An interval matrix: all matrices within 10^log_scale·(center ± radius), elementwise."""

    center: Tensor
    radius: Tensor
    log_scale: float = 0.0

    def compute_magnitude(self) -> Tensor:
        """Return the largest absolute value of each entry, without the factor 10^log_scale."""
        return self.center.abs() + self.radius

    def normalize_scale(self) -> Box:
        """Return an equal or slightly larger box whose largest magnitude is 1, unless it is 0."""
        magnitude = self.compute_magnitude()
        max_magnitude = float(magnitude.max())
        if max_magnitude == 0:
            return Box(self.center, self.radius, -math.inf)
        radius = torch.maximum(self.radius / max_magnitude, magnitude.sign() * MIN_RADIUS)
        return Box(self.center / max_magnitude, radius, self.log_scale + math.log10(max_magnitude))

    def __add__(self, other: Box) -> Box:
        small, large = sorted((self, other), key=lambda box: box.log_scale)
        if small.log_scale == -math.inf:
            return large
        scale_ratio = 10 ** (small.log_scale - large.log_scale)
        min_radius = small.compute_magnitude().sign() * MIN_RADIUS
        radius = large.radius + torch.maximum(scale_ratio * small.radius, min_radius)
        return Box(large.center + scale_ratio * small.center, radius, large.log_scale)

    def bound_norm_log10(self, norm: str) -> float:
        """Return log10 of an upper bound on the operator norm of every matrix in the box."""
        bound = compute_operator_norms(self.compute_magnitude(), norm)
        if norm == "l2":
            bound = bound.minimum(
                compute_operator_norms(torch.stack([self.center, self.radius]), norm).sum()
            )
        return self.log_scale + to_log10(bound)


def backpropagate_box(graph: Graph, box: Box) -> Iterator[tuple[int, Box]]:
    """Enclose G·∂output/∂step for all G in `box`, from the output to the input.

    Yields:
        The step index and the enclosure, for each step that lies on every input-output path.
    """
    boxes = {len(graph.steps) - 1: box}
    for index, step in reversed(list(enumerate(graph.steps))):
        box = boxes.pop(index).normalize_scale()
        if not boxes:
            yield index, box
        if step.rule:
            box = Box(*step.rule.backpropagate_interval(box.center, box.radius), box.log_scale)
        for source in step.sources:
            boxes[source] = boxes[source] + box if source in boxes else box


def _backpropagate_to_input(graph: Graph, center: Tensor, radius: Tensor) -> Box:
    return next(box for step, box in backpropagate_box(graph, Box(center, radius)) if step == 0)


def _is_within_size_limit(graph: Graph, row_count: int) -> bool:
    return row_count * graph.max_step_size <= MAX_ENTRIES


def compute_path_column_sums(graph: Graph) -> Box:
    """Return a (1, input_size) box: each input's total absolute path weight to all outputs."""
    radius = torch.ones(1, graph.output_size, dtype=torch.float64)
    return _backpropagate_to_input(graph, 0 * radius, radius)


def compute_path_log10(graph: Graph, norm: str) -> float:
    """Return log10 ‖ |D_L·W_L|·…·|D_1·W_1| ‖, where D has each neuron's largest absolute slope."""
    if norm == "linf":

        def propagate_box(rule: Rule, box: Box) -> Box:
            radius = rule.propagate_radius(box.radius)
            return Box(torch.zeros_like(radius), radius, box.log_scale).normalize_scale()

        ones = torch.ones(1, graph.input_size, dtype=torch.float64)
        box = graph.fold(Box(0 * ones, ones), propagate_box, Box.__add__)
        return box.log_scale + to_log10(box.radius.max())
    if norm == "l1":
        return compute_path_column_sums(graph).bound_norm_log10(norm)
    bound = (compute_path_log10(graph, "l1") + compute_path_log10(graph, "linf")) / 2
    if _is_within_size_limit(graph, graph.output_size):
        radius = torch.eye(graph.output_size, dtype=torch.float64)
        bound = min(
            bound, _backpropagate_to_input(graph, 0 * radius, radius).bound_norm_log10(norm)
        )
    return bound


def compute_jacobian_box(graph: Graph) -> Box:
    """Return the interval Jacobian, an (output_size, input_size) box that contains every Jacobian.

    Raises:
        MethodNotApplicable: if an intermediate box would exceed `MAX_ENTRIES`.
    """
    if not _is_within_size_limit(graph, graph.output_size):
        raise MethodNotApplicable
    rows = torch.eye(graph.output_size, dtype=torch.float64)
    return _backpropagate_to_input(graph, rows, 0 * rows)


def split_output_activations(graph: Graph) -> tuple[Graph, Box]:
    """Return `graph` without its trailing elementwise steps, and their slope range as one row."""
    ones = torch.ones(1, graph.output_size, dtype=torch.float64)
    boxes = backpropagate_box(graph, Box(ones, 0 * ones))
    last_step, slopes = next(
        item for item in boxes if not isinstance(graph.steps[item[0]].rule, Elementwise)
    )
    return graph.extract_subgraph(last_step), slopes


def bound_signed_columns_log10(graph: Graph, gains: Tensor, budget: float) -> Tensor:
    """Return log10 of a bound on each column's ℓ1 norm in diag(gains)·J, of shape (input_size,).

    The norm of column j is the maximum of s·diag(gains)·J·e_j over sign vectors s. A separate
    interval for each s lets the outputs cancel in the last layer, and needs 2^(outputs − 1) passes.

    Raises:
        MethodNotApplicable: if there are too many outputs, or the cost exceeds `budget`.
    """
    if (
        graph.output_size > MAX_SIGNED_OUTPUTS
        or 2 ** (graph.output_size - 1) * graph.estimate_cost() > budget
    ):
        raise MethodNotApplicable
    rows = enumerate_sign_vectors(graph.output_size) * gains
    boxes = (
        _backpropagate_to_input(graph, batch, 0 * batch)
        for batch in split_into_batches(graph, rows)
    )
    return torch.stack(
        [box.log_scale + box.compute_magnitude().amax(0).log10() for box in boxes]
    ).amax(0)


def enumerate_sign_vectors(size: int) -> Tensor:
    """Return the 2^(size − 1) vectors of ±1 whose last entry is +1, as rows."""
    return 1 - 2 * (torch.arange(2 ** (size - 1))[:, None] >> torch.arange(size) & 1).double()


def split_into_batches(graph: Graph, rows: Tensor) -> tuple[Tensor, ...]:
    """Split `rows` into batches for which each step's output fits in the CPU cache."""
    return rows.split(max(1, 2**17 // graph.max_step_size))
