"""Maps the name of each data source to its loader."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dsn_cli.config import Config
from dsn_cli.config.data import DataConfig, ReadOptions
from dsn_cli.config.sources import FILE_SOURCES
from dsn_cli.data.raw import RawData
from dsn_cli.data.sources import bundled, generated, photos, vision
from dsn_cli.errors import DsnError

if TYPE_CHECKING:
    from dsn_cli.networks.network import Interface


SOURCES: dict[str, Callable[[DataConfig], RawData]] = {
    **dict.fromkeys(bundled.NAMES, bundled.load_bundled),
    **dict.fromkeys(vision.DATASET_CLASS_NAMES, vision.load_vision),
    **dict.fromkeys(generated.AREAS, generated.generate_area),
    **dict.fromkeys(generated.CURVES, generated.generate_curve),
    "photos": photos.load_photos,
}


def get_data_seed(config: Config) -> int:
    """Return the seed of the splits and of generated data: `data.seed`, or else `seed`."""
    return config.seed if config.data.seed is None else config.data.seed


def create_read_options(config: Config) -> ReadOptions:
    """Return the settings that determine the raw data. Jobs with equal settings can share it."""
    is_generated = config.data.name in generated.AREAS | generated.CURVES
    is_poisson = config.train.loss == "poisson" and config.data.task == "auto"
    return ReadOptions(
        **config.data.model_dump(exclude={"seed", "folds", "fold", "task"}),
        task="regression" if is_poisson else config.data.task,
        seed=get_data_seed(config) if is_generated else None,
        keeps_shape=config.model.keeps_shape,
        start_from=config.train.start_from,
    )


def load_source_data(config: Config, interface: Interface | None = None) -> RawData:
    """Load the data of the source `data.name`.

    Args:
        config: The run's configuration.
        interface: The interface of the network of `train.start_from`. The user's files are encoded
            for it.

    Raises:
        DsnError: If the source is unknown, a key does not apply to it, or its data are invalid.
    """
    if (name := config.data.name) in (*SOURCES, "images"):
        for key in ("group", "time", "weight"):
            if getattr(config.data, key) not in (None, "auto"):
                raise DsnError(
                    f"data.{key} names a table's column, but data={name} has none. Remove the key."
                )
    if name in SOURCES:
        return SOURCES[name](create_read_options(config))
    if name not in FILE_SOURCES:
        source_names = ", ".join(dict.fromkeys([*SOURCES, *FILE_SOURCES]))
        raise DsnError(f"Unknown data set {name}. Choose from {source_names}.")
    from dsn_cli.data.sources.files import load_files  # Arrow is slow to import

    return load_files(create_read_options(config), interface)
