"""Measures the error and the speed of explanations on the test rows of table runs.

    python -m benchmarks.explanations RUN [RUN ...] [--rows 20]

An error is the root mean square difference from a reference, divided by the reference's root mean
square. The references are the exact Shapley values for the stored background, which require up to
about 15 columns, and the sampled values for a background of training rows.
"""

import argparse
import time

import numpy as np
import torch

from benchmarks.markdown import print_heading, print_row
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.stored_data import load_run_dataset
from dsn_cli.tasks import create_task
from dsn_cli.tasks.shapley import MAX_EXACT_COLUMNS, ShapleyExplainer

REFERENCE_BACKGROUND_ROWS, TIMED_ROWS = 1024, 200


@torch.no_grad()
def compute_contributions(task, background, rows, max_exact_columns=MAX_EXACT_COLUMNS):
    """Return (rows, columns, values) for the scaled `background` and `rows`."""
    columns, transform = task.interface.get_columns(), task.compute_explained_values
    body = task.network.body
    explainer = ShapleyExplainer(body, columns, background, transform, max_exact_columns)
    return np.stack([explainer.explain_row(row) for row in rows])


def measure_errors(task, dataset, row_count):
    """Return the errors relative to the exact values, and to those for training rows."""
    rows, background = dataset.splits["test"].inputs[:row_count], task.network.background
    actual = compute_contributions(task, background, rows)
    # The values are linear in the background, and one row at a time bounds the memory.
    exact = np.mean([compute_contributions(task, b, rows, np.inf) for b in background.split(1)], 0)
    training_rows = dataset.splits["train"].inputs[:REFERENCE_BACKGROUND_ROWS]
    references = exact, compute_contributions(task, training_rows, rows)
    return [np.linalg.norm(actual - values) / np.linalg.norm(values) for values in references]


def measure_seconds_per_row(task, dataset):
    """Return the CPU time of explaining one test row."""
    inputs = dataset.raw.inputs[dataset.rows["test"][:TIMED_ROWS]]
    start = time.process_time()
    task.build_explanation_columns(inputs)
    return (time.process_time() - start) / len(inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--rows", type=int, default=20, help="the test rows for the errors")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print_heading("run", "columns", "from exact", "from training rows", "10,000 rows, one core")
    for run in map(RunDirectory.open, args.runs):
        dataset, task = load_run_dataset(run), create_task(run.load_network())
        errors = [f"{error:.1%}" for error in measure_errors(task, dataset, args.rows)]
        seconds = 10_000 * measure_seconds_per_row(task, dataset)
        print_row(
            run.path.name, str(len(task.interface.get_columns())), *errors, f"{seconds:.0f} s"
        )


if __name__ == "__main__":
    main()
