"""Compares the bulk insertion of metric points with MLflow's own client."""

import math

import pytest
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from dsn_cli.tracking.history import log_points

EPOCH_TIMES = {epoch: 1000 * epoch for epoch in range(1, 6)}
VALUES = {"loss": [0.5, math.inf, math.nan, -1e-300, 0.1], "knots/layer1": [7, 7, 3], "auc": [1.0]}
POINTS = {
    (key, epoch): value
    for key, values in VALUES.items()
    for epoch, value in reversed(list(enumerate(values, 1)))
}


def read_metrics(client, run_id):
    """Return the latest values and all points as text, in which NaN equals NaN."""
    latest_values = sorted(client.get_run(run_id).data.metrics.items())
    points = [point for key in VALUES for point in client.get_metric_history(run_id, key)]
    return repr([latest_values, [(p.key, p.step, p.timestamp, p.value) for p in points]])


def test_bulk_insertion_stores_what_the_client_stores_and_can_be_repeated(mlflow_client):
    expected_id, actual_id = (mlflow_client.create_run("0").info.run_id for _ in range(2))
    metrics = [Metric(key, value, EPOCH_TIMES[step], step) for (key, step), value in POINTS.items()]
    mlflow_client.log_batch(expected_id, metrics)
    for _ in range(2):
        log_points(mlflow_client, actual_id, POINTS, EPOCH_TIMES)
        assert read_metrics(mlflow_client, actual_id) == read_metrics(mlflow_client, expected_id)


def test_deleted_run_receives_no_points(mlflow_client):
    run_id = mlflow_client.create_run("0").info.run_id
    mlflow_client.delete_run(run_id)
    with pytest.raises(MlflowException):
        log_points(mlflow_client, run_id, POINTS, EPOCH_TIMES)
    assert mlflow_client.get_metric_history(run_id, "loss") == []
