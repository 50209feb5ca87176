"""The spline op on the CPU, fused and vectorized with Numba. `reference` defines the results.

The input is traversed in memory order in *runs*: ranges in which each vector lane keeps its
channel. With channels first, a run is one channel of one sample. With channels last, it is a band
of 16 adjacent channels over several rows. In both layouts a run needs one *panel*, the packed table
columns for its lanes, so one loop handles both. Each thread accumulates the table's gradient in a
separate buffer with the layout of the panels.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.kernels.jit import create_launcher, jit
from dsn_cli.kernels.memory import make_dense, match_layout
from dsn_cli.kernels.simd import (
    LANES,
    TILE_ROWS,
    accumulate_tile,
    cast_address,
    load_broadcast,
    load_tile,
    select_positive,
    store_tile,
)
from dsn_cli.kernels.table import FIRST_AMPLITUDE, count_slots

# With channels last, a run spans about this many values of each array, because the hardware
# prefetches only a few wide rows at once.
_BAND_VALUES = 4096
_CACHE_LINE_BYTES, _PADDING_VALUES = 64, 1024
# The type of such a scalar selects the kernel's specialization.
_ZERO_BY_DTYPE = {torch.float32: np.float32(0), torch.float64: np.float64(0)}


class _Layout(NamedTuple):
    """The partition of a flat input into runs. A group is one run for each panel."""

    run_count: int
    panel_count: int
    group_stride: int  # offset between consecutive runs with the same panel
    panel_stride: int  # offset between consecutive runs within a group
    run_length: int  # offset from the start of a run to its end
    vector_stride: int  # offset between consecutive vectors within a run
    row_width: int  # values per row with channels last, otherwise 0


@jit()
def _compute_layout(size: int, channel_count: int, plane_size: int) -> _Layout:
    if plane_size > 1:
        return _Layout(
            size // plane_size,
            channel_count,
            channel_count * plane_size,
            plane_size,
            plane_size,
            LANES,
            0,
        )
    # Several narrow rows share a vector.
    row_width = max(LANES // channel_count, 1) * channel_count
    panel_count = -(-row_width // LANES)
    band_size = max(_BAND_VALUES // (TILE_ROWS * row_width), 1) * TILE_ROWS * row_width
    return _Layout(
        -(-size // band_size) * panel_count,
        panel_count,
        band_size,
        LANES,
        band_size,
        row_width,
        row_width,
    )


@jit()
def _count_lanes(layout: _Layout, panel: int) -> int:
    return min(LANES, layout.row_width - panel * LANES) if layout.row_width else LANES


@jit()
def _get_channel(layout: _Layout, panel: int, lane: int, channel_count: int) -> np.uint64:
    if not layout.row_width:
        return np.uint64(panel)
    return np.uint64(panel * LANES + lane if layout.panel_count > 1 else lane % channel_count)


@jit()
def _allocate_aligned_zeros(size: int, reference: NDArray) -> NDArray:
    """Return zeros that start on a cache line, so that no vector load spans two lines."""
    padded = np.zeros(size + _CACHE_LINE_BYTES, reference.dtype)
    start = (
        _CACHE_LINE_BYTES - np.int64(padded.ctypes.data) % _CACHE_LINE_BYTES
    ) // reference.itemsize
    return padded[start : start + size]


@jit()
def _pack_panels(table: NDArray, live: NDArray, layout: _Layout) -> tuple[NDArray, NDArray]:
    """Return the panels, with the rows b1, b2, a_1, τ_1, a_2, …, and each panel's row count."""
    slot_count, channel_count, zero = count_slots(table), len(live), table.dtype.type(0)
    shape = (layout.panel_count, 2 + 2 * min(live.max(), slot_count), LANES)
    panels = _allocate_aligned_zeros(shape[0] * shape[1] * LANES, table).reshape(shape)
    row_counts = np.empty(layout.panel_count, np.int64)
    for panel in range(layout.panel_count):
        lane_count, max_live = _count_lanes(layout, panel), 0
        for lane in range(lane_count):
            max_live = max(max_live, live[_get_channel(layout, panel, lane, channel_count)])
        row_counts[panel] = 2 + 2 * min(max_live, slot_count)
        for row in range(row_counts[panel]):
            slot, table_row = _locate_panel_row(row, slot_count)
            for lane in range(lane_count):
                channel = _get_channel(layout, panel, lane, channel_count)
                panels[panel, row, lane] = (
                    table[table_row, channel] if slot < live[channel] else zero
                )
    return panels, row_counts


@jit()
def _locate_panel_row(row: int, slot_count: int) -> tuple[int, int]:
    """Return the slot of a panel row (−1 for b1 and b2) and its row index in the table."""
    slot = row // 2 - 1
    return slot, row if slot < 0 else FIRST_AMPLITUDE + slot + row % 2 * slot_count


