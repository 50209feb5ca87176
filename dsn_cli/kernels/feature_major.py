"""CPU kernels for activations whose memory is feature-major: (features, batch), contiguous.

An ensemble's batched matrix products read and write this layout without copies. One thread
processes each feature, so the results do not depend on the number of threads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.kernels.jit import FASTMATH_FLAGS, create_launcher, jit
from dsn_cli.kernels.memory import match_layout
from dsn_cli.kernels.table import B1, B2, FIRST_AMPLITUDE, count_slots


@jit(inline="always")
def _get_chunk(count: int, chunk_index: int, chunk_count: int) -> range:
    # An unsigned index removes Numba's check for negative indices, so that loops vectorize.
    start, end = count * chunk_index // chunk_count, count * (chunk_index + 1) // chunk_count
    return range(np.uint64(start), np.uint64(end))


class SplineArrays(NamedTuple):
    """The operands of out = mask·ρ(x + bias) for C features, and of its backward pass."""

    x: NDArray  # (C, batch)
    table: NDArray
    live: NDArray
    bias: NDArray  # (C,)
    mask: NDArray  # (rows, batch): feature n uses row n % rows. Without rows, there is no mask.
    out: NDArray  # (C, batch): receives the result, or the gradient of x in the backward pass
    grad: NDArray  # (C, batch): the gradient of the result. It may be the array `out`.
    grad_table: NDArray  # the backward pass writes the rows of the slots in use
    grad_bias: NDArray


@jit(fastmath=FASTMATH_FLAGS)
def _evaluate_splines(arrays: SplineArrays, features: range) -> None:
    x, table, live, bias, mask, out, _, _, _ = arrays
    zero, slot_count, samples = x.dtype.type(0), count_slots(table), range(np.uint64(x.shape[1]))
    for n in features:
        offset, slope = table[B1, n] + table[B2, n] * bias[n], table[B2, n]
        for i in samples:
            out[n, i] = offset + slope * x[n, i]
        for row in range(FIRST_AMPLITUDE, FIRST_AMPLITUDE + min(live[n], slot_count)):
            a, tau = table[row, n], table[row + slot_count, n] - bias[n]
            for i in samples:
                distance = x[n, i] - tau
                out[n, i] += a * (distance if distance > 0 else zero)
        if len(mask):
            mask_row = n % np.uint64(len(mask))
            for i in samples:
                out[n, i] *= mask[mask_row, i]


@jit(fastmath=FASTMATH_FLAGS)
def _differentiate_splines(arrays: SplineArrays, features: range) -> None:
    x, table, live, bias, mask, out, grad, grad_table, grad_bias = arrays
    zero, slot_count, samples = x.dtype.type(0), count_slots(table), range(np.uint64(x.shape[1]))
    masked_grad = np.empty(x.shape[1], x.dtype)
    for n in features:
        mask_row = n % np.uint64(max(len(mask), 1))
        for i in samples:
            masked_grad[i] = grad[n, i] * mask[mask_row, i] if len(mask) else grad[n, i]
        total, moment, slope = zero, zero, table[B2, n]
        for i in samples:
            g = masked_grad[i]
            total, moment, out[n, i] = total + g, moment + g * x[n, i], slope * g
        grad_table[B1, n], grad_table[B2, n] = total, moment + total * bias[n]
        grad_bias[n] = slope * total
        for row in range(FIRST_AMPLITUDE, FIRST_AMPLITUDE + min(live[n], slot_count)):
            a, tau = table[row, n], table[row + slot_count, n] - bias[n]
            total, moment = zero, zero
            for i in samples:
                distance, g = x[n, i] - tau, masked_grad[i]
                g = g if distance > 0 else zero
                total, moment = total + g, moment + g * distance
                out[n, i] += a * g
            grad_table[row, n], grad_table[row + slot_count, n] = moment, -a * total
            grad_bias[n] += a * total


@jit()
def _apply_spline_chunk(
    arrays: SplineArrays, is_backward: bool, chunk_index: int, chunk_count: int
) -> None:
    features = _get_chunk(len(arrays[0]), chunk_index, chunk_count)
    if is_backward:
        _differentiate_splines(arrays, features)
    else:
        _evaluate_splines(arrays, features)


@jit(parallel=True)
def _apply_spline_parallel(arrays: SplineArrays, is_backward: bool, thread_count: int) -> None:
    for index in numba.prange(thread_count):
        _apply_spline_chunk(arrays, is_backward, np.int64(index), thread_count)


@jit()
def _locate_samples(
    x: NDArray, breakpoints: NDArray, anchors: NDArray, indices: NDArray, offsets: NDArray
) -> int:
    """Fill the last three arrays for one column, and return the index of the segment nearest to 0.

    Args:
        anchors: (segments,), each segment's point that is nearest to 0, where a spline is 0.
        indices: (batch,), each sample's segment.
        offsets: (batch,), the signed distance of each clamped sample from its segment's anchor.
    """
    low, high, center, samples = breakpoints[0], breakpoints[-1], 0, range(np.uint64(len(x)))
    indices[:] = 0
    for k in range(len(anchors)):
        start = breakpoints[k]
        anchors[k] = min(max(0, start), breakpoints[k + 1])
        if k:
            center += start <= 0
            for i in samples:
                indices[i] += np.uint32(x[i] > start)
    for i in samples:
        offsets[i] = (low if x[i] < low else high if x[i] > high else x[i]) - anchors[indices[i]]
    return center


@jit(fastmath=FASTMATH_FLAGS)
def _integrate_slopes(slopes: NDArray, anchors: NDArray, center: int, heights: NDArray) -> None:
    """Write the splines' values at the anchors to `heights`. Both are (segments, splines)."""
    heights[center] = 0
    for direction, end in ((1, len(anchors)), (-1, -1)):
        for k in range(center + direction, end, direction):
            length = anchors[k] - anchors[k - direction]
            for j in range(np.uint64(slopes.shape[1])):
                heights[k, j] = heights[k - direction, j] + slopes[k - direction, j] * length


