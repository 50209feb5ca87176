"""Starts local workers from a fork server, which imports torch once for all of them."""

import multiprocessing
import os
import signal
import sys
from multiprocessing.process import BaseProcess

from dsn_cli.sweeps.launch.submit import block_sigint
from dsn_cli.sweeps.launch.worker import Worker

# Windows cannot fork, and the system libraries of macOS do not support it.
_USES_FORK_SERVER = sys.platform == "linux"
_PRELOADED_MODULES = ["dsn_cli.sweeps.launch.fork_server_setup"]


def start_fork_server() -> None:
    """Start the server's imports in the background, unless it is running or is not supported."""
    if _USES_FORK_SERVER:
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(_PRELOADED_MODULES)
        with block_sigint():
            forkserver.ensure_running()


def start_worker_process(worker: Worker) -> BaseProcess:
    """Start a process that runs `worker`. This blocks until the server's imports are complete."""
    start_fork_server()
    context = multiprocessing.get_context("forkserver" if _USES_FORK_SERVER else "spawn")
    process = context.Process(target=_run_worker, args=(worker, dict(os.environ)))  # type: ignore[attr-defined]
    with block_sigint():
        process.start()
    return process


def _run_worker(worker: Worker, environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: worker.sweep.stop_marker.touch())
    if _USES_FORK_SERVER:
        os.environ.clear()  # the server's copy may be from an earlier sweep
        os.environ.update(environment)
        if worker.thread_count and "OMP_NUM_THREADS" not in environment:
            _limit_threads(worker.thread_count)
    worker()


def _limit_threads(thread_count: int) -> None:
    """Limit the libraries that the server has loaded, since they read `OMP_NUM_THREADS` once."""
    import torch
    from threadpoolctl import threadpool_limits

    threadpool_limits(thread_count)
    torch.set_num_threads(thread_count)
