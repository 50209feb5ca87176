"""Local launcher, which distributes a sweep's jobs over this machine's cores and GPUs."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import filterfalse

from filelock import FileLock

from dsn_cli.config import Config
from dsn_cli.data.messages import format_count
from dsn_cli.data.sources.registry import create_read_options
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory, select_pending_jobs
from dsn_cli.sweeps.launch.fork_server import start_fork_server, start_worker_process
from dsn_cli.sweeps.launch.settings import LauncherSettings, get_launcher_name
from dsn_cli.sweeps.launch.submit import submit_workers
from dsn_cli.sweeps.launch.worker import Worker, fail_orphaned_job

_POLL_SECONDS = 0.05
# Returns a description of how a worker process exited, or None while it is running.
_ExitPoller = Callable[[], str | None]


def preload_workers(settings: LauncherSettings) -> None:
    """Start the imports of the launcher's worker processes early, if it can share them."""
    if get_launcher_name(settings) == "joblib":
        start_fork_server()


def run_locally(
    sweep: SweepDirectory, runs: list[RunDirectory], settings: LauncherSettings
) -> None:
    """Run the jobs in worker processes, or in this process for `basic`, until all have ended.

    If a worker dies, only its current job fails, and a new worker replaces it.
    """
    workers = plan_workers(sweep, runs, settings)
    worker_counts = Counter("the CPU" if worker.gpu_index is None else "GPUs" for worker in workers)
    pool_descriptions = (
        f"{format_count(count, 'worker')} on {device}" for device, count in worker_counts.items()
    )
    print(", ".join(pool_descriptions), flush=True)
    if get_launcher_name(settings) == "basic":
        workers[0].run_jobs()
        return
    parent_lock_path, cause = sweep.path / f".alive-{os.getpid()}", ""
    with ExitStack() as stack:
        stack.callback(parent_lock_path.unlink, missing_ok=True)
        stack.enter_context(FileLock(parent_lock_path))
        workers = [replace(worker, parent_lock_path=parent_lock_path) for worker in workers]
        workers_by_poller = {_start_worker(worker, settings, stack): worker for worker in workers}
        while workers_by_poller:
            time.sleep(_POLL_SECONDS)
            for poll_exit in [poll_exit for poll_exit in workers_by_poller if poll_exit()]:
                worker, cause = workers_by_poller.pop(poll_exit), str(poll_exit())
                started_runs = (run for run in runs if run.started_marker.exists())
                if not sweep.stop_marker.exists() and any(
                    fail_orphaned_job(run, cause) for run in started_runs
                ):
                    workers_by_poller[_start_worker(worker, settings, stack)] = worker
    if not sweep.stop_marker.exists():
        for run in select_pending_jobs(runs):
            fail_orphaned_job(run, cause)


def _start_worker(worker: Worker, settings: LauncherSettings, stack: ExitStack) -> _ExitPoller:
    if get_launcher_name(settings) == "submitit_local":
        (job,) = submit_workers([worker], settings)
        return lambda: f"Its log is in {job.paths.folder}." if job.done() else None
    process = start_worker_process(worker)
    stack.callback(process.kill)  # after a second Ctrl-C
    return lambda: None if process.is_alive() else f"Its exit code was {process.exitcode}."


def plan_workers(
    sweep: SweepDirectory, runs: list[RunDirectory], settings: LauncherSettings
) -> list[Worker]:
    """Return the workers for `runs`: by default, one per GPU and one per remaining core."""
    from joblib import cpu_count  # respects a container's CPU quota

    configs = {run: run.read_config() for run in runs}
    n_jobs = 1 if get_launcher_name(settings) == "basic" else settings.get("n_jobs", -1)
    gpu_count, core_count = _count_gpus(list(configs.values())), cpu_count()
    environment: dict[str, str | None] = {}
    if settings.get("gpus_per_node") is None:  # submitit_local would hide all GPUs
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    else:
        gpu_count = min(gpu_count, settings["gpus_per_node"])
    gpu_runs = _select_gpu_jobs(configs) if gpu_count else []
    cpu_runs = list(filterfalse(set(gpu_runs).__contains__, runs))
    if gpu_runs and cpu_runs and n_jobs > 0:  # an explicit n_jobs gives a single pool
        pools = [(runs, gpu_count, core_count)]
    else:
        pools = [
            (gpu_runs, gpu_count, gpu_count if cpu_runs else core_count),
            (cpu_runs, 0, core_count - gpu_count if gpu_runs else core_count),
        ]
    workers = []
    for queue, pool_gpu_count, pool_core_count in pools:
        if not queue:
            continue
        # Any worker of the pool may run any job in its queue.
        max_threads = max(configs[run].threads or 1 for run in queue)
        worker_count, thread_count = allocate_workers(
            len(queue), pool_core_count, pool_gpu_count, n_jobs, max_threads
        )
        worker_environment = environment | {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(thread_count))
        }
        gpu_indices = (
            index % pool_gpu_count if pool_gpu_count else None for index in range(worker_count)
        )
        workers += [
            Worker(sweep, queue, thread_count, gpu_index, worker_environment)
            for gpu_index in gpu_indices
        ]
    return workers


def _select_gpu_jobs(configs: dict[RunDirectory, Config]) -> list[RunDirectory]:
    from dsn_cli.runs.job import is_gpu_job

    cache: dict[str, bool] = {}

    def should_use_gpu(run: RunDirectory, config: Config) -> bool:
        key = repr(
            [create_read_options(config), config.model, config.train.batch_size, config.device]
        )
        if key not in cache:
            cache[key] = is_gpu_job(config, run)
        return cache[key]

    return [run for run, config in configs.items() if should_use_gpu(run, config)]


def allocate_workers(
    job_count: int, core_count: int, gpu_count: int, n_jobs: int, threads_per_job: int | None
) -> tuple[int, int]:
    """Return the number of workers and the number of threads of each.

    Args:
        job_count: The number of jobs, which is also the maximum number of workers.
        core_count: The number of CPU cores to divide among the workers.
        gpu_count: The number of GPUs, or 0 for CPU jobs.
        n_jobs: The number of workers, if positive. Otherwise there is one per GPU or, without
            GPUs, as many as fit on the cores; as in joblib, -2 gives one fewer than -1.
        threads_per_job: The number of threads that a job requires, or None for 1.
    """
    if n_jobs > 0:
        max_worker_count = n_jobs
    elif gpu_count:
        max_worker_count = gpu_count
    else:
        max_worker_count = max(core_count // (threads_per_job or 1) + min(n_jobs + 1, 0), 1)
    worker_count = min(job_count, max_worker_count)
    return worker_count, max(core_count // worker_count, 1)


def _count_gpus(configs: list[Config]) -> int:
    """Return the number of GPUs that jobs with these configs can use."""
    devices = {config.device for config in configs}
    # torch takes seconds to import, so it is queried only if a GPU driver is installed.
    if devices & {"auto", "cuda"} and (shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        import torch

        return torch.cuda.device_count()
    return sum(device.startswith("cuda:") for device in devices)
