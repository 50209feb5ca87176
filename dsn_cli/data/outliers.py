"""Column statistics that are robust to outliers."""

import numpy as np
from numpy.typing import NDArray

_MAX_OUTLIER_FRACTION, _GAP_FACTOR = 0.02, 5


def estimate_center_and_scale(values: NDArray) -> tuple[float, float]:
    """Return the median and half the range from the 16th to the 84th percentile.

    For normally distributed `values`, these estimate the mean and the standard deviation. If ties
    make the range 0, it is taken over the distinct values instead.
    """
    low, center, high = np.quantile(values, [0.16, 0.5, 0.84])
    if low == high:
        low, high = np.quantile(np.unique(values), [0.16, 0.84])
    return center, (high - low) / 2


def compute_clip_limits(values: NDArray) -> tuple[float, float]:
    """Return the lower and upper limit beyond which the entries of a vector are outliers.

    An outlier is among the outermost `_MAX_OUTLIER_FRACTION` of `values` on its side, beyond a gap
    that is over `_GAP_FACTOR` times the range of the inner values. Each limit is the last value
    before that gap or, if there is none, the point at which such a gap would end. The limits are
    infinite for fewer than 20 values, or if all inner values are equal.
    """
    sorted_values, tail_count = np.sort(values), max(int(_MAX_OUTLIER_FRACTION * len(values)), 1)
    if len(sorted_values) < 20 or sorted_values[tail_count] == sorted_values[-1 - tail_count]:
        return -np.inf, np.inf

    def find_upper_limit(ascending_values: NDArray) -> float:
        tail = ascending_values[-1 - tail_count :]
        thresholds = tail + _GAP_FACTOR * (tail - ascending_values[tail_count])
        gap_indices = np.flatnonzero(tail[1:] > thresholds[:-1])
        return float(tail[gap_indices[0]] if gap_indices.size else thresholds[-1])

    return -find_upper_limit(-sorted_values[::-1]), find_upper_limit(sorted_values)
