"""The `data` section. `sources` lists the keys that each data source reads."""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from dsn_cli.config.lipschitz import LipschitzConfig
from dsn_cli.config.section import (
    Fraction,
    Index,
    Names,
    Section,
    Text,
    declare_internal_key,
    declare_key,
)
from dsn_cli.config.sources import FILE_SOURCES, SOURCES, get_source, is_read_by

MAX_SAMPLES = 10**8


class DataConfig(Section):
    """The data source, its parsing options, the splits and the augmentation."""

    name: str = declare_key("digits", "the data source")
    root: Text | None = declare_key(None, "torchvision's directory; null is the per-user cache")
    val_fraction: Fraction = declare_key(0.1, "fraction of the rows for validation; may be 0")
    test_fraction: Fraction = declare_key(
        0.2, "fraction for testing, if the data have no test split; may be 0"
    )
    folds: Annotated[int, Field(ge=2, le=10**6)] | None = declare_key(
        None, "number of cross-validation folds, each of which is the test split once"
    )
    fold: Index = declare_key(0, "index of the fold; sweep it with -m 'data.fold=range(5)'")
    seed: Index | None = declare_key(
        None, "seed of the splits and of generated data; null uses `seed`"
    )
    crop: int = declare_key(
        0, "images: shift training batches by up to this many pixels", ge=0, le=256
    )
    flip: bool = declare_key(False, "images: flip half of each training batch horizontally")
    # The version of the rules by which the user's files are read and split.
    rules: Literal[1, 2, 3] = declare_internal_key(3)
    points: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] | None = declare_key(
        None, "random points for training and validation; the test split is a grid"
    )
    noise: NonNegativeFloat = declare_key(
        0.0, "standard deviation of the Gaussian noise on y, or on pixels in [0, 1]"
    )
    path: Text | None = declare_key(None, "the file or directory")
    test_path: Text | None = declare_key(None, "a file or directory that is the test split")
    target: Names = declare_key([], "column to predict, or several as [a,b] for regression")
    task: Literal["auto", "classification", "regression", "wasserstein"] = declare_key(
        "auto", "auto, classification, regression or wasserstein"
    )
    group: Text | None = declare_key(
        None, "column whose equal values share a split; auto detects it, null is none"
    )
    time: Text | None = declare_key(
        None, "column that orders the rows; the latest are the test split"
    )
    weight: Text | None = declare_key(None, "column of sample weights")
    exclude: Names = declare_key([], "columns to exclude")
    categorical: Names = declare_key([], "columns to read as categories, even if they are numeric")
    keep: Names = declare_key([], "columns to keep even if detected as identifiers or leaks")
    missing: Names = declare_key([], "additional missing-value markers, such as [-999,unknown]")
    header: bool | None = declare_key(
        True, "false names the columns 1, 2, …; null rejects a header that resembles data"
    )
    date_order: Literal["dmy", "mdy"] | None = declare_key(
        None, "dmy or mdy, for dates such as 01/02/2024; null infers it"
    )
    separator: str | None = declare_key(None, "one character, tab or space; null infers it")
    decimal: Literal[".", ","] | None = declare_key(None, "decimal mark, . or ,; null infers it")
    encoding: str = declare_key("utf-8-sig", "text encoding, such as cp1252 or utf-16")
    image_size: Annotated[int, Field(ge=1, le=8192)] | None = declare_key(
        None, "side in pixels; null keeps a common size of up to 128, and otherwise uses 64"
    )
    channels: Literal[1, 3] | None = declare_key(
        None, "1 for grayscale or 3 for color; null is color if any image has it"
    )
    patch_size: int = declare_key(32, "side of the training patches in pixels", ge=2, le=1024)
    patches: int = declare_key(4096, "random patches in an epoch", ge=1, le=MAX_SAMPLES)

    @model_validator(mode="before")
    @classmethod
    def _add_source_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = {
            key.removeprefix("data."): value
            for key, value in get_source(values.get("name")).defaults.items()
            if key.startswith("data.")
        }
        return defaults | values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        for key in ("path", "test_path", "group", "time", "weight"):
            is_set = getattr(self, key) is not None
            if is_set and self.name in SOURCES and not is_read_by(self.name, key):
                sources = ", ".join(name for name in FILE_SOURCES if is_read_by(name, key))
                raise ValueError(f"{self.name} reads no data.{key}; set data to one of {sources}")
        if self.is_for_denoising and not 1e-6 <= self.noise <= 1:
            raise ValueError(
                f"data.noise must be from 1e-6 to 1, got {self.noise}. Pixels range from 0 to 1, "
                "so 15 gray levels are 0.0588"
            )
        if self.fold >= (self.folds or 1):
            raise ValueError(
                f"data.fold is zero-based and must be below data.folds, got data.fold={self.fold} "
                f"and data.folds={self.folds or 'null'}"
            )
        return self

    @property
    def is_for_denoising(self) -> bool:
        """Whether the source provides clean images for training a denoiser."""
        return self.name == "photos"

    def check_constraint(self, lipschitz: LipschitzConfig) -> None:
        """Raise a ValueError unless the task is defined under this Lipschitz constraint."""
        if self.task == "wasserstein" and (lipschitz.max, lipschitz.units) != (1, "raw"):
            raise ValueError(
                "a critic needs lipschitz.max=1 lipschitz.units=raw. Use experiment=wasserstein"
            )


class ReadOptions(DataConfig):
    """All inputs that determine the data that a source loads.

    Attributes:
        keeps_shape: Whether the model accepts samples with several axes, without flattening.
        start_from: The run whose column encoding is reused, if any.
        as_flags: Whether messages format options as `dsn predict` flags or as `dsn train` keys.
        rejects_leaks: Whether an input that is the target recoded is an error, or only a warning.
    """

    keeps_shape: bool = False
    start_from: str | None = None
    as_flags: bool = False
    rejects_leaks: bool = True

    def format_option(self, option: str, value: str) -> str:
        """Return the shell-quoted command-line argument that sets `option` to `value`."""
        if self.as_flags:
            return f"--{option.replace('_', '-')} {shlex.quote(value)}"
        return shlex.quote(f"data.{option}={value}")
