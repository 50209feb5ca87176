"""Plots the learned activations and their knots over each neuron's input histogram."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from dsn_cli.figures import BLUE, ORANGE, format_label, save_figure
from dsn_cli.files import escape_csv_cell, write_csv
from dsn_cli.reporting.neurons import Inspection, get_input_name, select_top_neurons
from dsn_cli.runs.neuron_data import NeuronData
from dsn_cli.splines.paper_form import PaperLayer

MAX_COLUMNS, _NEURONS_PER_PAGE, MAX_LAYERS = 8, 64, 8
# Sizes in inches. A cell contains a panel and its label. The margins surround a layer's cells.
_PANEL_SIZE, _CELL_SIZE = np.array([1.1, 0.85]), np.array([1.25, 1.1])
_LEFT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 0.7, 0.25, 0.45


def select_layers(paper_layers: list[PaperLayer]) -> list[int]:
    """Return the indices of up to `MAX_LAYERS` layers, evenly spaced from first to last."""
    layer_count = len(paper_layers)
    positions = np.linspace(0, layer_count - 1, min(layer_count, MAX_LAYERS))
    return positions.round().astype(int).tolist()


def write_inspection(inspection: Inspection, directory: Path, include_all: bool) -> Iterator[Path]:
    """Write the CSV files and the activation plots, yielding each plot's path.

    Args:
        include_all: plot all neurons of all layers, instead of one page for each layer of
            `select_layers`.
    """
    write_csv(directory / "layers.csv", inspection.build_layer_rows())
    neuron_rows = [
        {key: escape_csv_cell(value) for key, value in row.items()}
        for rows in inspection.neuron_rows
        for row in rows
    ]
    write_csv(directory / "neurons.csv", neuron_rows)
    if inspection.additive_form:
        write_csv(directory / "additive.csv", inspection.additive_form.build_rows())
    paper_layers, features = inspection.paper_layers, inspection.interface.features
    for layer in range(len(paper_layers)) if include_all else select_layers(paper_layers):
        selected_neurons = select_top_neurons(
            paper_layers[layer], None if include_all else _NEURONS_PER_PAGE
        )
        for page, start in enumerate(range(0, len(selected_neurons), _NEURONS_PER_PAGE), 1):
            neurons_by_layer = {layer: selected_neurons[start : start + _NEURONS_PER_PAGE]}
            path = directory / f"layer{layer + 1}{f'_{page}' if page > 1 else ''}.png"
            figure = create_activation_figure(
                paper_layers, inspection.neuron_data, neurons_by_layer, features
            )
            save_figure(figure, path)
            yield path


def create_activation_figure(
    paper_layers: list[PaperLayer],
    neuron_data: NeuronData,
    neurons_by_layer: dict[int, list[int]],
    features: list[str] | None = None,
) -> Figure:
    """Return a figure with one panel for each selected neuron.

    All panels are drawn on one `Axes`, for speed.

    Args:
        neurons_by_layer: maps a layer's index to the indices of the neurons to plot.
        features: the names of the inputs, which label the input splines.
    """
    column_count = max(min(MAX_COLUMNS, max(map(len, neurons_by_layer.values()))), 3)
    heights = [
        _TOP_MARGIN + math.ceil(len(neurons) / column_count) * _CELL_SIZE[1] + _BOTTOM_MARGIN
        for neurons in neurons_by_layer.values()
    ]
    width, height = _LEFT_MARGIN + column_count * _CELL_SIZE[0], sum(heights)
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(-height, 0))
    axes.set_axis_off()
    for (layer, neurons), top in zip(
        neurons_by_layer.items(), -np.cumsum([0, *heights]), strict=False
    ):
        neuron_count, panel_indices = len(paper_layers[layer].b1), np.arange(len(neurons))
        subset_text = (
            f" ({len(neurons)} of {neuron_count} neurons)" if len(neurons) < neuron_count else ""
        )
        if get_input_name(paper_layers[layer], 0, features):
            subset_text += ", with input and knot count"
        axes.text(_LEFT_MARGIN, top - 0.2, f"Layer {layer + 1}{subset_text}", weight="bold")
        origins = _CELL_SIZE * np.stack(
            [panel_indices % column_count, -1 - panel_indices // column_count], 1
        )
        origins += (_LEFT_MARGIN, top - _TOP_MARGIN)
        _draw_layer(axes, paper_layers[layer], neuron_data[layer], neurons, origins, features)
    return figure


def _draw_layer(
    axes: Axes,
    paper_layer: PaperLayer,
    layer_data: dict[str, NDArray],
    neurons: list[int],
    origins: NDArray,
    features: list[str] | None,
) -> None:
    """Draw one layer's panels, whose lower left corners are `origins` (neurons, 2), in inches.

    The panels share their scales, so that slopes are comparable. Each curve y = σ(s) spans its
    neuron's input range.
    """
    input_ranges = layer_data["range"]
    input_limits = (
        np.quantile(input_ranges[neurons, 0], 0.1),
        np.quantile(input_ranges[neurons, 1], 0.9),
    )
    endpoints = input_ranges.clip(*input_limits)
    s = np.hstack([endpoints, paper_layer.tau.numpy().clip(endpoints[:, :1], endpoints[:, 1:])])
    y = paper_layer.evaluate_activation(torch.from_numpy(s)).numpy()
    padding = 0.06 * np.ptp(y[neurons]) or 1.0
    axis_min = np.array([input_limits[0], y[neurons].min() - padding])
    axis_span = np.array([input_limits[1], y[neurons].max() + padding]) - axis_min
    curves = []
    knot_points = []
    histograms = []
    knot_counts = paper_layer.knots().tolist()
    is_dead = paper_layer.is_dead().tolist()
    for neuron, origin in zip(neurons, origins, strict=True):
        points = origin + _PANEL_SIZE * (np.stack([s[neuron], y[neuron]], 1) - axis_min) / axis_span
        curves.append(points[s[neuron].argsort()])
        is_active = (paper_layer.a[neuron] != 0).numpy()
        is_in_range = s[neuron, 2:] == paper_layer.tau[neuron].numpy()
        knot_points.append(points[2:][is_active & is_in_range])
        outline = _compute_histogram_outline(layer_data["histogram"][neuron])
        bin_edges = input_ranges[neuron, 0] + outline[:, 0] * np.ptp(input_ranges[neuron])
        outline[:, 0] = (bin_edges - axis_min[0]) / axis_span[0]
        histograms.append(origin + _PANEL_SIZE * outline.clip(0, 1) * (1, 0.4))
        knot_label = _format_knot_count(knot_counts[neuron], len(knot_points[-1]))
        state = "dead" if is_dead[neuron] else knot_label
        label = f"{neuron:03}: {state}"
        if name := get_input_name(paper_layer, neuron, features):
            label = f"{format_label(name, 16)}: {knot_counts[neuron]}"
        axes.text(origin[0], origin[1] + _PANEL_SIZE[1] + 0.03, label, size=7)
    axes.add_collection(PolyCollection(histograms, facecolors="#dddddd"), autolim=False)
    axes.add_collection(LineCollection(curves, colors=BLUE), autolim=False)
    axes.plot(*np.concatenate(knot_points).T, "o", color=ORANGE, markersize=3)
    _draw_axes(axes, origins, axis_min, axis_span)


def _draw_axes(axes: Axes, origins: NDArray, axis_min: NDArray, axis_span: NDArray) -> None:
    """Draw each panel's axes and ticks, and tick labels on the bottom row and the left column."""
    lines = [origin + _PANEL_SIZE * [(0, 1), (0, 0), (1, 0)] for origin in origins]
    for axis_index, axis_label in enumerate(["input s = w·x", "σ(s)"]):
        low, span = axis_min[axis_index], axis_span[axis_index]
        ticks = np.array(MaxNLocator(3).tick_values(low, low + span))
        fractions = (ticks - low) / span
        tangent, normal = np.roll(np.eye(2), axis_index, 0)
        alignment: dict = (
            {"ha": "right", "va": "center"} if axis_index else {"ha": "center", "va": "top"}
        )
        is_outer = origins[:, 1 - axis_index] == origins[:, 1 - axis_index].min()
        for tick, fraction in zip(ticks, fractions, strict=True):
            if not 0 <= fraction <= 1:
                continue
            tick_positions = origins + fraction * _PANEL_SIZE * tangent
            lines += [np.stack([position, position - 0.04 * normal]) for position in tick_positions]
            for x, y in tick_positions[is_outer] - 0.06 * normal:
                axes.text(x, y, f"{tick:z.4g}".replace("-", "−"), size=7, **alignment)
        label_distance = 0.5 if axis_index else 0.22
        x, y = origins[is_outer].mean(0) + _PANEL_SIZE * tangent / 2 - label_distance * normal
        axes.text(x, y, axis_label, size=8, rotation=90 * axis_index, **alignment)
    axes.add_collection(LineCollection(lines, colors="black", linewidths=0.5), autolim=False)


def _compute_histogram_outline(counts: NDArray) -> NDArray:
    """Return the vertices of a histogram's outline, scaled to the unit square."""
    edges = np.linspace(0, 1, len(counts) + 1).repeat(2)
    return np.stack([edges, np.pad(counts.repeat(2), 1) / max(counts.max(), 1)], 1)


def _format_knot_count(knot_count: int, visible_count: int) -> str:
    label = {0: "linear", 1: "1 knot"}.get(knot_count, f"{knot_count} knots")
    return (
        label if visible_count == knot_count else f"{label}, {knot_count - visible_count} outside"
    )
