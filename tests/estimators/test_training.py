"""The estimators train the model of `dsn train`, and follow scikit-learn's conventions."""

import pickle
import pickletools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dsn_cli import DeepSplineClassifier, DeepSplineRegressor, load
from dsn_cli.cli.main import main
from dsn_cli.config import Config
from dsn_cli.errors import DsnError
from dsn_cli.estimators.parameters import create_config
from tests.support.estimators import (
    QUICK_TABLE_OVERRIDES,
    create_classifier,
    create_mixed_table,
    create_regressor,
)
from tests.support.tables import write_table

X, Y = create_mixed_table()
LABELS = pd.Series(np.where(Y > 55, "high", "low"), name="y")
CHECK_PARAMETERS = {
    "epochs": 12,
    "members": 1,
    "overrides": {
        "train.batch_size": 512,
        "train.lr": 0.1,
        "model.dropout": 0,
        "train.log_every": 12,
    },
}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeating a row changes the batches, the "
    "folds and the quantiles, so it equals a weight only in expectation."
}


def assert_same_network(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def train_on_frame(train_run, tmp_path_factory):
    """Return a function that runs `dsn train` on a frame's CSV, and returns the run and the CSV."""

    def train(frame, *overrides):
        path = tmp_path_factory.mktemp("table") / "table.csv"
        overrides = ("data.test_fraction=0", *QUICK_TABLE_OVERRIDES, *overrides)
        return train_run(*write_table(frame, path, *overrides)), path

    return train


@pytest.fixture(scope="module")
def regression_run(train_on_frame):
    frame = X.join(Y)
    return train_on_frame(pd.concat([frame, frame[:9]]), "seed=3")  # with duplicates


@pytest.fixture(scope="module")
def classification_run(train_on_frame):
    labels = np.array([9, 10, -1])[np.digitize(Y, [48, 57])]
    return train_on_frame(X.assign(y=labels), "train.class_weights=[1,2,3]")


@pytest.mark.slow
@parametrize_with_checks(
    [create_regressor(**CHECK_PARAMETERS), create_classifier(**CHECK_PARAMETERS)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"parse_dates": ["sold"], "dtype_backend": "pyarrow"},
        {"dtype": str, "keep_default_na": False},
    ],
)
def test_regressor_equals_run(regression_run, options):
    run, path = regression_run
    frame = pd.read_csv(path, **options)
    regressor = create_regressor(random_state=3).fit(frame.drop(columns="y"), frame["y"])
    assert_same_network(regressor.network_, load(run.path))


@pytest.mark.parametrize("label_type", [int, float, str])
def test_classifier_equals_run_and_sorts_labels(classification_run, label_type):
    run, path = classification_run
    frame, labels = pd.read_csv(path), [label_type(label) for label in (-1, 9, 10)]
    classifier = create_classifier(class_weight=dict(zip(labels, (1, 2, 3), strict=True)))
    classifier.fit(frame.drop(columns="y"), frame["y"].astype(label_type))
    assert_same_network(classifier.network_, load(run.path))
    assert classifier.classes_.tolist() == sorted(labels)
    expected = load(run.path)(frame).softmax(1)[:, np.argsort(labels)]
    np.testing.assert_allclose(classifier.predict_proba(frame), expected, atol=1e-5)
    assert (classifier.predict(frame) == classifier.classes_[expected.argmax(1)]).all()


def test_weights_groups_and_tuning_equal_run(train_on_frame):
    weights, groups = np.arange(80) % 4 / 2, [f"g{index // 4}" for index in range(80)]
    keys = ("data.weight=w", "data.group=g", "reg.lambda=auto")
    run, _ = train_on_frame(X.assign(y=Y, w=weights, g=groups), *keys)
    regressor = create_regressor(reg_lambda="auto").fit(X, Y, weights, groups)
    assert_same_network(regressor.network_, load(run.path))
    assert regressor.config_.reg.lam == run.read_config().reg.lam != "auto"


@pytest.mark.parametrize("estimator_class", [DeepSplineRegressor, DeepSplineClassifier])
def test_default_parameters_are_the_table_defaults(estimator_class):
    config = create_config(estimator_class().get_params(), [], {})
    assert config == Config(data={"name": "parquet", "path": "X", "test_fraction": 0})


def test_parameters_set_their_keys():
    regressor = DeepSplineRegressor(
        hidden=(np.int64(4), 3),
        increasing=0,
        decreasing=np.array([False, True, False]),
        categorical=[-1],
        mu=0.5,
        loss="poisson",
        random_state=np.random.RandomState(1),
        overrides={"train": {"lr": 0.1}, "activation": "spline", "data.exclude": ("a", 1)},
    )
    values = create_config(regressor.get_params(), ["a", "b", "c"], {}).as_flat_dict()
    expected = {
        "model.hidden": [4, 3], "model.increasing": ["a"], "model.decreasing": ["b"],
        "data.categorical": ["c"], "reg.mu": 0.5, "train.loss": "poisson", "train.lr": 0.1,
        "data.exclude": ["a", "b"], "seed": np.random.RandomState(1).randint(2**31 - 1),
    }  # fmt: skip
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"reg_lambda": -1}, "reg.lambda=-1"),
        ({"increasing": [6]}, "indices below 6"),
        ({"categorical": [True]}, "boolean mask"),
        ({"categorical": "citty"}, "Did you mean 'city'"),
        ({"overrides": ["train.lr=1"]}, "must be a dict"),
        ({"overrides": {"train.lrr": 1}}, "Did you mean train.lr"),
        ({"overrides": {"data.test_fraction": 0.2}}, "does not apply to an estimator"),
        ({"overrides": {"seed": 1}, "random_state": 2}, "set the same key"),
        ({"overrides": {"data.weight": "size"}}, "conflicts with an argument of fit"),
    ],
)
def test_invalid_parameter_raises_and_leaves_estimator_unfitted(parameters, message):
    regressor = DeepSplineRegressor(**parameters)
    with pytest.raises(DsnError, match=message):
        regressor.fit(X, Y, sample_weight=2)
    with pytest.raises(NotFittedError):
        regressor.predict(X)


