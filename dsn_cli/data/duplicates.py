"""Finds rows that are copies of each other, as opposed to equal by chance.

In a table whose columns have few distinct values, equal rows are independent samples.
"""

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.raw import RawData
from dsn_cli.data.row_keys import hash_inputs_and_rows, hash_rows, make_keys_unique
from dsn_cli.networks.table_schema import TableSchema

_MIN_DISTINCT_ROWS = 21
# A stricter limit on the expected number of equal rows, for decisions that are costly if wrong.
STRICT_MATCH_LIMIT = 0.01
# Inputs that are more frequent than this are a common combination of correlated columns.
_MAX_COPIES = 10
_MIN_STANDARD_ERRORS = 4


def find_first_copies(raw: RawData, max_expected_matches: float = 1.0) -> NDArray:
    """Return for each row the index of the first row that it is a copy of, or else its own index.

    Rows are copies if their inputs, or else their inputs and targets, are equal, and fewer than
    `max_expected_matches` such rows are expected by chance.
    """
    row_count = len(raw.inputs)
    # Rounding would change the splits of stored runs.
    first_by_inputs = find_first_occurrences(hash_rows(raw.inputs, ignored_bits=0))
    indices = np.arange(row_count)
    if (first_by_inputs == indices).all() or raw.inputs.ndim > 2:
        return first_by_inputs
    first_by_row = find_first_occurrences(hash_rows(np.c_[first_by_inputs, raw.targets], 0))
    if len(np.unique(first_by_row)) < _MIN_DISTINCT_ROWS:
        return indices
    input_matches, row_matches = _estimate_chance_matches(raw)
    is_unlikely = [input_matches < max_expected_matches, row_matches < max_expected_matches]
    return np.select(is_unlikely, [first_by_inputs, first_by_row], indices)


def find_test_copies(raw: RawData) -> NDArray:
    """Return a mask of the rows before the test split that are copies of test rows."""
    row_count = len(raw.inputs) - raw.test_row_count
    input_keys, row_keys = hash_inputs_and_rows(raw)
    is_copy = np.zeros(row_count, bool)
    if not (is_equal := np.isin(input_keys[:row_count], input_keys[row_count:])).any():
        return is_copy
    if raw.inputs.ndim > 2 or not raw.features:
        return is_equal
    for keys, expected_matches in zip(
        (input_keys, row_keys), _estimate_chance_matches(raw), strict=True
    ):
        has_match = np.isin(keys[:row_count], keys[row_count:])
        is_copy |= has_match & (expected_matches[:row_count] < STRICT_MATCH_LIMIT)
    is_copy &= _count_occurrences(input_keys[:row_count]) <= _MAX_COPIES
    # An independent test row matches a training row as often as a training row matches another.
    # If test rows match more often, they were copied, and each removes one equal training row.
    training_keys, test_keys = np.split(row_keys, [row_count])
    test_keys = test_keys[~np.isin(test_keys, training_keys[is_copy])]
    if len(test_keys) and not is_copy.all():
        match_rate = (_count_occurrences(training_keys[~is_copy]) > 1).mean()
        standard_error = np.sqrt(
            match_rate * (1 - match_rate) * (1 / len(test_keys) + 2 / (~is_copy).sum())
        )
        test_match_rate = np.isin(test_keys, training_keys).mean()
        if test_match_rate > match_rate + _MIN_STANDARD_ERRORS * standard_error:
            is_copy |= np.isin(make_keys_unique(training_keys), make_keys_unique(test_keys))
    return is_copy


def find_first_occurrences(keys: NDArray) -> NDArray:
    """Return for each key the index of the first equal key."""
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _estimate_chance_matches(raw: RawData) -> tuple[NDArray, NDArray]:
    """Return for each row the expected count of rows with its inputs, and also with its targets.

    The columns are assumed to be independent.
    """
    row_count = len(raw.inputs)
    input_matches = np.full(row_count, float(row_count))
    for column in TableSchema.from_dict(raw.encoding, raw.features).columns:
        values = raw.inputs[:, column.value_inputs] @ np.arange(1, column.value_count + 1)
        input_matches *= _count_occurrences(values) / row_count
    row_matches = input_matches.copy()
    for values in raw.targets.reshape(row_count, -1).T:
        row_matches *= _count_occurrences(values) / row_count
    return input_matches, row_matches


def _count_occurrences(values: NDArray) -> NDArray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]
