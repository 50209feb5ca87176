"""Saves and restores a run's checkpoint and metric history."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from dsn_cli.config import Config
from dsn_cli.errors import DsnError
from dsn_cli.files import write_csv
from dsn_cli.networks.models import read_sizes
from dsn_cli.networks.storage import build_body_state, load_body_state, load_tensors, save_tensors
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.training.loop import EpochRecord, Trainer

CHECKPOINT_FORMAT = 2


@dataclass
class History:
    """The rows of `metrics.csv` and `knots.csv`, one for each logged epoch."""

    metrics: list[dict[str, float]] = field(default_factory=list)
    knots: list[dict[str, int]] = field(default_factory=list)

    def add_record(self, record: EpochRecord) -> None:
        """Append `record`, replacing the last row if that is of the same epoch."""
        if self.metrics and self.metrics[-1]["epoch"] == record.epoch:
            del self.metrics[-1], self.knots[-1]
        self.metrics.append({"epoch": record.epoch, "time": time.time(), **record.metrics})
        self.knots.append({"epoch": record.epoch, **record.neuron_knots})

    def get_latest_metrics(self) -> dict[str, float]:
        """Return the metrics of the last row, or an empty dict if there are no rows."""
        row = self.metrics[-1] if self.metrics else {}
        return {key: value for key, value in row.items() if key not in ("epoch", "time")}

    def write_tables(self, run: RunDirectory) -> None:
        """Write `knots.csv` and `metrics.csv` into `run`, unless there are no rows."""
        if self.metrics:
            write_csv(run.path / "knots.csv", self.knots)
            write_csv(run.path / "metrics.csv", self.metrics)


def save_checkpoint(run: RunDirectory, trainer: Trainer, history: History) -> None:
    """Write `checkpoint.pt`, and then the CSV files of `history`.

    In this order, MLflow never receives an epoch that a resumed run could repeat.
    """
    state = build_body_state(trainer.network, trainer.config.model, trainer.body.state_dict())
    content = {
        "trainer": state | {"optimizer": trainer.optimizer.state_dict()},
        "epochs": trainer.step / trainer.steps_per_epoch,
        "is_polished": trainer.is_refined,  # whether the L-BFGS refinement has run
        "metrics": history.metrics,
        "knots": history.knots,
    }
    save_tensors(run.path / "checkpoint.pt", CHECKPOINT_FORMAT, content)
    history.write_tables(run)


def restore_checkpoint(run: RunDirectory, trainer: Trainer) -> History:
    """Load the run's checkpoint into `trainer`, and return its history (empty without one)."""
    if (checkpoint := _read_checkpoint(run, trainer.config)) is None:
        return History()
    load_body_state(trainer.network, checkpoint["trainer"])
    trainer.optimizer.load_state_dict(checkpoint["trainer"]["optimizer"])
    if checkpoint["is_polished"]:
        trainer.mark_refined()
    return History(checkpoint["metrics"], checkpoint["knots"])


def read_checkpoint_sizes(run: RunDirectory | None, config: Config) -> dict[str, int] | None:
    """Return the layer sizes that the run's checkpoint records, or None if there is none."""
    checkpoint = None if run is None or config.list_auto_keys() else _read_checkpoint(run, config)
    return None if checkpoint is None else read_sizes(config.model, checkpoint["trainer"]["body"])


def check_epochs(run: RunDirectory, config: Config) -> None:
    """Raise `DsnError` if the checkpoint is unreadable or past `config.train.epochs`.

    The data set is not loaded.
    """
    _read_checkpoint(run, config)


def _read_checkpoint(run: RunDirectory, config: Config) -> dict[str, Any] | None:
    """Return the validated checkpoint in the current format, or None if the run has none."""
    if not (path := run.path / "checkpoint.pt").exists():
        return None
    remedy = "Restore it from a copy, or delete it and resume to train again from the start."
    checkpoint = load_tensors(path, CHECKPOINT_FORMAT, remedy)
    if checkpoint["format"] == 1:
        steps_per_epoch = math.ceil(run.read_record()["rows"]["train"] / config.train.batch_size)
        checkpoint["epochs"] = checkpoint["trainer"]["optimizer"]["steps"] / steps_per_epoch
        last_row = checkpoint["metrics"][-1] if checkpoint["metrics"] else {}
        # In format 1, only a run's final row had this metric.
        checkpoint["is_polished"] = (
            "neurons/full" in last_row and last_row["epoch"] == checkpoint["epochs"]
        )
    if (reached_epoch := math.ceil(checkpoint["epochs"])) > config.train.epochs:
        raise DsnError(
            f"{run.path} has already reached epoch {reached_epoch}. "
            f"Set train.epochs={reached_epoch} or more."
        )
    return checkpoint
