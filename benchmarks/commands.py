"""Times `dsn` commands on small and large inputs: python -m benchmarks.commands"""

import builtins
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.markdown import print_heading, print_row
from benchmarks.processes import DSN, ScratchDirectory

TABLE_OVERRIDES = "data=csv data.target=y recipe=plain train.epochs=1 train.batch_size=512"
CLASSIFICATION_OVERRIDES = (
    "data=npz data.task=classification recipe=plain train.epochs=3 train.batch_size=256"
)
# Later commands read the outputs of earlier ones.
COMMANDS = [
    "--help",
    "train hydra.run.dir=digits",
    "inspect digits",
    "certify digits --norm l2",
    "export digits --format json --out digits.json",
    "export digits --format onnx --out digits.onnx",
    "export digits --format pt2 --out digits.pt2",
    "train model.hidden=[4096] train.epochs=10 hydra.run.dir=wide",
    "inspect wide",
    f"train train.epochs=10 model.hidden={str([64] * 100).replace(' ', '')} hydra.run.dir=deep",
    "inspect deep",
    "train activation.max_knots=64",
    "train model.hidden=[1] train.batch_size=1 train.epochs=10",
    "train model=resnet train.epochs=10",
    f"train {TABLE_OVERRIDES} data.path=100000.csv",
    f"train {TABLE_OVERRIDES} data.path=1000000.csv hydra.run.dir=table",
    "predict table 100000.csv --out small_predictions.csv",
    "predict table 1000000.csv --out large_predictions.csv",
    *(f"train {CLASSIFICATION_OVERRIDES} data.path={n}.npz hydra.run.dir={n}" for n in (100, 1000)),
    *(f"certify {n} --quick" for n in (100, 1000)),
    "train data=images data.path=images data.image_size=320 model=cnn train.batch_size=4 "
    "train.epochs=5",
]


def write_inputs() -> None:
    """Write the synthetic CSV, NPZ and image inputs of `COMMANDS` to the working directory."""
    import numpy as np
    import pandas as pd
    from PIL import Image

    table = pd.DataFrame(np.random.default_rng(0).normal(size=(10**6, 20))).add_prefix("x")
    table["y"] = np.sin(table.x0) + table.x1.abs()
    for row_count in (10**5, 10**6):
        table[:row_count].round(6).to_csv(f"{row_count}.csv", index=False)
    rng = np.random.default_rng(0)
    for class_count in (100, 1000):
        y = np.arange(20 * class_count) % class_count
        x = rng.normal(size=(class_count, 32))[y] + rng.normal(size=(len(y), 32)) / 2
        np.savez(f"{class_count}.npz", X=x, y=y)
    for index in range(200):
        directory = Path(f"images/{index % 2}")
        directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(200, size=(20, 20, 3), dtype="u1") + index % 2 * 40
        Image.fromarray(pixels).resize((320, 320)).save(f"{directory}/{index}.jpg")


def train_and_time(*overrides: str) -> None:
    """Run `dsn train`, then print the seconds spent in training steps and in imports."""
    elapsed_seconds, call_depth = {"steps": 0.0, "imports": 0.0}, 0

    def wrap_with_timer(name: str, function):
        def call_timed(*args, **kwargs):
            nonlocal call_depth
            start, call_depth = time.perf_counter(), call_depth + 1
            try:
                return function(*args, **kwargs)
            finally:
                call_depth -= 1
                elapsed_seconds[name] += 0 if call_depth else time.perf_counter() - start

        return call_timed

    builtins.__import__ = wrap_with_timer("imports", builtins.__import__)
    from dsn_cli.startup import tune_process

    tune_process()
    from dsn_cli.cli.main import main
    from dsn_cli.training.loop import Trainer

    Trainer.train_step = wrap_with_timer("steps", Trainer.train_step)
    main(["train", *overrides])
    print(*elapsed_seconds.values())


def _build_python_command(expression: str) -> tuple[str, ...]:
    return sys.executable, "-c", f"from benchmarks.commands import *; {expression}"


def time_commands(scratch: ScratchDirectory) -> None:
    """Print the wall time and peak memory of each of `COMMANDS`."""
    print_heading("command", "seconds", "peak MB")
    print_row("the first `dsn train`", *_format_cells(scratch.measure_process(*DSN, "train")))
    scratch.measure_process(*_build_python_command("write_inputs()"))
    for command in COMMANDS:
        # Warm-up: compiles the kernels that the command needs.
        scratch.measure_process(
            *DSN,
            *(argument for argument in command.split() if not argument.startswith("hydra.run")),
        )
        print_row(
            f"`dsn {command[:110]}`",
            *_format_cells(scratch.measure_process(*DSN, *command.split())),
        )


def _format_cells(result: tuple[float, float, bytes]) -> tuple[str, str]:
    return f"{result[0]:.1f}", f"{result[1]:.0f}"


def time_overheads(scratch: ScratchDirectory) -> None:
    """Print the time of `dsn train` relative to its imports, and the overhead of a longer run."""
    import_command = (sys.executable, "-c", "import torch, mlflow")
    ratios = [
        scratch.measure_process(*DSN, "train")[0] / scratch.measure_process(*import_command)[0]
        for _ in range(5)
    ]
    print(f"\ndsn train ÷ import torch, mlflow: {statistics.median(ratios):.2f}")
    results = [
        scratch.measure_process(*_build_python_command("train_and_time('experiment=fashion_mlp')"))
        for _ in range(3)
    ]
    wall_seconds, _, output = sorted(results)[1]
    step_seconds, import_seconds = map(float, output.splitlines()[-1].split())
    overhead_fraction = 1 - (step_seconds + import_seconds) / wall_seconds
    print(
        f"fashion_mlp: {wall_seconds:.1f} s; steps {step_seconds:.1f}, "
        f"imports {import_seconds:.1f}, other {overhead_fraction:.0%}"
    )


def time_large_sweep(scratch: ScratchDirectory) -> None:
    """Print the memory usage during a 500-job sweep, its wall time and that of its report."""
    sweep_overrides = [
        "experiment=s_shape",
        "train.epochs=20",
        "train.finish=0",
        "reg.lambda=logspace(1e-5,1e-1,20)",
        "seed=range(25)",
        "hydra.sweep.dir=sweep",
    ]
    start = time.perf_counter()
    sweep = scratch.start_process(*DSN, "train", "-m", *sweep_overrides)
    print()
    for line in sweep.stdout:
        if line.startswith((b"[20/", b"[200/", b"[490/")):
            parent = psutil.Process(sweep.pid)
            memory = sum(
                process.memory_info().rss for process in (parent, *parent.children(recursive=True))
            )
            print(f"after job {line.split()[0].decode()}: {memory / 2**20:.0f} MB in all processes")
    assert sweep.wait() == 0
    print(f"500 jobs: {time.perf_counter() - start:.0f} s")
    print(f"dsn report on the sweep: {scratch.measure_process(*DSN, 'report', 'sweep')[0]:.1f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as path:
        for run_benchmark in (time_commands, time_overheads, time_large_sweep):
            run_benchmark(ScratchDirectory(path, NUMBA_CACHE_DIR=f"{path}/numba"))


if __name__ == "__main__":
    main()
