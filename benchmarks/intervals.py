"""Measures the coverage and the width of prediction intervals on the test rows of regression runs.

    python -m benchmarks.intervals RUN [RUN ...] [--levels 0.5,0.8,0.9,0.95]

The width is relative to that of the constant-width interval with the same coverage of those rows.
"""

import argparse

import numpy as np

from benchmarks.markdown import print_heading, print_row
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.stored_data import load_run_dataset
from dsn_cli.tasks import create_task


def measure_intervals(network, inputs, targets, level=0.9):
    """Return the coverage and the relative mean width, each averaged over the targets.

    Args:
        network: a trained regression network.
        inputs: (rows, inputs) raw inputs of unseen rows, with NaN for empty cells.
        targets: (rows, targets) in the targets' units.
        level: the nominal coverage.
    """
    task = create_task(network)
    predictions = task.predict_outputs(inputs)
    lower, upper = task.predict_interval(inputs, level, predictions)
    coverages = ((lower <= targets) & (targets <= upper)).mean(0)
    errors = np.abs(targets - predictions).T
    constant_widths = 2 * np.array([*map(np.quantile, errors, coverages, strict=True)])
    return coverages.mean(), ((upper - lower).mean(0) / constant_widths).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--levels", default="0.5,0.8,0.9,0.95")
    args = parser.parse_args()
    levels = [float(level) for level in args.levels.split(",")]
    print_heading("run", "test rows", *(f"{level:g}: coverage, width" for level in levels))
    for run in map(RunDirectory.open, args.runs):
        dataset, network = load_run_dataset(run), run.load_network()
        raw = dataset.raw.select_rows(dataset.rows["test"])
        results = [measure_intervals(network, raw.inputs, raw.targets, level) for level in levels]
        cells = [f"{coverage:.1%}, {width:.2f}" for coverage, width in results]
        print_row(run.path.name, f"{len(raw.inputs):,}", *cells)


if __name__ == "__main__":
    main()
