"""The logged scores against explicit formulas on the held-out predictions."""

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli import load
from dsn_cli.errors import DsnError


@pytest.fixture(scope="module")
def frame_and_overrides(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "table.csv"
    x = rng.normal(size=(600, 2))
    noisy = x[:, 0] + rng.normal(size=600)
    frame = pd.DataFrame(x, columns=["a", "b"])
    frame = frame.assign(y=1e4 + 7 * noisy, kind=np.where(noisy > 1.6, "rare", "usual"))
    frame.to_csv(path, index=False)
    return frame, (
        "data=csv",
        f"data.path={path}",
        "model.hidden=[4]",
        "train.epochs=15",
        "recipe=plain",
    )


def read_test_results(run):
    rows = pd.read_csv(run.path / "held_out.csv")
    return rows[rows.split == "test"], run.read_summary()["metrics"]


def test_regression_splits_predictions_and_scores_are_consistent(frame_and_overrides, train_run):
    frame, overrides = frame_and_overrides
    run = train_run(*overrides, "data.target=y", "data.exclude=kind")
    splits, (test_rows, metrics) = pd.read_csv(run.path / "splits.csv"), read_test_results(run)
    assert splits.row.tolist() == list(range(1, 601))
    assert splits.split.value_counts().to_dict() == run.read_record()["rows"]
    assert test_rows.row.tolist() == splits.row[splits.split == "test"].tolist()
    rows = frame.iloc[test_rows.row - 1]
    np.testing.assert_allclose(test_rows.truth, rows.y, rtol=1e-12)
    outputs = load(run.path)(torch.tensor(rows[["a", "b"]].to_numpy())).detach()
    np.testing.assert_allclose(test_rows.prediction, outputs[:, 0], atol=1e-4)
    mse = ((test_rows.truth - test_rows.prediction) ** 2).mean()
    assert metrics["error/rmse_test"] == pytest.approx(mse**0.5, rel=1e-5)
    assert metrics["r2/test"] == pytest.approx(1 - mse / test_rows.truth.var(ddof=0), rel=1e-5)


def test_class_scores_match_formulas_and_balancing_raises_rare_recall(
    frame_and_overrides, train_run
):
    overrides, rare_recalls = (
        (*frame_and_overrides[1], "data.target=kind", "data.exclude=y", "train.lr=0.02"),
        [],
    )
    for weights in ("null", "balanced"):
        test_rows, metrics = read_test_results(
            train_run(*overrides, f"train.class_weights={weights}")
        )
        recalls = (test_rows.truth == test_rows.prediction).groupby(test_rows.truth).mean()
        assert metrics["balanced_accuracy/test"] == pytest.approx(recalls.mean())
        rare_probabilities, common_probabilities = (
            p.to_numpy() for _, p in test_rows.probability_rare.groupby(test_rows.truth)
        )
        pair_scores = (np.sign(rare_probabilities[:, None] - common_probabilities) + 1) / 2
        assert metrics["auc/test"] == pytest.approx(pair_scores.mean(), abs=2e-3)
        rare_recalls.append(recalls["rare"])
    assert rare_recalls[1] > rare_recalls[0] + 0.2


def test_class_weights_have_a_mean_of_one_over_the_training_rows(make_job):
    trainer = make_job("data=iris", "train.class_weights=[1,2,6]").trainer
    logits, labels = torch.randn(3, 3), torch.arange(3)
    row_losses = -logits.log_softmax(1).diagonal()
    assert trainer.loss(logits, labels) == pytest.approx(row_losses @ torch.tensor([1.0, 2, 6]) / 9)
    with pytest.raises(DsnError, match="setosa, versicolor, virginica"):
        make_job("data=iris", "train.class_weights=[1,2]")
    with pytest.raises(DsnError, match="regression"):
        make_job("data=diabetes", "train.class_weights=balanced")
