"""Times subprocesses in a scratch directory."""

import os
import subprocess
import sys
import time
from pathlib import Path

DSN = (sys.executable, "-m", "dsn_cli")


class ScratchDirectory:
    """A working directory for subprocesses, with a separate MLflow store."""

    def __init__(self, path: str, **environment: str) -> None:
        self.path, root = Path(path), Path(__file__).parents[1]
        self.env = os.environ | {"PYTHONPATH": str(root)} | environment
        self.env.pop("MLFLOW_TRACKING_URI", None)

    def start_process(self, *command: str) -> subprocess.Popen:
        """Start `command` in this directory, with its standard output piped."""
        return subprocess.Popen(command, cwd=self.path, env=self.env, stdout=subprocess.PIPE)

    def measure_process(self, *command: str) -> tuple[float, float, bytes]:
        """Run `command` and return its wall seconds, peak memory and standard output.

        The memory is that of the largest process, in MB on Linux.
        """
        start, process = time.perf_counter(), self.start_process(*command)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, command
        return time.perf_counter() - start, usage.ru_maxrss / 1024, output
