"""The coverage and the width of conformal prediction intervals."""

import math

import numpy as np
import pytest
import torch

from dsn_cli.tasks.intervals import fit_residual_model


def sample_rows(row_count, seed, input_count=3):
    """Return features (a prediction, then inputs), normal residuals and their true scales."""
    generator = torch.Generator().manual_seed(seed)
    features = torch.rand(row_count, 1 + input_count, generator=generator).double()
    scales = (2 * features[:, :1] + 3 * (features[:, 1:2] - 0.5).abs()).exp()
    return features, scales * torch.randn(row_count, 1, generator=generator), scales


def fit_unweighted(features, residuals):
    return fit_residual_model(features, residuals, torch.ones(len(features)).double())


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_half_widths_are_the_true_conditional_quantiles(unit):
    features, residuals, _ = sample_rows(12_000, seed=0)
    model = fit_unweighted(features, residuals * unit)
    features, _, scales = sample_rows(2000, seed=1)
    for level, quantile in ((0.5, 0.6745), (0.9, 1.645), (0.99, 2.576)):
        ratios = model.compute_half_widths(features, level) / (quantile * scales * unit)
        assert ratios.mean() == pytest.approx(1, abs=0.04)
        assert ratios.std() < 0.08


def test_coverage_holds_with_few_rows_and_many_inputs():
    features, _, scales = sample_rows(500, seed=1000, input_count=12)
    coverages = []
    for seed in range(40):
        model = fit_unweighted(*sample_rows(49, seed, input_count=12)[:2])
        half_widths = model.compute_half_widths(features, 0.8)
        coverages.append(torch.erf(half_widths / scales / math.sqrt(2)).mean())
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.025)
    assert model.max_level == pytest.approx(49 / 50)


def test_weights_define_the_covered_population():
    residuals = torch.linspace(0, 1, 2000).double()[torch.arange(2000) * 761 % 2000, None]
    model = fit_residual_model(torch.zeros_like(residuals), residuals, residuals[:, 0])
    half_width = model.compute_half_widths(torch.zeros(1, 1).double(), 0.64)
    assert half_width.item() == pytest.approx(0.8, abs=0.01)  # the weighted CDF is r²


def test_outliers_do_not_widen_the_intervals():
    features, residuals, scales = sample_rows(2000, seed=0)
    residuals[:3] = torch.tensor([[1e30], [-1e12], [math.inf]])
    ratios = fit_unweighted(features, residuals).compute_half_widths(features, 0.9) / scales
    assert 1 < ratios.min() < ratios.max() < 2.7


def test_exact_predictions_give_empty_widths_and_few_rows_no_model():
    features = sample_rows(20, seed=0)[0]
    model = fit_unweighted(features, torch.zeros(20, 1).double())
    assert not model.compute_half_widths(features, 0.9).any()
    assert fit_unweighted(features[:4], features[:4, :1]) is None


def test_wide_table_keeps_the_predictions_ramps():
    features, _, _ = sample_rows(600, seed=0, input_count=400)
    scales = (4 * features[:, :1]).exp()
    noise = torch.randn(600, 1, generator=torch.Generator().manual_seed(0))
    model = fit_unweighted(features, scales * noise)
    assert (model.compute_scales(features) / scales).log().std() < 0.5 * scales.log().std()


@pytest.mark.parametrize(("shrinkage", "expected"), [(1.0, 0.9), (0.7, 0.9), (0.01, 0.95)])
def test_out_of_fold_scores_are_corrected_for_averaging(shrinkage, expected):
    """Each member errs by a shared and an own term, with the variances 1 and 1/2."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(10_000, 9, 1, generator=generator).double()
    residuals = noise[:, :1] + noise[:, 1:] / math.sqrt(2)
    in_sample = shrinkage * residuals[:, 1:]
    if shrinkage < 0.1:  # memorized rows keep only the members' own terms
        in_sample -= shrinkage * noise[:, :1]
    errors = torch.stack([in_sample.abs().mean(1), in_sample.mean(1).abs()], 1)
    features, weights = torch.zeros(10_000, 1).double(), torch.ones(10_000).double()
    model = fit_residual_model(features, residuals[:, 0], weights, errors)
    coverage = (residuals.mean(1).abs() <= model.compute_half_widths(features, 0.9)).double().mean()
    assert coverage == pytest.approx(expected, abs=0.008)
