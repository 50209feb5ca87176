"""The worker that every launcher starts, which runs a sweep's pending jobs sequentially."""

import gc
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from dsn_cli.runs.directory import DirectoryLockedError, RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.startup import tune_process

if TYPE_CHECKING:
    from dsn_cli.data.raw import RawData

_POLL_SECONDS = 0.2
_ORPHAN_GRACE_SECONDS = 5  # time for a final checkpoint after the parent process has died


@dataclass(frozen=True)
class Worker:
    """Runs the jobs of a queue that other workers may share. The first to lock a job runs it.

    Attributes:
        sweep: The sweep directory, which is polled for the stop marker.
        queue: The run directories of the jobs, in execution order.
        thread_count: CPU threads per job, or None for torch's default.
        gpu_index: The GPU for jobs with `device=auto` or `cuda`, or None to let each job select.
        environment: Environment variables to set in the worker process. None unsets a variable.
        parent_lock_path: A file that the sweep's process keeps locked while it is alive.
    """

    sweep: SweepDirectory
    queue: list[RunDirectory]
    thread_count: int | None = None
    gpu_index: int | None = None
    environment: dict[str, str | None] = field(default_factory=dict)
    parent_lock_path: Path | None = None

    def __call__(self) -> None:
        """Configure the worker process and run its jobs. This is the process's entry point."""
        tune_process()
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        orphan_event = threading.Event()
        if self.parent_lock_path is not None:
            threading.Thread(
                target=_exit_with_parent, args=(self.parent_lock_path, orphan_event), daemon=True
            ).start()
        self.run_jobs(orphan_event.is_set)

    def checkpoint(self) -> Any:
        """Return the submission that submitit requeues after a preemption."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)

    def run_jobs(self, is_orphan: Callable[[], bool] = lambda: False) -> None:
        """Run each unlocked, pending job until the sweep stops or `is_orphan()` returns True."""
        last_poll_time, is_stopped, cache = 0.0, False, dict[str, "RawData"]()

        def should_stop() -> bool:
            nonlocal last_poll_time, is_stopped
            if not is_stopped and time.monotonic() - last_poll_time > _POLL_SECONDS:
                last_poll_time, is_stopped = time.monotonic(), self.sweep.stop_marker.exists()
            return is_stopped or is_orphan()

        for run in self.queue:
            if self.sweep.stop_marker.exists() or should_stop():
                break
            try:
                with run.acquire_lock(timeout_seconds=0):
                    if run.read_summary() is None:
                        self._train_run(run, should_stop, cache)
                        gc.collect()  # a job's figures contain reference cycles
                        gc.freeze()  # later collections skip the imported modules' objects
            except DirectoryLockedError:
                continue

    def _train_run(
        self, run: RunDirectory, should_stop: Callable[[], bool], cache: dict[str, RawData]
    ) -> None:
        run.started_marker.write_text(str(os.getpid()))
        import torch

        from dsn_cli.data.sources.registry import create_read_options
        from dsn_cli.runs.job import Job, record_failure
        from dsn_cli.runs.stored_data import load_run_raw_data
        from dsn_cli.sweeps.search.trials import assign_trial_values

        try:
            assign_trial_values(self.sweep, run)
            config = run.read_config()
            if (source_key := create_read_options(config).model_dump_json()) not in cache:
                cache.clear()
                cache[source_key] = load_run_raw_data(config, run)
            uses_assigned_gpu = self.gpu_index is not None and config.device in ("auto", "cuda")
            device = f"cuda:{self.gpu_index}" if uses_assigned_gpu else None
            job = Job(
                config, cache[source_key], self.thread_count or torch.get_num_threads(), device, run
            )
            job.attach_run(run)
        except Exception as error:
            record_failure(run, error)
        else:
            job.execute_run(run, should_stop, with_pdf=False)
        run.started_marker.unlink()


def _exit_with_parent(parent_lock_path: Path, orphan_event: threading.Event) -> None:
    """Wait until the parent's lock is released, then request a stop and exit after a delay."""
    with FileLock(parent_lock_path).acquire(poll_interval=_POLL_SECONDS):
        orphan_event.set()
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)


def fail_orphaned_job(run: RunDirectory, cause: str) -> bool:
    """Mark a job whose worker has ended as failed with `cause`, unless it has a summary.

    Returns:
        False if a process still holds the job's lock, in which case nothing is changed.
    """
    try:
        with run.acquire_lock(timeout_seconds=0):
            if run.read_summary() is None:
                run.write_summary("failed", {}, error=f"Its process died or did not start. {cause}")
            run.started_marker.unlink(missing_ok=True)
    except DirectoryLockedError:
        return False
    return True
