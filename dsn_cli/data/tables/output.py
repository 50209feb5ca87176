"""Writes columns of predictions as CSV."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from dsn_cli.files import escape_csv_cell, replace_atomically


def create_text_column(names: Sequence[str], codes: NDArray) -> pa.Array:
    """Return `names[code]` for each code, escaped so that no spreadsheet runs it as a formula."""
    return pa.DictionaryArray.from_arrays(codes, [escape_csv_cell(name) for name in names])


def save_columns(path: Path, columns: dict[str, pa.Array | NDArray]) -> None:
    """Write `columns` as CSV to `path`, replacing the file atomically."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        write_columns(file, columns)


def write_columns(file: BinaryIO, columns: dict[str, pa.Array | NDArray]) -> None:
    """Write `columns` as CSV with a header. Text is quoted only if some string requires it."""
    table = pa.table(columns)
    dictionaries = [
        column.chunk(0).dictionary
        for column in table.columns
        if pa.types.is_dictionary(column.type)
    ]
    strings = [
        *columns,
        *(string for dictionary in dictionaries for string in dictionary.to_pylist()),
    ]
    # A spreadsheet may also split at semicolons and tabs, and evaluate a formula after one.
    is_unquoted = not any(re.search(r'[,;"\t\r\n]', string) for string in strings)
    if is_unquoted:  # Arrow always quotes the header
        file.write(f"{','.join(columns)}\n".encode())
    quoting_style = "none" if is_unquoted else "needed"
    options = pyarrow.csv.WriteOptions(
        include_header=not is_unquoted, batch_size=2**13, quoting_style=quoting_style
    )
    pyarrow.csv.write_csv(table, file, options)
