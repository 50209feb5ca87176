"""The run directory: a run's complete, relocatable record. `docs/runs.md` lists its files."""

import csv
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import yaml
from filelock import FileLock, Timeout

from dsn_cli.config import Config
from dsn_cli.config.migrations import restore_config
from dsn_cli.errors import DsnError
from dsn_cli.files import check_format, read_json, write_json, write_text
from dsn_cli.formatting import quote_path
from dsn_cli.runs.contents import ARCHIVE_DIRECTORY, Role, list_entry_names

if TYPE_CHECKING:
    from dsn_cli.networks.network import Network

FORMAT = 1
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # libyaml is ten times faster


class DirectoryLockedError(DsnError):
    """Another process holds the lock of a run or sweep directory."""


@dataclass(frozen=True)
class RecordDirectory:
    """Base class of run and sweep directories.

    Attributes:
        RECORD: the name of the JSON file that identifies the directory, set by each subclass.
    """

    path: Path
    RECORD = ""

    def read_record(self) -> dict[str, Any]:
        """Return the content of the `RECORD` file, after checking its format version."""
        record = read_json(self.path / self.RECORD)
        check_format(record, FORMAT, self.path / self.RECORD)
        return record

    def initialize_record(self, record: dict[str, Any]) -> None:
        """Create the directory and write `record`. Raise `DsnError` if it is in use."""
        self.check_unused()
        self.path.mkdir(parents=True, exist_ok=True)
        with self.acquire_lock():
            self.check_unused()
            write_json(
                self.path / self.RECORD, {"format": FORMAT, "created": time.time(), **record}
            )

    def update_record(self, **extra_fields: Any) -> None:
        """Add or replace `extra_fields` in the `RECORD` file."""
        write_json(self.path / self.RECORD, self.read_record() | extra_fields)

    def check_unused(self) -> None:
        """Raise `DsnError` if the directory contains a run, a sweep or files of their names."""
        if any((self.path / name).exists() for name in list_entry_names(Role.MARKS_IN_USE)):
            raise DsnError(
                f"{self.path} already holds a run, a sweep or files of the same names. Choose "
                f"another directory, or continue it with `dsn resume {quote_path(self.path)}`."
            )

    @contextmanager
    def acquire_lock(self, timeout_seconds: float = 2) -> Iterator[None]:
        """Hold the directory's inter-process lock for the duration of the block.

        Raises:
            DirectoryLockedError: if the lock is not acquired within `timeout_seconds`.
        """
        try:
            lock = FileLock(self.path / ".lock", timeout=timeout_seconds).acquire()
        except Timeout:
            raise DirectoryLockedError(
                f"Another process is working in {self.path}. Wait for it."
            ) from None
        with lock:
            yield

    def read_summary(self) -> dict[str, Any] | None:
        """Return the content of `summary.json`, or None while running and after SIGKILL."""
        try:
            return read_json(self.path / "summary.json")
        except FileNotFoundError:
            return None

    def read_status(self) -> str:
        """Return "finished", "failed", "interrupted", or "unfinished" without a summary."""
        return (self.read_summary() or {"status": "unfinished"})["status"]

    def write_summary(self, status: str, metrics: dict[str, float], **extra_fields: Any) -> None:
        """Write `summary.json` with the end time and the MLflow run id."""
        summary = {"status": status, "mlflow_run_id": self.read_sync_state().get("run_id")}
        write_json(
            self.path / "summary.json",
            {**summary, "ended": time.time(), "metrics": metrics, **extra_fields},
        )

    def create_archive_directory(self) -> Path:
        """Create and return `earlier/N`, with the first unused N. The caller holds the lock."""
        candidates = (self.path / ARCHIVE_DIRECTORY / str(number) for number in itertools.count(1))
        archive_directory = next(path for path in candidates if not path.exists())
        archive_directory.mkdir(parents=True)
        return archive_directory

    def read_sync_state(self) -> dict[str, Any]:
        """Return the content of `mlflow.json` (run id, store, last synced epoch), or `{}`."""
        path = self.path / "mlflow.json"
        return read_json(path) if path.exists() else {}

    def write_sync_state(self, state: dict[str, Any]) -> None:
        """Replace `mlflow.json` with `state`."""
        write_json(self.path / "mlflow.json", state)


