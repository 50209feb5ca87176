"""`columns.png`: the partial dependence on a table's columns, over the distribution of each."""

from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.figures import GREEN, ORANGE, escape_label, format_label
from dsn_cli.networks.table_schema import Column
from dsn_cli.tasks.column_effects import MAX_ROWS, ColumnEffect, compute_effect, compute_row_budget
from dsn_cli.tasks.row_task import RowTask

_MAX_PANELS, _MAX_PANELS_PER_ROW, _MAX_LINES, _MAX_CATEGORIES = 12, 4, 6, 8
_MIN_AVERAGED_ROWS, _MAX_AVERAGED_ROWS = 24, 128
_QUANTILE_COUNT, _UNIFORM_COUNT, _MAX_BINS = 16, 12, 30
_HISTOGRAM_HEIGHT, _HISTOGRAM_COLOR = 0.2, "#d9d9d9"  # the height is a fraction of the panel's
_MIN_RELATIVE_SPAN = 0.01  # of a panel's y axis, relative to the largest: rounding noise stays flat
_DIRECTION_ARROWS = {"increasing": "↗", "decreasing": "↘"}
_SECONDS_PER_DAY = 86_400
_TIME_UNITS = (("days", _SECONDS_PER_DAY), ("hours", 3600), ("minutes", 60), ("seconds", 1))


