"""Synthetic rows that stand for a table's training data in explanations.

The rows are stored with the model, so none of them is a training row. Each column is a stratified
sample of its marginal distribution: a category has its training frequency, and a number is the mean
of a quantile bin. A Gaussian copula combines the columns, so that they keep their correlations.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.data.splits import Split
from dsn_cli.networks.table_schema import Column

_MAX_BACKGROUND_ROWS = 32
_MIN_BIN_ROWS = 4  # the training rows for each background row
_MAX_SAMPLE_VALUES, _SAMPLE_ROW_LIMITS = 2**20, (2**10, 2**13)
_CANDIDATE_COUNT, _MAX_PREDICTED_ROWS = 16, 2**12


def create_background(
    train: Split, columns: Sequence[Column], predict: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return scaled synthetic inputs (rows, inputs), as CPU float32.

    Of several draws from the copula, it is the one with the mean prediction nearest to `train`'s.

    Args:
        train: the training rows, in random order.
        columns: the table's source columns.
        predict: maps scaled inputs on the device of `train` to CPU float64 (rows, outputs).
    """
    weights = torch.ones(len(train)) if train.weights is None else train.weights.cpu()
    sample_size = np.clip(_MAX_SAMPLE_VALUES // train.inputs.shape[1], *_SAMPLE_ROW_LIMITS)
    rows = weights.nonzero()[:sample_size, 0]
    inputs, weights = train.inputs[rows], weights[rows].double()
    weights /= weights.sum()
    row_count = max(min(_MAX_BACKGROUND_ROWS, len(rows) // _MIN_BIN_ROWS), 1)
    candidates = _draw_candidates(
        inputs.cpu().double().numpy(), weights.numpy(), columns, row_count
    )
    predictions, weights = predict(inputs[:_MAX_PREDICTED_ROWS]), weights[:_MAX_PREDICTED_ROWS]
    weights = weights / weights.sum()
    mean = weights @ predictions
    variances = (weights @ (predictions - mean).square()).clamp_min(1e-300)
    candidate_predictions = predict(candidates.flatten(0, 1).to(inputs))
    errors = candidate_predictions.unflatten(0, candidates.shape[:2]).mean(1) - mean
    return candidates[(errors.square() / variances).sum(1).argmin()].clone()


def _draw_candidates(
    inputs: NDArray, weights: NDArray, columns: Sequence[Column], row_count: int
) -> Tensor:
    """Return (candidates, `row_count`, inputs) for scaled `inputs` and `weights` that sum to 1."""
    from scipy.stats import rankdata

    is_numeric = np.concatenate([column.get_numeric_mask() for column in columns])
    features = inputs.copy()
    features[:, is_numeric] = rankdata(inputs[:, is_numeric], axis=0)
    features -= weights @ features
    features /= np.sqrt(weights @ np.square(features)).clip(1e-6)
    # Gaussian combinations of the rows have the features' covariance.
    noise = np.random.default_rng(0).standard_normal((_CANDIDATE_COUNT, row_count, len(inputs)))
    latent = np.tensordot(noise * np.sqrt(weights), features, 1)
    candidates = np.zeros_like(latent)  # 0 is the scaled value of an empty cell
    for column in columns:
        indices = np.arange(column.inputs.start, column.inputs.stop)
        if len(flags := indices[~is_numeric[indices]]):
            rows = _assign_categories(features[:, flags], weights, latent[..., flags])
            candidates[..., flags] = inputs[:, flags][rows]
        is_filled = np.ones(len(inputs), bool)
        is_candidate_filled = np.ones(latent.shape[:2], bool)
        if column.has_indicator:
            indicator = inputs[:, indices[-1]]
            is_filled = indicator == indicator.min()
            is_candidate_filled = candidates[..., indices[-1]] == indicator.min()
        if filled_count := is_candidate_filled[0].sum():
            for index in indices[is_numeric[indices]]:
                means = _compute_bin_means(
                    inputs[is_filled, index], weights[is_filled], filled_count
                )
                order = np.where(is_candidate_filled, latent[..., index], np.inf).argsort(1)
                np.put_along_axis(candidates[..., index], order[:, :filled_count], means, 1)
    return torch.from_numpy(candidates).float()


def _assign_categories(features: NDArray, weights: NDArray, latent: NDArray) -> NDArray:
    """Return (candidates, rows) indices of training rows that have each synthetic row's category.

    Args:
        features: (training rows, flags) the standardized 0/1 inputs of one column.
        weights: (training rows,) with a sum of 1.
        latent: (candidates, rows, flags) the copula's values for those inputs.
    """
    from scipy.optimize import linear_sum_assignment

    order, row_count = np.lexsort(features.T), latent.shape[1]
    quantiles = (np.arange(row_count) + 0.5) / row_count
    rows = order[weights[order].cumsum().searchsorted(quantiles)]
    affinities = latent @ features[rows].T
    return rows[[linear_sum_assignment(matrix, maximize=True)[1] for matrix in affinities]]


def _compute_bin_means(values: NDArray, weights: NDArray, bin_count: int) -> NDArray:
    """Return the weighted means of `values` in `bin_count` quantile bins, in ascending order."""
    order = values.argsort(kind="stable")
    values, weights = values[order], weights[order] / weights.sum()
    cumulative_weights, edges = weights.cumsum(), np.linspace(0, 1, bin_count + 1)
    # Summing from the median outward keeps an outlier's rounding error out of the other bins.
    middle, terms = len(values) // 2, weights * values
    integral = np.r_[-terms[:middle][::-1].cumsum()[::-1], 0, terms[middle:].cumsum()]
    means = np.diff(np.interp(edges, np.r_[0, cumulative_weights], integral)) * bin_count
    edge_values = values[cumulative_weights[:-1].searchsorted(edges)]
    return means.clip(edge_values[:-1], edge_values[1:])  # exact in a bin of equal values
