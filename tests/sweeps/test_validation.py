"""Tests that a sweep's jobs are ranked on the same validation rows."""

from pathlib import Path

import pytest

from dsn_cli.sweeps.plan import make_plan

TABLE_OVERRIDES = ("data=csv", "data.path=a.csv", "data.target=y")


def plan_fractions(*overrides):
    """Return `data.val_fraction` of each job of a grid, or of each stored config of a search."""
    plan = make_plan(list(overrides), True)
    configs = plan.search["configs"] if plan.search else [job.config.as_dict() for job in plan.jobs]
    return [config["data"]["val_fraction"] for config in configs]


@pytest.mark.parametrize("search_overrides", [[], ["search.trials=2"]], ids=["grid", "search"])
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.members=1,8"], 0.1),
        (["model.members=4,8"], 0.1),
        (["model.hidden=[],[8]"], 0.1),
        (["recipe=table,plain"], 0.1),
        (["reg.lambda=0.1,1"], 0),
        (["model.members=4,8", "data.val_fraction=0"], 0),
        (["model.members=1,8", "data.val_fraction=0.3"], 0.3),
    ],
)
def test_jobs_share_validation_fraction(overrides, search_overrides, expected):
    assert plan_fractions(*TABLE_OVERRIDES, *overrides, *search_overrides) == [expected] * 2


def test_searched_range_of_members_has_validation_split():
    assert plan_fractions(*TABLE_OVERRIDES, "model.members=range(1,9)", "search.trials=2") == [0.1]


def test_fraction_in_experiment_file_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("data: {val_fraction: 0}")
    assert plan_fractions(*TABLE_OVERRIDES, "experiment=mine.yaml", "model.members=4,8") == [0, 0]


def test_data_sets_keep_their_own_defaults():
    assert plan_fractions("data=wine,circle", "model.hidden=[4],[8]") == [0.1, 0.1, 0.5, 0.5]


def test_added_fraction_is_recorded_in_overrides():
    ensemble_job = make_plan([*TABLE_OVERRIDES, "model.members=1,8"], True).jobs[1]
    assert ensemble_job.overrides[-1] == "data.val_fraction=0.1"
    assert ensemble_job.swept == {"model.members": 8}