def create_column_figure(task: RowTask, ranking: list[ColumnEffect], inputs: Tensor) -> Figure:
    """Return a panel for each of the first columns of `ranking`, with its own y axis.

    `inputs` are scaled training rows in random order.
    """
    columns, inputs = ranking[:_MAX_PANELS], inputs[:MAX_ROWS]
    grid_columns = min(len(columns), _MAX_PANELS_PER_ROW)
    grid_rows = -(-len(columns) // _MAX_PANELS_PER_ROW)
    figure = Figure(
        figsize=(max(3.2 * grid_columns, 7), 2.6 * grid_rows + 0.9), layout="constrained"
    )
    grid = figure.subplots(grid_rows, grid_columns, squeeze=False).ravel()
    row_budget, mean_ranges = compute_row_budget(task) // len(columns), []
    for rank, (axes, (column, effect, knots)) in enumerate(zip(grid, columns, strict=False), 1):
        if column.kind == "category":
            means = _plot_categories(axes, task, column, inputs, row_budget)
        else:
            means = _plot_numbers(axes, task, column, inputs, knots, row_budget)
        mean_ranges.append((means.min(), means.max()))
        title = f"{rank}. {format_label(column.name, 30)}\neffect {effect:.3g}"
        if direction := (task.interface.monotone or {}).get(column.name):
            axes.set_title(f"{title}, {_DIRECTION_ARROWS[direction]} {direction}", size=9, c=GREEN)
        else:
            axes.set_title(title, size=9)
    _set_y_limits(list(grid[: len(columns)]), np.array(mean_ranges))
    for axes in grid[len(columns) :]:
        axes.set_axis_off()
    labels = task.get_prediction_labels()
    names = [format_label(name, 40) for name in labels.values()][:_MAX_LINES]
    if len(names) > 1:
        legend_title = (
            f"{len(names)} of {len(labels):,} outputs" if len(labels) > len(names) else None
        )
        lines = grid[0].lines[: len(names)]
        figure.legend(lines, names, loc="outside lower center", ncols=3, title=legend_title)
    figure.supylabel(names[0] if len(names) == 1 else "prediction", size=9)
    subset = f" ({len(columns)} of {len(ranking):,} columns)" if ranking[len(columns) :] else ""
    figure.suptitle(
        f"The mean prediction as one column varies{subset}. Each panel has its own y axis.\n"
        "Gray bars are the training rows, and orange ticks are knots.",
        size=10,
    )
    return figure


def _set_y_limits(panels: list[Axes], mean_ranges: NDArray) -> None:
    """Fit each y axis to its (minimum, maximum) in `mean_ranges`, above the histogram."""
    spans, centers = np.ptp(mean_ranges, axis=1), mean_ranges.mean(1)
    spans = spans.clip(min=_MIN_RELATIVE_SPAN * spans.max() or 1.0)
    for axes, center, span in zip(panels, centers, spans, strict=True):
        low, high = center - span / 2, center + span / 2
        if np.isfinite(span):
            axes.set_ylim(low - 1.8 * _HISTOGRAM_HEIGHT * span, high + 0.08 * span)
            ticks = np.array(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
            axes.set_yticks(ticks[abs(ticks - center) <= 0.58 * span])  # none beside the histogram
        axes.ticklabel_format(axis="y", useOffset=False)


def _select_averaged_rows(inputs: Tensor, row_budget: int, point_count: int) -> Tensor:
    return inputs[: min(max(row_budget // point_count, _MIN_AVERAGED_ROWS), _MAX_AVERAGED_ROWS)]


def _compute_means(task: RowTask, indices: slice, inputs: Tensor, values: Tensor) -> NDArray:
    """Return the mean outputs with the inputs at `indices` set to each row of scaled `values`."""
    modified_inputs = inputs.repeat(len(values), 1, 1)
    modified_inputs[:, :, indices] = values[:, None].float()
    means = (
        task.compute_predictions(modified_inputs.flatten(0, 1))
        .unflatten(0, modified_inputs.shape[:2])
        .mean(1)
    )
    return means[:, list(task.get_prediction_labels())[:_MAX_LINES]].numpy()


def _scale_inputs(task: RowTask, column: Column, raw: Tensor) -> Tensor:
    """Scale `raw`, of shape (rows, the column's inputs). NaN becomes 0, the scaled offset."""
    offset, scale = (buffer[column.inputs] for buffer in task.network.input_scaling.buffers())
    return ((raw - offset) / scale).nan_to_num(0.0)


def _compute_empty_means(task: RowTask, column: Column, inputs: Tensor) -> NDArray:
    """Return the mean outputs for an empty cell in a column that has an indicator."""
    raw = torch.full((1, len(column.get_input_names())), torch.nan)
    raw[:, -1] = 1
    return _compute_means(task, column.inputs, inputs, _scale_inputs(task, column, raw))


def _find_set_inputs(task: RowTask, column: Column, inputs: Tensor) -> Tensor:
    """Return whether each of the column's 0/1 inputs is 1, with shape (rows, its inputs)."""
    ones = _scale_inputs(task, column, torch.ones(len(column.get_input_names())))
    return inputs[:, column.inputs] == ones.float()


def _draw_bars(axes: Axes, edges: Any, counts: NDArray) -> None:
    """Draw a histogram along the bottom of the panel."""
    heights = np.append(counts, 0) * (_HISTOGRAM_HEIGHT / (counts.max() or 1))
    style: dict[str, Any] = {"step": "post", "color": _HISTOGRAM_COLOR, "linewidth": 0}
    axes.fill_between(edges, heights, transform=axes.get_xaxis_transform(), **style)


def _compute_histogram(values: Tensor, limits: Tensor) -> tuple[Tensor, NDArray]:
    """Return bin edges and counts within `limits`. Bins are aligned with evenly spaced values."""
    values = values[(values >= limits[0]) & (values <= limits[1])].double()
    span = (values.max() - values.min()).item()
    gaps = values.unique().diff()
    spacing = gaps.min().item() if span else 1.0
    if not (gaps / spacing).round().allclose(gaps / spacing, rtol=0.01):
        spacing = span / (_MAX_BINS - 1.5)
    width = spacing * np.ceil((span / spacing + 1) / _MAX_BINS)
    edges = (
        values.min()
        - spacing / 2
        + width * torch.arange(int((span + spacing / 2) / width) + 2).double()
    )
    return edges, np.histogram(values.numpy(), edges.numpy())[0]


def _plot_numbers(
    axes: Axes,
    task: RowTask,
    column: Column,
    inputs: Tensor,
    knots_by_input: dict[int, Tensor],
    row_budget: int,
) -> NDArray:
    """Plot the middle 96% of the values, so that outliers do not compress the rest.

    For a date, the plotted input is the one with the largest effect: the date or one of its parts.

    Returns:
        The plotted means, (points, outputs).
    """
    index, scaling = column.first_input, task.network.input_scaling
    is_empty = _find_set_inputs(task, column, inputs)[:, -1] & column.has_indicator
    filled_rows = inputs if is_empty.all() else inputs[~is_empty]
    if column.date_parts:
        sample = filled_rows[:_MAX_AVERAGED_ROWS]
        index = max(
            knots_by_input,
            key=partial(compute_effect, task, sample, task.compute_predictions(sample)),
        )
    cells = filled_rows[:, index]
    values = cells.quantile(torch.linspace(0.02, 0.98, _QUANTILE_COUNT), interpolation="nearest")
    limits = values[[0, -1]] if values[0] < values[-1] else torch.stack([*cells.aminmax()])
    values = torch.cat(
        [values, limits, torch.linspace(limits[0], limits[1], _UNIFORM_COUNT)]
    ).unique()
    knots = knots_by_input[index]
    knots = knots[(knots >= limits[0]) & (knots <= limits[1])]
    if (len(values) + len(knots)) * _MIN_AVERAGED_ROWS <= row_budget:
        values = torch.cat([values, knots]).unique()
    edges, counts = _compute_histogram(cells, limits)
    x, ticks, edges_x = _convert_to_axis_units(
        axes,
        column,
        index,
        [
            (z * scaling.scale[index].view(1) + scaling.offset[index]).numpy()
            for z in (values, knots, edges)
        ],
    )
    _draw_bars(axes, edges_x, counts)
    # The rows are the same for the curve and for the empty cell, so that the two are comparable.
    rows = _select_averaged_rows(filled_rows, row_budget, len(values))
    means = _compute_means(task, slice(index, index + 1), rows, values[:, None])
    lines = axes.plot(x, means, marker="o" if len(x) == 1 else None)
    if column.has_indicator:
        empty_means = _compute_empty_means(task, column, rows)
        dashed_lines = [
            axes.axhline(mean, color=line.get_color(), linestyle="--", linewidth=1)
            for line, mean in zip(lines, empty_means[0], strict=True)
        ]
        label = f"empty cell ({_format_percentage(is_empty.double().mean().item())} of rows)"
        axes.legend(dashed_lines[:1], [label], fontsize=7)
        means = np.concatenate([means, empty_means])
    axes.vlines(ticks, 0, 0.04, ORANGE, linewidth=0.8, transform=axes.get_xaxis_transform())
    return means


def _convert_to_axis_units(
    axes: Axes, column: Column, index: int, arrays: list[NDArray]
) -> list[NDArray]:
    """Label the x axis for the input `index`, and convert its raw values to that axis's unit."""
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], min_n_ticks=3))
    if index != column.first_input:
        axes.set_xlabel(column.date_parts[index - column.first_input - 1], size=8)
    elif column.kind == "date":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=5))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        return [(days * _SECONDS_PER_DAY).astype("datetime64[s]") for days in arrays]
    elif column.kind == "number":
        axes.set_xlabel(escape_label(column.unit or ""), size=8)
    else:
        unit, seconds = next(item for item in _TIME_UNITS if max(arrays[0][-1], 2) >= 2 * item[1])
        unit, seconds = ("first field", 3600) if column.unit else (unit, seconds)
        axes.set_xlabel(unit, size=8)
        return [values / seconds for values in arrays]
    return arrays


