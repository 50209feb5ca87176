"""Optimizes the spectral multipliers in single precision, and verifies them in double precision."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from dsn_cli.lipschitz.bounds.spectral.ellipsoid import Ellipsoid
from dsn_cli.lipschitz.bounds.spectral.stages import StagePlan
from dsn_cli.lipschitz.norms import MethodNotApplicable, require_safe_range
from dsn_cli.lipschitz.rules.graph import Graph

_MAX_STEPS, _INITIAL_STEP_SIZE = 60, 0.4
_ROUNDING_MARGIN = 1e-8  # relative to the largest eigenvalue of S


class SpectralRelaxation:
    """The counterpart of `Relaxation` for convolutional networks, with one multiplier per channel.

    Args:
        graph: a network that ends in a dense layer or a global mean.
        budget: the cost limit of the optimization, in the unit of `Graph.estimate_cost`.

    Raises:
        MethodNotApplicable: if `graph` is too large or has an unsupported layer.
    """

    def __init__(self, graph: Graph, budget: float) -> None:
        self._plan, self._parameters = StagePlan(graph), list[Tensor]()
        self._factor: Tensor | None = None
        step_cost = self._propagate_ellipsoid(torch.complex64).cost
        self._step_count = min(int(budget / (step_cost + 1)), _MAX_STEPS)

    def estimate_cost(self) -> float:
        """Return `inf`, so that callers do not request separate solves for subsets of outputs."""
        return math.inf

    def compute_factor(self, rows: Tensor) -> Tensor:
        """Return F with ‖R·Δy‖₂ ≤ ‖R·F‖₂·‖Δx‖₂ for every matrix R.

        F is optimized for R = `rows` in the first call, and cached for all later calls.
        """
        if self._factor is None:
            self._optimize_parameters((rows / rows.abs().max().clamp_min(1e-300)).float())
            with torch.no_grad():
                ellipsoid = self._propagate_ellipsoid(torch.complex128)
            eigenvalues, eigenvectors = torch.linalg.eigh(_get_output_matrix(ellipsoid))
            semi_axes = (eigenvalues.clamp_min(0) + _ROUNDING_MARGIN * eigenvalues[-1]).sqrt()
            semi_axes = semi_axes * semi_axes.new_tensor(ellipsoid.log_scale / 2).exp()
            require_safe_range(semi_axes)
            self._factor = eigenvectors * semi_axes
        return self._factor

    @torch.enable_grad()
    def _optimize_parameters(self, rows: Tensor) -> None:
        """Minimize the bound with Rprop: a step size grows while its gradient keeps its sign."""
        if not self._parameters:
            return
        sizes, point = list(map(len, self._parameters)), torch.cat(self._parameters)
        step_sizes, signs = torch.full_like(point, _INITIAL_STEP_SIZE), torch.zeros_like(point)
        best_point, min_loss = point, math.inf
        with suppress(MethodNotApplicable):  # on a float32 failure, use the best point so far
            for _ in range(self._step_count):
                self._parameters = list(point.requires_grad_().split(sizes))
                ellipsoid = self._propagate_ellipsoid(torch.complex64)
                eigenvalues = torch.linalg.eigvalsh(rows @ _get_output_matrix(ellipsoid) @ rows.T)
                loss = eigenvalues[-1].log()
                if (total_loss := loss.item() + ellipsoid.log_scale) < min_loss:
                    best_point, min_loss = point, total_loss
                if not loss.requires_grad:
                    break
                previous_signs = signs
                signs = torch.autograd.grad(loss, point)[0].nan_to_num().sign()
                step_sizes *= torch.where(previous_signs * signs < 0, 0.5, 1.15)
                point = (point.detach() - step_sizes.clamp_(max=1) * signs).clamp(-8, 8)
        self._parameters = list(best_point.detach().split(sizes))

    def _propagate_ellipsoid(self, dtype: torch.dtype) -> Ellipsoid:
        """Apply all stages with the current parameters, and return the ellipsoid at the output."""
        plan, indices = self._plan, iter(range(len(self._plan.stages)))

        def get_parameters(size: int) -> Tensor:
            if (index := next(indices)) == len(self._parameters):
                self._parameters.append(torch.zeros(size))
            return self._parameters[index]

        ellipsoid = Ellipsoid(plan.periods, plan.channels, dtype, get_parameters)
        for next_index, stage in enumerate(plan.stages, 1):
            getattr(ellipsoid, stage.method_name)(stage.target, stage.sources, *stage.arguments)
            ellipsoid.retain_values(
                {stage.target, *(s for later in plan.stages[next_index:] for s in later.sources)}
            )
        return ellipsoid


def _get_output_matrix(ellipsoid: Ellipsoid) -> Tensor:
    (block,) = ellipsoid.blocks.values()
    if not block.isfinite().all():
        raise MethodNotApplicable
    return block.real
