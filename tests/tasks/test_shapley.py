"""Shapley values against their definition, and the background rows."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from dsn_cli.data.splits import Split
from dsn_cli.networks.table_schema import Column, TableSchema
from dsn_cli.tasks.background import create_background
from dsn_cli.tasks.shapley import ShapleyExplainer
from tests.support.ensembles import build_ensemble, sample_inputs

# Their inputs are `IS_NUMBER`.
COLUMNS = TableSchema(
    [
        Column("a", has_indicator=True),
        Column("b"),
        Column("c"),
        Column("d", "category", None, ["x"]),
    ]
).columns


@pytest.fixture(autouse=True)
def disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def create_numeric_columns(count):
    return TableSchema([Column(str(index)) for index in range(count)]).columns


def average_all_permutations(function, columns, background, row):
    """Return each column's mean gain over all orders of the columns."""
    gains = []
    for permutation in itertools.permutations(range(len(columns))):
        mixed = background.repeat(len(columns) + 1, 1, 1)
        for position, index in enumerate(permutation):
            mixed[position + 1 :, :, columns[index].inputs] = row[columns[index].inputs]
        values = function(mixed.flatten(0, 1)).unflatten(0, mixed.shape[:2]).mean(1)
        gains.append(values.diff(dim=0)[np.argsort(permutation)])
    return torch.stack(gains).mean(0).numpy()


class Polynomial(nn.Module):
    """A quadratic of eight inputs, which has interactions of two columns only."""

    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(8, 8).double())

    def forward(self, x):
        return (x @ self.matrix * x).sum(1, keepdim=True)


@pytest.mark.parametrize(
    "options", [{}, {"members": 1}, {"input_splines": False}, {"hidden": (), "activation": "relu"}]
)
def test_enumeration_equals_the_definition(options):
    body, background = build_ensemble(**options).eval(), sample_inputs(8)
    explainer = ShapleyExplainer(body, COLUMNS, background, torch.exp)
    assert explainer.baseline == pytest.approx(body(background).exp().mean(0).numpy())
    for row in (*sample_inputs(2, seed=1), background[0]):
        expected = average_all_permutations(lambda x: body(x).exp(), COLUMNS, background, row)
        assert explainer.explain_row(row) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("background_rows", [1, 32])
def test_sampling_is_near_enumeration_and_sums_to_the_output(background_rows):
    body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2)).double()
    columns, inputs = create_numeric_columns(8), torch.randn(52, 8).double()
    inputs[:, :2] = inputs[:, :2].sign()  # cells that equal the background's
    background, rows = inputs[:background_rows], torch.cat([inputs[:1], inputs[32:]])
    explainers = [ShapleyExplainer(body, columns, background, torch.clone, n) for n in (0, 8)]
    sampled, exact = (np.stack([e.explain_row(row) for row in rows]) for e in explainers)
    assert 0 < np.linalg.norm(sampled - exact) < 0.08 * np.linalg.norm(exact)
    assert explainers[0].baseline + sampled.sum(1) == pytest.approx(body(rows).numpy())


def test_sampling_is_exact_for_pairwise_interactions():
    body, (row, *background) = Polynomial(), torch.randn(33, 8).double()
    background = torch.stack(background)
    explainer = ShapleyExplainer(body, create_numeric_columns(8), background, torch.clone)
    gradients = (row + background) / 2 @ (body.matrix + body.matrix.T)
    expected = ((row - background) * gradients).mean(0)
    assert explainer.explain_row(row)[:, 0] == pytest.approx(expected.numpy())


@pytest.mark.parametrize("max_exact_columns", [0, 4])
@pytest.mark.parametrize("input_splines", [True, False])
def test_ignored_column_contributes_exactly_zero(max_exact_columns, input_splines):
    body = build_ensemble(input_splines=input_splines).float().eval()
    if input_splines:
        body[0].parts[0].slopes[1] = 0
    else:
        body[1].weight[:, 2] = 0
    explainer = ShapleyExplainer(body, COLUMNS, sample_inputs(), torch.clone, max_exact_columns)
    contributions = np.stack([explainer.explain_row(row) for row in sample_inputs(8, seed=1)])
    assert not contributions[:, 1].any()
    assert contributions[:, [0, 2]].all()


@pytest.mark.parametrize("max_exact_columns", [0, 7])
def test_contribution_of_a_monotone_column_is_monotone(max_exact_columns):
    body = nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    body[0].weight[:, 0].abs_(), body[0].weight.mul_(8), body[2].weight.abs_()
    columns, background = create_numeric_columns(7), torch.randn(32, 7).double()
    explainer = ShapleyExplainer(body, columns, background, torch.clone, max_exact_columns)
    rows = torch.randn(7).double().repeat(40, 1)
    rows[:, 0] = torch.cat([background[:8, 0], torch.linspace(-3, 3, 32)]).sort().values
    assert (np.diff([explainer.explain_row(row)[0, 0] for row in rows]) > 0).all()


def test_background_has_the_marginals_and_correlations_but_no_training_row():
    x, y = torch.randn(2, 4000)
    is_empty, category = torch.arange(4000) % 4 == 0, nn.functional.one_hot((x > 0.674).long())
    numbers = torch.stack([x, x + 0.3 * y, y.exp().masked_fill(is_empty, 0), is_empty.float()], 1)
    inputs = torch.cat([numbers, category], 1)
    columns = [Column("a"), Column("b"), Column("c", has_indicator=True)]
    columns = TableSchema([*columns, Column("d", "category", None, ["low", "high"])]).columns
    background = create_background(Split(inputs, x), columns, lambda rows: rows[:, :1].double())
    assert background.shape == (32, 6)
    assert background.mean(0) == pytest.approx(inputs.mean(0), abs=0.016)
    assert background[:, :3].mean(0) == pytest.approx(inputs[:, :3].mean(0), abs=1e-5)
    assert background[:, 0].std() == pytest.approx(1, abs=0.05)
    assert background.T.corrcoef()[0, [1, 5]] == pytest.approx([0.96, 0.73], abs=0.15)
    assert torch.equal(background[:, 2] == 0, background[:, 3] > 0)
    assert background[:, 4:].sort().values.unique(dim=0).tolist() == [[0, 1]]
    assert not torch.isin(background[:, 0], x).any()


def test_background_follows_the_weights_and_survives_an_outlier():
    inputs = torch.tensor([-1e30, *[1.0] * 99, *[2.0] * 100, *[9.0] * 100])[:, None]
    weights = torch.tensor([3.0, 1.0, 0.0]).repeat_interleave(100)
    train = Split(inputs, inputs, weights=weights)
    background = create_background(train, create_numeric_columns(1), torch.Tensor.double)
    assert background[:, 0].sort().values[1:].tolist() == pytest.approx([1] * 23 + [2] * 8)


@pytest.mark.parametrize(("row_count", "expected"), [(1, [0]), (8, [1.5, 5.5])])
def test_background_of_a_small_table_averages_its_rows(row_count, expected):
    inputs = torch.arange(float(row_count))[:, None]
    background = create_background(
        Split(inputs, inputs), create_numeric_columns(1), torch.Tensor.double
    )
    assert sorted(background[:, 0].tolist()) == expected
