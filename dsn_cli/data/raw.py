"""The data that a source loads, before splitting and scaling."""

from dataclasses import KW_ONLY, dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from dsn_cli.data.tables.table import Table
    from dsn_cli.networks.network import Interface

# Sentinel category or class indices, for an empty cell and for a name that is not in the list.
EMPTY_CODE, UNKNOWN_CODE = -1, -2
NO_GROUP = 0  # the group key of a row that belongs to no group
_ROW_FIELDS = ("inputs", "targets", "row_numbers", "weights", "groups", "times", "parent_usage")


class RowUsage(IntEnum):
    """How the run of `train.start_from` or its ancestors used a row. The highest value applies."""

    UNUSED = 0
    HELD_OUT = 1
    TRAINED = 2


@dataclass(frozen=True)
class RawData:
    """All samples of a data set, unscaled, with the metadata that splitting and the model need."""

    inputs: NDArray  # (rows, features) with NaN for empty cells, or (images, channels, H, W)
    targets: NDArray  # (rows,) class indices, or (rows, targets) values
    classes: list[str] | None = None
    features: list[str] | None = None
    target_names: list[str] | None = None
    test_row_count: int = 0  # the number of final rows that form the predefined test split
    _: KW_ONLY
    task: str
    task_description: str | None = None  # completes "Task: …" at the start of a run
    divisor: float = 1.0  # inputs/divisor is in the user's unit: 255 for pixels stored as bytes
    white_level: float = 1.0  # the value of a white pixel, in the user's unit
    encoding: dict[str, Any] = field(default_factory=dict)  # a `TableSchema`, stored in the model
    notes: list[str] = field(default_factory=list)  # printed when the run starts
    row_numbers: NDArray | None = None  # see `get_sample_ids`
    # The fields below have one value for each row.
    weights: NDArray | None = None  # non-negative sample weights
    groups: NDArray | None = None  # int64 keys; equal keys share a split, except for NO_GROUP
    times: NDArray | None = None  # later rows are held out
    parent_usage: NDArray | None = None  # a `RowUsage`: how `train.start_from` used the row

    @property
    def has_labels(self) -> bool:
        """Whether the targets are indices into `classes`."""
        return self.classes is not None

    def get_sample_ids(self) -> NDArray:
        """Return each sample's 1-based row number in its file, or its image file name."""
        return np.arange(1, len(self.inputs) + 1) if self.row_numbers is None else self.row_numbers

    def select_rows(self, rows: NDArray | slice) -> Self:
        """Return the data of `rows`, without a predefined test split."""
        arrays = {name: getattr(self, name) for name in _ROW_FIELDS}
        selected_arrays = {name: array[rows] for name, array in arrays.items() if array is not None}
        return replace(self, test_row_count=0, **selected_arrays)

    def create_interface(self) -> Interface:
        """Return the description of the inputs and outputs of a network for these data."""
        from dsn_cli.networks.network import Interface  # deferred, as it imports torch

        return Interface(
            input_shape=tuple(self.inputs.shape[1:]),
            outputs=len(self.classes or self.targets[0]),
            classes=self.classes,
            features=self.features,
            targets=self.target_names,
            encoding=self.encoding,
            task=self.task,
        )


@dataclass(frozen=True)
class EncodedSamples:
    """New samples, encoded as the unscaled inputs of an existing network."""

    inputs: NDArray  # with NaN for empty cells
    targets: NDArray | None  # class codes or (rows, targets) values, if the file has them
    notes: list[str]
    unknown_classes: list[str]  # labels that match none of the network's classes
    files: list[str] | None = None  # the file names, if the samples are images
    table: Table | None = None  # the source, for columns that are not inputs
