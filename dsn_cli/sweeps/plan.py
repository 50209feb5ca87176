"""Expansion of the command line into a validated config and an output directory for each job."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from dsn_cli.compose.composer import GROUPS, Composer, create_composer
from dsn_cli.compose.hydra_settings import check_hydra_settings, check_mode, get_launcher_settings
from dsn_cli.compose.jobs import (
    check_activation_keys,
    read_arguments,
    resolve_config,
    set_job_identity,
    set_output_directory,
)
from dsn_cli.compose.launchers import LauncherSettings
from dsn_cli.compose.overrides import MAX_JOBS, get_python_value, parse_override
from dsn_cli.config import Config, validate_config
from dsn_cli.errors import DsnError
from dsn_cli.runs.start import prepare_run_config
from dsn_cli.sweeps.search.space import (
    build_search_space,
    count_trials,
    get_first_override,
    is_searched,
    list_endpoint_overrides,
)
from dsn_cli.sweeps.validation import FRACTION_KEY, choose_validation_fractions

_MIN_SEARCH_ROUNDS = 5
_PREFIXES_OMITTED_FROM_NAME = ("hydra", "tracking.", "data.root")


@dataclass(frozen=True)
class PlannedJob:
    """A job that has not started.

    Attributes:
        config: The validated config. In a search, the searched keys hold placeholder values.
        overrides: The job's overrides outside `hydra`.
        swept: The job's value of each key that the sweep varies.
        path: The output directory, relative to the sweep directory in a sweep.
        has_default_split: Whether `data.val_fraction` has its default.
        trial: The trial index in a search, otherwise None.
    """

    config: Config
    overrides: list[str]
    swept: dict[str, Any]
    path: Path
    has_default_split: bool
    trial: int | None = None


@dataclass(frozen=True)
class Plan:
    """The jobs of one `dsn train` command.

    Attributes:
        name: The display name, derived from the overrides.
        jobs: The jobs in launch order.
        sweep_path: The sweep directory, or None for a single run.
        launcher: The settings under `hydra.launcher`.
        search: The `search` section of `sweep.json`, or None without a search.
    """

    name: str
    jobs: list[PlannedJob]
    sweep_path: Path | None
    launcher: LauncherSettings
    search: dict[str, Any] | None = None


def make_plan(arguments: list[str], multirun: bool, config_dirs: Sequence[str] = ()) -> Plan:
    """Compose and validate the config of every job, without creating its directory.

    Args:
        arguments: The command-line overrides.
        multirun: Whether `-m` was given. `search.trials` and `hydra.mode` also select a sweep.
        config_dirs: Additional directories of group options.

    Raises:
        DsnError: If an override or a config is invalid, or there are more than `MAX_JOBS` jobs.
    """
    overrides, config_dirs = read_arguments(arguments, config_dirs)
    with create_composer(config_dirs) as composer:
        first_tree = composer.compose(
            [get_first_override(override, composer.expand_sweep) for override in overrides.values()]
        )
        is_search = first_tree.search.trials is not None
        is_sweep = multirun or is_search or first_tree.hydra.mode == RunMode.MULTIRUN
        sweep_overrides = list(filter(Override.is_sweep_override, overrides.values()))
        if sweep_overrides and not is_sweep:
            raise DsnError(
                f"{sweep_overrides[0].input_line} has several values. Add -m to sweep them, or "
                "write a list as [a,b] and a string with a comma in inner quotes: \"KEY='a,b'\"."
            )
        set_job_identity(first_tree, list(overrides.values()), 0)
        sweep_path = Path(first_tree.hydra.sweep.dir).expanduser() if is_sweep else None
        launcher = get_launcher_settings(first_tree)
        check_mode(overrides, launcher, is_sweep)
        if is_search:
            check_hydra_settings(composer, first_tree)
            jobs, search = _plan_search_jobs(
                composer, _read_sweeper_params(first_tree) | overrides, sweep_path
            )
            if (
                "array_parallelism" in launcher
                and "hydra.launcher.array_parallelism" not in overrides
            ):
                # The sampler cannot use the results of concurrent trials.
                max_parallelism = max(len(jobs) // _MIN_SEARCH_ROUNDS, 2)
                launcher["array_parallelism"] = min(launcher["array_parallelism"], max_parallelism)
        else:
            jobs, search = _plan_grid_jobs(composer, overrides, sweep_path), None
    if len({job.path for job in jobs}) < len(jobs):
        raise DsnError(
            "hydra.sweep.subdir gives two jobs the same directory. Use ${hydra.job.num}."
        )
    configs = (
        list(map(validate_config, search["configs"])) if search else [job.config for job in jobs]
    )
    check_activation_keys(
        configs, [key for key, override in overrides.items() if not override.is_delete()]
    )
    name_arguments = [
        text for text in arguments if not text.lstrip("+").startswith(_PREFIXES_OMITTED_FROM_NAME)
    ]
    return Plan(" ".join(name_arguments)[:250] or "defaults", jobs, sweep_path, launcher, search)


def _plan_grid_jobs(
    composer: Composer, command_line_overrides: dict[str, Override], sweep_path: Path | None
) -> list[PlannedJob]:
    grid = list(_expand_grid(composer, command_line_overrides, sweep_path))
    jobs = [_plan_job(composer, *point, index, sweep_path) for index, point in enumerate(grid)]
    for index, split_override in _find_split_overrides(jobs).items():
        overrides, swept_keys = grid[index]
        jobs[index] = _plan_job(
            composer, [*overrides, split_override], swept_keys, index, sweep_path
        )
    return jobs


def _find_split_overrides(jobs: list[PlannedJob]) -> dict[int, Override]:
    """Return the overrides that make the validation scores comparable, by index in `jobs`."""
    configs = {index: job.config for index, job in enumerate(jobs) if job.has_default_split}
    fractions = choose_validation_fractions(list(configs.values()))
    return {
        index: parse_override(f"{FRACTION_KEY}={fraction}")
        for (index, config), fraction in zip(configs.items(), fractions, strict=True)
        if fraction != config.data.val_fraction
    }


def _expand_grid(
    composer: Composer, command_line_overrides: dict[str, Override], sweep_path: Path | None
) -> Iterator[tuple[Sequence[Override], list[str]]]:
    """Yield the overrides and the swept keys of each job."""
    # An experiment may define additional sweep axes, so the groups are expanded first.
    group_options = [
        composer.expand_sweep(override)
        for key, override in command_line_overrides.items()
        if key in GROUPS
    ]
    hydra_overrides = [
        override for override in command_line_overrides.values() if override.is_hydra_override()
    ]
    for group_overrides in itertools.product(*group_options):
        tree = composer.compose([*group_overrides, *hydra_overrides])
        check_hydra_settings(composer, tree)
        axes = (_read_sweeper_params(tree) if sweep_path else {}) | command_line_overrides
        swept_keys = [key for key, override in axes.items() if override.is_sweep_override()]
        job_axes = list(
            (axes | {override.key_or_group: override for override in group_overrides}).values()
        )
        if composer.count_jobs(job_axes) * math.prod(map(len, group_options)) > MAX_JOBS:
            raise DsnError(f"The sweep has over {MAX_JOBS:,} jobs. Sweep fewer values.")
        axis_values = list(map(composer.expand_sweep, job_axes))
        for overrides in itertools.product(*axis_values):
            yield overrides, swept_keys


def _read_sweeper_params(tree: DictConfig) -> dict[str, Override]:
    """Return the overrides that `hydra.sweeper.params` defines, by key."""
    params = tree.hydra.sweeper.params or {}
    overrides = (
        parse_override(f"{key}={_format_sweep_values(value)}") for key, value in params.items()
    )
    return {override.key_or_group: override for override in overrides}


def _plan_search_jobs(
    composer: Composer, axes: dict[str, Override], sweep_path: Path | None
) -> tuple[list[PlannedJob], dict[str, Any]]:
    """Return the jobs and the search record. Searched keys hold their first value until launch."""

    def plan_trial_job(overrides: Sequence[Override], job_index: int = 0) -> PlannedJob:
        return _plan_job(composer, overrides, repetition_keys, job_index, sweep_path)

    repetition_keys = [
        key
        for key, override in axes.items()
        if override.is_sweep_override() and not is_searched(override)
    ]
    endpoints = list_endpoint_overrides(list(axes.values()), composer.expand_sweep)
    endpoint_jobs = list(map(plan_trial_job, itertools.chain.from_iterable(endpoints)))
    split_overrides = _find_split_overrides(endpoint_jobs)
    if split_overrides and all(job.has_default_split for job in endpoint_jobs):
        axes = axes | {FRACTION_KEY: next(iter(split_overrides.values()))}
    space = build_search_space(
        list(axes.values()),
        composer.expand_sweep,
        lambda overrides: plan_trial_job(overrides).config,
    )
    trial_count = count_trials(space)
    jobs_per_trial = composer.count_jobs(axes[key] for key in repetition_keys)
    if trial_count * jobs_per_trial > MAX_JOBS:
        raise DsnError(f"The search has over {MAX_JOBS:,} jobs. Lower search.trials.")
    axis_values = [
        composer.expand_sweep(override)
        if key in repetition_keys
        else [get_first_override(override, composer.expand_sweep)]
        for key, override in axes.items()
    ]
    jobs = [
        replace(plan_trial_job(overrides, job_index), trial=job_index // jobs_per_trial)
        for job_index, overrides in enumerate([*itertools.product(*axis_values)] * trial_count)
    ]
    job_names = [
        [job.path.as_posix() for job in trial_jobs]
        for trial_jobs in itertools.batched(jobs, jobs_per_trial, strict=True)
    ]
    return jobs, space | {"trials": job_names, "drawn": {}}


def _plan_job(
    composer: Composer,
    overrides: Sequence[Override],
    swept_keys: list[str],
    job_index: int,
    sweep_path: Path | None,
) -> PlannedJob:
    composition = composer.create_composition(overrides)
    tree = composition.tree
    override_strings = set_job_identity(tree, overrides, job_index)
    directory = set_output_directory(tree, sweep_path)
    overrides_by_key = {override.key_or_group: override for override in overrides}
    config = prepare_run_config(resolve_config(tree), overrides_by_key)
    flat_values = config.as_flat_dict()
    swept_values = {
        key: flat_values[key] if key in flat_values else get_python_value(overrides_by_key[key])
        for key in swept_keys
    }
    has_default_split = composition.is_default(FRACTION_KEY)
    return PlannedJob(config, override_strings, swept_values, directory, has_default_split)


def _format_sweep_values(value: Any) -> str:
    return ",".join(map(str, value)) if OmegaConf.is_list(value) else str(value)
