"""Reads a sweep's results, and aggregates them over seeds and folds into a table."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from dsn_cli.errors import DsnError
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.tasks.scores import MAIN_SCORES, SCORES, Score, get_main_score

SCORES_BY_METRIC = {score.get_key(split): score for score in SCORES for split in ("val", "test")}


def _format_heading(score: Score, split_label: str) -> str:
    label = score.label.replace("accuracy", "acc.")
    label = label.replace("balanced", "bal.").replace("certified", "cert.")
    return f"{split_label} {label} %" if score.is_fraction else f"{split_label} {label}"


_HEADINGS = {
    **{
        score.get_key(split): _format_heading(score, split_label)
        for score in SCORES
        for split, split_label in (("val", "val."), ("test", "test"))
    },
    "knots/mean": "knots/neuron",
    "lipschitz/theorem1": "Theorem 1",
    "lipschitz/upper": "upper bound",
    "lipschitz/guaranteed": "guaranteed",
    "lipschitz/radius": "radius",
}
# Runs that differ only in these keys are averaged.
REPETITION_KEYS = ("seed", "data.seed", "data.fold")
# These keys determine the scored rows and the target. Other data keys only change the inputs.
DATA_KEYS = (
    "data.name", "data.path", "data.target", "data.task", "data.test_path", "data.noise",
    "data.points", "data.folds", "data.val_fraction", "data.test_fraction", "data.group",
    "data.time", "data.weight",
)  # fmt: skip
# Of tied settings, the best has the lowest mean of the first of these metrics that differs.
_TIE_BREAKERS = ("knots/total", "knots/mean", "lipschitz/upper", "loss/val")


@dataclass(frozen=True)
class RunResult:
    """The outcome of one run.

    Attributes:
        name: the job's path relative to its sweep, or the run's path in a comparison.
        status: the summary's status, or "unfinished", "missing" or "damaged".
        error: the error message, or an empty string.
        values: the values of the keys that the sweep varies, including seeds.
        data: the values of `DATA_KEYS`, which identify the data set.
    """

    name: str
    status: str
    error: str
    values: dict[str, Any]
    metrics: dict[str, float]
    data: dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """A combination of swept `values`, and its `runs`, which differ only in seed and fold."""

    values: dict[str, Any]
    runs: list[RunResult]

    @property
    def finished_runs(self) -> list[RunResult]:
        """The runs whose status is "finished"."""
        return [run for run in self.runs if run.status == "finished"]

    @property
    def is_complete(self) -> bool:
        """Whether all runs have finished."""
        return len(self.finished_runs) == len(self.runs)

    def format_count(self) -> str:
        """Return the number of finished runs, as "3", or as "2 of 3" if others did not finish."""
        return str(len(self.finished_runs)) + ("" if self.is_complete else f" of {len(self.runs)}")

    def get_samples(self, metric: str) -> list[float]:
        """Return the values of `metric` in the finished runs that logged it."""
        return [run.metrics[metric] for run in self.finished_runs if metric in run.metrics]

    def compute_mean(self, metric: str) -> float:
        """Return the mean of `metric` over the finished runs, or NaN if none logged it."""
        return statistics.fmean(samples) if (samples := self.get_samples(metric)) else math.nan

    def compute_std(self, metric: str) -> float:
        """Return the sample standard deviation of `metric`, or NaN for fewer than two runs."""
        samples = self.get_samples(metric)
        return statistics.stdev(samples) if len(samples) > 1 else math.nan

    @property
    def score(self) -> Score:
        """The task's main score. Requires a finished run."""
        return get_main_score(self.finished_runs[0].metrics)

    def compute_error(self, split: str) -> float:
        """Return the mean main score on `split`, negated if necessary so that lower is better."""
        mean = self.compute_mean(self.score.get_key(split))
        return -mean if self.score.higher_is_better else mean


def format_overrides(values: dict[str, Any]) -> str:
    """Format `values` as space-separated `key=value` pairs."""
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def format_value(value: Any) -> str:
    """Format a config value in override syntax, with six significant digits for a float."""
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def read_runs(sweep: SweepDirectory) -> list[RunResult]:
    """Return the result of each job of `sweep`."""
    jobs = sweep.read_record()["jobs"]
    return [
        read_run(RunDirectory(sweep.path / name), name, values) for name, values in jobs.items()
    ]


def read_run(run_directory: RunDirectory, name: str, values: dict[str, Any]) -> RunResult:
    """Return the result of one run, given its swept `values`.

    A missing or unreadable summary is reported in the status instead of raising.
    """
    data = {"data.name": values.get("data"), **values}
    try:
        summary = run_directory.read_summary() or {
            "status": "unfinished" if run_directory.path.exists() else "missing"
        }
        if "experiment" in values and summary["status"] == "finished":  # it may set data keys
            data = run_directory.read_config().as_flat_dict()
    except (DsnError, OSError) as error:
        summary = {"status": "damaged", "error": str(error)}
    data = {key: data.get(key) for key in DATA_KEYS}
    metrics = summary.get("metrics", {})
    return RunResult(name, summary["status"], summary.get("error", ""), values, metrics, data)


