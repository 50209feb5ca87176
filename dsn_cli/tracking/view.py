"""Computes the expected MLflow state of a run or sweep directory, without importing MLflow."""

import hashlib
import itertools
import json
import math
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsn_cli.config import Config
from dsn_cli.runs.directory import RecordDirectory, RunDirectory
from dsn_cli.runs.extra_metrics import read_extra_metrics
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.tracking.description import describe_directory
from dsn_cli.tracking.names import format_run_name

MetricRow = dict[str, float]
MetricPoints = dict[tuple[str, int], float]  # keyed by (metric, epoch)
LOG10_OF_ZERO = -10
_MLFLOW_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_FINAL_METRIC_PATTERN = re.compile(r"test$|^certificate/|/(upper|lower|guaranteed|radius)$")


@dataclass
class RunView:
    """The expected state of an MLflow run. Times are Unix times in milliseconds.

    Attributes:
        summary: the content of `summary.json`, or None if the run has not ended.
        end_time: the time at which the run would have ended without pauses.
        description: the parts of the Markdown on the run's page, from `describe_directory`.
        dataset: the data set's name and hash.
        epoch_times: the time of each logged epoch.
        latest_metrics: the values for the runs table. NaN invalidates an earlier value.
    """

    name: str
    experiment: str
    summary: dict[str, Any] | None
    start_time: int
    end_time: int
    tags: dict[str, str]
    description: tuple[list[str], list[str]]
    params: dict[str, str] = field(default_factory=dict)
    dataset: tuple[str, str] | None = None
    epoch_times: dict[int, int] = field(default_factory=dict)
    points: MetricPoints = field(default_factory=dict)
    latest_metrics: MetricRow = field(default_factory=dict)

    @property
    def status(self) -> str:
        """The status in MLflow's terms."""
        return _MLFLOW_STATUSES[self.summary["status"]] if self.summary else "RUNNING"

    @property
    def epoch(self) -> int:
        """The last logged epoch, or 0."""
        return max(self.epoch_times, default=0)

    @property
    def summary_checksum(self) -> str:
        """A checksum that differs each time the run ends, or "None" while it is running."""
        summary_json = json.dumps((self.summary or {}) | {"mlflow_run_id": None})
        return str(self.summary and zlib.crc32(summary_json.encode()))

    def conflicts_with(self, stored_points: MetricPoints) -> bool:
        """Return whether `stored_points` has epochs that were rolled back or have changed."""
        last_epoch = self.epoch or math.inf
        if any(key == "loss/train" and epoch > last_epoch for key, epoch in stored_points):
            return True
        return any(
            stored_points.get(point_key, value) != value for point_key, value in self.points.items()
        )


