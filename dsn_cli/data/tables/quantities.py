"""Parses numbers with a currency or percent sign, times of day and durations."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dsn_cli.data.tables.categories import LOW_CARDINALITY, parse_booleans
from dsn_cli.data.tables.cells import NUMBER, SIGN, SIGNED_NUMBER, TextColumn, strip_signs
from dsn_cli.networks.table_schema import Column

_MIN_MATCH_FRACTION = 0.9
_TWO_FIELDS = r"-?\d+:[0-5]\d"
_SECONDS_FIELD = r":[0-5]\d(\.\d+)?"
_TIME_OF_DAY = (
    rf"([01]?\d|2[0-4]):[0-5]\d({_SECONDS_FIELD})?|"
    rf"(0?[1-9]|1[012])(:[0-5]\d({_SECONDS_FIELD})?)?\pZ?(?i:[ap]\.?m\.?)"
)
_CLOCK = rf"{_TIME_OF_DAY}|{_TWO_FIELDS}({_SECONDS_FIELD})?"
_CLOCK_FIELDS = r"^-?(?P<hours>\d+):?(?P<minutes>\d*):?(?P<seconds>[\d.]*)"
_SECONDS = r"-?\d+(\.\d+)?(e[-+]?\d+)? s"  # how `formats` converts duration types
_TERM = r"\d+(\.\d+)? ?((?i:(day|hour|hr|minute|min|second|sec)s?)|[dhs]|[mun]s)"
_SHORT_MINUTES = r"-?\d+ ?m"  # only among other durations: "m" is also meters or millions
# "P1M" is excluded, as the length of a month varies.
_INTERVAL = (
    rf"-?\d+ days?,? \+?\d\d?:[0-5]\d{_SECONDS_FIELD}|-?({_TERM} ?)+(\d+ ?m ?)?({_TERM} ?)*|"
    rf"-?\d+ ?m ?{_TERM}|P\d+D|P(\d+D)?T(\d+H|\d+M|\d+(\.\d+)?S)+"
)
_DURATION = f"{_CLOCK}|{_SECONDS}|{_INTERVAL}"
_PANDAS_SPELLINGS = ((r"d([ \d]|$)", r"days\1"), ("(hr|min|sec)s", r"\1"))


def detect_quantity(text: TextColumn) -> Column | None:
    """Return the `Column` for numbers with a unit sign, times or durations, or else None."""
    if not text.table.rules.parses_quantities or not text.has_value.any():
        return None
    pattern = f"{_DURATION}|{_SHORT_MINUTES}"
    if _is_predominant(text, pattern) and text.match_pattern(_DURATION).any():
        if (text.match_pattern(_TIME_OF_DAY) == text.match_pattern(pattern)).all():
            return Column(text.name, "time")
        if (text.match_pattern(_TWO_FIELDS) == text.match_pattern(pattern)).all():
            return Column(text.name, "time", "h:mm")
        return Column(text.name, "duration")
    is_signed = text.match_pattern(SIGNED_NUMBER)
    if is_signed.any() and _is_predominant(text, f"{SIGNED_NUMBER}|{NUMBER}"):
        signs = _extract_signs(text.cells.filter(is_signed)).value_counts().to_pylist()
        if len(signs) == 1 or text.has_value.sum() > LOW_CARDINALITY:
            return Column(text.name, unit=max(signs, key=lambda sign: sign["counts"])["values"])
    return None


def _is_predominant(text: TextColumn, pattern: str) -> bool:
    """Return whether all distinct values match `pattern`, or so many that others are errors."""
    match_count, value_count = text.match_pattern(pattern).sum(), text.has_value.sum()
    return match_count == value_count or match_count > max(
        _MIN_MATCH_FRACTION * value_count, LOW_CARDINALITY
    )


def _extract_signs(cells: pa.Array) -> pa.Array:
    return pc.extract_regex(cells, f"(?P<sign>{SIGN})").flatten()[0]


def parse_quantities(text: TextColumn, column: Column) -> NDArray:
    """Return a float for each row of a `number`, `time` or `duration` column; NaN if empty."""
    if column.kind != "number":
        return _parse_seconds(text, column)[text.codes]
    if not text.table.rules.parses_quantities:
        raise text.create_non_numeric_error()
    booleans = None if column.unit else parse_booleans(text)
    return (_parse_signed_numbers(text, column.unit) if booleans is None else booleans)[text.codes]


def _parse_signed_numbers(text: TextColumn, unit: str | None) -> NDArray:
    """Return the number in each distinct cell, whose sign must be `unit`.

    A currency sign is optional. A percent sign is not, as 5% can be saved as 5 or as 0.05.
    """
    is_signed, is_percentage = text.match_pattern(SIGNED_NUMBER), text.match_pattern(".*%.*")
    if unit is None and (is_invalid := is_signed & is_percentage).any():
        remedy = "Write it without the sign, on the scale of the training file (5 or 0.05 for 5%)."
        raise text.create_cell_error(
            is_invalid, "has a percent sign, unlike the training values", remedy
        )
    signs = _extract_signs(pc.if_else(is_signed, text.cells, None))
    if is_signed.any():
        unit = unit or signs.drop_null()[0].as_py()
        if (is_invalid := np.array(pc.not_equal(signs, unit).fill_null(False))).any():
            remedy = f"Convert the column to {unit}."
            raise text.create_cell_error(is_invalid, f"is not in {unit}, the column's unit", remedy)
    # Amounts in these currencies group thousands with commas, and do not have three decimals.
    is_mark_known = unit in ("$", "£") and text.table.decimal == "."
    numbers = text.parse_numbers(strip_signs(text.cells), is_mark_known)
    if unit == "%" and (is_invalid := ~is_signed & (np.abs(numbers) > 0)).any():
        if text.table.has_percent_format(text.column):
            return np.where(is_signed, numbers, 100 * numbers)
        remedy = "Write each cell with its sign, such as 5%."
        raise text.create_cell_error(is_invalid, "can be a percentage or a fraction", remedy)
    return numbers


def _parse_seconds(text: TextColumn, column: Column) -> NDArray:
    """Return the seconds of each distinct cell. A time of day counts from midnight."""
    import pandas as pd

    has_two_fields = text.match_pattern(_TWO_FIELDS)
    if column.kind == "duration" and has_two_fields.any():
        cause = "can be hours and minutes, or minutes and seconds"
        raise text.create_cell_error(has_two_fields, cause, "Write it as h:mm:ss.")
    if column.unit and (is_invalid := text.has_value & ~has_two_fields).any():
        cause = "does not have two fields, as the column's other values do"
        raise text.create_cell_error(is_invalid, cause, "Write it in their form, such as 45:30.")
    seconds = np.full(len(text.cells), np.nan)
    is_clock, is_seconds = text.match_pattern(_CLOCK), text.match_pattern(_SECONDS)
    seconds[is_clock] = _parse_clock(text.cells.filter(is_clock))
    seconds[is_seconds] = pc.utf8_rtrim(text.cells.filter(is_seconds), " s").cast(pa.float64())
    is_interval = text.match_pattern(f"{_INTERVAL}|{_SHORT_MINUTES}") & ~is_seconds
    cells = text.cells.filter(is_interval)
    cells = pc.if_else(pc.starts_with(cells, "P"), cells, pc.utf8_lower(cells))
    for pattern, replacement in _PANDAS_SPELLINGS:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    seconds[is_interval] = pd.to_timedelta(cells.to_pandas(), errors="coerce") / pd.Timedelta("1s")
    if (is_invalid := text.has_value & ~np.isfinite(seconds)).any():
        if (is_fraction := is_invalid & text.match_pattern(r"\d*[.,]\d+")).any():
            # Workbooks store a duration as fractional days; only the cell format marks it as one.
            remedy = (
                "Write it as h:mm:ss or with a unit, such as 90 min. "
                "In a workbook, give the column the cell format [h]:mm:ss."
            )
            cause = f"is a number without a unit, but the column holds a {column.kind}"
            raise text.create_cell_error(is_fraction, cause, remedy)
        option = text.table.options.format_option(
            "missing", text.cells[is_invalid.argmax()].as_py()[:40]
        )
        remedy = f"Write it as h:mm:ss or with a unit, such as 90 min; empty it; or set {option}."
        raise text.create_cell_error(
            is_invalid, f"is not a {column.kind}, unlike the other values", remedy
        )
    return seconds


def _parse_clock(cells: pa.Array) -> NDArray:
    """Return the seconds of cells such as 17:05, -26:00:30.5 and 5 PM."""
    hours, minutes, seconds = (
        np.array(pc.utf8_lpad(field, 1, "0").cast(pa.float64()))
        for field in pc.extract_regex(cells, _CLOCK_FIELDS).flatten()
    )
    is_am, is_pm, is_negative = (
        np.array(pc.match_substring(cells, mark, ignore_case=True), bool) for mark in "ap-"
    )
    hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
    return np.where(is_negative, -1, 1) * (3600 * hours + 60 * minutes + seconds)
