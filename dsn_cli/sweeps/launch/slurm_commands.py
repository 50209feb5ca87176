"""Wrappers of Slurm's client commands. They query the controller and need no accounting."""

import os
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

# In any other state, such as SUSPENDED, REQUEUED or COMPLETING, the job may still run.
TERMINAL_STATES = frozenset(
    {
        "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
        "PREEMPTED", "TIMEOUT",
    }
)  # fmt: skip
_COMMAND_TIMEOUT_SECONDS = 60


class SlurmCommandError(Exception):
    """A client command failed or timed out, which does not imply that any job failed."""


@dataclass(frozen=True)
class JobStatus:
    """The state, preemption flag and deadline of a Slurm job, as reported by `squeue`."""

    state: str
    is_preempted: bool
    end_time: int | None  # Unix time at which the time limit expires; None without a limit


def query_job_states(clusters: str | None) -> dict[str, str]:
    """Return the state of each of the user's jobs and array tasks by ID, in one request.

    The request names no job, because `squeue --jobs` fails on an ID that the controller has purged.
    `clusters` is the value of sbatch's `--clusters`, if any.
    """
    output = _run_squeue(f"--user={os.getuid()}", "--format=%i|%T", clusters=clusters)
    rows = (line.partition("|") for line in output.splitlines())
    return {job_id: state for job_id, _, state in rows}


def query_job_status(job_id: str) -> JobStatus:
    """Return the status of one job, or of an array task given as `ARRAY_INDEX`."""
    output = _run_squeue(f"--jobs={job_id}", "--Format=State,PreemptTime,EndTime")
    match output.split():
        case [state, preempt_time, end_time]:
            end_seconds = int(end_time) if end_time.isdigit() else None
            return JobStatus(state, preempt_time.isdigit(), end_seconds)
    raise SlurmCommandError(f"squeue printed {output!r} for job {job_id}.")


def cancel_jobs(job_ids: Iterable[str], clusters: str | None) -> None:
    """Cancel jobs and array tasks, with one request for each array."""
    task_indices = defaultdict[str, list[str]](list)
    for job_id in job_ids:
        array_id, _, task_index = job_id.partition("_")
        task_indices[array_id].append(task_index)
    arguments = [
        f"{array_id}_[{','.join(indices)}]" if any(indices) else array_id
        for array_id, indices in task_indices.items()
    ]
    _run_command("scancel", "--quiet", *arguments, clusters=clusters)


def requeue_job(job_id: str) -> None:
    """Return a running job to the queue."""
    _run_command("scontrol", "requeue", job_id)


def _run_squeue(*arguments: str, clusters: str | None = None) -> str:
    options = ("--noheader", "--array", "--all", "--states=all")
    return _run_command("squeue", *options, *arguments, clusters=clusters)


def _run_command(*arguments: str, clusters: str | None = None) -> str:
    """Return the standard output. Raises `SlurmCommandError`."""
    # A default filter in the user's environment, such as SQUEUE_PARTITION, would hide jobs.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    environment["SLURM_TIME_FORMAT"] = "%s"
    if clusters:
        environment["SLURM_CLUSTERS"] = clusters
    try:
        process = subprocess.run(
            arguments,
            env=environment,
            capture_output=True,
            text=True,
            timeout=_COMMAND_TIMEOUT_SECONDS,
            process_group=0,  # Ctrl-C must not interrupt it
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmCommandError(f"{arguments[0]} failed: {type(error).__name__}") from error
    if process.returncode:
        raise SlurmCommandError(f"{arguments[0]} failed: {' '.join(process.stderr.split())[:300]}")
    return process.stdout
