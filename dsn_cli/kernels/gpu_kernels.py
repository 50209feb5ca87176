"""The Triton kernels of the spline op. `reference` defines the results, and `gpu` launches them.

The input is divided into *rows* of `width` adjacent values, and each row belongs to one *group*.
With channels last, a group is a band of `width` channels. With channels first, a group is one
channel, and `plane_rows` consecutive rows hold one sample of it. A program processes one group, in
tiles of shape (depth, height, width). These three sizes are fields of `TILING`, a `gpu.Tiling`.

Triton distributes a tile's last two axes over the threads, so a sum along the depth axis is
thread-local. So is a sum along the width axis with channels first, where a row is one vector load.
"""

# Triton interprets annotations and has no type for a tile or a tuple of tiles.
# mypy: allow-untyped-defs, disable-error-code="assignment,var-annotated"

import triton
import triton.language as tl

from dsn_cli.kernels.table import FIRST_AMPLITUDE

# The number of slots whose coefficients and sums are in registers at the same time.
MAX_SLOTS_PER_PASS = tl.constexpr(8)
FIRST_AMPLITUDE_ROW = tl.constexpr(FIRST_AMPLITUDE)


@triton.jit
def _locate_program(TILING: tl.constexpr):
    """Return this program's group, its index within the group, and its channel indices."""
    program = tl.program_id(0).to(TILING.index_dtype)
    group, program_index = program % TILING.group_count, program // TILING.group_count
    if TILING.channels_last:
        channel = group * TILING.width + tl.arange(0, TILING.width)[None, None, :]
    else:
        channel = group + tl.zeros((1, 1, 1), tl.int32)
    return group, program_index, channel


