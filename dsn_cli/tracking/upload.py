"""Uploads the parts of a `RunView` that differ from the MLflow run."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag

# The client has no method that deletes an artifact. This import is why MLflow's version is capped.
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from dsn_cli.runs.contents import Role, list_entry_names
from dsn_cli.tracking.description import format_description
from dsn_cli.tracking.history import log_points
from dsn_cli.tracking.view import MetricPoints, RunView, hash_text

_DESCRIPTION_TAG = "mlflow.note.content"


def upload_metadata(client: MlflowClient, run: Run, view: RunView) -> None:
    """Upload the changed tags, the description, the new params and the data set."""
    tags, stored_tags = view.tags, run.data.tags
    # A description that the user has edited no longer matches its stored hash, and is kept.
    description = stored_tags.get(_DESCRIPTION_TAG)
    if description is None or hash_text(description) == stored_tags.get("dsn.note"):
        description = format_description(*view.description, run.info.experiment_id)
        tags = tags | {_DESCRIPTION_TAG: description, "dsn.note": hash_text(description)}
    params = [Param(*item) for item in view.params.items() if item[0] not in run.data.params]
    changed_tags = [RunTag(*item) for item in tags.items() if item not in stored_tags.items()]
    client.log_batch(run.info.run_id, params=params, tags=changed_tags)
    if view.dataset and not (run.inputs and run.inputs.dataset_inputs):
        client.log_inputs(run.info.run_id, [DatasetInput(Dataset(*view.dataset, "code", "{}"))])


def fetch_points(client: MlflowClient, run: Run) -> MetricPoints:
    """Return all metric points of `run` except NaN. For each epoch, the newest point counts."""
    metrics = [
        metric
        for key in run.data.metrics
        for metric in client.get_metric_history(run.info.run_id, key)
    ]
    metrics.sort(key=lambda metric: metric.timestamp)
    return {
        (metric.key, metric.step): metric.value
        for metric in metrics
        if not math.isnan(metric.value)
    }


def upload_metrics(
    client: MlflowClient, run: Run, view: RunView, stored_points: MetricPoints
) -> None:
    """Upload the points that are not in `stored_points`, and add them to it in place."""
    new_points = {
        point_key: value
        for point_key, value in view.points.items()
        if point_key not in stored_points
    }
    log_points(client, run.info.run_id, new_points, view.epoch_times)
    stored_points |= new_points
    # The runs table shows each metric's newest point, so a correction needs a later timestamp.
    displayed_metrics = (client.get_run(run.info.run_id) if new_points else run).data.metrics
    invalidated_metrics = {key: math.nan for key in displayed_metrics if key.startswith("certify/")}
    timestamp = max(int(time.time() * 1000), view.epoch_times.get(view.epoch, 0)) + 1
    corrections = [
        Metric(key, value, timestamp, view.epoch)
        for key, value in (invalidated_metrics | view.latest_metrics).items()
        if repr(float(value)) != repr(displayed_metrics.get(key, math.nan))
    ]
    client.log_batch(run.info.run_id, corrections)


def upload_status(client: MlflowClient, run: Run, view: RunView, status: str) -> None:
    """Set the status of `run` and, unless `status` is RUNNING, its end time."""
    # The stored start time is immutable and may be wrong, so preserve the duration instead.
    end_time = run.info.start_time + view.end_time - view.start_time
    if status != "RUNNING" and (run.info.status, run.info.end_time) != (status, end_time):
        client.set_terminated(run.info.run_id, status, end_time)
    elif run.info.status != status:
        client.update_run(run.info.run_id, status)


def upload_files(client: MlflowClient, run: Run, directory: Path) -> None:
    """Upload the entries of `directory` that have `Role.UPLOADED` as artifacts."""
    for name in list_entry_names(Role.UPLOADED):
        for path in [directory / name, *(directory / name).rglob("[!.]*")]:
            # A symlink in an untrusted run must not publish this user's files.
            if path.is_file() and path.resolve().is_relative_to(directory.resolve()):
                artifact_directory = "/".join(path.parent.relative_to(directory).parts)
                client.log_artifact(run.info.run_id, str(path), artifact_directory or None)


def delete_outdated_artifacts(client: MlflowClient, run: Run, directory: Path) -> None:
    """Delete the earlier model's artifacts and logged models after a run has been resumed."""
    repository = get_artifact_repository(run.info.artifact_uri, client.tracking_uri)

    def find_outdated_paths(artifact_directory: str | None) -> Iterator[str]:
        for entry in repository.list_artifacts(artifact_directory):
            if artifact_directory or entry.path in list_entry_names(Role.UPLOADED):
                if not (directory / entry.path).exists():
                    yield entry.path
                elif entry.is_dir:
                    yield from find_outdated_paths(entry.path)

    for path in list(find_outdated_paths(None)):
        repository.delete_artifacts(path)
    if run.outputs and run.outputs.model_outputs:
        query = f"source_run_id = '{run.info.run_id}' AND name = 'model'"
        for model in client.search_logged_models([run.info.experiment_id], query):
            client.delete_logged_model(model.model_id)
