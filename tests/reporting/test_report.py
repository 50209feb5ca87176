"""Tests of `dsn report` on sweep directories with fixed metrics."""

import csv
import itertools
import re

import numpy as np
import pytest
from matplotlib.text import Text

from dsn_cli.cli.main import main
from dsn_cli.reporting import sweep_plots
from dsn_cli.reporting.latex_table import format_latex_table
from dsn_cli.reporting.pareto_plot import create_pareto_figure, find_pareto_front
from dsn_cli.reporting.sweep_series import compute_error_bars
from dsn_cli.reporting.sweep_table import (
    DATA_KEYS,
    RunResult,
    group_by_setting,
    read_runs,
    select_best_settings,
)
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.plan import make_plan


def write_sweep(path, jobs):
    """Write a sweep whose `jobs` are (swept values, validation accuracy, test accuracy).

    Instead of a validation accuracy, None marks a failed job and a dict gives all its metrics.
    """
    SweepDirectory(path).initialize_record(
        {"jobs": {str(index): job[0] for index, job in enumerate(jobs)}}
    )
    for number, (_, val, test) in enumerate(jobs):
        run = RunDirectory(path / str(number))
        if val is None:
            run.write_summary("failed", {"accuracy/val": 1.0}, error="=out of memory")
            continue
        if isinstance(val, dict):
            run.write_summary("finished", val)
            continue
        accuracies = {"train": 1.0, "val": val, "test": test}
        metrics = {f"accuracy/{split}": value for split, value in accuracies.items()}
        metrics |= {f"loss/{split}": 1 - value for split, value in accuracies.items()}
        metrics |= {
            "knots/mean": 1e-12,
            "lipschitz/upper": 1.0 + number,
            "lipschitz/theorem1": 50.0,
        }
        run.write_summary("finished", metrics)


@pytest.fixture
def run_report(tmp_path):
    def write_and_report(jobs):
        write_sweep(tmp_path / "sweep", jobs)
        assert main(["report", str(tmp_path / "sweep"), "--out", str(tmp_path / "out")]) == 0
        return tmp_path / "out"

    return write_and_report