@triton.jit
def _compute_tile_offsets(group, tile, row_count, plane_rows, TILING: tl.constexpr):
    """Return the offsets of a tile's values, (depth, height, width), and their bounds mask."""
    row = tile * TILING.depth + tl.arange(0, TILING.depth)[:, None, None]
    row = row * TILING.height + tl.arange(0, TILING.height)[None, :, None]
    lane = tl.arange(0, TILING.width)[None, None, :]
    if TILING.channels_last:
        channel = group * TILING.width + lane
        offsets = row * TILING.channel_count + channel
        # Each additional channel in a thread would take four more registers per slot.
        offsets = tl.max_contiguous(offsets, [1, 1, TILING.vector_size])
        in_bounds = (row < row_count) & (channel < TILING.channel_count)
    else:
        start = (row // plane_rows * TILING.channel_count + group) * plane_rows + row % plane_rows
        offsets = start * TILING.width + lane
        in_bounds = row < row_count
    return offsets, in_bounds


@triton.jit
def _load_affine_and_live(table, live, channel, TILING: tl.constexpr):
    is_valid_channel = channel < TILING.channel_count
    b1 = tl.load(table + channel, is_valid_channel, 0.0)
    b2 = tl.load(table + TILING.channel_count + channel, is_valid_channel, 0.0)
    return b1, b2, tl.minimum(tl.load(live + channel, is_valid_channel, 0), TILING.slot_count)


@triton.jit
def _load_knot(table, channel, live_count, slot, TILING: tl.constexpr):
    """Return a and τ of `slot`, or zeros for the channels in which it is unused."""
    a_pointer = table + (FIRST_AMPLITUDE_ROW + slot) * TILING.channel_count + channel
    tau_pointer = a_pointer + TILING.slot_count * TILING.channel_count
    return tl.load(a_pointer, slot < live_count, 0.0), tl.load(tau_pointer, slot < live_count, 0.0)


@triton.jit
def _sum_in_thread(values, TILING: tl.constexpr):
    total = tl.sum(values, 0, keep_dims=True)
    if not TILING.channels_last:
        total = tl.sum(total, 2, keep_dims=True)
    return total


@triton.jit
def _store_row(partial_sums, row, channel, values, mask, TILING: tl.constexpr):
    tl.store(
        partial_sums + row * TILING.channel_count + channel,
        values,
        mask & (channel < TILING.channel_count),
    )


@triton.jit(do_not_specialize=["row_count", "plane_rows"])
def forward(x, y, table, live, row_count, plane_rows, TILING: tl.constexpr):
    """Write y = ρ(x). Each program processes one tile."""
    group, tile, channel = _locate_program(TILING)
    offsets, in_bounds = _compute_tile_offsets(group, tile, row_count, plane_rows, TILING)
    u = tl.load(x + offsets, in_bounds, 0.0).to(tl.float32)
    b1, b2, live_count = _load_affine_and_live(table, live, channel, TILING)
    total = b1 + b2 * u  # propagates NaN, which `tl.maximum` may drop
    for slot in range(tl.max(live_count)):
        a, tau = _load_knot(table, channel, live_count, slot, TILING)
        total += a * tl.maximum(u - tau, 0.0)
    tl.store(y + offsets, total, in_bounds)


@triton.jit(do_not_specialize=["row_count", "plane_rows", "program_count"])
def backward(
    x,
    grad,
    grad_x,
    partial_sums,
    table,
    live,
    row_count,
    plane_rows,
    program_count,
    TILING: tl.constexpr,
):
    """Write grad_x = grad·ρ'(x) and the partial sums of the table's gradient.

    `partial_sums` has shape (program_count, 2 + 2K, C). Each of a group's `program_count` programs
    processes every `program_count`-th tile. It makes one pass over its tiles for every
    `MAX_SLOTS_PER_PASS` slots in use, and its threads reduce their sums only at the end of a pass.
    """
    group, program_index, channel = _locate_program(TILING)
    _, b2, live_count = _load_affine_and_live(table, live, channel, TILING)
    max_live = tl.max(live_count)
    partial_sums += (
        program_index * (FIRST_AMPLITUDE_ROW + 2 * TILING.slot_count) * TILING.channel_count
    )
    tile_count = tl.cdiv(row_count, TILING.depth * TILING.height)
    zero = tl.zeros((1, TILING.height, channel.shape[2]), tl.float32)
    SLOTS_PER_PASS: tl.constexpr = min(MAX_SLOTS_PER_PASS, TILING.slot_count)

    for first_slot in range(0, TILING.slot_count, SLOTS_PER_PASS):
        knots, knot_sums = (), ()
        for k in tl.static_range(SLOTS_PER_PASS):
            knots += (_load_knot(table, channel, live_count, first_slot + k, TILING),)
            knot_sums += ((zero, zero),)
        sum_b1, sum_b2 = zero, zero

        for tile in range(
            program_index,
            tl.where((first_slot == 0) | (first_slot < max_live), tile_count, 0),
            program_count,
        ):
            offsets, in_bounds = _compute_tile_offsets(group, tile, row_count, plane_rows, TILING)
            u = tl.load(x + offsets, in_bounds, 0.0).to(tl.float32)
            g = tl.load(grad + offsets, in_bounds, 0.0).to(tl.float32)
            total = b2 * g
            updated_sums = ()
            for k in tl.static_range(SLOTS_PER_PASS):
                a, tau = knots[k]
                sum_a, sum_masked_grad = knot_sums[k]
                if first_slot + k < max_live:
                    masked_grad = tl.where(u > tau, g, 0.0)
                    total += a * masked_grad
                    sum_a += _sum_in_thread(masked_grad * (u - tau), TILING)
                    sum_masked_grad += _sum_in_thread(masked_grad, TILING)
                updated_sums += ((sum_a, sum_masked_grad),)
            knot_sums = updated_sums
            if first_slot == 0:
                sum_b1 += _sum_in_thread(g, TILING)
                sum_b2 += _sum_in_thread(g * u, TILING)
                if TILING.slot_count > SLOTS_PER_PASS:
                    for slot in range(SLOTS_PER_PASS, max_live):
                        a, tau = _load_knot(table, channel, live_count, slot, TILING)
                        total += a * tl.where(u > tau, g, 0.0)
                tl.store(grad_x + offsets, total, in_bounds)

        _store_row(
            partial_sums, 0, channel, tl.sum(sum_b1, 1, keep_dims=True), first_slot == 0, TILING
        )
        _store_row(
            partial_sums, 1, channel, tl.sum(sum_b2, 1, keep_dims=True), first_slot == 0, TILING
        )
        for k in tl.static_range(SLOTS_PER_PASS):
            row = FIRST_AMPLITUDE_ROW + first_slot + k
            is_valid_slot, is_live = first_slot + k < TILING.slot_count, first_slot + k < live_count
            grad_a = tl.sum(knot_sums[k][0], 1, keep_dims=True)
            grad_tau = -knots[k][0] * tl.sum(knot_sums[k][1], 1, keep_dims=True)
            _store_row(
                partial_sums, row, channel, tl.where(is_live, grad_a, 0.0), is_valid_slot, TILING
            )
            row += TILING.slot_count
            _store_row(
                partial_sums, row, channel, tl.where(is_live, grad_tau, 0.0), is_valid_slot, TILING
            )
