"""The fitted curve or the decision region of a network with one or two inputs, with its knots."""

from contextlib import suppress

import numpy as np
import torch
from contourpy import contour_generator
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.data.sources.generated import AREAS, CURVES
from dsn_cli.data.splits import Dataset
from dsn_cli.errors import DsnError
from dsn_cli.figures import BLUE, GRAY, ORANGE, escape_label
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.lipschitz.rules.primitives import PiecewiseLinear, Rule
from dsn_cli.tasks.row_task import RowTask

_MAX_POINTS, _CURVE_RESOLUTION, _REGION_RESOLUTION = 2000, 2000, 200
_MAX_KNOTS = {1: 2000, 2: 60}  # by the number of inputs; more would obscure the plot


def create_fit_figure(task: RowTask, dataset: Dataset, source_name: str) -> Figure:
    """Plot the fit in the data's units, with the true function if `source_name` is synthetic."""
    train, interface = dataset.splits["train"][:_MAX_POINTS], dataset.interface
    low, high = train.inputs.amin(0) - 0.05, train.inputs.amax(0) + 0.05
    steps = torch.linspace(0, 1, _CURVE_RESOLUTION if len(low) == 1 else _REGION_RESOLUTION)
    grid = low + (high - low) * torch.cartesian_prod(*[steps] * len(low)).view(-1, len(low))
    outputs, targets = task.compute_plot_values(task.compute_outputs(grid), train.targets)
    training_points, grid_points = (
        dataset.input_scaling.denormalize(x).numpy() for x in (train.inputs, grid)
    )
    names = [escape_label(name) for name in interface.features or ["x1", "x2"]]
    knot_distances = _compute_knot_distances(task, grid)
    figure = Figure(figsize=(5.4, 4.6))
    axes = figure.add_axes((0.15, 0.11, 0.82, 0.79), xlabel=names[0])
    if len(low) == 1:
        axes.plot(
            training_points[:, 0], targets, ".", color=GRAY, markersize=4, label="training points"
        )
        _plot_curve(axes, grid_points[:, 0], outputs.numpy(), knot_distances, source_name)
        axes.set_ylabel(escape_label((interface.targets or ["target"])[0]))
    else:
        color_options: dict = {"cmap": "viridis", "vmin": targets.min(), "vmax": targets.max()}
        if task.has_discrete_outputs and targets.max() < 10:
            color_options = {"cmap": "tab10", "vmin": -0.5, "vmax": 9.5}
        _plot_region(axes, grid_points, outputs.numpy(), knot_distances, source_name, color_options)
        axes.scatter(
            training_points[:, 0],
            training_points[:, 1],
            c=targets,
            s=6,
            linewidths=0,
            label="training points",
            **color_options,
        )
        axes.set_ylabel(names[1])
    figure.legend(loc="upper center", ncols=4, columnspacing=1)
    return figure


def _compute_knot_distances(task: RowTask, grid: Tensor) -> list[NDArray]:
    """Return u − τ on `grid` for each active knot τ that its neuron's input u crosses.

    The list is empty if the network has too many knots, or its graph cannot be built.
    """
    distances: list[NDArray] = []
    with suppress(DsnError):  # a custom network may have operations without a rule
        graph = build_graph(task.network.body, grid.shape[1:])
        hinges = (step.rule for step in graph.steps if isinstance(step.rule, PiecewiseLinear))
        if sum(int(rule.a.count_nonzero()) for rule in hinges) > _MAX_KNOTS[grid.shape[1]]:
            return []

        def record_distances(rule: Rule, x: Tensor) -> Tensor:
            if isinstance(rule, PiecewiseLinear):
                slots, neurons = rule.a.nonzero().T
                distances.extend((x[:, neurons] - rule.tau[slots, neurons]).T.numpy())
            return rule.forward(x)

        graph.fold(grid.double(), record_distances, Tensor.add)
    return [distance for distance in distances if distance.min() < 0 < distance.max()]


def _plot_curve(
    axes: Axes, x: NDArray, y: NDArray, knot_distances: list[NDArray], source_name: str
) -> None:
    if source_name in CURVES:
        axes.plot(
            x, CURVES[source_name](x), "--", color="black", linewidth=0.9, label="true function"
        )
    axes.plot(x, y, color=BLUE, label="network")
    if knot_distances:
        knot_indices = np.flatnonzero(np.diff(np.array(knot_distances) > 0).any(0))
        axes.plot(
            x[knot_indices], y[knot_indices], "o", color=ORANGE, markersize=3.5, label="knots"
        )


def _plot_region(
    axes: Axes,
    grid_points: NDArray,
    values: NDArray,
    knot_distances: list[NDArray],
    source_name: str,
    color_options: dict,
) -> None:
    x, y = grid_points.T.reshape(2, _REGION_RESOLUTION, _REGION_RESOLUTION)
    image_options: dict = {"origin": "lower", "aspect": "auto", "interpolation": "nearest"}
    extent = (x.min(), x.max(), y.min(), y.max())
    axes.imshow(
        values.reshape(x.shape).T, extent=extent, alpha=0.35, **image_options, **color_options
    )
    contour_sets = [(knot_distances, "knots", GRAY, 0.5)] if knot_distances else []
    if source_name in AREAS:
        contour_sets.append(([AREAS[source_name](x, y) - 0.5], "true boundary", "black", 0.9))
    for fields, label, color, line_width in contour_sets:
        zero_contours = (
            contour_generator(x, y, field.reshape(x.shape)).lines(0) for field in fields
        )
        lines: list = [line for contour in zero_contours for line in contour]
        axes.add_collection(LineCollection(lines, color=color, linewidth=line_width, label=label))