@jit()
def _unpack_gradient(
    sums: NDArray,
    row_counts: NDArray,
    table: NDArray,
    live: NDArray,
    layout: _Layout,
    grad: NDArray,
) -> None:
    """Reduce the per-thread `sums`, and overwrite `grad`, which has the layout of `table`."""
    slot_count, channel_count = count_slots(table), len(live)
    grad.reshape(-1)[:] = 0
    total, max_row_count = sums[0], row_counts.max()
    for thread_index in range(1, len(sums)):
        for i in range(len(total)):
            total[i] += sums[thread_index, i]
    for panel in range(layout.panel_count):
        for row in range(row_counts[panel]):
            slot, table_row = _locate_panel_row(row, slot_count)
            lane_sums = total[(panel * max_row_count + row) * LANES :]
            for lane in range(_count_lanes(layout, panel)):
                channel = _get_channel(layout, panel, lane, channel_count)
                if slot < live[channel]:
                    # ∂/∂τ is −a times the sum of the output gradients where u > τ.
                    factor = -table[table_row - slot_count, channel] if slot >= 0 and row % 2 else 1
                    grad[table_row, channel] += factor * lane_sums[lane]


@jit()
def _process_runs(
    x: NDArray,
    grad: NDArray | None,
    out: NDArray,
    packed: tuple[NDArray, NDArray],
    sums: NDArray,
    layout: _Layout,
    thread_index: int,
) -> None:
    """Process one thread's runs.

    Without `grad`, write out = ρ(x). With it, write out = grad·ρ'(x) and accumulate into `sums`.
    """
    panels, row_counts = packed
    stride, thread_count = layout.vector_stride, len(sums)
    for run_index in range(
        layout.run_count * thread_index // thread_count,
        layout.run_count * (thread_index + 1) // thread_count,
    ):
        group, panel = divmod(run_index, layout.panel_count)
        start = group * layout.group_stride + panel * layout.panel_stride
        end, lane_count = min(start + layout.run_length, x.size), _count_lanes(layout, panel)
        b1_offset = panel * panels.shape[1] * LANES
        b2_offset, panel_end = b1_offset + LANES, b1_offset + row_counts[panel] * LANES
        sums_offset = thread_index * sums.shape[1]
        while start < end:
            window = (start, stride, lane_count, end)
            u = load_tile(x, window)
            if grad is None:
                y = load_broadcast(panels, b1_offset) + load_broadcast(panels, b2_offset) * u
                for a_offset in range(b2_offset + LANES, panel_end, 2 * LANES):
                    distance = u - load_broadcast(panels, a_offset + LANES)
                    y = y + load_broadcast(panels, a_offset) * select_positive(distance, distance)
            else:
                g = load_tile(grad, window)
                y = load_broadcast(panels, b2_offset) * g
                accumulate_tile(sums, sums_offset + b1_offset, g)
                accumulate_tile(sums, sums_offset + b2_offset, g * u)
                for a_offset in range(b2_offset + LANES, panel_end, 2 * LANES):
                    distance = u - load_broadcast(panels, a_offset + LANES)
                    masked_grad = select_positive(distance, g)
                    y = y + load_broadcast(panels, a_offset) * masked_grad
                    accumulate_tile(sums, sums_offset + a_offset, masked_grad * distance)
                    accumulate_tile(sums, sums_offset + a_offset + LANES, masked_grad)
            store_tile(out, window, y)
            start += TILE_ROWS * stride


@jit(parallel=True)
def _process_runs_parallel(
    x: NDArray,
    grad: NDArray | None,
    out: NDArray,
    packed: tuple[NDArray, NDArray],
    sums: NDArray,
    layout: _Layout,
) -> None:
    for thread_index in numba.prange(len(sums)):
        _process_runs(x, grad, out, packed, sums, layout, np.int64(thread_index))


