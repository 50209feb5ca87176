"""Builds short run names for MLflow's table from a run's overrides."""

import re
from pathlib import Path

_ABBREVIATIONS = {"lambda": "λ", "mu": "μ", "max": "L", "batch_size": "batch", "max_knots": "slots"}
_VALUE_ONLY_KEYS = ("experiment", "data", "model", "activation", "data.path", "model._target_")
_GENERATED_DIRECTORY_NAME = re.compile(r"\d\d-\d\d-\d\d-([0-9a-f]{4})[0-9a-f]{2}")
_MAX_OVERRIDES_LENGTH = 60


def format_run_name(overrides_text: str, directory: Path, default_name: str) -> str:
    """Return a name such as "3: λ=0.001 seed=2".

    The directory's name comes first, because MLflow's table truncates long names.

    Args:
        overrides_text: the run's overrides, separated by spaces.
        default_name: used in place of the overrides if there are none.
    """
    pairs = (override.partition("=") for override in re.split(r" (?=[+~]*[\w.]+=)", overrides_text))
    values = {key.lstrip("+"): value for key, _, value in pairs if value}
    if "data.path" in values:
        values.pop("data", None)
    name = " ".join(_abbreviate_override(*pair) for pair in values.items())[:_MAX_OVERRIDES_LENGTH]
    generated_match = _GENERATED_DIRECTORY_NAME.fullmatch(directory.name)
    return f"{generated_match[1] if generated_match else directory.name}: {name or default_name}"


def _abbreviate_override(key: str, value: str) -> str:
    if key in _VALUE_ONLY_KEYS:
        return Path(value).name
    leaf_key = key.rpartition(".")[2]
    if "(" in value:  # a sweep's values are in its jobs' names
        return _ABBREVIATIONS.get(leaf_key, leaf_key)
    if re.fullmatch(r"0\.000\d+", value):
        value = re.sub(r"\.?0*e-0?", "e-", f"{float(value):.3e}")
    return f"{_ABBREVIATIONS.get(leaf_key, leaf_key)}={value.replace('e-0', 'e-')}"
