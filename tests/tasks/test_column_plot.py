"""Tests of the content of `columns.png`."""

import numpy as np
import pytest

from dsn_cli.tasks import create_task
from dsn_cli.tasks.column_effects import rank_columns
from dsn_cli.tasks.column_plot import create_column_figure
from tests.support.table_networks import create_table_network, sample_raw_rows


@pytest.fixture(scope="module")
def panels():
    """The panels by column name, for an additive network in which the age dominates."""
    network, rows = create_table_network(
        body_options={"hidden": (), "activation": "relu"}, monotone={"income": "decreasing"}
    )
    network.body.float()[0].parts[0].slopes.data[0] *= 30
    ranking = rank_columns(task := create_task(network), rows)
    figure = create_column_figure(task, ranking, rows)
    return {item.column.name: axes for item, axes in zip(ranking, figure.axes, strict=False)}


def test_small_effects_fill_their_panels(panels):
    spans = {name: np.ptp(panels[name].lines[0].get_ydata()) for name in ("age", "city")}
    assert spans["age"] > 10 * spans["city"]
    assert all(span > 0.5 * np.ptp(panels[name].get_ylim()) for name, span in spans.items())


def test_histogram_is_proportional_to_row_counts(panels):
    ages, counts = np.unique(sample_raw_rows()[:, 0], return_counts=True)
    (outline,) = panels["age"].collections[0].get_paths()
    for age, height in zip(ages, 0.2 * counts / counts.max(), strict=True):
        assert outline.contains_point((age, height - 1e-3))
        assert not outline.contains_point((age, height + 1e-3))


def test_labels_name_directions_empty_cells_and_omitted_categories(panels):
    assert [name for name in panels if "creasing" in panels[name].get_title()] == ["income"]
    assert "↘ decreasing" in panels["income"].get_title()
    assert panels["income"].get_legend().texts[0].get_text() == "empty cell (20% of rows)"
    assert panels["city"].get_xlabel() == "not shown: 2 of 10 categories, 20% of rows"
    assert panels["owner"].get_xlabel() == ""


def test_large_ensemble_is_evaluated_on_few_rows():
    network, rows = create_table_network(body_options={"hidden": (96, 96), "members": 8})
    row_counts, rows = [], rows.repeat(20, 1)
    network.body.float().register_forward_hook(lambda module, x, y: row_counts.append(len(y)))
    create_column_figure(task := create_task(network), rank_columns(task, rows), rows)
    assert 1000 < sum(row_counts) < 25_000
