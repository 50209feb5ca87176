"""Compares a 30-job sweep with the same jobs in `deepsplines`: python -m benchmarks.sweep

The time of `dsn` is that of the entire process, including startup. L-BFGS refinement is disabled
because the baseline has none. All baseline jobs take the same time, so two are run and the others
are extrapolated, with startup counted once.
"""

import math
import sys
import tempfile
import time

from benchmarks.processes import DSN, ScratchDirectory

SWEEP_OVERRIDES = [
    "experiment=s_shape",
    "train.finish=0",
    "reg.lambda=logspace(1e-5,1e-3,6)",
    "seed=range(5)",
]


def train_baseline() -> None:
    """Train two jobs with `deepsplines`, and print the estimated seconds of the remaining jobs."""
    from benchmarks.baseline_loop import create_baseline_step
    from dsn_cli.data.sources.registry import load_source_data
    from dsn_cli.sweeps.plan import make_plan
    from dsn_cli.tasks import prepare_dataset

    jobs = make_plan(SWEEP_OVERRIDES, True).jobs
    for job in jobs[:2]:
        start = time.perf_counter()
        dataset, train_config = (
            prepare_dataset(load_source_data(job.config), job.config),
            job.config.train,
        )
        train_step = create_baseline_step(job.config, dataset, "deepsplines")
        steps_per_epoch = math.ceil(len(dataset.splits["train"]) / train_config.batch_size)
        for _ in range(train_config.epochs * steps_per_epoch):
            train_step()
    print((len(jobs) - 2) * (time.perf_counter() - start))


def main() -> None:
    with tempfile.TemporaryDirectory() as path:
        scratch, script = ScratchDirectory(path), "from benchmarks.sweep import *; train_baseline()"
        dsn_seconds = scratch.measure_process(*DSN, "train", "-m", *SWEEP_OVERRIDES)[0]
        measured_seconds, _, output = scratch.measure_process(sys.executable, "-c", script)
        baseline_seconds = measured_seconds + float(output.splitlines()[-1])
    print(
        f"dsn {dsn_seconds:.1f} s, deepsplines {baseline_seconds:.1f} s, "
        f"deepsplines ÷ dsn {baseline_seconds / dsn_seconds:.1f}"
    )


if __name__ == "__main__":
    main()
