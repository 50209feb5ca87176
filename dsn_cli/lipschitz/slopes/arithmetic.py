"""Interval arithmetic in float64 that rounds outward and preserves signs.

The positive and the negative terms of a sum are added separately, so each partial sum has a small
relative error and is 0 only if all of its terms are. A result whose terms are all non-negative
therefore has a lower endpoint of at least 0, and rounding never hides a negative term.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_EPSILON, _MAX_MAGNITUDE = torch.finfo(torch.float64).eps, torch.finfo(torch.float64).max
_MIN_MAGNITUDE = 1e-100  # of a nonzero endpoint, so that no product of two endpoints underflows


class Interval(NamedTuple):
    """Elementwise endpoints of equal shape. Operands must come from `round_outward`."""

    low: Tensor
    high: Tensor

    def negate(self) -> Interval:
        """Return the interval of the negated values."""
        return Interval(-self.high, -self.low)

    def transform(self, function: Callable[[Tensor], Tensor]) -> Interval:
        """Apply `function`, such as an indexing or a reshape, to both endpoints."""
        return Interval(function(self.low), function(self.high))


def round_outward(low: Tensor, high: Tensor | None = None) -> Interval:
    """Enclose endpoints that have up to four rounding errors each. NaN becomes unbounded.

    Without `high`, the result encloses the values `low`.
    """
    return Interval(-_round_up(-low), _round_up(low if high is None else high))


def _round_up(x: Tensor, error_count: int = 4) -> Tensor:
    """Return an upper bound, with the sign of `x` or 0, on a value with `error_count` errors."""
    x = x.nan_to_num(math.inf, math.inf, -_MAX_MAGNITUDE)
    x = x + x.abs() * (error_count * _EPSILON)
    return torch.where(x > 0, x.clamp_min(_MIN_MAGNITUDE), torch.where(x > -_MIN_MAGNITUDE, 0, x))


def add_intervals(x: Interval, y: Interval) -> Interval:
    """Enclose the elementwise sum."""
    return round_outward(x.low + y.low, x.high + y.high)


def multiply_intervals(x: Interval, y: Interval) -> Interval:
    """Enclose the elementwise product, with broadcasting."""
    products = torch.stack([first * second for first in x for second in y])
    return round_outward(products.amin(0), products.amax(0))


def apply_bilinear(
    function: Callable[[Tensor, Tensor], Tensor], x: Interval, y: Interval, term_count: int
) -> Interval:
    """Enclose `function(x, y)`, such as a matrix product.

    Args:
        function: each of its outputs is a sum of products x_i·y_j with non-negative coefficients.
        term_count: the maximum number of products in one output.
    """
    y_max_positive, y_max_negative = y.high.relu(), (-y.low).relu()
    y_min_positive, y_min_negative = y.low.relu(), (-y.high).relu()

    def compute_upper_bound(low: Tensor, high: Tensor) -> Tensor:
        positive = function(high.relu(), y_max_positive) + function((-low).relu(), y_max_negative)
        negative = function((-high).relu(), y_min_positive) + function(low.relu(), y_min_negative)
        return _round_up(positive, term_count + 4) + _round_up(-negative, term_count + 4)

    return round_outward(-compute_upper_bound(*x.negate()), compute_upper_bound(*x))
