"""Eq. 15, the paper's bound from ℓ1 to ℓ1, extended to convolutions and skip connections.

A layer whose sources change by at most C_s·‖Δx‖₁ changes by at most

    Σ_n ‖σ_n‖_BV² · Σ_s k_s·C_s · ‖Δx‖₁

where k_s is the kernel size of source s: 1 for a dense layer or a skip connection.
"""

import math
from collections.abc import Mapping

from dsn_cli.graph.layers import Layer
from dsn_cli.graph.paper_form import compute_average_layer, compute_paper_layer
from dsn_cli.lipschitz.norms import to_log10
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.splines.members import MemberAverage

LayerNorms = Mapping[Layer, float]


def compute_theorem1_log10(graph: Graph, bv2_norms: LayerNorms | None = None) -> float:
    """Return log10 of eq. 15 for the current weights of the model's neurons; −∞ if it is 0.

    Args:
        bv2_norms: the current Σ‖σ‖_BV² of any layers for which the caller has computed it.
    """
    assert graph.neuron_graph is not None
    log_factors, kernel_logs = [], {}
    for index, step in enumerate(graph.neuron_graph.steps):
        factor = step.rule.theorem1_factor if step.rule else 1.0
        if step.layer:
            kernels = (getattr(source.linear, "kernel_size", ()) for source in step.layer.sources)
            kernel_logs[index] = [to_log10(math.prod(kernel_size)) for kernel_size in kernels]
            if bv2_norms and step.layer in bv2_norms:
                factor = bv2_norms[step.layer]
            else:
                factor = float(compute_paper_layer(step.layer).bv2().sum())
        elif isinstance(step.module, MemberAverage):
            factor = float(compute_average_layer(step.module).bv2().sum())
        log_factors.append(to_log10(factor))
    return graph.neuron_graph.propagate_log10(log_factors, "l1", kernel_logs)[-1]
