"""Reports training progress: a progress bar on a terminal, and otherwise log lines."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dsn_cli.config import Config
from dsn_cli.reporting.console import format_progress_metrics
from dsn_cli.reporting.sweep_table import format_overrides
from dsn_cli.training.callbacks import Callback
from dsn_cli.training.loop import EpochRecord, Trainer
from dsn_cli.training.pilot import Trial

_LOG_LINE_COUNT = 50


class _LogCallback(Callback):
    _next_log_epoch = 0

    def on_trial_end(self, trial: Trial) -> None:
        print(
            f"Trial: {format_overrides(trial.values)}  held-out loss {trial.loss:.4g}", flush=True
        )

    def on_tuning_end(self, config: Config, chosen_values: dict[str, float]) -> None:
        print(f"Chosen: {format_overrides(chosen_values)}", flush=True)

    def on_train_end(self, trainer: Trainer, record: EpochRecord) -> None:
        self.on_step_end(trainer, record)

    def on_step_end(self, trainer: Trainer, record: EpochRecord | None) -> None:
        epochs = trainer.config.train.epochs
        if record is not None and (record.epoch >= self._next_log_epoch or record.epoch == epochs):
            print(
                f"epoch {record.epoch}/{epochs}  {format_progress_metrics(record.metrics)}",
                flush=True,
            )
            self._next_log_epoch = record.epoch + math.ceil(epochs / _LOG_LINE_COUNT)


class _ProgressBarCallback(_LogCallback):
    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._task_id = bar.add_task("starting", total=1, scores="")
        self._last_update_time = 0.0

    def on_step_end(self, trainer: Trainer, record: EpochRecord | None) -> None:
        completed_fraction, epochs = trainer.step / trainer.total_steps, trainer.config.train.epochs
        if record is not None:
            split_metrics = {
                key: value
                for key, value in record.metrics.items()
                if key.endswith(("train", "val"))
            }
            self._bar.update(self._task_id, scores=format_progress_metrics(split_metrics))
        if completed_fraction == 1 or time.monotonic() - self._last_update_time > 0.1:
            epoch = int(completed_fraction * epochs) + 1
            stage = "finishing" if completed_fraction == 1 else f"epoch {epoch}/{epochs}"
            self._bar.update(self._task_id, completed=completed_fraction, description=stage)
            self._last_update_time = time.monotonic()


@contextmanager
def show_progress() -> Iterator[Callback]:
    """Yield a callback that reports progress on stdout for the duration of the block."""
    if not sys.stdout.isatty():
        yield _LogCallback()
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn())
    with Progress(*columns, TextColumn("{task.fields[scores]}"), transient=True) as bar:
        yield _ProgressBarCallback(bar)
