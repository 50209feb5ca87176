"""A Triton kernel that computes the offsets of a tensor that is too large to allocate."""

import triton
import triton.language as tl

from dsn_cli.kernels.gpu_kernels import _compute_tile_offsets


@triton.jit(do_not_specialize=["tile", "row_count", "plane_rows"])
def store_last_offset(result, tile, row_count, plane_rows, TILING: tl.constexpr):
    """Write the largest in-bounds offset of `tile` in the last group to `result`."""
    offsets, in_bounds = _compute_tile_offsets(
        TILING.group_count - 1, tile.to(TILING.index_dtype), row_count, plane_rows, TILING
    )
    tl.store(result, tl.max(tl.where(in_bounds, offsets, 0)))
