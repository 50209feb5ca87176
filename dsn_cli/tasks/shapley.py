"""Interventional Shapley values of a table's columns.

The value of a set S of columns is the mean, over the background rows, of the output for a row that
has the explained row's cells in S and the background row's cells elsewhere.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dsn_cli.networks.table_schema import Column
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.members import MemberAverage, MemberLinear

MAX_EXACT_COLUMNS = 6
_MIN_PERMUTATION_PAIRS = 32
_BLOCK_ROWS = 1024
# Affine in evaluation mode. A subclass could override `forward`, so the types must match exactly.
_AFFINE_TYPES = (nn.Flatten, nn.Linear, nn.Dropout, MemberLinear, MemberAverage)


def split_additive_prefix(body: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Split `body` into a prefix that is a sum of functions of single inputs, and the remainder."""
    if type(body) is not nn.Sequential:
        return nn.Identity(), body
    length = int(type(body[0]) is ColumnSplines)
    while length < len(body) and type(body[length]) in _AFFINE_TYPES:
        length += 1
    return body[:length], body[length:]


class ShapleyExplainer:
    """Computes Shapley values by enumeration, or by antithetic sampling of permutations.

    Each column's term in the body's additive prefix is computed once for a row, so that a coalition
    costs only a sum and the remaining layers. A column whose term equals the background row's needs
    no evaluation, and contributes exactly 0.

    The permutations are fixed, and every row is computed in batches of its own. A row's result is
    therefore independent of other rows, including its rounding. Use it without gradients, and with
    `body` on the CPU and in evaluation mode.

    Args:
        body: maps scaled inputs to outputs.
        columns: the source columns, which are the players.
        background: (rows, inputs) scaled inputs.
        transform: maps the body's float64 outputs to the explained values (rows, values).
        max_exact_columns: up to this number of columns, all coalitions are enumerated.

    Attributes:
        baseline: (values,) the mean over the background.
    """

    def __init__(
        self,
        body: nn.Module,
        columns: Sequence[Column],
        background: Tensor,
        transform: Callable[[Tensor], Tensor],
        max_exact_columns: int = MAX_EXACT_COLUMNS,
    ) -> None:
        self._prefix, self._remainder = split_additive_prefix(body)
        self._transform, self._is_exact = transform, len(columns) <= max_exact_columns
        self._dtype = next(body.parameters()).dtype
        self._masks = torch.zeros(len(columns), background.shape[1], dtype=torch.bool)
        for mask, column in zip(self._masks, columns, strict=True):
            mask[column.inputs] = True
        self._offsets = self._prefix(torch.zeros_like(self._masks, dtype=self._dtype))
        # (columns, background rows, width)
        terms = torch.stack([self._compute_terms(row) for row in background], 1)
        if not self._is_exact:
            terms = terms.repeat(1, math.ceil(_MIN_PERMUTATION_PAIRS / len(background)), 1)
            # Unlike `Generator`, `RandomState` has the same stream in all NumPy versions.
            keys = np.random.RandomState(0).random_sample(terms.shape[:2])
            self._permutations = torch.from_numpy(keys.argsort(0))  # (positions, background rows)
            terms = terms[self._permutations, torch.arange(terms.shape[1])]
        self._background_terms, self._background_sums = terms, self._offsets[0] + terms.sum(0)
        self._background_values = self._evaluate_sums(self._background_sums.clone())
        self.baseline: NDArray = self._background_values.mean(0)

    def explain_row(self, inputs: Tensor) -> NDArray:
        """Return the contributions (columns, values) for one row of scaled `inputs` (inputs,)."""
        terms = self._compute_terms(inputs)
        return self._enumerate_coalitions(terms) if self._is_exact else self._sample_paths(terms)

    def _compute_terms(self, inputs: Tensor) -> Tensor:
        """Return each column's term (columns, width) in the output of the additive prefix."""
        outputs = self._prefix(inputs.to(self._dtype).where(self._masks, 0))
        return (outputs - self._offsets).contiguous()

    def _evaluate_sums(self, sums: Tensor) -> NDArray:
        """Return the explained values (rows, values) for outputs (rows, width) of the prefix."""
        outputs = torch.cat([self._remainder(block) for block in sums.split(_BLOCK_ROWS)])
        return self._transform(outputs.double()).numpy()

    def _enumerate_coalitions(self, terms: Tensor) -> NDArray:
        """Return the exact Shapley values. Bit j of a coalition's index denotes column j."""
        column_count, differences = len(terms), terms[:, None] - self._background_terms
        sums = self._background_sums[None]
        for difference in differences:
            sums = torch.cat([sums, sums + difference])
        coalitions, bits = np.arange(len(sums)), 1 << np.arange(column_count)
        # (coalitions, background rows): the coalition without the columns that change nothing.
        reduced = coalitions[:, None] & (bits @ (differences.numpy() != 0).any(2))
        is_evaluated = reduced == coalitions[:, None]
        values = np.empty((*reduced.shape, len(self.baseline)))
        values[is_evaluated] = self._evaluate_sums(_select_vectors(sums, is_evaluated))
        means = np.take_along_axis(values, reduced[..., None], 0).mean(1)
        weights = [1 / (column_count * math.comb(column_count - 1, n)) for n in range(column_count)]
        # The coalitions that contain the column have a gain of 0, so their weight is irrelevant.
        coalition_weights = np.array([*weights, 0.0])[np.bitwise_count(coalitions)]
        return coalition_weights @ (means[coalitions | bits[:, None]] - means)

    def _sample_paths(self, terms: Tensor) -> NDArray:
        """Return the mean gains along each background row's permutation and along its reverse.

        The reverse visits the complements of the permutation's coalitions. With the gap
        g(S) = value(S) − value(complement of S), a column's two gains sum to its change of g.
        """
        changes = terms.index_select(0, self._permutations.flatten())
        changes = changes.view_as(self._background_terms).sub_(self._background_terms)
        is_changed = (changes.numpy() != 0).any(2)  # (positions, background rows)
        for previous, current in itertools.pairwise(changes):
            current += previous  # faster than `cumsum`, which is not vectorized
        change_counts = is_changed.cumsum(0)
        is_evaluated = is_changed & (change_counts < change_counts[-1])
        changes, row_sum = _select_vectors(changes, is_evaluated), self._offsets[0] + terms.sum(0)
        paths = is_evaluated.nonzero()[1]
        starts = self._background_sums.index_select(0, torch.from_numpy(paths))
        values = self._evaluate_sums(
            torch.cat([row_sum[None], starts + changes, row_sum - changes])
        )
        # By the number of changed columns: the gap after all of them, except where it is replaced.
        total_gaps = values[0] - self._background_values
        gaps = np.repeat(total_gaps[None], len(terms) + 1, 0)
        gaps[0] = -total_gaps
        gaps[change_counts[is_evaluated], paths] = np.subtract(*np.split(values[1:], 2))
        path_indices = np.arange(len(total_gaps))
        gains = gaps[change_counts, path_indices] - gaps[change_counts - is_changed, path_indices]
        contributions = np.empty_like(gains)
        contributions[self._permutations.numpy(), path_indices] = gains
        return contributions.mean(1) / 2


def _select_vectors(vectors: Tensor, mask: NDArray) -> Tensor:
    """Return `vectors[mask]` for (m, n, width) and (m, n), faster than boolean indexing does."""
    return vectors.flatten(0, 1).index_select(0, torch.from_numpy(np.flatnonzero(mask)))
