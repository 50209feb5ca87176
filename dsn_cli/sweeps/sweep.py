"""Execution of a new or resumed sweep: job launch, progress output and the report."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from dsn_cli.data.sources.registry import create_read_options
from dsn_cli.errors import EXIT_INTERRUPTED
from dsn_cli.formatting import quote_path
from dsn_cli.reporting.console import format_progress_metrics
from dsn_cli.reporting.sweep_report import generate_report
from dsn_cli.reporting.sweep_table import format_overrides, read_runs
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.signals import handle_stop_signals
from dsn_cli.runs.stored_data import load_run_raw_data
from dsn_cli.runs.sweep_directory import SweepDirectory, select_pending_jobs
from dsn_cli.sweeps.launch.local import preload_workers, run_locally
from dsn_cli.sweeps.launch.settings import (
    LauncherSettings,
    allow_shell_code,
    get_launcher_name,
    validate_launcher_settings,
)
from dsn_cli.sweeps.plan import Plan
from dsn_cli.sweeps.search.space import get_requested_trial_count
from dsn_cli.tracking.stores import resolve_store_uri
from dsn_cli.tracking.tracker import Tracker

_POLL_SECONDS = 0.25


def start_sweep(plan: Plan) -> int:
    """Create the sweep directory for `plan`, run all jobs, and return the exit code.

    Raises:
        DsnError: If a directory is in use, or the launcher settings or the data are invalid.
    """
    assert plan.sweep_path is not None
    sweep, experiment = SweepDirectory(plan.sweep_path), plan.jobs[0].config.tracking.experiment
    launcher = validate_launcher_settings(plan.launcher)
    for directory in (sweep, *(sweep.get_job(job.path) for job in plan.jobs)):
        directory.check_unused()
    with Tracker(resolve_store_uri(), experiment) as tracker:
        preload_workers(launcher)
        configs_by_source = {
            create_read_options(job.config).model_dump_json(): job.config for job in plan.jobs
        }
        for config in configs_by_source.values():
            load_run_raw_data(config)  # reports data errors before any run directory exists
        tracker.wait_until_open()
        allow_shell_code(launcher)
        sweep.initialize_record(_build_record(plan, experiment, launcher))
        if plan.search:
            _print_trial_limit(plan.search)
        with sweep.acquire_lock():
            return run_sweep(sweep, launcher, tracker, sweep.create_job_directories)


def _build_record(plan: Plan, experiment: str, launcher: LauncherSettings) -> dict[str, Any]:
    """Return the initial content of `sweep.json`."""
    swept_values, planned_jobs = {}, dict[str, dict[str, Any]]()
    for job in plan.jobs:
        job_name = job.path.as_posix()
        swept_values[job_name] = job.swept
        planned_jobs[job_name] = {
            "name": format_overrides(job.swept) or plan.name,
            "overrides": job.overrides,
            "config": job.config.as_dict(),
        }
        if job.trial is not None:
            planned_jobs[job_name]["trial"] = job.trial
    record = {
        "name": plan.name,
        "experiment": experiment,
        "launcher": launcher,
        "jobs": swept_values,
        "planned": planned_jobs,
    }
    if plan.search:
        record["search"] = plan.search
    return record


def _print_trial_limit(space: dict[str, Any]) -> None:
    trial_count, requested_count = len(space["trials"]), get_requested_trial_count(space)
    if trial_count < requested_count:
        print(
            f"search.trials={requested_count} exceeds the number of distinct settings, "
            f"{trial_count}. Each is tried once."
        )


def run_sweep(
    sweep: SweepDirectory, launcher: LauncherSettings, tracker: Tracker, prepare: Callable[[], None]
) -> int:
    """Run the jobs that have no summary, and finalize the sweep. The caller holds its lock.

    Args:
        sweep: The sweep directory.
        launcher: The validated launcher settings.
        tracker: Syncs the sweep to MLflow.
        prepare: Creates or reopens the job directories. The first Ctrl-C does not interrupt it.

    Returns:
        The exit code: 0, 1 if a job failed, or `EXIT_INTERRUPTED`.
    """
    quoted_path, done_event = quote_path(sweep.path), threading.Event()
    sweep.stop_marker.unlink(missing_ok=True)
    with handle_stop_signals(sweep.stop_marker.touch):
        prepare()
        jobs = sweep.list_jobs()
        if pending_jobs := select_pending_jobs(jobs):
            reopen_sweep(sweep)
        tracker.start_sync(sweep.path)
        print(f"Sweep: {sweep.path}\n{len(pending_jobs)} of {len(jobs)} jobs to run", flush=True)
        printer_thread = threading.Thread(
            target=_print_job_results, args=(pending_jobs, len(jobs), done_event), daemon=True
        )
        printer_thread.start()
        if pending_jobs and not sweep.stop_marker.exists():
            _launch_jobs(sweep, launcher)
        done_event.set()
        printer_thread.join()
        print()
        status = finalize_sweep(sweep)
    if status == "interrupted":
        print(f"Interrupted; checkpoints are saved. Resume with: dsn resume {quoted_path}")
        return EXIT_INTERRUPTED
    if status == "failed":
        print(f"dsn: some jobs failed. Retry them with: dsn resume {quoted_path}", file=sys.stderr)
        return 1
    print("Next: dsn ui")
    return 0


def reopen_sweep(sweep: SweepDirectory) -> None:
    """Mark the sweep as unfinished. The caller holds its lock."""
    if archived_report := sweep.reopen():
        print(f"The earlier report is now in {archived_report}")


def _launch_jobs(sweep: SweepDirectory, launcher: LauncherSettings) -> None:
    sweep = SweepDirectory(sweep.path.resolve())  # a node may have another working directory
    pending_jobs = select_pending_jobs(sweep.list_jobs())
    if get_launcher_name(launcher) == "submitit_slurm":
        from dsn_cli.sweeps.launch.slurm import run_on_slurm

        run_on_slurm(sweep, pending_jobs, launcher)
    else:
        run_locally(sweep, pending_jobs, launcher)


def finalize_sweep(sweep: SweepDirectory) -> str:
    """Write and return the sweep's status, and write its report if every job has ended."""
    statuses = {job.read_status() for job in sweep.list_jobs()}
    if statuses - {"finished", "failed"}:
        status = "interrupted"
    else:
        status = "failed" if "failed" in statuses else "finished"
        generate_report(read_runs(sweep), sweep.path / "report")
    if status != sweep.read_status():
        sweep.write_summary(status, {})
    return status


def _print_job_results(
    pending_jobs: list[RunDirectory], job_count: int, done_event: threading.Event
) -> None:
    """Print each job's result by polling its directory, which works with every launcher."""
    ended_count, is_last_poll = job_count - len(pending_jobs), False
    while not is_last_poll:
        is_last_poll = done_event.wait(_POLL_SECONDS)
        summaries = [(job, job.read_summary()) for job in pending_jobs]
        pending_jobs = [job for job, summary in summaries if summary is None]
        for job, summary in summaries:
            if summary is not None:
                ended_count += 1
                outcome = summary.get("error") or format_progress_metrics(summary["metrics"])
                name = job.read_record()["name"]
                print(
                    f"[{ended_count}/{job_count}] {name}: {summary['status']}  {outcome}",
                    flush=True,
                )
