"""Updates the artifact URIs of a SQLite store that was moved or copied.

MLflow stores absolute paths and has no API to change them, so this module edits its tables.
"""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

ARTIFACT_DIRECTORY = "mlartifacts"
COLOCATED_TAG = "dsn.artifacts_beside_store"  # marks the experiments that dsn created
_URI_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)


def relocate_artifacts(path: Path) -> None:
    """Point the artifact URIs in the SQLite file `path` at `mlartifacts` in its directory.

    A read-only store is left unchanged.
    """
    if not os.access(path, os.W_OK):
        return
    new_root = (path.parent / ARTIFACT_DIRECTORY).as_uri()
    with closing(sqlite3.connect(path, timeout=20)) as connection, connection:
        stale_roots = connection.execute(
            "SELECT artifact_location, max(key IS NOT NULL) FROM experiments AS e "
            "LEFT JOIN experiment_tags AS t ON t.experiment_id = e.experiment_id AND key = ? "
            "WHERE artifact_location LIKE ? AND artifact_location != ? GROUP BY 1",
            [COLOCATED_TAG, f"file:%/{ARTIFACT_DIRECTORY}", new_root],
        )
        for old_root, is_colocated in stale_roots.fetchall():
            updates = [
                (table, column, uri, new_root + uri.removeprefix(old_root))
                for table, column in _URI_COLUMNS
                for (uri,) in connection.execute(f"SELECT {column} FROM {table}")
                if uri and uri.startswith(f"{old_root}/")
            ]
            # Without the tag, the user may have chosen that location.
            if not is_colocated and not any(_is_existing_uri(new_uri) for *_, new_uri in updates):
                continue
            updates.append(("experiments", "artifact_location", old_root, new_root))
            for table, column, uri, new_uri in updates:
                # Keep a URI whose files exist only at the old location.
                if new_uri == new_root or _is_existing_uri(new_uri) or not _is_existing_uri(uri):
                    connection.execute(
                        f"UPDATE {table} SET {column} = ? WHERE {column} = ?", [new_uri, uri]
                    )


def _is_existing_uri(uri: str) -> bool:
    return os.access(url2pathname(urlsplit(uri).path), os.F_OK)
