"""Enumerates the affine pieces of a network with one or two inputs, for its exact constant.

Each knot splits each piece along a line. Pieces are convex polygons in homogeneous coordinates
(x1, x2, w), where w = 0 denotes a vertex at infinity, so that they cover the entire plane.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsn_cli.lipschitz.bounds.search import compute_input_scales
from dsn_cli.lipschitz.norms import MethodNotApplicable, require_safe_range
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.primitives import Affine, Linear, PiecewiseLinear, Rule

MAX_ENTRIES = 2**23  # pieces × width
MAX_CUTS = 3 * 10**8  # pieces × knots
ON_LINE_TOLERANCE = 1e-14  # a vertex within this relative distance of a line lies on it


@dataclass(frozen=True)
class AffinePieces:
    """The affine pieces of a network.

    Attributes:
        points: an interior point of each piece, of shape (pieces, input_size).
        jacobians: the Jacobian on each piece, of shape (pieces, output_size, input_size).
    """

    points: Tensor
    jacobians: Tensor


def enumerate_affine_pieces(graph: Graph, max_knots: float) -> AffinePieces:
    """Return all affine pieces of `graph`.

    Raises:
        MethodNotApplicable: if it has more than two inputs, more than `max_knots` active knots or
            an unsupported rule, or exceeds the limits on size and value range.
    """
    rules = [step.rule for step in graph.steps]
    knot_count = sum(
        int(rule.a.count_nonzero()) for rule in rules if isinstance(rule, PiecewiseLinear)
    )
    is_piecewise_affine = all(
        isinstance(rule, Linear | Affine | PiecewiseLinear | None) for rule in rules
    )
    if graph.input_size > 2 or knot_count > max_knots or not is_piecewise_affine:
        raise MethodNotApplicable
    quadrants = [(1, 1), (-1, 1), (1, -1), (-1, -1)][: 2 * graph.input_size]
    vertices = torch.tensor([[(0, 0, 1), (i, 0, 0), (0, j, 0)] for i, j in quadrants]).double()
    # Use the scaled inputs as coordinates, since raw inputs can have any offset and scale.
    first_rule = graph.steps[1].rule if graph.steps[1:] else None
    input_scales = compute_input_scales(graph)
    origin = first_rule.shift if isinstance(first_rule, Affine) else torch.zeros_like(input_scales)
    to_raw_inputs = torch.cat(
        [pad(input_scales.diag(), (0, 0, 0, 2 - graph.input_size)), origin[None]]
    )
    # A step's result is (pieces, 3, size): the coefficients of x1, x2 and w.
    results = {0: to_raw_inputs.expand(len(vertices), -1, -1)}
    remaining_uses = graph.count_consumers()
    cut_count = 0
    for index, step in enumerate(graph.steps[1:], 1):
        if isinstance(step.rule, PiecewiseLinear):
            vertices, parent_indices = _cut_at_knots(
                vertices, results[step.sources[0]], step.rule, graph
            )
            results = {i: result[parent_indices] for i, result in results.items()}
            cut_count += len(vertices) * int(step.rule.a.count_nonzero())
            if cut_count > MAX_CUTS:
                raise MethodNotApplicable
        terms = [results[source] for source in step.sources]
        results[index] = (
            _apply_rule(step.rule, terms[0], vertices) if step.rule else terms[0] + terms[1]
        )
        require_safe_range(results[index][:, :2].abs().amax((0, 1)))
        remaining_uses.subtract(step.sources)
        results = {i: result for i, result in results.items() if remaining_uses[i] or i == index}
    jacobians = results[len(graph.steps) - 1][:, : graph.input_size].mT / input_scales
    return AffinePieces(_compute_interior_points(vertices) @ to_raw_inputs, jacobians)


def _compute_interior_points(vertices: Tensor) -> Tensor:
    total = vertices.sum(1)
    return total / total[:, 2:]


def _apply_rule(rule: Rule, affine_maps: Tensor, vertices: Tensor) -> Tensor:
    """Compose `affine_maps`, of shape (pieces, 3, size), with a rule that is affine per piece."""
    if not isinstance(rule, PiecewiseLinear):
        tangents = (rule.compute_jvp(affine_maps[:, 2], affine_maps[:, axis]) for axis in range(2))
        return torch.stack([*tangents, rule.forward(affine_maps[:, 2])], 1)
    interior_values = (_compute_interior_points(vertices)[:, :, None] * affine_maps).sum(1)
    affine_maps = affine_maps * rule.compute_slopes(interior_values)[:, None]
    affine_maps[:, 2] += rule.b1
    for a, tau in zip(rule.a, rule.tau, strict=True):
        affine_maps[:, 2] -= a * tau * (interior_values > tau)
    return affine_maps


def _cut_at_knots(
    vertices: Tensor, affine_maps: Tensor, rule: PiecewiseLinear, graph: Graph
) -> tuple[Tensor, Tensor]:
    """Split the pieces at the knots of `rule`; return the new vertices and the parent indices."""
    parent_indices = torch.arange(len(vertices))
    for slot, neuron in rule.a.nonzero().tolist():
        lines = affine_maps[parent_indices, :, neuron]
        magnitudes = lines.abs()
        lines[:, 2] -= rule.tau[slot, neuron]
        magnitudes[:, 2] += rule.tau[slot, neuron].abs()
        distances = (vertices @ lines[:, :, None])[..., 0]
        tolerances = ON_LINE_TOLERANCE * (vertices.abs() @ magnitudes[:, :, None])[..., 0]
        distances[distances.abs() <= tolerances] = 0
        crossed_indices = ((distances.amax(1) > 0) & (distances.amin(1) < 0)).nonzero()[:, 0]
        if not len(crossed_indices):
            continue
        above, below = (
            _clip_polygons(vertices[crossed_indices], sign * distances[crossed_indices])
            for sign in (1, -1)
        )
        vertex_count = max(polygons.shape[1] for polygons in (vertices, above, below))
        vertices = torch.cat(
            [_pad_vertices(vertices, vertex_count), _pad_vertices(below, vertex_count)]
        )
        vertices[crossed_indices] = _pad_vertices(above, vertex_count)
        parent_indices = torch.cat([parent_indices, parent_indices[crossed_indices]])
        if len(vertices) * max(graph.max_step_size, vertex_count) > MAX_ENTRIES:
            raise MethodNotApplicable
    return vertices, parent_indices


def _pad_vertices(vertices: Tensor, vertex_count: int) -> Tensor:
    """Pad each polygon to `vertex_count` vertices by repeating its last vertex."""
    missing_count = vertex_count - vertices.shape[1]
    if not missing_count:
        return vertices
    return torch.cat([vertices, vertices[:, -1:].expand(-1, missing_count, -1)], 1)


def _clip_polygons(vertices: Tensor, distances: Tensor) -> Tensor:
    """Clip polygons of shape (pieces, vertices, 3) to where the signed `distances` are ≥ 0."""
    next_vertices, next_distances = vertices.roll(-1, 1), distances.roll(-1, 1)
    crossings = (
        vertices * next_distances.abs()[..., None] + next_vertices * distances.abs()[..., None]
    )
    crossings = crossings / crossings.abs().sum(2, keepdim=True)
    is_retained = (distances >= 0) & (vertices != next_vertices).any(2)
    is_crossing = distances.sign() * next_distances.sign() < 0
    candidates = torch.stack([vertices, crossings], 2).flatten(1, 2)
    is_vertex = torch.stack([is_retained, is_crossing], 2).flatten(1)
    vertex_counts = is_vertex.sum(1, keepdim=True)
    positions = torch.arange(int(vertex_counts.max())).minimum(vertex_counts - 1)
    order = (~is_vertex).argsort(dim=1, stable=True).gather(1, positions)
    return candidates.gather(1, order[..., None].expand(-1, -1, 3))
