"""The training callback that writes checkpoints, tables and the final model to a run directory."""

import math
import time

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset
from dsn_cli.files import write_csv
from dsn_cli.networks.storage import save_network
from dsn_cli.runs.checkpoint import History, save_checkpoint
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.neuron_data import write_neuron_data
from dsn_cli.tasks.row_task import RowTask
from dsn_cli.training.callbacks import Callback
from dsn_cli.training.diagnosis import diagnose_neurons
from dsn_cli.training.loop import EpochRecord, Trainer
from dsn_cli.training.pilot import Trial


class RunRecorder(Callback):
    """Writes the progress and results of training into `run`, and appends to `history`."""

    def __init__(self, run: RunDirectory, dataset: Dataset, history: History) -> None:
        self._run, self._dataset, self._history = run, dataset, history
        self._trial_rows: list[dict[str, float]] = []
        self._checkpoint_time = time.monotonic()

    def on_trial_end(self, trial: Trial) -> None:
        self._trial_rows.append(trial.values | {"held_out_loss": trial.loss})

    def on_tuning_end(self, config: Config, chosen_values: dict[str, float]) -> None:
        """Store the chosen values as the run's settings, so that resuming does not tune again."""
        if self._trial_rows:
            write_csv(self._run.path / "trials.csv", self._trial_rows)
        self._run.update_record(chosen=chosen_values, saved=time.time())
        self._run.write_config(config)
        self._checkpoint_time = time.monotonic()

    def on_step_end(self, trainer: Trainer, record: EpochRecord | None) -> None:
        if record is not None:
            self._history.add_record(record)
        if time.monotonic() - self._checkpoint_time >= trainer.config.train.checkpoint_seconds:
            self._save_checkpoint(trainer)

    def on_pause(self, trainer: Trainer) -> None:
        self._save_checkpoint(trainer)

    def on_train_end(self, trainer: Trainer, record: EpochRecord) -> None:
        """Save the model, the final metrics, the neuron data and the held-out predictions.

        `record` is added to the history last, so that a run that fails here repeats this step when
        it is resumed.
        """
        run, config, task = self._run, trainer.config, trainer.task
        save_network(run.path / "model.pt", trainer.network, config.model, config.activation)
        metrics, neuron_data = diagnose_neurons(trainer)
        inputs = task.get_evaluation_samples(trainer.splits["train"]).inputs
        metrics = trainer.bound_logger.compute_final_metrics(inputs) | metrics
        record.metrics.update({key: value for key, value in metrics.items() if value < math.inf})
        write_neuron_data(run, neuron_data)
        if isinstance(task, RowTask) and (task.interface.features or config.data.path):
            from dsn_cli.runs.held_out import write_held_out  # Arrow is slow to import

            write_held_out(run, task, self._dataset, trainer.splits)
        self._history.add_record(record)
        self._save_checkpoint(trainer)

    def _save_checkpoint(self, trainer: Trainer) -> None:
        save_checkpoint(self._run, trainer, self._history)
        self._run.update_record(saved=time.time())
        self._checkpoint_time = time.monotonic()
