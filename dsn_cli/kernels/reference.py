"""The reference implementation of the spline op in torch. It runs on any device.

    ρ(u) = b1 + b2·u + Σ_{k < live} a_k·ReLU(u − τ_k)        (eq. 18)

`x` has shape (batch, C, …), and `kernels.table` describes `table` and `live`. Unused slots have
zero gradient. At a knot, the derivative is the left slope, as for `torch.relu`.
"""

import torch
from torch import Tensor

from dsn_cli.kernels.table import build_table, compute_live_mask, unpack_table


def forward(x: Tensor, table: Tensor, live: Tensor) -> Tensor:
    """Return ρ(x), computed in the dtype of `table` and cast to that of `x`."""
    b1, b2, a, tau = _unpack_for_broadcast(x, table, live)
    u = x.to(table.dtype)
    y = b1 + b2 * u
    for slot in range(a.shape[0]):
        y = y + a[slot] * torch.relu(u - tau[slot])
    return y.to(x.dtype)


def backward(grad: Tensor, x: Tensor, table: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of `x` and `table` for the output gradient `grad`.

    Slots are processed one at a time, so that memory usage does not grow with K.
    """
    _, b2, a, tau = _unpack_for_broadcast(x, table, live)
    u, g = x.to(table.dtype), grad.to(table.dtype)
    sample_dims = [0, *range(2, x.dim())]
    grad_x = g * b2
    grad_a, grad_tau = [], []
    for slot in range(a.shape[0]):
        distance = u - tau[slot]
        masked_grad = torch.where(distance > 0, g, 0)
        grad_x = grad_x + a[slot] * masked_grad
        grad_a.append((masked_grad * distance).sum(sample_dims))
        grad_tau.append(-a[slot].flatten() * masked_grad.sum(sample_dims))
    knot_grads = (
        torch.where(compute_live_mask(table, live), torch.stack(slot_grads), 0)
        for slot_grads in (grad_a, grad_tau)
    )
    grad_table = build_table(g.sum(sample_dims), (g * u).sum(sample_dims), *knot_grads)
    return grad_x.to(x.dtype), grad_table


def _unpack_for_broadcast(x: Tensor, table: Tensor, live: Tensor) -> list[Tensor]:
    trailing_dims = [1] * (x.dim() - 2)
    return [rows.reshape(*rows.shape, *trailing_dims) for rows in unpack_table(table, live)]
