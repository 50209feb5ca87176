"""The metric names and display formats of the scores. Importing this does not load torch."""

from collections.abc import Container
from typing import NamedTuple


class Score(NamedTuple):
    """A quality measure that is logged for each split."""

    prefix: str  # the metric name without the split name
    label: str
    higher_is_better: bool
    is_fraction: bool = False  # logged from 0 to 1, and displayed as a percentage
    unit: str = ""

    def get_key(self, split: str) -> str:
        """Return the metric name for `split`, such as `accuracy/val`."""
        return self.prefix + split

    def format_label(self) -> str:
        """Return the label with the displayed unit, such as "accuracy (%)"."""
        unit = "%" if self.is_fraction else self.unit
        return f"{self.label} ({unit})" if unit else self.label

    def format_value(self, value: float) -> str:
        """Format `value` as a percentage, or with its unit."""
        return f"{value:.2%}" if self.is_fraction else f"{value:.4g} {self.unit}".rstrip()


ACCURACY = Score("accuracy/", "accuracy", True, is_fraction=True)
CERTIFIED = Score("certified_accuracy/", "certified accuracy", True, is_fraction=True)
WASSERSTEIN = Score("wasserstein/", "Wasserstein-1", True)
WASSERSTEIN_ERROR = Score("wasserstein_se/", "standard error", False)
RMSE = Score("error/rmse_", "RMSE", False)
POISSON_DEVIANCE = Score("poisson_deviance/", "Poisson deviance", False)
PSNR = Score("psnr/", "PSNR", True, unit="dB")
NOISY_PSNR = Score("noisy_psnr/", "noisy input's PSNR", True, unit="dB")
BALANCED_ACCURACY = Score("balanced_accuracy/", "balanced accuracy", True, is_fraction=True)
AUC = Score("auc/", "AUC", True)
R2 = Score("r2/", "R²", True)
# The scores that are logged in every epoch, each with the name of its task.
MAIN_SCORES = {
    CERTIFIED: "classification",
    ACCURACY: "classification",
    POISSON_DEVIANCE: "poisson",
    RMSE: "regression",
    PSNR: "denoising",
    WASSERSTEIN: "wasserstein",
}
SCORES = (*MAIN_SCORES, NOISY_PSNR, WASSERSTEIN_ERROR, BALANCED_ACCURACY, AUC, R2)


def get_main_score(metrics: Container[str]) -> Score:
    """Return the first of `MAIN_SCORES` in `metrics`, by which runs are compared."""
    return next(score for score in MAIN_SCORES if score.get_key("train") in metrics)
