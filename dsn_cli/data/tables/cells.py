"""Reads a table's columns as numbers or as dictionary-encoded text."""

import mmap
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dsn_cli.data.tables.table import MAX_CELLS, Table
from dsn_cli.errors import DsnError

EMPTY_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_MAX_MAGNITUDE = 1e100  # sums of squares must stay finite
_OTHER_MARK = {".": ",", ",": "."}
RowIndices = range | NDArray  # the row index of each cell, for error messages
_DIGIT_SEPARATORS = " '’\u00a0\u2009\u202f"


def _build_number_pattern(decimal: str) -> str:
    """Return the RE2 pattern of a number with the mark `decimal` and optional digit grouping."""
    integer_part = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[decimal]}{_DIGIT_SEPARATORS}]\d{{3}})+)"
    return rf"[-+−]?({integer_part}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"


NUMBER = f"({_build_number_pattern('.')}|{_build_number_pattern(',')})"
SIGN = r"(?:%|[A-Z]{0,2}\p{Sc})"  # percent, or a currency such as € or US$
# In accounting notation, parentheses denote a negative amount.
SIGNED_NUMBER = rf"\(?([-+−]?{SIGN}\pZ*\(?{NUMBER}|{NUMBER}\pZ*{SIGN})\)?"


def _match_cells(cells: pa.Array, pattern: str) -> NDArray:
    matches = pc.match_substring_regex(cells, f"^({pattern})$")
    return matches.fill_null(False).to_numpy(zero_copy_only=False)


def strip_signs(cells: pa.Array) -> pa.Array:
    """Return `cells` with each `SIGNED_NUMBER` reduced to its number."""
    if not (is_signed := _match_cells(cells, SIGNED_NUMBER)).any():
        return cells
    numbers = pc.replace_substring_regex(cells, rf"\pZ*{SIGN}\pZ*", "")
    return pc.if_else(is_signed, pc.replace_substring_regex(numbers, r"^\((.*)\)$", r"-\1"), cells)


def _check_unambiguous_mark(
    table: Table, cells: pa.Array, mark: str, rows: RowIndices, column: int
) -> None:
    """Raise for a cell such as 1,234, whose `mark` could also group thousands."""
    if (is_ambiguous := _match_cells(cells, rf"[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}")).any():
        row, format_option = int(is_ambiguous.argmax()), table.options.format_option
        raise DsnError(
            f"{table.describe_cell(rows[row], column)}: {cells[row].as_py()!r} is ambiguous. "
            f"Set {format_option('decimal', mark)} if {mark!r} is the decimal mark, or "
            f"{format_option('decimal', _OTHER_MARK[mark])} if it groups thousands."
        )


def detect_decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """Return `data.decimal`, or else the mark that parses more cells of `columns`.

    Only the first block is examined, and a tie gives ".".

    Raises:
        DsnError: If the tie is in a semicolon-separated file with a cell such as 1.234.
    """
    if table.options.decimal or not columns:
        return table.options.decimal or "."
    block = zip(columns, next(table.iterate_blocks(columns)), strict=True)
    texts = {
        column: pc.utf8_trim_whitespace(cells)
        for column, cells in block
        if cells.type == pa.string()
    }
    fits_point, fits_comma = _match_marks(texts)
    if table.rules.parses_quantities and (fits_point == fits_comma).all():
        texts = {column: strip_signs(cells) for column, cells in texts.items()}
        fits_point, fits_comma = _match_marks(texts)
    if table.separator == ";" and (fits_point == fits_comma).all():
        for column, cells in texts.items():
            _check_unambiguous_mark(table, cells, ".", range(len(cells)), column)
    return "," if fits_comma.sum() > fits_point.sum() else "."


def _match_marks(texts: dict[int, pa.Array]) -> list[NDArray]:
    """Return which cells are numbers with a decimal point, and which with a decimal comma."""
    cells = pa.concat_arrays([*texts.values(), pa.array([], pa.string())])
    return [_match_cells(cells, _build_number_pattern(mark)) for mark in ".,"]


