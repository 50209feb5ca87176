"""Shared fixtures. Imports stay inside them, as `tests/gpu` runs without Hydra and MLflow."""

import os
import shutil
import subprocess
import sys

import pytest

# Test workers share the cores, and idle OpenMP threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def isolate_user_data_directory(tmp_path_factory):
    """Keep the tests' allowlist of trusted code separate from the user's."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("user"))


@pytest.fixture(autouse=True)
def reset_trust_variable():
    """Undo `--trust`, which sets an environment variable in the test process."""
    yield
    os.environ.pop("DSN_TRUST", None)


@pytest.fixture(scope="session")
def make_job():
    """Return a function that creates the job of `dsn train` for the given overrides."""
    from dsn_cli.runs.job import Job
    from dsn_cli.runs.stored_data import load_run_raw_data
    from dsn_cli.sweeps.plan import make_plan

    def create_job(*overrides):
        config = make_plan(["device=cpu", "tracking.plots=false", *overrides], False).jobs[0].config
        return Job(config, load_run_raw_data(config), 1)

    return create_job


@pytest.fixture(scope="session")
def train_run(make_job, tmp_path_factory):
    """Return a function that trains in this process, without MLflow, and returns the run."""
    from dsn_cli.runs.directory import RunDirectory

    def train_in_process(*overrides, should_stop=lambda: False):
        job = make_job(*overrides)
        run = RunDirectory.create(
            tmp_path_factory.mktemp("run"), job.requested_config, "test", list(overrides)
        )
        job.attach_run(run)
        job.execute_run(run, should_stop)
        return run

    return train_in_process


@pytest.fixture(scope="session")
def uninterrupted_run(train_run):
    """The reference run that interrupted runs of `LONG_OVERRIDES` must reproduce."""
    from tests.support.runs import LONG_OVERRIDES

    return train_run(*LONG_OVERRIDES)


@pytest.fixture(scope="session")
def measure_secant_slope():
    """Return a function that computes the largest of 64 ℓ1 secant slopes of a run's body."""
    import torch

    def measure_slope(run):
        network, generator = run.load_network().double(), torch.Generator().manual_seed(0)
        x = torch.rand(64, *network.interface.input_shape, generator=generator).double()
        coordinates = torch.randint(x[0].numel(), (64, 1), generator=generator)
        perturbed = x.flatten(1).scatter_add(1, coordinates, x.new_full((64, 1), 0.01)).view_as(x)
        output_changes = (network.body(perturbed) - network.body(x)).flatten(1).abs().sum(1)
        return output_changes.max().item() / 0.01 * (1 - 1e-9)

    return measure_slope


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A real MLflow store with no runs. Tests copy it, because creating one takes seconds."""
    from dsn_cli.tracking.client import check_reachable
    from dsn_cli.tracking.stores import format_sqlite_uri

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    check_reachable(format_sqlite_uri(path))
    return path


@pytest.fixture
def working_directory(tmp_path, empty_store, monkeypatch):
    """A temporary working directory that contains an empty MLflow store."""
    shutil.copy(empty_store, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def mlflow_client(working_directory):
    """A client of the store in `working_directory`."""
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{working_directory}/mlflow.db")


@pytest.fixture
def start_dsn():
    """Return a function that starts `dsn` in a new process group, which is killed at teardown."""
    import contextlib
    import signal

    processes = []

    def start_process(*arguments, **environment):
        process = subprocess.Popen(
            [sys.executable, "-m", "dsn_cli", *map(str, arguments)],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


@pytest.fixture
def wait_until():
    """Return a function that polls `condition` until its result is truthy, and returns that."""
    import time

    def poll_condition(condition, timeout_seconds=180):
        deadline = time.monotonic() + timeout_seconds
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out after {timeout_seconds} seconds"
            time.sleep(0.05)
        return result

    return poll_condition
