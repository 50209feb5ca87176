"""Reads one column by name, whether or not it is an input, such as a group, time or weight column.

Each function takes the `table`, the column's `name`, and the `option` that named it (for error
messages), and returns one value for each of the table's rows.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dsn_cli.data.tables.categories import normalize_label
from dsn_cli.data.tables.cells import TextColumn, detect_decimal_mark, read_numbers, read_text
from dsn_cli.data.tables.quantities import detect_quantity, parse_quantities
from dsn_cli.data.tables.table import Table
from dsn_cli.data.tables.times import infer_dates, is_date_column
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import Column


def read_raw_column(table: Table, name: str, option: str) -> pa.ChunkedArray:
    """Return the cells as strings, exactly as written. An empty cell is ""."""
    blocks = table.iterate_blocks([_find_column(table, name, option)])
    return pa.chunked_array([cells.cast(pa.string()).fill_null("") for (cells,) in blocks])


def read_group_column(table: Table, name: str, option: str) -> tuple[NDArray, list[str]]:
    """Return each row's index into the distinct labels (-1 if empty), and the labels.

    7 and 7.0 have the same label, so labels can be compared across file formats.
    """
    text = _read_text_column(table, _find_column(table, name, option))
    labels = pa.array([normalize_label(cell) for cell in text.cells.to_pylist()], pa.string())
    encoded = pc.if_else(text.is_filled, labels, None).dictionary_encode()
    return np.array(encoded.indices.fill_null(-1))[text.codes], encoded.dictionary.to_pylist()


def read_numeric_column(table: Table, name: str, option: str, allows_dates: bool) -> NDArray:
    """Return float64 values, with NaN for empty cells.

    Times of day and durations are in seconds. With `allows_dates`, dates are in days since 1970.
    """
    index = _find_column(table, name, option)
    table.decimal = table.decimal if table.decimal == "," else detect_decimal_mark(table, [index])
    if numbers := read_numbers(table, [index]):
        return numbers[index]
    text = _read_text_column(table, index)
    if allows_dates and is_date_column(text):
        return infer_dates(text)[1]
    return parse_quantities(text, detect_quantity(text) or Column(text.name))


def _find_column(table: Table, name: str, option: str) -> int:
    index, *extra_indices = table.select_columns([name], option)
    if extra_indices:
        raise DsnError(f"{option} names {name!r}, which has several columns. Name one of them.")
    return index


def _read_text_column(table: Table, index: int) -> TextColumn:
    return read_text(table, [index])[index]
