"""Certified radii, within which no perturbation of a sample changes its predicted class.

If f_y − f_j is L_yj-Lipschitz, class y is predicted within min_j (f_y(x) − f_j(x))/L_yj of x.
"""

import itertools
import math
from functools import partial

import torch
from torch import Tensor

from dsn_cli.lipschitz.bounds.analysis import BUDGET, Analysis
from dsn_cli.lipschitz.bounds.interval import Box, backpropagate_box, split_into_batches
from dsn_cli.lipschitz.bounds.product import compute_layer_product
from dsn_cli.lipschitz.norms import (
    DUAL_NORMS,
    NORM_ORDERS,
    ROUNDING_MARGIN,
    compute_conversion_log10,
    compute_vector_norms,
)
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.weighted import Dense

_MAX_UNBUDGETED_CLASSES = 20


def compute_logits(graph: Graph, inputs: Tensor) -> Tensor:
    """Return the float64 logits of `graph` for `inputs`, of shape (samples, classes)."""
    return torch.cat(
        [graph.forward(x.double()) for x in split_into_batches(graph, inputs.flatten(1))]
    )


def compute_certified_radii(logits: Tensor, labels: Tensor, pair_bounds: Tensor) -> Tensor:
    """Return the certified radius of each sample; 0 if it is misclassified or tied.

    Args:
        logits: of shape (samples, classes).
        labels: class indices, of shape (samples,).
        pair_bounds: the result of `compute_pair_bounds`.
    """
    margins = logits.gather(1, labels[:, None]) - logits
    radii = torch.where(margins > 0, margins / pair_bounds[labels], 0).nan_to_num(0, math.inf)
    return radii.scatter(1, labels[:, None], math.inf).amin(1)


def compute_pair_bounds(analysis: Analysis) -> Tensor:
    """Return the smallest Lipschitz bound of any method for each f_i − f_j: (classes, classes)."""
    class_count, dual_norm = analysis.graph.output_size, DUAL_NORMS[analysis.norm]
    pairs = torch.triu_indices(class_count, class_count, 1).T
    # |Δf_i − Δf_j| ≤ ‖e_i − e_j‖_*·‖Δf‖
    conversion_log = compute_conversion_log10(2, "linf", dual_norm)
    global_log_bound = min(analysis.log_bounds.values()) + conversion_log
    logs = torch.full((len(pairs),), global_log_bound, dtype=torch.float64)
    is_within_budget = (
        class_count <= _MAX_UNBUDGETED_CLASSES
        or len(pairs) * analysis.trunk.estimate_cost() <= analysis.budget
    )
    compute_product = (
        _compute_product_interval_log10 if is_within_budget else _compute_last_layer_log10
    )
    methods = {
        "pair_lipsdp": _compute_lipsdp_log10,
        "pair_product": compute_product,
        "pair_exact": _compute_exact_log10,
    }
    for method, compute in methods.items():
        if (result := analysis.run_method(method, partial(compute, analysis, pairs))) is not None:
            logs = logs.minimum(result)
    bounds = torch.zeros(class_count, class_count, dtype=torch.float64)
    bounds[*pairs.T] = 10**logs * (1 + ROUNDING_MARGIN)
    return bounds + bounds.T


def _compute_exact_log10(analysis: Analysis, pairs: Tensor) -> Tensor | None:
    """Return log10 of each pair's largest gradient norm on any piece, or None without pieces."""
    if analysis.pieces is None:
        return None
    rows, dual_norm = analysis.pieces.jacobians, DUAL_NORMS[analysis.norm]
    differences = (rows[:, [i]] - rows[:, i + 1 :] for i in range(analysis.graph.output_size))
    return torch.cat(
        [compute_vector_norms(difference, dual_norm).amax(0) for difference in differences]
    ).log10()


def _stack_slope_endpoints(slopes: Box) -> Tensor:
    """Return the outputs' minimum and maximum slopes as two rows, or one row if they are equal."""
    endpoints = torch.cat([slopes.center - slopes.radius, slopes.center + slopes.radius])
    return endpoints[:1] if endpoints[0].equal(endpoints[1]) else endpoints


