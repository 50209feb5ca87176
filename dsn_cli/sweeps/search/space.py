"""Construction of the search space, as JSON values that are stored in `sweep.json`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hydra.core.override_parser.types import Override

from dsn_cli.compose.overrides import get_python_value, replace_override_value
from dsn_cli.compose.ranges import get_range_value, read_range
from dsn_cli.config import Config
from dsn_cli.errors import DsnError
from dsn_cli.reporting.sweep_table import DATA_KEYS, REPETITION_KEYS
from dsn_cli.sweeps.search.axes import count_settings, create_axes

FORMAT = 1
_MAX_COMBINATIONS = 1000
SweepExpander = Callable[[Override], list[Override]]


def is_searched(override: Override) -> bool:
    """Return whether `override` is a search axis. Seeds and folds are repeated in every trial."""
    return override.is_sweep_override() and override.key_or_group not in REPETITION_KEYS


def get_first_override(override: Override, expand_sweep: SweepExpander) -> Override:
    """Return `override` with a single value: the lower endpoint, or the first listed value."""
    span = _read_span(override)
    return replace_override_value(override, span["low"]) if span else expand_sweep(override)[0]


def _read_span(override: Override) -> dict[str, Any] | None:
    """Return `low` and `high` (both included), with `step` for a range or `log` for an interval.

    Any other override gives None.
    """
    if override.is_range_sweep():
        start, step, count = read_range(override)
        if not count:
            raise DsnError(f"{override.input_line} has no values. Check the sign of its step.")
        low, high = sorted([start, get_range_value(start, step, count - 1)])
        return {"low": low, "high": high, "step": abs(step)}
    if not override.is_interval_sweep():
        return None
    sweep: Any = override.value()
    is_log = "log" in sweep.tags
    if not (0 if is_log else -math.inf) < sweep.start <= sweep.end < math.inf:
        raise DsnError(
            f"{override.input_line} requires finite endpoints in ascending order, "
            "and above 0 with log."
        )
    return {"low": sweep.start, "high": sweep.end, "log": is_log}


def get_requested_trial_count(space: dict[str, Any]) -> int:
    """Return `search.trials` as the user set it."""
    return int(space["configs"][0]["search"]["trials"])


def count_trials(space: dict[str, Any]) -> int:
    """Return `search.trials`, or the number of distinct settings if that is smaller."""
    return count_settings(create_axes(space).values(), get_requested_trial_count(space))


def _split_axes(
    axes: Sequence[Override], expand_sweep: SweepExpander
) -> tuple[dict[str, dict[str, Any]], dict[str, list[Override]]]:
    """Return the searched ranges and intervals, and the overrides of the listed values, by key."""
    searched_overrides = {override.key_or_group: override for override in filter(is_searched, axes)}
    if not searched_overrides:
        raise DsnError(
            "Nothing to search. Add an axis such as 'reg.lambda=tag(log,interval(1e-5,1))'."
        )
    spans = {
        key: span for key, override in searched_overrides.items() if (span := _read_span(override))
    }
    listed_overrides = {
        key: expand_sweep(override)
        for key, override in searched_overrides.items()
        if key not in spans
    }
    if math.prod(map(len, listed_overrides.values())) > _MAX_COMBINATIONS:
        raise DsnError(f"The lists have over {_MAX_COMBINATIONS:,} combinations. Use interval().")
    return spans, listed_overrides


def list_endpoint_overrides(
    axes: Sequence[Override], expand_sweep: SweepExpander
) -> Iterator[tuple[list[Override], list[Override]]]:
    """Yield two jobs' overrides for each combination of listed values.

    The first has the lower endpoint of every range and interval, and the second the upper one.
    """
    spans, listed_overrides = _split_axes(axes, expand_sweep)
    first_overrides = {
        override.key_or_group: get_first_override(override, expand_sweep) for override in axes
    }
    upper_overrides = {
        override.key_or_group: replace_override_value(override, span["high"])
        for override in axes
        if (span := spans.get(override.key_or_group))
    }
    for combination in itertools.product(*listed_overrides.values()):
        overrides = first_overrides | {override.key_or_group: override for override in combination}
        yield list(overrides.values()), list((overrides | upper_overrides).values())


def build_search_space(
    axes: Sequence[Override],
    expand_sweep: SweepExpander,
    compose_config: Callable[[list[Override]], Config],
) -> dict[str, Any]:
    """Return the search space, with a config for each combination of listed values.

    The configs are composed in advance, so that jobs do not need Hydra.

    Args:
        axes: All overrides of the command and the experiment, searched or not.
        expand_sweep: Returns one override for each value of a sweep override.
        compose_config: Returns the config for single-valued overrides.

    Returns:
        A dict with `format`, `spans` (ranges and intervals by key), `lists` (listed values by key)
        and `configs` (in the order of the Cartesian product of `lists`).

    Raises:
        DsnError: If no key is searched, the lists are too large, a key depends on a searched
            number, the data vary, or there is no validation split.
    """
    spans, listed_overrides = _split_axes(axes, expand_sweep)
    configs = []
    for low_overrides, high_overrides in list_endpoint_overrides(axes, expand_sweep):
        config = compose_config(low_overrides)
        configs.append(config)
        low_values = config.as_flat_dict()
        high_values = compose_config(high_overrides).as_flat_dict()
        for key in low_values:
            if key not in spans and low_values[key] != high_values[key]:
                raise DsnError(f"{key} depends on a searched key. Set it to a constant.")
        first_values = configs[0].as_flat_dict()
        for key in DATA_KEYS:
            if high_values.get(key) != first_values.get(key):
                raise DsnError(
                    f"Scores on different data are not comparable. Set {key} to one value."
                )
        # An ensemble is scored on its members' folds instead.
        if not config.data.val_fraction and config.model.member_count == 1:
            raise DsnError("A search requires validation data. Set data.val_fraction above 0.")
    for key, span in spans.items():  # Hydra converts an interval's endpoints to floats
        if type(configs[0].as_flat_dict().get(key)) is int and "step" not in span:
            span |= {endpoint: int(span[endpoint]) for endpoint in ("low", "high")}
    return {
        "format": FORMAT,
        "spans": spans,
        "lists": {
            key: list(map(get_python_value, options)) for key, options in listed_overrides.items()
        },
        "configs": [config.as_dict() for config in configs],
    }
