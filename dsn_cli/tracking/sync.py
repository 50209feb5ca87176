"""Synchronizes run and sweep directories to MLflow.

Each sync compares a directory with its MLflow run and uploads the difference, so it also repairs
earlier failures.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException

from dsn_cli.errors import DsnError
from dsn_cli.files import write_json
from dsn_cli.runs.directory import DirectoryLockedError, RecordDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory, open_run_or_sweep
from dsn_cli.tracking import upload
from dsn_cli.tracking.client import (
    check_reachable,
    configure_http_requests,
    get_or_create_experiment,
    open_client,
)
from dsn_cli.tracking.error_hints import translate_errors
from dsn_cli.tracking.stores import find_sqlite_store, parse_sqlite_path, strip_credentials
from dsn_cli.tracking.view import MetricPoints, RunView, build_view

DELETED_MESSAGE = "was deleted in MLflow and is not synced. To sync it, restore it in MLflow's UI."


def sync_directory(uri: str, path: Path, force: bool = False) -> list[Path]:
    """Upload the changes of the run or sweep at `path` to the store `uri`.

    Args:
        force: also verify all that was uploaded before, and mark abandoned runs as KILLED.

    Returns:
        The directories whose runs the user has deleted in MLflow.

    Raises:
        DsnError: if the store is unusable or an upload fails. One job's failure is raised after the
            other jobs have been synced.
    """
    root = open_run_or_sweep(path)
    jobs = root.list_jobs() if isinstance(root, SweepDirectory) else []
    get_synchronizer = _RunSynchronizer if force else _get_cached_synchronizer
    parent, *children = (get_synchronizer(uri, directory, force) for directory in [root, *jobs])
    changed_children = [
        child for child in children if child.has_changed() and any(child.modification_times)
    ]
    if not parent.has_changed() and not changed_children:
        return []
    check_reachable(uri)
    failures: dict[_RunSynchronizer, DsnError] = {}
    parent.upload_record({})
    for child in changed_children:
        try:
            child.upload_record({"mlflow.parentRunId": parent.run_id})
        except DsnError as error:
            check_reachable(uri)
            failures[child] = error
    # Files are uploaded last and fail independently, as another service may store them.
    for synchronizer in [*changed_children, parent]:
        if synchronizer in failures:
            continue
        try:
            synchronizer.upload_files(retries=0 if failures else 3)
        except DsnError as error:
            failures[synchronizer] = error
    if failures:
        synchronizer, failure = next(iter(failures.items()))
        others_text = f" and {len(failures) - 1} more" if len(failures) > 1 else ""
        raise DsnError(f"{synchronizer.directory.path}{others_text}: {failure}")
    return [
        synchronizer.directory.path
        for synchronizer in [parent, *changed_children]
        if synchronizer.is_deleted
    ]


def sync_and_get_run_id(uri: str, directory: RecordDirectory) -> str:
    """Sync `directory` and return its MLflow run id. Raise `DsnError` if that run is deleted."""
    check_reachable(uri)
    synchronizer = _RunSynchronizer(uri, directory, force=False)
    synchronizer.upload_record({})
    synchronizer.upload_files(retries=3)
    if synchronizer.is_deleted:
        raise DsnError(f"{directory.path} {DELETED_MESSAGE}")
    return synchronizer.run_id


class _RunSynchronizer:
    """Synchronizes one directory to its MLflow run."""

    def __init__(self, uri: str, directory: RecordDirectory, force: bool) -> None:
        self.uri, self.directory, self.force = uri, directory, force
        self.run_id, self.is_deleted = "", False
        self.modification_times: list[int] = []
        self._synced_modification_times: list[int] | None = None
        self._stored_points: MetricPoints | None = None  # cache of the run's points
        self._pending_upload: tuple[Run, str, bool] | None = None

    def has_changed(self) -> bool:
        """Refresh `modification_times`, and return whether they differ from the last sync's."""
        self.modification_times = [
            _get_modification_time(self.directory.path / name)
            for name in ("summary.json", "metrics.csv")
        ]
        return self.modification_times != self._synced_modification_times

    def upload_record(self, tags: dict[str, str]) -> None:
        """Upload everything except the files, with the additional `tags`."""
        self._pending_upload = None
        with self._open_locked_client("use", retries=3) as client:
            view = build_view(self.directory)
            view.tags |= tags
            run = self._find_run(client, view) or self._create_run(client, view, {})
            self._bind_run(run)
            # The checksum of the summary that the uploaded files belong to. Early versions of
            # format 1 stored it in `mlflow.json`, under "closed".
            checksum = run.data.tags.get(
                "dsn.files", str(self.directory.read_sync_state().get("closed"))
            )
            is_outdated = checksum != view.summary_checksum
            if self.is_deleted or (view.summary and not is_outdated and not self.force):
                return
            stored_points = self._stored_points
            if stored_points is None:
                stored_points = upload.fetch_points(client, run)
            if view.conflicts_with(stored_points):
                run, stored_points = self._replace_run(client, run, view), {}
            upload.upload_metadata(client, run, view)
            upload.upload_metrics(client, run, view, stored_points)
            self._stored_points = stored_points
            self._update_sync_state(epoch=view.epoch)
            is_killed = self.force and not view.summary and self._is_abandoned()
            upload.upload_status(client, run, view, "KILLED" if is_killed else view.status)
            if view.summary or is_outdated:
                self._pending_upload = run, view.summary_checksum, is_outdated

    def upload_files(self, retries: int) -> None:
        """Perform the file upload that `upload_record` has scheduled, if any."""
        if self._pending_upload:
            run, checksum, is_outdated = self._pending_upload
            with self._open_locked_client("upload files to", retries) as client:
                upload.upload_files(client, run, self.directory.path)
                if is_outdated:
                    upload.delete_outdated_artifacts(client, run, self.directory.path)
                client.set_tag(self.run_id, "dsn.files", checksum)
            self._stored_points = self._pending_upload = None
        self._synced_modification_times = self.modification_times

    @contextmanager
    def _open_locked_client(self, action: str, retries: int) -> Iterator[MlflowClient]:
        """Yield a client under the sync lock. Writing to a deleted run sets `is_deleted`."""
        with (
            translate_errors(self.uri, action),
            configure_http_requests(retries),
            ExitStack() as stack,
        ):
            with suppress(OSError):  # the directory may be read-only
                stack.enter_context(FileLock(self.directory.path / ".mlflow.lock"))
            try:
                yield open_client(self.uri)
            except Exception as error:
                self._stored_points = None
                if not self._is_caused_by_deletion(error):
                    raise
                self.is_deleted = True

    def _is_caused_by_deletion(self, error: Exception) -> bool:
        """Return whether the store rejected a write because the MLflow run has been deleted."""
        if not self.run_id or getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE":
            return False
        return open_client(self.uri).get_run(self.run_id).info.lifecycle_stage == "deleted"

    def _find_run(self, client: MlflowClient, view: RunView) -> Run | None:
        if run_id := self.directory.read_sync_state().get("run_id"):
            try:
                run = client.get_run(run_id)
                if not self._is_copy(run, view):
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        # The directory is new or read-only, or has been synced to another store since.
        experiment = client.get_experiment_by_name(view.experiment)
        query = f"tags.`dsn.key` = '{view.tags['dsn.key']}'"
        matches = experiment and client.search_runs([experiment.experiment_id], query, ViewType.ALL)
        return client.get_run(matches[0].info.run_id) if matches else None

    def _is_copy(self, run: Run, view: RunView) -> bool:
        """Return whether `run` belongs to another directory, of which this is a diverged copy."""
        original = RecordDirectory(Path(run.data.tags.get("dsn.folder", view.tags["dsn.folder"])))
        is_same_path = str(original.path) == view.tags["dsn.folder"]
        if is_same_path or not _get_modification_time(original.path / "mlflow.json"):
            return False
        current_store, original_store = parse_sqlite_path(self.uri), find_sqlite_store(original)
        return (
            original.read_sync_state()["run_id"] == run.info.run_id
            and (current_store and current_store.resolve())
            == (original_store and original_store.resolve())
            and original.read_summary() != view.summary
        )

    def _create_run(self, client: MlflowClient, view: RunView, tags: dict[str, str]) -> Run:
        experiment_id = get_or_create_experiment(self.uri, view.experiment)
        return client.create_run(experiment_id, view.start_time, tags | view.tags, view.name)

    def _replace_run(self, client: MlflowClient, old_run: Run, view: RunView) -> Run:
        """Replace `old_run` with a new run, because MLflow cannot delete metric points."""
        client.set_tag(old_run.info.run_id, "dsn.key", "replaced")
        tags = {
            key: value
            for key, value in old_run.data.tags.items()
            if key not in ("dsn.files", "mlflow.runName")
        }
        run = self._create_run(client, view, tags)
        self._bind_run(run)
        client.delete_run(old_run.info.run_id)
        return run

    def _bind_run(self, run: Run) -> None:
        if self.run_id != run.info.run_id:
            self.run_id, self._stored_points = run.info.run_id, None
        self.is_deleted = run.info.lifecycle_stage == "deleted"
        self._update_sync_state(store=strip_credentials(self.uri))

    def _update_sync_state(self, **updates: object) -> None:
        directory, state = self.directory, self.directory.read_sync_state()
        base_state = (
            state if state.get("run_id") == self.run_id else {"format": 1, "run_id": self.run_id}
        )
        with suppress(DsnError):  # if it is read-only, `_find_run` searches by tag
            if base_state | updates != state:
                directory.write_sync_state(base_state | updates)
            if (summary := directory.read_summary()) and summary["mlflow_run_id"] != self.run_id:
                path = directory.path / "summary.json"
                is_current = self.modification_times[:1] == [_get_modification_time(path)]
                write_json(path, summary | {"mlflow_run_id": self.run_id})
                if is_current:  # this write alone needs no further sync
                    self.modification_times[0] = _get_modification_time(path)

    def _is_abandoned(self) -> bool:
        """Return whether the directory has no summary and no process holds its lock."""
        with (
            suppress(DirectoryLockedError, OSError),
            self.directory.acquire_lock(timeout_seconds=0),
        ):
            return self.directory.read_summary() is None
        return False


_get_cached_synchronizer = functools.cache(_RunSynchronizer)


def _get_modification_time(path: Path) -> int:
    """Return the modification time in nanoseconds, or 0 if `path` is inaccessible."""
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0
