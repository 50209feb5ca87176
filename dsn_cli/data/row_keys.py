"""64-bit keys that identify rows by their content. Runs store them, so they must not change."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.raw import NO_GROUP, RawData

# Values are rounded to 32 mantissa bits: rewriting a text file can change their last digits.
_IGNORED_BITS = 20
_BLOCK_ROWS = 8192


def hash_bytes(items: Iterable[bytes]) -> NDArray:
    """Return an int64 key for each item."""
    digests = b"".join(hashlib.blake2b(item, digest_size=8).digest() for item in items)
    return np.frombuffer(digests, "<i8")


def combine_keys(keys: NDArray, values: NDArray) -> NDArray:
    """Return a key for each pair of 64-bit integers, using the finalizer of SplitMix64."""
    mixed = keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + values.view(np.uint64) + 1
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> shift
        mixed *= np.uint64(factor)
    return mixed.view(np.int64)


def hash_rows(values: NDArray, ignored_bits: int = _IGNORED_BITS) -> NDArray:
    """Return an int64 key for each row of `values` (rows, ...).

    A table's values are rounded to `ignored_bits` fewer mantissa bits, and all its NaNs are equal.
    """
    # Adding 0 converts −0.0 to 0.0.
    if values.ndim > 2:
        return hash_bytes((row + 0).tobytes() for row in values)
    values, keys = values.reshape(len(values), -1), np.zeros(len(values), np.int64)
    for start in range(0, len(values), _BLOCK_ROWS):  # a block's columns stay in the cache
        block = slice(start, start + _BLOCK_ROWS)
        for column in values[block].T:
            numbers = column.astype(np.float64) + 0
            numbers[np.isnan(numbers)] = np.inf
            bits = (numbers.view(np.int64) + 2**ignored_bits // 2) >> ignored_bits
            keys[block] = combine_keys(keys[block], bits)
    return keys


def hash_inputs_and_rows(raw: RawData) -> tuple[NDArray, NDArray]:
    """Return each row's key for its inputs, and its key for its inputs and targets."""
    input_keys = hash_rows(raw.inputs)
    return input_keys, combine_keys(input_keys, hash_rows(raw.targets))


def make_keys_unique(keys: NDArray) -> NDArray:
    """Combine each key with the number of earlier equal keys, so that sets match as multisets."""
    order = keys.argsort(kind="stable")
    sorted_keys, occurrences = keys[order], np.empty(len(keys), np.int64)
    occurrences[order] = np.arange(len(keys)) - sorted_keys.searchsorted(sorted_keys)
    return combine_keys(keys, occurrences)


def compute_identities(raw: RawData) -> list[tuple[NDArray, NDArray]]:
    """Return (row indices, keys) for each method of matching rows across data versions.

    A row is matched by its inputs and targets; by its inputs alone if no other row has them,
    since a target may be corrected; and by its group.
    """
    input_keys, row_keys = hash_inputs_and_rows(raw)
    keys, first_rows, counts = np.unique(input_keys, return_index=True, return_counts=True)
    identities = [
        (np.arange(len(row_keys)), make_keys_unique(row_keys)),
        (first_rows[counts == 1], keys[counts == 1]),
    ]
    if raw.groups is not None:
        identities.append((rows := np.flatnonzero(raw.groups != NO_GROUP), raw.groups[rows]))
    return identities
