"""Sample weights in losses and scores."""

from collections.abc import Callable

from torch import Tensor

from dsn_cli.data.splits import Split
from dsn_cli.optim.knots.probe import LossFunction

# Maps outputs and targets to one loss for each row, with shape (rows,).
RowLoss = Callable[[Tensor, Tensor], Tensor]


def create_mean_loss(row_loss: RowLoss, train: Split) -> LossFunction:
    """Return the batch mean of `row_loss`, as a function of outputs and `get_loss_targets()`.

    A split's weights have a mean of 1, so a batch's loss is an unbiased estimate of the split's
    weighted mean, and λ has the same scale as without weights.
    """
    if train.weights is None:
        return lambda outputs, targets: row_loss(outputs, targets).mean()
    has_labels = not train.targets.is_floating_point()

    def compute_weighted_loss(outputs: Tensor, weighted_targets: Tensor) -> Tensor:
        targets = weighted_targets[:, 0].long() if has_labels else weighted_targets[:, :-1]
        return (row_loss(outputs, targets) * weighted_targets[:, -1]).mean()

    return compute_weighted_loss


def compute_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return the mean of `values` (rows, ...), with `weights` (rows,) if they are given."""
    if weights is None:
        return values.mean()
    return values.reshape(len(values), -1).mean(1) @ weights / weights.sum()
