"""Proximal steps in slope coordinates, where a spline's TV² is the slopes' total variation.

The proximal operator makes adjacent slopes exactly equal. Any step can therefore remove a knot, or
create one where the loss gradient outweighs λ.
"""

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.kernels.jit import create_launcher, jit
from dsn_cli.kernels.slopes import (
    SlopeLimits,
    edit_as_arrays,
    get_limits,
    read_slopes,
    write_slopes,
)
from dsn_cli.kernels.table import B1, B2, FIRST_AMPLITUDE, count_slots, split_table
from dsn_cli.kernels.update import compute_moments, compute_step_size
from dsn_cli.kernels.update_types import Rates, UpdateBuffers
from dsn_cli.splines.columns import Segments
from dsn_cli.splines.module import Spline

# The update of one slope takes about as long as this many values of an elementwise kernel.
_SLOPE_COST = 16


def update_segments(segments: Segments, buffers: UpdateBuffers, rates: Rates, lam: float) -> None:
    """Apply one proximal step, with the entire penalty, to the slopes of input splines.

    The gradient step acts on each segment's rise (slope·width), which is well scaled even where
    breakpoints are close together. `buffers` holds `segments.slopes` and its moments, and is
    updated in place.
    """
    tensors = (*buffers, buffers.values.grad, segments.places)
    with edit_as_arrays(*tensors) as (*arrays, grad, breakpoints):
        _update_segments(
            _SLOPE_COST * grad.size, tuple(arrays), grad, breakpoints, tuple(rates), lam
        )
    segments.clip_slopes()


def update_limited_spline(
    spline: Spline, buffers: UpdateBuffers, thresholds: Tensor, rates: Rates
) -> None:
    """Apply one proximal step to a spline with slope limits, in place.

    The gradient step acts on ρ(0), the slopes and the knot positions, where clipping is an exact
    projection. A step on an amplitude would move all slopes to its right, and those at a limit
    only inward.

    Args:
        spline: a spline whose `slopes` is not None.
        buffers: `spline.table` and its two moments.
        thresholds: the ℓ1 weight of each entry of the table.
        rates: the scalars of this update.
    """
    assert spline.slopes is not None
    limits = get_limits(spline.table, spline.slopes)
    tensors = (*buffers, buffers.values.grad, thresholds)
    with edit_as_arrays(*tensors) as (*arrays, grad, threshold_array):
        live = spline.live.cpu().numpy()
        _update_limited_spline(tuple(arrays), grad, threshold_array, live, tuple(rates), limits)


@jit(inline="always")
def _update_entry(
    buffers: UpdateBuffers, index: tuple, grad: float, threshold: float, rates: Rates
) -> tuple[float, float]:
    """Update the moments at `index` in float64; return the entry's change and its step size."""
    _, mean, square = buffers
    new_mean, new_square = compute_moments(mean[index], square[index], grad, rates, np.float64)
    step_size = compute_step_size(new_square, threshold, rates, np.float64)
    mean[index], square[index] = new_mean, new_square
    return -step_size * new_mean * rates[1], step_size


@jit()
def _update_segments_chunk(
    buffers: UpdateBuffers,
    grad: NDArray,
    breakpoints: NDArray,
    rates: Rates,
    lam: float,
    chunk_index: int,
    chunk_count: int,
) -> None:
    """Update every `chunk_count`-th column. The loops over a column's splines vectorize."""
    slopes, max_segment_count, splines = buffers[0], grad.shape[1], range(np.uint64(grad.shape[2]))
    widths, unit_overlaps = np.empty(max_segment_count), np.empty(max_segment_count)
    new_slopes, weights = np.empty(grad.shape[1:]), np.empty(grad.shape[1:])
    values_at_one, workspace = np.empty(grad.shape[2]), np.empty((5, 2 * max_segment_count + 3))
    for column in range(np.uint64(chunk_index), np.uint64(len(slopes)), np.uint64(chunk_count)):
        segment_count = 0
        while (
            segment_count < max_segment_count
            and breakpoints[column, segment_count + 1] > breakpoints[column, segment_count]
        ):
            low, high = breakpoints[column, segment_count], breakpoints[column, segment_count + 1]
            widths[segment_count] = high - low
            unit_overlaps[segment_count] = max(min(high, 1) - max(low, 0), 0)
            segment_count += 1
        segments = range(np.uint64(segment_count))
        values_at_one[:] = 0
        for k in segments:
            for j in splines:
                values_at_one[j] += slopes[column, k, j] * unit_overlaps[k]
        for k in segments:
            width, unit_overlap = widths[k], unit_overlaps[k]
            for j in splines:
                sign = (values_at_one[j] > 0) - np.float64(values_at_one[j] < 0)
                rise_grad = (grad[column, k, j] + lam * sign * unit_overlap) / width
                change, step_size = _update_entry(buffers, (column, k, j), rise_grad, 0.0, rates)
                new_slopes[k, j] = slopes[column, k, j] + change / width
                weights[k, j] = width * width / step_size
        for j in splines:
            solve_fused_lasso(new_slopes[:segment_count, j], weights[:, j], lam, workspace)
        for k in segments:
            for j in splines:
                slopes[column, k, j] = new_slopes[k, j]


@jit(parallel=True)
def _update_segments_parallel(
    buffers: UpdateBuffers,
    grad: NDArray,
    breakpoints: NDArray,
    rates: Rates,
    lam: float,
    thread_count: int,
) -> None:
    for index in numba.prange(thread_count):
        _update_segments_chunk(
            buffers, grad, breakpoints, rates, lam, np.int64(index), thread_count
        )


