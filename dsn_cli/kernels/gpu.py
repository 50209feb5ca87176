"""The spline op on a GPU: plans the launches of `gpu_kernels` and verifies each kernel once."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsn_cli.errors import DsnError
from dsn_cli.kernels import gpu_kernels, reference
from dsn_cli.kernels.memory import make_dense, match_layout
from dsn_cli.kernels.table import FIRST_AMPLITUDE, count_slots

_THREADS_PER_PROGRAM = 128  # Triton's default of four warps
_VALUES_PER_THREAD = 16
_VECTOR_BYTES = 16
_REGISTERS_PER_PROCESSOR = 65_536
# Half of the int32 range, because the offsets of a masked tile can exceed the tensor's size.
_INT32_SIZE_LIMIT = 2**30
_VERIFICATION_SIZE = 2**18
_ERROR_HINT = "Set DSN_TRITON=0 to use the slower torch implementation."


class Tiling(NamedTuple):
    """The compile-time constants of a kernel, which do not depend on the batch size.

    A tile has shape (depth, height, width). `gpu_kernels` defines rows and groups.
    """

    channel_count: int
    slot_count: int
    channels_last: bool
    group_count: int
    depth: int
    height: int
    width: int
    vector_size: int  # adjacent values that one thread loads
    index_dtype: Any  # the integer type of offsets

    def count_resident_programs(self) -> int:
        """Return how many backward programs fit in the registers of one multiprocessor."""
        return 3 if self.channels_last else 4


class LaunchPlan(NamedTuple):
    """The launch arguments for one input shape."""

    tiling: Tiling
    row_count: int  # per group
    plane_rows: int  # per sample and channel, with channels first
    tile_count: int  # per group
    program_count: int  # backward programs per group


def forward(x: Tensor, table: Tensor, live: Tensor) -> Tensor:
    """Return ρ(x), as `reference.forward` does.

    Raises:
        DsnError: if Triton cannot run, or the kernels fail their verification at first use.
    """
    if not _has_kernel(x, table, live):
        return reference.forward(x, table, live)
    x = make_dense(x)
    return _launch_forward(_get_plan(x, table), x, table, live)


def backward(grad: Tensor, x: Tensor, table: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `table`, as `reference.backward` does.

    Raises:
        DsnError: if Triton cannot run, or the kernels fail their verification at first use.
    """
    if not _has_kernel(x, table, live):
        return reference.backward(grad, x, table, live)
    x = make_dense(x)
    return _launch_backward(_get_plan(x, table), match_layout(grad, x), x, table, live)


def _has_kernel(x: Tensor, table: Tensor, live: Tensor) -> bool:
    """Return False for float64, and for mixed devices so that torch reports the mismatch."""
    return table.dtype == torch.float32 and x.device == table.device == live.device


def _launch_forward(plan: LaunchPlan, x: Tensor, table: Tensor, live: Tensor) -> Tensor:
    y = torch.empty_like(x)
    # Triton launches on the current device. Only the first grid axis can exceed 65,535.
    with torch.cuda.device_of(x):
        gpu_kernels.forward[(plan.tile_count * plan.tiling.group_count,)](
            x,
            y,
            table.contiguous(),
            live.contiguous(),
            plan.row_count,
            plan.plane_rows,
            plan.tiling,
        )
    return y


