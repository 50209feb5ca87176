"""Predictions for rows that were not trained on, from which a task calibrates its network."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from dsn_cli.data.splits import Split


@dataclass(frozen=True)
class HeldOut:
    """Out-of-fold or validation rows, in random order.

    Attributes:
        inputs: (rows, *input_shape) scaled inputs, on the network's device.
        outputs: (rows, outputs) the body's outputs, as CPU float64.
        targets: the targets as a `Split` holds them, on the CPU.
        weights: (rows,) sample weights on the CPU, or None.
        member_indices: (rows,) for out-of-fold rows, the index of the ensemble member that
            computed each output, on the CPU. None if the entire network computed them.
    """

    inputs: Tensor
    outputs: Tensor
    targets: Tensor
    weights: Tensor | None = None
    member_indices: Tensor | None = None

    @classmethod
    def from_split(
        cls, split: Split, outputs: Tensor, member_indices: Tensor | None = None
    ) -> Self:
        """Return the record of the rows of `split`, whose outputs are `outputs`."""
        weights = None if split.weights is None else split.weights.cpu()
        return cls(split.inputs, outputs, split.targets.cpu(), weights, member_indices)

    def get_loss_targets(self) -> Tensor:
        """Return the second argument of the task's loss, with floats in float64."""
        targets = self.targets.double() if self.targets.is_floating_point() else self.targets
        weights = None if self.weights is None else self.weights.double()
        return Split(self.inputs, targets, weights=weights).get_loss_targets()