def hash_text(text: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 hash of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def build_view(directory: RecordDirectory) -> RunView:
    """Read a run or sweep directory, and return its expected MLflow state."""
    # Read the summary first, so that the CSV files are at least as recent.
    summary, record = directory.read_summary(), directory.read_record()
    if isinstance(directory, SweepDirectory):
        jobs = [] if "created" in record else directory.list_jobs()
        rows = [row for job in jobs for row in job.read_rows("metrics.csv")]
        view = _build_base_view(directory, record["experiment"], summary, rows, "sweep")
        view.tags["dsn.jobs"] = str(len(record["jobs"]))
        return view
    assert isinstance(directory, RunDirectory)
    config, rows = directory.read_config(), directory.read_rows("metrics.csv")
    view = _build_base_view(directory, config.tracking.experiment, summary, rows, config.data.name)
    view.tags |= {f"version.{name}": text for name, text in record.get("versions", {}).items()}
    auto_keys = config.list_auto_keys()  # params are immutable, so these wait for tuning
    view.params = {
        _sanitize_key(key): _format_param(value)
        for key, value in config.as_flat_dict().items()
        if key not in auto_keys
    }
    if "data_hash" in record:
        view.tags |= {f"dsn.{key}": str(record[key]) for key in ("data_hash", "threads", "device")}
        view.dataset = Path(config.data.path or config.data.name).name, record["data_hash"][:8]
    if auto_keys:
        return view
    if view.status not in ("FINISHED", "FAILED"):  # the last epoch's row may yet be replaced
        last_stable_epoch = max(
            config.train.epochs - 1, directory.read_sync_state().get("epoch", 0)
        )
        rows = [row for row in rows if row["epoch"] <= last_stable_epoch]
    view.epoch_times = {int(row["epoch"]): int(row["time"] * 1000) for row in rows}
    knot_changes = _select_knot_changes(directory, config, rows, bool(summary))
    rows = [{key: row[key] for key in row if key not in ("epoch", "time")} for row in rows]
    for epoch, row, counts in zip(view.epoch_times, rows, knot_changes, strict=True):
        view.points |= {(_sanitize_key(key), epoch): value for key, value in (row | counts).items()}
    latest_metrics = _collect_latest_metrics(directory, view, rows)
    view.latest_metrics = latest_metrics | _build_hparam_metrics(config)
    return view


def _build_base_view(
    directory: RecordDirectory,
    experiment: str,
    summary: dict | None,
    rows: list[MetricRow],
    default_name: str,
) -> RunView:
    """Build the fields common to runs and sweeps. Unrecorded times come from the epochs."""
    record = directory.read_record()
    times = [row["time"] for row in rows]
    path = directory.path.resolve()
    if started := record.get("started", record.get("created")):
        times.append(started)
    times = times or [(path / directory.RECORD).stat().st_mtime]
    start_time = int(min(times) * 1000)
    ended = (summary or {}).get("ended", max(times))
    end_time = max(int((ended - record.get("paused_seconds", 0)) * 1000), start_time)
    tags = {"dsn.folder": str(path), "dsn.key": hash_text(f"{path} {start_time}")}
    name = format_run_name(record["name"], path, default_name)
    description = describe_directory(directory, summary)
    return RunView(name, experiment, summary, start_time, end_time, tags, description)


def _collect_latest_metrics(run: RunDirectory, view: RunView, rows: list[MetricRow]) -> MetricRow:
    metrics = dict.fromkeys((key for row in rows for key in row), math.nan)
    metrics |= rows[-1] if rows else {}
    if view.summary:
        metrics |= read_extra_metrics(run, view.summary)
    if view.status not in ("FINISHED", "RUNNING") and run.list_earlier_models():
        metrics |= dict.fromkeys(filter(_FINAL_METRIC_PATTERN.search, metrics), math.nan)
    return {_sanitize_key(key): value for key, value in metrics.items()}


def _build_hparam_metrics(config: Config) -> MetricRow:
    """Return hyperparameters as metrics.

    MLflow's params are immutable strings, and its plots have linear axes only.
    """
    hparams = {"hparam/epochs": float(config.train.epochs)}
    for name, value in {"lambda": config.reg.lam, "mu": config.reg.mu}.items():
        hparams[f"hparam/{name}"] = value
        hparams[f"hparam/{name}_log10"] = math.log10(value) if value else LOG10_OF_ZERO
    return hparams


def select_logged_neurons(names: list[str], config: Config) -> list[str]:
    """Return the first `tracking.max_neurons` of `names`, such as "layer1/000", member by member.

    An ensemble's layer lists all its members, so the first layer alone could reach the limit.
    """
    member_indices = {}
    for _, group in itertools.groupby(names, lambda name: name.partition("/")[0]):
        layer_names = list(group)
        for index, name in enumerate(layer_names):
            member_indices[name] = index * config.model.member_count // len(layer_names)
    return sorted(names, key=member_indices.__getitem__)[: config.tracking.max_neurons]


def _select_knot_changes(
    run: RunDirectory, config: Config, rows: list[MetricRow], has_ended: bool
) -> list[MetricRow]:
    """Return, for each row, the knot counts that differ from the previous or the next row.

    MLflow interpolates a metric linearly, so it needs the points on both sides of each change.
    """
    counts_by_epoch = {counts.pop("epoch"): counts for counts in run.read_rows("knots.csv")}
    counts = [counts_by_epoch.get(row["epoch"], {}) for row in rows]
    names = select_logged_neurons(list(next(iter(counts_by_epoch.values()), {})), config)
    previous_rows = [{}, *counts]
    next_rows = [*counts[1:], {} if has_ended or not rows else counts[-1]]
    return [
        {
            f"neuron_knots/{name}": current_counts[name]
            for name in names
            if name in current_counts
            and not previous_counts.get(name) == current_counts[name] == next_counts.get(name)
        }
        for current_counts, previous_counts, next_counts in zip(
            counts, previous_rows, next_rows, strict=False
        )
    ]


def _sanitize_key(text: str) -> str:
    """Replace invalid characters, any of which makes MLflow reject the entire batch."""
    return re.sub(r"[^\w./ -]", "_", text)


def _format_param(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
