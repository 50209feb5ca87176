"""The metrics of a run that are derived from its record and certificates, not logged by epoch."""

from typing import Any

from dsn_cli.files import read_json
from dsn_cli.runs.directory import RunDirectory

TRAIN_SECONDS_METRIC = "time/train_seconds"


def read_extra_metrics(run: RunDirectory, summary: dict[str, Any]) -> dict[str, float]:
    """Return the training time and the results of `dsn certify` of a run with this `summary`.

    The time includes tuning and the final diagnostics, and excludes the pauses before resuming. It
    is omitted for a run that did not record its start and end.
    """
    metrics, record = dict[str, Any](), run.read_record()
    if "started" in record and "ended" in summary:
        elapsed_seconds = summary["ended"] - record["started"]
        metrics[TRAIN_SECONDS_METRIC] = elapsed_seconds - record.get("paused_seconds", 0)
    for path in run.path.glob("certificates/l*.json") if summary["status"] == "finished" else ():
        certificate, prefix = read_json(path), f"certify/{path.stem}"
        metrics |= {f"{prefix}/{key}": certificate.get(key) for key in ("upper", "lower")}
        for radius, accuracy in certificate.get("certified_accuracy", {}).items():
            metrics[f"{prefix}/accuracy_at_{float(radius):g}".replace("+", "")] = accuracy
    return {key: value for key, value in metrics.items() if value is not None}
