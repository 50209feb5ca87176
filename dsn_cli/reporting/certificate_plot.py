"""Plots the certified accuracy and the accuracy under attack against the radius."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dsn_cli.figures import BLUE, GRAY, ORANGE, save_figure
from dsn_cli.lipschitz.robustness.assessment import Robustness, compute_fraction_above

_LATEX_NORMS = {"l1": r"$\ell_1$", "l2": r"$\ell_2$", "linf": r"$\ell_\infty$"}


def write_certificate_plot(
    path: Path, robustness: Robustness, norm: str, marked_radii: list[float]
) -> None:
    """Save the figure of `create_certificate_figure` as the PNG file `path` and as PDF."""
    save_figure(create_certificate_figure(robustness, norm, marked_radii), path)


def create_certificate_figure(
    robustness: Robustness, norm: str, marked_radii: Sequence[float]
) -> Figure:
    """Return a figure of both accuracy curves, with markers at `marked_radii`.

    Both curves use only the attacked samples, since curves of different samples could cross.
    """
    certified_radii = robustness.certified_radii[robustness.attacked_rows]
    certified_end, attacked_end = (
        _estimate_curve_end(sample_radii.numpy())
        for sample_radii in (certified_radii, robustness.attack_radii)
    )
    max_radius = 1.05 * max(certified_end, attacked_end, *marked_radii) or 1.0
    # Use a log scale if the two curves fall at very different radii.
    is_log_scale = 0 < 20 * certified_end < max_radius
    radii = (
        np.geomspace(certified_end / 100, max_radius, 300)
        if is_log_scale
        else np.linspace(0, max_radius, 300)
    )
    figure = Figure(figsize=(5.4, 3.8), layout="constrained")
    axes = figure.subplots()
    curves = []
    for name, sample_radii, color in (
        ("under attack", robustness.attack_radii, ORANGE),
        ("certified", certified_radii, BLUE),
    ):
        curves.append([compute_fraction_above(sample_radii, radius) for radius in radii])
        axes.plot(radii, curves[-1], color=color, label=name)
        axes.plot(
            marked_radii,
            [compute_fraction_above(sample_radii, eps) for eps in marked_radii],
            "o",
            color=color,
            ms=4,
        )
    axes.fill_between(radii, curves[0], curves[1], color=GRAY, alpha=0.15, linewidth=0)
    axes.set(
        xscale="log" if is_log_scale else "linear", xlim=(radii[0], max_radius), ylim=(0, 1.02)
    )
    axes.set(xlabel=f"radius in {_LATEX_NORMS[norm]}, in the data's units", ylabel="accuracy")
    attacked_count, sample_count = len(certified_radii), len(robustness.certified_radii)
    samples_text = (
        f"on {attacked_count:,} of the {sample_count:,} samples"
        if attacked_count < sample_count
        else f"on {sample_count:,} samples"
    )
    axes.set_title(f"The true robust accuracy lies between the curves\n{samples_text}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def _estimate_curve_end(radii: np.ndarray) -> float:
    """Return the 95th percentile of the finite, positive `radii`, or 0 if there are none."""
    finite_radii = radii[np.isfinite(radii) & (radii > 0)]
    return float(np.quantile(finite_radii, 0.95)) if finite_radii.size else 0.0
