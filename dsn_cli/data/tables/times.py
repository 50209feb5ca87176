"""Parses dates and timestamps as days since 1970-01-01, in UTC if they name a time zone."""

import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dsn_cli.data.tables.cells import TextColumn
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import Column

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_TIME = r"(,?[ T]\d\d?:.*)?"
_DATE = (
    r"([12]\d{3}-(0\d|1[012])|\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|"
    rf"\d\d?[- ]{_MONTH}[-, ]+(\d\d){{1,2}}|{_MONTH} (\d\d?,? )?\d{{4}}){_TIME}"
)
_DOTTED_SHORT_DATE = rf"(0[1-9]|[12]\d|3[01])\.(0[1-9]|1[012])\.\d\d{_TIME}"
_YEAR_LAST = r"^(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.]"
_BEFORE_YEAR = rf"\d\d?[/.]\d\d?[/.]|\d\d?[- ]{_MONTH}[-, ]+"
_AFTER_YEAR = "$|[, T]"
_TIME_ZONE, _UTC = r".*:\d\d.*(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)", r".*(Z|UTC|GMT|[-+]00(:?00)?)"
# A constant, not the current year: the same file must always give the same inputs.
_LATEST_INFERRED_YEAR, _MIN_YEAR_GAP = 2039, 10
_SECONDS_PER_DAY = 86_400
DATE_PARTS = ("hour", "weekday", "month")


def is_date_column(text: TextColumn) -> bool:
    """Return whether most of the column's distinct values are dates."""
    return text.table.rules.detects_dates and _match_dates(text).sum() > text.is_filled.sum() / 2


