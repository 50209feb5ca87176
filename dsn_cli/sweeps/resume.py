"""Resumption of a run or a sweep. A failed check leaves every directory unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.override_parser.types import Override

from dsn_cli.compose.overrides import PATH_KEYS
from dsn_cli.config import Config
from dsn_cli.errors import DsnError
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.sweeps.changes import (
    apply_config_overrides,
    apply_launcher_overrides,
    check_configs,
    needs_training,
)
from dsn_cli.sweeps.launch.settings import get_launcher_name
from dsn_cli.sweeps.search.trials import assign_trial_values, drop_surplus_trials
from dsn_cli.sweeps.sweep import finalize_sweep, reopen_sweep, run_sweep
from dsn_cli.tracking.stores import resolve_store_uri
from dsn_cli.tracking.tracker import Tracker

_LOCK_TIMEOUT_SECONDS = 10  # the jobs of a killed sweep need a few seconds to stop


@contextmanager
def prepare_run_resume(run: RunDirectory, overrides: list[Override]) -> Iterator[Config | None]:
    """Yield the config with which to resume `run`, or None if it needs no training.

    If `run` is a job of a sweep and needs training, the context holds the sweep's lock, and updates
    the sweep's status and report on exit.

    Raises:
        DsnError: If `overrides` are invalid for this run, or another process holds a lock.
    """
    if (sweep := SweepDirectory.find_parent_sweep(run)) is not None and run.read_summary() is None:
        with run.acquire_lock():
            assign_trial_values(sweep, run)
    config = apply_config_overrides([run], overrides)[run]
    if not needs_training(run, config):
        if config != run.read_config():
            check_configs({run: config}, is_local=True)
            with run.acquire_lock():
                run.write_config(config)
        with Tracker(resolve_store_uri(run), config.tracking.experiment) as tracker:
            tracker.start_sync(run.path)
        yield None
    elif sweep is None:
        yield config  # `Job` validates the config before it writes any file
    else:
        _reject_swept_keys(sweep, overrides)
        check_configs({run: config}, is_local=True)
        with sweep.acquire_lock():
            reopen_sweep(sweep)  # the sweep's report includes this run
            try:
                yield config
            finally:
                finalize_sweep(sweep)
        with Tracker(resolve_store_uri(sweep), config.tracking.experiment) as tracker:
            tracker.start_sync(sweep.path)


def resume_sweep(sweep: SweepDirectory, overrides: list[Override]) -> int:
    """Run the sweep's jobs that need training under `overrides`, and return the exit code."""
    record = sweep.read_record()
    launcher = apply_launcher_overrides(
        record["launcher"], list(filter(_is_launcher_override, overrides))
    )
    is_local = get_launcher_name(launcher) != "submitit_slurm"
    _reject_swept_keys(sweep, overrides)
    if "planned" in record:
        with sweep.acquire_lock():
            sweep.create_job_directories()
    configs = apply_config_overrides(
        sweep.list_jobs(),
        [override for override in overrides if not _is_launcher_override(override)],
    )
    check_configs(configs, is_local)
    # An unchanged job may still be queued or running in Slurm and hold its lock, so it is skipped.
    modified_jobs = [
        job
        for job, config in configs.items()
        if config != job.read_config()
        or (needs_training(job, config) and (is_local or job.read_summary()))
    ]

    def reopen_jobs() -> None:
        if dropped_count := drop_surplus_trials(sweep):
            print(f"Trials dropped because every setting is already assigned: {dropped_count}")
        for job in modified_jobs:
            with job.acquire_lock():
                if needs_training(job, configs[job]):
                    reopen_sweep(sweep)
                    if archive := job.reopen():
                        print(f"The earlier model, certificates and exports are now in {archive}")
                job.write_config(configs[job])
                job.started_marker.unlink(missing_ok=True)

    with sweep.acquire_lock(), Tracker(resolve_store_uri(sweep), record["experiment"]) as tracker:
        for job in modified_jobs:  # wait until no process trains them
            with job.acquire_lock(_LOCK_TIMEOUT_SECONDS):
                pass
        tracker.wait_until_open()
        return run_sweep(sweep, launcher, tracker, reopen_jobs)


def _is_launcher_override(override: Override) -> bool:
    return override.key_or_group.startswith(("hydra.launcher.", "hydra/launcher"))


def _reject_swept_keys(sweep: SweepDirectory, overrides: list[Override]) -> None:
    record = sweep.read_record()
    searched_sections = (
        record.get("search", {}).get(section, {}) for section in ("spans", "lists")
    )
    swept_keys = {
        key for values in (*record["jobs"].values(), *searched_sections) for key in values
    }
    overridden_keys = {override.key_or_group for override in overrides} - set(PATH_KEYS)
    if conflicting_keys := overridden_keys & swept_keys:
        raise DsnError(
            f"The sweep varies {min(conflicting_keys)}, so each job keeps its own value. "
            "Remove the override, or start a new sweep."
        )
