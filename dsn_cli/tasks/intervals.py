"""Fits the residual model of conformal prediction intervals to held-out rows.

The scale σ is an additive spline model of the absolute residual with a log link (a robust gamma
regression). A row's score |residual|/σ uses a σ that was fitted without that row.
"""

import torch
from torch import Tensor

from dsn_cli.networks.residual_model import ResidualModel, compute_ramps

FOLD_COUNT = 5
MAX_CALIBRATION_ROWS = 2**15
_MAX_FIT_VALUES, _MIN_FIT_ROWS = 2**13, 2**10  # rows × targets, and rows
_PREDICTION_SEGMENTS, _INPUT_SEGMENTS, _MAX_INPUT_RAMPS = 12, 8, 256
_RIDGE_PENALTIES = (8.0, 32.0, 128.0, 1024.0, 32768.0)
_PREDICTION_PENALTY_FACTOR = 0.25
_ITERATION_COUNT = 8
_MAX_FITTED_SCORE = 5.0  # above it the loss is logarithmic, which bounds an outlier's influence
_STORED_QUANTILE_COUNT, _STORED_TAIL_COUNT = 1024, 256
# In-sample errors that are smaller than out-of-fold ones by more than this factor indicate
# memorized rows, for which the gain from averaging does not transfer to new rows.
_MAX_GAIN_EXTRAPOLATION = 1.5


