"""Removes the breakpoints of an additive model's splines that the data do not support.

The proximal step alone leaves most knots active, because minibatch noise exceeds λ.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.splines.columns import Segments

# A breakpoint must lower the mean squared change of its splines by this many times
# variance/rows, as in an information criterion. Rows beyond the limit do not add knots.
_KNOT_COST, _MAX_COUNTED_ROWS = 4.0, 20_000


def prune_breakpoints(
    model: nn.Module,
    optimizer: Optimizer,
    inputs: Tensor,
    targets: Tensor,
    loss: LossFunction,
    population: int,
) -> None:
    """Merge adjacent segments of each input spline of the additive `model`, in place.

    A merged segment has the mean slope of its parts, so any limits on the slopes still hold.

    Args:
        model: input splines, followed by the linear layer that sums them.
        optimizer: the optimizer that trains `model`. Its moments are moved to the new segments.
        inputs, targets: a random batch of about a thousand training rows.
        loss: `loss(outputs, targets)` returns the mean over the batch.
        population: the size of the training set.
    """
    outputs = model(inputs).detach()
    variance = _estimate_residual_variance(outputs, targets, loss)
    if not np.isfinite(variance):
        return
    knot_cost = _KNOT_COST * variance / min(population, _MAX_COUNTED_ROWS)
    for part in (module for module in model.modules() if isinstance(module, Segments)):
        moments = [m for m in optimizer.state[part.slopes].values() if isinstance(m, Tensor)]
        for index, column in enumerate(part.columns.tolist()):
            _prune_column(part, index, inputs[:, column].cpu().numpy(), knot_cost, moments)
        part.clip_slopes()  # a mean of slopes can exceed their limit by a rounding error
    with torch.no_grad():  # a spline is 0 at 0, so it shifts when the segment around 0 changes
        model.get_parameter("1.bias").add_((outputs - model(inputs)).mean(0))


def _estimate_residual_variance(outputs: Tensor, targets: Tensor, loss: LossFunction) -> float:
    """Return E[g²]/E[h]², for the first and second derivatives g and h of a row's loss.

    It is in the unit of `outputs` squared. For least squares, it is the mean squared error.
    """
    outputs = outputs.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(outputs, targets), outputs, create_graph=True)
    generator = torch.Generator().manual_seed(0)
    probe = (2 * torch.randint(2, outputs.shape, generator=generator) - 1).to(outputs)
    (product,) = torch.autograd.grad(gradient, outputs, probe)
    return (gradient.detach().square().mean() / (probe * product).mean().square()).item()


@torch.no_grad()
def _prune_column(
    part: Segments, index: int, samples: NDArray, knot_cost: float, moments: list[Tensor]
) -> None:
    """Prune the splines of the column `index` of `part`, whose batch values are `samples`."""
    breakpoints = np.unique(part.places[index].cpu().double().numpy())
    if len(breakpoints) < 3:
        return
    widths = np.diff(breakpoints)[:, None]
    increments = part.slopes[index, : len(widths)].cpu().double().numpy() * widths
    values = np.cumulative_sum(increments, axis=0, include_initial=True)
    nearest = np.searchsorted((breakpoints[:-1] + breakpoints[1:]) / 2, samples)
    weights = np.bincount(nearest, minlength=len(breakpoints)) / len(samples)
    selected = select_breakpoints(breakpoints, values, weights, knot_cost)
    slopes = np.diff(values[selected], axis=0) / np.diff(breakpoints[selected])[:, None]
    part.places[index] = breakpoints[-1]
    part.places[index, : len(selected)] = torch.from_numpy(breakpoints[selected])
    part.slopes[index] = 0
    part.slopes[index, : len(slopes)] = torch.from_numpy(slopes)
    for moment in moments:
        moment[index, : len(slopes)] = moment[index, (selected[:-1] + selected[1:]) // 2]


def select_breakpoints(x: NDArray, y: NDArray, weights: NDArray, knot_cost: float) -> NDArray:
    """Return the indices of the points to interpolate linearly, with the first and the last.

    Dynamic programming minimizes Σ weights·error² + `knot_cost`·(number of points) exactly.

    Args:
        x: (n,), strictly ascending.
        y: (n, splines). The squared error is a mean over the splines.
        weights: (n,), non-negative.
        knot_cost: the cost of each selected point.
    """
    costs, predecessors = np.zeros(len(x)), np.zeros(len(x), int)
    for end in range(1, len(x)):
        # Row i describes the chord from point end − 1 − i to point `end`.
        dx, dy = x[end - 1 :: -1, None] - x[end], y[end - 1 :: -1] - y[end]
        w, slopes = weights[end - 1 :: -1, None], dy / dx
        yy, xy, xx = ((w * term).cumsum(0) for term in (dy * dy, dx * dy, dx * dx))
        totals = costs[:end] + (yy - 2 * slopes * xy + slopes**2 * xx).mean(1)[::-1]
        predecessors[end], costs[end] = totals.argmin(), totals.min() + knot_cost
    indices = [len(x) - 1]
    while indices[-1]:
        indices.append(predecessors[indices[-1]])
    return np.array(indices[::-1])
