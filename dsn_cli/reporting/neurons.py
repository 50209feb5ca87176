"""Per-neuron and per-layer statistics of a trained network."""

from typing import Any

import numpy as np

from dsn_cli.errors import DsnError
from dsn_cli.graph.layers import find_layers
from dsn_cli.graph.paper_form import compute_neuron_layers
from dsn_cli.kernels.table import group_by_key
from dsn_cli.reporting.additive import compute_additive_form
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.neuron_data import NeuronData, read_neuron_data
from dsn_cli.splines.members import get_member_average
from dsn_cli.splines.paper_form import PaperLayer


def select_top_neurons(paper_layer: PaperLayer, count: int | None) -> list[int]:
    """Return the sorted indices of the `count` neurons with the largest ‖σ‖_BV² (None: all)."""
    return sorted(paper_layer.bv2().argsort(descending=True, stable=True)[:count].tolist())


def get_input_name(paper_layer: PaperLayer, neuron: int, features: list[str] | None) -> str | None:
    """Return the name of the input that `neuron` reads, if it is an input spline."""
    if paper_layer.columns is None or not features:
        return None
    return features[paper_layer.columns[neuron]]


class Inspection:
    """A run's network in paper form, with statistics for each neuron.

    Attributes:
        interface: the network's inputs and outputs.
        member_count: the size of its ensemble; 1 for a single network.
        additive_form: its terms, or None if it is not an additive model.
        paper_layers: the paper form of each layer.
        neuron_data: the content of `neurons.npz`.
        neuron_rows: for each layer, its rows of `neurons.csv`. Those of input splines have the
            key "input", and those of an ensemble "member".
    """

    def __init__(self, run: RunDirectory) -> None:
        network = run.load_network()
        body, self.interface = network.body, network.interface
        self.paper_layers, self.neuron_data = compute_neuron_layers(body), read_neuron_data(run)
        if not self.paper_layers:
            raise DsnError("The network has no Spline, Linear or Conv layer to show.")
        slot_counts = [getattr(layer.activation, "max_knots", None) for layer in find_layers(body)]
        self.neuron_rows = _build_neuron_rows(self.paper_layers, self.neuron_data, slot_counts)
        self.additive_form = compute_additive_form(network, self.paper_layers)
        self.member_count = average.members if (average := get_member_average(body)) else 1
        for paper_layer, rows in zip(self.paper_layers, self.neuron_rows, strict=True):
            for neuron, row in enumerate(rows):
                if self.member_count > 1:
                    row["member"] = neuron * self.member_count // len(rows)
                if name := get_input_name(paper_layer, neuron, self.interface.features):
                    row["input"] = name

    def build_layer_rows(self) -> list[dict[str, Any]]:
        """Return the rows of `layers.csv`, each aggregated over a layer's neurons."""
        return [{"layer": rows[0]["layer"], **_aggregate_rows(rows)} for rows in self.neuron_rows]

    def build_input_rows(self) -> list[dict[str, Any]]:
        """Return a row for each input that aggregates its splines, by decreasing BV² norm."""
        groups = group_by_key(self.neuron_rows[0], lambda row: row["input"])
        rows = [{"input": group[0]["input"], **_aggregate_rows(group)} for group in groups]
        return sorted(rows, key=lambda row: -row["bv2"])


def _aggregate_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    states = [row["state"] for row in rows]
    return {
        "neurons": len(rows),
        **{state: states.count(state) for state in ("dead", "linear", "full")},
        **{key: sum(row[key] for row in rows) for key in ("knots", "tv2", "bv2")},
        "slope_min": min(row["slope_min"] for row in rows),
        "slope_max": max(row["slope_max"] for row in rows),
        "eta_max": max((row["eta_max"] for row in rows), key=lambda eta: eta or 0),
    }


def _build_neuron_rows(
    paper_layers: list[PaperLayer], neuron_data: NeuronData, slot_counts: list
) -> list[list[dict]]:
    """Return each layer's rows. A fixed activation's slot count is None: it is never full."""
    rows_by_layer: list[list[dict]] = []
    layers = zip(paper_layers, neuron_data, slot_counts, strict=True)
    for layer_number, (paper_layer, arrays, slot_count) in enumerate(layers, 1):
        knot_counts = paper_layer.knots().numpy()
        state_masks = [
            paper_layer.is_dead().numpy(),
            paper_layer.is_linear().numpy(),
            knot_counts == slot_count,
        ]
        columns: dict[str, Any] = {
            "state": np.select(state_masks, ["dead", "linear", "full"], "spline"),
            "knots": knot_counts,
            "tv2": paper_layer.tv2(),
            "bv2": paper_layer.bv2(),
            **dict(zip(("slope_min", "slope_max"), paper_layer.slope_range(), strict=True)),
            "eta_max": arrays.get("eta", np.full(len(knot_counts), None)),
        }
        rows_by_layer.append([])
        column_values = [column.tolist() for column in columns.values()]
        for neuron, values in enumerate(zip(*column_values, strict=True)):
            row = dict(zip(columns, values, strict=True))
            rows_by_layer[-1].append({"layer": layer_number, "neuron": neuron, **row})
    return rows_by_layer
