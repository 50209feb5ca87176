"""Compilation, disk caching and multithreaded launch of Numba kernels."""

import functools
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import torch
from numba.extending import register_jitable

from dsn_cli.kernels.table import count_slots, split_table

Kernel = Callable[..., Any]

# Numba's cache checks only the file that defines a kernel, so it misses edits to the callees.
_SHARED_FILES = ("cpu.py", "jit.py", "simd.py", "update.py", "table.py", "slopes.py")
_SOURCE_CHECKSUM = zlib.crc32(
    b"".join((Path(__file__).parent / name).read_bytes() for name in _SHARED_FILES)
)

# The flags that let a loop vectorize its reductions without assuming that no value is NaN.
FASTMATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}

# With fewer values per thread, waking a thread takes more time than it saves.
_MIN_VALUES_PER_THREAD = 32_768
# Numba's workqueue layer aborts the process if two Python threads use its pool at once.
_POOL_LOCK = threading.Lock()

register_jitable(split_table)
register_jitable(count_slots)


def jit(**options: Any) -> Callable[[Kernel], Kernel]:
    """Return a `numba.njit` decorator with IEEE division and, if it is writable, the disk cache."""

    def compile_lazily(function: Kernel) -> Kernel:
        function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"  # becomes part of the cache file name
        kernel = numba.njit(error_model="numpy", **options)(function)
        # Numba has no public check for a writable cache directory, and no narrower exception.
        with suppress(RuntimeError):
            kernel.enable_caching()
        return kernel

    return compile_lazily


def create_launcher(
    serial_kernel: Kernel, parallel_kernel: Kernel, *serial_arguments: Any
) -> Kernel:
    """Return `launch(value_count, *arguments)`, which selects a kernel by the input size.

    Small inputs use `serial_kernel`, so they never wait for a parallel loop to compile.

    Args:
        serial_kernel: called with `arguments` followed by `serial_arguments`.
        parallel_kernel: called with `arguments` followed by a thread count, which is at most
            `torch.get_num_threads()`.
    """

    def launch(value_count: int, *arguments: Any) -> Any:
        if (
            value_count < 2 * _MIN_VALUES_PER_THREAD
            or (max_threads := torch.get_num_threads()) == 1
        ):
            return serial_kernel(*arguments, *serial_arguments)
        with _POOL_LOCK:
            _resize_thread_pool(max_threads, threading.get_ident())
            return parallel_kernel(
                *arguments, min(max_threads, value_count // _MIN_VALUES_PER_THREAD)
            )

    return launch


@functools.lru_cache(maxsize=1)
def _resize_thread_pool(thread_count: int, caller_id: int) -> None:
    """Match Numba's thread count to torch's, since a mismatch resizes their shared OpenMP pool.

    The setting is thread-local, so `caller_id` is part of the cache key.
    """
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(thread_count)  # starting Numba's pool resets this setting
