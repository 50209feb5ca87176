"""Regression keeps outlier targets by default, and is robust to outlier inputs."""

import numpy as np
import pytest
import torch

from tests.support.tables import create_normal_table, write_table

QUICK_OVERRIDES = (
    "reg.lambda=1e-4",
    "train.weight_decay=0",
    "train.epochs=25",
    "model.hidden=[16]",
)


@pytest.fixture
def fit_and_predict(train_run, tmp_path):
    def fit_frame(frame):
        network = train_run(
            *write_table(frame, tmp_path / "table.csv", *QUICK_OVERRIDES)
        ).load_network()
        return network(torch.tensor(frame.drop(columns="y").to_numpy())).detach()[:, 0].numpy()

    return fit_frame


def test_outlier_targets_contribute_to_the_mean(fit_and_predict):
    frame = create_normal_table(1000)
    frame["y"] = 100 + 10 * frame.y + 25_000 * (frame.index % 100 == 0)
    assert fit_and_predict(frame).mean() == pytest.approx(frame.y.mean(), rel=0.35)


def test_rare_predictable_cost_is_learned(fit_and_predict):
    frame = create_normal_table(900).assign(c=(np.arange(900) % 75 == 0) * 1.0)
    frame["y"] = 100 + 10 * frame.y + 5000 * frame.c
    assert fit_and_predict(frame)[frame.c == 1] == pytest.approx(5100, rel=0.03)


def test_column_with_sentinel_inputs_remains_predictive(fit_and_predict):
    frame = create_normal_table(500)
    frame["y"] = frame.a + frame.y / 10
    frame.loc[:4, "a"] = -999_999
    assert np.std((fit_and_predict(frame) - frame.y)[5:]) < 0.2
