"""Validates the arguments of an estimator's methods, and assembles them into a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, column_or_1d

from dsn_cli.config import Config
from dsn_cli.config.data import ReadOptions
from dsn_cli.data.tables.frames import convert_to_table, is_frame
from dsn_cli.data.tables.table import get_name_key, normalize_name
from dsn_cli.errors import DsnError


class EstimatorOptions(ReadOptions):
    """Parsing options whose messages name an estimator's parameters."""

    # A synthetic target is often a function of one column, and an estimator reports no score.
    rejects_leaks: bool = False

    @classmethod
    def from_config(cls, config: Config) -> EstimatorOptions:
        """Return the options of `config`. Its `data.task` must not be `auto` for training."""
        return cls(**config.data.model_dump())

    def format_option(self, option: str, value: str) -> str:
        if option == "categorical":
            return f"categorical=[{value!r}]"
        return f"overrides={{'data.{option}': {value!r}}}"


def validate_features(estimator: BaseEstimator, X: Any) -> Any:
    """Return `X` as a frame, or as an array of shape (rows, columns) with its cells unchanged."""
    if is_frame(X):
        return X
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(X.mask, None, X.data)  # type: ignore[call-overload]
    elif isinstance(X, list | tuple):  # NumPy would convert numbers beside text to text
        X = np.array(X, dtype=object)
    return check_array(X, dtype=None, ensure_all_finite=False, estimator=estimator, input_name="X")


def get_column_labels(X: Any) -> list[Any] | None:
    """Return the labels of a pandas DataFrame whose labels are not strings, or else None."""
    if isinstance(X, pd.DataFrame) and not any(isinstance(label, str) for label in X.columns):
        return X.columns.tolist()
    return None


def append_column(table: pa.Table, name: str, cells: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Append `cells` under `name`, with a suffix if a column of `table` matches that name."""
    if len(cells) != len(table):
        raise DsnError(f"X has {len(table):,} rows, but {name} has {len(cells):,}.")
    keys = set(map(get_name_key, table.column_names))
    unique_name = name = normalize_name(name)
    suffix = 1
    while get_name_key(unique_name) in keys:
        suffix += 1
        unique_name = f"{name} ({suffix})"
    return table.append_column(unique_name, cells)


def get_target_names(y: Any, target_count: int) -> Sequence[str]:
    """Return the names of a Series or of a frame's columns, or else `y`, or `y0`, `y1`, …"""
    names: list[Any] = list(y.columns) if is_frame(y) else [getattr(y, "name", None)]
    if len(names) == target_count and all(isinstance(name, str) and name for name in names):
        return names
    return ["y"] if target_count == 1 else [f"y{index}" for index in range(target_count)]


def convert_weights(sample_weight: Any, row_count: int) -> pa.Array:
    """Return a scalar or an array of weights as a column, or raise if they are invalid."""
    _reject_column_name(sample_weight, "sample_weight")
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(
        sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.ndim != 1:
        raise DsnError(f"sample_weight must have shape ({row_count},), got {weights.shape}.")
    if not weights.any():
        raise DsnError("All values of sample_weight are zero. Give some rows a positive weight.")
    return pa.array(weights)


def convert_groups(groups: Any) -> pa.ChunkedArray:
    """Return group labels of any type as a column."""
    _reject_column_name(groups, "groups")
    return convert_to_table(column_or_1d(groups, input_name="groups")[:, None]).column(0)


def _reject_column_name(value: Any, parameter_name: str) -> None:
    """Raise if `value` is a column's name, which the corresponding key of `dsn train` takes."""
    if isinstance(value, str):
        raise DsnError(
            f"{parameter_name} must have a value for each row, got the name {value!r}. "
            f"Pass {parameter_name}=X[{value!r}], and omit that column from X."
        )
