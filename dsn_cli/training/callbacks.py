"""The callback interface of `fit`."""

from dsn_cli.config import Config
from dsn_cli.training.loop import EpochRecord, Trainer
from dsn_cli.training.pilot import Trial


class TrainingInterrupted(Exception):
    """Raised by `fit` when a callback's `should_stop` returns true."""


class Callback:
    """Callback interface for training events. All methods are no-ops by default."""

    def should_stop(self) -> bool:
        """Polled after each tuning or training step and each refinement round; true interrupts."""
        return False

    def on_trial_end(self, trial: Trial) -> None:
        """Called after each tuning trial."""

    def on_tuning_end(self, config: Config, chosen_values: dict[str, float]) -> None:
        """Called if any key was `auto`. `config` holds `chosen_values` in place of those keys."""

    def on_step_end(self, trainer: Trainer, record: EpochRecord | None) -> None:
        """Called after each training step; with a `record` if the step ends a logged epoch."""

    def on_pause(self, trainer: Trainer) -> None:
        """Called before an interruption or the refinement, in a state that can be resumed."""

    def on_train_end(self, trainer: Trainer, record: EpochRecord) -> None:
        """Called once the network is final, with the last epoch's record of all splits."""