@jit(fastmath=FASTMATH_FLAGS)
def _add_height_gradients(grad: NDArray, anchors: NDArray, center: int, heights: NDArray) -> None:
    """Add the transpose of `_integrate_slopes`, applied to `heights`, to `grad`."""
    for direction, start in ((1, len(anchors) - 1), (-1, 0)):
        for k in range(start, center, -direction):
            length = anchors[k] - anchors[k - direction]
            for j in range(np.uint64(grad.shape[1])):
                grad[k - direction, j] += heights[k, j] * length
                heights[k - direction, j] += heights[k, j]


@jit(fastmath=FASTMATH_FLAGS)
def _apply_segments_chunk(
    x: NDArray,
    breakpoints: NDArray,
    slopes: NDArray,
    values: NDArray,
    first_row: int,
    is_backward: bool,
    chunk_index: int,
    chunk_count: int,
) -> None:
    """Evaluate input splines, which are linear in their slopes, or apply that map's transpose.

    Args:
        x: (F, batch), the inputs.
        breakpoints: (F, 1 + segments).
        slopes: (F, segments, members·copies). The backward pass writes their gradient here.
        values: (members, neurons, batch): receives the outputs, or holds their gradient.
        first_row: the index of these splines' first neuron within a member.
    """
    (segment_count, spline_count), samples = slopes.shape[1:], range(np.uint64(x.shape[1]))
    indices, offsets = np.empty(x.shape[1], np.uint32), np.empty(x.shape[1], x.dtype)
    anchors, heights = np.empty(segment_count, x.dtype), np.empty(slopes.shape[1:], x.dtype)
    copies = spline_count // len(values)
    for f in _get_chunk(len(x), chunk_index, chunk_count):
        center = _locate_samples(x[f], breakpoints[f], anchors, indices, offsets)
        if is_backward:
            slopes[f], heights[:] = 0, 0
        else:
            _integrate_slopes(slopes[f], anchors, center, heights)
        for j in range(np.uint64(spline_count)):
            member, copy = divmod(np.int64(j), copies)
            member, row = np.uint64(member), np.uint64(first_row + np.int64(f) * copies + copy)
            if segment_count == 1 and is_backward:  # without a lookup, these two loops vectorize
                total = x.dtype.type(0)
                for i in samples:
                    total += values[member, row, i] * offsets[i]
                slopes[f, 0, j] = total
            elif segment_count == 1:
                slope = slopes[f, 0, j]
                for i in samples:
                    values[member, row, i] = slope * offsets[i]
            elif is_backward:
                for i in samples:
                    g, k = values[member, row, i], indices[i]
                    heights[k, j] += g
                    slopes[f, k, j] += g * offsets[i]
            else:
                for i in samples:
                    k = indices[i]
                    values[member, row, i] = heights[k, j] + slopes[f, k, j] * offsets[i]
        if is_backward:
            _add_height_gradients(slopes[f], anchors, center, heights)


