"""Resolves the MLflow store of a command, without importing MLflow."""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import unquote

from dsn_cli.runs.directory import RecordDirectory

_SQLITE_PREFIX = "sqlite:///"


def format_sqlite_uri(path: Path) -> str:
    """Return the tracking URI of the SQLite file `path`."""
    return _SQLITE_PREFIX + path.absolute().as_posix().replace("%", "%25").replace("?", "%3F")


def parse_sqlite_path(uri: str) -> Path | None:
    """Return the absolute path in a SQLite `uri`, or None for any other kind of URI."""
    quoted_path = uri.partition("?")[0].removeprefix(_SQLITE_PREFIX)
    return Path(unquote(quoted_path)).absolute() if uri.startswith(_SQLITE_PREFIX) else None


def is_server(uri: str) -> bool:
    """Return whether `uri` names an HTTP tracking server."""
    return uri.startswith(("http://", "https://"))


def strip_credentials(text: str) -> str:
    """Remove `user:password@` from each URI in `text`."""
    return re.sub(r"://[^/\s]*@", "://", text)


def resolve_store_uri(directory: RecordDirectory | None = None) -> str:
    """Return the tracking URI to use for `directory`.

    This is `MLFLOW_TRACKING_URI`, else the SQLite file that already has the run, else
    `./mlflow.db`. A server URI is never read from `directory`, since an untrusted run could name
    any host.
    """
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        path, options = parse_sqlite_path(uri), uri.partition("?")[1:]
        return format_sqlite_uri(path) + "".join(options) if path else uri
    return format_sqlite_uri((directory and find_sqlite_store(directory)) or Path("mlflow.db"))


def find_sqlite_store(directory: RecordDirectory) -> Path | None:
    """Return the SQLite file that `directory` was synced to, or None.

    The nearest ancestor's store that has the run takes precedence over the recorded path, since a
    copied project has a copy of the store.
    """
    state = directory.read_sync_state()
    if (recorded_path := parse_sqlite_path(state.get("store", ""))) is None:
        return None
    for parent in directory.path.resolve().parents:
        if _has_run(parent / recorded_path.name, state["run_id"]):
            return parent / recorded_path.name
    return recorded_path if os.access(recorded_path, os.F_OK) else None


def _has_run(path: Path, run_id: str) -> bool:
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=20, uri=True)) as connection,
    ):
        return any(connection.execute("SELECT 1 FROM runs WHERE run_uuid = ?", [run_id]))
    return False
