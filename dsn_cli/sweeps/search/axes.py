"""The searched keys as discrete axes, on which settings can be counted and compared.

A *coordinate* is the parameter value that Optuna samples. A *stored value* is what `sweep.json`
records under `search.drawn`: the index for a list, and the number itself otherwise.
"""

import decimal
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dsn_cli.compose.ranges import get_range_value

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

Point = tuple[Any, ...]  # one coordinate for each axis
# Values are rounded to four significant digits so that users can retype them. Emin keeps the
# neighbors of 0 representable as floats.
_FOUR_DIGITS = decimal.Context(prec=4, Emin=-300)


class Axis(ABC):
    """The discrete set of values of one searched key."""

    @abstractmethod
    def create_distribution(self) -> BaseDistribution:
        """Return Optuna's distribution of the coordinates."""

    @abstractmethod
    def count_values(self, limit: int) -> int:
        """Return the number of distinct values, which is exact if it is below `limit`."""

    @abstractmethod
    def list_neighbors(self, coordinate: Any) -> Iterable[Any]:
        """Return the coordinates that are adjacent to `coordinate`."""

    def round_sample(self, sample: Any) -> Any:
        """Return the coordinate nearest to a sample of the distribution."""
        return sample

    def to_coordinate(self, stored_value: Any) -> Any:
        """Convert a value stored in `sweep.json` to a coordinate."""
        return stored_value

    def to_stored_value(self, coordinate: Any) -> Any:
        """Convert a coordinate to the value that `sweep.json` stores."""
        return coordinate


class ListAxis(Axis):
    """The axis of `a,b,c`. The coordinate is the index of a value's first occurrence."""

    def __init__(self, values: list[Any]) -> None:
        self._first_indices = [values.index(value) for value in values]
        self._coordinates = sorted(set(self._first_indices))

    def create_distribution(self) -> BaseDistribution:
        from optuna.distributions import CategoricalDistribution

        return CategoricalDistribution(self._coordinates)

    def count_values(self, limit: int) -> int:
        return len(self._coordinates)

    def list_neighbors(self, coordinate: int) -> list[int]:
        return self._coordinates

    def to_coordinate(self, stored_value: int) -> int:
        return self._first_indices[stored_value]


@dataclass(frozen=True)
class IntegerAxis(Axis):
    """The axis of `interval(low,high)` for an integer key. Both endpoints are included."""

    low: int
    high: int
    log: bool = False

    def create_distribution(self) -> BaseDistribution:
        from optuna.distributions import IntDistribution

        return IntDistribution(self.low, self.high, log=self.log)

    def count_values(self, limit: int) -> int:
        return self.high - self.low + 1

    def list_neighbors(self, coordinate: int) -> list[int]:
        return [max(coordinate - 1, self.low), min(coordinate + 1, self.high)]


class RangeAxis(IntegerAxis):
    """The axis of `range(...)`. The coordinate is the index, as Optuna drops an inexact `high`."""

    def __init__(self, low: float, high: float, step: float) -> None:
        self._start, self._step = low, step
        super().__init__(0, self.to_coordinate(high))

    def to_coordinate(self, stored_value: float) -> int:
        return round((stored_value - self._start) / self._step)

    def to_stored_value(self, coordinate: int) -> float:
        return get_range_value(self._start, self._step, coordinate)


@dataclass(frozen=True)
class FloatAxis(Axis):
    """The axis of `interval(low,high)`: both endpoints, and the four-digit numbers between them."""

    low: float
    high: float
    log: bool

    def create_distribution(self) -> BaseDistribution:
        from optuna.distributions import FloatDistribution

        return FloatDistribution(self.low, self.high, log=self.log)

    def count_values(self, limit: int) -> int:
        count, value = 1, self.low
        while count < limit and value < self.high:
            count, value = count + 1, self.list_neighbors(value)[1]
        return count

    def list_neighbors(self, coordinate: float) -> list[float]:
        value = decimal.Decimal(str(coordinate))
        below, above = _FOUR_DIGITS.next_minus(value), _FOUR_DIGITS.next_plus(value)
        return [max(float(below), self.low), min(float(above), self.high)]

    def round_sample(self, sample: float) -> float:
        return min(max(float(_FOUR_DIGITS.create_decimal(sample)), self.low), self.high)


def create_axes(space: dict[str, Any]) -> dict[str, Axis]:
    """Return the axis of each searched key. `space` is the `search` section of `sweep.json`."""
    axes: dict[str, Axis] = {key: ListAxis(values) for key, values in space["lists"].items()}
    for key, span in space["spans"].items():
        if "step" in span:
            axes[key] = RangeAxis(**span)
        elif isinstance(span["low"], int) and isinstance(span["high"], int):
            axes[key] = IntegerAxis(**span)
        else:
            axes[key] = FloatAxis(**span)
    return axes


def count_settings(axes: Iterable[Axis], limit: int) -> int:
    """Return the number of distinct settings, or `limit` if there are more."""
    return min(math.prod(axis.count_values(limit) for axis in axes), limit)


def find_untried_point(
    axes: Sequence[Axis], start: Point, tried_points: Collection[Point], seed: int
) -> Point | None:
    """Return an untried point at the minimum distance from `start`, or None if all are tried.

    The breadth-first search expands only `tried_points`. `seed` breaks ties.
    """
    frontier, visited = {start}, set[Point]()
    while frontier:
        if untried_points := sorted(frontier.difference(tried_points)):
            return random.Random(seed).choice(untried_points)
        visited |= frontier
        frontier = {
            (*point[:index], neighbor, *point[index + 1 :])
            for point in frontier
            for index, axis in enumerate(axes)
            for neighbor in axis.list_neighbors(point[index])
        } - visited
    return None