def infer_dates(text: TextColumn) -> tuple[Column, NDArray]:
    """Return the `Column` for a training column of dates, and the days of each row."""
    dates, rules = _DateCells(text, None), text.table.rules
    column = Column(text.name, "date", date_order=dates.order)
    has_short_year = ~np.isnan(dates.short_years)
    days = dates.convert_to_days(pc.if_else(has_short_year, None, dates.cells))
    if rules.stores_year_pivot:
        years = _compute_years(days[~np.isnan(days)])
        if not len(years) and has_short_year.any():
            years = dates.infer_full_years()
            column = replace(column, inferred_years=[int(years.min()), int(years.max())])
        if len(years) and np.ptp(years) < 100:  # centered on the training years
            column = replace(column, year_pivot=int(years.min() + years.max()) // 2 - 49)
    if has_short_year.any():
        days = dates.convert_to_days(dates.expand_years(column.year_pivot))
    _check_dates(text, days)
    if rules.derives_inputs:
        filled_days = days[~np.isnan(days)]
        parts = [part for part in DATE_PARTS if np.ptp(compute_date_part(filled_days, part))]
        column = replace(column, date_parts=parts)
        if "hour" in parts:
            zone_count = text.match_pattern(_TIME_ZONE).sum()
            if not zone_count:
                column = replace(column, has_time_zone=False)
            elif zone_count == len(filled_days) > text.match_pattern(_UTC).sum():
                column = replace(column, has_time_zone=True)
    return column, days[text.codes]


def parse_dates(text: TextColumn, column: Column) -> NDArray:
    """Return the days of each row, parsed as the training column was; NaN for an empty cell."""
    dates = _DateCells(text, column.date_order)
    days = dates.convert_to_days(dates.expand_years(column.year_pivot))
    _check_dates(text, days)
    if column.inferred_years:
        first_year, last_year = column.inferred_years
        years = _compute_years(days)
        is_distant = abs(years - (first_year + last_year) / 2) > 50
        is_shifted = is_distant & ((years - first_year) % 100 <= last_year - first_year)
        if (is_invalid := is_shifted & text.has_value).any():
            cause = (
                "is in another century than the two-digit training years, "
                f"{first_year} to {last_year}"
            )
            raise text.create_cell_error(
                is_invalid, cause, "Train on a file with four-digit years."
            )
    if column.has_time_zone is not None:
        has_zone = text.match_pattern(_TIME_ZONE)
        if column.has_time_zone and (is_invalid := text.has_value & ~has_zone).any():
            remedy = "Add its UTC offset, such as +01:00."
            raise text.create_cell_error(
                is_invalid, "has no time zone, unlike the training values", remedy
            )
        if not column.has_time_zone and (is_invalid := has_zone & ~text.match_pattern(_UTC)).any():
            remedy = "Write it without the offset, in the time zone of the training file."
            raise text.create_cell_error(
                is_invalid, "has a time zone, unlike the training values", remedy
            )
    return days[text.codes]


def compute_date_part(days: NDArray, part: str) -> NDArray:
    """Return one of `DATE_PARTS` for each of `days` since 1970, as floats; NaN stays NaN."""
    timestamps = pa.array(_convert_to_datetimes(days), from_pandas=True)
    extract = {"hour": pc.hour, "weekday": pc.day_of_week, "month": pc.month}[part]
    return extract(timestamps).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _convert_to_datetimes(days: NDArray) -> NDArray:
    return np.round(days * (1000 * _SECONDS_PER_DAY)).astype("datetime64[ms]")


def _compute_years(days: NDArray) -> NDArray:
    return _convert_to_datetimes(days).astype("datetime64[Y]").astype(float) + 1970


def _match_dates(text: TextColumn) -> NDArray:
    accepts_dots = text.table.rules.stores_year_pivot
    return text.match_pattern(f"{_DATE}|{_DOTTED_SHORT_DATE}" if accepts_dots else _DATE)


class _DateCells:
    """The distinct dates of a column, with null for its other cells.

    Attributes:
        order: "dmy" or "mdy": that of the option, or else the one that the cells require, or else
            `default_order`. It is None if no cell depends on it.
        short_years: Each cell's two-digit year, or NaN. All are NaN under rules without a pivot.
    """

    def __init__(self, text: TextColumn, default_order: str | None) -> None:
        self.text, self.cells = text, pc.if_else(_match_dates(text), text.cells, None)
        options = text.table.options
        first_field, second_field = self._extract_fields(_YEAR_LAST)
        self.order: str | None
        if options.date_order:
            self.order = options.date_order
        elif (first_field > 12).any():
            self.order = "dmy"
        elif (second_field > 12).any():
            self.order = "mdy"
        else:
            self.order = default_order
        if not self.order and (is_ambiguous := abs(first_field - second_field) > 0).any():
            day_first = options.format_option("date_order", "dmy")
            month_first = options.format_option("date_order", "mdy")
            remedy = f"Set {day_first} or {month_first}."
            raise text.create_cell_error(
                is_ambiguous, "has an ambiguous order of day and month", remedy
            )
        self._months = second_field if self.order == "dmy" else first_field
        self.short_years = np.full(len(self.cells), np.nan)
        if text.table.rules.stores_year_pivot:
            pattern = rf"^(?:{_BEFORE_YEAR})(?P<year>\d\d)(?:{_AFTER_YEAR})"
            (self.short_years,) = self._extract_fields(pattern)

    def _extract_fields(self, pattern: str) -> list[NDArray]:
        """Return each named group of `pattern` as floats, with NaN where a cell does not match."""
        fields = pc.extract_regex(self.cells, pattern).flatten()
        return [np.array(field.cast(pa.float64())) for field in fields]

    def infer_full_years(self) -> NDArray:
        """Assign centuries to the distinct two-digit years, keeping consecutive years together."""
        short_years = np.unique(self.short_years[~np.isnan(self.short_years)])
        years = np.sort(_LATEST_INFERRED_YEAR - (_LATEST_INFERRED_YEAR - short_years) % 100)
        gaps = np.diff(years, append=years[0] + 100)
        if gaps[-1] >= _MIN_YEAR_GAP:
            return years
        if gaps.max() < _MIN_YEAR_GAP:
            raise self._create_century_error()
        return np.where(years > years[gaps.argmax()], years - 100, years)

    def _create_century_error(self) -> DsnError:
        cause = "has a two-digit year, and the training years do not determine its century"
        return self.text.create_cell_error(
            ~np.isnan(self.short_years), cause, "Write four-digit years."
        )

    def expand_years(self, year_pivot: int | None) -> pa.Array:
        """Return the cells with each two-digit year in the 100 years from `year_pivot`."""
        if np.isnan(self.short_years).all():
            return self.cells
        if year_pivot is None:
            raise self._create_century_error()
        cells = self.cells
        century, first_year = divmod(year_pivot, 100)
        later_years = "|".join(f"{year:02}" for year in range(first_year, 100))
        for years, prefix in ((later_years, century), (r"\d\d", century + 1)):
            pattern = f"^({_BEFORE_YEAR})({years})({_AFTER_YEAR})"
            cells = pc.replace_substring_regex(cells, pattern, rf"\1{prefix}\2\3")
        return cells

    def convert_to_days(self, cells: pa.Array) -> NDArray:
        """Return the days of `cells`, a form of `self.cells`; NaN for null or an invalid date."""
        import pandas as pd

        if not np.isnan(self._months).all():
            month_first = r"\2/\1/" if self.order == "dmy" else r"\1/\2/"
            cells = pc.replace_substring_regex(cells, _YEAR_LAST, month_first)
            # pandas parses ISO dates much faster than other forms.
            cells = pc.replace_substring_regex(cells, r"^(\d+)/(\d+)/(\d{4})", r"\3-\1-\2")
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime(cells.to_pandas(), format="mixed", utc=True, errors="coerce")
        days = ((times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy()
        return np.where(self._months > 12, np.nan, days)


def _check_dates(text: TextColumn, days: NDArray) -> None:
    if (is_invalid := np.isnan(days) & text.has_value).any():
        raise text.create_cell_error(is_invalid, "is not a date, unlike the other values")
