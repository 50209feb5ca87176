"""The feature-major kernels against the torch implementations."""

import pytest
import torch
from torch.testing import assert_close

from dsn_cli.kernels import reference
from dsn_cli.kernels.op import apply_spline
from dsn_cli.splines.columns import ColumnSplines


def create_column_splines(row_count):
    """Return a layer and its inputs: centered, positive, negative, discrete, constant, one-hot."""
    x = torch.randn(row_count, 6, dtype=torch.float64)
    x[:, 1], x[:, 2], x[:, 3] = x[:, 1].exp(), -x[:, 2].exp(), x[:, 3].sign()
    x[:, 4], x[:, 5] = 0.5, x[:, 5] > 0
    layer = ColumnSplines([True] * 5 + [False], segments=6, copies=2, members=3)
    for part in layer.get_parts():
        part.initialize_from_data(x.float())
        part.slopes.data.normal_()
    x[:3] = torch.tensor([[1e30], [-1e30], [0.0]])
    return layer.double(), x


def compute_spline_results(function, x, table, live, grad):
    y = function(x, table, live)
    return y, *torch.autograd.grad(y, (x, table), grad)


@pytest.mark.parametrize("batch_size", [2, 77])
def test_spline_matches_the_reference_and_keeps_the_layout(batch_size):
    x = torch.randn(5, batch_size, dtype=torch.float64).T.requires_grad_()
    table = torch.randn(8, 5, dtype=torch.float64, requires_grad=True)
    live = torch.tensor([0, 1, 2, 3, 3], dtype=torch.int32)
    arguments = x, table, live, torch.randn(x.shape, dtype=torch.float64)
    actual = compute_spline_results(apply_spline, *arguments)
    assert_close(actual, compute_spline_results(reference.forward, *arguments))
    assert actual[0].stride() == actual[1].stride() == (1, batch_size)


def test_column_splines_match_torch():
    layer, x = create_column_splines(45)
    actual, expected = layer(x), layer.evaluate_with_torch(x)
    assert actual.stride() == (1, 45)
    assert_close(actual, expected)
    grad, slopes = torch.randn_like(expected), list(layer.parameters())
    assert_close(*(torch.autograd.grad(y, slopes, grad) for y in (actual, expected)))
    x[5, 0] = torch.nan
    assert torch.equal(layer(x).isnan(), layer.evaluate_with_torch(x).isnan())


def test_column_splines_have_second_derivatives():
    layer, x = create_column_splines(9)
    slopes, results = layer.get_parts()[0].slopes, []
    for function in (layer, layer.evaluate_with_torch):
        (grad,) = torch.autograd.grad(function(x).sin().sum(), slopes, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), slopes))
    assert_close(*results)
