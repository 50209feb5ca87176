"""The plots of a sweep, as PNG and PDF. A panel is omitted if no run logs its metrics."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import offset_copy

from dsn_cli.figures import escape_label, limit_x_ticks, save_figure
from dsn_cli.reporting.labels import get_bound_units, get_key_label
from dsn_cli.reporting.pareto_plot import create_pareto_figure
from dsn_cli.reporting.sweep_series import (
    MAX_LABELS,
    SPLIT_LABELS,
    UPPER_BOUND_METRIC,
    compute_error_bars,
    find_varied_values,
    group_by_label,
    list_plotted_splits,
)
from dsn_cli.reporting.sweep_table import Setting, group_by_dataset, is_logged

LAMBDA_KEY = "reg.lambda"
MU_KEY = "reg.mu"
KNOTS_METRIC = "knots/mean"
_BOUND_LABELS = {
    UPPER_BOUND_METRIC: "tightest upper bound",
    "lipschitz/theorem1": "Theorem 1 upper bound",
    "lipschitz/lower": "lower bound",
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_MARKERS = {"-": "o", "--": "x", ":": "+"}  # a scatter plot's marker for each line style
# The horizontal distance between neighboring error bars, and its total, in typographic points.
_BAR_SPACING, _MAX_BAR_SPREAD = 3, 18


def write_sweep_plots(settings: list[Setting], output_directory: Path) -> None:
    """Write the plots of each data set in `settings` into `output_directory`."""
    for number, (dataset_name, group) in enumerate(group_by_dataset(settings).items(), 1):
        suffix = ""
        if dataset_name:
            is_valid_file_name = re.fullmatch(r"[a-z0-9_]+", dataset_name)
            suffix = f"_{dataset_name if is_valid_file_name else number}"
        for name, figure in _create_figures(group):
            if dataset_name:
                figure.suptitle(escape_label(dataset_name))
            save_figure(figure, output_directory / f"{name}{suffix}.png", dpi=150)


def _create_figures(settings: list[Setting]) -> Iterator[tuple[str, Figure]]:
    for key in find_varied_values(settings):
        numeric_settings = _select_numeric_settings(settings, key)
        if len(find_varied_values(numeric_settings).get(key, ())) > 1:
            name = re.sub(r"\W", "_", key.removeprefix("reg."))
            yield name, _create_parameter_figure(numeric_settings, key)
    numeric_settings = _select_numeric_settings(settings, LAMBDA_KEY, MU_KEY)
    cell_count = math.prod(
        len({setting.values[key] for setting in numeric_settings}) for key in (LAMBDA_KEY, MU_KEY)
    )
    # The points of a search do not form a grid.
    if numeric_settings and cell_count <= 2 * len(numeric_settings):
        yield "heatmap", _create_heatmap_figure(numeric_settings)
    bounded_settings = [setting for setting in settings if setting.get_samples(UPPER_BOUND_METRIC)]
    if bounded_settings:
        yield "pareto", create_pareto_figure(bounded_settings)


def _select_numeric_settings(settings: list[Setting], *keys: str) -> list[Setting]:
    return [
        setting
        for setting in settings
        if all(type(setting.values.get(key)) in (int, float) for key in keys)
    ]


def _create_parameter_figure(settings: list[Setting], key: str) -> Figure:
    """Plot the metrics against `key`. Color encodes the other keys, and line style the metric."""
    score, series = settings[0].score, group_by_label(settings, key)
    is_scatter = len(series) > max(len(settings) / 2, MAX_LABELS / 2)  # as in a search
    series = {"": settings} if is_scatter else series
    panels = {
        **{
            f"{SPLIT_LABELS[split]} {score.format_label()}": {score.get_key(split): ""}
            for split in list_plotted_splits(settings)
        },
        "active knots per neuron": {KNOTS_METRIC: ""},
        f"Lipschitz constant ({get_bound_units(score)})": _BOUND_LABELS,
    }
    panels = {
        title: metrics
        for title, metrics in panels.items()
        if any(is_logged(settings, metric) for metric in metrics)
    }
    column_count = 2 if len(panels) == 4 else len(panels)
    row_count = len(panels) // column_count
    figure_size = (max(3.5 * column_count, 5), 2.7 * row_count + 0.6 + 0.3 * (len(series) > 1))
    figure = Figure(figsize=figure_size, layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False)
    if len(list_plotted_splits(settings)) == 2:
        grid.flat[1].sharey(grid.flat[0])
    for axes, (title, metrics) in zip(grid.flat, panels.items(), strict=True):
        _set_x_scale(axes, [setting.values[key] for setting in settings])
        if metrics is _BOUND_LABELS and any(
            setting.compute_mean(UPPER_BOUND_METRIC) > 0 for setting in settings
        ):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(_format_power_of_ten))
        for linestyle, (metric, name) in zip(_MARKERS, metrics.items(), strict=False):
            if not is_logged(settings, metric):
                continue
            plot_options: dict = {"linestyle": linestyle, "marker": "."}
            if is_scatter:
                plot_options = {"linestyle": "", "marker": _MARKERS[linestyle], "markersize": 4}
            axes.plot(
                [], [], color="black" if len(series) > 1 else "C0", label=name, **plot_options
            )
            _plot_series(axes, list(series.values()), key, metric, plot_options)
        axes.margins(x=0.08)
        if axes.get_yscale() == "log" and axes.get_ylim()[1] > 100 * axes.get_ylim()[0]:
            axes.yaxis.set_minor_locator(NullLocator())
        axes.set(xlabel=escape_label(get_key_label(key)), ylabel=title)
        if any(metrics.values()):
            axes.legend(
                loc="lower left",
                bbox_to_anchor=(0, 1),
                fontsize=8,
                labelspacing=0.2,
                handlelength=4,
                borderaxespad=0,
            )
    if 1 < len(series) <= MAX_LABELS:
        handles = [
            axes.plot([], [], color=f"C{color_index}")[0] for color_index in range(len(series))
        ]
        column_count = max(int(11 * figure_size[0]) // (max(map(len, series)) + 8), 1)
        figure.legend(handles, series, loc="outside lower center", ncols=column_count)
    return figure


def _plot_series(
    axes: Axes, series: list[list[Setting]], key: str, metric: str, plot_options: dict
) -> None:
    """Plot `metric` against `key` for each series, shifted so that no bar hides another."""
    spacing = min(_BAR_SPACING, _MAX_BAR_SPREAD / len(series))
    for index, settings in enumerate(series):
        settings = sorted(settings, key=lambda setting: setting.values[key])
        x = [setting.values[key] for setting in settings]
        means, error_bars = compute_error_bars(settings, metric)
        container = axes.errorbar(
            x, means, error_bars, color=f"C{index}", linewidth=1, **plot_options
        )
        if np.isfinite(error_bars).any():
            shift = spacing * (index - (len(series) - 1) / 2)
            figure = axes.get_figure(root=True)
            for artist in container.get_children():
                artist.set_transform(offset_copy(axes.transData, figure, shift, units="points"))


def _set_x_scale(axes: Axes, values: list[float]) -> None:
    """Use a log scale if `values` span a decade, or a symlog scale if they also include 0."""
    min_positive = min((value for value in values if value > 0), default=math.inf)
    if min(values) < 0 or max(values) < 10 * min_positive:
        limit_x_ticks(axes, is_integer=all(isinstance(value, int) for value in values))
        return
    if min(values) > 0:
        axes.set_xscale("log")
    else:
        axes.set_xscale("symlog", linthresh=10.0 ** math.floor(math.log10(min_positive)))
    axes.xaxis.set_minor_locator(NullLocator())
    if min(values) > 0 and max(values) < 10.0 ** (math.ceil(math.log10(min_positive)) + 1):
        # The range contains one power of ten, and a single tick would not define the scale.
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.xaxis.set_major_formatter(FuncFormatter(_format_power_of_ten))


def _format_power_of_ten(value: float, _: int) -> str:
    """Format a tick of a log axis as plain text, which renders faster than matplotlib's math."""
    if value <= 0 or not math.isclose(exponent := math.log10(value), round(exponent), abs_tol=1e-9):
        return f"{value:g}"
    return "10" + str(round(exponent)).translate(_SUPERSCRIPTS)


