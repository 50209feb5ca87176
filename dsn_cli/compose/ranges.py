"""Evaluation of `range(start,stop,step)`, for both grids and searches.

Hydra accumulates binary floats, so `range(0,0.9,0.3)` ends with 0.8999999999999999. This module
uses exact arithmetic on the decimal arguments.
"""

import math
import random
from fractions import Fraction
from typing import Any

from hydra.core.override_parser.types import Override

from dsn_cli.errors import DsnError


def get_range_value(start: float, step: float, index: int) -> float:
    """Return `start + index * step`: an int if `start` and `step` are, else the nearest float."""
    value = Fraction(str(start)) + index * Fraction(str(step))
    return int(value) if isinstance(start, int) and isinstance(step, int) else float(value)


def read_range(override: Override) -> tuple[float, float, int]:
    """Return (start, step, value count) of a range sweep. `stop` is excluded.

    `start` and `step` are ints if all three arguments are, and floats otherwise.
    """
    sweep: Any = override.value()
    arguments = (sweep.start, sweep.stop, sweep.step)
    are_integers = all(isinstance(argument, int) for argument in arguments)
    if not sweep.step or not (are_integers or all(map(math.isfinite, arguments))):
        raise DsnError(f"{override.input_line} requires finite arguments and a non-zero step.")
    start, stop, step = (Fraction(str(argument)) for argument in arguments)
    number_type = int if are_integers else float
    return number_type(start), number_type(step), max(math.ceil((stop - start) / step), 0)


def expand_range(override: Override, max_count: int) -> list[float]:
    """Return the first `max_count` values of a range sweep, shuffled under `shuffle()`."""
    start, step, count = read_range(override)
    values = [get_range_value(start, step, index) for index in range(min(count, max_count))]
    sweep: Any = override.value()
    if sweep.shuffle:
        random.shuffle(values)
    return values
