"""Converts a spline to and from its segment slopes, on which slope limits are box constraints."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.kernels.jit import jit
from dsn_cli.kernels.table import B1, B2, split_table

SlopeLimits = tuple[float, float, float]  # min slope, max slope, machine epsilon of the table


@contextmanager
def edit_as_arrays(*tensors: Tensor) -> Iterator[list[NDArray]]:
    """Yield `tensors` as NumPy arrays of at least float32, and write changes back on exit.

    Tensors on another device are copied to the CPU and back, so they should be small.
    """
    copies = [t.detach().to("cpu", torch.promote_types(t.dtype, torch.float32)) for t in tensors]
    yield [copy.numpy() for copy in copies]
    for tensor, copy in zip(tensors, copies, strict=True):
        if copy.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(copy)


def get_limits(table: Tensor, slope_limits: tuple[float, float]) -> SlopeLimits:
    """Return `slope_limits` = (low, high) with the machine epsilon of `table` appended."""
    return *slope_limits, torch.finfo(table.dtype).eps


def clip_slopes(table: Tensor, live: Tensor, slope_limits: tuple[float, float]) -> None:
    """Clip the slopes of `table` to `slope_limits` in place, preserving ρ(0) and every τ."""
    with edit_as_arrays(table) as (array,):
        _clip_table(array, live.cpu().numpy(), get_limits(table, slope_limits))


@jit()
def _clip_table(table: NDArray, live: NDArray, limits: SlopeLimits) -> None:
    order, slopes = np.empty(len(table), np.int64), np.empty(len(table))
    for neuron in range(len(live)):
        value_at_zero = read_slopes(table[:, neuron], order[: live[neuron]], slopes)
        write_slopes(table[:, neuron], order[: live[neuron]], slopes, value_at_zero, limits)


@jit()
def read_slopes(column: NDArray, order: NDArray, slopes: NDArray) -> float:
    """Fill `order` and `slopes` from one neuron's table column, and return ρ(0).

    Args:
        column: (2 + 2K,), the neuron's coefficients.
        order: (live,), receives the indices of the slots in use, sorted by τ.
        slopes: receives the live + 1 segment slopes, from left to right.
    """
    b1, b2, a, tau = split_table(column)
    for slot in range(len(order)):
        index = slot
        while index and tau[order[index - 1]] > tau[slot]:
            order[index], index = order[index - 1], index - 1
        order[index] = slot
    value_at_zero, slopes[0] = np.float64(b1), b2
    for k, slot in enumerate(order):
        slopes[k + 1] = slopes[k] + a[slot]
        value_at_zero += a[slot] * max(-tau[slot], 0.0)
    return value_at_zero


@jit()
def write_slopes(
    column: NDArray, order: NDArray, slopes: NDArray, value_at_zero: float, limits: SlopeLimits
) -> None:
    """Write `slopes`, clipped to `limits`, to `column`: the inverse of `read_slopes`.

    `slopes` is overwritten with scratch values.
    """
    (low, high, epsilon), (_, _, a, tau), max_slope = limits, split_table(column), 1e-3
    for k in range(len(order) + 1):
        max_slope = max(max_slope, abs(min(max(slopes[k], low), high)))
    # Multiples of `unit` sum without rounding error, so the limits hold exactly.
    unit = 2.0 ** np.ceil(np.log2(max_slope)) * epsilon
    for k in range(len(order) + 1):
        slopes[k] = min(max(np.rint(slopes[k] / unit), np.ceil(low / unit)), np.floor(high / unit))
    a[len(order) :] = 0
    for k, slot in enumerate(order):
        a[slot] = (slopes[k + 1] - slopes[k]) * unit
        value_at_zero -= a[slot] * max(-tau[slot], 0.0)
    column[B1], column[B2] = value_at_zero, slopes[0] * unit
