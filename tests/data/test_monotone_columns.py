"""The columns that `model.increasing` and `model.decreasing` can name."""

from dataclasses import replace

import numpy as np
import pytest

from dsn_cli.config.models import MlpConfig
from dsn_cli.data.monotone_columns import resolve_directions
from dsn_cli.errors import DsnError
from dsn_cli.sweeps.plan import make_plan
from dsn_cli.tasks import load_raw_data, prepare_dataset
from tests.support.tables import create_normal_table, write_table


@pytest.fixture
def prepare_table(tmp_path):
    frame = create_normal_table(60).rename(columns={"b": "Net income", "c": "2020"})
    frame = frame.assign(
        y=np.where(frame.y > 0, "repaid", "default"),
        city=["Oslo", "Rome", "Bern"] * 20,
        rate=[f"{index % 7}%" for index in range(60)],
        id=range(60),
    )

    def prepare_with_overrides(*overrides):
        table = write_table(frame, tmp_path / "table.csv", *overrides)
        config = make_plan(list(table), False).jobs[0].config
        return prepare_dataset(load_raw_data(config), config)

    return prepare_with_overrides


def test_names_are_matched_like_other_column_names(prepare_table):
    dataset = prepare_table(
        "model.increasing=[net_income,2020,Net income]", "model.decreasing=rate"
    )
    expected = {"Net income": "increasing", "2020": "increasing", "rate": "decreasing"}
    assert dataset.interface.monotone == expected
    assert dataset.notes[-1] == (
        "Monotone: the probability of 'repaid' is increasing in 'Net income', '2020' and "
        "decreasing in 'rate'."
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.increasing=[city]"], "'city', which is a text or categorical column"),
        (["model.increasing=[rate]", "data.categorical=[rate]"], "text or categorical"),
        (["model.decreasing=[rat]"], "model.decreasing names 'rat'.*Did you mean 'rate'"),
        (["model.increasing=[a]", "data.exclude=[a]"], "'a', which is not an input column"),
        (["model.increasing=[id]"], "'id', which is not an input column"),
        (["model.increasing=[y]"], "'y', which is not an input column"),
        (["model.increasing=[a]", "model.decreasing=[A]"], "'a' is in both"),
        (["model.increasing=[a]", "data.target=city"], "the target has 3 classes"),
        (["model.increasing=[a]", "activation=abs"], "requires activation=spline, relu"),
        (["model.decreasing=[a]", "train.finish=5"], "model.decreasing requires train.finish=0"),
        (
            ["model.increasing=[a]", "activation=leaky_relu", "activation.negative_slope=-0.1"],
            "negative_slope of at least 0",
        ),
    ],
)
def test_invalid_setting_is_rejected(overrides, message, prepare_table):
    with pytest.raises(DsnError, match=message):
        prepare_table(*overrides)


def test_direction_cannot_be_added_to_a_trained_network(prepare_table):
    parent = prepare_table("model.increasing=[a]").interface
    assert resolve_directions(MlpConfig(), parent, parent) == {"a": "increasing"}
    with pytest.raises(DsnError, match="not decreasing in 'a'"):
        resolve_directions(MlpConfig(decreasing=["a"]), parent, parent)
    with pytest.raises(DsnError, match="not increasing in 'a'"):
        resolve_directions(MlpConfig(increasing=["a"]), parent, replace(parent, monotone=None))
