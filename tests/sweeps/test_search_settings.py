"""A search tries each distinct setting at most once."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dsn_cli.cli.main import main
from dsn_cli.compose.overrides import parse_override
from dsn_cli.compose.ranges import expand_range
from dsn_cli.errors import DsnError
from dsn_cli.reporting.sweep_table import RunResult, group_by_setting, read_runs
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps import sweep as sweep_module
from dsn_cli.sweeps.launch.worker import fail_orphaned_job
from dsn_cli.sweeps.plan import make_plan
from dsn_cli.sweeps.search.trials import assign_trial_values
from tests.support.runs import QUICK_OVERRIDES

RELEASED_SEARCH = Path(__file__).parents[1] / "released/da70bc6/search"


def create_search(directory, *overrides):
    """Write the directories of a search, without MLflow and without starting a job."""
    plan = make_plan(["data=wine", "device=cpu", *overrides], True)
    sweep = SweepDirectory(directory)
    sweep.initialize_record(
        {"jobs": {str(job.path): job.swept for job in plan.jobs}, "search": plan.search}
    )
    for job in plan.jobs:
        run = sweep.get_job(job.path)
        run.create(run.path, job.config, "", job.overrides, trial=job.trial)
    return sweep


def read_settings(sweep, keys):
    return sorted(
        tuple(run.read_config().as_flat_dict()[key] for key in keys) for run in sweep.list_jobs()
    )


def complete_trials(sweep):
    for run in sweep.list_jobs():
        if run.read_summary() is None:
            assign_trial_values(sweep, run)
            scores = {"accuracy/train": 1, "accuracy/val": run.read_config().train.lr}
            run.write_summary("finished", scores)


@pytest.mark.slow
@pytest.mark.parametrize(
    "axes",
    [
        {
            "train.lr=0.01,0.02,0.03": [0.01, 0.02, 0.03],
            "train.batch_size=8,16,32,64": [8, 16, 32, 64],
        },
        {"train.warmup=range(0,0.95,0.3)": [0, 0.3, 0.6, 0.9], "train.lr=0.1,1e-1,1": [0.1, 1]},
        {"train.batch_size=tag(log,interval(2,9))": range(2, 10)},
        {"train.batch_size=range(40,8,-8)": [16, 24, 32, 40]},
        {"train.lr=interval(0.9998,1.002)": [0.9998, 0.9999, 1, 1.001, 1.002]},
        {"train.lr=interval(0.10004,0.10016)": [0.10004, 0.1001, 0.10016]},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("surplus_count", [0, 5])
def test_every_setting_is_tried_once(axes, surplus_count, tmp_path):
    expected = sorted(itertools.product(*axes.values()))
    sweep = create_search(tmp_path, *axes, f"search.trials={len(expected) + surplus_count}")
    complete_trials(sweep)
    assert read_settings(sweep, [text.partition("=")[0] for text in axes]) == expected


def test_concurrent_trials_differ_and_share_their_setting_across_seeds(tmp_path):
    sweep = create_search(tmp_path, "train.batch_size=range(1,7)", "seed=0,1", "search.trials=6")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda run: assign_trial_values(sweep, run), sweep.list_jobs()))
    expected = list(itertools.product(range(1, 7), (0, 1)))
    assert read_settings(sweep, ["train.batch_size", "seed"]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("range(0,0.95,0.3)", [0.0, 0.3, 0.6, 0.9]),
        ("range(0,0.9,0.3)", [0.0, 0.3, 0.6]),
        ("range(0.9,-0.1,-0.3)", [0.9, 0.6, 0.3, 0.0]),
        ("range(1e-5,4e-5,1e-5)", [1e-5, 2e-5, 3e-5]),
    ],
)
def test_grid_and_search_have_the_same_range_values(text, expected, tmp_path):
    override = f"train.warmup={text}"
    assert expand_range(parse_override(override), 10) == expected
    assert [job.config.train.warmup for job in make_plan([override], True).jobs] == expected
    sweep = create_search(tmp_path, override, "search.trials=9")
    complete_trials(sweep)
    assert read_settings(sweep, ["train.warmup"]) == [(value,) for value in sorted(expected)]


@pytest.mark.parametrize("text", ["range(0,1,0)", "range(0,inf,0.1)", "range(1,0,0.1)"])
@pytest.mark.parametrize("search_overrides", [[], ["search.trials=2"]])
def test_invalid_range_is_rejected(text, search_overrides):
    with pytest.raises(DsnError, match=r"train\.warmup=range"):
        make_plan([f"train.warmup={text}", *search_overrides], True)


@pytest.mark.slow
def test_surplus_trials_are_reported(working_directory, monkeypatch, capsys):
    monkeypatch.setattr(sweep_module, "_launch_jobs", lambda *_: None)
    main(["train", "data=iris", "train.lr=0.1,0.2", "search.trials=5", "hydra.sweep.dir=s"])
    output = capsys.readouterr().out
    assert "search.trials=5 exceeds the number of distinct settings, 2" in output
    assert "2 of 2 jobs to run" in output


@pytest.mark.parametrize(
    ("lr_span", "expected_rates"),
    [
        ({"low": 0.01, "high": 0.03, "step": 0.01}, [0.01, 0.02, 0.03]),
        ({"low": 0.03, "high": 0.05999999999999999, "step": 0.03}, [0.03, 0.06]),
    ],
)
@pytest.mark.slow
def test_released_search_samples_only_untried_settings(
    lr_span, expected_rates, working_directory, monkeypatch
):
    """Trials 1 and 2 are reset to unsampled, and `reg.lambda` is fixed to the value of trial 0."""
    monkeypatch.setattr(sweep_module, "generate_report", lambda *_: None)
    sweep = SweepDirectory(Path(shutil.copytree(RELEASED_SEARCH, "search")))
    record = sweep.read_record()
    record["search"]["spans"]["train.lr"] = lr_span
    record["search"]["spans"]["reg.lambda"] |= {"low": 0.0004522, "high": 0.0004522}
    for name in "12":
        del record["search"]["drawn"][name]
        record["jobs"][name] = {}
        run = sweep.get_job(name)
        for path in run.path.iterdir():
            if path.name not in ("run.json", "config.yaml"):
                path.unlink()
        run.update_record(is_drawn=False)
    Path("search/sweep.json").write_text(json.dumps(record))

    assert main(["resume", "search"]) == 0
    assert read_settings(sweep, ["train.lr"]) == [(rate,) for rate in expected_rates]
    assert {run.read_status() for run in sweep.list_jobs()} == {"finished"}


@pytest.mark.slow
def test_unsampled_job_resumes_individually_from_relative_path(working_directory, monkeypatch):
    monkeypatch.setattr(sweep_module, "_launch_jobs", lambda *_: None)
    main(["train", *QUICK_OVERRIDES, "train.lr=0.01,0.02", "search.trials=2", "hydra.sweep.dir=s"])
    assert main(["resume", "s/1"]) == 0
    sweep = SweepDirectory.open("s")
    assert sweep.read_record()["jobs"]["1"] == {
        "train.lr": sweep.get_job("1").read_config().train.lr
    }


def test_duplicate_run_counts_as_one_sample():
    def create_run(seed, accuracy, seconds):
        metrics = {"accuracy/val": accuracy, "time": seconds}
        return RunResult("", "finished", "", {"train.lr": 0.1, "seed": seed}, metrics, {})

    runs = [create_run(0, 0.5, 1), create_run(0, 0.5, 2), create_run(1, 0.5, 3)]
    (setting,) = group_by_setting(runs)
    assert setting.runs == [runs[0], runs[2]]


def test_trial_canceled_before_sampling_gets_untried_setting_on_resume(tmp_path):
    sweep = create_search(tmp_path, "train.lr=0.01,0.02,0.03", "search.trials=3")
    fail_orphaned_job(sweep.get_job("1"), "The job was canceled.")
    complete_trials(sweep)
    assert [len(setting.finished_runs) for setting in group_by_setting(read_runs(sweep))] == [
        1,
        0,
        1,
    ]
    sweep.get_job("1").reopen()
    complete_trials(sweep)
    assert read_settings(sweep, ["train.lr"]) == [(0.01,), (0.02,), (0.03,)]
