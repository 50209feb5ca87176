"""Encodes a table's columns as a network's inputs, according to a `TableSchema`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.messages import format_count, format_names
from dsn_cli.data.raw import EMPTY_CODE, UNKNOWN_CODE, EncodedSamples
from dsn_cli.data.tables.categories import encode_categories
from dsn_cli.data.tables.cells import TextColumn, detect_decimal_mark, read_numbers, read_text
from dsn_cli.data.tables.quantities import parse_quantities
from dsn_cli.data.tables.table import Table, check_size
from dsn_cli.data.tables.times import compute_date_part, parse_dates
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import Column, TableSchema


def find_empty_rows(column: Column, values: NDArray) -> NDArray:
    """Return a mask of the empty cells among a column's numbers or category codes."""
    return values == EMPTY_CODE if column.kind == "category" else np.isnan(values)


def encode_inputs(
    schema: TableSchema, table: Table, values: dict[str, NDArray], row_mask: NDArray
) -> NDArray:
    """Return float64 inputs of shape (selected rows, inputs).

    Args:
        schema: The columns to encode.
        table: Their source, which receives a note on the empty cells.
        values: Each column's numbers or category codes. It is emptied, to free their memory.
        row_mask: Which of the table's rows to encode.
    """
    remedy = "Split it." if table.options.as_flags else "Remove columns with data.exclude."
    value_count = sum(column.value_count for column in schema.columns)
    check_size(table.path, len(row_mask), value_count, remedy=remedy)
    inputs = np.zeros((row_mask.sum(), len(schema.get_input_names())), order="F")
    imputed_names, is_imputed = [], np.zeros(len(inputs), bool)
    for column in schema.columns:
        cells, block = values.pop(column.name)[row_mask], inputs[:, column.inputs]
        if column.kind == "category" and not column.categories:
            is_unknown = np.zeros(len(cells), bool)
        elif column.kind == "category":
            block[np.arange(len(cells)), cells.clip(0)] = 1
            is_unknown = cells < 0
        else:
            block[:, 0] = cells
            is_unknown = np.isnan(cells)
        for index, date_part in enumerate(column.date_parts, 1):
            block[:, index] = compute_date_part(cells, date_part)
        block[is_unknown] = np.nan
        if column.has_indicator:
            is_empty = find_empty_rows(column, cells)
            block[is_empty, -1] = 1
            is_unknown &= ~is_empty
        if is_unknown.any():
            imputed_names.append(column.name)
            is_imputed |= is_unknown
    if imputed_names:
        table.notes.append(
            "Empty cells and unknown categories get their column's typical value: "
            f"{format_count(is_imputed.sum(), 'row')}, in {format_names(imputed_names)}."
        )
    return inputs


def apply_schema_options(schema: TableSchema, options: ReadOptions) -> ReadOptions:
    """Return the options with which to open a table for the network that `schema` describes."""
    rules = 1 if options.rules == 1 else schema.rules  # version 1 also applies to the test file
    missing = [*schema.missing, *options.missing]
    return options.model_copy(update={"rules": rules, "missing": missing})


def encode_samples(
    schema: TableSchema,
    table: Table,
    target_names: Sequence[str],
    classes: Sequence[str] | None,
    requires_valid_targets: bool = False,
) -> EncodedSamples:
    """Encode a table for an existing network.

    Args:
        schema: The network's columns.
        table: The new rows. It must have each input column, and may have the targets. Open it
            with `apply_schema_options`.
        target_names: The target columns.
        classes: The network's classes, or None for a regression.
        requires_valid_targets: Whether a regression target that cannot be parsed is an error.
            Otherwise it is reported in a note, and no targets are returned.
    """
    indices = _match_columns(schema, table, target_names)
    stored_targets = {column.name: column for column in schema.targets}
    targets = [stored_targets.get(name) or Column(name) for name in target_names]
    targets = targets if indices.keys() >= set(target_names) else []
    numeric_columns = [
        column
        for column in schema.columns + ([] if classes else targets)
        if column.kind == "number"
    ]
    table.decimal = detect_decimal_mark(table, [indices[column.name] for column in numeric_columns])
    numbers = read_numbers(
        table, [indices[column.name] for column in numeric_columns if column.unit != "%"]
    )
    texts = read_text(table, [index for index in indices.values() if index not in numbers])

    def parse_values(column: Column) -> NDArray:
        index = indices[column.name]
        return numbers.pop(index) if index in numbers else _parse_text(texts.pop(index), column)

    values = {column.name: parse_values(column) for column in schema.columns}
    row_count = max(map(len, values.values()), default=0)
    inputs = encode_inputs(schema, table, values, np.ones(row_count, bool))
    target_values, unknown_classes = None, list[str]()
    if targets and classes:
        target_values, unknown_classes = _encode_names(texts[indices[target_names[0]]], classes)
    elif targets:
        try:
            target_values = np.stack([parse_values(column) for column in targets], 1)
        except DsnError as error:
            if requires_valid_targets:
                raise
            table.notes.append(f"No score: {error}")
    return EncodedSamples(inputs, target_values, list(dict.fromkeys(table.notes)), unknown_classes)


def _parse_text(text: TextColumn, column: Column) -> NDArray:
    """Return each row's number or category code."""
    if column.kind == "date":
        return parse_dates(text, column)
    if column.kind != "category":
        return parse_quantities(text, column)
    codes, unknown_names = _encode_names(text, column.categories)
    if unknown_names and column.categories:
        text.table.notes.append(
            f"Treated as unknown, for a category of {column.name!r} that was unseen or rare in "
            f"training: {format_count((codes == UNKNOWN_CODE).sum(), 'row')}, "
            f"with {format_names(unknown_names, 3)}."
        )
    return codes


def _encode_names(text: TextColumn, categories: Sequence[str]) -> tuple[NDArray, list[str]]:
    """Return each row's code, and the distinct cells that match no category."""
    codes = encode_categories(text, categories)
    return codes, text.cells.take(np.unique(text.codes[codes == UNKNOWN_CODE])).to_pylist()


def _match_columns(schema: TableSchema, table: Table, targets: Sequence[str]) -> dict[str, int]:
    """Return the table's column index for each input and target name that it has.

    If several names, such as x and X, match one column, only the exact match gets it.
    """
    if (column_count := schema.unnamed) and table.separator and len(table.names) != column_count:
        if len(table.names) != column_count - len(targets):
            raise DsnError(
                f"{table.path} has {format_count(len(table.names), 'column')}. It needs the "
                f"{column_count} of the training file, with or without the target, and no header."
            )
        table.names = [name for name in map(str, range(1, column_count + 1)) if name not in targets]
    names = [column.name for column in schema.columns]
    indices = {
        name: index for name in [*names, *targets] if (index := table.find_column(name)) is not None
    }
    use_counts = Counter(indices.values())
    indices = {
        name: index
        for name, index in indices.items()
        if table.names[index] == name or use_counts[index] == 1
    }
    if missing_names := format_names([name for name in names if name not in indices]):
        raise DsnError(
            f"{table.path} is missing {missing_names}. Add or rename it. {table.describe_columns()}"
        )
    return indices
