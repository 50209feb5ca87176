"""Tests of the terminal's progress bar."""

from types import SimpleNamespace

from rich.progress import Progress

from dsn_cli.config import Config
from dsn_cli.reporting.progress import _ProgressBarCallback


def test_progress_bar_shows_validation_score_with_three_metrics_per_split():
    metrics = {
        "loss/train": 0.5,
        "psnr/train": 31.0,
        "noisy_psnr/train": 20.0,
        "loss/val": 0.6,
        "psnr/val": 30.0,
        "noisy_psnr/val": 20.0,
        "knots/mean": 2.0,
    }
    bar = Progress(disable=True)
    trainer = SimpleNamespace(step=1, total_steps=2, config=Config(train={"epochs": 2}))
    _ProgressBarCallback(bar).on_step_end(trainer, SimpleNamespace(metrics=metrics))
    assert bar.tasks[0].fields["scores"] == "loss 0.5  val. PSNR 30"
