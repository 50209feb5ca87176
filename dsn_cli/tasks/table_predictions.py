"""The table-specific parts of `dsn predict`: copied columns and out-of-range counts."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from dsn_cli.data.messages import format_count
from dsn_cli.data.tables.named_columns import read_raw_column
from dsn_cli.data.tables.output import create_text_column
from dsn_cli.data.tables.table import Table
from dsn_cli.errors import DsnError
from dsn_cli.files import escape_csv_cell
from dsn_cli.networks.network import Network
from dsn_cli.splines.columns import ColumnSplines

_MAX_LISTED_COLUMNS = 12


def read_copied_columns(table: Table | None, names: Sequence[str]) -> dict[str, pa.Array]:
    """Return the columns of `--keep` as text, with formulas escaped for spreadsheets."""
    columns = {}
    for name in names:
        if table is None:
            raise DsnError("--keep requires a table as input, but got images. Remove it.")
        cells = read_raw_column(table, name, "--keep").combine_chunks().dictionary_encode()
        codes = cells.indices.to_numpy()
        columns[escape_csv_cell(name)] = create_text_column(cells.dictionary.to_pylist(), codes)
    return columns


def prepend_copied_columns(copied: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Return the `copied` columns followed by `columns`, or raise if they share a header."""
    if shared_names := copied.keys() & columns.keys():
        raise DsnError(
            f"--keep {min(shared_names)}: the output has a column of that name. "
            "Rename the input column."
        )
    return copied | columns


def describe_out_of_range_rows(network: Network, inputs: NDArray) -> list[str]:
    """Return a note that counts, for each column, the raw `inputs` outside the training range."""
    if not (ranges := network.interface.input_ranges):
        return []
    counts = {}
    for column in network.interface.get_columns():
        if column.name in ranges:
            values = inputs.reshape(len(inputs), -1)[:, column.first_input]
            low, high = ranges[column.name]
            if count := int(((values < low) | (values > high)).sum()):
                counts[column.name] = count
    if not counts:
        return []
    names = sorted(counts, key=lambda name: -counts[name])
    descriptions = [
        f"{format_count(counts[name], 'row')} in {name!r}" for name in names[:_MAX_LISTED_COLUMNS]
    ]
    if remaining_count := len(names) - len(descriptions):
        descriptions.append(f"and rows in {format_count(remaining_count, 'more column')}")
    is_flat = any(isinstance(module, ColumnSplines) for module in network.body.modules())
    behavior = "is flat" if is_flat else "extrapolates"
    return [f"Outside the training range, where the model {behavior}: {', '.join(descriptions)}."]