class RunDirectory(RecordDirectory):
    """The directory of one run."""

    RECORD = "run.json"

    @classmethod
    def create(
        cls, path: Path, config: Config, name: str, overrides: list[str], **extra_fields: Any
    ) -> Self:
        """Create a run at `path`, and write its `run.json` and `config.yaml`."""
        run = cls(path)
        run.initialize_record({"name": name, "overrides": overrides, **extra_fields})
        run.write_config(config)
        return run

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Open an existing run. Raise `DsnError` if `path` is a sweep or is not a run."""
        path = Path(path).expanduser()
        if (path / "sweep.json").exists():
            raise DsnError(f"{path} is a sweep. Name one of its runs, such as {path / '0'}.")
        if not (path / cls.RECORD).exists():
            raise DsnError(f"{path} is not a run. Pass the directory that `dsn train` printed.")
        run = cls(path)
        run.read_record()
        return run

    @property
    def started_marker(self) -> Path:
        """The file with a sweep job's process id. It remains only if the process is killed."""
        return self.path / ".started"

    def reopen(self) -> Path | None:
        """Mark the run as unfinished, and remove its derived files. The caller holds the lock.

        Returns:
            The subdirectory that an earlier model's files were moved to, if there were any.
        """
        archive_directory = self._archive_model()
        (self.path / "summary.json").unlink(missing_ok=True)
        for path in (self.path / name for name in list_entry_names(Role.DERIVED)):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        return archive_directory

    def _archive_model(self) -> Path | None:
        """Move the model and its derived files to `earlier/N`, which becomes a separate run."""
        if not any((self.path / name).exists() for name in list_entry_names(Role.PRESERVED)):
            return None
        archive_directory = self.create_archive_directory()
        if self.read_status() == "finished":  # otherwise the records describe later epochs
            skipped_names = {*list_entry_names(Role.DERIVED), "mlflow.json"}
            for name in set(list_entry_names(Role.RECORD)) - skipped_names:
                if (self.path / name).exists():
                    shutil.copy2(self.path / name, archive_directory)
        for name in list_entry_names(Role.DERIVED):
            if os.path.lexists(self.path / name):
                (self.path / name).rename(archive_directory / name)
        return archive_directory

    def list_earlier_models(self) -> list[Path]:
        """Return the model files from before the run was given more epochs, oldest first."""
        paths = (
            *self.path.glob(f"{ARCHIVE_DIRECTORY}/*/*model.pt"),
            *self.path.glob("earlier_model.pt"),
        )
        return sorted(paths, key=lambda path: path.stat().st_mtime)

    def read_config(self) -> Config:
        """Read `config.yaml`, and migrate it if an earlier release wrote it."""
        path = self.path / "config.yaml"
        try:
            return restore_config(yaml.load(path.read_bytes(), _YAML_LOADER))
        except (yaml.YAMLError, DsnError) as error:
            raise DsnError(f"{path} is damaged. Restore it from a copy.\n{error}") from error

    def write_config(self, config: Config) -> None:
        """Replace `config.yaml` with `config`."""
        text = yaml.safe_dump(config.as_dict(), sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def read_rows(self, name: str) -> list[dict[str, float]]:
        """Read the file `name`, `metrics.csv` or `knots.csv`, omitting its empty cells.

        A missing file has no rows.
        """
        if not (self.path / name).exists():
            return []
        with (self.path / name).open(newline="") as file:
            return [
                {column: float(cell) for column, cell in row.items() if cell}
                for row in csv.DictReader(file)
            ]

    def get_model_path(self) -> Path:
        """Return the path of `model.pt`.

        Raises:
            DsnError: unless the run is finished. A model in an unfinished run is of fewer epochs.
        """
        if self.read_status() == "finished" and (self.path / "model.pt").exists():
            return self.path / "model.pt"
        message = (
            f"{self.path} has no trained model: the run is {self.read_status()}. "
            f"Finish it with `dsn resume {quote_path(self.path)}`."
        )
        if earlier_paths := [*self.list_earlier_models(), *self.path.glob("model.pt")]:
            message += f" dsn_cli.load opens the earlier model, {earlier_paths[-1]}."
        raise DsnError(message)

    def get_model_stamp(self) -> tuple[int, int]:
        """Return the inode and the modification time, which identify the current `model.pt`.

        Call this before loading the model, and pass the result to `lock_model`.
        """
        file_stat = self.get_model_path().stat()
        return file_stat.st_ino, file_stat.st_mtime_ns

    def check_model_unchanged(self, stamp: tuple[int, int]) -> None:
        """Raise `DsnError` if the model has been replaced since `stamp` was taken."""
        if self.get_model_stamp() != stamp:
            raise DsnError(f"{self.path} was resumed meanwhile. Run this command again.")

    @contextmanager
    def lock_model(self, stamp: tuple[int, int], destination: Path) -> Iterator[None]:
        """Hold the lock while a file derived from the model is written to `destination`.

        This keeps results of an older model out of the run. A `destination` outside the run
        directory needs neither the lock nor the check.

        Raises:
            DsnError: if the model has changed since `get_model_stamp` returned `stamp`.
        """
        if not destination.resolve().is_relative_to(self.path.resolve()):
            yield
            return
        with self.acquire_lock(timeout_seconds=10):
            self.check_model_unchanged(stamp)
            yield

    def load_network(self) -> Network:
        """Load the trained network, on the CPU and in evaluation mode."""
        return load(self.get_model_path())


def load(run_dir: str | Path) -> Network:
    """Load a run's trained network, on the CPU and in evaluation mode.

    Args:
        run_dir: a run directory, or the path of a model's `.pt` file.

    Returns:
        An `nn.Module` that maps raw inputs to logits or to values in the target's unit. A table's
        network also takes a DataFrame with the source columns.

    Raises:
        DsnError: if `run_dir` is not a finished run, or the model file is damaged.
    """
    from dsn_cli.data.tables.network import load_table_network

    path = Path(run_dir).expanduser()
    return load_table_network(path if path.is_file() else RunDirectory.open(path).get_model_path())
