"""Logs metric points, in bulk if the store is a SQLite file.

MLflow's client creates an ORM object for each point, which takes a sixth of a small sweep job's
time. It has no faster API, so this module inserts into MLflow's table.
"""

import math
import sqlite3
from contextlib import closing

from mlflow import MlflowClient
from mlflow.entities import Metric

from dsn_cli.tracking.stores import parse_sqlite_path
from dsn_cli.tracking.view import MetricPoints


def log_points(
    client: MlflowClient, run_id: str, points: MetricPoints, epoch_times: dict[int, int]
) -> None:
    """Log `points`, each with the timestamp of its epoch in `epoch_times` (milliseconds)."""
    path = parse_sqlite_path(client.tracking_uri)
    last_epochs = dict(sorted(points))
    metrics, rows = [], []
    for (key, epoch), value in points.items():
        # Given each key's last point, the client validates the key and the run's state, and
        # updates the table of latest values. It also encodes NaN and infinity.
        if path and epoch != last_epochs[key] and math.isfinite(value):
            rows.append((key, value, epoch_times[epoch], epoch, run_id))
        else:
            metrics.append(Metric(key, value, epoch_times[epoch], epoch))
    client.log_batch(run_id, metrics)
    if path and rows:
        with closing(sqlite3.connect(path, timeout=20)) as connection, connection:
            connection.executemany(
                "INSERT OR IGNORE INTO metrics (key, value, timestamp, step, run_uuid, is_nan) "
                "VALUES (?, ?, ?, ?, ?, 0)",
                rows,
            )