def fit_residual_model(
    features: Tensor, residuals: Tensor, weights: Tensor, in_sample_errors: Tensor | None = None
) -> ResidualModel | None:
    """Return the model of `residuals`, or None if there are fewer than `FOLD_COUNT` rows.

    Args:
        features: (rows, features) as for `ResidualModel`. The rows are in random order.
        residuals: (rows, targets) in the targets' units.
        weights: (rows,) sample weights. A row is omitted if it has 0, or an infinite residual.
        in_sample_errors: (rows, 2, targets), if `residuals` are those of single ensemble members.
            For the other members, which trained on the row: the mean of their absolute residuals,
            and the absolute residual of their average.
    """
    is_used = (weights > 0) & residuals.isfinite().all(1)
    features, errors, weights = features[is_used], residuals[is_used].abs(), weights[is_used]
    if len(errors) < FOLD_COUNT:
        return None
    target_count = errors.shape[1]
    fit_rows = slice(max(_MAX_FIT_VALUES // target_count, _MIN_FIT_ROWS))
    indices, breakpoints = _choose_ramps(features[fit_rows], target_count)
    ramps = compute_ramps(features[fit_rows], indices, breakpoints)
    penalty_factors = torch.where(indices < target_count, _PREDICTION_PENALTY_FACTOR, 1.0)
    coefficients, fitted_scales = _cross_fit_scales(
        ramps, errors[fit_rows], weights[fit_rows], penalty_factors.double()
    )
    empty = errors.new_empty(0)
    scales = ResidualModel(indices, breakpoints, coefficients, empty, empty).compute_scales(
        features
    )
    scales[fit_rows] = fitted_scales
    scores = errors / scales
    if in_sample_errors is not None:
        in_sample_scores = in_sample_errors[is_used] / scales[:, None]
        scores *= _estimate_averaging_factor(scores, in_sample_scores, weights)
    quantiles = _compute_conformal_quantiles(scores, weights)
    return ResidualModel(indices, breakpoints, coefficients, *quantiles)


def _estimate_averaging_factor(scores: Tensor, in_sample_scores: Tensor, weights: Tensor) -> Tensor:
    """Return the ratio (targets,) of an ensemble's error on new rows to that of one member.

    Averaging removes the members' variance from the squared error. Training on a row shrinks that
    variance and the residuals alike, so the removed fraction is measured in sample.

    Args:
        scores: (rows, targets) out-of-fold scores.
        in_sample_scores: (rows, 2, targets) the scores of the members, and of their average.
        weights: (rows,) sample weights.
    """
    all_scores = torch.cat([scores[:, None], in_sample_scores], 1).clamp_max(_MAX_FITTED_SCORE)
    out_of_fold, member, average = torch.tensordot(weights, all_scores, 1)
    reference = member.maximum(out_of_fold / _MAX_GAIN_EXTRAPOLATION)
    removed_fraction = (member.square() - average.square()) / reference.square()
    return (1 - removed_fraction.nan_to_num(0).clamp_min(0)).sqrt()


def _choose_ramps(features: Tensor, target_count: int) -> tuple[Tensor, Tensor]:
    """Return the `indices` and `breakpoints` of ramps between the quantiles of each feature.

    The choice does not depend on the residuals. A wide table gets fewer ramps for each input, and
    beyond `_MAX_INPUT_RAMPS` only those with the largest variance.
    """
    sorted_values = features[:_MIN_FIT_ROWS].sort(0).values

    def create_ramps(feature_indices: Tensor, segment_count: int) -> tuple[Tensor, Tensor]:
        ranks = torch.linspace(0, len(sorted_values) - 1, segment_count + 1).round().long()
        quantiles = sorted_values[ranks][:, feature_indices]
        breakpoints = torch.stack([quantiles[:-1], quantiles[1:]])
        is_distinct = breakpoints[0] < breakpoints[1]
        return feature_indices.expand_as(is_distinct)[is_distinct], breakpoints[:, is_distinct]

    prediction_indices, input_indices = torch.arange(features.shape[1]).tensor_split([target_count])
    numeric_count = int(((sorted_values.diff(dim=0) > 0).sum(0) > 1)[input_indices].sum())
    segment_count = min(max(_MAX_INPUT_RAMPS // (2 * numeric_count or 1), 1), _INPUT_SEGMENTS)
    parts = []
    for indices, breakpoints in (
        create_ramps(prediction_indices, _PREDICTION_SEGMENTS),
        create_ramps(input_indices, segment_count),
    ):
        ramps = compute_ramps(sorted_values, indices, breakpoints)
        variances = (ramps - ramps.mean(0)).square().mean(0)
        selected = variances.argsort(descending=True, stable=True)[:_MAX_INPUT_RAMPS]
        parts.append((indices[selected], breakpoints[:, selected]))
    indices, breakpoints = (torch.cat(tensors, -1) for tensors in zip(*parts, strict=True))
    return indices, breakpoints


def _cross_fit_scales(
    ramps: Tensor, errors: Tensor, weights: Tensor, penalty_factors: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit log σ for each fold and ridge penalty by Fisher scoring, and keep the best penalty.

    Args:
        ramps: (rows, ramps) the basis functions.
        errors: (rows, targets) absolute residuals.
        weights: (rows,) positive sample weights.
        penalty_factors: (ramps,) multiplies the ridge penalty of each coefficient.

    Returns:
        The mean of the folds' coefficients (1 + ramps, targets), and the out-of-fold σ (rows,
        targets).
    """
    design = torch.cat([ramps.new_ones(len(ramps), 1), ramps], 1)
    # The weights sum to the effective row count, so that the penalties keep their meaning.
    weights = weights * weights.sum() / weights.square().sum()
    rows = torch.arange(len(design))
    folds = rows % FOLD_COUNT
    fold_weights = weights * (folds != torch.arange(FOLD_COUNT)[:, None])  # (folds, rows)
    grams = torch.stack(
        [
            (design[fold::FOLD_COUNT].T * weights[fold::FOLD_COUNT]) @ design[fold::FOLD_COUNT]
            for fold in range(FOLD_COUNT)
        ]
    )
    penalties = torch.outer(design.new_tensor(_RIDGE_PENALTIES), penalty_factors)
    penalties = torch.nn.functional.pad(penalties, (1, 0), value=1e-6)[:, None]
    factors = torch.linalg.cholesky(grams.sum(0) - grams + penalties.diag_embed())

    def fit_target(values: Tensor) -> tuple[Tensor, Tensor]:
        unit = values.quantile(0.75).item() or values.mean().item() or 1.0
        values = (values / unit).clamp_min(1e-3)
        coefficients = design.new_zeros(len(penalties), FOLD_COUNT, design.shape[1])
        for _ in range(_ITERATION_COUNT):
            scores = (coefficients @ design.T).neg_().exp_().mul_(values)
            ascent = scores.clamp_max_(_MAX_FITTED_SCORE).sub_(1).mul_(fold_weights) @ design
            ascent -= penalties * coefficients
            coefficients += torch.cholesky_solve(ascent[..., None], factors)[..., 0]
        log_scales = (coefficients @ design.T)[:, folds, rows]  # (penalties, rows)
        scores = values / log_scales.exp()
        clipped = scores.clamp_max(_MAX_FITTED_SCORE)
        losses = log_scales + clipped + _MAX_FITTED_SCORE * (scores / clipped).log()
        best = (losses @ weights).argmin()
        mean_coefficients = coefficients[best].mean(0)
        mean_coefficients[0] += design.new_tensor(unit).log()
        return mean_coefficients, log_scales[best].exp() * unit

    results = zip(*map(fit_target, errors.T), strict=True)
    coefficients, scales = (torch.stack(tensors, 1) for tensors in results)
    return coefficients, scales


def _compute_conformal_quantiles(scores: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return order statistics of `scores` (rows, targets) and their coverage, as (targets, count).

    The k-th of n unweighted scores has the coverage k/(n + 1). With weights, the new row counts
    with the expected weight of a row that is drawn in proportion to its weight.
    """
    sorted_scores, order = scores.T.sort(stable=True)
    total = weights.sum()
    levels = weights[order].cumsum(1) / (total + weights.square().sum() / total)
    ranks = torch.linspace(0, len(scores) - 1, _STORED_QUANTILE_COUNT).round().long()
    ranks = torch.cat([ranks, torch.arange(len(scores))[-_STORED_TAIL_COUNT:]]).unique()
    return sorted_scores[:, ranks], levels[:, ranks]
