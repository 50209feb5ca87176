"""The plots of one run: training curves, activations, knot counts and task-specific plots."""

from importlib import import_module

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dsn_cli.data.splits import Dataset
from dsn_cli.figures import save_figure
from dsn_cli.graph.paper_form import compute_neuron_layers
from dsn_cli.networks.network import Network
from dsn_cli.reporting.activation_plot import MAX_COLUMNS, create_activation_figure, select_layers
from dsn_cli.reporting.neurons import select_top_neurons
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.neuron_data import read_neuron_data
from dsn_cli.tasks import create_task
from dsn_cli.tasks.scores import get_main_score
from dsn_cli.training.callbacks import Callback
from dsn_cli.training.loop import EpochRecord, Trainer


class PlotWriter(Callback):
    """Writes a run's plots when training ends. It reads the files that `RunRecorder` wrote."""

    def __init__(self, run: RunDirectory, dataset: Dataset, with_pdf: bool) -> None:
        self._run, self._dataset, self._with_pdf = run, dataset, with_pdf

    def on_train_end(self, trainer: Trainer, record: EpochRecord) -> None:
        write_run_plots(self._run, trainer.network.cpu().eval(), self._dataset, self._with_pdf)


def write_run_plots(
    run: RunDirectory, network: Network, dataset: Dataset, with_pdf: bool = True
) -> None:
    """Write all plots of `run` into its `plots` directory, as PNG and optionally as PDF."""
    figures = {"curves": _create_curves_figure(run.read_rows("metrics.csv"))}
    task = create_task(network)
    if paper_layers := compute_neuron_layers(network.body):
        layers = select_layers(paper_layers)
        neurons_per_layer = 2 * MAX_COLUMNS if len(layers) <= 3 else MAX_COLUMNS
        neurons_by_layer = {
            layer: select_top_neurons(paper_layers[layer], neurons_per_layer) for layer in layers
        }
        figures["activations"] = create_activation_figure(
            paper_layers, read_neuron_data(run), neurons_by_layer, network.interface.features
        )
        figures["knots"] = _create_knot_heatmap(run.read_rows("knots.csv"))
    task_plots = import_module(task.plot_module)
    figures |= task_plots.create_figures(task, dataset, run.read_config(), run.path / "plots")
    for name, figure in figures.items():
        save_figure(figure, run.path / "plots" / f"{name}.png", with_pdf=with_pdf)


def _create_curves_figure(rows: list[dict[str, float]]) -> Figure:
    score = get_main_score(rows[-1])
    # Maps each panel's title to its metrics and their legend labels.
    panels = {
        "loss": {
            "loss/train": "training",
            "loss/val": "validation",
            "loss/objective": "training, with the penalty",
        },
        score.label: {score.get_key("train"): "train", score.get_key("val"): "validation"},
        "active knots per neuron": {"knots/mean": ""},
        "log₁₀ of the Theorem 1 bound": {"lipschitz/theorem1_log10": ""},
    }
    panels = {
        title: metric_labels
        for title, metric_labels in panels.items()
        if next(iter(metric_labels)) in rows[-1]
    }
    figure = Figure(figsize=(3.1 * len(panels), 3.1))
    margins = {"left": 0.06, "right": 0.99, "bottom": 0.24, "top": 0.9, "wspace": 0.28}
    axes_row = figure.subplots(1, len(panels), gridspec_kw=margins)
    for axes, (title, metric_labels) in zip(axes_row, panels.items(), strict=True):
        for key, label in metric_labels.items():
            if points := [(row["epoch"], row[key]) for row in rows if key in row]:
                marker = "." if len(points) < 30 else ""
                axes.plot(*zip(*points, strict=True), label=label, marker=marker)
        # Each fixed position avoids a layout pass, even that of the empty y label.
        axes.set_title(title, y=1)
        axes.set_xlabel("epoch")
        axes.xaxis.set_label_coords(0.5, -0.135)
        axes.yaxis.set_label_coords(0, 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
    figure.legend(handles=axes_row[0].lines, loc="lower left", bbox_to_anchor=(0.05, 0), ncols=3)
    return figure


def _create_knot_heatmap(rows: list[dict[str, float]]) -> Figure:
    neuron_names = list(rows[0])[1:]
    table = np.array([list(row.values()) for row in rows])
    figure = Figure(figsize=(8, 3.4))
    axes = figure.add_axes((0.08, 0.15, 0.8, 0.75))
    max_knot_count = max(table[:, 1:].max(), 1)
    image = axes.imshow(
        table[:, 1:], aspect="auto", interpolation="nearest", vmin=0, vmax=max_knot_count
    )
    layer_starts = [i for i, name in enumerate(neuron_names) if name.endswith("/000")]
    axes.vlines(np.array(layer_starts[1:]) - 0.5, -0.5, len(rows) - 0.5, colors="white")
    labeled_layers = list(enumerate(layer_starts, 1))[:: -(-len(layer_starts) // 12)]
    axes.set_xticks(
        [start - 0.5 for _, start in labeled_layers],
        [str(layer_number) for layer_number, _ in labeled_layers],
    )
    ticks = np.unique(np.linspace(0, len(rows) - 1, 5).round().astype(int))
    axes.set_yticks(ticks, [f"{epoch:.0f}" for epoch in table[ticks, 0]])
    axes.set(xlabel="neurons, with a tick where each layer starts", ylabel="epoch")
    axes.set_title("Active knots of each neuron", y=1)
    colorbar_axes = figure.add_axes((0.9, 0.15, 0.025, 0.75))
    figure.colorbar(image, colorbar_axes, ticks=MaxNLocator(5, integer=True))
    return figure
