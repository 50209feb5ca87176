"""Shortened runs of every preset in `experiments/`."""

from pathlib import Path

import pytest

from dsn_cli.sweeps.plan import make_plan

PRESETS = sorted(path.stem for path in (Path(__file__).parents[2] / "experiments").glob("*.yaml"))
SWEEP_PRESETS = ["baselines", "lambda_mu_grid", "lambda_sweep", "mu_sweep"]


# The denoiser and wasserstein presets have dedicated test modules.
@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(PRESETS) - {*SWEEP_PRESETS, "denoiser", "wasserstein"}))
def test_preset_trains_and_logs_valid_bound(train_run, measure_secant_slope, name):
    config = make_plan([f"experiment={name}"], False).jobs[0].config
    quick_overrides = ["train.epochs=1", f"train.finish={min(config.train.finish, 6)}"]
    if config.data.points is None:  # the real images would need a download
        quick_overrides += ["data=digits", "data.val_fraction=0.05", "data.test_fraction=0.85"]
    run = train_run(f"experiment={name}", *quick_overrides)
    summary = run.read_summary()
    assert summary["status"] == "finished", summary
    assert measure_secant_slope(run) <= summary["metrics"]["lipschitz/upper"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEP_PRESETS)
def test_sweep_preset_runs_on_other_data_and_writes_report(working_directory, name, monkeypatch):
    from dsn_cli.cli.main import main

    # Saving plots is slow.
    monkeypatch.setattr("dsn_cli.reporting.sweep_plots.save_figure", lambda *_, **__: None)
    plan = make_plan([f"experiment={name}"], False)
    assert len({job.config.seed for job in plan.jobs}) >= 3
    quick_overrides = ["seed=0", "train.epochs=1", "model.hidden=[2]", "tracking.plots=false"]
    arguments = [
        "-m",
        f"experiment={name}",
        "data=diabetes",
        "hydra/launcher=basic",
        *quick_overrides,
    ]
    assert main(["train", *arguments, "hydra.sweep.dir=s"]) == 0
    rows = (working_directory / "s/report/runs.csv").read_text().splitlines()[1:]
    assert len(rows) == sum(job.config.seed == 0 for job in plan.jobs) > 1
    assert all(",finished," in row for row in rows)


def test_sweep_preset_combines_with_training_preset():
    jobs = make_plan(["experiment=[s_shape,lambda_sweep]"], True).jobs
    assert {tuple(job.config.model.hidden) for job in jobs} == {(4, 4)}
    assert len({job.config.reg.lam for job in jobs}) > 1
