"""The plot of a sweep's score against its Lipschitz bound, with the Pareto front."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from dsn_cli.figures import GRAY, ORANGE, limit_x_ticks
from dsn_cli.reporting.labels import get_bound_units
from dsn_cli.reporting.sweep_series import (
    MAX_LABELS,
    SPLIT_LABELS,
    UPPER_BOUND_METRIC,
    compute_error_bars,
    group_by_label,
    list_plotted_splits,
)
from dsn_cli.reporting.sweep_table import Setting, is_tie

# In typographic points. The axes are at least this large, so no distance is overestimated.
_AXES_SIZE, _LABEL_DIAMETER = np.array([230, 190]), 12
_LABEL_OFFSETS = np.array([
    (radius * math.cos(angle), radius * math.sin(angle))
    for radius in range(13, 100, 9)
    for angle in np.radians(np.arange(135, -225, -30))
])  # fmt: skip


def find_pareto_front(bounds: np.ndarray, errors: np.ndarray) -> list[int]:
    """Return the indices of the non-dominated (bound, error) points, in order of bound."""
    front, min_error = list[int](), math.inf
    for point in np.lexsort((errors, bounds)):
        error = errors[point]
        if np.isfinite(bounds[point]) and error < min_error and not is_tie(error, min_error):
            front.append(int(point))
            min_error = error
    return front


def create_pareto_figure(settings: list[Setting]) -> Figure:
    """Plot score against bound. The front is selected on validation data for all panels."""
    splits, score = list_plotted_splits(settings), settings[0].score
    bounds = np.array([setting.compute_mean(UPPER_BOUND_METRIC) for setting in settings])
    front = find_pareto_front(
        bounds, np.array([setting.compute_error(splits[0]) for setting in settings])
    )
    # Label all points if there are few, and otherwise an evenly spaced subset of the front.
    labeled_points = front[:: math.ceil(len(front) / MAX_LABELS)]
    if len(settings) <= MAX_LABELS:
        labeled_points += [point for point in np.argsort(bounds) if point not in front]
    figure = Figure(figsize=(4 * len(splits) + 2.5, 3.4), layout="constrained")
    for axes, split in zip(figure.subplots(1, len(splits), squeeze=False)[0], splits, strict=True):
        y, error_bars = compute_error_bars(settings, score.get_key(split))
        axes.errorbar(bounds, y, error_bars, fmt=".", color=GRAY, ecolor="0.85", elinewidth=0.8)
        front_bars = error_bars[:, front]
        axes.errorbar(
            bounds[front], y[front], front_bars, fmt="o-", color=ORANGE, ms=4, elinewidth=0.8
        )
        if 0 < 5 * bounds.min() < bounds.max():
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(LogFormatter())
            axes.xaxis.set_major_formatter(LogFormatter())
        else:
            limit_x_ticks(axes)
        axes.margins(0.08, 0.1)
        axes.set_xlabel(f"Lipschitz upper bound ({get_bound_units(score)})")
        axes.set_ylabel(f"{SPLIT_LABELS[split]} {score.format_label()}")
        _annotate_points(axes, np.column_stack([bounds, y]), labeled_points)
    label_by_id = {
        id(setting): name for name, group in group_by_label(settings).items() for setting in group
    }
    labels = [
        f"{number}: {label_by_id[id(settings[point])] or 'all runs'}"
        for number, point in enumerate(labeled_points, 1)
    ]
    marker_styles = [("o", ORANGE) if point in front else (".", GRAY) for point in labeled_points]
    handles = [axes.plot([], [], marker, color=color)[0] for marker, color in marker_styles]
    title = f"Orange: Pareto front\non {SPLIT_LABELS[splits[0]]} data"
    figure.legend(handles, labels, loc="outside right center", title=title, fontsize=8)
    return figure


def _annotate_points(axes: Axes, points: np.ndarray, labeled_points: list[int]) -> None:
    """Number the `labeled_points` of `points` (settings, 2), with a leader line to each.

    A label takes the nearest offset that is inside the axes and clear of all points and labels.
    """
    axes.autoscale_view()
    positions = (axes.transScale + axes.transLimits).transform(points) * _AXES_SIZE
    label_positions = np.empty((0, 2))
    for number, point in enumerate(labeled_points, 1):
        candidates = positions[point] + _LABEL_OFFSETS
        is_outside = ((candidates < 5) | (candidates > _AXES_SIZE)).any(1)
        covers_label, covers_point = (
            (np.linalg.norm(candidates[:, None] - others, axis=2) < min_distance).any(1)
            for others, min_distance in ((label_positions, _LABEL_DIAMETER), (positions, 8))
        )
        index = np.lexsort((covers_point, is_outside, covers_label))[0]
        label_positions = np.vstack([label_positions, candidates[index]])
        axes.annotate(
            str(number),
            tuple(points[point]),
            tuple(candidates[index] / _AXES_SIZE),
            textcoords="axes fraction",
            ha="center",
            va="center",
            fontsize=8,
            arrowprops={"arrowstyle": "-", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2},
            bbox={"pad": 0, "facecolor": "white", "linewidth": 0},
        ).set_in_layout(False)
