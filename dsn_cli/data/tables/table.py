"""The base class of all table formats, with column lookup by name and the size limits."""

import difflib
import re
import unicodedata
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from numpy.typing import NDArray

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.messages import format_names
from dsn_cli.data.tables.rules import Rules
from dsn_cli.errors import DsnError

MAX_BYTES, MAX_CELLS, MAX_COLUMNS = 4 * 10**9, 10**8, 20_000


def normalize_name(name: str) -> str:
    """Return a column name in Unicode NFC, without a BOM and with white space collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def get_name_key(name: str) -> str:
    """Return a lookup key that ignores case, spaces versus underscores, and NumPy's "# " prefix."""
    return re.sub(r"[\s_]+", " ", normalize_name(name).casefold()).strip().removeprefix("# ")


def check_size(
    path: Path | str,
    row_count: int = 0,
    column_count: int = 0,
    byte_count: int = 0,
    remedy: str = "",
) -> None:
    """Raise DsnError if a table exceeds `MAX_BYTES`, `MAX_COLUMNS` or `MAX_CELLS`.

    `remedy` replaces the default last sentence of the message.
    """
    if byte_count > MAX_BYTES:
        excess = f"at least {byte_count / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB"
    elif column_count > MAX_COLUMNS:
        excess = f"{column_count:,} columns, and the limit is {MAX_COLUMNS:,}"
    elif row_count * column_count > MAX_CELLS:
        excess = (
            f"at least {row_count:,} rows of {column_count:,} columns; "
            f"the limit is {MAX_CELLS:,} cells"
        )
    else:
        return
    raise DsnError(f"{path} yields {excess}. {remedy or 'Use a file with fewer rows or columns.'}")


def check_archive_size(path: Path) -> None:
    """Raise DsnError if a ZIP archive, such as NPZ or XLSX, expands to over `MAX_BYTES`."""
    with zipfile.ZipFile(path) as archive:
        check_size(path, byte_count=sum(member.file_size for member in archive.infolist()))


@contextmanager
def translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert any exception from reading `path` as `format_name` to a DsnError."""
    try:
        yield
    except DsnError:
        raise
    except Exception as error:  # a corrupt file can raise any exception type
        cause = " ".join(str(error).split())[:160]
        raise DsnError(f"Cannot read {path} as {format_name} ({cause}). Save it again.") from error


class Table(ABC):
    """A table that is read in blocks of rows, so that its text is never entirely in memory."""

    separator: str | None = None
    decimal = "."

    def __init__(self, path: Path | str, options: ReadOptions) -> None:
        self.path, self.options, self.rules = path, options, Rules(options.rules)
        self.names: list[str] = []
        self.column_groups: dict[str, list[int]] = {}  # the columns of each NPZ array, by its name
        self.shaped_arrays: dict[str, NDArray] = {}  # arrays that are not split into columns
        self.declared_categories: set[int] = set()  # columns whose stored type is categorical
        self.notes: list[str] = []
        self.warnings: list[str] = []  # the notes that a library caller must see too

    def add_warning(self, note: str) -> None:
        """Add a note on data that are omitted although no option asks for it, or on a leak."""
        self.notes.append(note)
        self.warnings.append(note)

    @abstractmethod
    def iterate_blocks(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        """Yield the cells of `columns`, as numbers or strings, for consecutive blocks of rows."""

    def describe_row(self, row: int) -> str:
        """Return the location of the 0-based `row`, for error messages."""
        return f"row {row + 1}"

    def has_percent_format(self, column: int) -> bool:
        """Return whether the file displays all numbers of `column` as percentages: 0.05 as 5%."""
        return False

    def describe_cell(self, row: int, column: int) -> str:
        """Return the path, row and column name of a cell, for error messages."""
        return f"{self.path}, {self.describe_row(row)}, column {self.names[column]!r}"

    @cached_property
    def _columns_by_key(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            columns.setdefault(get_name_key(name), []).append(column)
        return columns

    def find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, or None. An exact match has priority.

        Otherwise names are compared by `get_name_key`.

        Raises:
            DsnError: If several columns match equally well.
        """
        matches = self._columns_by_key.get(get_name_key(name), [])
        matches = [column for column in matches if self.names[column] == name] or matches
        if len(matches) > 1:
            raise DsnError(f"{self.path} has {len(matches)} columns named {name!r}. Rename them.")
        return matches[0] if matches else None

    def select_columns(self, names: Sequence[str], option: str) -> list[int]:
        """Return the distinct indices of the columns, or column groups, in `names`.

        Raises:
            DsnError: If a name matches no column. The message attributes it to `option`.
        """
        columns: list[int] = []
        for name in names:
            if name in self.column_groups:
                columns += self.column_groups[name]
            elif (column := self.find_column(name)) is not None:
                columns.append(column)
            else:
                similar_names = difflib.get_close_matches(name, self.names, 1)
                hint = f"Did you mean {similar_names[0]!r}?" if similar_names else "Check it."
                raise DsnError(
                    f"{option} names {name!r}, but {self.path} has no such column. {hint} "
                    + self.describe_columns()
                )
        return list(dict.fromkeys(columns))

    def describe_columns(self) -> str:
        """Return sentences for an error message that list the columns, with parsing hints."""
        text = f"Its columns are {format_names(self.names)}."
        if self.separator and len(self.names) == 1:
            option = self.options.format_option("separator", "CHARACTER")
            text += f" If this is several columns, set {option}."
        elif self.separator and self.options.header is None:
            text += " If these are data, set data.header=false, which names them 1, 2, …"
        return text
