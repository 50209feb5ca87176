"""Detects target leakage: input columns that reveal the target and inflate the scores."""

import numpy as np
from numpy.typing import NDArray

_MIN_ROWS, _MAX_SAMPLE_ROWS = 20, 2000
_MIN_MINORITY_ROWS, _MAX_CODES_PER_TARGET, _MIN_CORRELATION = 5, 2, 0.9999


def is_row_counter(numbers: NDArray) -> bool:
    """Return whether a column of at least `_MIN_ROWS` integers looks like a row counter.

    A counter is strictly monotone, or has distinct values in any order whose range is less than
    twice the row count, such as a permutation of 1 to n.
    """
    if len(numbers) < _MIN_ROWS or not (numbers == np.round(numbers)).all():
        return False
    differences = np.diff(numbers)
    is_dense = np.ptp(numbers) < 2 * len(numbers) and len(np.unique(numbers)) == len(numbers)
    return bool(is_dense or (differences > 0).all() or (differences < 0).all())


def is_target_sorted_by(numbers: NDArray, targets: NDArray) -> bool:
    """Return whether ordering the rows by `numbers` sorts a target or clusters the classes.

    Args:
        numbers: The sort keys, of shape (rows,).
        targets: Class indices of shape (rows,), or values of shape (rows, targets).
    """
    differences = np.diff(targets[np.argsort(numbers)], axis=0)
    if targets.ndim == 2:
        return bool(((differences >= 0).all(0) | (differences <= 0).all(0)).any())
    expected_change_rate = 1 - np.square(np.bincount(targets) / len(targets)).sum()
    return bool((differences != 0).mean() < expected_change_rate / 2)


def is_suspected_leak(values: NDArray, targets: NDArray) -> bool:
    """Return whether a column appears to determine a target, on a strided sample of the rows.

    It does if it has few distinct values, each with a single target value, or if its rank
    correlation with a regression target exceeds `_MIN_CORRELATION` in magnitude.

    Args:
        values: The column, of shape (rows,), with NaN for empty cells.
        targets: Class indices of shape (rows,), or values of shape (rows, targets).
    """
    stride = -(-len(values) // _MAX_SAMPLE_ROWS)
    sample = values[::stride]
    is_filled = ~np.isnan(sample)
    if is_filled.sum() < max(_MIN_ROWS, len(sample) / 2):
        return False
    ranks = _compute_ranks(sample[is_filled])
    distinct_count = len(np.unique(ranks))
    for target in targets[::stride][is_filled].reshape(len(ranks), -1).T:
        target_ranks = _compute_ranks(target)
        if distinct_count == 1 or not np.ptp(target_ranks):
            continue
        if _count_distinct_pairs(ranks, target_ranks) == distinct_count <= len(ranks) / 5:
            return True
        if targets.ndim == 2 and abs(np.corrcoef(ranks, target_ranks)[0, 1]) > _MIN_CORRELATION:
            return True
    return False


def is_recoded_target(values: NDArray, targets: NDArray) -> bool:
    """Return whether a column and a target determine each other without a single exception.

    This is the stricter test for a column that `is_suspected_leak` has flagged. It takes the same
    arguments and uses all rows. A target value may have up to `_MAX_CODES_PER_TARGET` codes on
    average, and a regression target may have been transformed and rounded.
    """
    is_filled = ~np.isnan(values)
    values = values[is_filled]
    for target in targets[is_filled].reshape(len(values), -1).T:
        counts = np.unique(target, return_counts=True)[1]
        if len(target) - counts.max() < _MIN_MINORITY_ROWS:
            continue
        value_count = len(np.unique(values))
        is_lookup = value_count <= min(_MAX_CODES_PER_TARGET * len(counts), len(values) / 5)
        if is_lookup and _count_distinct_pairs(values, target) == value_count:
            return True
        if targets.ndim == 2 and (
            _is_increasing(values, target) or _is_increasing(values, -target)
        ):
            return True
    return False


def _is_increasing(values: NDArray, target: NDArray) -> bool:
    """Return whether `target` never decreases with `values`, and their ranks nearly coincide."""
    if not (np.diff(target[np.lexsort((target, values))]) >= 0).all():
        return False
    return np.corrcoef(_compute_ranks(values), _compute_ranks(target))[0, 1] > _MIN_CORRELATION


def _count_distinct_pairs(x: NDArray, y: NDArray) -> int:
    return len(np.unique(x + 1j * y))


def _compute_ranks(column: NDArray) -> NDArray:
    _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse]
