"""`data.weight`, against scikit-learn's scores and against repeated rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from dsn_cli.tasks.calibration import calibrate_logits, fit_logit_scales
from tests.support.tables import create_normal_table, write_table

QUICK_OVERRIDES = ("reg.lambda=1e-4", "train.weight_decay=0", "model.hidden=[8]", "data.weight=w")


@pytest.fixture
def frame():
    frame = create_normal_table(200)
    return frame.assign(y=frame.a + frame.y, w=np.random.default_rng(0).exponential(30, 200))


def read_test_rows(run, frame):
    rows = pd.read_csv(run.path / "held_out.csv").query("split == 'test'")
    return rows, {"sample_weight": frame.w.to_numpy()[rows.row - 1]}


@pytest.mark.parametrize("overrides", [(), ("recipe=plain", "model.hidden=[]", "train.finish=60")])
def test_high_weight_rows_dominate_the_fit(train_run, tmp_path, overrides):
    x, has_high_weight = np.random.default_rng(0).uniform(0, 2, 300), np.arange(300) % 2 == 0
    frame = pd.DataFrame(
        {"x": x, "y": np.where(has_high_weight, 2, -2) * x, "w": 0.001 + has_high_weight}
    )
    run = train_run(
        *write_table(frame, tmp_path / "t.csv", *QUICK_OVERRIDES, "train.epochs=25", *overrides)
    )
    grid = torch.linspace(0.2, 1.8, 9)[:, None]
    torch.testing.assert_close(run.load_network()(grid), 2 * grid, atol=0.15, rtol=0)


def test_weighted_regression_scores_match_scikit_learn(train_run, tmp_path, frame, capsys):
    frame.loc[:9, "w"] = 0
    run = train_run(
        *write_table(frame, path := tmp_path / "t.csv", *QUICK_OVERRIDES, "train.epochs=3")
    )
    assert run.load_network().interface.features == ["a", "b", "c"]
    assert sum(run.read_record()["rows"].values()) == 190
    (rows, weights), logged_metrics = read_test_rows(run, frame), run.read_summary()["metrics"]
    rmse = metrics.root_mean_squared_error(rows.truth, rows.prediction, **weights)
    assert logged_metrics["error/rmse_test"] == pytest.approx(rmse, rel=1e-5)
    scale = run.load_network().output_scaling.scale.item()
    assert logged_metrics["loss/test"] == pytest.approx((rmse / scale) ** 2, rel=1e-5)
    r2 = metrics.r2_score(rows.truth, rows.prediction, **weights)
    assert logged_metrics["r2/test"] == pytest.approx(r2, abs=1e-5)
    test_frame = frame.iloc[rows.row - 1]
    for table, expected in (
        (test_frame, f"RMSE {rmse:.6g} on 38 rows, weighted by 'w'"),
        (test_frame.drop(columns="w"), "unweighted, as the file has no column 'w'"),
        (test_frame.assign(w=-1), "No score: "),
    ):
        table.to_csv(path, index=False)
        assert main(["predict", str(run.path), str(path)]) == 0
        assert expected in capsys.readouterr().err


def test_weighted_classification_scores_match_scikit_learn(train_run, tmp_path, frame):
    frame["y"] = np.digitize(frame.y, [-1, 0.5])
    overrides = *QUICK_OVERRIDES, "train.epochs=3", "train.class_weights=balanced"
    run = train_run(*write_table(frame, tmp_path / "t.csv", *overrides))
    (rows, weights), logged_metrics = read_test_rows(run, frame), run.read_summary()["metrics"]
    probabilities = rows.filter(like="probability").to_numpy()
    training_frame = frame[pd.read_csv(run.path / "splits.csv").split == "train"]
    class_weights = (training_frame.w.sum() / 3 / training_frame.groupby("y").w.sum())[
        rows.truth
    ].to_numpy()
    losses = -np.log(probabilities[np.arange(len(rows)), rows.truth]) * class_weights
    for key, expected in {
        "accuracy": metrics.accuracy_score(rows.truth, rows.prediction, **weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(
            rows.truth, rows.prediction, **weights
        ),
        "auc": metrics.roc_auc_score(rows.truth, probabilities, multi_class="ovr", **weights),
        "loss": np.average(losses, weights=weights["sample_weight"]),
    }.items():
        assert logged_metrics[f"{key}/test"] == pytest.approx(expected, rel=1e-5)


def test_calibration_matches_the_weighted_frequency():
    logits = torch.tensor([[1.0, 0.0]], dtype=torch.float64).repeat(2000, 1)
    labels = torch.arange(2000) % 2
    scales = fit_logit_scales(logits, labels, torch.where(labels == 0, 90.0, 10.0))
    assert calibrate_logits(logits, scales).softmax(1)[0, 0] == pytest.approx(0.9, abs=0.002)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1], "line 3.*0 or more in each row, and lacks one in 100 rows"),
        ([1, None], "0 or more in each row"),
        ([1, np.inf], "too large"),
        ([1, "heavy"], "'heavy' is not a number"),
        ([0, 0], "all weights in 'w' are 0"),
    ],
)
def test_invalid_weights_are_rejected(make_job, tmp_path, frame, weights, message):
    with pytest.raises(DsnError, match=message):
        make_job(*write_table(frame.assign(w=weights * 100), tmp_path / "t.csv", *QUICK_OVERRIDES))
