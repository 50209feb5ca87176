"""The Parquet, NPZ and in-memory tables, and `open_table`, which selects a format by suffix."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.messages import format_names
from dsn_cli.data.tables.delimited import DelimitedTable
from dsn_cli.data.tables.table import (
    Table,
    check_archive_size,
    check_size,
    normalize_name,
    translate_read_errors,
)
from dsn_cli.errors import DsnError

if TYPE_CHECKING:
    import pandas as pd

_BLOCK_CELLS = 2**20
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NPZ_DESCRIPTION = "NPZ, with arrays of numbers or strings"


class ParquetTable(Table):
    """A Parquet file or a directory of parts. Subdirectories such as `year=2024` add columns."""

    path: Path

    def __init__(self, path: Path, options: ReadOptions, expected_names: Sequence[str]) -> None:
        from pyarrow import dataset

        super().__init__(path, options)
        streaming_format = dataset.ParquetFileFormat(pre_buffer=False, use_buffered_stream=True)
        with translate_read_errors(path, "Parquet"):
            self._dataset = dataset.dataset(path, format=streaming_format, partitioning="hive")
            schemas = [self._dataset.schema]
            if self.rules.uses_file_types and path.is_dir():
                schemas += [fragment.physical_schema for fragment in self._dataset.get_fragments()]
                schema = _unify_schemas(schemas, path)
                self._dataset = dataset.dataset(
                    path, schema, format=streaming_format, partitioning="hive"
                )
            self.names = [normalize_name(name) for name in self._dataset.schema.names]
            self.declared_categories = _find_declared_categories(self, schemas)
            _check_dimensions(path, self._dataset.count_rows(), len(self.names))

    def iterate_blocks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self._dataset.schema.field(column).name for column in columns]
        block_rows = max(_BLOCK_CELLS // len(self.names), 1024)
        with translate_read_errors(self.path, "Parquet"):
            for batch in self._dataset.to_batches(names, batch_size=block_rows, use_threads=False):
                yield [_convert_cells(batch[name], self, name) for name in names]


class NpzTable(Table):
    """An NPZ archive, in which a vector is a column and a matrix X is the columns X_0, X_1, …

    With `options.keeps_shape`, an array of over two axes goes to `shaped_arrays` instead, unless it
    is in `expected_names`.
    """

    path: Path

    def __init__(self, path: Path, options: ReadOptions, expected_names: Sequence[str]) -> None:
        super().__init__(path, options)
        with translate_read_errors(path, _NPZ_DESCRIPTION):
            check_archive_size(path)
            with np.load(path, allow_pickle=False) as archive:
                arrays = {normalize_name(name): np.atleast_1d(archive[name]) for name in archive}
        row_count = len(max(arrays.values(), key=np.size, default=()))
        if mismatched_names := [name for name, array in arrays.items() if len(array) != row_count]:
            if set(mismatched_names) & set(expected_names):
                shapes = ", ".join(f"{name} is {array.shape}" for name, array in arrays.items())
                raise DsnError(f"In {path}, {shapes}. Save the arrays with one row per sample.")
            self.notes.append(
                f"Excluded, as they lack one row per sample: {format_names(mismatched_names)}."
            )
        self._columns: list[np.ndarray] = []
        for name, array in arrays.items():
            if name in mismatched_names:
                continue
            first_column = len(self.names)
            _check_dimensions(path, row_count, first_column)
            if array.ndim > 2 and options.keeps_shape and name not in expected_names:
                self.shaped_arrays[name] = array
            else:
                column_count = array.size // row_count
                check_size(path, row_count, first_column + column_count)
                self._columns += list(array.reshape(row_count, column_count).T)
                self.names += [
                    f"{name}_{i}" if array.ndim > 1 else name for i in range(column_count)
                ]
            self.column_groups[name] = list(range(first_column, len(self.names)))

    def iterate_blocks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        block_rows = max(_BLOCK_CELLS // len(self.names), 1024)
        with translate_read_errors(self.path, _NPZ_DESCRIPTION):
            for start in range(0, len(self._columns[0]), block_rows):
                block = {
                    self.names[column]: self._columns[column][start : start + block_rows]
                    for column in columns
                }
                yield [
                    _convert_cells(_convert_to_arrow(values), self, name)
                    for name, values in block.items()
                ]


class MemoryTable(Table):
    """An Arrow table, or a DataFrame without its index. It is parsed as its Parquet file is."""

    def __init__(self, data: pa.Table | pd.DataFrame, options: ReadOptions) -> None:
        super().__init__("The table", options)
        data = data if isinstance(data, pa.Table) else convert_dataframe(data)
        self._data, self.names = data, [normalize_name(name) for name in data.column_names]
        _check_dimensions(self.path, len(data), len(self.names))
        self.declared_categories = _find_declared_categories(self, [data.schema])

    def iterate_blocks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        block_rows = max(_BLOCK_CELLS // len(self.names), 1024)
        for batch in self._data.to_batches(block_rows):
            yield [_convert_cells(batch[column], self, self.names[column]) for column in columns]


def convert_dataframe(frame: pd.DataFrame) -> pa.Table:
    """Return the columns of `frame` as an Arrow table, with their labels converted to strings."""
    columns = [_convert_series(series) for _, series in frame.items()]
    return pa.table(columns, [str(name) for name in frame.columns])


def _convert_series(series: pd.Series) -> pa.Array:
    """Convert a DataFrame's column. Mixed types, intervals and periods become strings."""
    if series.dtype == "category" and series.cat.categories.dtype.kind == "O":
        return pa.array(series.astype("string")).dictionary_encode()
    series = (series.sparse.to_dense() if hasattr(series, "sparse") else series).infer_objects()
    is_text = series.dtype.kind == "O" and series.dtype != "category"
    try:
        return pa.array(series.astype("string") if is_text else series)
    except pa.ArrowException as error:
        raise DsnError(
            f"Column {series.name!r} has the type {series.dtype}, not real numbers or text. "
            "Convert it."
        ) from error


