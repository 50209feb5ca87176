"""Allowlist for code that a run's files name.

A call is identified by its `_target_` and all its arguments, and runs only if this user has allowed
exactly that call.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from dsn_cli.errors import DsnError
from dsn_cli.files import read_json, write_json

TRUST_VARIABLE = "DSN_TRUST"


def is_trust_enabled() -> bool:
    """Return whether `--trust` or `DSN_TRUST=1` was given. Worker processes inherit it."""
    return os.environ.get(TRUST_VARIABLE) == "1"


def allow_call(call: dict[str, Any], directory: str | None = None) -> None:
    """Record that `call` may be imported from `directory` (default: the working directory)."""
    directory = directory or str(Path.cwd())
    directories = _read_directories(call)
    if directory not in directories:
        write_json(_get_record_path(call), [*directories, directory])


def get_trusted_directory(call: dict[str, Any]) -> str:
    """Return the directory from which the code of `call` may be imported.

    This is the working directory or one that this user has allowed, never one that only the run's
    files name.

    Raises:
        DsnError: if `--trust` was not given and `call` is allowed in no existing directory.
    """
    directories = [directory for directory in _read_directories(call) if Path(directory).is_dir()]
    if is_trust_enabled() or str(Path.cwd()) in directories:
        return str(Path.cwd())
    if not directories:
        raise DsnError(
            f"This run's network is built by the code {call['_target_']}, which would run with "
            f"your permissions. If you trust the run, add --trust, or set {TRUST_VARIABLE}=1."
        )
    return directories[-1]


def _get_record_path(call: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()
    return platformdirs.user_data_path("dsn") / "trusted" / f"{digest}.json"


def _read_directories(call: dict[str, Any]) -> list[str]:
    path = _get_record_path(call)
    return read_json(path) if path.exists() else []
