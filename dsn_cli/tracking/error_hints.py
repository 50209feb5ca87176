"""Converts MLflow's exceptions into short errors that name the remedy for their cause."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from dsn_cli.errors import DsnError
from dsn_cli.tracking.stores import strip_credentials

# Servers, drivers and artifact stores share no exception types, so the remedy is selected by the
# message. The first matching pattern applies.
_REMEDY_BY_PATTERN = {
    "out-of-date database schema": "It is from another version of MLflow. If that was older, "
    "copy it, then run: mlflow db upgrade {uri}",
    "database is locked": "Another program is writing to it. Try again when it has finished.",
    "file is not a database|disk image is malformed": "The file is damaged. Restore it from a "
    "copy, or rename it and upload each run to a new store with `dsn sync`.",
    "disk is full|No space left|Disk quota": "Free some space on its disk.",
    "readonly database|unable to open database|Permission denied|Read-only file system": "Check "
    "the permissions, or name another store in MLFLOW_TRACKING_URI.",
    "(error code|:) 40[13] |UNAUTHENTICATED|PERMISSION_DENIED": "Access was denied. Check "
    "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
    r"error code (408|429|50\d)|too many \d+ error responses|\b(429|50\d) \w+ Error": "The server "
    "is busy or failing. Try again later, or see its log.",
    "Read timed out|write operation timed out": "The server is slow to respond. Try again later, "
    "or raise MLFLOW_HTTP_REQUEST_TIMEOUT.",
    "ConnectionError|ConnectTimeout|Connection refused": "Start the server, or correct or unset "
    "MLFLOW_TRACKING_URI.",
}


def _find_remedy(error_text: str) -> str:
    for pattern, remedy in _REMEDY_BY_PATTERN.items():
        if re.search(pattern, error_text):
            return remedy
    return ""


@contextmanager
def translate_errors(uri: str, action: str = "use") -> Iterator[None]:
    """Re-raise any exception in the block as a `DsnError` with its root cause and a remedy.

    Args:
        uri: the store's URI. Credentials are removed from the message.
        action: the verb phrase in "Cannot {action} the MLflow store".
    """
    try:
        yield
    except DsnError:
        raise
    except Exception as error:
        exception_chain: list[BaseException] = [error]
        while inner_error := exception_chain[-1].__cause__ or exception_chain[-1].__context__:
            exception_chain.append(inner_error)
        chain_text = " ".join(
            f"{type(exception).__name__}: {exception}" for exception in exception_chain
        )
        remedy = _find_remedy(chain_text)
        cause = " ".join(strip_credentials(str(exception_chain[-1])).split())[:160]
        display_uri = strip_credentials(uri)
        remedy = remedy.format(uri=shlex.quote(display_uri))
        message = f"Cannot {action} the MLflow store at {display_uri} ({cause}). {remedy}"
        raise DsnError(message.strip()) from None
