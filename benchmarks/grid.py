"""Times the 48 jobs of `experiment=lambda_mu_grid`: python -m benchmarks.grid

Each time is that of the entire process in an empty directory, so it includes startup, the creation
of the MLflow store, the uploads, the plots and the report. The kernels must already be cached.
"""

import argparse
import sys
import tempfile

from benchmarks.processes import ScratchDirectory


def time_grid(python: str) -> float:
    """Return the sweep's wall seconds with the `dsn` that the interpreter `python` imports."""
    with tempfile.TemporaryDirectory() as path:
        command = python, "-m", "dsn_cli", "train", "-m", "experiment=lambda_mu_grid"
        return ScratchDirectory(path, PYTHONPATH="").measure_process(*command)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", metavar="PYTHON", help="an interpreter with another version")
    baseline_python = parser.parse_args().baseline
    seconds = time_grid(sys.executable)
    print(f"dsn {seconds:.1f} s", flush=True)
    if baseline_python:
        baseline_seconds = time_grid(baseline_python)
        print(f"baseline {baseline_seconds:.1f} s, baseline ÷ dsn {baseline_seconds / seconds:.2f}")


if __name__ == "__main__":
    main()
