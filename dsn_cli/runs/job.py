"""A job: builds the network, trains it, and records the results in a run directory."""

import contextlib
import platform
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import torch

from dsn_cli.config import Config
from dsn_cli.data.raw import RawData
from dsn_cli.errors import DsnError
from dsn_cli.files import write_bytes, write_text
from dsn_cli.formatting import quote_path
from dsn_cli.networks.network import Network
from dsn_cli.runs.checkpoint import History, read_checkpoint_sizes, restore_checkpoint
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.recorder import RunRecorder
from dsn_cli.runs.start_rows import ROWS_FILE, START_ROWS_FILE, RowHistory
from dsn_cli.runs.stored_data import (
    check_same_data,
    get_start_model_path,
    load_run_raw_data,
    load_start_rows,
    prepare_run_dataset,
)
from dsn_cli.training.callbacks import Callback, TrainingInterrupted
from dsn_cli.training.fit import TrainingSession
from dsn_cli.training.loop import Trainer
from dsn_cli.training.pilot import resolve_auto_keys
from dsn_cli.training.setup import create_network, find_accelerator, should_use_gpu

_RECORDED_PACKAGES = (
    "dsn-cli",
    "torch",
    "torchvision",
    "numba",
    "numpy",
    "scipy",
    "scikit-learn",
    "mlflow",
)


class _StopCallback(Callback):
    def __init__(self, is_requested: Callable[[], bool]) -> None:
        self._is_requested = is_requested

    def should_stop(self) -> bool:
        return self._is_requested()


class Job:
    """A training session that is recorded in a run directory.

    The constructor raises for every error that can be detected before the directory exists.

    Args:
        raw: the data, from `load_run_raw_data`.
        thread_count: the number of CPU threads available to the job.
        device: overrides `config.device`.
        run: the job's directory, if it exists already.

    Attributes:
        requested_config: `config` as passed, including its `auto` values.
        dataset: the split and scaled data set.
    """

    def __init__(
        self,
        config: Config,
        raw: RawData,
        thread_count: int,
        device: str | None = None,
        run: RunDirectory | None = None,
    ) -> None:
        self.requested_config, self._start_model_path = config, get_start_model_path(config, run)
        self._start_rows = load_start_rows(config, run, raw)
        self.dataset = prepare_run_dataset(raw, config, run, self._start_rows)
        sizes = read_checkpoint_sizes(run, config)
        self.session = TrainingSession(config, self.dataset, thread_count, device, sizes)
        self.history = History()

    @property
    def trainer(self) -> Trainer:
        """The session's trainer."""
        return self.session.trainer

    @property
    def config(self) -> Config:
        """The effective config, in which each `auto` is replaced by a number."""
        return self.trainer.config

    @property
    def network(self) -> Network:
        """The network that is being trained."""
        return self.trainer.network

    @property
    def notes(self) -> list[str]:
        """Messages to show before training starts."""
        notes = list(self.dataset.notes)
        learns_splines = self.trainer.knot_mover is not None or self.config.model.is_additive
        if self.config.activation.name == "spline" and not learns_splines:
            notes.append("The network has no Spline, so no activation is learned. See to_splines.")
        folds = self.trainer.folds
        if "val" not in self.dataset.rows and folds is not None and folds.is_held_out.any():
            notes.append(
                f"An ensemble of {folds.member_count} members. Its val scores are out of fold: "
                "of single members, on training rows that they left out."
            )
        has_chosen_cpu = (
            self.requested_config.device == "auto" and self.session.device.type == "cpu"
        )
        if has_chosen_cpu and (accelerator := find_accelerator()):
            notes.append(
                f"The steps are too small to gain from a GPU. device={accelerator} uses it anyway."
            )
        if unsupported_reason := self.trainer.bound_logger.unsupported_reason:
            notes.append(f"This run logs no Lipschitz bound. {unsupported_reason}")
        return notes

    def attach_run(self, run: RunDirectory) -> None:
        """Restore the run's checkpoint and record the environment. The caller holds its lock."""
        check_same_data(run, self.dataset)
        if not self.requested_config.list_auto_keys():  # tuning has no checkpoints
            self.history = restore_checkpoint(run, self.trainer)
        if self._start_rows and not (path := run.path / START_ROWS_FILE).exists():
            self._start_rows.save(path)
        # The built-in data sets can be loaded and split again.
        if self.requested_config.data.path and not (path := run.path / ROWS_FILE).exists():
            RowHistory.from_splits(self.dataset.raw, self.dataset.rows).save(path)
        start_copy = run.path / "start.pt"
        if self._start_model_path is not None and self._start_model_path != start_copy:
            write_bytes(start_copy, self._start_model_path.read_bytes())
        # The thread count determines the summation order, so a resumed run reuses it.
        session, record = self.session, run.read_record()
        session.thread_count = self.config.threads or record.get("threads", session.thread_count)
        versions = {
            "python": platform.python_version(),
            **{package: version(package) for package in _RECORDED_PACKAGES},
        }
        run.update_record(
            data_hash=self.dataset.fingerprint,
            rows={name: len(split) for name, split in self.dataset.splits.items()},
            notes=self.notes,
            **_compute_start_times(record, self.history),
            threads=session.thread_count,
            device=str(session.device),
            versions=versions,
        )

    def execute_run(
        self,
        run: RunDirectory,
        should_stop: Callable[[], bool],
        callbacks: Sequence[Callback] = (),
        with_pdf: bool = True,
    ) -> None:
        """Train until the end or until `should_stop()` is true, and write `summary.json`.

        An `Exception` during training is recorded as a failure instead of being raised.

        Args:
            callbacks: called before the callbacks that write into `run`.
            with_pdf: also write the plots as PDF, which doubles the time of a small sweep job.
        """
        run.reopen()
        torch.backends.cudnn.deterministic = True
        callbacks = [
            *callbacks,
            _StopCallback(should_stop),
            RunRecorder(run, self.dataset, self.history),
        ]
        if self.config.tracking.plots:
            from dsn_cli.reporting.run_plots import PlotWriter  # matplotlib is slow to import

            callbacks.append(PlotWriter(run, self.dataset, with_pdf))
        try:
            self.session.run(callbacks)
        except TrainingInterrupted:
            run.write_summary("interrupted", self.history.get_latest_metrics())
        except Exception as error:
            cause: BaseException | None = error
            while isinstance(cause, SystemError):  # Numba wraps a signal handler's exception
                cause = cause.__cause__
            if isinstance(cause, SystemExit):  # raised on preemption, which is not a failure
                raise cause from None
            record_failure(run, error, self.history)
        else:
            run.write_summary("finished", self.history.get_latest_metrics())


