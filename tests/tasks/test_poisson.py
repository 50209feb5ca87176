"""`train.loss=poisson`, against scikit-learn and the generating rates."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from dsn_cli.runs.stored_data import load_run_dataset
from dsn_cli.tasks import create_task
from dsn_cli.tasks.certificate import CertifyOptions
from tests.support.tables import create_normal_table, write_table

QUICK_OVERRIDES = ("reg.lambda=1e-3", "train.weight_decay=0", "model.hidden=[8]", "train.epochs=10")


@pytest.fixture(scope="module")
def frame():
    frame, generator = create_normal_table(600), np.random.default_rng(1)
    return frame.assign(y=generator.poisson(np.exp(frame.a / 2)), w=generator.uniform(1, 5, 600))


@pytest.fixture(scope="module")
def run(frame, train_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "counts.csv"
    return train_run(
        *write_table(frame, path, *QUICK_OVERRIDES, "train.loss=poisson", "data.weight=w")
    )


def predict_means(run, frame):
    return (
        run.load_network()(torch.tensor(frame[["a", "b", "c"]].to_numpy())).detach()[:, 0].numpy()
    )


def test_predictions_are_positive_and_unbiased(run, frame):
    assert (predict_means(run, frame * 100) > 0).all()
    assert np.abs(np.log(predict_means(run, frame)) - frame.a / 2).mean() < 0.2
    training_frame = frame.iloc[load_run_dataset(run).rows["train"]]
    assert training_frame.w @ predict_means(run, training_frame) == pytest.approx(
        training_frame.w @ training_frame.y, rel=1e-5
    )


def test_scores_match_scikit_learn(run, frame, tmp_path, capsys):
    rows = pd.read_csv(run.path / "held_out.csv").query("split == 'test'")
    test_frame, logged_metrics = frame.iloc[rows.row - 1], run.read_summary()["metrics"]
    np.testing.assert_allclose(rows.prediction, predict_means(run, test_frame), rtol=1e-5)
    for key, score in {
        "poisson_deviance/test": metrics.mean_poisson_deviance,
        "error/rmse_test": metrics.root_mean_squared_error,
        "r2/test": metrics.r2_score,
    }.items():
        expected = score(rows.truth, rows.prediction, sample_weight=test_frame.w)
        assert logged_metrics[key] == pytest.approx(expected, rel=1e-5)
    test_frame.to_csv(path := tmp_path / "test.csv", index=False)
    assert main(["predict", str(run.path), str(path)]) == 0
    printed_deviance = capsys.readouterr().err.partition("Poisson deviance ")[2].split()[0]
    assert float(printed_deviance) == pytest.approx(
        logged_metrics["poisson_deviance/test"], rel=1e-4
    )


def test_certificate_bounds_the_logarithm(run):
    options = CertifyOptions("l1", True, {}, None, lambda message: None)
    content = create_task(run.load_network()).certify(load_run_dataset(run), options).content
    assert content["output"] == "logarithm of the prediction"
    point = torch.tensor([content["witness"]["input"]], dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(run.load_network().double()(point).log().sum(), point)
    assert content["lower"] == pytest.approx(gradient.abs().max().item(), rel=1e-3)
    assert content["lower"] <= content["upper"]


def test_incompatible_settings_are_rejected(make_job, run, frame, tmp_path):
    for table, overrides, message in (
        (frame.assign(y=frame.y - 1), (), "non-negative targets"),
        (frame.assign(y=0), (), "all training targets are 0"),
        (frame, ("lipschitz.max=1",), "cannot limit"),
        (frame, ("data.task=classification",), "is for regression"),
        (frame, ("train.loss=auto", f"train.start_from={run.path}"), "Set train.loss=poisson"),
    ):
        with pytest.raises(DsnError, match=message):
            make_job(*write_table(table, tmp_path / "t.csv", "train.loss=poisson", *overrides))
