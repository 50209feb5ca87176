"""Helpers that compare a run directory with its MLflow run."""

import math

import numpy as np

from dsn_cli.tracking.view import select_logged_neurons


def get_stored_run(client, directory):
    """Return the MLflow run of a run or sweep directory."""
    return client.get_run(directory.read_sync_state()["run_id"])


def get_metric_points(client, run_id, key):
    """Return the sorted (step, value) pairs of the metric `key`, without NaN values."""
    points = client.get_metric_history(run_id, key)
    return sorted((point.step, point.value) for point in points if not math.isnan(point.value))


def list_artifact_paths(client, directory, artifact_directory=None):
    """Return the paths of all artifacts below `artifact_directory`, recursively."""
    entries = client.list_artifacts(directory.read_sync_state()["run_id"], artifact_directory)
    nested_paths = (
        list_artifact_paths(client, directory, entry.path) for entry in entries if entry.is_dir
    )
    return {entry.path for entry in entries}.union(*nested_paths)


def assert_synced(client, run):
    """Assert that the MLflow run is finished and has the metrics and knot counts of `run`."""
    run_id, rows = run.read_summary()["mlflow_run_id"], run.read_rows("metrics.csv")
    stored_run = client.get_run(run_id)
    assert (stored_run.info.status, stored_run.info.lifecycle_stage) == ("FINISHED", "active")
    for key, value in run.read_summary()["metrics"].items():
        assert stored_run.data.metrics[key] == value
        assert get_metric_points(client, run_id, key) == [
            (row["epoch"], row[key]) for row in rows if key in row
        ]
    knot_rows = run.read_rows("knots.csv")
    for name in select_logged_neurons(list(knot_rows[0])[1:], run.read_config()):
        epochs, counts = zip(
            *get_metric_points(client, run_id, f"neuron_knots/{name}"), strict=True
        )
        interpolated = np.interp(
            [row["epoch"] for row in knot_rows], epochs, counts, math.nan, math.nan
        )
        assert interpolated.tolist() == [row[name] for row in knot_rows]
