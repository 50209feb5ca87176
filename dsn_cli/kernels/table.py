"""The layout of a spline's coefficient table.

A table for C neurons with K knot slots has shape (2 + 2K, C) and the rows b1, b2, a_1…a_K, τ_1…τ_K.
`live` has shape (C,) and dtype int32: each neuron uses its first `live` slots, and the remaining
slots have no effect.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

B1, B2, FIRST_AMPLITUDE = range(3)


class TableRows(NamedTuple):
    """The rows of a table: `b1` and `b2` have shape (C,), `a` and `tau` have shape (K, C)."""

    b1: Any
    b2: Any
    a: Any
    tau: Any


def split_table(table: Any) -> TableRows:
    """Return views of the rows of a tensor or array that is a table, or one column of a table."""
    first_tau_row = FIRST_AMPLITUDE + count_slots(table)
    return TableRows(
        table[B1], table[B2], table[FIRST_AMPLITUDE:first_tau_row], table[first_tau_row:]
    )


def build_table(b1: Tensor, b2: Tensor, a: Tensor, tau: Tensor) -> Tensor:
    """Concatenate the rows into a table: the inverse of `split_table`."""
    return torch.cat([b1[None], b2[None], a, tau])


def count_slots(table: Any) -> int:
    """Return K, the number of knot slots per neuron."""
    return (len(table) - FIRST_AMPLITUDE) // 2


def compute_live_mask(table: Tensor, live: Tensor) -> Tensor:
    """Return a boolean mask of shape (K, C) that is True for the slots in use."""
    return torch.arange(count_slots(table), device=table.device)[:, None] < live


def unpack_table(table: Tensor, live: Tensor) -> TableRows:
    """Return the rows as `split_table` does, but with a = 0 in unused slots."""
    b1, b2, a, tau = split_table(table)
    return TableRows(b1, b2, torch.where(compute_live_mask(table, live), a, 0), tau)


def group_by_key(items: Iterable[Any], key: Callable[[Any], Hashable]) -> Iterable[list[Any]]:
    """Group `items` by equal `key`, in order of first occurrence, for batched processing."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def split_columns_into(source: Tensor, destinations: Sequence[Tensor]) -> None:
    """Copy the columns of `source` into `destinations`: the inverse of `torch.cat(…, 1)`."""
    torch.split_with_sizes_copy(
        source, [tensor.shape[1] for tensor in destinations], 1, out=list(destinations)
    )