def _launch_backward(
    plan: LaunchPlan, grad: Tensor, x: Tensor, table: Tensor, live: Tensor
) -> tuple[Tensor, Tensor]:
    grad_x, partial_sums = torch.empty_like(x), table.new_empty(plan.program_count, *table.shape)
    tensors = (x, grad, grad_x, partial_sums, table.contiguous(), live.contiguous())
    register_limit = _REGISTERS_PER_PROCESSOR // (
        _THREADS_PER_PROGRAM * plan.tiling.count_resident_programs()
    )
    # Registers are allocated in multiples of 8.
    options = {} if torch.version.hip else {"maxnreg": register_limit // 8 * 8}
    with torch.cuda.device_of(x):
        gpu_kernels.backward[(plan.program_count * plan.tiling.group_count,)](
            *tensors, plan.row_count, plan.plane_rows, plan.program_count, plan.tiling, **options
        )
    return grad_x, partial_sums.sum(0)


def _get_plan(x: Tensor, table: Tensor) -> LaunchPlan:
    return _create_verified_plan(x.shape, x.is_contiguous(), count_slots(table), x.dtype, x.device)


@functools.lru_cache(maxsize=1024)
def _create_verified_plan(
    shape: torch.Size,
    is_contiguous: bool,
    slot_count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> LaunchPlan:
    channel_count, plane_size = shape[1], math.prod(shape[2:]) if is_contiguous else 1
    if plane_size == 1:
        width = min(triton.next_power_of_2(channel_count), 64)
        group_count, vector_size = triton.cdiv(channel_count, width), math.gcd(channel_count, 2)
    else:
        width = vector_size = math.gcd(plane_size, _VECTOR_BYTES // dtype.itemsize)
        group_count = channel_count
    max_size = max(shape.numel(), (FIRST_AMPLITUDE + 2 * slot_count) * channel_count)
    index_dtype = tl.int32 if max_size < _INT32_SIZE_LIMIT else tl.int64
    depth, height = _VALUES_PER_THREAD // vector_size, _THREADS_PER_PROGRAM * vector_size // width
    tiling = Tiling(
        channel_count,
        slot_count,
        plane_size == 1,
        group_count,
        depth,
        height,
        width,
        vector_size,
        index_dtype,
    )
    _verify_kernels(tiling, dtype, device)
    return _partition_work(
        tiling,
        shape.numel(),
        plane_size,
        tiling.count_resident_programs() * _count_multiprocessors(device),
    )


def _count_multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 2
    return torch.cuda.get_device_properties(device).multi_processor_count


def _partition_work(
    tiling: Tiling, value_count: int, plane_size: int, max_programs: int
) -> LaunchPlan:
    """Divide the tiles among `max_programs` backward programs, with at least one per group."""
    values_per_row = 1 if tiling.channels_last else tiling.width
    row_count = value_count // (tiling.channel_count * values_per_row)
    tile_count = triton.cdiv(row_count, tiling.depth * tiling.height)
    program_count = min(tile_count, max(max_programs // tiling.group_count, 1))
    return LaunchPlan(tiling, row_count, plane_size // values_per_row, tile_count, program_count)


@functools.cache
def _verify_kernels(tiling: Tiling, dtype: torch.dtype, device: torch.device) -> None:
    """Compare the kernels for `tiling` with the CPU reference on a small random input."""
    plane_size = 1 if tiling.channels_last else 3 * tiling.width
    # Up to three tiles, the last of them partial, divided between two programs.
    sample_count = tiling.depth * tiling.height * 5 // (2 if tiling.channels_last else 6)
    sample_count = max(
        min(sample_count, _VERIFICATION_SIZE // (tiling.channel_count * plane_size)), 2
    )
    generator = torch.Generator().manual_seed(0)  # preserves the global random state
    sample_normal = functools.partial(
        torch.randn, generator=generator, device="cpu", dtype=torch.float32
    )
    grad, x = (
        sample_normal(sample_count, tiling.channel_count, plane_size).to(dtype) for _ in range(2)
    )
    table = sample_normal(FIRST_AMPLITUDE + 2 * tiling.slot_count, tiling.channel_count)
    live = tiling.slot_count - torch.arange(tiling.channel_count, device="cpu").int() % (
        tiling.slot_count + 1
    )
    expected = (reference.forward(x, table, live), *reference.backward(grad, x, table, live))

    plan = _partition_work(tiling, x.numel(), plane_size, 2 * tiling.group_count)
    grad, *inputs = (tensor.to(device) for tensor in (grad, x, table, live))
    try:
        actual = (_launch_forward(plan, *inputs), *_launch_backward(plan, grad, *inputs))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton needs a C compiler and a supported GPU
        raise DsnError(f"Triton cannot run on {device}: {error}\n{_ERROR_HINT}") from error
    names = ("values", "input gradients", "coefficient gradients")
    for name, actual_value, expected_value in zip(names, actual, expected, strict=True):
        rtol = 2 * torch.finfo(expected_value.dtype).eps
        if not torch.allclose(
            actual_value.cpu(), expected_value, rtol, 1e-4 * expected_value.abs().max().item()
        ):
            raise DsnError(
                f"The spline kernel computes incorrect {name} on {device}. {_ERROR_HINT}"
            )
