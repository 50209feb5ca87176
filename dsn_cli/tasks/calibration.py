"""Probability calibration that changes neither the logits nor the predicted class.

With the margins m_j = max(z) − z_j of the logits z, the calibrated probabilities are
softmax(−s_j·m_j), for one positive scale s_j per class. They are continuous in z, and the largest
is that of the largest logit. Equal scales are temperature scaling; unequal ones also correct the
base rates, which a margin loss distorts.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.optim.knots.probe import LossFunction

_MAX_LOGITS, _MAX_TEMPERATURE_LOGITS = 2**22, 2**18
_LOG_TEMPERATURE_DEVIATION = 0.3
_MAX_LOG_SCALE = 12.0


def calibrate_logits(logits: Tensor, scales: Sequence[float] | None) -> Tensor:
    """Return logits (rows, classes) whose softmax is calibrated; `logits` if `scales` is None."""
    if scales is None:
        return logits
    return (logits - logits.amax(1, keepdim=True)) * logits.new_tensor(scales)


def fit_logit_scales(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> list[float]:
    """Return each class's scale, fitted by maximum a posteriori to held-out rows.

    Args:
        logits: (rows, classes), in float64 and in random order.
        labels: (rows,) class indices.
        weights: (rows,) sample weights; only their ratios matter.

    The labels are smoothed by one pseudo-observation, so that a split without errors gives finite
    scales. A standard normal prior keeps each log scale near the mean of the log scales.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    class_count = logits.shape[1]
    row_count = min(len(labels), _MAX_LOGITS // class_count)
    margins = (logits.amax(1, keepdim=True) - logits)[:row_count].numpy()
    mean_margin = margins.mean() or 1.0
    targets = np.full_like(margins, 1 / (class_count * (row_count + 1)))
    targets[np.arange(row_count), labels[:row_count].numpy()] += row_count / (row_count + 1)
    row_weights = np.ones(row_count) if weights is None else weights[:row_count].cpu().numpy()
    row_weights = (row_weights / row_weights.mean())[:, None]
    targets *= row_weights

    def evaluate_objective(log_scales: NDArray) -> tuple[float, NDArray]:
        calibrated = -margins * (np.exp(log_scales) / mean_margin)
        log_probabilities = log_softmax(calibrated, axis=1)
        deviations = log_scales - log_scales.mean()
        objective = deviations @ deviations / 2 - (targets * log_probabilities).sum()
        residuals = row_weights * np.exp(log_probabilities) - targets
        gradient = deviations + (residuals * calibrated).sum(0)
        return objective / row_count, gradient / row_count

    bounds = [(-_MAX_LOG_SCALE, _MAX_LOG_SCALE)] * class_count
    result = minimize(evaluate_objective, np.zeros(class_count), jac=True, bounds=bounds)
    return (np.exp(result.x) / mean_margin).tolist()


def fit_inverse_temperature(logits: Tensor, targets: Tensor, loss: LossFunction) -> float:
    """Return the factor on held-out `logits`, (rows, classes), that minimizes `loss`.

    A normal prior on its logarithm keeps it near 1 for few rows, and finite if none is an error.
    """
    from scipy.optimize import minimize_scalar

    row_count = min(len(logits), _MAX_TEMPERATURE_LOGITS // logits.shape[1])
    logits, targets = logits[:row_count], targets[:row_count]

    def evaluate_objective(log_scale: float) -> float:
        prior = (log_scale / _LOG_TEMPERATURE_DEVIATION) ** 2 / 2
        return loss(math.exp(log_scale) * logits, targets).item() + prior / row_count

    result = minimize_scalar(evaluate_objective, bounds=(-3, 3), options={"xatol": 1e-3})
    return math.exp(result.x)