def _compute_row_differences_log10(slopes: Box, rows: Tensor, norm: str) -> Tensor:
    """Return log10 max ‖d_i·rows[i] − d_j·rows[j]‖ over the slope endpoints d, for all i and j."""
    scale, max_distances = rows.abs().max().clamp_min(1e-300), rows.new_zeros(())
    scaled_rows = _stack_slope_endpoints(slopes)[:, :, None] * (rows / scale)
    for left_rows, right_rows in itertools.combinations_with_replacement(scaled_rows, 2):
        distances = torch.cdist(
            left_rows, right_rows, NORM_ORDERS[norm], "donot_use_mm_for_euclid_dist"
        )
        max_distances = max_distances.maximum(distances).maximum(distances.T)
    return max_distances.log10() + scale.log10()


def _compute_last_layer_log10(analysis: Analysis, pairs: Tensor) -> Tensor:
    """Bound each pair by the earlier layers' norms times a row difference of the last layer."""
    trunk, last_step = analysis.trunk, analysis.trunk.steps[-1]
    logs = torch.full((trunk.output_size,) * 2, math.inf, dtype=torch.float64)
    if isinstance(last_step.rule, Dense) and len(last_step.shape) == 1:
        for norm in {analysis.norm, "l2"}:
            prefix = trunk.extract_subgraph(last_step.sources[0])
            prefix_log = compute_layer_product(prefix, norm).total_log
            prefix_log += compute_conversion_log10(trunk.input_size, analysis.norm, norm)
            difference_logs = _compute_row_differences_log10(
                analysis.output_slopes, last_step.rule.weight, DUAL_NORMS[norm]
            )
            logs = logs.minimum(prefix_log + difference_logs)
    return logs[*pairs.T] + analysis.output_slopes.log_scale


def _build_corner_rows(slopes: Box, pairs: Tensor) -> Tensor:
    """Return the rows d_i·e_i − d_j·e_j for the slope endpoints d: (pairs, corners, classes).

    The norm of such a row times a Jacobian is convex in d, so it is maximal at a corner.
    """
    endpoints = _stack_slope_endpoints(slopes)
    first, second = (
        torch.nn.functional.one_hot(classes, endpoints.shape[1]) for classes in pairs.T
    )
    return torch.stack([first * d_i - second * d_j for d_i in endpoints for d_j in endpoints], 1)


def _compute_product_interval_log10(analysis: Analysis, pairs: Tensor) -> Tensor:
    """Bound each pair by the product of norms up to a layer times the interval gradient after it.

    The minimum over the layers is returned. The input gives the interval bound, and the last hidden
    layer gives the product of the earlier norms times the norm of a row difference.
    """
    trunk = analysis.trunk
    products = {
        norm: compute_layer_product(trunk, norm).log_bounds for norm in {analysis.norm, "l2"}
    }
    max_cost = BUDGET / (16 * len(pairs))
    results = []
    for batch in split_into_batches(trunk, pairs):
        rows = _build_corner_rows(analysis.output_slopes, batch).flatten(0, 1)
        logs = []
        for step, box in backpropagate_box(trunk, Box(rows, 0 * rows)):
            for norm in (norm for norm in products if step in products[norm]):
                conversion_log = compute_conversion_log10(trunk.input_size, analysis.norm, norm)
                prefix_log = products[norm][step] + conversion_log
                gradient_norms = compute_vector_norms(box.compute_magnitude(), DUAL_NORMS[norm])
                logs.append(prefix_log + box.log_scale + gradient_norms.log10())
            if (
                len(logs) > len(products)
                and trunk.estimate_cost() - trunk.extract_subgraph(step).estimate_cost() > max_cost
            ):
                break
        results.append(torch.stack(logs).amin(0).reshape(len(batch), -1).amax(1))
    return torch.cat(results) + analysis.output_slopes.log_scale


def _compute_lipsdp_log10(analysis: Analysis, pairs: Tensor) -> Tensor | None:
    """Solve LipSDP once per pair if the budget allows it, or else once for all pairs."""
    relaxation, slopes = analysis.relaxation, analysis.output_slopes
    if relaxation is None:
        return None
    conversion = compute_conversion_log10(analysis.graph.input_size, analysis.norm, "l2")
    if len(pairs) * relaxation.estimate_cost() > analysis.budget:
        rows = slopes.center[0].diag()
        factor = relaxation.compute_factor(rows - rows.mean(0))
        logs = _compute_row_differences_log10(slopes, factor, "l2")[*pairs.T]
    else:
        corners = _build_corner_rows(slopes, pairs)
        bounds = [(rows @ relaxation.compute_factor(rows)).norm(dim=1).max() for rows in corners]
        logs = torch.stack(bounds).log10()
    return logs + conversion + slopes.log_scale
