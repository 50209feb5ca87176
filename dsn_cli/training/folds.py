"""The folds of the training rows, and the fold that each ensemble member leaves out."""

import torch
from torch import Tensor

from dsn_cli.config import Config
from dsn_cli.data.partition import NO_FOLD, assign_folds
from dsn_cli.data.sources.registry import get_data_seed
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.optim.knots.probe import LossFunction

# With fewer training rows, no member leaves any out.
_MIN_ROW_COUNT = 16
# The members of a small ensemble leave out no more than one of this many folds.
_MIN_FOLD_COUNT = 8


class MemberFolds:
    """Assigns each member a fold of the training split, which its loss excludes.

    Args:
        row_folds: (rows,) the fold of each training row, from 0, or `NO_FOLD`.
        member_folds: (members,) each member's fold. It need not contain a row.
        gradient_scales: (members,) factors on each member's loss gradient, but not on its value.

    Attributes:
        is_held_out: (rows, members), whether the member's loss excludes the row.
    """

    def __init__(
        self, row_folds: Tensor, member_folds: Tensor, gradient_scales: Tensor | None = None
    ) -> None:
        self._gradient_scales = gradient_scales
        self.is_held_out = row_folds[:, None] == member_folds

    @property
    def member_count(self) -> int:
        return self.is_held_out.shape[1]

    def create_member_loss(self, loss: LossFunction, train: Split) -> LossFunction:
        """Return the sum of the members' mean losses, each on the rows that it does not exclude.

        The result takes the members' outputs (batch, members·outputs) and the batch's row indices.

        Args:
            loss: the task's loss.
            train: the training split, on the training device.
        """
        targets, member_count = train.get_loss_targets(), self.member_count
        is_included = ~self.is_held_out.to(targets.device)
        if (scales := self._gradient_scales) is not None:
            scales = scales.to(train.inputs)[:, None]

        def compute_member_loss(outputs: Tensor, rows: Tensor) -> Tensor:
            outputs = outputs.unflatten(1, (member_count, -1))
            if scales is not None and outputs.requires_grad:
                outputs.register_hook(lambda grad: grad * scales)
            pairs = is_included.index_select(0, rows).flatten().nonzero()[:, 0]
            pair_targets = targets.index_select(0, rows.index_select(0, pairs // member_count))
            return member_count * loss(outputs.flatten(0, 1).index_select(0, pairs), pair_targets)

        return compute_member_loss

    def select_held_out(self, max_count: int, members: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return up to `max_count` rows that one of `members` excludes, and that member of each."""
        members = torch.arange(self.member_count) if members is None else members
        is_held_out, member_indices = self.is_held_out[:, members].max(1)
        rows = is_held_out.nonzero()[:max_count, 0]
        return rows, members[member_indices[rows]]


def assign_row_folds(config: Config, dataset: Dataset, fold_count: int) -> Tensor:
    """Return the fold of each training row. Too few rows or groups give fewer folds, or none."""
    rows = dataset.rows["train"]
    if len(rows) < _MIN_ROW_COUNT:
        return torch.full((len(rows),), NO_FOLD)
    seed = get_data_seed(config)
    return torch.from_numpy(assign_folds(dataset.raw, rows, config.data, seed, fold_count))


def create_member_folds(config: Config, dataset: Dataset) -> MemberFolds | None:
    """Return the folds of the model's ensemble, in which member k leaves out fold k; or None."""
    if (member_count := config.model.member_count) == 1:
        return None
    row_folds = assign_row_folds(config, dataset, max(member_count, _MIN_FOLD_COUNT))
    return MemberFolds(row_folds, torch.arange(member_count))
