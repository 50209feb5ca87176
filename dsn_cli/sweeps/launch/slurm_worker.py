"""The worker of a Slurm job, which requeues itself on preemption or at its time limit."""

import os
import signal
import sys
import time
from dataclasses import dataclass

from submitit import JobEnvironment

from dsn_cli.files import write_text
from dsn_cli.sweeps.launch.slurm_commands import SlurmCommandError, query_job_status, requeue_job
from dsn_cli.sweeps.launch.worker import Worker

# sbatch's --signal may arrive this much earlier than requested.
_SIGNAL_TOLERANCE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class SlurmWorker(Worker):
    """A worker that trains the single run in its queue.

    It replaces submitit's signal handlers, which infer the cause of a signal from the elapsed time
    and therefore misclassify a late preemption as a timeout.
    """

    signal_delay_seconds: int  # how long before the time limit Slurm sends its warning signal
    max_timeout_count: int  # the number of requeues at the time limit; preemptions do not count

    def __call__(self) -> None:
        for signal_number in (signal.SIGTERM, signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]):
            signal.signal(signal_number, self.handle_signal)
        super().__call__()

    def handle_signal(self, signal_number: int, _frame: object) -> None:
        """Exit if Slurm is ending the job, after a requeue if one is due; otherwise keep training.

        The exit is immediate, since compiled code can suppress an exception. The run resumes from
        its last checkpoint.
        """
        if self.sweep.stop_marker.exists() or self.queue[0].read_summary() is not None:
            return  # the process is about to end
        job_id = JobEnvironment().job_id
        try:
            status = query_job_status(job_id)
            if status.is_preempted:
                requeue_job(job_id)
            elif status.state == "RUNNING":
                if signal_number == signal.SIGTERM:
                    return
                if not self._is_near_time_limit(status.end_time) or self._record_timeout():
                    requeue_job(job_id)
        except SlurmCommandError as error:
            os.write(sys.stderr.fileno(), f"dsn: {error}\n".encode())  # print is not reentrant
            return
        os._exit(1)

    def _is_near_time_limit(self, end_time: int | None) -> bool:
        warning_seconds = self.signal_delay_seconds + _SIGNAL_TOLERANCE_SECONDS
        return end_time is not None and end_time - time.time() <= warning_seconds

    def _record_timeout(self) -> bool:
        """Count a timeout. Return whether a requeue is allowed, and fail the run if it is not."""
        counter_path = JobEnvironment().paths.folder / "timeout_count"
        timeout_count = 1 + (int(counter_path.read_text()) if counter_path.exists() else 0)
        write_text(counter_path, str(timeout_count))
        if timeout_count <= self.max_timeout_count:
            return True
        message = (
            "The job reached Slurm's time limit. Increase hydra.launcher.timeout_min, or "
            f"hydra.launcher.max_num_timeout, which is {self.max_timeout_count}."
        )
        self.queue[0].write_summary("failed", {}, error=message)
        self.queue[0].started_marker.unlink(missing_ok=True)
        return False
