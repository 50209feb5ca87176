"""Text forms of norms, bounds and paths."""

import shlex
from decimal import Context, Decimal
from pathlib import Path

NORM_SYMBOLS = {"l1": "ℓ1", "l2": "ℓ2", "linf": "ℓ∞"}


def format_bound(value: float | Decimal, rounding: str) -> str:
    """Format a bound with four significant digits, rounded so that it remains a bound.

    Digits beyond the tenth are float64 rounding noise, and are dropped first.

    Args:
        rounding: `decimal.ROUND_CEILING` for an upper bound, `ROUND_FLOOR` for a lower bound.
    """
    rounded_value = Context(4, rounding).plus(Context(10).plus(Decimal(value)))
    if abs(rounded_value.adjusted()) >= 300:  # near or beyond the range of float64
        return f"{rounded_value:g}"
    return f"{float(rounded_value):.4g}"


def quote_path(path: Path) -> str:
    """Quote `path` for use in a shell command."""
    return shlex.quote(str(path))
