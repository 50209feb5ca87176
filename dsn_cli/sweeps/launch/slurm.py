"""Slurm launcher, which submits a sweep's jobs as array tasks and monitors them until they end."""

import math
import os
import sys
import time

from submitit.core.utils import JobPaths

from dsn_cli import trust
from dsn_cli.files import read_json, write_json
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.launch.settings import LauncherSettings
from dsn_cli.sweeps.launch.slurm_commands import (
    TERMINAL_STATES,
    SlurmCommandError,
    cancel_jobs,
    query_job_states,
)
from dsn_cli.sweeps.launch.slurm_worker import SlurmWorker
from dsn_cli.sweeps.launch.submit import get_log_directory, submit_workers
from dsn_cli.sweeps.launch.worker import fail_orphaned_job

_FILE_POLL_SECONDS = 0.5
# The interval between queries is a tenth of the elapsed time, within these bounds.
_MIN_QUERY_SECONDS, _MAX_QUERY_SECONDS = 2.0, 30.0
_MAX_ARRAY_SIZE = 1000  # Slurm's MaxArraySize is 1,001 unless the site changes it


def run_on_slurm(
    sweep: SweepDirectory, runs: list[RunDirectory], settings: LauncherSettings
) -> None:
    """Submit the `runs` that are not already queued in Slurm, and return when all have ended."""
    monitor = _JobMonitor(sweep, settings)
    if not monitor.adopt_queued_jobs(runs):
        return
    new_runs = [run for run in runs if run not in monitor.job_ids]
    array_count = math.ceil(len(new_runs) / _MAX_ARRAY_SIZE)
    for index in range(array_count):
        if sweep.stop_marker.exists():
            break
        start, end = (i * len(new_runs) // array_count for i in (index, index + 1))
        parallelism_limit = {
            "array_parallelism": max(settings["array_parallelism"] // array_count, 1)
        }
        monitor.job_ids |= _submit_array(sweep, new_runs[start:end], settings | parallelism_limit)
        write_json(
            sweep.queue_path, {str(run.path): job_id for run, job_id in monitor.job_ids.items()}
        )
    monitor.wait_for_jobs()


def _submit_array(
    sweep: SweepDirectory, runs: list[RunDirectory], settings: LauncherSettings
) -> dict[RunDirectory, str]:
    """Return each run's job ID. If sbatch rejects the array, mark the runs as failed."""
    workers = [
        SlurmWorker(
            sweep,
            [run],
            # A cluster may be configured to export no environment variables.
            environment={trust.TRUST_VARIABLE: os.environ.get(trust.TRUST_VARIABLE)},
            signal_delay_seconds=settings["signal_delay_s"],
            max_timeout_count=settings["max_num_timeout"],
        )
        for run in runs
    ]
    try:
        return {
            run: job.job_id
            for run, job in zip(runs, submit_workers(workers, settings), strict=True)
        }
    except (RuntimeError, OSError) as error:
        for run in runs:
            fail_orphaned_job(run, " ".join(str(error).split())[:300])
        return {}


class _JobMonitor:
    """Tracks submitted jobs until they end.

    A job normally writes a summary to its run directory. `squeue` detects those that ended without.
    """

    def __init__(self, sweep: SweepDirectory, settings: LauncherSettings) -> None:
        self.job_ids: dict[RunDirectory, str] = {}  # of the jobs that have not ended
        self._sweep = sweep
        options = settings["additional_parameters"]
        self._clusters = options.get("clusters", os.environ.get("SBATCH_CLUSTERS"))
        self._states: dict[str, str] = {}  # by job ID, from the last successful query
        self._terminal_states: dict[str, str] = {}  # by job ID, awaiting confirmation
        self._start_time = self._next_query_time = time.monotonic()
        self._has_warned = False

    def adopt_queued_jobs(self, runs: list[RunDirectory]) -> bool:
        """Monitor the jobs that a killed `dsn` process submitted and Slurm may still run.

        The queue file is keyed by absolute path, so a copy of the sweep adopts no jobs.

        Returns:
            False if the sweep was stopped before the controller responded.
        """
        record = read_json(self._sweep.queue_path) if self._sweep.queue_path.exists() else {}
        job_ids = {run: record[str(run.path)] for run in runs if str(run.path) in record}
        while job_ids and not self._refresh_states():
            if self._sweep.stop_marker.exists():
                return False
            time.sleep(_FILE_POLL_SECONDS)
        self.job_ids = {
            run: job_id for run, job_id in job_ids.items() if not self._get_terminal_state(job_id)
        }
        return True

    def wait_for_jobs(self) -> None:
        """Block until all jobs have ended. If the sweep is stopped, cancel the idle jobs."""
        is_stopping, is_queue_empty = False, True
        while self.job_ids:
            time.sleep(_FILE_POLL_SECONDS)
            if not is_stopping and self._sweep.stop_marker.exists():
                is_stopping = True
                self._start_time = self._next_query_time = time.monotonic()
            has_new_states = self._refresh_states()
            for run in list(self.job_ids):
                if run.read_summary() is not None and not run.started_marker.exists():
                    del self.job_ids[run]
            if is_stopping:
                is_queue_empty &= self._cancel_idle_jobs()
            elif has_new_states:
                self._fail_terminated_jobs()
        if is_queue_empty:
            self._sweep.queue_path.unlink(missing_ok=True)

    def _refresh_states(self) -> bool:
        """Query the controller if the interval has elapsed. Return whether states were updated."""
        if time.monotonic() < self._next_query_time:
            return False
        try:
            self._states = query_job_states(self._clusters)
        except SlurmCommandError as error:
            if not self._has_warned:
                print(f"dsn: {error}. The jobs continue, and dsn will retry.", file=sys.stderr)
            self._has_warned = True
            return False
        finally:
            now = time.monotonic()
            interval = min(
                max((now - self._start_time) / 10, _MIN_QUERY_SECONDS), _MAX_QUERY_SECONDS
            )
            self._next_query_time = now + interval
        return True

    def _get_terminal_state(self, job_id: str) -> str | None:
        """Return the job's terminal state, or None if it may still run."""
        if job_id not in self._states:  # a canceled array task that never started has no record
            return "CANCELLED or no longer known to the controller"
        return self._states[job_id] if self._states[job_id] in TERMINAL_STATES else None

    def _fail_terminated_jobs(self) -> None:
        """Fail the jobs that are terminal in two consecutive queries; a requeue can follow one."""
        previous_states, self._terminal_states = self._terminal_states, {}
        for run, job_id in list(self.job_ids.items()):
            if (state := self._get_terminal_state(job_id)) is None:
                continue
            self._terminal_states[job_id] = state = previous_states.get(job_id, state)
            log_directory = JobPaths(get_log_directory(self._sweep), job_id).folder
            cause = f"Slurm job {job_id} is {state}; its log is in {log_directory}."
            if job_id in previous_states and fail_orphaned_job(run, cause):
                del self.job_ids[run]

    def _cancel_idle_jobs(self) -> bool:
        """Cancel the jobs that are not training; the others see the stop marker and checkpoint.

        Returns False if `scancel` failed.
        """
        idle_runs = [
            run
            for run, job_id in self.job_ids.items()
            if not run.started_marker.exists() or self._states.get(job_id) != "RUNNING"
        ]
        try:
            if idle_runs:
                cancel_jobs([self.job_ids.pop(run) for run in idle_runs], self._clusters)
        except SlurmCommandError as error:
            print(f"dsn: {error}. `dsn resume` reattaches to the queued jobs.", file=sys.stderr)
            return False
        return True