def _convert_to_arrow(values: np.ndarray) -> pa.Array:
    """Convert a vector. Arrow requires the native byte order, and has no unit above a second."""
    dtype = values.dtype.newbyteorder("=")
    if dtype.kind in "mM" and dtype != "M8[D]":
        unit = np.datetime_data(dtype)[0]
        dtype = np.dtype(f"{dtype.kind}8[{unit if unit in _TICKS_PER_SECOND else 's'}]")
    return pa.array(values.astype(dtype))


def _unify_schemas(schemas: Sequence[pa.Schema], path: Path) -> pa.Schema:
    """Return a schema with the columns of all parts, each in a type that fits all its values."""
    types: dict[str, set[pa.DataType]] = {}
    for field in (field for schema in schemas for field in schema):
        value_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        types.setdefault(field.name, set()).add(value_type)
    fields = []
    for name, part_types in types.items():
        part_schemas = [pa.schema({name: part_type}) for part_type in part_types]
        try:
            fields += pa.unify_schemas(part_schemas, promote_options="permissive")
        except pa.ArrowTypeError as error:
            if any(map(pa.types.is_duration, part_types)):  # a cast to text would lose the unit
                raise DsnError(
                    f"{path}, column {name!r} has the types "
                    f"{format_names(sorted(map(str, part_types)))} in different parts. "
                    "Save all parts with one type."
                ) from error
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def _find_declared_categories(table: Table, schemas: Sequence[pa.Schema]) -> set[int]:
    """Return the columns that are categorical in Arrow's types or in pandas' metadata."""
    if not table.rules.uses_file_types:
        return set()
    names = set()
    for schema in schemas:
        names |= {
            normalize_name(field.name) for field in schema if pa.types.is_dictionary(field.type)
        }
        for record in (schema.pandas_metadata or {}).get("columns", ()):
            if record["pandas_type"] == "categorical":
                names.add(normalize_name(str(record.get("field_name", record["name"]))))
    return {index for index, name in enumerate(table.names) if name in names}


def _check_dimensions(path: Path | str, row_count: int, column_count: int) -> None:
    check_size(path, row_count, column_count)
    if not row_count:
        raise DsnError(f"{path} has no rows. Add the data.")


def _convert_cells(cells: pa.Array, table: Table, name: str) -> pa.Array:
    """Return numbers unchanged, and all other types as strings, such as "90 s" for a duration."""
    if pa.types.is_dictionary(cells.type):
        values = cells.dictionary
        if pa.types.is_string_view(values.type):  # polars' type, for which Arrow has no `take`
            values = values.cast(pa.string())
        cells = values.take(cells.indices)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells
    if pa.types.is_duration(cells.type) and table.rules.uses_file_types:
        ticks = cells.cast(pa.int64()).cast(pa.float64(), safe=False)
        seconds = pc.divide(ticks, _TICKS_PER_SECOND[cells.type.unit]).cast(pa.string())
        return pc.binary_join_element_wise(seconds, "s", " ")
    try:
        return cells.cast(pa.float64() if pa.types.is_decimal(cells.type) else pa.string())
    except pa.ArrowException as error:
        raise DsnError(
            f"{table.path}, column {name!r} has the type {cells.type}, not numbers or text. "
            "Convert it, or add it to data.exclude."
        ) from error


_FORMATS: dict[str, Callable[..., Table]] = {".npz": NpzTable}
_FORMATS |= dict.fromkeys((".parquet", ".pq"), ParquetTable)
_FORMATS |= dict.fromkeys((".csv", ".tsv", ".txt", ".gz", ".xlsx"), DelimitedTable)


def open_table(path: Path, options: ReadOptions, expected_names: Sequence[str]) -> Table:
    """Open a table in the format of its suffix or, for an unknown suffix, of `options.name`.

    Args:
        path: A file, or a directory of Parquet parts.
        options: The parsing options.
        expected_names: Column names that the header should have.

    Raises:
        DsnError: If the file is missing, invalid, too large or in an unsupported format.
    """
    suffix = ".parquet" if path.is_dir() else path.suffix.lower()
    if not path.is_file() and not path.is_dir():
        cause = "is not a regular file" if path.exists() else "does not exist"
        raise DsnError(f"{path} {cause}. Give the path of a CSV, Excel, Parquet or NPZ file.")
    if suffix in (".xls", ".ods", ".json", ".jsonl", ".npy", ".zip"):
        raise DsnError(f"Cannot read {suffix} files. Save {path} as CSV, .xlsx, Parquet or NPZ.")
    check_size(path, byte_count=path.stat().st_size)
    table_class = _FORMATS.get(suffix) or _FORMATS.get(f".{options.name}", DelimitedTable)
    return table_class(path, options, expected_names)
