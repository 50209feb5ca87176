"""Process-wide tuning for the processes that `dsn` starts. The library never applies it."""

import atexit
import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Reduce the overhead of garbage collection and of glibc's allocator in this process."""
    # Importing torch or MLflow creates a million long-lived objects. By default, Python would
    # scan them for reference cycles repeatedly, and once more at exit.
    gc.set_threshold(50_000)
    atexit.register(_prepare_final_collection)
    if platform.libc_ver()[0] == "glibc":
        # By default, each step's memory returns to the OS, which causes page faults in the next.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)


def _prepare_final_collection() -> None:
    """Skip the garbage collection at exit, unless Triton would report its objects as leaked."""
    if "triton" in sys.modules:  # torchvision and torch.export import it
        gc.unfreeze()
    else:
        gc.freeze()
