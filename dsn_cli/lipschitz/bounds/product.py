"""The product of layer norms ‖D·W‖, where D has the largest slopes after the linear map W."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsn_cli.lipschitz.norms import sum_log10, to_log10
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.members import split_members
from dsn_cli.lipschitz.rules.primitives import Elementwise


@dataclass(frozen=True)
class LayerProduct:
    """The result of `compute_layer_product`.

    Attributes:
        log_bounds: log10 of a bound from the input to each layer's output, by step index.
        factors: the name and the norm bound of each layer.
    """

    log_bounds: dict[int, float]
    factors: list[tuple[str, float]]

    @property
    def total_log(self) -> float:
        """log10 of the bound on the entire graph."""
        return self.log_bounds[max(self.log_bounds)]


def compute_layer_product(graph: Graph, norm: str) -> LayerProduct:
    """Multiply the layers' norms along each branch, and add the bounds where branches merge."""
    layers, log_factors, factors = _group_steps_into_layers(graph), [0.0] * len(graph.steps), []
    for layer in layers:
        steps = [graph.steps[index] for index in layer]
        mixing_step = next((s for s in steps if not isinstance(s.rule, Elementwise)), None)
        gains: list[Tensor] = [torch.ones(1, graph.steps[steps[0].sources[0]].size).double()]
        for step in steps:
            if isinstance(step.rule, Elementwise):
                gains[-1] = gains[-1] * step.rule.gain
            else:
                gains.append(torch.ones(1, step.size).double())
        factor = (
            mixing_step.rule.bound_norm(norm, *gains)
            if mixing_step and mixing_step.rule
            else float(gains[-1].max())
        )
        log_factors[layer[-1]] = to_log10(factor)
        names = dict.fromkeys(step.name for step in steps)  # a module can have several steps
        factors.append((", ".join(names), factor))
    logs = graph.propagate_log10(log_factors, norm)
    return LayerProduct({0: 0.0} | {layer[-1]: logs[layer[-1]] for layer in layers}, factors)


def compute_member_product_log10(graph: Graph, norm: str) -> float:
    """Return log10 of the sum of the members' layer products. A single network is one member."""
    members = split_members(graph) or [graph]
    return sum_log10(compute_layer_product(member, norm).total_log for member in members)


def _group_steps_into_layers(graph: Graph) -> list[list[int]]:
    """Return unbranched chains of step indices, each with at most one non-elementwise step."""
    consumer_counts = graph.count_consumers()
    layers: dict[int, list[int]] = {}  # by the index of the layer's last step
    for index, step in enumerate(graph.steps[1:], 1):
        source = step.sources[0]
        chain = layers.get(source, []) if step.rule and consumer_counts[source] == 1 else []
        mixing_steps = [
            i for i in (*chain, index) if not isinstance(graph.steps[i].rule, Elementwise)
        ]
        # The product of a long chain of gains could overflow before its logarithm is taken.
        extends_chain = 0 < len(chain) < 8 and len(mixing_steps) <= 1
        layers[index] = [*layers.pop(source), index] if extends_chain else [index]
    return list(layers.values())