def test_run_opens_as_estimator_that_predicts_and_refits_equally(
    regression_run, classification_run, tmp_path
):
    for (run, path), estimator_class in [
        (regression_run, DeepSplineRegressor),
        (classification_run, DeepSplineClassifier),
    ]:
        assert main(["predict", str(run.path), str(path), "--out", str(tmp_path / "out.csv")]) == 0
        frame, expected = pd.read_csv(path), pd.read_csv(tmp_path / "out.csv")
        estimator = estimator_class.from_run(run.path)
        np.testing.assert_allclose(estimator.predict(frame), expected["prediction"], 1e-5)
        refitted = clone(estimator).fit(frame.drop(columns="y"), frame["y"])
        assert_same_network(refitted.network_, estimator.network_)
    np.testing.assert_allclose(estimator.predict_proba(frame), expected.iloc[:, 1:], atol=1e-5)
    assert estimator.class_weight == {-1: 1, 9: 2, 10: 3}
    with pytest.raises(DsnError, match=r"Use DeepSplineClassifier\.from_run"):
        DeepSplineRegressor.from_run(run.path)


def test_intervals_and_explanations_equal_those_of_predict(regression_run, tmp_path):
    run, path = regression_run
    frame = pd.read_csv(path)
    regressor = create_regressor(random_state=3).fit(frame.drop(columns="y"), frame["y"])
    (frame := frame[5:9]).to_csv(path := tmp_path / "new.csv", index=False)
    flags = ["--interval", "0.8", "--explain", "--out", str(tmp_path / "out.csv")]
    assert main(["predict", str(run.path), str(path), *flags]) == 0
    expected = pd.read_csv(tmp_path / "out.csv").set_axis(frame.index)
    regressor = pickle.loads(pickle.dumps(regressor))
    intervals = regressor.predict_interval(frame, 0.8)
    np.testing.assert_allclose(intervals, expected[["lower", "upper"]], 1e-5)
    expected = expected.drop(columns=["prediction", "lower", "upper"])
    pd.testing.assert_frame_equal(regressor.explain(frame), expected, check_dtype=False)


@pytest.mark.parametrize("labels", [["a", "b"], ["10", "9"]])
def test_directions_and_explanations_refer_to_the_second_class(labels):
    classifier = create_classifier(increasing="size").fit(X, np.array(labels)[(Y > 55) * 1])
    rows = X.iloc[[0] * 50].assign(size=np.linspace(0, 100, 50))
    logits = classifier.decision_function(rows)
    assert np.diff(logits).min() >= -1e-12 and logits[-1] > logits[0]
    np.testing.assert_allclose(classifier.explain(rows[::20]).sum(axis=1), logits[::20], atol=1e-4)


def test_pickle_holds_only_stored_formats():
    classifier = create_classifier().fit(X, LABELS)
    expected = classifier.predict_proba(X)
    del classifier.mu  # as in a pickle that predates a parameter
    content = pickle.dumps(classifier)
    strings = [argument for _, argument, _ in pickletools.genops(content)]
    assert {text for text in strings if str(text).startswith(("dsn_cli.", "torch"))} == {
        "dsn_cli.estimators.classifier",
        "dsn_cli.estimators.model",
    }
    restored = pickle.loads(content)
    np.testing.assert_array_equal(restored.predict_proba(X), expected)
    assert restored.get_params()["mu"] is None


def test_fit_neither_uses_nor_changes_global_state(capsys):
    def get_state():
        numpy_state = np.random.get_state()
        generators = random.getstate(), numpy_state[1].tolist(), numpy_state[2]
        return generators, torch.get_rng_state().tolist(), torch.get_num_threads()

    expected = create_regressor().fit(X, Y)
    torch.manual_seed(5)
    state = get_state()
    with torch.inference_mode():
        assert_same_network(create_regressor().fit(X, Y).network_, expected.network_)
    create_regressor(threads=2).fit(X, Y).predict(X)
    with ThreadPoolExecutor(2) as pool:
        for regressor in pool.map(lambda _: create_regressor().fit(X, Y), range(2)):
            assert_same_network(regressor.network_, expected.network_)
    assert get_state() == state
    assert capsys.readouterr() == ("", "")


def test_grid_search_over_pipeline_selects_the_better_setting():
    scaler = make_column_transformer((StandardScaler(), ["size"]), remainder="passthrough")
    pipeline = make_pipeline(scaler.set_output(transform="pandas"), create_regressor())
    search = GridSearchCV(pipeline, {"deepsplineregressor__epochs": [1, 25]}, cv=2).fit(X, Y)
    assert search.best_params_ == {"deepsplineregressor__epochs": 25}
    assert search.best_score_ > 0.4


ISOLATED_SCRIPT = """
import sys
import numpy as np
from dsn_cli import DeepSplineRegressor
assert "torch" not in sys.modules
X = np.random.default_rng(0).normal(size=(30, 2))
DeepSplineRegressor(epochs=1, hidden=[2]).fit(X, X.sum(1)).predict(X)
assert not {"hydra", "mlflow", "omegaconf", "matplotlib"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_fit_writes_no_file_and_imports_neither_hydra_nor_mlflow(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    command = [sys.executable, "-c", ISOLATED_SCRIPT]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())
