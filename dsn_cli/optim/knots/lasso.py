"""The optimal spline for one neuron under squared error: a lasso in the basis of eq. 11."""

import numpy as np
from numpy.typing import NDArray

from dsn_cli.optim.knots.dual_certificate import find_neuron_peak

# With |η| ≤ 1 + ε everywhere, the objective is within a relative error of about ε of the optimum.
_EPSILON = 1e-5
_MAX_STEPS = 3000


def _evaluate_hinge_basis(s: NDArray, tau: float) -> NDArray:
    return np.maximum(s - tau, 0) - (1 - s) * max(-tau, 0) - s * max(1 - tau, 0)


def fit_spline(
    s: NDArray, y: NDArray, lam: float, max_knots: int
) -> tuple[float, float, NDArray, NDArray]:
    """Find the spline σ that minimizes mean (σ(s) − y)² + λ·‖σ‖_BV².

    An active-set method: add the atom with the largest |η|, solve on the active atoms with their
    signs fixed, and drop each atom whose coefficient would cross zero.

    Args:
        s, y: the inputs and targets, (samples,).
        lam: λ.
        max_knots: the maximum number of knots.

    Returns:
        b1, b2, a and τ of eq. 18. `a` and `τ` have one entry for each knot.
    """
    order = np.argsort(s)
    atoms, taus = np.stack([np.ones_like(s), s]), np.empty(0)
    theta, signs = np.zeros(2), np.zeros(2)
    for _ in range(_MAX_STEPS):
        g = 2 * (theta @ atoms - y) / len(s)
        tau, certificate = find_neuron_peak(s, g, order, 1.0, 0.0)
        affine_certificates = -(atoms[:2] @ g) * (signs[:2] == 0)
        certificates = np.append(affine_certificates, certificate * (len(taus) < max_knots))
        entering_index = int(np.abs(certificates).argmax())
        is_optimal = abs(certificates[entering_index]) <= lam * (1 + _EPSILON) + 1e-12
        if is_optimal or (entering_index == 2 and tau in taus):
            break
        if entering_index == 2:
            atoms, taus = np.vstack([atoms, _evaluate_hinge_basis(s, tau)]), np.append(taus, tau)
            theta, signs = np.append(theta, 0.0), np.append(signs, np.sign(certificate))
        else:
            signs[entering_index] = np.sign(certificates[entering_index])
        _minimize_on_active_set(
            2 * atoms @ atoms.T / len(s), 2 * atoms @ y / len(s), lam, theta, signs
        )
        is_retained = np.append([True, True], signs[2:] != 0)
        atoms, taus = atoms[is_retained], taus[is_retained[2:]]
        theta, signs = theta[is_retained], signs[is_retained]
    a, hinges_at_zero = theta[2:], np.maximum(-taus, 0)
    b1 = theta[0] - a @ hinges_at_zero
    b2 = theta[1] + a @ (hinges_at_zero - np.maximum(1 - taus, 0))
    return b1, b2, a, taus


def _minimize_on_active_set(
    gram: NDArray, target: NDArray, lam: float, theta: NDArray, signs: NDArray
) -> None:
    """Update `theta` and `signs` in place to the minimum over the atoms that keep their sign."""
    while (active := np.flatnonzero(signs)).size:
        block = gram[np.ix_(active, active)]
        gradient = block @ theta[active] - target[active] + lam * signs[active]
        # Atoms are dependent when the data have few distinct points.
        ridge = np.diag(1e-13 * block.diagonal() + 1e-300)
        step = -np.linalg.solve(block + ridge, gradient)
        crossing_indices = np.flatnonzero((theta[active] + step) * signs[active] < 0)
        if not crossing_indices.size:
            theta[active] += step
            return
        fractions = -theta[active[crossing_indices]] / step[crossing_indices]
        theta[active] += fractions.min() * step
        leaving_index = active[crossing_indices[fractions.argmin()]]
        theta[leaving_index] = signs[leaving_index] = 0