def _format_percentage(fraction: float) -> str:
    return "<1%" if fraction < 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def _plot_categories(
    axes: Axes, task: RowTask, column: Column, inputs: Tensor, row_budget: int
) -> NDArray:
    """Plot the most common categories and any empty cell; return the means (points, outputs)."""
    offsets = task.network.input_scaling.offset[column.value_inputs]
    codes = offsets.argsort(descending=True, stable=True)[:_MAX_CATEGORIES].sort().values
    one_hot = (torch.arange(len(column.get_input_names())) == codes[:, None]).double()
    one_hot = one_hot if column.categories else torch.zeros(1, 1)
    rows = _select_averaged_rows(inputs, row_budget, len(one_hot))
    means = _compute_means(task, column.inputs, rows, _scale_inputs(task, column, one_hot))
    names = [format_label(column.categories[code], 22) for code in codes.tolist()] or ["(filled)"]
    input_counts = _find_set_inputs(task, column, inputs).sum(0).numpy()
    counts = input_counts[codes.numpy()] if column.categories else len(inputs) - input_counts
    if column.has_indicator:
        means = np.concatenate([means, _compute_empty_means(task, column, rows)])
        names.append("(empty)")
        counts = np.append(counts, input_counts[-1])
    omitted_fraction = 1 - counts.sum() / len(inputs)
    if (omitted_count := len(column.categories) - len(codes)) or omitted_fraction > 0:
        subject = (
            f"{omitted_count:,} of {len(column.categories):,} categories"
            if omitted_count
            else "rare categories"
        )
        axes.set_xlabel(
            f"not shown: {subject}, {_format_percentage(omitted_fraction)} of rows", size=8
        )
    edges = (np.arange(len(names))[:, None] + (-0.35, 0.35)).ravel()
    _draw_bars(axes, edges, np.stack([counts, 0 * counts], 1).ravel()[:-1])
    axes.plot(means, "o", markersize=5)
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", size=8)
    axes.set_xlim(-0.5, len(names) - 0.5)
    return means