@jit()
def evaluate_spline(
    x: NDArray,
    grad: NDArray | None,
    out: NDArray,
    table: NDArray,
    live: NDArray,
    grad_table: NDArray | None,
    plane_size: int,
    thread_count: int | None,
) -> None:
    """Run the forward pass, or the backward pass if `grad` is given, on flat arrays.

    Args:
        x: the input, in memory order.
        grad: the output gradient in the same order, or None.
        out: receives ρ(x), or grad·ρ'(x) in the backward pass. It may be the array `grad`.
        table: (2 + 2K, C), the coefficients.
        live: (C,), the number of slots in use.
        grad_table: receives the gradient of `table` in the backward pass. Otherwise it is None.
        plane_size: the number of values per sample and channel; 1 with channels last.
        thread_count: None runs the serial loop.
    """
    layout = _compute_layout(x.size, len(live), plane_size)
    packed = _pack_panels(table, live, layout)
    # The padding keeps each thread's prefetches out of the next thread's sums.
    buffer_size = (
        0 if grad is None else packed[0].size + (0 if thread_count is None else _PADDING_VALUES)
    )
    buffer_count = 1 if thread_count is None else thread_count
    sums = _allocate_aligned_zeros(buffer_count * buffer_size, table).reshape(
        buffer_count, buffer_size
    )
    if thread_count is None:
        _process_runs(x, grad, out, packed, sums, layout, np.int64(0))
    else:
        _process_runs_parallel(x, grad, out, packed, sums, layout)
    if grad_table is not None:
        _unpack_gradient(sums, packed[1], table, live, layout, grad_table)


@jit()
def _evaluate_at_addresses(
    addresses: tuple[int, int, int, int],
    grad_addresses: tuple[int, int] | None,
    sizes: tuple[int, int, int, int],
    zero: np.floating,
    thread_count: int | None,
) -> None:
    """Run `evaluate_spline` on tensor memory. NumPy views would take longer than a small layer."""
    size, row_count, channel_count, plane_size = sizes
    x = numba.carray(cast_address(addresses[0], zero), size)
    out = numba.carray(cast_address(addresses[1], zero), size)
    table = numba.carray(cast_address(addresses[2], zero), (row_count, channel_count))
    live = numba.carray(cast_address(addresses[3], np.int32(0)), channel_count)
    if grad_addresses is None:
        evaluate_spline(x, None, out, table, live, None, plane_size, thread_count)
    else:
        grad = numba.carray(cast_address(grad_addresses[0], zero), size)
        grad_table = numba.carray(cast_address(grad_addresses[1], zero), table.shape)
        evaluate_spline(x, grad, out, table, live, grad_table, plane_size, thread_count)


# Numba prunes branches on None, so `thread_count=None` does not compile the parallel loop.
_launch = create_launcher(_evaluate_at_addresses, _evaluate_at_addresses, None)


def bind_kernel(
    x: Tensor, out: Tensor, table: Tensor, live: Tensor, grads: tuple[Tensor, Tensor] | None = None
) -> Callable[[], None]:
    """Return a function that runs `evaluate_spline` on the current storage of these tensors.

    It keeps the tensors alive. Their storage must not be replaced or resized while it is in use.

    Args:
        x: (batch, C, …), dense, with the dtype of `table`.
        out: receives ρ(x), or the gradient of `x` with `grads`. It has the layout and dtype of `x`.
        table: (2 + 2K, C), contiguous.
        live: (C,), int32 and contiguous.
        grads: for the backward pass, the output gradient in the layout of `x`, and the tensor that
            receives the gradient of `table`.

    Raises:
        ValueError: if `table` or `live` is not on the CPU, or does not have C channels.
    """
    size, shape, (row_count, channel_count) = x.numel(), x.shape, table.shape
    if not (table.is_cpu and live.is_cpu and shape[1] == channel_count == live.numel()):
        raise ValueError(
            f"The input has {shape[1]} channels on the CPU, but table has {channel_count} on "
            f"{table.device}, and live has {live.numel()} on {live.device}."
        )
    plane_size = size // (shape[0] * channel_count) if x.is_contiguous() else 1
    run_kernel = partial(
        _launch,
        size,
        (x.data_ptr(), out.data_ptr(), table.data_ptr(), live.data_ptr()),
        grads and (grads[0].data_ptr(), grads[1].data_ptr()),
        (size, row_count, channel_count, plane_size),
        _ZERO_BY_DTYPE[table.dtype],
    )
    vars(run_kernel)["tensors"] = x, out, table, live, grads
    return run_kernel


def _run_kernel(x: Tensor, grad: Tensor | None, table: Tensor, live: Tensor) -> tuple[Tensor, Any]:
    u, table = make_dense(_cast(x, table.dtype)), table.contiguous()
    out, live = torch.empty_like(u), _cast(live, torch.int32).contiguous()
    grads = None if grad is None else (match_layout(grad, u), torch.empty_like(table))
    bind_kernel(u, out, table, live, grads)()
    return _cast(out, x.dtype), grads and grads[1]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)  # even a no-op `to` takes about 1 µs


def forward(x: Tensor, table: Tensor, live: Tensor) -> Tensor:
    """Return ρ(x), as `reference.forward` does."""
    return _run_kernel(x, None, table, live)[0]


def backward(grad: Tensor, x: Tensor, table: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `table`, as `reference.backward` does."""
    return _run_kernel(x, grad, table, live)
