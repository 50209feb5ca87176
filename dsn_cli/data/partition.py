"""Assigns rows to splits, at random with stratification or by time. No unit spans two splits."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dsn_cli.config.data import DataConfig
from dsn_cli.data.messages import format_count
from dsn_cli.data.raw import RawData, RowUsage
from dsn_cli.data.units import MAX_HELD_OUT_GROUP_FRACTION, find_units, find_usable_rows
from dsn_cli.errors import DsnError

# A larger fraction of equal rows would dominate a held-out split.
_MAX_HELD_OUT_COPY_FRACTION = 0.05
_SPLITS = ("train", "val", "test")
NO_FOLD = -1  # the fold of a row that is never held out


def partition_rows(
    raw: RawData, config: DataConfig, seed: int, group_duplicates: bool = True
) -> tuple[dict[str, NDArray], list[str]]:
    """Return the shuffled row indices of each non-empty split, and notes for the user.

    Args:
        raw: The data. Its `weights`, `groups`, `times` and `parent_usage` apply if they are set.
        config: The fractions, the folds and the version of the rules.
        seed: The seed of the row order and, unless the split is by time, of the assignment.
        group_duplicates: Whether equal rows can be copies, which share a split.

    Raises:
        DsnError: If there are too few rows or units for the requested splits or folds.
    """
    notes, row_count = list[str](), len(raw.inputs) - raw.test_row_count
    is_usable = find_usable_rows(raw, config, group_duplicates, notes)
    units = find_units(raw, config, group_duplicates, notes)
    partitioner = _Partitioner(raw, config, seed, units, is_usable[:row_count], notes)
    if raw.times is None:
        rows = partitioner.split_randomly()
    else:
        rows = partitioner.split_by_time(raw.times)
    if raw.test_row_count:
        rows["test"] = row_count + np.flatnonzero(is_usable[row_count:])
    if config.folds:
        name = partitioner.fold_split
        notes.append(f"The {name} split is fold {config.fold}, of 0 to {config.folds - 1}.")
    return {name: indices for name, indices in rows.items() if len(indices)}, notes


def assign_folds(
    raw: RawData, rows: NDArray, config: DataConfig, seed: int, fold_count: int
) -> NDArray:
    """Return the fold of each of `rows`, the training split's indices into `raw`.

    The folds keep units together, and are stratified or, with `raw.times`, consecutive periods.
    With fewer units than folds, each unit is a fold, and a single unit gets `NO_FOLD`. So do the
    units that `train.start_from` was trained on.
    """
    units = find_units(raw, config, True, [])
    is_training_row = np.zeros(len(units), bool)
    is_training_row[rows] = True
    partitioner = _Partitioner(raw, config, seed, units, is_training_row, [])
    return partitioner.assign_folds(fold_count)[rows]


class _Partitioner:
    """Splits the rows that precede the source's predefined test split.

    A unit (see `find_units`) is identified by the index of its first row, and `sizes` holds each
    unit's count of usable rows.
    """

    def __init__(
        self,
        raw: RawData,
        config: DataConfig,
        seed: int,
        units: NDArray,
        is_usable: NDArray,
        notes: list[str],
    ) -> None:
        self.raw, self.config, self.units, self.notes = raw, config, units, notes
        self.generator, self.is_usable = np.random.default_rng(seed), is_usable
        self.sizes = np.bincount(units[is_usable], minlength=len(units))
        self.row_count = int(is_usable.sum())
        self.fold_split = "val" if raw.test_row_count else "test"
        self.fractions = {"val": config.val_fraction, "test": config.test_fraction}
        if raw.test_row_count:
            self.fractions["test"] = 0
        if config.folds:
            self.fractions[self.fold_split] = 0
        self.usage = np.zeros(len(units), np.int8)  # each unit's `RowUsage`
        if raw.parent_usage is not None:
            np.maximum.at(self.usage, units, raw.parent_usage[: len(units)])
        self.strata = self._find_strata() if raw.has_labels else None

    def split_randomly(self) -> dict[str, NDArray]:
        """Return each split's rows. Units that the parent was trained on are not held out."""
        config, sizes, units_by_split = self.config, self.sizes, dict[str, NDArray]()
        candidates = np.flatnonzero(sizes)
        is_trained = self.usage[candidates] == RowUsage.TRAINED
        reserved, candidates = candidates[is_trained], candidates[~is_trained]
        if len(reserved):
            row_count_text = format_count(int(sizes[reserved].sum()), "row")
            self.notes.append(
                f"Not held out, as train.start_from was trained on them: {row_count_text}."
            )
        if config.folds:
            folds = self._cut_folds(self._shuffle(candidates, False), sizes, config.folds)
            units_by_split[self.fold_split] = folds.pop(config.fold)
            candidates = np.concatenate(folds)
        held_out_sizes = np.array(
            [round(fraction * self.row_count) for fraction in self.fractions.values()]
        )
        if len(reserved):
            reserved, candidates = self._reserve_new_units(reserved, candidates)
            ratio = min(sizes[candidates].sum() / max(held_out_sizes.sum(), 1), 1)
            held_out_sizes = np.diff((held_out_sizes.cumsum() * ratio).round(), prepend=0)
        train_size = sizes[candidates].sum() - held_out_sizes.sum()
        min_size = 1 if self.strata is None else len(np.unique(self.strata[candidates]))
        if not len(reserved) and train_size < min_size:
            raise DsnError(
                f"{self.row_count} rows are too few to split. "
                "Lower data.val_fraction and data.test_fraction."
            )
        order = self._shuffle(candidates, prioritizes_training=not len(reserved))
        splits = self._cut_splits(order, sizes, [train_size, *held_out_sizes], not len(reserved))
        splits[0] = np.append(reserved, splits[0])
        units_by_split = dict(zip(_SPLITS, splits, strict=True)) | units_by_split
        return {name: self._shuffle_rows(units) for name, units in units_by_split.items()}

    def split_by_time(self, times: NDArray) -> dict[str, NDArray]:
        """Return each split's rows, in consecutive periods.

        A group belongs to the period of its first row, and its rows in later periods are excluded.
        With k folds there are k + 1 periods, and fold i is period i + 1, after its training rows.
        """
        config, rows = self.config, np.flatnonzero(self.is_usable)
        starts = np.full(len(self.units), np.inf)
        np.minimum.at(starts, self.units[rows], times[rows])
        starts = starts[self.units[rows]]
        distinct_starts, sizes = np.unique(starts, return_counts=True)
        order, indices_by_split = np.arange(len(sizes)), dict[str, NDArray]()
        if config.folds:
            periods = self._cut_folds(order, sizes, config.folds + 1)
            indices_by_split[self.fold_split] = periods[config.fold + 1]
            order = np.concatenate(periods[: config.fold + 1])
        held_out_sizes = [fraction * sizes[order].sum() for fraction in self.fractions.values()]
        split_sizes = [sizes[order].sum() - sum(held_out_sizes), *held_out_sizes]
        splits = self._cut_splits(order, sizes, split_sizes)
        indices_by_split = dict(zip(_SPLITS, splits, strict=True)) | indices_by_split
        boundaries, rows_by_split = np.append(distinct_starts, np.inf), {}
        late_count = trained_count = 0
        for name, indices in indices_by_split.items():
            if not len(indices):
                continue
            period_start = boundaries[indices[0]]
            period_end = boundaries[indices[-1] + 1]
            members = rows[(period_start <= starts) & (starts < period_end)]
            late_count += int((times[members] >= period_end).sum())
            members = members[times[members] < period_end]
            if name != "train":
                is_trained = self.usage[self.units[members]] == RowUsage.TRAINED
                trained_count += int(is_trained.sum())
                members = members[~is_trained]
                if not len(members) and config.folds and name == self.fold_split:
                    raise DsnError(
                        "train.start_from was trained on the entire fold. Add later rows."
                    )
            rows_by_split[name] = self.generator.permutation(members)
        for count, reason in (
            (late_count, "for being in a later period than the first row of their group"),
            (trained_count, "from the held-out periods, as train.start_from was trained on them"),
        ):
            if count:
                self.notes.append(f"Excluded {reason}: {format_count(count, 'row')}.")
        return rows_by_split

    def assign_folds(self, fold_count: int) -> NDArray:
        """Return the fold of each row; see the function `assign_folds`."""
        order = np.flatnonzero((self.sizes > 0) & (self.usage != RowUsage.TRAINED))
        if self.raw.times is None:
            order = self._shuffle(order, False)
        else:
            order = order[self.raw.times[order].argsort(kind="stable")]
        unit_folds, sizes = np.full(len(self.units), NO_FOLD), self.sizes[order]
        if len(order) > 1:
            positions = (sizes.cumsum() - sizes / 2) / sizes.sum()
            # A large unit can span several folds, so the folds in use are renumbered.
            unit_folds[order] = np.unique_inverse((positions * fold_count).astype(int))[1]
        return unit_folds[self.units]

    def _find_strata(self) -> NDArray:
        """Return each unit's class: that of its first row, or the rarest class of a group."""
        labels = self.raw.targets[: len(self.units)]
        if self.raw.groups is None:
            return labels
        by_frequency = np.bincount(labels).argsort(kind="stable")
        ranks = np.full(len(labels), len(by_frequency) - 1)
        np.minimum.at(ranks, self.units, by_frequency.argsort()[labels])
        return by_frequency[ranks]

    def _reserve_new_units(self, reserved: NDArray, candidates: NDArray) -> tuple[NDArray, NDArray]:
        """Move the training fraction of the units that are new to the parent into `reserved`."""
        new_units = self._shuffle(candidates[self.usage[candidates] == RowUsage.UNUSED], True)
        size = self.sizes[new_units].sum() * (1 - sum(self.fractions.values()))
        selected = new_units[: _find_cuts(new_units, self.sizes, [size])[0]]
        return np.append(reserved, selected), np.setdiff1d(candidates, selected)

    def _shuffle(self, candidates: NDArray, prioritizes_training: bool) -> NDArray:
        """Return the units in a random order that spreads each class evenly.

        With `prioritizes_training`, one unit of each class and all very large units come first.
        """
        order = candidates[self.generator.permutation(len(candidates))]
        positions, sizes = np.zeros(len(order)), self.sizes[order]
        if self.strata is not None:
            labels = self.strata[order]
            for label in np.unique(labels):
                members = np.flatnonzero(labels == label)
                counts = sizes[members]
                offsets = counts.cumsum() - counts + counts * self.generator.random()
                positions[members] = offsets / counts.sum()
                if prioritizes_training:
                    positions[members[0]] = -2
        if prioritizes_training:
            fraction = (
                _MAX_HELD_OUT_COPY_FRACTION
                if self.raw.groups is None
                else MAX_HELD_OUT_GROUP_FRACTION
            )
            positions[(sizes > max(fraction * self.row_count, 1)) & (positions >= 0)] = -1
        return order[np.argsort(positions, kind="stable")]

    def _shuffle_rows(self, units: NDArray) -> NDArray:
        member_rows = np.flatnonzero(self.units != np.arange(len(self.units)))
        rows = np.append(units, member_rows[np.isin(self.units[member_rows], units)])
        return self.generator.permutation(rows[self.is_usable[rows]])

    def _cut_folds(self, order: NDArray, sizes: NDArray, fold_count: int) -> list[NDArray]:
        boundaries = np.linspace(0, sizes[order].sum(), fold_count + 1)[1:-1]
        cuts = _find_cuts(order, sizes, boundaries).clip(1)
        if self._has_large_units and len(order) >= fold_count:  # at least one unit in each fold
            indices = np.arange(1, fold_count)
            cuts = np.maximum.accumulate(cuts - indices).clip(0, len(order) - fold_count) + indices
        folds = np.split(order, cuts)
        if not all(map(len, folds)):
            raise DsnError(
                f"{self._describe_units(order, sizes)} are too few for {self.config.folds} folds. "
                "Lower data.folds."
            )
        return folds

    def _cut_splits(
        self,
        order: NDArray,
        sizes: NDArray,
        split_sizes: Sequence[float],
        needs_training: bool = True,
    ) -> list[NDArray]:
        """Cut `order` into train, val and test, with row counts near `split_sizes`."""
        cuts = _find_cuts(order, sizes, np.cumsum(split_sizes[:2])).clip(int(needs_training))
        if self._has_large_units:  # at least one unit in each requested split, test first
            has_val, has_test = (int(size > 0) for size in split_sizes[1:])
            needs_held_out = has_test or (has_val and not self.config.folds)
            if needs_training and needs_held_out and len(order) < 2:
                if self.raw.times is None:
                    remedy = "Check data.group."
                elif self.raw.groups is None:
                    remedy = "Check data.time."
                else:
                    remedy = "Choose another data.time, or set data.group=null."
                raise DsnError(f"{self._describe_units(order, sizes)} cannot be split. {remedy}")
            cuts[1] = min(cuts[1], len(order) - has_test)
            cuts[0] = max(min(cuts[0], cuts[1] - has_val), needs_training)
        return np.split(order, cuts)

    @property
    def _has_large_units(self) -> bool:
        return self.raw.groups is not None or self.raw.times is not None

    def _describe_units(self, order: NDArray, sizes: NDArray) -> str:
        description = f"{sizes[order].sum()} rows"
        if self.raw.times is not None:
            noun = "time" if self.raw.groups is None else "group start time"
            return f"{description} with {format_count(len(order), f'distinct {noun}')}"
        if self.usage.max() == RowUsage.TRAINED:
            description += " that train.start_from was not trained on"
        if self.raw.groups is not None:
            description += f" in {format_count(len(order), 'group')}"
        return description


def _find_cuts(order: NDArray, sizes: NDArray, row_counts: ArrayLike) -> NDArray:
    """Return the indices into `order` at which the cumulative size is nearest to `row_counts`."""
    return np.searchsorted(sizes[order].cumsum() - sizes[order] / 2, row_counts)
