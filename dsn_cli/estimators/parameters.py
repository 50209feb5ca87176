"""Converts between an estimator's parameters and a `Config`, which has all the defaults."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from dsn_cli.config import (
    INTERNAL_KEYS,
    KEYS,
    Config,
    format_unknown_key_message,
    get_defaults,
    validate_config,
)
from dsn_cli.config.section import flatten_dict
from dsn_cli.errors import DsnError

KEYS_BY_PARAMETER = {
    "reg_lambda": "reg.lambda",
    "mu": "reg.mu",
    "members": "model.members",
    "hidden": "model.hidden",
    "epochs": "train.epochs",
    "increasing": "model.increasing",
    "decreasing": "model.decreasing",
    "lipschitz": "lipschitz.max",
    "categorical": "data.categorical",
    "loss": "train.loss",
    "class_weight": "train.class_weights",
    "random_state": "seed",
    "threads": "threads",
    "device": "device",
}
_COLUMN_LIST_KEYS = (
    "model.increasing", "model.decreasing", "data.categorical", "data.exclude", "data.keep",
)  # fmt: skip
_COLUMN_KEYS = ("data.group", "data.time", "data.weight")
# A table in memory is parsed as its Parquet file is. A path enables the detection of duplicates.
_SOURCE_VALUES = {"data.name": "parquet", "data.path": "X", "data.test_fraction": 0.0}
# Prefixes of the keys that concern files, the test split, MLflow or sweeps.
_UNSUPPORTED_PREFIXES = (
    "data.name", "data.path", "data.target", "data.task", "data.test_", "data.fold", "data.root",
    "data.header", "data.separator", "data.encoding", "train.start_from", "train.checkpoint_",
    "tracking.", "search.",
)  # fmt: skip


def create_config(
    parameters: Mapping[str, Any], column_names: Sequence[str], data_values: Mapping[str, Any]
) -> Config:
    """Return the config of `dsn train` that is equivalent to an estimator's `parameters`.

    Args:
        parameters: The result of `get_params`. None selects a key's default.
        column_names: The names of the columns of `X`, to which indices and masks refer.
        data_values: The keys that the arguments of `fit` determine, such as `data.target`.

    Raises:
        DsnError: If a value is invalid, or a key is unknown, unsupported or set twice.
    """
    values = _validate_overrides(parameters["overrides"])
    for name, key in KEYS_BY_PARAMETER.items():
        if (value := parameters.get(name)) is None:
            continue
        if key in values:
            raise DsnError(f"{name} and overrides[{key!r}] set the same key. Remove one.")
        values[key] = value
    if isinstance(values.get("seed"), np.random.RandomState):
        values["seed"] = values["seed"].randint(2**31 - 1)
    values = {key: _convert_value(value) for key, value in values.items()}
    for key in _COLUMN_LIST_KEYS:
        if key in values:
            values[key] = _resolve_columns(key, values[key], column_names)
    for key in _COLUMN_KEYS:
        if values.get(key) is not None:
            values[key] = _resolve_columns(key, [values[key]], column_names)[0]
    for key, value in data_values.items():
        if isinstance(value, list):
            value = values.get(key, []) + value
        elif values.get(key) not in (None, "auto"):
            raise DsnError(f"overrides[{key!r}] conflicts with an argument of fit. Remove one.")
        values[key] = value
    return _build_config(values)


def _validate_overrides(overrides: Any) -> dict[str, Any]:
    if overrides is not None and not isinstance(overrides, Mapping):
        raise DsnError(f"overrides must be a dict such as {{'train.lr': 0.01}}, got {overrides!r}.")
    values = {
        f"{key}.name" if key in ("data", "model", "activation") else key: value
        for key, value in flatten_dict(overrides or {})
    }
    for key in values:
        if key not in KEYS:
            raise DsnError(format_unknown_key_message(key))
        if key.startswith(_UNSUPPORTED_PREFIXES):
            raise DsnError(
                f"{key} does not apply to an estimator, which trains on all rows of X and uses no "
                "files. Remove it from overrides."
            )
    return values


def _convert_value(value: Any) -> Any:
    """Return NumPy and pandas values, tuples and ranges as built-in scalars and lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range | set):
        return [_convert_value(item) for item in value]
    return value


def _resolve_columns(key: str, selection: Any, column_names: Sequence[str]) -> list[str]:
    """Return the names for a name, an index, a list of either, or a boolean mask."""
    if selection is None:
        return []
    items, column_count = (
        selection if isinstance(selection, list) else [selection],
        len(column_names),
    )
    if len(items) == column_count and all(isinstance(item, bool) for item in items):
        return [name for name, is_selected in zip(column_names, items, strict=True) if is_selected]
    for item in items:
        is_index = isinstance(item, Integral) and not isinstance(item, bool)
        if not (isinstance(item, str) or (is_index and -column_count <= item < column_count)):
            raise DsnError(
                f"{key} takes column names, indices below {column_count}, or a boolean mask of "
                f"that length, got {item!r}."
            )
    return [item if isinstance(item, str) else column_names[item] for item in items]


def _build_config(values: Mapping[str, Any]) -> Config:
    sections: dict[str, Any] = {}
    for key, value in (_SOURCE_VALUES | dict(values)).items():
        section, _, name = key.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[name] = value
    return validate_config(sections)


def extract_parameters(config: Config, parameter_names: Sequence[str]) -> dict[str, Any]:
    """Return the parameters with which an estimator has the settings of a run's `config`."""
    run_values = {
        key: value
        for key, value in config.as_flat_dict().items()
        if key not in INTERNAL_KEYS and not key.startswith(_UNSUPPORTED_PREFIXES)
    }
    # Defaults depend on other keys, so each round can reveal further differences.
    values: dict[str, Any] = {}
    while changes := {
        key: run_values[key]
        for key, default in get_defaults((_SOURCE_VALUES | values).get).items()
        if key not in values and run_values.get(key, default) != default
    }:
        values |= changes
    parameters = {
        name: values.pop(key)
        for name, key in KEYS_BY_PARAMETER.items()
        if name in parameter_names and values.get(key) is not None
    }
    return parameters | {"overrides": values or None}
