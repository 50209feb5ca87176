"""Encodes DataFrames and arrays for an existing model, with the parser of `dsn predict`.

Logged MLflow models contain this module and its imports, so none of them may import torch.
"""

import contextlib
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.messages import format_count, format_names
from dsn_cli.data.tables.encoding import apply_schema_options, encode_samples
from dsn_cli.data.tables.formats import MemoryTable, convert_dataframe
from dsn_cli.errors import DsnError, DsnWarning
from dsn_cli.networks.table_schema import TableSchema

# Stack frames that a warning skips: this package, and `contextlib` between its context managers.
_INTERNAL_PATH_PREFIXES = (str(Path(__file__).parents[2]), contextlib.__file__.removesuffix(".py"))
# Numbers with one spelling, so that distinct names stay distinct: not 007, 1.50 or -0.
_CANONICAL_NUMBER = re.compile(r"(?!-0$)-?(0|[1-9][0-9]{0,14})(\.[0-9]{0,5}[1-9])?")


def warn_about_data(notes: Sequence[str]) -> None:
    """Issue `notes`, if there are any, as one `DsnWarning` from the caller of this package."""
    if notes:
        message = "\n".join(dict.fromkeys(notes))
        warnings.warn(message, DsnWarning, skip_file_prefixes=_INTERNAL_PATH_PREFIXES)


def is_frame(data: Any) -> bool:
    """Return whether `data` is a pandas or polars DataFrame, an Arrow table, or a similar table."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def convert_to_table(data: Any) -> pa.Table:
    """Convert a frame, or an array of shape (rows, columns) with any cell types, to Arrow."""
    if is_frame(data) and not isinstance(data, pd.DataFrame):
        return pa.table(data)
    return convert_dataframe(pd.DataFrame(data))


def encode_table(schema: TableSchema, data: pa.Table, options: ReadOptions) -> NDArray:
    """Return the float64 inputs (rows, inputs) of `data`, with NaN for those to impute.

    Columns match by name. Imputed cells are reported in a `DsnWarning`.

    Raises:
        DsnError: If a column is missing, or a cell is invalid.
    """
    table = MemoryTable(data, apply_schema_options(schema, options))
    samples = encode_samples(schema, table, [], None)
    warn_about_data(samples.notes)
    return samples.inputs


def read_model_inputs(schema: TableSchema, data: Any) -> tuple[NDArray, bool]:
    """Return a model's float64 inputs (rows, inputs), and whether `data` were source columns.

    Args:
        schema: The model's encoding.
        data: Source columns or encoded inputs. A frame, a dict of columns or a list of records
            has them by name; an array, or a frame with integer labels, has them in order.

    Raises:
        DsnError: If `data` has neither all source columns nor all inputs, or a cell is invalid.
    """
    features, names = schema.get_input_names(), [column.name for column in schema.columns]
    data = _collect_records(data)
    if is_frame(data) and not _has_integer_labels(data):
        table = convert_to_table(data)
        if _has_encoded_inputs(schema, table):
            return _stack_numbers(table.select(features)), False
        return encode_table(schema, table, ReadOptions()), True
    array = np.asarray(data, dtype=object if isinstance(data, list) else None)
    if array.ndim < 2 or array[:1].size not in (len(names), len(features)):
        raise DsnError(
            f"The model takes rows of {format_count(len(names), 'column')}, {format_names(names)}, "
            f"or of {format_count(len(features), 'encoded input')}, got shape {array.shape}. "
            "Pass a DataFrame with named columns."
        )
    table = convert_to_table(array.reshape(len(array), -1))
    if table.num_columns == len(features) and all(map(_is_numeric, table.columns)):
        return _stack_numbers(table), False
    if table.num_columns != len(names):
        raise DsnError("Encoded inputs must be numbers. Pass a DataFrame with named columns.")
    return encode_table(schema, table.rename_columns(names), ReadOptions()), True


def _collect_records(data: Any) -> Any:
    """Return a dict of columns, a record or a list of records as a DataFrame; or else `data`."""
    if isinstance(data, Mapping):
        columns = {name: _unwrap_cells(cells) for name, cells in data.items()}
        return pd.DataFrame(columns if any(map(is_list_like, columns.values())) else [columns])
    if isinstance(data, list | np.ndarray) and len(data) and isinstance(data[0], Mapping):
        return pd.DataFrame(
            [{name: _unwrap_cells(cell) for name, cell in row.items()} for row in data]
        )
    return data


def _unwrap_cells(cells: Any) -> Any:
    """Replace arrays without an axis, in which MLflow's server passes JSON values, by scalars."""
    if not isinstance(cells, np.ndarray):
        return cells
    if not cells.ndim:
        return cells[()]
    return list(map(_unwrap_cells, cells)) if cells.dtype == object else cells


def _has_integer_labels(frame: Any) -> bool:
    return isinstance(frame, pd.DataFrame) and frame.columns.inferred_type == "integer"


def _is_numeric(cells: pa.ChunkedArray) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return any(check(cells.type) for check in checks) or cells.null_count == len(cells)


def _has_encoded_inputs(schema: TableSchema, table: pa.Table) -> bool:
    """Return whether `table` has all inputs as numbers, and they differ from the source columns.

    They differ by their names, or by a number where the source column needs a date or a unit.
    """
    features = schema.get_input_names()
    if not set(features) <= set(table.column_names):
        return False
    if not all(map(_is_numeric, table.select(features).columns)):
        return False
    return features != [column.name for column in schema.columns] or any(
        (column.kind != "number" or column.unit == "%")
        and table[column.name].null_count < len(table)
        for column in schema.columns
    )


def _stack_numbers(table: pa.Table) -> NDArray:
    return np.stack([cells.cast(pa.float64(), safe=False).to_numpy() for cells in table.columns], 1)


def decode_labels(classes: Sequence[str]) -> NDArray:
    """Return a model's class names as booleans, integers or floats if all are, or as strings."""
    if sorted(name.lower() for name in classes) == ["false", "true"]:
        return np.array([name.lower() == "true" for name in classes])
    if all(_CANONICAL_NUMBER.fullmatch(name) for name in classes):
        return np.array(classes).astype(float if "." in "".join(classes) else np.int64)
    return np.array(classes, object)
