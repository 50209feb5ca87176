"""Text forms of the values in a table's columns."""

from collections.abc import Callable

import numpy as np

from dsn_cli.networks.table_schema import Column

_MILLISECONDS = {"D": 86_400_000, "m": 60_000, "s": 1000, "ms": 1}  # by NumPy's date unit


def format_column_value(
    column: Column, value: float, is_accurate: Callable[[float], bool]
) -> tuple[str, float]:
    """Return the shortest text for a numeric column's `value`, and the number that it denotes.

    Args:
        value: in the column's encoded unit; a date is in days since 1970 and is shown in ISO form.
        is_accurate: whether a rounded number may stand for `value`.
    """
    if column.kind == "date":
        for unit, milliseconds in _MILLISECONDS.items():
            count = round(value * _MILLISECONDS["D"] / milliseconds)
            days = count * milliseconds / _MILLISECONDS["D"]
            if is_accurate(days) or milliseconds == 1:
                return str(np.datetime64(count, unit)), days  # type: ignore[call-overload]
    candidates = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 17)))
    number = next(filter(is_accurate, candidates), value)
    return repr(number).removesuffix(".0"), number
