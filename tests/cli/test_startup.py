"""Process-wide tuning of the `dsn` command."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_exit_is_silent_after_importing_triton():
    pytest.importorskip("triton")
    # A sweep's worker also freezes the heap after each job.
    script = "import gc, dsn_cli.startup as s; s.tune_process(); import torchvision; gc.freeze()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert result.stderr == b""
