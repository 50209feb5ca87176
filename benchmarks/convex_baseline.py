"""Solves the single-neuron problem with an interior-point method through CVXPY."""

import numpy as np


def solve_single_neuron(inputs, targets, lam):
    """Return the optimal objective and its knot count, with a candidate knot at every input."""
    import cvxpy

    s, tau = inputs[:, None], np.unique([*inputs, 0, 1])
    # Eq. 11: in this basis, the BV² norm is the ℓ1 norm of the coefficients.
    atoms = np.maximum(s - tau, 0) - (1 - s) * np.maximum(-tau, 0) - s * np.maximum(1 - tau, 0)
    basis = np.column_stack([np.ones_like(inputs), inputs, atoms])
    theta = cvxpy.Variable(basis.shape[1])
    loss = cvxpy.sum_squares(basis @ theta - targets) / len(inputs)
    optimum = cvxpy.Problem(cvxpy.Minimize(loss + lam * cvxpy.norm1(theta))).solve("CLARABEL")
    return optimum, int((np.abs(theta.value[2:]) > 1e-4).sum())
