"""Converts a network's outputs to the columns of `dsn predict`.

Logged MLflow models contain this module, so it must not import torch.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def compute_log_probabilities(logits: NDArray, scales: Sequence[float] | None) -> NDArray:
    """Return log probabilities (rows, classes). `calibration` defines the classes' `scales`."""
    calibrated = (logits - logits.max(1, keepdims=True)) * np.asarray(scales or 1.0)
    return calibrated - np.log(np.exp(calibrated).sum(1, keepdims=True))


def build_probability_columns(
    logits: NDArray, classes: Sequence[str], scales: Sequence[float] | None
) -> dict[str, NDArray]:
    """Return the float32 column `probability_CLASS` for each of `classes`."""
    probabilities = np.exp(compute_log_probabilities(logits, scales)).astype(np.float32)
    return {f"probability_{name}": p for name, p in zip(classes, probabilities.T, strict=True)}


def build_value_columns(
    prefix: str, values: NDArray, targets: Sequence[str] | None
) -> dict[str, NDArray]:
    """Return `values` (rows, targets) as the column `prefix`, or as `PREFIX_TARGET` for several."""
    if values.shape[1] == 1:
        return {prefix: values[:, 0]}
    return {f"{prefix}_{name}": v for name, v in zip(targets or [], values.T, strict=True)}