def group_by_setting(runs: list[RunResult]) -> list[Setting]:
    """Group `runs` by setting. An exact repeat, with the same seeds and results, counts once."""
    settings: dict[str, Setting] = {}
    seen_results = set[str]()
    for run in runs:
        if run.status == "finished":
            result = repr([run.values, [run.metrics.get(metric) for metric in _HEADINGS]])
            if result in seen_results:
                continue
            seen_results.add(result)
        values = {key: value for key, value in run.values.items() if key not in REPETITION_KEYS}
        settings.setdefault(repr(values), Setting(values, [])).runs.append(run)
    return list(settings.values())


def group_by_dataset(settings: list[Setting]) -> dict[str, list[Setting]]:
    """Group the settings that have a finished run by data set, under short distinct names.

    Scores are comparable only within a group. The name is empty if there is only one group.
    """
    settings = [setting for setting in settings if setting.finished_runs]
    dataset_properties = [
        setting.finished_runs[0].data | {"score": setting.score.label} for setting in settings
    ]
    names = [""] * len(settings)
    for key in (*DATA_KEYS, "score"):
        prefix = (
            "" if key in ("data.name", "data.path", "score") else key.removeprefix("data.") + "="
        )
        extended_names = [
            f"{name} {prefix}{format_value(properties[key])}".strip()
            for name, properties in zip(names, dataset_properties, strict=True)
        ]
        if len(set(extended_names)) > len(set(names)):
            names = extended_names
    groups: dict[str, list[Setting]] = {}
    for name, setting in zip(names, settings, strict=True):
        groups.setdefault(name, []).append(setting)
    return groups


def select_best_settings(settings: list[Setting]) -> list[Setting]:
    """Return the setting with the best mean validation score for each data set.

    A tie goes to the simpler model: the one with fewer knots, and then with the smaller bound. A
    setting with unfinished runs is selected only if all settings have some.
    """
    best_settings = []
    for group in group_by_dataset(settings).values():
        candidates = [setting for setting in group if setting.get_samples("loss/val")]
        candidates = [setting for setting in candidates if setting.is_complete] or candidates
        min_error = min((setting.compute_error("val") for setting in candidates), default=math.nan)
        tied_settings = [
            setting for setting in candidates if is_tie(setting.compute_error("val"), min_error)
        ]
        if tied_settings:
            best_settings.append(min(tied_settings, key=_compute_tie_key))
    return best_settings


def is_tie(score: float, other_score: float) -> bool:
    """Return whether two mean scores differ only by float32 rounding errors."""
    return math.isclose(score, other_score, rel_tol=1e-6)


def _compute_tie_key(setting: Setting) -> list[float]:
    means = map(setting.compute_mean, _TIE_BREAKERS)
    return [math.inf if math.isnan(mean) else mean for mean in means]


def is_logged(settings: list[Setting], metric: str) -> bool:
    """Return whether a finished run of `settings` has `metric`."""
    return any(setting.get_samples(metric) for setting in settings)


def list_swept_keys(settings: list[Setting]) -> list[str]:
    """Return the keys of all `settings`, in order of first appearance."""
    return list(dict.fromkeys(key for setting in settings for key in setting.values))


def select_main_metrics(settings: list[Setting]) -> list[str]:
    """Return the logged metrics for a narrow table: the main scores, the knots and the bounds.

    Only a score by which settings are ranked has its validation value.
    """
    ranking_scores = {setting.score for setting in settings if setting.finished_runs}
    metrics = [
        score.get_key(split)
        for score in MAIN_SCORES
        for split in (("val", "test") if score in ranking_scores else ("test",))
    ]
    metrics += ["knots/mean", "lipschitz/theorem1", "lipschitz/upper"]
    return [metric for metric in metrics if is_logged(settings, metric)]


def build_table(settings: list[Setting], metrics: list[str] | None = None) -> list[list[str]]:
    """Return a header and one row for each setting. `*` marks the best on validation data.

    Args:
        metrics: the metric columns. The default is every logged metric that has a heading.
    """
    keys = list_swept_keys(settings)
    if metrics is None:
        metrics = [metric for metric in _HEADINGS if is_logged(settings, metric)]
    rows = [[*keys, "n", *(_HEADINGS[metric] for metric in metrics), "best"]]
    best_settings = select_best_settings(settings)
    for setting in settings:
        values = [format_value(setting.values.get(key, "")) for key in keys]
        cells = [format_cell(setting, metric) for metric in metrics]
        rows.append([*values, setting.format_count(), *cells, "*" * (setting in best_settings)])
    return rows


def format_cell(setting: Setting, metric: str) -> str:
    """Format the mean and the standard deviation of `metric`, with fractions as percentages."""
    score = SCORES_BY_METRIC.get(metric)
    factor = 100 if score and score.is_fraction else 1
    mean, std = factor * setting.compute_mean(metric), factor * setting.compute_std(metric)
    if math.isnan(mean):
        return "–"
    if mean and not 1e-3 <= abs(mean) < 1e6:
        format_spec = ".2e"
    elif not mean or (score and (score.is_fraction or score.unit)):
        format_spec = ".2f"
    else:
        format_spec = f".{max(2 - math.floor(math.log10(abs(mean))), 0)}f"
    return f"{mean:{format_spec}}" + ("" if math.isnan(std) else f" ± {std:{format_spec}}")
