"""The plots of a denoiser: example images, filters and splines."""

import itertools
from pathlib import Path

import torch
from matplotlib.figure import Figure

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset
from dsn_cli.figures import BLUE, ORANGE
from dsn_cli.splines.module import Spline
from dsn_cli.splines.shrinkage.block import Denoiser
from dsn_cli.tasks.denoising.patches import ImageSplit
from dsn_cli.tasks.denoising.task import Denoising
from dsn_cli.tasks.scores import PSNR

_MAX_IMAGES, _CROP_SIZE, _MAX_BLOCKS, _MAX_FILTERS = 3, 256, 16, 16
_INPUT_LIMIT = 4  # the plotted range of a spline's input; the knots start at ±1


def create_figures(
    task: Denoising, dataset: Dataset, config: Config, directory: Path
) -> dict[str, Figure]:
    """Return the figures by file stem. `config` and `directory` are unused."""
    assert isinstance(task.network.body, Denoiser)
    figures = {
        "denoised": _plot_examples(task, dataset),
        "filters": _plot_filters(task.network.body),
    }
    blocks = itertools.islice(task.network.body, _MAX_BLOCKS)
    if splines := [b.activation for b in blocks if isinstance(b.activation, Spline)]:
        figures["splines"] = _plot_spline_residuals(splines)
    return figures


def _plot_examples(task: Denoising, dataset: Dataset) -> Figure:
    """Plot the noisy, denoised and clean version of the first images of a split.

    Each row is displayed in its clean crop's range, since 16-bit images often use little of theirs.
    """
    name = next(name for name in ("val", "test", "train") if name in dataset.splits)
    split = dataset.splits[name]
    assert isinstance(split, ImageSplit)
    images = list(itertools.islice(task.iterate_full_images(split.images, 2**30), _MAX_IMAGES))
    figure = Figure(figsize=(8.4, 3 * len(images) + 0.3), layout="constrained")
    for row, image in zip(figure.subplots(len(images), 3, squeeze=False), images, strict=True):
        versions = {"noisy": image.inputs, "denoised": task.compute_outputs(image.inputs).float()}
        titles = [
            f"{label}, {PSNR.format_value(task.compute_scores(values, image.targets)[PSNR])}"
            for label, values in versions.items()
        ]
        top, left = (max(n - _CROP_SIZE, 0) // 2 for n in image.inputs.shape[2:])
        crop = (0, slice(None), slice(top, top + _CROP_SIZE), slice(left, left + _CROP_SIZE))
        low, high = image.targets[crop].aminmax()
        panels = zip([*titles, f"clean ({name})"], [*versions.values(), image.targets], strict=True)
        for axes, (title, values) in zip(row, panels, strict=True):
            pixels = (values[crop] - low) / (high - low).clamp_min(1)  # values are in noise levels
            axes.imshow(pixels.clamp(0, 1).permute(1, 2, 0).numpy(), "gray", vmin=0, vmax=1)
            axes.set_title(title)
            axes.set_axis_off()
    return figure


@torch.no_grad()
def _plot_filters(denoiser: Denoiser) -> Figure:
    """Plot a mosaic with a column for each block. Each filter is scaled by its largest tap."""
    blocks = itertools.islice(denoiser, _MAX_BLOCKS)
    taps = torch.stack([block.bank.weight[:_MAX_FILTERS] for block in blocks])
    taps = 0.5 + taps / (2 * taps.abs().amax((2, 3, 4), keepdim=True).clamp_min(1e-30))
    block_count, filter_count = taps.shape[:2]
    mosaic = torch.nn.functional.pad(taps, (1, 1, 1, 1), value=1).permute(1, 3, 0, 4, 2)
    figure = Figure(
        figsize=(max(0.7 * block_count, 3.6) + 0.8, 0.7 * filter_count + 0.9), layout="constrained"
    )
    axes = figure.subplots()
    image_options: dict = {
        "interpolation": "nearest",
        "extent": (0.5, block_count + 0.5, filter_count - 0.5, -0.5),
    }
    axes.imshow(mosaic.flatten(2, 3).flatten(0, 1).numpy(), "gray", vmin=0, vmax=1, **image_options)
    axes.set(
        xticks=range(1, block_count + 1),
        yticks=range(filter_count),
        xlabel="block",
        ylabel="neuron",
    )
    axes.set_title("The filters, without their mirrored and transposed copies")
    axes.spines[:].set_visible(False)
    return figure


@torch.no_grad()
def _plot_spline_residuals(splines: list[Spline]) -> Figure:
    """Plot u − ρ(u) near the knots, because ρ resembles the identity over its full range."""
    grid_columns, grid_rows = min(len(splines), 4), -(-len(splines) // 4)
    figure = Figure(
        figsize=(max(2.6 * grid_columns, 5.5), 2.2 * grid_rows + 0.7), layout="constrained"
    )
    grid = figure.subplots(grid_rows, grid_columns, sharex=True, sharey=True, squeeze=False).ravel()
    for number, (axes, spline) in enumerate(zip(grid, splines, strict=False), 1):
        _, _, a, tau = (coefficient.t() for coefficient in spline.coefficients())
        u = torch.linspace(-_INPUT_LIMIT, _INPUT_LIMIT, 200)[:, None].expand(
            -1, spline.num_features
        )
        is_visible = (a != 0) & (tau.abs() < _INPUT_LIMIT)
        axes.plot(u.numpy(), (u - spline(u)).numpy(), color=BLUE, linewidth=0.8)
        axes.plot(
            tau[is_visible].numpy(), (tau - spline(tau))[is_visible].numpy(), ".", color=ORANGE
        )
        axes.set_title(f"block {number}")
    for axes in grid[len(splines) :]:
        axes.set_axis_off()
    figure.suptitle("The residual u − ρ(u) of each spline, with its knots")
    figure.supxlabel("a filter's response u", size=9)
    return figure
