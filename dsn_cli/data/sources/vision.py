"""Loads MNIST, Fashion-MNIST and CIFAR through torchvision."""

import contextlib
import io
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

from dsn_cli.config.data import DataConfig
from dsn_cli.data.raw import RawData
from dsn_cli.errors import DsnError

DATASET_CLASS_NAMES = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
_SOCKET_TIMEOUT_SECONDS = 5
_FIRST_NUMBERED_CLASSES = ("0 - zero", "T-shirt/top")  # of MNIST and Fashion-MNIST


def find_class_index(directory_name: str, classes: Sequence[str]) -> int | None:
    """Return the index of the class that a directory names, or None.

    torchvision's names for MNIST and Fashion-MNIST are impractical for directories. Those classes
    also match by index, by either part of the name, and regardless of case and punctuation.
    """
    if directory_name in classes:
        return classes.index(directory_name)
    if classes and classes[0] in _FIRST_NUMBERED_CLASSES:
        for index, name in enumerate(classes):
            aliases = (str(index), name, *re.split(" - |/", name))
            if _normalize_name(directory_name) in map(_normalize_name, aliases):
                return index
    return None


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def load_vision(config: DataConfig) -> RawData:
    """Load the data set `config.name` with its test split, downloading it if necessary.

    Raises:
        DsnError: If the files can be neither read nor downloaded.
    """
    root = Path(config.root).expanduser() if config.root else platformdirs.user_cache_path("dsn")
    try:
        train, test = _read_splits(config.name, root, download=False)
    except Exception:  # missing or corrupt files raise many exception types
        train, test = _download_splits(config.name, root)
    images = np.concatenate([np.asarray(train.data), np.asarray(test.data)])
    images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
    labels = np.concatenate([np.asarray(train.targets), np.asarray(test.targets)])
    classes = list(train.classes)
    return RawData(
        images, labels, classes, test_row_count=len(test), divisor=255.0, task="classification"
    )


def _read_splits(name: str, root: Path, download: bool) -> list[Any]:
    from torchvision import datasets

    dataset_class = getattr(datasets, DATASET_CLASS_NAMES[name])
    return [dataset_class(root, train=train, download=download) for train in (True, False)]


def _download_splits(name: str, root: Path) -> list[Any]:
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SOCKET_TIMEOUT_SECONDS)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"), contextlib.redirect_stdout(io.StringIO()):
            return _read_splits(name, root, download=True)
    except Exception as error:
        cause = " ".join(str(error).split())[-160:]
        raise DsnError(
            f"Cannot download or read {name} in {root} ({cause}). Check the network and delete "
            "any corrupt files there, or set data.root to a directory with torchvision's files."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
