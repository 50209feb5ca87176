"""The containers, column types and labels that the estimators accept."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dsn_cli import DsnWarning
from dsn_cli.errors import DsnError
from tests.support.estimators import create_classifier, create_mixed_table, create_regressor
from tests.support.tables import create_normal_table

pytestmark = pytest.mark.filterwarnings("error")
X, Y = create_mixed_table()
NUMBERS = create_normal_table(40).drop(columns="y")
SUMS = NUMBERS.sum(axis=1)


def convert_to_polars_types(frame):
    """Return an Arrow table with the types in which polars exports text and categoricals."""
    table = pa.table(frame)
    city = table["city"].combine_chunks().cast(pa.string_view()).dictionary_encode()
    return table.set_column(2, "city", city).set_column(
        5, "fee", table["fee"].cast(pa.string_view())
    )


@pytest.fixture(scope="module")
def regressor():
    return create_regressor().fit(X, Y)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype(object),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"city": "category", "rooms": float, "garden": "category"}),
        lambda frame: frame.assign(sold=frame["sold"].dt.tz_localize("UTC")),
        lambda frame: frame.set_axis(np.zeros(len(frame))),
        pa.table,
        convert_to_polars_types,
    ],
)
def test_equivalent_types_give_the_same_model_and_predictions(regressor, convert):
    expected = regressor.predict(X)
    np.testing.assert_array_equal(regressor.predict(convert(X)), expected)
    np.testing.assert_array_equal(create_regressor().fit(convert(X), Y).predict(X), expected)


@pytest.mark.parametrize("convert", [np.asarray, lambda frame: frame.to_numpy().tolist()])
def test_mixed_array_matches_by_position(regressor, convert):
    expected, fitted = regressor.predict(X), create_regressor().fit(convert(X), list(Y))
    np.testing.assert_array_equal(fitted.predict(convert(X)), expected)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_array_equal(regressor.predict(convert(X)), expected)


def test_masked_cells_are_empty():
    masked = np.ma.masked_greater(NUMBERS.to_numpy(), 1)
    fitted = create_regressor().fit(masked, SUMS)
    assert "x0 (empty)" in fitted.network_.interface.features
    np.testing.assert_array_equal(fitted.predict(masked), fitted.predict(masked.filled(np.nan)))


def test_temporal_types_are_parsed():
    times = pd.Series(pd.date_range("2024-03-01", periods=40, freq="31h", tz="Europe/Oslo"))
    frame = pd.DataFrame(
        {
            "zoned": times,
            "day": times.dt.date,
            "clock": times.dt.time,
            "elapsed": times - times[0],
            "month": times.dt.tz_localize(None).dt.to_period("M"),
        }
    )
    fitted = create_regressor().fit(frame, SUMS)
    kinds = [column.kind for column in fitted.network_.interface.get_columns()]
    assert kinds == ["date", "date", "time", "duration", "date"]
    converted = frame.assign(zoned=times.dt.tz_convert("Asia/Tokyo"))
    np.testing.assert_array_equal(fitted.predict(converted), fitted.predict(frame))


def test_columns_match_by_name_and_rows_are_independent(regressor):
    expected = regressor.predict(X)
    np.testing.assert_array_equal(regressor.predict(X.iloc[:, ::-1].assign(y="?")), expected)
    rows = [regressor.predict(X[index : index + 1])[0] for index in range(12)]
    np.testing.assert_allclose(rows, expected[:12], 1e-12)
    with pytest.raises(DsnError, match="is missing 'city'"):
        regressor.predict(X.drop(columns="city"))


def test_integer_labels_match_by_label():
    frame = NUMBERS.set_axis([7, 2, 5], axis=1)
    fitted = create_regressor().fit(frame, SUMS)
    expected = fitted.predict(frame.to_numpy())
    np.testing.assert_array_equal(fitted.predict(frame[[2, 5, 7]]), expected)
    np.testing.assert_array_equal(fitted.predict(pd.DataFrame(frame.to_numpy())), expected)


def test_unseen_category_is_imputed_with_a_warning(regressor):
    with pytest.warns(DsnWarning, match="'Paris'") as records:
        predictions = regressor.predict(X[:2].assign(city="Paris"))
    assert np.isfinite(predictions).all()
    assert [record.filename for record in records] == [__file__]


@pytest.mark.parametrize("parameter_name", ["sample_weight", "groups"])
def test_column_name_instead_of_its_values_raises(parameter_name):
    with pytest.raises(DsnError, match=rf"Pass {parameter_name}=X\['city'\]"):
        create_regressor().fit(X, Y, **{parameter_name: "city"})


def test_features_may_be_named_like_the_other_arguments():
    frame = NUMBERS.set_axis(["y", "Sample weight", "groups"], axis=1)
    arguments = SUMS.rename("y"), np.arange(40), np.arange(40) // 2
    np.testing.assert_array_equal(
        create_regressor().fit(frame, *arguments).predict(frame),
        create_regressor().fit(NUMBERS, *arguments).predict(NUMBERS),
    )


@pytest.mark.parametrize(
    ("name", "cells", "message", "is_input"),
    [
        ("name", [f"person {index}" for index in range(40)], "identifiers.*'name'", False),
        ("Unnamed: 0", SUMS * SUMS, "unnamed", False),
        ("blank", np.nan, "empty: 'blank'", False),
        ("patient", np.arange(40) % 10, r"data\.group.*categorical=\['patient'\]", False),
        ("rank", SUMS.rank(), "counters.*'rank'", False),
        ("double", 2 * SUMS, "determine the target.*'double'", True),
    ],
)
def test_omitted_column_or_leak_warns(name, cells, message, is_input):
    with pytest.warns(DsnWarning, match=message):
        fitted = create_regressor().fit(NUMBERS.assign(**{name: cells}), SUMS)
    assert (name in fitted.network_.interface.features) == is_input
    assert fitted.n_features_in_ == 4


def test_targets_of_zero_weight_have_no_effect():
    weights = np.arange(40) % 2
    expected = create_regressor().fit(NUMBERS, SUMS, weights).predict(NUMBERS)
    fitted = create_regressor().fit(NUMBERS, SUMS.where(weights > 0, 1e6), weights)
    np.testing.assert_array_equal(fitted.predict(NUMBERS), expected)


def test_several_targets_keep_their_order():
    targets = pd.DataFrame({"large": SUMS + 1000, "a": SUMS})
    predictions = create_regressor().fit(NUMBERS, targets).predict(NUMBERS)
    np.testing.assert_allclose(predictions.mean(0), targets.mean(), atol=3)


@pytest.mark.parametrize(
    "labels",
    [
        [True, False],
        ["10", "9"],
        ["NA", "?"],
        ["a", "a "],
        ["", "b"],
        [1.0, -3.0],
        [2**60, 2**60 + 1],
        [datetime.date(2024, 1, 2), datetime.date(2023, 5, 6)],
        pd.Categorical(["low", "high"], ["low", "high"], ordered=True),
        pd.array([5, 3], "Int64"),
        np.array([7, 1], object),
    ],
    ids=str,
)
def test_labels_of_any_type_are_predicted(labels):
    y = pd.Series(labels).iloc[(NUMBERS["a"] > 0).to_numpy(int)]
    classifier = create_classifier({"train.lr": 0.1}, epochs=8).fit(NUMBERS, y)
    assert classifier.classes_.tolist() == sorted(labels)
    assert (classifier.predict(NUMBERS) == y).mean() > 0.8
    is_second = classifier.predict(NUMBERS) == classifier.classes_[1]
    assert (is_second == (classifier.predict_proba(NUMBERS)[:, 1] > 0.5)).all()
    assert (is_second == (classifier.decision_function(NUMBERS) > 0)).all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a", None], "NaN, first in row 2"), (["a", 1], "cannot be sorted"), ([3, 3], "1 class")],
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(DsnError, match=message):
        create_classifier().fit(NUMBERS, pd.Series(labels * 20))


@pytest.mark.parametrize("row_count", [2, 3, 7])
def test_few_rows_train(row_count):
    features, labels = NUMBERS[:row_count], np.arange(row_count) % 2
    assert np.isfinite(create_regressor().fit(features, labels).predict(NUMBERS)).all()
    assert np.isfinite(create_classifier().fit(features, labels).predict_proba(NUMBERS)).all()