def _cast_to_float(cells: pa.Array) -> NDArray | None:
    try:
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _parse_block(
    table: Table, cells: pa.Array, rows: RowIndices, column: int, is_mark_known: bool
) -> NDArray | None:
    """Return a block's numbers, or None if a cell is not numeric.

    The fastest conversion is tried first, and each later one handles rarer number formats.
    """
    is_text = cells.type == pa.string()
    if is_text:
        lengths = pc.binary_length(cells)
        if pc.min(lengths).as_py() == 0:
            cells = pc.if_else(pc.equal(lengths, 0), None, cells)
    if table.decimal == "." or not is_text:
        numbers = _cast_to_float(cells)
        if numbers is not None:
            return numbers
    cells, thousands_mark = pc.utf8_trim_whitespace(cells), _OTHER_MARK[table.decimal]
    empty_markers = [*EMPTY_MARKERS, *table.options.missing]
    if table.rules.question_mark_is_empty:
        empty_markers.append("?")
    cells = pc.if_else(pc.is_in(cells, pa.array(empty_markers)), None, cells)
    if not pc.any(pc.match_substring(cells, thousands_mark)).as_py():
        numbers = _cast_to_float(pc.replace_substring(cells, ",", "."))
        if numbers is not None:
            return numbers
    number_count = _match_cells(cells, _build_number_pattern(table.decimal)).sum()
    if number_count < len(cells) - cells.null_count:
        return None
    if (
        not (is_mark_known or table.options.decimal)
        and not _match_cells(cells, f".*[{thousands_mark}].*[.,].*").any()
    ):
        _check_unambiguous_mark(table, cells, thousands_mark, rows, column)
    cells = pc.replace_substring_regex(cells, f"[{thousands_mark}{_DIGIT_SEPARATORS}]", "")
    return _cast_to_float(pc.replace_substring(pc.replace_substring(cells, ",", "."), "−", "-"))


def _validate_numbers(table: Table, numbers: NDArray, rows: RowIndices, column: int) -> NDArray:
    """Return `numbers` with NaN for those in `data.missing`, or raise for one that is too large."""
    for marker in table.options.missing:  # -999 is also -999.0
        if (parsed := _cast_to_float(pa.array([marker.replace(",", ".")]))) is not None:
            numbers = np.where(numbers == parsed[0], np.nan, numbers)
    if (is_too_large := np.abs(numbers) > _MAX_MAGNITUDE).any():
        raise DsnError(
            f"{table.describe_cell(rows[is_too_large.argmax()], column)}: "
            f"{numbers[is_too_large][0]:g} is too large (the limit is {_MAX_MAGNITUDE:g}). "
            "Correct the cell or empty it."
        )
    return numbers


