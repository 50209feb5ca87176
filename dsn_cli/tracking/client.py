"""Opens an MLflow store and its experiments."""

import functools
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from dsn_cli.errors import DsnError
from dsn_cli.files import write_bytes
from dsn_cli.tracking.error_hints import translate_errors
from dsn_cli.tracking.relocate import ARTIFACT_DIRECTORY, COLOCATED_TAG, relocate_artifacts
from dsn_cli.tracking.runs_table import SHARED_VIEW_TAG, build_table_state
from dsn_cli.tracking.stores import format_sqlite_uri, is_server, parse_sqlite_path

_RETRIES_VARIABLE = "MLFLOW_HTTP_REQUEST_MAX_RETRIES"
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
logging.getLogger("mlflow").setLevel(logging.CRITICAL)
logging.getLogger("urllib3").setLevel(logging.ERROR)


@contextmanager
def configure_http_requests(retries: int, timeout_seconds: int = 120) -> Iterator[None]:
    """Set the retry count and the timeout of MLflow's HTTP requests within the block.

    Values that the user or an enclosing block has set take precedence.
    """
    defaults = {_RETRIES_VARIABLE: str(retries), _TIMEOUT_VARIABLE: str(timeout_seconds)}
    added_variables = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added_variables)
    try:
        yield
    finally:
        for name in added_variables:
            del os.environ[name]


@functools.cache
def open_client(uri: str) -> MlflowClient:
    """Return the cached client of `uri`. A SQLite store is created or relocated if necessary."""
    if (path := parse_sqlite_path(uri)) and not (path.exists() and path.stat().st_size):
        path.parent.mkdir(parents=True, exist_ok=True)
        # A concurrent or interrupted creation would corrupt the store, so create it atomically.
        with FileLock(path.with_name(f"{path.name}.lock")):
            if not (path.exists() and path.stat().st_size):
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
                    template_path = Path(temporary_directory, "new.db")
                    MlflowClient(format_sqlite_uri(template_path))
                    write_bytes(path, template_path.read_bytes())
    client = MlflowClient(uri)
    if path:
        relocate_artifacts(path)
    return client


def check_reachable(uri: str) -> None:
    """Raise `DsnError` if the store is unusable. A busy or access-denied response passes.

    The timeout is short and there are no retries, so that later requests can have long timeouts.
    """
    with translate_errors(uri), configure_http_requests(retries=0, timeout_seconds=8):
        try:
            open_client(uri).get_experiment_by_name("Default")
        except MlflowException as error:
            # MLflow also reports a failed connection as status 500, but with its OSError.
            has_response = is_server(uri) and not isinstance(error.__context__, OSError)
            status = error.get_http_status_code()
            is_busy = has_response and (status == 429 or status >= 500)
            if not is_busy and error.error_code != "PERMISSION_DENIED":
                raise


@contextmanager
def connect_to_store(uri: str) -> Iterator[MlflowClient]:
    """Yield a client of a reachable store, and convert errors in the block to `DsnError`."""
    check_reachable(uri)
    with translate_errors(uri), configure_http_requests(retries=3):
        yield open_client(uri)


def update_shared_view(client: MlflowClient, experiment: Experiment) -> bool:
    """Store the runs table's columns in `experiment`. Return false if it is read-only."""
    if experiment.tags.get(SHARED_VIEW_TAG) != (state_json := json.dumps(build_table_state())):
        try:
            client.set_experiment_tag(experiment.experiment_id, SHARED_VIEW_TAG, state_json)
        except MlflowException:
            return False
    return True


def get_or_create_experiment(uri: str, name: str) -> str:
    """Return the id of the experiment `name`, creating it and the store if necessary.

    Raises:
        DsnError: if the store is unusable or the experiment has been deleted.
    """
    with connect_to_store(uri) as client:
        if (experiment := client.get_experiment_by_name(name)) is None:
            artifact_uri, tags = None, {SHARED_VIEW_TAG: json.dumps(build_table_state())}
            if path := parse_sqlite_path(uri):
                artifact_uri = (path.parent / ARTIFACT_DIRECTORY).as_uri()
                tags[COLOCATED_TAG] = "true"
            try:
                return client.create_experiment(name, artifact_uri, tags)
            except MlflowException:  # another process may have created it concurrently
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
        update_shared_view(client, experiment)
    if experiment.lifecycle_stage == "deleted":
        raise DsnError(
            f"The MLflow experiment {name!r} was deleted. Choose another with tracking.experiment, "
            f"or run `mlflow experiments restore -x {experiment.experiment_id}`."
        )
    return experiment.experiment_id