_update_segments = create_launcher(_update_segments_chunk, _update_segments_parallel, 0, 1)


@jit()
def _update_limited_spline(
    buffers: UpdateBuffers,
    grad: NDArray,
    thresholds: NDArray,
    live: NDArray,
    rates: Rates,
    limits: SlopeLimits,
) -> None:
    """Update each neuron's column of the table.

    Row b1 stores the moments of ρ(0), and an amplitude's row those of the slope after its knot.
    """
    table, slot_count = buffers[0], count_slots(grad)
    order_buffer, workspace = np.empty(slot_count, np.int64), np.empty((5, 2 * slot_count + 5))
    new_slopes, weights, new_positions = np.empty((3, slot_count + 1))
    for n in range(len(live)):
        order, knot_count = order_buffer[: live[n]], live[n]
        _, _, a, tau = split_table(table[:, n])
        b1_grad, b2_grad, a_grad, tau_grad = split_table(grad[:, n])
        value_at_zero = read_slopes(table[:, n], order, new_slopes)
        value_at_zero += _update_entry(buffers, (B1, n), b1_grad, 0.0, rates)[0]
        # `tail_grad` is the sum of the gradients of slope k and of all slopes to its right.
        row, tail_grad = B2, float(b2_grad)
        lam = thresholds[FIRST_AMPLITUDE if knot_count else B2, n]
        for k in range(knot_count + 1):
            slot, next_tail_grad = 0, 0.0
            if k < knot_count:
                slot = order[k]
                next_tail_grad = a_grad[slot] - b1_grad * max(-tau[slot], 0.0)
            slope_grad = tail_grad - next_tail_grad
            change, step_size = _update_entry(buffers, (row, n), slope_grad, lam, rates)
            new_slopes[k], weights[k] = new_slopes[k] + change, 1 / step_size
            row, tail_grad = FIRST_AMPLITUDE + slot, next_tail_grad
            if k < knot_count:
                position_grad = tau_grad[slot] + b1_grad * a[slot] * (tau[slot] < 0)
                change, _ = _update_entry(buffers, (row + slot_count, n), position_grad, 0.0, rates)
                new_positions[k] = tau[slot] + change
        _solve_free_boundary_lasso(new_slopes[: knot_count + 1], weights, lam, workspace)
        # Knots that cross exchange positions, and the slopes keep their order.
        for k in range(knot_count):
            j = k
            while j and tau[order[j - 1]] > new_positions[k]:
                tau[order[j]], j = tau[order[j - 1]], j - 1
            tau[order[j]] = new_positions[k]
        write_slopes(table[:, n], order, new_slopes, value_at_zero, limits)


@jit()
def _solve_free_boundary_lasso(
    y: NDArray, weights: NDArray, lam: float, workspace: NDArray
) -> None:
    """Solve the fused lasso without its boundary terms. A single slope s has the penalty λ·|s|.

    After an offset that makes all values positive, the boundary terms have a constant gradient,
    which a shift of the first and last value cancels.
    """
    if len(y) == 1:
        return solve_fused_lasso(y, weights, lam / 2, workspace)
    offset = 1 - y.min()
    y += offset
    y[0] += lam / weights[0]
    y[-1] += lam / weights[len(y) - 1]
    solve_fused_lasso(y, weights, lam, workspace)
    y -= offset
    return None


@jit()
def solve_fused_lasso(y: NDArray, weights: NDArray, lam: float, workspace: NDArray) -> None:
    """Overwrite `y` with the s that minimizes Σ weights·(s − y)²/2 + λ·Σ|s_k − s_{k−1}|.

    s is 0 beyond both ends. The method is dynamic programming (Johnson, 2013): the minimum cost of
    a prefix has a piecewise-linear derivative a·s + b in its last s. The derivative's breakpoints
    `x`, with their increments `da` and `db`, form a deque.

    Args:
        y: the target values, (n,).
        weights: at least n positive weights.
        lam: λ.
        workspace: scratch memory of at least (5, 2n + 3).
    """
    if lam == 0:
        return
    x, da, db = workspace[0], workspace[1], workspace[2]
    lower_bounds, upper_bounds = workspace[3], workspace[4]
    left = right = len(y) + 1
    x[left], da[left], db[left] = 0, 0, 2 * lam
    for k in range(len(y)):
        a, b, last_breakpoint = weights[k], -lam - weights[k] * y[k], -np.inf
        while left <= right and a * x[left] + b < -lam:
            a, b, last_breakpoint = a + da[left], b + db[left], x[left]
            left += 1
        left -= 1
        lower_bounds[k] = x[left] = max((-lam - b) / a, last_breakpoint)
        da[left], db[left] = a, b + lam
        a, b, last_breakpoint = weights[k], lam - weights[k] * y[k], np.inf
        while right > left and a * x[right] + b > lam:
            a, b, last_breakpoint = a - da[right], b - db[right], x[right]
            right -= 1
        right += 1
        upper_bounds[k] = x[right] = max(min((lam - b) / a, last_breakpoint), lower_bounds[k])
        da[right], db[right] = -a, lam - b
    next_value = 0.0
    for k in range(len(y) - 1, -1, -1):
        y[k] = next_value = min(max(next_value, lower_bounds[k]), upper_bounds[k])
