"""Feasible sets of tensors whose entries have prescribed signs.

A *sign pattern* has 1 for an entry that is non-negative, −1 for one that is non-positive, 0 for one
that is zero, and `FREE` for one without a restriction.
"""

import math

import torch
from torch import Tensor

from dsn_cli.lipschitz.constraints.projection import FeasibleSet

FREE = math.nan  # it remains `FREE` when multiplied by a sign
_MIN_NORM = 1e-6


def create_sign_set(signs: Tensor) -> FeasibleSet:
    """Return the set of tensors with the pattern `signs`, which broadcasts to their shape."""
    low, high = torch.where(signs >= 0, 0, -math.inf), torch.where(signs <= 0, 0, math.inf)

    def clamp_entries(values: Tensor) -> Tensor:
        return values.clamp(low.to(values), high.to(values))

    return FeasibleSet(clamp_entries, lambda values, grad: grad, clamp_entries)


def create_signed_ball(signs: Tensor, norm: str, radius: float, members: int) -> FeasibleSet:
    """Return the set of matrices with the pattern `signs` and an operator norm of at most `radius`.

    The set is a ball, because orthonormal rows of one sign would need disjoint supports. Its
    projection is approximate, but its result is always a member. With a radius of 1 it also scales
    a smaller matrix up to the boundary, since layers that all contract let the signal vanish.

    Args:
        signs: (members·outputs, inputs).
        norm: "l2" or "l1".
        radius: the limit on the norm of each member's block of rows.
        members: the number of blocks.
    """
    clamp_entries = create_sign_set(signs.unflatten(0, (members, -1))).project
    min_norm = 1.0 if radius > 1 else _MIN_NORM

    def project_matrix(q: Tensor) -> Tensor:
        # No entry of a member exceeds the radius, and this keeps the squares finite.
        q = clamp_entries((q / radius).clamp(-1, 1).unflatten(0, (members, -1)))
        if norm == "l1":
            norms = q.abs().sum(1, keepdim=True)
        else:  # scaling alone would shrink all directions as much as the dominant one
            q = clamp_entries(_clip_singular_values(q))
            norms = torch.linalg.eigvalsh(_compute_gram(q))[:, -1:, None].clamp_min(0).sqrt()
        return (q * (radius / norms.clamp_min(min_norm))).flatten(0, 1)

    return FeasibleSet(project_matrix, lambda q, grad: grad, project_matrix)


def _clip_singular_values(q: Tensor) -> Tensor:
    """Return the nearest matrices to `q`, (members, rows, columns), with a spectral norm ≤ 1."""
    eigenvalues, vectors = torch.linalg.eigh(_compute_gram(q))
    shrinkage = (vectors * (1 - eigenvalues.clamp_min(1).rsqrt())[:, None]) @ vectors.mT
    return q - (shrinkage @ q if q.shape[1] <= q.shape[2] else q @ shrinkage)


def _compute_gram(q: Tensor) -> Tensor:
    """Return the smaller of Q·Qᵀ and Qᵀ·Q, with 0 for NaN, on which an eigensolver would raise."""
    return (q @ q.mT if q.shape[1] <= q.shape[2] else q.mT @ q).nan_to_num()
