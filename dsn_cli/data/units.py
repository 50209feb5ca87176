"""Selects the usable rows and joins them into units: sets of rows that must share a split."""

import numpy as np
from numpy.typing import NDArray

from dsn_cli.config.data import DataConfig
from dsn_cli.data import duplicates
from dsn_cli.data.messages import format_count
from dsn_cli.data.raw import NO_GROUP, RawData, RowUsage
from dsn_cli.errors import DsnError

# A unit with a larger fraction of the rows would dominate a held-out split.
MAX_HELD_OUT_GROUP_FRACTION = 0.25


def find_usable_rows(
    raw: RawData, config: DataConfig, group_duplicates: bool, notes: list[str]
) -> NDArray:
    """Return a mask of the rows that may enter a split.

    Args:
        raw: The data, including any predefined test split.
        config: The version of the rules and the test path.
        group_duplicates: Whether equal rows can be copies. Otherwise all rows are independent.
        notes: Receives a note for each reason that excludes rows.

    Raises:
        DsnError: If all rows of `data.path` or `data.test_path` are excluded.
    """
    is_usable, row_count = np.ones(len(raw.inputs), bool), len(raw.inputs) - raw.test_row_count

    def exclude_rows(mask: NDArray, reason: str, remedy: str, start: int = 0) -> None:
        is_selected = is_usable[start : start + len(mask)]
        if excluded_count := int((is_selected & mask).sum()):
            is_selected &= ~mask
            if not is_selected.any():
                source = "data.test_path" if start else "data.path"
                raise DsnError(f"No row of {source} remains: all are excluded {reason}. {remedy}")
            notes.append(f"Excluded {reason}: {format_count(excluded_count, 'row')}.")

    if raw.weights is not None:
        exclude_rows(raw.weights == 0, "for a weight of 0", "Check data.weight.")
    if not raw.test_row_count or config.rules < 3:
        return is_usable
    if group_duplicates and config.test_path:
        reason = "from training, as copies of rows in data.test_path"
        exclude_rows(duplicates.find_test_copies(raw), reason, "Test on other rows.")
    if raw.groups is not None:
        groups, test_groups = np.split(raw.groups, [row_count])
        exclude_rows(
            np.isin(groups, test_groups) & (groups != NO_GROUP),
            "from training, for a group that is also in data.test_path",
            "Test on other groups, or set data.group=null to test on known groups.",
        )
    if raw.parent_usage is not None:
        is_trained = raw.parent_usage[row_count:] == RowUsage.TRAINED
        reason = "from the test split, as train.start_from was trained on them"
        exclude_rows(is_trained, reason, "Test on other rows.", row_count)
    return is_usable


def find_units(
    raw: RawData, config: DataConfig, group_duplicates: bool, notes: list[str]
) -> NDArray:
    """Return for each row before the test split the first row of its unit.

    A unit is a connected component of the rows, which equal groups and copies connect. The built-in
    data sets keep their customary splits, and equal rows at different times are not copies.
    """
    row_count = len(raw.inputs) - raw.test_row_count
    units = indices = np.arange(row_count)
    if raw.groups is not None:
        groups = raw.groups[:row_count]
        units = np.where(groups == NO_GROUP, indices, duplicates.find_first_occurrences(groups))
    if config.rules < 2 or config.path is None or not group_duplicates or raw.times is not None:
        return units
    max_expected_matches = 1.0 if raw.groups is None else duplicates.STRICT_MATCH_LIMIT
    copies = duplicates.find_first_copies(raw, max_expected_matches)[:row_count]
    if not (copy_count := int((copies != indices).sum())):
        return units
    if raw.groups is not None:
        copies = _find_components(units, copies)
        max_size = max(MAX_HELD_OUT_GROUP_FRACTION * row_count, 2 * int(np.bincount(units).max()))
        if np.bincount(copies).max() > max_size:  # rows common to so many groups are not copies
            return units
    notes.append(
        f"Duplicates, in the same split as their original: {format_count(copy_count, 'row')}."
    )
    return copies


def _find_components(*neighbors: NDArray) -> NDArray:
    """Return the first row of each row's component. Each array gives one neighbor for each row."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_count = len(neighbors[0])
    edges = np.tile(np.arange(row_count), len(neighbors)), np.concatenate(neighbors)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (row_count, row_count))
    return duplicates.find_first_occurrences(connected_components(graph, directed=False)[1])
