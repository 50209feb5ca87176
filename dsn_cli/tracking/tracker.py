"""Syncs a run or a sweep to MLflow from a worker process.

Training therefore waits neither for MLflow's import nor for a slow or unreachable server, and only
one process writes to the store, regardless of the number and location of a sweep's jobs.
"""

import multiprocessing
import os
import shlex
import signal
import sys
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Self

from dsn_cli.errors import DsnError
from dsn_cli.startup import tune_process

_SYNC_INTERVAL_SECONDS, _RETRY_INTERVAL_SECONDS = 1.0, 10.0


def _initialize_worker() -> None:
    tune_process()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it must still mark the run as KILLED

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _open_experiment(uri: str, experiment: str) -> str:
    from dsn_cli.tracking.client import get_or_create_experiment  # only the worker imports MLflow

    return get_or_create_experiment(uri, experiment)


def _sync_directory(uri: str, path: Path) -> None:
    from dsn_cli.tracking.sync import sync_directory

    sync_directory(uri, path)


class Tracker:
    """Context manager that owns the sync worker process.

    The constructor starts opening the store `uri` and its `experiment` in the background. Exiting
    the context performs a final sync.
    """

    def __init__(self, uri: str, experiment: str) -> None:
        self._uri, self._stop_event = uri, threading.Event()
        self._sync_thread: threading.Thread | None = None
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _initialize_worker)
        previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the worker inherits it
        existing_children = set(multiprocessing.active_children())
        self._experiment_future = self._pool.submit(_open_experiment, uri, experiment)
        self._workers = set(multiprocessing.active_children()) - existing_children
        signal.signal(signal.SIGINT, previous_handler)

    def wait_until_open(self) -> None:
        """Block until the experiment is open. Raise `DsnError` if the store is unusable."""
        self._experiment_future.result()

    def start_sync(self, path: Path) -> None:
        """Sync the run or sweep at `path` periodically until the context exits."""
        self._sync_thread = threading.Thread(
            target=self._sync_periodically, args=(path,), daemon=True
        )
        self._sync_thread.start()

    def _sync_periodically(self, path: Path) -> None:
        has_warned = False
        while True:
            is_final_sync, delay_seconds = self._stop_event.is_set(), _SYNC_INTERVAL_SECONDS
            try:
                self._pool.submit(_sync_directory, self._uri, path.absolute()).result()
            except (DsnError, OSError, BrokenExecutor) as error:
                if is_final_sync:
                    remedy = f"Complete the upload later with: dsn sync {shlex.quote(str(path))}"
                    print(f"{error}\n{remedy}", file=sys.stderr)
                elif not has_warned:
                    print(f"{error}\nTraining continues.", file=sys.stderr)
                has_warned, delay_seconds = True, _RETRY_INTERVAL_SECONDS
            if is_final_sync:
                return
            self._stop_event.wait(delay_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        try:
            if self._sync_thread is not None:
                self._sync_thread.join()
        except KeyboardInterrupt:  # the user has canceled the final sync
            for worker in self._workers:
                worker.kill()
            raise
        self._pool.shutdown()
