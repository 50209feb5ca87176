"""Calibrated probabilities under a Lipschitz constant."""

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli.cli.main import main
from dsn_cli.tasks.calibration import calibrate_logits, fit_logit_scales


@pytest.mark.parametrize("scales", [[3.0, 3.0], [0.5, 4.0], [1.0, 2.0, 5.0]])
@pytest.mark.parametrize("logit_unit", [1e-6, 1e3])
def test_known_scales_are_recovered(scales, logit_unit):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(30_000, len(scales), generator=generator).double()
    weights = torch.exp(torch.tensor(scales) * (logits - logits.max(1).values[:, None]))
    labels = weights.multinomial(1, generator=generator)[:, 0]
    fitted_scales = fit_logit_scales(logits * logit_unit, labels)
    assert np.array(fitted_scales) * logit_unit == pytest.approx(scales, rel=0.07)
    assert torch.equal(
        calibrate_logits(logits * logit_unit, fitted_scales).argmax(1), logits.argmax(1)
    )


def test_error_free_split_gives_probabilities_below_one():
    logits = torch.tensor([[1.0, 0.0], [0.0, 1.0]]).double().repeat(5, 1)
    scales = fit_logit_scales(logits, logits.argmax(1))
    assert calibrate_logits(logits, scales).softmax(1).max() == pytest.approx(21 / 22, abs=1e-3)


def test_constrained_classifier_predicts_true_probabilities(train_run, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=6000) / 5, "z": rng.normal(size=6000)})
    true_probability = 1 / (1 + np.exp(2 - 10 * frame.x))
    frame["y"] = (rng.random(6000) < true_probability).astype(int)
    frame.to_csv(path := tmp_path / "table.csv", index=False)
    run = train_run(
        *("data=csv", f"data.path={path}", "data.target=y", "recipe=plain", "model.hidden=[8]"),
        *("lipschitz.max=1", "train.epochs=5", "data.val_fraction=0.3"),
    )
    assert main(["predict", str(run.path), str(path), "--out", str(tmp_path / "out.csv")]) == 0
    predictions = pd.read_csv(tmp_path / "out.csv")
    assert predictions.probability_1.mean() == pytest.approx(frame.y.mean(), abs=0.02)
    assert (predictions.probability_1 - true_probability).abs().mean() < 0.04
    logits = run.load_network()(torch.tensor(frame[["x", "z"]].to_numpy()))
    assert predictions.prediction.tolist() == logits.argmax(1).tolist()
    assert ((predictions.probability_1 > 0.5) == predictions.prediction).all()
