"""The logged metrics of a network's paper form: its penalties and knot counts."""

from typing import NamedTuple

from dsn_cli.config import RegConfig
from dsn_cli.graph.layers import Layer
from dsn_cli.graph.paper_form import compute_paper_layer


class StructureMetrics(NamedTuple):
    """The data-independent results of one epoch."""

    metrics: dict[str, float]
    neuron_knots: dict[str, int]  # the active knot counts, as {"layer1/000": count}
    bv2_norms: dict[Layer, float]  # each layer's Σ‖σ‖_BV²


def compute_structure_metrics(layers: list[Layer], reg: RegConfig) -> StructureMetrics:
    """Return the penalties and knot counts of `layers` for the current weights."""
    paper_layers = [compute_paper_layer(layer) for layer in layers]
    bv2_norms = [paper_layer.bv2().sum().item() for paper_layer in paper_layers]
    knot_counts = [paper_layer.knots().tolist() for paper_layer in paper_layers]
    neuron_knots = {
        f"layer{layer_number}/{neuron:03}": count
        for layer_number, counts in enumerate(knot_counts, 1)
        for neuron, count in enumerate(counts)
    }
    knot_total = sum(neuron_knots.values())
    weight_costs = (
        paper_layer.compute_weight_cost(reg.weight_norm) for paper_layer in paper_layers
    )
    metrics: dict[str, float] = {
        "loss/bv2": sum(bv2_norms),
        "loss/weights": sum(costs.sum().item() for costs in weight_costs),
        "knots/total": knot_total,
        "knots/mean": knot_total / max(len(neuron_knots), 1),
        "neurons/dead": sum(paper_layer.is_dead().sum().item() for paper_layer in paper_layers),
        "neurons/linear": sum(paper_layer.is_linear().sum().item() for paper_layer in paper_layers),
    }
    for layer_number, counts in enumerate(knot_counts, 1):
        metrics[f"knots/layer{layer_number}"] = sum(counts)
    return StructureMetrics(metrics, neuron_knots, dict(zip(layers, bv2_norms, strict=True)))
