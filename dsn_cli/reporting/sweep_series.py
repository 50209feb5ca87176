"""Groups a sweep's settings into labeled series, and computes their error bars."""

import numpy as np

from dsn_cli.figures import escape_label
from dsn_cli.reporting.labels import build_key_labels
from dsn_cli.reporting.sweep_table import Setting, format_value, list_swept_keys

UPPER_BOUND_METRIC = "lipschitz/upper"
SPLIT_LABELS = {"val": "validation", "test": "test", "train": "training"}
MAX_LABELS = 10


def find_varied_values(settings: list[Setting]) -> dict[str, set[str]]:
    """Return the keys that vary among `settings`, with their formatted values."""
    keys = list_swept_keys(settings)
    values = {key: {format_value(setting.values.get(key)) for setting in settings} for key in keys}
    return {
        key: distinct_values for key, distinct_values in values.items() if len(distinct_values) > 1
    }


def group_by_label(settings: list[Setting], *excluded_keys: str) -> dict[str, list[Setting]]:
    """Group `settings` by a legend label made of the varied keys, except `excluded_keys`."""
    keys = [key for key in find_varied_values(settings) if key not in excluded_keys]
    key_labels = build_key_labels(keys)
    groups: dict[str, list[Setting]] = {}
    for setting in settings:
        assignments = (
            f"{key_labels[key]} = {format_value(setting.values[key])}"
            for key in keys
            if key in setting.values
        )
        groups.setdefault(escape_label(", ".join(assignments)), []).append(setting)
    return groups


def list_plotted_splits(settings: list[Setting]) -> list[str]:
    """Return the held-out splits that the runs have, or else the training split."""
    splits = [split for split in ("val", "test") if settings[0].get_samples(f"loss/{split}")]
    return splits or ["train"]


def compute_error_bars(settings: list[Setting], metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the means (settings,) of `metric`, and the lower and upper bars (2, settings).

    A bar is one standard deviation, clipped so that it crosses neither 0 nor, for a fraction, 1.
    Fractions are returned as percentages.
    """
    score = settings[0].score
    is_fraction = score.is_fraction and metric.startswith(score.prefix)
    means, error_bars = np.array(
        [(setting.compute_mean(metric), setting.compute_std(metric)) for setting in settings]
    ).T
    error_bars = np.minimum(error_bars, np.abs([means, 1 - means if is_fraction else error_bars]))
    return (100 * means, 100 * error_bars) if is_fraction else (means, error_bars)
