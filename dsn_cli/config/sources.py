"""The options of `data=`, with the keys that each reads and the defaults that it overrides."""

from collections.abc import Mapping
from typing import Any, NamedTuple

TABLE_SOURCES = ("csv", "parquet", "npz")
FILE_SOURCES = (*TABLE_SOURCES, "images", "photos")


class Source(NamedTuple):
    """The config metadata of a data source.

    Attributes:
        description: The source's text in `dsn train --help`.
        keys: The `data` keys that it reads, in addition to those common to all sources.
        defaults: The defaults that it overrides, by dotted key.
    """

    description: str
    keys: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = {}


_PATH_KEYS = ("path", "test_path")
_TABLE_KEYS = (
    *_PATH_KEYS, "target", "task", "group", "time", "weight", "exclude", "categorical", "keep",
    "missing", "date_order", "decimal",
)  # fmt: skip
_GROUP_DEFAULTS = {"data.group": "auto"}
# These sets have 40 times the rows of digits. `relu` is as accurate as `abs`, with fewer knots.
_VISION_DEFAULTS = {
    "activation.init": "relu",
    "train.epochs": 10,
    "train.batch_size": 128,
    "train.lr": 3e-3,
}
_REGION_DEFAULTS = {"data.points": 3000, "data.val_fraction": 0.5}

SOURCES = {
    "breast_cancer": Source("scikit-learn: 569 biopsies, 2 classes"),
    "diabetes": Source("scikit-learn: 442 patients, regression"),
    "digits": Source("scikit-learn: 8 × 8 digits, with pixels from 0 to 16"),
    "iris": Source("scikit-learn: 150 flowers, 3 classes"),
    "linnerud": Source("scikit-learn: 20 athletes, regression of 3 targets"),
    "wine": Source("scikit-learn: 178 wines, 3 classes"),
    "cifar10": Source("torchvision: 32 × 32 photographs, 10 classes", (), _VISION_DEFAULTS),
    "cifar100": Source("torchvision: 32 × 32 photographs, 100 classes", (), _VISION_DEFAULTS),
    "fashion_mnist": Source("torchvision: 28 × 28 clothing images", (), _VISION_DEFAULTS),
    "mnist": Source("torchvision: 28 × 28 digits", (), _VISION_DEFAULTS),
    "circle": Source("inside x² + y² < 2/π, on [−1, 1]²", ("points",), _REGION_DEFAULTS),
    "s_shape": Source(
        "inside |x − 0.4·sin(−5y)| < 0.3 and |y| < 0.8, on [−1, 1]²", ("points",), _REGION_DEFAULTS
    ),
    "cosine": Source(
        "y = cos(7πx)/(7π) on [−1, 1]",
        ("points", "noise"),
        {"data.points": 2000, "data.val_fraction": 0.5},
    ),
    "wave": Source(
        "y = sin(5x) + 2·|x − 0.2| on [−1, 1]",
        ("points", "noise"),
        {"data.points": 400, "data.val_fraction": 0.5, "data.noise": 0.2},
    ),
    "csv": Source(
        "your table: delimited text, or .gz, .xlsx, Parquet or NPZ by its suffix",
        (*_TABLE_KEYS, "header", "separator", "encoding"),
        _GROUP_DEFAULTS | {"data.header": None},
    ),
    "parquet": Source(
        "your table: a Parquet file, or a directory of its parts", _TABLE_KEYS, _GROUP_DEFAULTS
    ),
    "npz": Source(
        "your arrays, with one sample per row; a matrix X is the columns X_0, X_1, …",
        _TABLE_KEYS,
        _GROUP_DEFAULTS | {"data.target": ["y"]},
    ),
    "images": Source(
        "your images, in one subdirectory for each class", (*_PATH_KEYS, "image_size")
    ),
    "photos": Source(
        "clean images of any size, for model=denoiser; three samples if data.path is null",
        (*_PATH_KEYS, "noise", "channels", "patch_size", "patches"),
        {"data.noise": 0.0588},
    ),
}
_SOURCE_SPECIFIC_KEYS = {key for source in SOURCES.values() for key in source.keys}


def get_source(name: object) -> Source:
    """Return the source, or a generic one for an unknown `name`, which data loading rejects."""
    return SOURCES.get(str(name), Source(""))


def is_read_by(name: object, key: str) -> bool:
    """Return whether `data.KEY` applies to the source `name`."""
    return key not in _SOURCE_SPECIFIC_KEYS or key in get_source(name).keys
