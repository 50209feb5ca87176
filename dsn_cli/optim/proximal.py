"""The extension point for parameters whose update is not the elementwise one of `optim.update`.

To give a module type its own update, subclass `ProximalStep` and register the subclass with
`create_proximal_step`. `SplineOptimizer` needs no change.
"""

import functools
from abc import ABC, abstractmethod

from torch import Tensor, nn

from dsn_cli.kernels.update_types import Rates, UpdateBuffers
from dsn_cli.splines.columns import Segments
from dsn_cli.splines.module import Spline


class ProximalStep(ABC):
    """Updates one parameter of a module: the gradient step, then the proximal operator.

    The parameter has the splines' learning rate and no weight decay.

    Attributes:
        parameter: the parameter that the step updates.
        includes_penalty: whether the step applies the module's entire penalty. If so, the optimizer
            adds no penalty gradient for a layer that has the module in its activation.
    """

    parameter: Tensor
    includes_penalty = False

    @property
    def is_active(self) -> bool:
        """Whether the step replaces the elementwise update now. It is read in each step."""
        return True

    @abstractmethod
    def apply(
        self, buffers: UpdateBuffers, rates: Rates, lam: float, thresholds: Tensor | None
    ) -> None:
        """Update `buffers` in place from `parameter.grad`.

        Args:
            buffers: `parameter` and its two moments.
            rates: the scalars of this update, with `lr` > 0.
            lam: the current λ.
            thresholds: the ℓ1 weight of each entry if `parameter` is a spline's table, else None.
        """


@functools.singledispatch
def create_proximal_step(module: nn.Module) -> ProximalStep | None:
    """Return the step that is registered for the type of `module`, or None."""
    return None


def find_proximal_steps(model: nn.Module) -> list[ProximalStep]:
    """Return the proximal steps of `model` and of its submodules."""
    return [step for module in model.modules() if (step := create_proximal_step(module))]


@create_proximal_step.register(Spline)
class LimitedSplineStep(ProximalStep):
    """The fused lasso and the slope limits of a `Spline` that has limits. It runs on the CPU."""

    def __init__(self, spline: Spline) -> None:
        self._spline, self.parameter = spline, spline.table

    @property
    def is_active(self) -> bool:
        return self._spline.slopes is not None  # a constraint can set the limits later

    def apply(
        self, buffers: UpdateBuffers, rates: Rates, lam: float, thresholds: Tensor | None
    ) -> None:
        from dsn_cli.optim.fused_lasso import update_limited_spline  # imports Numba

        assert thresholds is not None
        update_limited_spline(self._spline, buffers, thresholds, rates)


@create_proximal_step.register(Segments)
class SegmentsStep(ProximalStep):
    """The fused lasso on the slopes of input splines. It runs on the CPU."""

    includes_penalty = True

    def __init__(self, segments: Segments) -> None:
        self._segments, self.parameter = segments, segments.slopes

    def apply(
        self, buffers: UpdateBuffers, rates: Rates, lam: float, thresholds: Tensor | None
    ) -> None:
        from dsn_cli.optim.fused_lasso import update_segments  # imports Numba

        update_segments(self._segments, buffers, rates, lam)
