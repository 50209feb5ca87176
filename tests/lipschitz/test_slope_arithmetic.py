"""Tests of the interval arithmetic against exact rational arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

from dsn_cli.lipschitz.slopes.arithmetic import apply_bilinear, multiply_intervals, round_outward


def enclose_dot_product(x, y):
    x, y = (round_outward(torch.as_tensor(values, dtype=torch.float64)) for values in (x, y))
    return [float(endpoint) for endpoint in apply_bilinear(torch.dot, x, y, len(x.low))]


@pytest.mark.parametrize("max_exponent", [0, 20, 200])
def test_dot_product_encloses_exact_value(max_exponent):
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        values, exponents = 2 * torch.rand(2, 2, 40, generator=generator, dtype=torch.float64) - 1
        x, y = (values * 10 ** (max_exponent * exponents)).tolist()
        terms = [Fraction(a) * Fraction(b) for a, b in zip(x, y, strict=True)]
        low, high = enclose_dot_product(x, y)
        assert low <= sum(terms) <= high
        assert max_exponent > 20 or high - low < 1e-13 * sum(map(abs, terms))


def test_terms_of_one_sign_keep_it():
    assert enclose_dot_product([0, 0.1, -0.3], [5, 0, 0]) == [0, 0]
    assert enclose_dot_product([1e-300, -0.3], [1e-300, 0])[0] == 0
    slopes = round_outward(torch.zeros(1).double(), torch.full((1,), 0.1).double())
    assert multiply_intervals(slopes, round_outward(torch.tensor([-0.3]).double())).high == 0


@pytest.mark.parametrize(
    ("x", "y"), [([1, -1e-30, -1], [1, 1, 1]), ([-1e-300], [1e-300]), ([1e300, -1e300], [1e9, 2e9])]
)
def test_negative_sum_is_not_hidden_by_absorption_underflow_or_overflow(x, y):
    low, high = enclose_dot_product(x, y)
    assert low < 0 and not math.isnan(high)
