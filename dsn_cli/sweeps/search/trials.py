"""Assignment of values to search trials. The Optuna study is rebuilt from the run directories."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from filelock import FileLock

from dsn_cli import trust
from dsn_cli.config import Config
from dsn_cli.config.migrations import restore_config
from dsn_cli.errors import DsnError
from dsn_cli.files import check_format, write_json
from dsn_cli.formatting import quote_path
from dsn_cli.reporting.sweep_table import Setting, format_overrides, read_runs
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.search.axes import Axis, Point, count_settings, create_axes, find_untried_point
from dsn_cli.sweeps.search.space import FORMAT

_MAX_RANDOM_TRIALS = 10


def assign_trial_values(sweep: SweepDirectory, run: RunDirectory) -> None:
    """Write the trial's values to the config and record of `run`, sampling them if necessary.

    Does nothing unless `run` is a search job without values. The caller holds the run's lock.

    Raises:
        DsnError: If every setting has been tried, or a custom model is not trusted.
    """
    # In the stored keys `drawn` and `is_drawn`, "drawn" means sampled.
    if "trial" not in (run_record := run.read_record()) or run_record.get("is_drawn"):
        return
    with _edit_search_record(sweep) as sweep_record:
        space = sweep_record["search"]
        if (trial_key := str(run_record["trial"])) not in space["drawn"]:
            space["drawn"][trial_key] = _suggest_setting(sweep, space, run.read_config())
        stored_values = space["drawn"][trial_key]  # for a list, the value's index
        values = {
            key: space["lists"][key][value] if key in space["lists"] else value
            for key, value in stored_values.items()
        }
        for name in space["trials"][run_record["trial"]]:
            sweep_record["jobs"][name] = values | sweep_record["jobs"][name]
    config_index = 0
    for key, options in space["lists"].items():
        config_index = config_index * len(options) + stored_values[key]
    # The job differs from the first combination by its seed, and by what `dsn resume` changed.
    first_values = restore_config(space["configs"][0]).as_flat_dict()
    changes = {
        key: value
        for key, value in run.read_config().as_flat_dict().items()
        if value != first_values.get(key)
    }
    base_config = restore_config(space["configs"][config_index])
    span_values = {key: values[key] for key in space["spans"]}
    are_numbers = all(type(value) in (int, float) for value in span_values.values())
    if base_config.model.is_user_code and are_numbers and not trust.is_trust_enabled():
        # The user has trusted this call, and only its numeric arguments differ.
        trusted_directory = trust.get_trusted_directory(base_config.as_dict()["model"])
        trust.allow_call(
            base_config.replace_values(span_values).as_dict()["model"], trusted_directory
        )
    run.write_config(base_config.replace_values(changes | span_values))
    fixed_overrides = [
        text for text in run_record["overrides"] if text.partition("=")[0].lstrip("+") not in values
    ]
    job_name = run.path.resolve().relative_to(sweep.path.resolve()).as_posix()
    swept_values = sweep_record["jobs"][job_name]
    overrides = [
        *fixed_overrides,
        *(format_overrides({key: value}) for key, value in values.items()),
    ]
    run.update_record(name=format_overrides(swept_values), overrides=overrides, is_drawn=True)


def drop_surplus_trials(sweep: SweepDirectory) -> int:
    """Remove from the record the unsampled trials for which no untried setting is left.

    Only a stored search that planned more trials than settings has any. Their directories remain.
    Returns the number of removed trials. The caller holds the sweep's lock.
    """
    if "search" not in sweep.read_record():
        return 0
    with _edit_search_record(sweep) as record:
        space = record["search"]
        axes, trials = create_axes(space), space["trials"]
        tried_count = len(set(_read_sampled_points(space, axes).values()))
        untried_count = count_settings(axes.values(), len(trials)) - tried_count
        unsampled_trials = [
            job_names
            for trial_index, job_names in enumerate(trials)
            if job_names and str(trial_index) not in space["drawn"]
        ]
        for job_names in unsampled_trials[untried_count:]:
            while job_names:  # keep the empty list, since trials are identified by index
                del record["jobs"][job_names.pop()]
    return len(unsampled_trials[untried_count:])


@contextmanager
def _edit_search_record(sweep: SweepDirectory) -> Iterator[dict[str, Any]]:
    """Yield the sweep's record under the lock that serializes sampling, and then write it."""
    with FileLock(sweep.path / ".search.lock"):
        record = sweep.read_record()
        check_format(record["search"], FORMAT, sweep.path / sweep.RECORD)
        yield record
        write_json(sweep.path / sweep.RECORD, record)


def _read_sampled_points(space: dict[str, Any], axes: dict[str, Axis]) -> dict[int, Point]:
    return {
        int(trial): tuple(axis.to_coordinate(stored_values[key]) for key, axis in axes.items())
        for trial, stored_values in space["drawn"].items()
    }


def _suggest_setting(
    sweep: SweepDirectory, space: dict[str, Any], config: Config
) -> dict[str, Any]:
    """Return the stored values of TPE's sample, or of the nearest untried setting if it repeats."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    axes = create_axes(space)
    distributions = {key: axis.create_distribution() for key, axis in axes.items()}
    points = _read_sampled_points(space, axes)
    objective_count = 2 if config.search.aims == "score_and_bound" else 1
    seed = int(np.random.default_rng([space["configs"][0]["seed"], len(points)]).integers(2**31))
    random_trial_count = min(len(space["trials"]) // 3 + 1, _MAX_RANDOM_TRIALS)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trial_count)
    study = optuna.create_study(directions=["minimize"] * objective_count, sampler=sampler)
    runs = {run.name: run for run in read_runs(sweep)}
    for trial, point in points.items():
        setting = Setting({}, [runs[name] for name in space["trials"][trial]])
        has_ended = all(run.status in ("finished", "failed") for run in setting.runs)
        study.add_trial(
            optuna.create_trial(
                state=optuna.trial.TrialState["COMPLETE" if has_ended else "RUNNING"],
                values=_get_objectives(setting)[:objective_count] if has_ended else None,
                params=dict(zip(axes, point, strict=True)),
                distributions=distributions,
            )
        )
    sample = study.ask(distributions).params
    suggestion = tuple(axis.round_sample(sample[key]) for key, axis in axes.items())
    untried_point = find_untried_point(list(axes.values()), suggestion, set(points.values()), seed)
    if untried_point is None:
        raise DsnError(
            f"Every setting has been tried. Finish with `dsn resume {quote_path(sweep.path)}`."
        )
    return {
        key: axis.to_stored_value(coordinate)
        for (key, axis), coordinate in zip(axes.items(), untried_point, strict=True)
    }


def _get_objectives(setting: Setting) -> list[float]:
    """Return the validation error and log10 of the Lipschitz bound; infinite for a failed trial."""
    if len(setting.finished_runs) < len(setting.runs):
        return [math.inf] * 2
    bound = setting.compute_mean("lipschitz/upper")
    return [setting.compute_error("val"), math.log10(max(bound, 1e-30)) if bound >= 0 else math.inf]
