"""Learning tasks. Each defines its splits, scaling, loss, metrics, bounds, plots and predictions.

Task classes are imported on first use, so that a sweep can check its data without loading torch.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dsn_cli.config import Config
    from dsn_cli.data.raw import RawData
    from dsn_cli.data.splits import Dataset
    from dsn_cli.lipschitz.constraints.units import NetworkConstraint
    from dsn_cli.networks.network import Interface, Network
    from dsn_cli.tasks.task import Task

_TASK_CLASSES = {
    "classification": "classification:Classification",
    "regression": "regression:Regression",
    "poisson": "poisson:Poisson",
    "wasserstein": "wasserstein:Wasserstein",
    "denoising": "denoising.task:Denoising",
}
# The values of `data.task` that the data sources interpret themselves.
_SOURCE_TASKS = ("auto", "classification", "regression")


def get_task_class(name: str, link: str = "identity") -> type[Task]:
    """Return the class of the task `name`; `link="log"` selects Poisson regression."""
    name = "poisson" if link == "log" else name
    return pkgutil.resolve_name(f"{__name__}.{_TASK_CLASSES[name]}")


def create_task(network: Network, constraint: NetworkConstraint | None = None) -> Task:
    """Create the task that `network` was built for."""
    return get_task_class(network.interface.task, network.interface.link)(network, constraint)


def load_raw_data(config: Config, parent_interface: Interface | None = None) -> RawData:
    """Load the data of `config`, encoded for `parent_interface` when fine-tuning a network."""
    from dsn_cli.data.sources.registry import load_source_data  # `--help` must not import NumPy

    if config.data.task in _SOURCE_TASKS:
        return load_source_data(config, parent_interface)
    return get_task_class(config.data.task).load_raw_data(config, parent_interface)


def prepare_dataset(raw: RawData, config: Config, parent: Network | None = None) -> Dataset:
    """Split and scale `raw`. `parent` is the network of `train.start_from`, and is not modified."""
    link = "log" if config.train.loss == "poisson" else "identity"
    return get_task_class(raw.task, link).prepare_dataset(raw, config, parent)