@jit(parallel=True)
def _apply_segments_parallel(
    x: NDArray,
    breakpoints: NDArray,
    slopes: NDArray,
    values: NDArray,
    first_row: int,
    is_backward: bool,
    thread_count: int,
) -> None:
    for index in numba.prange(thread_count):
        _apply_segments_chunk(
            x, breakpoints, slopes, values, first_row, is_backward, np.int64(index), thread_count
        )


_apply_spline = create_launcher(_apply_spline_chunk, _apply_spline_parallel, 0, 1)
_apply_segments = create_launcher(_apply_segments_chunk, _apply_segments_parallel, 0, 1)


def apply_spline(arrays: SplineArrays, is_backward: bool) -> None:
    """Run the forward or the backward pass. All arrays are contiguous."""
    _apply_spline(arrays.x.size, tuple(arrays), is_backward)


def _run_without_mask(
    x: Tensor, grad: Tensor | None, table: Tensor, live: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ρ(x) and zeros, or with `grad` the gradients of `x` and `table`."""
    out, table = torch.empty_like(x), table.contiguous()
    grad_table, grad_array = torch.zeros_like(table), (out if grad is None else grad).numpy().T
    bias, grad_bias = table.new_zeros(2, len(live)).numpy()
    inputs = x.numpy().T, table.numpy(), live.numpy(), bias, grad_array[:0]
    arrays = SplineArrays(*inputs, out.numpy().T, grad_array, grad_table.numpy(), grad_bias)
    apply_spline(arrays, is_backward=grad is not None)
    return out, grad_table


def forward(x: Tensor, table: Tensor, live: Tensor) -> Tensor:
    """Return ρ(x), as `reference.forward` does. `x` is feature-major, with the dtype of `table`."""
    return _run_without_mask(x, None, table, live)[0]


def backward(grad: Tensor, x: Tensor, table: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `table`, as `reference.backward` does."""
    return _run_without_mask(x, match_layout(grad, x), table, live)


def apply_segments(
    x: Tensor,
    parts: Sequence[tuple[Tensor, Tensor, Tensor]],
    values: Tensor,
    is_backward: bool = False,
) -> None:
    """Write the outputs of input splines to `values`, or the gradient of their slopes to `parts`.

    Args:
        x: (batch, inputs).
        parts: each `Segments` as (columns, breakpoints, slopes or their gradient).
        values: (members, neurons, batch), contiguous: the outputs, or their gradient.
    """
    inputs, value_array, first_row = x.numpy().T, values.numpy(), 0
    for columns, breakpoints, slopes in parts:
        spline_count = len(slopes) * slopes.shape[2]
        arrays = np.ascontiguousarray(inputs[columns.numpy()]), breakpoints.numpy(), slopes.numpy()
        _apply_segments(spline_count * len(x), *arrays, value_array, first_row, is_backward)
        first_row += spline_count // len(values)
