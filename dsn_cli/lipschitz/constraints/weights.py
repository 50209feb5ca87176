"""Feasible sets of matrices and kernels with bounded operator norm."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsn_cli.lipschitz.constraints.projection import FeasibleSet
from dsn_cli.lipschitz.norms import compute_operator_norms
from dsn_cli.networks.orthogonal import Phases, compute_polar_factor

# Each layer's gain is multiplied by this, to leave a margin for float32 rounding.
GAIN_FACTOR = 1 - 1e-5
# The tolerance on ‖Q‖² − 1 that uses 80% of that margin.
_TOLERANCE = 1.6 * (1 - GAIN_FACTOR)
# The assumed rounding error of an entry of Q·Qᵀ, relative to its rows' norms, in machine epsilons.
_GRAM_ERROR = 4


def create_orthonormal_set(shift_count: int = 0) -> FeasibleSet:
    """Return the set of matrices with orthonormal rows, or orthonormal columns if they are tall.

    Args:
        shift_count: for the factors of an `OrthogonalKernel`, its number of shifts. The factors
            share the layer's tolerance, and a shift's error counts four times as much as Q's.
    """
    retract = functools.partial(_orthonormalize, tolerance=_TOLERANCE / (1 + 4 * shift_count))
    return FeasibleSet(retract, _project_orthonormal_gradient, compute_polar_factor)


def _orthonormalize(q: Tensor, tolerance: float) -> Tensor:
    """Return L⁻¹·Q, where Q·Qᵀ = L·Lᵀ, with a squared norm of at most 1 + `tolerance`.

    The rounding error grows with the square of Q's condition number. Where it exceeds `tolerance`,
    the CPU computes the polar factor in float64 instead, and other devices shrink the result.
    """
    if len(q) > q.shape[1]:
        return _orthonormalize(q.T, tolerance).T
    factor, status = torch.linalg.cholesky_ex(gram := q @ q.T)
    identity = torch.eye(len(q), dtype=q.dtype, device=q.device)
    inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
    result = inverse @ q
    if not q.is_cpu:  # a branch would synchronize the device with the host
        error = torch.where(status == 0, _estimate_error(gram, inverse), torch.inf)
        return _shrink_by_error(q, result, error, tolerance)
    if not status.item() and (  # the cheapest test first
        _is_near_identity(gram, inverse)
        or _estimate_error(gram, inverse) <= tolerance
        or _is_within_tolerance(result, tolerance)
    ):
        return result
    return compute_polar_factor(q.double()).to(q.dtype) if q.isfinite().all() else q


def _is_near_identity(gram: Tensor, inverse_factor: Tensor) -> bool:
    """Return whether Σ(λ + 1/λ − 2) ≤ 1 over the eigenvalues of `gram`, so that 0.38 < λ < 2.62."""
    inverse_norm = torch.linalg.vector_norm(inverse_factor).item()
    return gram.trace().item() + inverse_norm * inverse_norm <= 2 * len(gram) + 1


def _estimate_error(gram: Tensor, inverse_factor: Tensor) -> Tensor:
    """Estimate how far rounding errors can raise ‖L⁻¹·Q‖² above 1, in O(n²) operations.

    With C the matrix `gram` scaled to a unit diagonal, the errors are amplified by at most the
    order of tr(C⁻¹) − n, which is 0 for orthogonal rows.
    """
    amplification = (inverse_factor.square() * gram.diagonal()).sum() - len(gram)
    return _GRAM_ERROR * torch.finfo(gram.dtype).eps * amplification


def _is_within_tolerance(q: Tensor, tolerance: float) -> bool:
    """Return whether ‖Q·Qᵀ − I‖ < `tolerance` in float64, for a wide or square Q."""
    q, identity = q.double(), torch.eye(len(q), dtype=torch.float64)
    residual = q @ q.T - identity
    margins = tolerance * identity + torch.stack([residual, -residual])
    return not torch.linalg.cholesky_ex(margins).info.any()


def _shrink_by_error(q: Tensor, result: Tensor, error: Tensor, tolerance: float) -> Tensor:
    """Scale `result` down by the estimated `error` of its squared norm, without branching.

    If `result` is unusable, return Q/‖Q‖_F. A later step makes either one orthonormal again.
    """
    scaled = q / q.abs().amax().clamp_min(torch.finfo(q.dtype).tiny)  # so no square overflows
    fallback = scaled / torch.linalg.vector_norm(scaled).clamp_min(1)
    shrunk = result * torch.where(error <= tolerance, 1, (1 + error).rsqrt())
    return torch.where(error < 0.5, shrunk, fallback)


def _project_orthonormal_gradient(q: Tensor, grad: Tensor) -> Tensor:
    """Project `grad` onto the tangent space of the Stiefel manifold at `q`."""
    if len(q) > q.shape[1]:
        return _project_orthonormal_gradient(q.T, grad.T).T
    overlap = grad @ q.T
    return torch.addmm(grad, overlap + overlap.T, q, alpha=-0.5)


def _normalize_columns(q: Tensor) -> Tensor:
    return q / q.abs().sum(0).clamp_min(1e-30)


def _project_column_gradient(q: Tensor, grad: Tensor) -> Tensor:
    return grad - q.sign() * (q * grad).sum(0)


# For each norm, a set of matrices with operator norm 1. In ℓ1 it is the largest column sum of |Q|.
UNIT_MATRICES = {
    "l2": create_orthonormal_set(),
    "l1": FeasibleSet(_normalize_columns, _project_column_gradient, _normalize_columns),
}


def create_norm_ball(norm: str, radius: float) -> FeasibleSet:
    """Return the set of matrices whose operator norm in `norm` is at most `radius`."""

    def shrink_matrix(q: Tensor) -> Tensor:
        return q * (radius / compute_operator_norms(q.nan_to_num(), norm)).clamp_max(1)

    return FeasibleSet(shrink_matrix, lambda q, grad: grad, shrink_matrix)


def create_block_set(matrix_set: FeasibleSet, block_count: int) -> FeasibleSet:
    """Return the set of `block_count` vertically stacked members of `matrix_set`."""
    if block_count == 1:
        return matrix_set

    def adapt_to_blocks(function: Any) -> Callable[..., Tensor]:
        return lambda *stacks: torch.cat(
            list(map(function, *(stack.chunk(block_count) for stack in stacks), strict=True))
        )

    return FeasibleSet(*map(adapt_to_blocks, matrix_set))


def create_kernel_set(matrix_set: FeasibleSet, phases: Phases) -> FeasibleSet:
    """Return the set of kernels whose vertically stacked taps are a member of `matrix_set`."""

    def adapt_to_kernels(function: Any) -> Callable[..., Tensor]:
        return lambda *kernels: phases.join(
            function(*(phases.split(kernel).flatten(0, -2) for kernel in kernels))
        )

    return FeasibleSet(*map(adapt_to_kernels, matrix_set))
