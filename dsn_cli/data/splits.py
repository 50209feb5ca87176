"""The splits as tensors, and the scaling, which is fitted on the training split only."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.data import outliers
from dsn_cli.data.raw import RawData
from dsn_cli.data.sources.images import fit_intensity_range
from dsn_cli.networks.network import Interface, Network, Scaling

_BLOCK_VALUES, _MAX_SAMPLE_VALUES, _MAX_CHANNELS = 2**19, 2**22, 16
# Maps a column's index and its non-empty values to its offset and scale.
ScalingEstimator = Callable[[int, NDArray], tuple[float, float]]


@dataclass(frozen=True)
class Split:
    """Scaled float32 inputs, with class indices or scaled targets, and optional sample weights."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor | None = field(default=None, kw_only=True)  # (rows,), with a mean of 1

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Tensor | slice) -> Split:
        """Return `rows` as a new split, with renormalized weights."""
        weights = None if self.weights is None else self.weights[rows] / self.weights[rows].mean()
        return Split(self.inputs[rows], self.targets[rows], weights=weights)

    def to(self, device: torch.device) -> Split:
        """Return the split with its tensors on `device`."""
        weights = None if self.weights is None else self.weights.to(device)
        return Split(self.inputs.to(device), self.targets.to(device), weights=weights)

    def get_loss_targets(self) -> Tensor:
        """Return the second argument of a task's loss.

        Weights are appended to the targets as a last column, so code that samples or batches the
        targets needs no knowledge of them.
        """
        if self.weights is None:
            return self.targets
        targets = self.targets.reshape(len(self), -1).to(self.weights)
        return torch.cat([targets, self.weights[:, None]], 1)


@dataclass(frozen=True)
class Dataset:
    """The scaled splits of a run, with their scaling and the raw data that they came from."""

    splits: dict[str, Split]  # "train", and "val" and "test" unless they are empty; each shuffled
    rows: dict[str, NDArray]  # each split's rows in the raw data
    interface: Interface
    input_scaling: Scaling
    output_scaling: Scaling
    fingerprint: str  # see `compute_fingerprint`
    notes: list[str]
    raw: RawData
    parent: Network | None  # the network of `train.start_from`


def _estimate_mean_and_std(index: int, values: NDArray) -> tuple[float, float]:
    return values.mean(), values.std()


def fit_column_scaling(
    values: NDArray, rows: NDArray, estimator: ScalingEstimator = _estimate_mean_and_std
) -> Scaling:
    """Fit an offset and a scale to the non-empty cells of each column.

    Args:
        values: An array of shape (rows, columns), with NaN for empty cells.
        rows: The indices of the rows to fit on.
        estimator: Computes the offset and scale of a column that is not constant. A constant column
            gets its value as the offset (0 if it is empty) and the scale 1.
    """
    offsets_and_scales = []
    for index, column in enumerate(values.T):
        filled_values = column[rows].astype(np.float64)
        filled_values = filled_values[~np.isnan(filled_values)]
        has_variance = filled_values.size and filled_values.min() < filled_values.max()
        offsets_and_scales.append(
            estimator(index, filled_values) if has_variance else (filled_values[:1].sum(), 1.0)
        )
    return Scaling(*zip(*offsets_and_scales, strict=True))


def _create_robust_estimator(is_number: list[bool]) -> ScalingEstimator:
    """Return an estimator that scales numbers by quantiles and only centers 0/1 inputs.

    Standardizing a rare category would magnify its input, and so weaken the penalty on it.
    """
    return lambda i, values: (
        outliers.estimate_center_and_scale(values) if is_number[i] else (values.mean(), 1)
    )


def _fit_channel_scaling(values: NDArray, rows: NDArray) -> Scaling:
    """Fit a scaling for each channel of `values` (rows, ...) on a sample of `rows`.

    The channel axis is the shorter of a sample's first and last axes. If they are equally long, or
    it exceeds `_MAX_CHANNELS`, all values share one scaling.
    """
    shape = values.shape[1:]
    axis = 0 if shape[0] < shape[-1] else len(shape) - 1
    channel_count = shape[axis] if shape[0] != shape[-1] and shape[axis] <= _MAX_CHANNELS else 1
    sample = values[rows[: max(_MAX_SAMPLE_VALUES // values[0].size, 1)]]
    columns = np.moveaxis(sample, axis + 1, -1).reshape(-1, channel_count)
    channel_scaling = fit_column_scaling(columns, np.arange(len(columns)))
    trailing_shape = [1] * (len(shape) - axis - 1)
    return Scaling(
        channel_scaling.offset.view(-1, *trailing_shape),
        channel_scaling.scale.view(-1, *trailing_shape),
    )


def scale_rows(values: NDArray, rows: NDArray, scaling: Scaling, divisor: float = 1.0) -> Tensor:
    """Return `values[rows] / divisor`, normalized by `scaling`, as a float32 tensor.

    Empty cells become 0, which corresponds to the offset. The rows are processed in blocks to avoid
    a float64 copy of the entire array.
    """
    scaled = torch.empty(len(rows), *values.shape[1:])
    is_identity = not scaling.offset.any() and bool((scaling.scale == 1).all())
    block_rows = max(_BLOCK_VALUES // values[0].size, 1)
    for start in range(0, len(rows), block_rows):
        block = torch.from_numpy(values[rows[start : start + block_rows]]) / divisor
        scaled[start : start + block_rows] = (
            block if is_identity else scaling.normalize(block.double())
        )
    return scaled.nan_to_num_(0.0) if values.dtype.kind == "f" else scaled


def normalize_weights(weights: NDArray | None, rows: NDArray) -> Tensor | None:
    """Return `weights[rows]` in float32 with a mean of 1, or None if there are no weights."""
    if weights is None:
        return None
    return torch.from_numpy(weights[rows] / weights[rows].mean()).float()


def fit_input_scaling(raw: RawData, training_rows: NDArray, is_robust: bool) -> Scaling:
    """Return the scaling of the inputs: by channel for arrays, by column for tables.

    With `is_robust`, a table's numbers are scaled by quantiles, and its categories only centered.
    """
    if raw.encoding.get("array"):
        return _fit_channel_scaling(raw.inputs, training_rows)
    if raw.inputs.ndim != 2:
        if raw.divisor != 1 and raw.inputs.dtype.kind == "f":  # images with over 8 bits
            offset, scale = fit_intensity_range(raw.inputs, training_rows)
            return Scaling([offset / raw.divisor], [scale / raw.divisor])
        return Scaling(scale=[raw.white_level])
    estimator = (
        _create_robust_estimator(raw.create_interface().get_numeric_mask())
        if is_robust
        else _estimate_mean_and_std
    )
    return fit_column_scaling(raw.inputs, training_rows, estimator)


def compute_fingerprint(raw: RawData) -> str:
    """Return a SHA-256 hex digest of the inputs, targets, classes, weights, groups and times."""
    digest = hashlib.sha256(repr((raw.inputs.shape, raw.classes)).encode())
    metadata = [values for values in (raw.weights, raw.groups, raw.times) if values is not None]
    for values in (raw.inputs, raw.targets, *metadata):
        block_rows = max(_BLOCK_VALUES // values[0].size, 1)
        for start in range(0, len(values), block_rows):
            digest.update(np.ascontiguousarray(values[start : start + block_rows]).data)
    return digest.hexdigest()