@pytest.mark.slow
def test_table_shows_means_best_setting_and_failures(run_report, capsys):
    def create_job(lam, mu, seed, val, test):
        return {"reg.lambda": lam, "reg.mu": mu, "seed": seed}, val, test

    output_directory = run_report([
        create_job(0.0, 0.1, 0, 0.90, 0.99), create_job(0.0, 0.1, 1, 0.92, 0.99),
        create_job(0.1, 0.1, 0, 0.93, 0.50), create_job(0.1, 0.1, 1, 0.97, 0.60),
        create_job(0.1, 1.0, 0, 0.80, 0.70), create_job(0.1, 1.0, 1, None, None),
    ])  # fmt: skip
    output, markdown = capsys.readouterr().out, (output_directory / "table.md").read_text("utf-8")
    assert "| 0.1 | 0.1 | 2 | 95.00 ± 2.83 | 55.00 ± 7.07 |" in markdown
    assert "| 0.1 | 1 | 1 of 2 | 80.00 | 70.00 |" in markdown
    assert r"95.00 $\pm$ 2.83" in (output_directory / "table.tex").read_text("utf-8")
    assert "Best on validation data: reg.lambda=0.1 reg.mu=0.1" in output
    for text in (output, markdown):
        assert "job 5 (reg.lambda=0.1 reg.mu=1 seed=1) failed" in text
    rows = list(csv.DictReader((output_directory / "runs.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["finished"] * 5 + ["failed"]
    assert (rows[0]["knots/mean"], rows[5]["error"]) == ("1e-12", "'=out of memory")
    for name in ("lambda", "mu", "heatmap", "pareto"):
        assert (output_directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (output_directory / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_user_text_is_escaped(run_report):
    output_directory = run_report(
        [({"data.exclude": text}, 0.9, 0.9) for text in (r"$\bad_{x$|<b>&%", "=1+1")]
    )
    assert r"\$\\bad\_{x\$\|\<b\>\&%" in (output_directory / "table.md").read_text("utf-8")
    assert r"\$\textbackslash{}bad\_\{x\$" in (output_directory / "table.tex").read_text("utf-8")
    assert ",'=1+1," in (output_directory / "runs.csv").read_text()


def test_table_is_written_without_finished_jobs(run_report):
    assert "0 of 1" in (run_report([({"reg.mu": 1.0}, None, None)]) / "table.md").read_text("utf-8")


def create_metrics(prefix, value, **extra_metrics):
    """Return metrics without knots or bounds, as a custom network logs them."""
    splits = ("train", "val", "test")
    return {key + split: value for key in ("loss/", prefix) for split in splits} | extra_metrics


def list_figure_names(output_directory):
    return {path.stem for path in output_directory.glob("*.pdf")}


@pytest.mark.slow
def test_best_setting_and_pareto_front_are_per_dataset(tmp_path, capsys):
    accuracies = {"circle": 0.99, "s_shape": 0.8, "[circle,mu_sweep]": 0.9}
    write_sweep(tmp_path, [({"experiment": name}, val, val) for name, val in accuracies.items()])
    for number, name in enumerate(["circle", "s_shape", "circle"]):
        config = make_plan([f"experiment={name}"], False).jobs[0].config
        RunDirectory(tmp_path / str(number)).write_config(config)
    assert main(["report", str(tmp_path)]) == 0
    best_labels = re.findall(r"Best on validation data: experiment=(.*)", capsys.readouterr().out)
    assert best_labels == ["circle", "s_shape"]
    assert list_figure_names(tmp_path / "report") == {"pareto_circle", "pareto_s_shape"}


def test_best_psnr_is_selected_per_noise_level(run_report, capsys):
    psnr = {(0.1, 0.001): 28.0, (0.1, 0.01): 28.125, (0.2, 0.001): 25.0, (0.2, 0.01): 24.0}
    output_directory = run_report([
        ({"data.noise": noise, "train.lr": lr}, create_metrics("psnr/", value), None)
        for (noise, lr), value in psnr.items()
    ])  # fmt: skip
    best_labels = re.findall(r"Best on validation data: (.*)", capsys.readouterr().out)
    assert best_labels == ["data.noise=0.1 train.lr=0.01", "data.noise=0.2 train.lr=0.001"]
    assert "| 0.1 | 0.01 | 1 | 28.12 | 28.12 |" in (output_directory / "table.md").read_text(
        "utf-8"
    )
    assert list_figure_names(output_directory) == {"train_lr_1", "train_lr_2"}


def test_folds_are_averaged_and_secondary_scores_shown(run_report):
    folds = [
        create_metrics("error/rmse_", rmse, **{"r2/test": r2}) for rmse, r2 in ((1, -1.0), (3, 0.5))
    ]
    output_directory = run_report(
        [({"data.fold": fold}, metrics, None) for fold, metrics in enumerate(folds)]
    )
    header, _, row = (output_directory / "table.md").read_text("utf-8").splitlines()[:3]
    assert header == "| n | val. RMSE | test RMSE | test R² | best |"
    assert row == r"| 2 | 2.00 ± 1.41 | 2.00 ± 1.41 | -0.250 ± 1.061 | \* |"
    assert "²" not in (output_directory / "table.tex").read_text("utf-8")


def test_secondary_classification_scores_are_shown(run_report):
    metrics = create_metrics(
        "accuracy/", 0.9, **{"balanced_accuracy/test": 0.75, "auc/test": 0.8125}
    )
    table = (run_report([({"seed": 0}, metrics, None)]) / "table.md").read_text("utf-8")
    assert "| test bal. acc. % | test AUC |" in table
    assert "| 75.00 | 0.812 |" in table


@pytest.mark.slow
def test_figures_combine_runs_with_and_without_bounds(run_report):
    metrics = create_metrics("accuracy/", 0.9)
    bound_metrics = {"lipschitz/upper": 2.0, "lipschitz/theorem1_log10": 1.0}
    output_directory = run_report([
        ({"reg.lambda": lam, "reg.mu": 0.0, "lipschitz.max": constant}, metrics | bounds, None)
        for lam, constant, bounds in ((0.1, None, {}), (0.1, 1, bound_metrics), (1.0, 2, {}))
    ])  # fmt: skip
    assert list_figure_names(output_directory) == {"lambda", "lipschitz_max", "heatmap", "pareto"}


def test_error_bars_are_clipped_to_valid_range(tmp_path):
    write_sweep(tmp_path, [({"seed": seed}, val, 0) for seed, val in enumerate([1.0, 1.0, 0.7])])
    mean, (lower_bar, upper_bar) = compute_error_bars(
        group_by_setting(read_runs(SweepDirectory(tmp_path))), "accuracy/val"
    )
    assert (*mean, *lower_bar, *upper_bar) == pytest.approx((90, 300**0.5, 10))


@pytest.mark.parametrize("seed", range(5))
def test_pareto_front_equals_non_dominated_points(seed):
    points = np.random.default_rng(seed).random((30, 2))
    non_dominated = {i for i, point in enumerate(points) if not (points < point).all(1).any()}
    assert set(find_pareto_front(*points.T)) == non_dominated


def test_pareto_front_ignores_rounding_errors():
    errors = np.array([-0.9, -0.9 - 1e-9, -0.91])
    assert find_pareto_front(np.arange(3.0), errors) == [0, 2]


def create_settings(jobs):
    """Return the settings of finished `jobs`, which are (swept values, metrics)."""
    return group_by_setting([
        RunResult(str(index), "finished", "", values, metrics, dict.fromkeys(DATA_KEYS))
        for index, (values, metrics) in enumerate(jobs)
    ])  # fmt: skip


@pytest.mark.parametrize(
    ("changes", "expected_index"),
    [
        ({"knots/total": 10, "lipschitz/upper": 9.0}, 1),
        ({"lipschitz/upper": 4.0}, 1),
        ({"knots/total": 10, "accuracy/val": float(np.float32(0.9))}, 1),
        ({"knots/total": 10, "accuracy/val": 0.899}, 0),
        ({"knots/total": 40, "knots/mean": 1.0, "lipschitz/upper": 4.0}, 0),
        ({}, 0),
    ],
)
def test_tie_in_validation_score_prefers_simpler_model(changes, expected_index):
    structure = {"knots/total": 30, "knots/mean": 3.0, "lipschitz/upper": 5.0}
    metrics = create_metrics("accuracy/", 0.9, **structure)
    settings = create_settings(
        [({"reg.lambda": 0.0}, metrics), ({"reg.lambda": 1.0}, metrics | {"loss/val": 2} | changes)]
    )
    assert select_best_settings(settings) == [settings[expected_index]]


def create_grid_settings():
    """Return a λ × μ grid over two seeds, whose settings have nearly equal results."""
    structure = {"knots/mean": 1.5, "lipschitz/theorem1": 2.5e7, "auc/test": 0.5}
    return create_settings(
        (
            {"reg.lambda": lam, "reg.mu": mu, "seed": seed},
            create_metrics("accuracy/", 0.8 + 0.1 * seed + mu / 1000, **structure)
            | {"lipschitz/upper": 3 + mu + 100 * (lam == 1)},
        )
        for lam, mu, seed in itertools.product((1e-5, 1.0), (0.0, 2.5e-4, 0.1), range(2))
    )


def test_latex_table_has_main_columns_with_readable_headings():
    lines = format_latex_table(create_grid_settings(), ["a\nb"]).splitlines()
    assert "over 2 seeds or folds" in lines[1] and lines[2] == "% a b"
    upper_header, lower_header, *rows = (line for line in lines if line.endswith(r"\\"))
    assert re.findall(r"}{([A-Z][^}]*)}", upper_header) == [
        r"Accuracy (\%)", "Knots", "Lipschitz upper bound"
    ]  # fmt: skip
    assert lower_header.split(" & ") == [
        r"$\lambda$", r"$\mu$", "validation", "test", "per neuron", "Theorem 1", r"tightest \\"
    ]  # fmt: skip
    assert rows[1].startswith(r"$10^{-5}$ & $2.5{\cdot}10^{-4}$ & 85.00 $\pm$ 7.07 &")
    assert r"$2.50{\cdot}10^{7}$ $\pm$ 0 &" in rows[1]
    assert [index for index, row in enumerate(rows) if r"\bfseries" in row] == [2]


def test_latex_caption_mentions_no_absent_deviation_or_bold_row():
    settings = create_settings([({"reg.mu": 0.0}, {"accuracy/train": 1.0, "accuracy/test": 0.9})])
    assert format_latex_table(settings, []).splitlines()[1] == (
        r"% One run per setting. Norm of the bounds: $\ell_1$, scaled data."
    )


@pytest.fixture
def figures(monkeypatch):
    """The figures of `write_sweep_plots` by file stem, which are collected instead of saved."""
    figures = {}
    monkeypatch.setattr(
        sweep_plots, "save_figure", lambda figure, path, **_: figures.update({path.stem: figure})
    )
    return figures


@pytest.mark.parametrize(
    ("values", "expected_labels"),
    [
        ((0, 1e-3), ["0.0000", "0.0005", "0.0010"]),
        ((1, 2), ["1", "2"]),
        ((16, 256), ["30", "100", "300"]),
        ((2e-4, 5e-3), ["0.0003", "0.001", "0.003"]),
        ((1e-4, 1e-3), ["10⁻⁴", "10⁻³"]),
    ],
)
def test_x_axis_has_readable_ticks(tmp_path, figures, values, expected_labels):
    settings = create_settings(
        ({"key": value}, create_metrics("accuracy/", 0.9)) for value in values
    )
    sweep_plots.write_sweep_plots(settings, tmp_path)
    axes = figures["key"].axes[0]
    lower, upper = axes.get_xlim()
    labels = [
        label for label in axes.get_xticklabels() if lower <= label.get_position()[0] <= upper
    ]
    assert [label.get_text() for label in labels] == expected_labels


def test_error_bars_of_series_do_not_overlap(tmp_path, figures):
    sweep_plots.write_sweep_plots(create_grid_settings(), tmp_path)
    score_axes, *_, bound_axes = figures["lambda"].axes
    positions = sorted(
        bars.get_transform().transform(segment)[0, 0]
        for bars in score_axes.collections
        for segment in bars.get_segments()
    )
    assert len(positions) == 6 and np.diff(positions).min() > 3  # pixels
    legend_labels = [text.get_text() for text in bound_axes.get_legend().get_texts()]
    assert legend_labels == ["tightest upper bound", "Theorem 1 upper bound"]


def test_pareto_labels_of_coincident_points_do_not_overlap():
    figure = create_pareto_figure(create_grid_settings())
    figure.draw_without_rendering()
    for axes in figure.axes:
        boxes = [Text.get_window_extent(label) for label in axes.texts]
        assert len(boxes) == 6
        assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_denoiser_bounds_are_labeled_with_their_norm():
    settings = create_settings([({}, create_metrics("psnr/", 30.0, **{"lipschitz/upper": 1.0}))])
    assert create_pareto_figure(settings).axes[0].get_xlabel().endswith("(ℓ2)")
    assert r"$\ell_2$." in format_latex_table(settings, [])
