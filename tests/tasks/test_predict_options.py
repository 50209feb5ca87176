"""`dsn predict --interval` and `--explain`, from a stored run."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface, Network, Scaling
from dsn_cli.tasks import create_task
from tests.support.tables import write_table

OVERRIDES = (
    *("recipe=plain", "model.hidden=[16]", "train.epochs=12", "train.lr=0.02", "knots.rounds=0"),
    *("data.val_fraction=0.4", "data.test_fraction=0", "train.log_every=12"),
)


def create_table(row_count, seed):
    """Return inputs of several kinds, and y = 3a + 2·[north] with noise that grows in b."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=row_count), "b": rng.uniform(size=row_count)})
    frame["region"] = rng.choice(["north", "south", "west"], row_count)
    frame["sparse"] = np.where(rng.random(row_count) < 0.3, np.nan, rng.normal(size=row_count))
    noise = (0.2 + 2 * frame.b) * rng.normal(size=row_count)
    return frame.assign(y=3 * frame.a + 2 * (frame.region == "north") + noise)


@pytest.fixture(scope="module")
def train_table(train_run, tmp_path_factory):
    def train_on_frame(frame, *overrides):
        path = tmp_path_factory.mktemp("table") / "train.csv"
        run = train_run(*write_table(frame, path, *OVERRIDES, *overrides))
        path.unlink()  # the stored model must suffice
        return run.path

    return train_on_frame


@pytest.fixture(scope="module")
def regression_run(train_table):
    return train_table(create_table(2000, seed=0))


@pytest.fixture
def predict_frame(tmp_path):
    def run_predict(run_path, frame, *flags):
        frame.to_csv(source := tmp_path / "in.csv", index=False)
        destination = tmp_path / "out.csv"
        status = main(["predict", str(run_path), str(source), "--out", str(destination), *flags])
        return None if status else pd.read_csv(destination)

    return run_predict


def sum_explanation(result):
    return result.filter(regex="^(baseline|contribution_)").sum(axis=1).to_numpy()


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_intervals_cover_unseen_rows_and_follow_the_noise(regression_run, predict_frame, level):
    frame = create_table(4000, seed=1)
    result = predict_frame(regression_run, frame, "--interval", str(level))
    assert list(result) == ["prediction", "lower", "upper"]
    assert frame.y.between(result.lower, result.upper).mean() == pytest.approx(level, abs=0.04)
    widths = result.upper - result.lower
    assert widths[frame.b > 0.8].mean() > 2 * widths[frame.b < 0.2].mean()


def test_ensemble_is_calibrated_out_of_fold(train_table, predict_frame):
    run = train_table(create_table(1500, seed=0), "model.members=8", "data.val_fraction=0")
    frame = create_table(3000, seed=1)
    result = predict_frame(run, frame, "--interval", "0.8")
    assert frame.y.between(result.lower, result.upper).mean() == pytest.approx(0.8, abs=0.03)


def test_contributions_recover_the_true_terms(regression_run, predict_frame):
    frame = create_table(100, seed=1)
    result = predict_frame(regression_run, frame, "--explain", "--keep", "a")
    names = [f"contribution_{name}" for name in ("a", "b", "region", "sparse")]
    assert list(result) == ["a", "prediction", "baseline", *names]
    assert sum_explanation(result) == pytest.approx(result.prediction, abs=1e-5)
    assert result.baseline.unique() == pytest.approx([2 / 3], abs=0.3)
    expected = np.c_[3 * frame.a, [0] * 100, 2 * (frame.region == "north") - 2 / 3, [0] * 100]
    assert (result[names] - expected).abs().mean().max() < 0.3
    subset = predict_frame(regression_run, frame[70:3:-7], "--explain")
    assert np.array_equal(subset[names], result[names][70:3:-7])


def test_poisson_with_two_targets_and_weights(train_table, predict_frame):
    def create_counts(row_count, seed):
        frame, rng = create_table(row_count, seed), np.random.default_rng(seed + 9)
        counts = rng.poisson(np.exp([frame.a, 3 * frame.b]))
        return frame.assign(y=counts[0], z=counts[1], w=rng.uniform(1, 2, row_count))

    overrides = "data.target=[y,z]", "train.loss=poisson", "data.weight=w"
    run, frame = train_table(create_counts(1200, seed=0), *overrides), create_counts(600, seed=1)
    result = predict_frame(run, frame, "--interval", "0.9", "--explain")
    for target in "yz":
        lower, upper = result[f"lower_{target}"], result[f"upper_{target}"]
        assert lower.min() == 0
        assert frame[target].between(lower, upper).mean() == pytest.approx(0.9, abs=0.05)
        total = sum_explanation(result.filter(regex=f"_{target}$"))
        assert total == pytest.approx(result[f"prediction_{target}"], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("overrides", [(), ("lipschitz.max=2",)])
@pytest.mark.parametrize("thresholds", [[1], [-1, 2]])
def test_contributions_sum_to_the_logit_of_the_written_probability(
    train_table, predict_frame, capsys, thresholds, overrides
):
    frame = create_table(300, seed=0).assign(e=0.0, f=np.arange(300) % 7, g=np.arange(300) % 11)
    frame["y"] = np.array(["a", "b", "c"])[np.digitize(frame.y, thresholds)]
    run = train_table(frame, "train.epochs=4", *overrides)
    result = predict_frame(run, frame[:30], "--explain")
    probabilities = result.filter(like="probability_")
    expected = probabilities.max(axis=1) if len(thresholds) > 1 else result.probability_b
    assert 1 / (1 + np.exp(-sum_explanation(result))) == pytest.approx(expected, abs=1e-5)
    assert predict_frame(run, frame, "--interval", "0.9") is None
    assert "--interval does not apply to a classification run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--interval", "90"], "must be in (0, 1)"),
        (["--interval", "0"], "must be in (0, 1)"),
        (["--interval", "nan"], "must be in (0, 1)"),
        (["--interval", "0.9999"], "Use at most 0.99875"),
        (["--interval", "0.9", "--keep", "lower"], "the output has a column of that name"),
    ],
)
def test_invalid_request_is_an_error(regression_run, predict_frame, capsys, flags, message):
    assert predict_frame(regression_run, create_table(3, seed=1).assign(lower=1), *flags) is None
    assert message in capsys.readouterr().err


def test_model_of_an_earlier_format_is_explained_but_has_no_intervals(
    regression_run, predict_frame, tmp_path, capsys
):
    run, frame = shutil.copytree(regression_run, tmp_path / "old"), create_table(5, seed=1)
    stored = torch.load(run / "model.pt")
    del stored["background"], stored["residual_model"]
    torch.save(stored | {"format": 3}, run / "model.pt")
    result = predict_frame(run, frame, "--explain")
    assert sum_explanation(result) == pytest.approx(result.prediction, abs=1e-5)
    assert "no stored background" in capsys.readouterr().out
    assert predict_frame(run, frame, "--interval", "0.9") is None
    assert "no calibration for intervals" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("interface", "message"),
    [
        (Interface((2,), 2), "takes images or an array"),
        (Interface((2,), 2, None, ["a", "a_b"], ["b_c", "c"]), "header 'contribution_a_b_c'"),
    ],
)
def test_unexplainable_model_is_an_error(interface, message):
    network = Network(torch.nn.Linear(2, 2), interface, Scaling(), Scaling())
    with pytest.raises(DsnError, match=message):
        create_task(network).build_explanation_columns(np.zeros((1, 2)))
