"""`fit`: tunes, trains and refines a network in memory."""

from collections.abc import Mapping, Sequence

import torch

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset
from dsn_cli.networks.network import Network
from dsn_cli.training.callbacks import Callback, TrainingInterrupted
from dsn_cli.training.loop import Trainer
from dsn_cli.training.pilot import Pilot
from dsn_cli.training.refinement import check_refinement_support, refine_network
from dsn_cli.training.setup import (
    choose_device,
    choose_threads,
    create_network,
    should_use_gpu,
    use_threads,
)


def fit(config: Config, dataset: Dataset, callbacks: Sequence[Callback] = ()) -> Network:
    """Train a network on `dataset` and return it in evaluation mode. No file is written.

    Args:
        config: the settings. Keys that are `auto` are tuned first, on the non-test rows.
        dataset: the result of `tasks.prepare_dataset`.
        callbacks: receive each event, in this order.

    Raises:
        DsnError: if the settings are invalid for the data, or the loss diverges.
        TrainingInterrupted: if a callback's `should_stop` returns true.
    """
    return TrainingSession(config, dataset).run(callbacks)


class TrainingSession:
    """The two phases of `fit`: the constructor raises for invalid settings, and `run` trains.

    Args:
        config, dataset: as for `fit`.
        max_threads: the number of available CPU threads; by default torch's current number.
        device: replaces `config.device`.
        sizes: the layer sizes of a checkpoint that will be loaded into `trainer`.

    Attributes:
        trainer: the final one once tuning has ended. Until then it has the initial `auto` values.
        thread_count: the number of CPU threads that `run` uses.
    """

    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        max_threads: int | None = None,
        device: str | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        check_refinement_support(config, dataset)
        self._dataset, self._tuned_keys = dataset, config.list_auto_keys()
        self._sizes = sizes
        self._pilot = Pilot(config, dataset)
        initial_config = self._pilot.best_config
        self.device = choose_device(
            device or config.device,
            lambda: should_use_gpu(initial_config, create_network(initial_config, dataset)),
        )
        self.trainer = self._build_trainer()
        available_threads = max_threads or torch.get_num_threads()
        self.thread_count = choose_threads(initial_config, self.trainer.network, available_threads)

    def run(self, callbacks: Sequence[Callback] = ()) -> Network:
        """Train as `fit` does. torch's CPU generator and thread count are restored afterward."""
        with use_threads(self.thread_count), torch.random.fork_rng(devices=[]):
            self._tune(callbacks)
            self._train(callbacks)
            self._refine(callbacks)
            record = self.trainer.evaluate_epoch(is_final=True)
            for callback in callbacks:
                callback.on_train_end(self.trainer, record)
        return self.trainer.network.eval()

    def _build_trainer(self) -> Trainer:
        config = self._pilot.best_config
        network = create_network(config, self._dataset, self._sizes)
        return Trainer(config, network, self._dataset, self.device)

    def _tune(self, callbacks: Sequence[Callback]) -> None:
        for trial in self._pilot.run(self.device):
            if trial is not None:
                for callback in callbacks:
                    callback.on_trial_end(trial)
            if _should_stop(callbacks):
                raise TrainingInterrupted
        if self._pilot.best_config is not self.trainer.config:
            self.trainer = self._build_trainer()
        if self._tuned_keys:
            config = self.trainer.config
            chosen_values = {key: config.as_flat_dict()[key] for key in self._tuned_keys}
            for callback in callbacks:
                callback.on_tuning_end(config, chosen_values)

    def _train(self, callbacks: Sequence[Callback]) -> None:
        for record in self.trainer.run():
            for callback in callbacks:
                callback.on_step_end(self.trainer, record)
            if _should_stop(callbacks):
                self._pause(callbacks)
                raise TrainingInterrupted

    def _refine(self, callbacks: Sequence[Callback]) -> None:
        trainer = self.trainer
        if trainer.is_refined:
            return
        if trainer.config.train.finish:
            self._pause(callbacks)
            train_split = trainer.splits["train"]
            for _ in refine_network(trainer.body, train_split, trainer.loss, trainer.config):
                if _should_stop(callbacks):
                    raise TrainingInterrupted
        trainer.mark_refined()

    def _pause(self, callbacks: Sequence[Callback]) -> None:
        for callback in callbacks:
            callback.on_pause(self.trainer)


def _should_stop(callbacks: Sequence[Callback]) -> bool:
    return any(callback.should_stop() for callback in callbacks)
