"""The dual certificate η, which shows where a new knot would lower eq. 17.

    η(τ) = −Σ g_m·h(s_m, τ)/λ

with the neuron's inputs s_m, the loss gradients g_m at its outputs, and h of eq. 11. Adding
ε·h(·, τ) to σ changes the objective by λ·(|ε| − ε·η(τ)) to first order, so |η| ≤ 1 at an optimum.
"""

import numpy as np
from numpy.typing import NDArray

from dsn_cli.kernels.jit import jit

GRID_POINTS = 2048


def find_certificate_peaks(
    u: NDArray, g: NDArray, m: NDArray, beta: NDArray
) -> tuple[NDArray, NDArray]:
    """Find the maximum of |η| for each of C neurons.

    η is linear between the samples and the anchors s = 0 and s = 1, so its extrema are among those
    points.

    Args:
        u: the splines' inputs m·s + β, (C, samples).
        g: the loss gradients at their outputs, (C, samples).
        m, beta: the scale and shift of the paper form, (C,).

    Returns:
        The position t = m·τ + β of each maximum, and λ·η there. Both are (C,), and 0 where m = 0.
    """
    peaks = np.zeros((len(u), 2))
    for n in np.flatnonzero(m > 0):
        peaks[n] = find_neuron_peak(u[n], g[n], np.argsort(u[n]), float(m[n]), float(beta[n]))
    return peaks[:, 0], peaks[:, 1]


class CertificateGrid:
    """Accumulates batches on a uniform grid for each neuron, preserving η at the grid points.

    A hinge whose knot is a grid point is linear within each cell, so a sample's g can be split
    between the two ends of its cell.

    Args:
        u: the splines' inputs in the first batch, (C, samples), which set the grid's range.
        relative_margin: the extension of the range at each end, as a fraction of its length.

    Attributes:
        u, g: the grid points and the accumulated loss gradients, (C, GRID_POINTS).
    """

    def __init__(self, u: NDArray, relative_margin: float) -> None:
        low, high = u.min(1).astype(np.float64), u.max(1).astype(np.float64)
        margin = np.where(high > low, (high - low) * relative_margin, 1)
        self.u = np.linspace(low - margin, high + margin, GRID_POINTS).T.copy()
        self.g = np.zeros_like(self.u)

    def add_batch(self, u: NDArray, g: NDArray) -> None:
        """Accumulate the loss gradients `g` at the inputs `u`, both (C, samples)."""
        _accumulate_on_grid(u, g, self.u, self.g)


@jit()
def _accumulate_on_grid(u: NDArray, g: NDArray, points: NDArray, sums: NDArray) -> None:
    for n in range(len(u)):
        inverse_spacing = 1 / (points[n, 1] - points[n, 0])
        for i in range(u.shape[1]):
            position = (u[n, i] - points[n, 0]) * inverse_spacing
            cell = min(max(int(position), 0), points.shape[1] - 2)
            sums[n, cell] += g[n, i] * (cell + 1 - position)
            sums[n, cell + 1] += g[n, i] * (position - cell)


@jit()
def find_neuron_peak(
    u: NDArray, g: NDArray, order: NDArray, m: float, beta: float
) -> tuple[float, float]:
    """Return the result of `find_certificate_peaks` for one neuron. `order` is `argsort(u)`."""
    grad_sum = grad_moment = hinge_at_zero = hinge_at_one = 0.0
    for i in range(len(u)):
        grad_sum += g[i]
        grad_moment += g[i] * (u[i] - beta)
        hinge_at_zero += g[i] * max(u[i] - beta, 0.0)
        hinge_at_one += g[i] * max(u[i] - beta - m, 0.0)
    peak_position, peak_value = beta, (grad_moment - hinge_at_zero) / m
    if abs(hinge_at_one / m) > abs(peak_value):
        peak_position, peak_value = beta + m, -hinge_at_one / m
    tail_sum = tail_moment = 0.0
    for i in order[::-1]:
        offset = u[i] - beta
        at_zero, at_one = max(-offset, 0.0), max(m - offset, 0.0)
        chord = at_zero * grad_sum + (at_one - at_zero) / m * grad_moment
        certificate = (chord - (tail_moment - offset * tail_sum)) / m
        if abs(certificate) > abs(peak_value):
            peak_position, peak_value = np.float64(u[i]), certificate
        tail_sum += g[i]
        tail_moment += g[i] * offset
    return peak_position, peak_value
