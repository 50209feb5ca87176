"""Reads delimited text, optionally compressed, and the first sheet of an Excel workbook."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.messages import format_count
from dsn_cli.data.tables.table import (
    Table,
    check_archive_size,
    check_size,
    get_name_key,
    normalize_name,
    translate_read_errors,
)
from dsn_cli.errors import DsnError

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}
_SHEET_OPTIONS = {"separator": ",", "decimal": ".", "encoding": "utf-8"}
_BLOCK_CHARACTERS, _HEADER_ROWS = 2**21, 100
_TOTAL_LABEL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
_LETTER, _NUMBER = re.compile(r"[^\W\d_]"), re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
Block = tuple[Sequence[int], list[pa.Array]]  # each row's line number, and the columns of strings


class _Layout(NamedTuple):
    """The first rows of a file, from its best header row on, as parsed with `separator`."""

    separator: str
    header_score: tuple[int, int]  # the header's count of expected names, and of cells with letters
    is_rectangular: bool
    line_indices: list[int]  # see `_read_top_rows`
    rows: list[list[str]]


class DelimitedTable(Table):
    """A text file or a sheet, whose separator and header row are detected when it is opened.

    `expected_names` are column names that identify the header row.
    """

    separator: str

    def __init__(self, path: Path, options: ReadOptions, expected_names: Sequence[str]) -> None:
        super().__init__(path, options)
        self._source = path
        if path.suffix.lower() == ".xlsx":
            self._source = _convert_first_sheet(path)
            self.options = options.model_copy(update=_SHEET_OPTIONS)
        with self._open_text() as file:
            if "\0" in (sample := file.read(_BLOCK_CHARACTERS)):
                raise UnicodeError
            self._find_header(sample, set(map(get_name_key, expected_names)))
            remaining_chunks = iter(lambda: file.read(_BLOCK_CHARACTERS), "")
            line_count = -self._skipped_line_count
            # Counting newlines is faster than parsing, and suffices for the size limit.
            for index, chunk in enumerate(itertools.chain([sample], remaining_chunks)):
                line_count += chunk.count("\n")
                check_size(path, line_count, len(self.names), index * _BLOCK_CHARACTERS)

    @contextlib.contextmanager
    def _open_text(self) -> Iterator[TextIO]:
        try:
            with io.TextIOWrapper(pa.input_stream(self._source), self.options.encoding) as file:
                yield file
        except (UnicodeError, LookupError) as error:
            cp1252_option, utf16_option = (
                self.options.format_option("encoding", name) for name in ("cp1252", "utf-16")
            )
            raise DsnError(
                f"Cannot read {self.path} as {self.options.encoding} text. Set its encoding, "
                f"such as {cp1252_option} or {utf16_option}, or save it as CSV in UTF-8."
            ) from error
        except OSError as error:
            raise DsnError(f"Cannot read {self.path} ({error}). Check the file.") from error

    def _detect_layout(self, sample: str, expected_keys: set[str]) -> _Layout:
        """Return the layout of `sample` for `data.separator`, or else for the best separator.

        The header is the first row with the most `expected_keys` and, among those, the most cells
        with letters. A title row has fewer.
        """

        def score_header(row: list[str]) -> tuple[int, int]:
            if self.options.header is False:
                return len(row) > 1, 0
            word_count = sum(bool(_LETTER.search(cell)) for cell in row)
            return len(expected_keys.intersection(map(get_name_key, row))), word_count

        def try_separator(separator: str) -> _Layout:
            lines, rows = _read_top_rows(sample, separator)
            start = max(range(len(rows)), key=lambda index: score_header(rows[index]))
            is_rectangular = len(rows[start]) > 1 and len(set(map(len, rows[start:]))) == 1
            score = score_header(rows[start])
            return _Layout(separator, score, is_rectangular, lines[start:], rows[start:])

        user_separator = self.options.separator or ""
        user_separator = _SEPARATOR_ALIASES.get(user_separator, user_separator)
        if user_separator and (
            len(user_separator) != 1 or not user_separator.isascii() or user_separator in '"\r\n'
        ):
            raise DsnError(
                f"The separator must be one character, tab or space, not {user_separator!r}. "
                f"Write it as {self.options.format_option('separator', ';')}."
            )
        # A tie selects the first separator, so that a single column keeps its decimal commas.
        layouts = map(try_separator, user_separator or ";\t,|")
        best = max(layouts, key=lambda layout: (layout.header_score, layout.is_rectangular))
        tail_characters = set("".join(sample.rstrip().split("\n")[-3:]))
        if user_separator or best.is_rectangular or tail_characters & set(";,|"):
            return best
        spaced = try_separator(" ")  # spaces also occur within cells, so they are tried last
        if spaced.header_score[0] < max(best.header_score[0], 1):
            return best
        if "\t" in tail_characters:
            return spaced if spaced.is_rectangular else best
        return spaced if spaced.header_score > best.header_score else best

    def _find_header(self, sample: str, expected_keys: set[str]) -> None:
        """Set `separator`, `names` and the number of lines before the data, from `sample`."""
        layout = self._detect_layout(sample, expected_keys)
        self.separator, lines, rows = layout.separator, layout.line_indices, layout.rows
        self.names, self._skipped_line_count = rows[0], lines[1]
        if not any(self.names):
            raise DsnError(f"{self.path} is empty. It needs a header row and rows of data.")
        if self.options.header is False:
            self.names = [str(i + 1) for i in range(len(rows[0]))]
            self._skipped_line_count = lines[0]
        elif self.options.header is None and _is_first_row_data(rows, expected_keys):
            raise DsnError(
                f"{self.path} seems to have no header. Set data.header=false, which names the "
                f"columns 1 to {len(self.names)}, or data.header=true if it has one."
            )
        title_lines = sample.split("\n", lines[0])[:-1]
        if title_line_count := sum(bool(line.strip()) for line in title_lines):
            self.notes.append(
                f"Skipped {format_count(title_line_count, 'line')} above line {lines[0] + 1}."
            )

    def iterate_blocks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        return (
            [cells[column] for column in columns] for _, cells in self._iterate_numbered_blocks()
        )

    def describe_row(self, row: int) -> str:
        lines = (
            line for line_numbers, _ in self._iterate_numbered_blocks() for line in line_numbers
        )
        return f"row {row + 1} (line {next(itertools.islice(lines, row, None))})"

    def has_percent_format(self, column: int) -> bool:
        if not isinstance(self._source, pa.Buffer):
            return False
        import openpyxl

        workbook = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
        with contextlib.closing(workbook):
            rows = workbook.worksheets[0].iter_rows(min_col=column + 1, max_col=column + 1)
            formats = {cell.number_format for (cell,) in rows if type(cell.value) in (int, float)}
        # A quoted or escaped % is only a suffix, which does not scale the number.
        return all("%" in re.sub(r'"[^"]*"|\\.', "", number_format) for number_format in formats)

    def _iterate_numbered_blocks(self) -> Iterator[Block]:
        self._empty_row_count, last_block = 0, None
        with self._open_text() as file:
            first_line = 1 + sum(1 for _ in itertools.islice(file, self._skipped_line_count))
            min_characters = max(_BLOCK_CHARACTERS, 2**12 * len(self.names))
            while text := _read_complete_rows(file, min_characters):
                line_count = text.count("\n") + (text[-1] != "\n")
                lines = range(first_line, first_line + line_count)
                first_line = lines.stop
                block = self._parse_with_arrow(text, lines) or self._parse_with_python(text, lines)
                if block[0]:
                    last_block = block
                    yield block
        if last_block is None:
            raise DsnError(f"{self.path} has no rows below its header. Add the data.")
        self._check_no_totals_row(*last_block)
        if self._empty_row_count:
            self.notes.append(f"Skipped {format_count(self._empty_row_count, 'empty row')}.")

    def _check_no_totals_row(self, line_numbers: Sequence[int], columns: list[pa.Array]) -> None:
        """Raise if the last row has a label such as "Total" that no other row of its block has."""
        if len(line_numbers) <= 2:
            return
        for column in columns:
            label = column[-1].as_py()
            if _TOTAL_LABEL.fullmatch(label) and label not in column[:-1].to_pylist():
                raise DsnError(
                    f"{self.path}, line {line_numbers[-1]}: {label!r} looks like a row of totals. "
                    "Delete the row or, if it is data, move it up."
                )

    def _parse_with_arrow(self, text: str, lines: range) -> Block | None:
        """Parse a block with Arrow's fast reader. Return None unless each line is a full row."""
        has_whitespace_runs = self.separator == " " and ("  " in text or "\t" in text)
        if has_whitespace_runs or ('"' in text and (' "' in text or text.count('"') % 2)):
            return None
        keys, content = [str(index) for index in range(len(self.names))], text.encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(block_size=len(content) + 1, column_names=keys),
                pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(keys, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != len(lines):
            return None
        blank_rows = table
        for key in keys:
            blank_rows = blank_rows.filter(pc.equal(pc.utf8_trim_whitespace(blank_rows[key]), ""))
            if not len(blank_rows):
                return lines, [column.combine_chunks() for column in table.columns]
        return None

    def _parse_with_python(self, text: str, lines: range) -> Block:
        """Parse a block with `csv`, which is slower but gives each row's line for errors."""
        reader, source_lines = _create_reader(text, self.separator), text.split("\n")
        column_count, rows, line_index = len(self.names), {}, 0
        named_column_count = max(index for index, name in enumerate(self.names) if name) + 1
        try:
            for row in reader:
                if reader.line_num > line_index + 1:  # an unclosed quote would merge the next rows
                    multiline_row = "\n".join(source_lines[line_index : reader.line_num])
                    next(csv.reader([multiline_row], reader.dialect, strict=True))
                if not "".join(row).strip():
                    self._empty_row_count += 1
                elif len(row) < named_column_count or "".join(row[column_count:]).strip():
                    raise self._create_cell_count_error(lines[line_index], row)
                else:
                    rows[lines[line_index]] = row + [""] * (column_count - len(row))
                line_index = reader.line_num
        except csv.Error as error:
            raise DsnError(
                f"{self.path}, line {lines[line_index]}: a quote is not closed, or a cell is too "
                f"long ({error}). Correct the line."
            ) from error
        # If only some rows have a trailing empty cell, an extra separator may have shifted them.
        if len(set(map(len, rows.values()))) > 1:
            raise self._create_cell_count_error(*max(rows.items(), key=lambda item: len(item[1])))
        columns = itertools.islice(zip(*rows.values(), strict=True), column_count)
        return list(rows), [pa.array(cells, pa.string()) for cells in columns]

    def _create_cell_count_error(self, line: int, row: list[str]) -> DsnError:
        return DsnError(
            f"{self.path}, line {line} has {format_count(len(row), 'cell')}, but the first row has "
            f"{len(self.names)}. Correct or delete the line, or, if {self.separator!r} is not the "
            f"separator, set {self.options.format_option('separator', 'CHARACTER')}."
        )


def _convert_first_sheet(path: Path) -> pa.Buffer:
    """Return the first sheet of the workbook at `path` as UTF-8 CSV."""
    import pandas as pd

    with translate_read_errors(path, "an Excel workbook"):
        check_archive_size(path)
        sheet = pd.read_excel(path, header=None, dtype=str, na_filter=False, engine="openpyxl")
    return pa.py_buffer(sheet.to_csv(header=False, index=False).encode())


def _create_reader(text: str, separator: str) -> Any:
    """Return a `csv.reader` of `text`. The separator " " matches any run of white space."""
    lines = io.StringIO(text)
    normalized_lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(
        normalized_lines if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )


def _read_top_rows(sample: str, separator: str) -> tuple[list[int], list[list[str]]]:
    """Return the 0-based line indices and the cells of the first non-empty rows.

    The index of the line after the last row is appended twice, so that there are always two.
    """
    reader, line_indices, rows, line_index = _create_reader(sample, separator), [], [], 0
    with contextlib.suppress(csv.Error):  # a wrong separator can exceed the field size limit
        for row in itertools.islice(reader, _HEADER_ROWS):
            if any(cells := [normalize_name(cell) for cell in row]):
                line_indices.append(line_index)
                rows.append(cells)
            line_index = reader.line_num
    return [*line_indices, line_index, line_index], rows or [[]]


def _is_first_row_data(rows: list[list[str]], expected_keys: set[str]) -> bool:
    """Return whether the first row looks like data instead of a header.

    It does if it has numbers, and either one of its words recurs in the same column, or the numbers
    are unsorted and no expected name is present. Numeric names, such as wavelengths, are usually
    sorted.
    """
    numbers = [float(name.replace(",", ".")) for name in rows[0] if _NUMBER.fullmatch(name)]
    pairs = (pair for row in rows[1:] for pair in zip(rows[0], row, strict=False))
    is_repeated = numbers and any(name == cell and _LETTER.search(name) for name, cell in pairs)
    has_expected_name = any(
        _LETTER.search(name) for name in expected_keys.intersection(map(get_name_key, rows[0]))
    )
    return bool(is_repeated) or (numbers != sorted(numbers) and not has_expected_name)


def _read_complete_rows(file: TextIO, min_characters: int) -> str:
    """Read `min_characters` characters, and continue to a line end that is outside quotes."""
    chunks = [file.read(min_characters) + file.readline()]
    quote_count = chunks[0].count('"') if '"' in chunks[0] else 0  # a search is faster than a count
    while quote_count % 2 and len(chunks) < 10_000 and (line := file.readline()):
        chunks.append(line)
        quote_count += line.count('"')
    return "".join(chunks)
