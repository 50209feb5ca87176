"""SOAP (Vyas et al., 2024): Adam in the eigenbases of a weight matrix's gradient covariances.

A table's inputs are correlated, and its splines more so. Adam scales each coordinate separately,
which converges more slowly on them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dsn_cli.kernels.update_types import Rates
from dsn_cli.splines.members import MemberLinear

# The steps between updates of the covariances, and between their eigendecompositions.
_COVARIANCE_INTERVAL, _BASIS_INTERVAL = 4, 64
_COVARIANCE_DECAY = 0.85
# A longer side is not rotated, since its eigendecomposition would dominate the training time. A
# matrix with fewer rows than the minimum, such as an output layer's, is left to Adam.
_MIN_SIDE, _MAX_SIDE = 16, 256
_SIDES = ("left", "right")


def find_soap_matrices(model: nn.Module) -> dict[int, int]:
    """Return the number of members' blocks in each weight that SOAP updates, by the weight's id."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | MemberLinear)]
    # An ensemble's first layer is an `nn.Linear` if the members share their inputs.
    block_count = max((getattr(layer, "members", 1) for layer in layers), default=1)
    return {
        id(layer.weight): block_count
        for layer in layers
        if len(layer.weight) >= _MIN_SIDE * block_count and len(layer.weight) % block_count == 0
    }


@torch.no_grad()
def update_matrix(
    weight: Tensor, block_count: int, state: dict[str, Any], rates: Rates, weight_decay: float
) -> None:
    """Apply one step to each of the `block_count` stacked matrices of `weight`, in place.

    Args:
        weight: (block_count·outputs, inputs), with a gradient.
        state: the optimizer's state of `weight`, with the `step` of this update. Its moments are in
            the rotated coordinates.
        rates: the scalars of this update.
        weight_decay: the decoupled weight decay, as in AdamW.
    """
    assert weight.grad is not None
    blocks, grad, mean, square = (
        tensor.unflatten(0, (block_count, -1))
        for tensor in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"])
    )
    completed_steps = state["step"] - 1
    if completed_steps % _COVARIANCE_INTERVAL == 0:
        _update_covariances(state, grad)
    # The first basis comes from one batch, so the early intervals are shorter.
    if completed_steps % _BASIS_INTERVAL == 0 or completed_steps == _BASIS_INTERVAL // 4:
        unrotated_mean = _rotate(mean, state, is_inverse=True)
        _update_bases(state)
        _exclude_unused_inputs(state, blocks)
        mean.copy_(_rotate(unrotated_mean, state))
    grad = _rotate(grad, state)
    mean.lerp_(grad, 1 - rates.momentum)
    square.mul_(rates.square_decay).addcmul_(grad, grad, value=1 - rates.square_decay)
    correction = rates.square_scale**0.5
    direction = _rotate(mean / square.sqrt().add_(rates.epsilon / correction), state, True)
    blocks.mul_(1 - rates.lr * weight_decay)
    blocks.sub_(direction, alpha=rates.lr * rates.mean_scale / correction)


def _update_covariances(state: dict[str, Any], grad: Tensor) -> None:
    for side, factor in zip(_SIDES, (grad, grad.mT), strict=True):
        if (size := factor.shape[1]) <= _MAX_SIDE:
            if (key := f"{side}_covariance") not in state:
                state[key] = grad.new_zeros(len(grad), size, size)
            state[key].baddbmm_(factor, factor.mT, beta=_COVARIANCE_DECAY)


def _update_bases(state: dict[str, Any]) -> None:
    for side in _SIDES:
        if (covariance := state.get(f"{side}_covariance")) is not None:
            # The shift keeps the solver away from subnormal values. After a divergence, which the
            # training loop reports, it must not fail either. MPS has no solver.
            normalized = (covariance / covariance.amax((1, 2), keepdim=True)).nan_to_num(0, 0, 0)
            normalized.diagonal(dim1=1, dim2=2).add_(1e-6)
            state[f"{side}_basis"] = (
                torch.linalg.eigh(normalized.cpu())[1].contiguous().to(covariance)
            )


def _exclude_unused_inputs(state: dict[str, Any], blocks: Tensor) -> None:
    """Keep the weights of an input at 0 while it has no gradient, as Adam does.

    The basis mixes that input with others of almost no variance, whose steps would move it.
    """
    if (covariance := state.get("right_covariance")) is not None:
        is_unused = (covariance.diagonal(dim1=1, dim2=2) == 0) & ~blocks.any(1)
        state["right_basis"].masked_fill_(is_unused[..., None], 0)


def _rotate(blocks: Tensor, state: dict[str, Any], is_inverse: bool = False) -> Tensor:
    """Return Lᵀ·blocks·R for the bases L and R that exist, or L·blocks·Rᵀ if `is_inverse`."""
    if (left := state.get("left_basis")) is not None:
        blocks = torch.bmm(left if is_inverse else left.mT, blocks)
    if (right := state.get("right_basis")) is not None:
        blocks = torch.bmm(blocks, right.mT if is_inverse else right)
    return blocks
