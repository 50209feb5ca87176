"""Trains and evaluates an estimator's network. It imports torch, so import it lazily."""

import threading
from typing import Any, Self

import torch

from dsn_cli.config import Config
from dsn_cli.config.migrations import restore_config
from dsn_cli.data.raw import RawData
from dsn_cli.data.tables.network import load_table_network
from dsn_cli.networks.storage import load_network, serialize_network
from dsn_cli.networks.table_schema import TableSchema
from dsn_cli.tasks import create_task, prepare_dataset

# Training seeds torch's global generator, which all threads of a process share.
_TRAINING_LOCK = threading.Lock()


class FittedModel:
    """A trained network and its config. A pickle holds only their versioned stored forms.

    Args:
        content: The content of a model file.
        config: The settings of the training, with the tuned values.

    Attributes:
        network: The network, as `dsn_cli.load` returns it.
        schema: Its encoding.
        task: The task of `network`.
        float64_task: The task of a float64 copy. In float32, a row's rounding errors would depend
            on the other rows of its batch.
    """

    def __init__(self, content: bytes, config: Config) -> None:
        self._content, self.config = content, config
        self.network = load_table_network(content)
        interface = self.network.interface
        self.schema = TableSchema.from_dict(interface.encoding, interface.features)
        self.task: Any = create_task(self.network)
        self.float64_task: Any = create_task(load_network(content).double())

    @classmethod
    def train(cls, config: Config, raw: RawData) -> Self:
        """Train on `raw` as `dsn train` does, and leave torch's global state unchanged."""
        from dsn_cli.training.fit import TrainingSession

        with _TRAINING_LOCK, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            session = TrainingSession(config, prepare_dataset(raw, config))
            network, config = session.run(), session.trainer.config
            return cls(serialize_network(network, config.model, config.activation), config)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._content, "config": self.config.as_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        FittedModel.__init__(self, state["model"], restore_config(state["config"]))
