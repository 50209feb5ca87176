"""Solves the LipSDP problem:  minimize ρ  subject to  diag(ρ·I, λ) − Zᵀ·diag(λ)·Z ⪰ CᵀC.

Its low-rank dual is the same network with a vector of `DUAL_RANK` entries for each difference:
maximize ‖C·ξ‖ subject to ‖Δx‖ = 1 and ‖u_i‖ = ‖z_i‖. An ascent similar to power iteration solves
it, with one forward and one backward pass per step. The dual value is at most √ρ, and its Lagrange
multipliers approximate λ.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from dsn_cli.lipschitz.norms import require_safe_range

DUAL_RANK = 16
STEPS_PER_ROUND = (40, 120, 360, 1000)  # between checks of the duality gap
RELATIVE_FLOOR = 1e-4  # keeps λ positive and finite if a neuron's z or gradient vanishes


def propose_multipliers(z: list[Tensor], c: Tensor, tolerance: float) -> list[Tensor]:
    """Return feasible points (ρ, λ), each as one vector, with the best point first.

    Args:
        z: the rows of Z for each layer, without the columns of that layer's u and later ones.
        c: the matrix C.
        tolerance: the solver stops when √ρ exceeds the dual value by at most twice this fraction.
    """
    points = []
    for dual_value, multipliers in _ascend_dual(z, c):
        for slack in (tolerance / len(z) * growth for growth in (1, 10, 100)):
            points.append(_restore_feasibility(z, c, multipliers, slack))
            if points[-1][0] <= (dual_value * (1 + 2 * tolerance)) ** 2:
                return points[::-1]
    return sorted(points, key=lambda point: float(point[0]))


def _ascend_dual(z: list[Tensor], c: Tensor) -> Iterator[tuple[float, list[Tensor]]]:
    """Yield the dual value and each layer's λ after each round."""
    generator = torch.Generator().manual_seed(0)
    xi = torch.randn(c.shape[1], DUAL_RANK, generator=generator, dtype=c.dtype)
    input_size = z[0].shape[1]
    for step_count in STEPS_PER_ROUND:
        for _ in range(step_count):
            xi[:input_size] /= xi[:input_size].norm().clamp_min(1e-150)
            differences = []
            for rows in z:
                difference = rows @ xi[: rows.shape[1]]
                differences.append(difference)
                layer_u = xi[rows.shape[1] : sum(rows.shape)]
                layer_u *= _compute_row_norms(difference) / _compute_row_norms(layer_u)
            y = c @ xi
            xi, multipliers = c.T @ y, []
            for rows, difference in zip(reversed(z), reversed(differences), strict=True):
                gradient_norm = _compute_row_norms(xi[rows.shape[1] : sum(rows.shape)])
                difference_norm = _compute_row_norms(difference)
                multiplier = (gradient_norm + RELATIVE_FLOOR * gradient_norm.mean()) / (
                    difference_norm + RELATIVE_FLOOR * difference_norm.mean()
                )
                xi[: rows.shape[1]] += rows.T @ (multiplier * difference)
                multipliers.append(multiplier[:, 0])
        yield float(y.norm()), multipliers[::-1]


def _compute_row_norms(vectors: Tensor) -> Tensor:
    return vectors.norm(dim=1, keepdim=True).clamp_min(1e-60)


def _restore_feasibility(
    z: list[Tensor], c: Tensor, multipliers: list[Tensor], slack: float
) -> Tensor:
    """Return (ρ, λ). From the last layer to the first, increase λ as needed and eliminate u."""
    quadratic_form, feasible_multipliers = c.T @ c, []
    for rows, multiplier in zip(reversed(z), reversed(multipliers), strict=True):
        column_count = rows.shape[1]
        diagonal_block = quadratic_form[column_count:, column_count:]
        off_diagonal_block = quadratic_form[column_count:, :column_count]
        normalized_block = multiplier.rsqrt()[:, None] * diagonal_block * multiplier.rsqrt()
        require_safe_range(normalized_block.abs().max() + 1)
        max_eigenvalue = torch.linalg.eigvalsh(normalized_block)[-1]
        multiplier = multiplier * (1 + slack) * max_eigenvalue.clamp_min(1)
        neuron_form = rows.T @ (multiplier[:, None] * rows)
        quadratic_form = quadratic_form[:column_count, :column_count] + neuron_form
        quadratic_form += off_diagonal_block.T @ torch.linalg.solve(
            multiplier.diag() - diagonal_block, off_diagonal_block
        )
        feasible_multipliers.append(multiplier)
    require_safe_range(quadratic_form.abs().max())
    return torch.cat(
        [(1 + slack) * torch.linalg.eigvalsh(quadratic_form)[-1:], *reversed(feasible_multipliers)]
    )
