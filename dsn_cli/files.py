"""File helpers: atomic writes, JSON and CSV, and checks of format versions."""

import csv
import io
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dsn_cli.errors import DsnError


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception.

    Missing parent directories are created.

    Raises:
        DsnError: on an `OSError`. An existing file at `path` is left unchanged.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise DsnError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Check the path and the free space; nothing was overwritten."
        ) from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def can_write(directory: Path) -> bool:
    """Return whether files can be created in `directory`, which need not exist yet."""
    existing_path = next(
        path for path in (directory, *directory.absolute().parents) if os.path.lexists(path)
    )
    try:
        tempfile.TemporaryFile(dir=existing_path).close()
    except OSError:
        return False
    return True


def write_bytes(path: Path, content: bytes, durable: bool = False) -> None:
    """Write `content` atomically. With `durable`, fsync it before it replaces the old file."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8."""
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically as JSON. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` atomically. The columns are all their keys, in order of first appearance."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, buffer.getvalue())


def read_json(path: Path) -> Any:
    """Parse the JSON file `path`. Raise `DsnError` if its content is invalid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DsnError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def check_format(stored: Any, max_version: int, path: Path | str) -> None:
    """Raise `DsnError` unless `stored["format"]` is an integer of at most `max_version`.

    `stored` is the content of the file `path`.
    """
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise DsnError(f"{path} was not written by dsn. Restore it from a copy.")
    if stored["format"] > max_version:
        raise DsnError(f"{path} has format {stored['format']}, from a newer dsn. Upgrade dsn.")


def escape_csv_cell(value: Any) -> Any:
    """Prefix a string with `'` if a spreadsheet would evaluate it as a formula.

    Signed numbers and values of other types are returned unchanged.
    """
    if not isinstance(value, str) or not value.lstrip(" ").startswith(tuple("=+-@\t\r")):
        return value
    is_number = value[0] in "+-" and value[1:].replace(".", "", 1).isdigit()
    return value if is_number else "'" + value
