"""The sweep directory: the sweep's record, and one run directory for each job."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from dsn_cli.config.migrations import restore_config
from dsn_cli.errors import DsnError
from dsn_cli.files import write_json
from dsn_cli.runs.directory import RecordDirectory, RunDirectory


class SweepDirectory(RecordDirectory):
    """The directory of a sweep or a search."""

    RECORD = "sweep.json"

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open an existing sweep. Raise `DsnError` if `path` is not a sweep."""
        path = Path(path).expanduser()
        if not (path / cls.RECORD).exists():
            raise DsnError(
                f"{path} is not a sweep. Pass the directory that `dsn train -m` printed."
            )
        return cls(path)

    @classmethod
    def find_parent_sweep(cls, run: RunDirectory) -> Self | None:
        """Return the sweep that has `run` as a job, or None."""
        path = run.path.resolve()
        sweeps = (cls(parent) for parent in path.parents if (parent / cls.RECORD).exists())
        return next((sweep for sweep in sweeps if RunDirectory(path) in sweep.list_jobs()), None)

    def list_jobs(self) -> list[RunDirectory]:
        """Return the directories of all jobs in the record. They need not exist yet."""
        return [self.get_job(name) for name in self.read_record()["jobs"]]

    def get_job(self, name: str | Path) -> RunDirectory:
        """Return the job directory at the relative path `name`, which must be inside the sweep."""
        if not (path := Path(name)).parts or path.anchor or ".." in path.parts:
            raise DsnError(f"The job {name} is not inside {self.path}. See hydra.sweep.subdir.")
        return RunDirectory(self.path / name)

    def create_job_directories(self) -> None:
        """Create the directories of the record's planned jobs. The caller holds the lock.

        The record keeps each job's config until all directories exist, so that a killed process
        loses no job.
        """
        record = self.read_record()
        for name, planned_job in record.pop("planned", {}).items():
            run, config = self.get_job(name), restore_config(planned_job.pop("config"))
            if not (run.path / run.RECORD).exists():
                RunDirectory.create(run.path, config, **planned_job)
            elif not (run.path / "config.yaml").exists():
                run.write_config(config)
        write_json(self.path / self.RECORD, record)

    def reopen(self) -> Path | None:
        """Mark the sweep as unfinished, and return where its report was moved to, if it had one.

        All other files belong to a job or to the user. The caller holds the lock.
        """
        if ended := (self.read_summary() or {}).get("ended"):
            paused_seconds = self.read_record().get("paused_seconds", 0) + time.time() - ended
            self.update_record(paused_seconds=paused_seconds)
        (self.path / "summary.json").unlink(missing_ok=True)
        if not (report_directory := self.path / "report").exists():
            return None
        archive = self.create_archive_directory()
        return report_directory.rename(archive / report_directory.name)

    @property
    def stop_marker(self) -> Path:
        """The file whose existence tells the jobs on all machines to checkpoint and stop."""
        return self.path / ".stop"

    @property
    def queue_path(self) -> Path:
        """The file with each job's Slurm id. It exists while jobs may be in the queue."""
        return self.path / ".queued.json"


def select_pending_jobs(jobs: Iterable[RunDirectory]) -> list[RunDirectory]:
    """Return the jobs that have no summary yet."""
    return [job for job in jobs if job.read_summary() is None]


def open_run_or_sweep(path: str | Path) -> RunDirectory | SweepDirectory:
    """Open `path` as a sweep if it contains `sweep.json`, and otherwise as a run."""
    is_sweep = (Path(path).expanduser() / SweepDirectory.RECORD).exists()
    return SweepDirectory.open(path) if is_sweep else RunDirectory.open(path)
