"""The Lipschitz metrics that a run logs, in ℓ1 on scaled data."""

import math
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.bounds.analysis import Analysis
from dsn_cli.lipschitz.bounds.theorem1 import LayerNorms, compute_theorem1_log10
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.splines.members import MemberAverage

# From this log10 on, only the logarithm of eq. 15 is logged.
_MAX_LOG10 = 300


class BoundLogger(Protocol):
    """Computes a body's `lipschitz/*` metrics during and after training."""

    unsupported_reason: str | None  # why the body has no bound, or None if it has one

    def compute_epoch_metrics(self, bv2_norms: LayerNorms | None = None) -> dict[str, float]:
        """Return the metrics to log after each epoch, for the current weights.

        Args:
            bv2_norms: as for `compute_theorem1_log10`.
        """

    def compute_final_metrics(self, inputs: Tensor) -> dict[str, float]:
        """Return the metrics to log after training. A lower bound search starts from `inputs`."""


class GraphBoundLogger:
    """The `BoundLogger` for a body that `build_graph` supports.

    For any other body, `unsupported_reason` is the error message and there are no metrics.
    """

    def __init__(self, body: nn.Module, input_shape: Sequence[int]) -> None:
        self._body, self._input_shape = body, input_shape
        self.unsupported_reason: str | None = None
        try:
            self._graph = build_graph(body, input_shape)
        except DsnError as error:
            self.unsupported_reason = str(error)
            return
        # Eq. 15 reads the neurons and the average from the body. The rules store copies of other
        # weights, so a graph that has any must be rebuilt for each epoch.
        steps = (self._graph.neuron_graph or self._graph).steps
        modules = nn.ModuleList(m for step in steps if step.layer for m in step.layer.modules())
        other_parameters = set(body.parameters()) - set(modules.parameters())
        self._has_other_weights = bool(other_parameters) or any(
            step.has_weights and not isinstance(step.module, MemberAverage) for step in steps
        )

    def compute_epoch_metrics(self, bv2_norms: LayerNorms | None = None) -> dict[str, float]:
        """Return the bound of eq. 15 and its log10, for the current weights."""
        if self.unsupported_reason:
            return {}
        graph = (
            build_graph(self._body, self._input_shape) if self._has_other_weights else self._graph
        )
        log_bound = compute_theorem1_log10(graph, bv2_norms)
        metrics = {"lipschitz/theorem1": 10**log_bound} if log_bound < _MAX_LOG10 else {}
        return metrics | {"lipschitz/theorem1_log10": max(log_bound, -_MAX_LOG10)}

    def compute_final_metrics(self, inputs: Tensor) -> dict[str, float]:
        """Return the smallest quick bound and the largest slope that a search finds, if finite."""
        if self.unsupported_reason:
            return {}
        analysis = Analysis(build_graph(self._body, self._input_shape), "l1", quick=True)
        lower = analysis.find_lower_bound(inputs).slope
        upper = min(analysis.compute_bounds().values())
        analysis.warn_about_failures()
        metrics = {"lipschitz/upper": upper, "lipschitz/lower": lower}
        return {key: value for key, value in metrics.items() if value < math.inf}
