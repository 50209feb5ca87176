"""Infers the kind of each input column, and excludes identifiers and target leaks."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data import leaks
from dsn_cli.data.messages import format_names
from dsn_cli.data.raw import EMPTY_CODE
from dsn_cli.data.tables import categories
from dsn_cli.data.tables.cells import TextColumn
from dsn_cli.data.tables.encoding import find_empty_rows
from dsn_cli.data.tables.quantities import detect_quantity, parse_quantities
from dsn_cli.data.tables.table import Table, get_name_key
from dsn_cli.data.tables.times import infer_dates, is_date_column
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import Column

_IDENTIFIER_NAME = (
    r"(.* )?(id|key)|id .*|index|idx|level 0|no\.?|nr\.?|#|row ?(id|names?|number|no)?"
)
_IDENTIFIERS = "Excluded as identifiers, with a new value in all or most rows"
_SPARSE_IDENTIFIERS = "Identifiers, of which only the indicator of empty cells is an input"
_SORTED_COUNTERS = "Excluded as counters of rows sorted by the target (data.keep keeps them)"
_SUSPECTED_LEAKS = "Warning: these nearly determine the target (data.exclude removes them)"
_RECODED = "These columns are the target recoded"
_INDICATORS = "With an indicator input for empty cells"
_EMPTY_COLUMNS = "Excluded as empty"
_WARNINGS = (_IDENTIFIERS, _SPARSE_IDENTIFIERS, _SORTED_COUNTERS, _SUSPECTED_LEAKS, _EMPTY_COLUMNS)
_QUANTITIES = {
    "number": "Numbers in {unit}",
    "time": "Times, in seconds since midnight",
    "duration": "Durations, in seconds",
}
# The heading of a column's note, and its `Column` and row values (None if it is excluded).
ColumnInference = tuple[str, tuple[Column, NDArray] | None]


@dataclass(frozen=True, kw_only=True)
class InputInference:
    """The parsed input columns of a training table, and the targets to check them against.

    `numbers` and `texts` are keyed by column index, and are emptied to free their memory.
    """

    table: Table
    feature_indices: list[int]  # the candidate input columns
    categorical_indices: list[int]  # `data.categorical`
    keep_indices: list[int]  # `data.keep`
    code_indices: set[int]  # categorical by their stored type, or by their leading zeros
    numbers: dict[int, NDArray]
    texts: dict[int, TextColumn]
    targets: NDArray  # of the rows in `has_target`
    has_target: NDArray  # a mask of the table's rows

    def infer_columns(self) -> tuple[list[Column], dict[str, NDArray]]:
        """Return the schemas of the input columns, and their numbers or category codes by name.

        Raises:
            DsnError: If a cell is invalid, an input is the target recoded, or no input remains.
        """
        table, has_target = self.table, self.has_target
        column_schemas, values, names_by_heading = [], {}, defaultdict(list)
        for column in self.feature_indices:
            name = table.names[column]
            infer_column = self._infer_text if column in self.texts else self._infer_numbers
            heading, result = infer_column(column)
            names_by_heading[heading].append(name)
            if result is None:
                continue
            column_schema, values[name] = result
            if table.rules.derives_inputs and find_empty_rows(*result)[has_target].any():
                column_schema = replace(column_schema, has_indicator=True)
                names_by_heading[_INDICATORS].append(name)
            column_schemas.append(column_schema)
            if len(self.feature_indices) > 1 and (leak := self._find_leak(column, *result)):
                names_by_heading[leak].append(name)
        if names := names_by_heading.get(_RECODED):
            argument = names[0] if len(names) == 1 else f"[{','.join(names)}]"
            exclude = table.options.format_option("exclude", argument)
            keep = table.options.format_option("keep", argument)
            raise DsnError(
                f"{_RECODED}: {format_names(names)}. The scores would be perfect and meaningless. "
                f"Set {exclude}, or {keep} if the values are known at the time of prediction."
            )
        headings_by_note = {
            f"{heading}: {format_names(column_names)}.": heading
            for heading, column_names in names_by_heading.items()
        }
        notes = sorted(headings_by_note)
        table.notes += notes
        table.warnings += [note for note in notes if headings_by_note[note] in _WARNINGS]
        if not values and not table.shaped_arrays:
            raise DsnError(" ".join([f"{table.path} has no input column. Add one.", *notes]))
        return column_schemas, values

    def _find_leak(self, column: int, column_schema: Column, values: NDArray) -> str | None:
        """Return the note heading if a column's values or empty cells determine the target."""
        targets, has_target, heading = self.targets, self.has_target, None
        options = self.table.options
        can_raise = options.rejects_leaks and options.rules >= 3 and column not in self.keep_indices
        # An age or a trend can follow a date exactly, so a date's values only cause a warning.
        variants = [(values[has_target], can_raise and column_schema.kind != "date")]
        if (is_empty := find_empty_rows(column_schema, values)[has_target]).any():
            variants.append((is_empty.astype(float), can_raise))
        for cells, is_strict in variants:
            if leaks.is_suspected_leak(cells, targets):
                if is_strict and leaks.is_recoded_target(cells, targets):
                    return _RECODED
                heading = _SUSPECTED_LEAKS
        return heading

    def _infer_text(self, column: int) -> ColumnInference:
        text, format_option = self.texts.pop(column), self.table.options.format_option
        remedy = f"or exclude the column with {format_option('exclude', text.name)}"
        if not text.is_filled.any():
            return _EMPTY_COLUMNS, None
        is_inferred, is_code = column not in self.categorical_indices, column in self.code_indices
        if is_inferred:
            if is_date_column(text):
                column_schema, days = infer_dates(text)
                return _describe_dates(column_schema), (column_schema, days)
            if not is_code and (quantity := detect_quantity(text)):
                heading = _QUANTITIES[quantity.kind].format(unit=quantity.unit)
                return heading, (quantity, parse_quantities(text, quantity))
            if not (is_code or (_is_identifier_name(text.name) and categories.is_identifier(text))):
                extra_remedy = (
                    f"; for categories, set {format_option('categorical', text.name)}, {remedy}"
                )
                categories.check_not_malformed_numbers(text, extra_remedy)
            if categories.is_identifier(text):
                codes = np.where(text.is_filled, 0, EMPTY_CODE)[text.codes]
                empty_count = (codes[self.has_target] == EMPTY_CODE).sum()
                if self.table.rules.derives_inputs and empty_count >= categories.LOW_CARDINALITY:
                    return _SPARSE_IDENTIFIERS, (Column(text.name, "category"), codes)
                return _IDENTIFIERS, None
        drops_rare = is_inferred and self.table.rules.drops_rare_categories
        if is_code:
            remedy = f"read them as numbers with {format_option('keep', text.name)}, {remedy}"
        is_verbatim = not is_inferred or column in self.table.declared_categories
        names = categories.infer_categories(
            text, is_verbatim, drops_rare, f"Merge categories, {remedy}."
        )
        column_schema = Column(text.name, "category", categories=names)
        codes = categories.encode_categories(text, names)
        return "Categories, an input for each value", (column_schema, codes)

    def _infer_numbers(self, column: int) -> ColumnInference:
        numbers, is_inferred = self.numbers.pop(column), column not in self.keep_indices
        if np.isnan(numbers).all():
            return _EMPTY_COLUMNS, None
        result = Column(self.table.names[column]), numbers
        # Years or prices can also be unique, so the name must indicate an identifier.
        has_identifier_name = is_inferred and _is_identifier_name(self.table.names[column])
        if (
            has_identifier_name
            and not (numbers % 1).any()
            and len(np.unique(numbers)) == len(numbers)
        ):
            return _IDENTIFIERS, None
        if not (is_inferred and leaks.is_row_counter(numbers)):
            is_constant = np.nanmin(numbers) == np.nanmax(numbers)
            return "Constant numbers" if is_constant else "Numbers", result
        can_drop = self.table.rules.drops_sorted_counters and len(self.feature_indices) > 1
        if can_drop and leaks.is_target_sorted_by(numbers[self.has_target], self.targets):
            return _SORTED_COUNTERS, None
        return "Row counters (if identifiers, use data.exclude)", result


def _describe_dates(column: Column) -> str:
    description = "Dates, in days since 1970"
    if column.date_parts:
        description += f", with their {', '.join(column.date_parts)}"
    if years := column.inferred_years:
        description += f" (two-digit years are read as {years[0]} to {years[1]})"
    return description


def _is_identifier_name(name: str) -> bool:
    key = get_name_key(re.sub(r"(?<=[a-z])(?=I[dD]$)", " ", name))
    return bool(re.fullmatch(_IDENTIFIER_NAME, key))