def _compute_start_times(record: dict[str, Any], history: History) -> dict[str, float]:
    """Return the time fields of `run.json` for a session that starts now.

    The time since `saved`, when the run last stored its progress, is a pause: any training in it
    has been lost. Earlier releases did not record `saved`, so their last logged epoch stands in.
    """
    now = time.time()
    if "started" not in record:
        return {"started": now, "saved": now}
    last_epoch_time = history.metrics[-1]["time"] if history.metrics else record["started"]
    pause_seconds = now - record.get("saved", last_epoch_time)
    return {"saved": now, "paused_seconds": record.get("paused_seconds", 0) + pause_seconds}


def is_gpu_job(config: Config, run: RunDirectory) -> bool:
    """Return whether the job would use a GPU if one is available."""
    if config.device != "auto":
        return config.device != "cpu"
    with contextlib.suppress(DsnError):  # the job reports the error when it starts
        dataset = prepare_run_dataset(load_run_raw_data(config, run), config, run)
        config = resolve_auto_keys(config, dataset)
        return should_use_gpu(config, create_network(config, dataset))
    return False


def record_failure(run: RunDirectory, error: Exception, history: History | None = None) -> None:
    """Mark `run` as failed, and write the tables of `history`.

    The traceback of an `error` that is not a `DsnError` is saved in `error.txt`.

    Raises:
        DsnError: if the summary cannot be written.
    """
    message, history = str(error), history or History()
    with contextlib.suppress(DsnError):  # the disk may be full
        history.write_tables(run)
        if not isinstance(error, DsnError):
            first_line = message.strip().partition("\n")[0][:200]
            message = f"{type(error).__name__}: {first_line} (the traceback is in error.txt)"
            write_text(run.path / "error.txt", "".join(traceback.format_exception(error)))
    try:
        run.write_summary("failed", history.get_latest_metrics(), error=message)
    except DsnError:
        raise DsnError(
            f"{message}\nContinue later with `dsn resume {quote_path(run.path)}`."
        ) from error