def _create_heatmap_figure(settings: list[Setting]) -> Figure:
    split = list_plotted_splits(settings)[0]
    score = settings[0].score
    groups = group_by_label(settings, LAMBDA_KEY, MU_KEY)
    panels = {
        f"{SPLIT_LABELS[split]} {score.format_label()}": score.get_key(split),
        "active knots per neuron": KNOTS_METRIC,
        "log₁₀ of the Theorem 1 bound": "lipschitz/theorem1_log10",
    }
    panels = {title: metric for title, metric in panels.items() if is_logged(settings, metric)}
    lambda_values, mu_values = (
        sorted({setting.values[key] for setting in settings}) for key in (LAMBDA_KEY, MU_KEY)
    )
    figure = Figure(figsize=(3.7 * len(panels), 3.3 * len(groups)), layout="constrained")
    grid = figure.subplots(len(groups), len(panels), squeeze=False)
    for axes_row, (label, group) in zip(grid, groups.items(), strict=True):
        rows = [mu_values.index(setting.values[MU_KEY]) for setting in group]
        columns = [lambda_values.index(setting.values[LAMBDA_KEY]) for setting in group]
        for axes, (title, metric) in zip(axes_row, panels.items(), strict=True):
            heatmap = np.full((len(mu_values), len(lambda_values)), np.nan)
            heatmap[rows, columns] = compute_error_bars(group, metric)[0]
            image = axes.imshow(heatmap, origin="lower", aspect="auto")
            figure.colorbar(image)
            if max(heatmap.shape) <= 7:
                for i, j in np.argwhere(np.isfinite(heatmap)):
                    color = "white" if image.norm(heatmap[i, j]) < 0.6 else "black"
                    axes.text(j, i, f"{heatmap[i, j]:.3g}", ha="center", va="center", color=color)
            axes.set_xticks(
                range(len(lambda_values)), [f"{lam:.2g}" for lam in lambda_values], rotation=45
            )
            axes.set_yticks(range(len(mu_values)), [f"{mu:.2g}" for mu in mu_values])
            axes.set(xlabel="λ", ylabel="μ", title=f"{title}\n{label}".strip())
    return figure