def read_numbers(
    table: Table, columns: Sequence[int], zero_padded: set[int] | None = None
) -> dict[int, NDArray]:
    """Return those of `columns` that contain only numbers, in float64, with NaN for empty cells.

    If `zero_padded` is given, the columns that have an integer such as 007 are added to it.
    """
    if not columns:
        return {}
    # Anonymous pages are allocated on first write, and unmapped when their column is freed.
    capacity, rows = 8 * (MAX_CELLS // max(len(table.names), 1) + 1), range(0)
    buffers = {column: mmap.mmap(-1, capacity, access=mmap.ACCESS_COPY) for column in columns}
    for block in table.iterate_blocks(columns):
        rows = range(rows.stop, rows.stop + len(block[0]))
        for column, cells in zip(columns, block, strict=True):
            numbers = _parse_block(table, cells, rows, column, False) if column in buffers else None
            if numbers is None:
                buffers.pop(column, None)
                continue
            buffers[column].write(_validate_numbers(table, numbers, rows, column).tobytes())
            if zero_padded is not None and _has_leading_zeros(cells, numbers):
                zero_padded.add(column)
    return {column: np.frombuffer(buffer, count=rows.stop) for column, buffer in buffers.items()}


def _has_leading_zeros(cells: pa.Array, numbers: NDArray) -> bool:
    # The first few cells cheaply rule out most non-integer columns.
    if cells.type != pa.string() or (numbers[:16] % 1 > 0).any():
        return False
    cells = pc.ascii_ltrim_whitespace(cells)
    cells = cells.filter(pc.and_(pc.starts_with(cells, "0"), pc.not_equal(cells, "0")))
    return len(cells) > 0 and bool(_match_cells(cells, r"0\d+\s*").any())


class TextColumn:
    """A dictionary-encoded column of strings, trimmed and in Unicode NFC.

    Attributes:
        table: The source table.
        column: The column's index in `table`.
        name: The column's name.
        cells: The distinct cells, in order of appearance. Those in `data.missing` are "".
        codes: Each row's index into `cells`.
        is_filled: Whether each distinct cell is not one of `EMPTY_MARKERS`.
    """

    def __init__(self, table: Table, column: int, blocks: list[pa.Array]) -> None:
        self.table, self.column, self.name = table, column, table.names[column]
        encoded_cells = pa.chunked_array(blocks).combine_chunks()
        cells = pc.utf8_trim_whitespace(encoded_cells.dictionary)
        if not pc.all(pc.string_is_ascii(cells)).as_py():
            cells = pa.array([unicodedata.normalize("NFC", cell) for cell in cells.to_pylist()])
        is_missing = pc.is_in(cells, pa.array(table.options.missing, pa.string()))
        cells = pc.if_else(is_missing, "", cells).dictionary_encode()
        self.cells, self.codes = cells.dictionary, cells.indices.to_numpy()[encoded_cells.indices]
        self.is_filled = ~np.array(pc.is_in(self.cells, pa.array(EMPTY_MARKERS)))
        self._match_cache: dict[str, NDArray] = {}

    @cached_property
    def has_value(self) -> NDArray:
        """`is_filled` for a column of numbers or dates, in which "?" is also empty."""
        return self.is_filled & np.array(pc.not_equal(self.cells, "?"))

    def match_pattern(self, pattern: str) -> NDArray:
        """Return whether each distinct cell fully matches the RE2 `pattern`."""
        if pattern not in self._match_cache:
            self._match_cache[pattern] = _match_cells(self.cells, pattern)
        return self._match_cache[pattern]

    def parse_numbers(self, cells: pa.Array, is_mark_known: bool) -> NDArray:
        """Parse `cells`, the distinct cells without their signs, or raise for a non-number.

        Unless `is_mark_known`, a cell such as 1,234 is an error if no other cell resolves it.
        """
        rows = np.unique(self.codes, return_index=True)[1]
        if (numbers := _parse_block(self.table, cells, rows, self.column, is_mark_known)) is None:
            raise self.create_non_numeric_error(cells=cells)
        return _validate_numbers(self.table, numbers, rows, self.column)

    def create_cell_error(
        self, is_invalid: NDArray, cause: str, remedy: str = "", extra_remedy: str = ""
    ) -> DsnError:
        """Return an error that names the first row with an invalid cell.

        Args:
            is_invalid: A mask of the distinct cells.
            cause: The phrase that follows the cell's value, such as "is not a number".
            remedy: A sentence that replaces the default remedy.
            extra_remedy: A clause to append to the default remedy.
        """
        rows = np.flatnonzero(is_invalid[self.codes])
        cell = self.cells[self.codes[rows[0]]].as_py()[:40]
        format_option = self.table.options.format_option
        count_suffix = f" ({len(rows) - 1:,} more in this column)" if len(rows) > 1 else ""
        remedy = (
            remedy
            or f"Correct the cell, empty it or set {format_option('missing', cell)}{extra_remedy}."
        )
        return DsnError(
            f"{self.table.describe_cell(rows[0], self.column)}: "
            f"{cell!r} {cause}{count_suffix}. {remedy}"
        )

    def create_non_numeric_error(
        self, extra_remedy: str = "", cells: pa.Array | None = None
    ) -> DsnError:
        """Return an error for the first cell that is neither empty nor a number.

        Args:
            extra_remedy: A clause to append to the default remedy.
            cells: A transformed version of `self.cells` to check instead.
        """
        mark, cells = self.table.decimal, self.cells if cells is None else cells
        is_invalid = self.has_value & ~_match_cells(cells, _build_number_pattern(mark))
        remedy = ""
        if _match_cells(cells, NUMBER)[is_invalid.argmax()]:  # a number with the other mark
            option = self.table.options.format_option("decimal", _OTHER_MARK[mark])
            remedy = f"The decimal mark is assumed to be {mark!r}: use one mark, or set {option}."
        return self.create_cell_error(is_invalid, "is not a number", remedy, extra_remedy)


def read_text(table: Table, columns: Sequence[int]) -> dict[int, TextColumn]:
    """Return a `TextColumn` for each of the indices `columns`, in one pass over the table."""
    if not columns:
        return {}
    blocks: dict[int, list[pa.Array]] = {column: [] for column in columns}
    for block in table.iterate_blocks(columns):
        for column, cells in zip(columns, block, strict=True):
            if table.rules.uses_file_types and pa.types.is_floating(cells.type):
                cells = pc.if_else(pc.is_nan(cells), None, cells)
            blocks[column].append(cells.cast(pa.string()).fill_null("").dictionary_encode())
    return {column: TextColumn(table, column, blocks.pop(column)) for column in list(blocks)}
