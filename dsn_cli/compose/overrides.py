"""Parsing of Hydra's override syntax, extended with `logspace()` and unquoted paths."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf

from dsn_cli.compose.ranges import expand_range
from dsn_cli.config import abbreviate_value
from dsn_cli.errors import DsnError

MAX_JOBS = 10_000
MAX_NESTING = 16
MAX_OVERRIDE_CHARACTERS = 2**17
PATH_KEYS = ("data.root", "data.path", "data.test_path")
_get_parser = cache(OverridesParser.create)


def parse_override(text: str) -> Override:
    """Parse one `KEY=VALUE` override. Raise a DsnError if it is invalid or exceeds a limit."""
    key, equals, value = text.partition("=")
    if not equals and not key.startswith("~"):
        raise DsnError(
            f"{abbreviate_value(text)!r} is not KEY=VALUE. Quote a value with spaces: 'KEY=a b'."
        )
    _check_length(text, key)
    check_nesting(text, f"The value of {abbreviate_value(key)}")
    if key.count(".") >= MAX_NESTING:
        raise DsnError(f"{abbreviate_value(key)} exceeds the limit of {MAX_NESTING} nested levels.")
    while match := re.search(r"logspace\(([^()]*)\)", value):
        value = value[: match.start()] + _expand_logspace(match) + value[match.end() :]
        _check_length(value, key)
    if "," in value and _is_single_value(key.lstrip("+"), value):
        value = quote_string(value)
    try:
        return _get_parser().parse_override(key + equals + value)
    except HydraException as error:
        if not re.match(r"(range|choice|glob|interval|sort|shuffle|tag|int|float)\(|['\"{]", value):
            with suppress(HydraException):
                return _get_parser().parse_override(f"{key}={_quote_elements(value)}")
        cause = str(error).splitlines()[0]
    except ValueError:  # int() has a limit on the number of digits
        cause = "a number has too many digits"
    raise DsnError(
        f"Cannot read {abbreviate_value(text)!r} ({abbreviate_value(cause)}). "
        "See `dsn train --help`."
    )


def _check_length(text: str, key: str) -> None:
    if len(text) > MAX_OVERRIDE_CHARACTERS:
        raise DsnError(
            f"The value of {abbreviate_value(key)} exceeds the limit of "
            f"{MAX_OVERRIDE_CHARACTERS:,} characters. Use fewer values."
        )


def check_nesting(text: str, subject: str) -> None:
    """Raise a DsnError if the brackets in `text` nest deeper than `MAX_NESTING`.

    The limit protects Hydra's recursive parsers. `subject` describes `text` in the message.
    """
    depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "[({" else max(depth - 1, 0)
        if depth > MAX_NESTING:
            raise DsnError(f"{subject} exceeds the limit of {MAX_NESTING} nested levels.")


def _is_single_value(key: str, value: str) -> bool:
    """Return whether the commas in `value` are literal characters and not sweep separators."""
    if key in ("hydra.run.dir", "hydra.sweep.dir"):
        return value[0] not in "'\""
    if key in (*PATH_KEYS, "experiment", "train.start_from"):
        return os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111  pathlib can raise
    return key in ("data.separator", "data.decimal") and value == ","


def quote_string(text: str) -> str:
    """Return `text` as a quoted and escaped string of the override grammar."""
    return QuotedString(text, Quote.double).with_quotes()


def _quote_elements(value: str) -> str:
    """Quote each element, because Hydra rejects unquoted accents, brackets and other symbols."""
    if value.startswith("[") and value.endswith("]"):
        return f"[{_quote_elements(value[1:-1])}]"
    return ",".join(quote_string(element.strip()) for element in value.split(","))


def _expand_logspace(match: re.Match[str]) -> str:
    try:
        first, last, count = match[1].split(",")
        low, high, step_count = math.log10(float(first)), math.log10(float(last)), int(count) - 1
        if not 1 <= step_count < MAX_JOBS:
            raise ValueError
    except ValueError:
        raise DsnError(
            f"Cannot read {match[0]}. It requires two positive endpoints and a count from 2 to "
            f"{MAX_JOBS}, as in logspace(1e-5,1e-1,5)."
        ) from None
    return ",".join(
        f"{10 ** (low + (high - low) * i / step_count):.4g}" for i in range(step_count + 1)
    )


def expand_override(override: Override, options: Sequence[str] = ()) -> list[Override]:
    """Return one single-valued override for each value of a sweep. `glob()` matches `options`.

    Raises:
        DsnError: If the sweep is an interval, is empty, or has more than `MAX_JOBS` values.
    """
    if not override.is_sweep_override():
        return [override]
    return [replace_override_value(override, value) for value in _list_values(override, options)]


def count_override_values(override: Override, options: Sequence[str] = ()) -> int:
    """Return `len(expand_override(override, options))` without parsing each value."""
    return len(_list_values(override, options)) if override.is_sweep_override() else 1


def _list_values(override: Override, options: Sequence[str]) -> list[str]:
    if not override.is_discrete_sweep():
        raise DsnError(
            f"{override.input_line} is not discrete. Add search.trials=30 to search it, "
            "or list the values, for example with logspace()."
        )
    if isinstance(glob := override.value(), Glob):
        values = glob.filter(list(options))
    elif override.is_range_sweep():
        values = list(map(str, expand_range(override, MAX_JOBS + 1)))
    else:
        values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    if not 0 < len(values) <= MAX_JOBS:
        raise DsnError(
            f"{abbreviate_value(override.input_line)} must have from 1 to {MAX_JOBS:,} values."
        )
    return values


def replace_override_value(override: Override, value: object) -> Override:
    """Return an override with the key and prefix of `override`, and the given `value`."""
    return parse_override(f"{override.get_key_element()}={value}")


def get_python_value(override: Override) -> object:
    """Return the override's value as built-in lists, dicts, numbers and strings."""
    return OmegaConf.to_container(OmegaConf.create([override.value()]))[0]  # type: ignore[index]


def to_absolute_path(path: object) -> str:
    """Expand `~` and make `path` absolute, so that a run can be resumed from any directory."""
    return str(Path(str(path)).expanduser().absolute())
