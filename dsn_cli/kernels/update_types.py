"""The arguments of an optimizer update, shared by the torch reference and the Numba kernels."""

from typing import Any, NamedTuple


class Rates(NamedTuple):
    """The scalars of one Adam or SGD update."""

    lr: float
    mean_scale: float  # Adam's bias correction of the first moment; 1 for SGD
    square_scale: float  # Adam's bias correction of the second moment; 0 for SGD
    momentum: float  # β₁
    square_decay: float  # β₂
    epsilon: float


class UpdateBuffers(NamedTuple):
    """A parameter and its two moments, of equal shapes: tensors, arrays or lists of tensors."""

    values: Any
    mean: Any
    square: Any
