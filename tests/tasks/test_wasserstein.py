"""`experiment=wasserstein`, against exact optimal transport."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.cli.single_run import print_outcome
from dsn_cli.errors import DsnError

QUICK_OVERRIDES = (
    "experiment=wasserstein",
    "model.hidden=[16,16]",
    "train.epochs=40",
    "reg.lambda=1e-4",
)


def write_groups(path, group_a, group_b):
    """Write two groups of rows to `path`; return the overrides that load them."""
    frame = pd.DataFrame(np.vstack([group_a, group_b])).add_prefix("x")
    frame.assign(group=["a"] * len(group_a) + ["b"] * len(group_b)).to_csv(path, index=False)
    return "data=csv", f"data.path={path}", "data.target=group"


@pytest.mark.slow
def test_1d_distance_matches_scipy_for_unequal_groups_with_duplicates(train_run, tmp_path, capsys):
    rng = np.random.default_rng(0)
    group_a, group_b = 100 * rng.poisson(6, (1500, 1)), 100 * rng.choice([1, 11], (500, 1))
    run = train_run(*QUICK_OVERRIDES, *write_groups(tmp_path / "t.csv", group_a, group_b))
    held_out, metrics = pd.read_csv(run.path / "held_out.csv"), run.read_summary()["metrics"]
    test_rows = held_out[held_out.split == "test"].assign(
        x=lambda t: np.vstack([group_a, group_b])[t.row - 1, 0]
    )
    a, b = (test_rows[test_rows.truth == group] for group in "ab")
    assert (len(a), len(b)) == pytest.approx((450, 150), abs=1)
    assert 0.98 <= metrics["wasserstein/test"] / wasserstein_distance(a.x, b.x) <= 1
    assert metrics["wasserstein/test"] == pytest.approx(b.critic.mean() - a.critic.mean())
    assert metrics["wasserstein_se/test"] == pytest.approx(np.hypot(a.critic.sem(), b.critic.sem()))
    print_outcome(run)
    assert "lower bound" in capsys.readouterr().out
    assert main(["predict", str(run.path), str(tmp_path / "t.csv")]) == 0
    assert "Wasserstein-1 is at least about" in capsys.readouterr().err


@pytest.mark.slow
def test_2d_distance_matches_optimal_assignment_for_unequal_scales(train_run, tmp_path):
    rng = np.random.default_rng(0)
    group_a, group_b = rng.normal([[[0, 50]], [[1, 50]]], [[[1, 3]], [[1, 9]]], (2, 700, 2))
    run = train_run(
        *QUICK_OVERRIDES, *write_groups(tmp_path / "t.csv", group_a, group_b), "tracking.plots=true"
    )
    costs = cdist(group_a, group_b)
    mean_a, mean_b = (
        load(run.path)(torch.from_numpy(group)).mean() for group in (group_a, group_b)
    )
    assert 0.97 <= (mean_b - mean_a) / costs[linear_sum_assignment(costs)].mean() <= 1
    assert (run.path / "plots/fit.pdf").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data=iris", "two groups of rows, but the data has 3"),
        ("data=diabetes", "has none"),
        ("lipschitz.max=2", "a critic needs"),
        ("data.val_fraction=0.004", "val split needs two rows of each group"),
    ],
)
def test_invalid_groups_and_settings_are_rejected(make_job, override, message):
    with pytest.raises(DsnError, match=message):
        make_job(*QUICK_OVERRIDES, override)
