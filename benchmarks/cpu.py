"""Compares splines with ReLU and `deepsplines` on the CPU: python -m benchmarks.cpu"""

import argparse
import itertools
import re
import statistics
from collections.abc import Callable

import torch
from torch import nn

from benchmarks import harness
from benchmarks.baseline_loop import create_baseline_step, load_config_and_dataset
from benchmarks.harness import TIME_COLUMNS, format_time_cells
from benchmarks.markdown import print_heading, print_row
from dsn_cli import Spline, SplineOptimizer, penalty
from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.startup import tune_process
from dsn_cli.training.loop import Trainer
from dsn_cli.training.setup import create_network

# (input shape, channels last, knot count)
ACTIVATION_CASES = [
    ((128, 256), False, 8),
    ((1024, 1024), False, 8),
    ((128, 16, 32, 32), False, 8),
    ((128, 16, 32, 32), True, 8),
    ((128, 64, 8, 8), False, 8),
    ((1, 256), False, 8),
    ((333, 1001), False, 8),
    ((100_000, 1), False, 8),
    ((128, 4096), False, 8),
    ((64, 37, 7, 7), False, 8),
    ((200, 333), False, 8),
    ((100, 48, 9, 9), False, 8),
    ((200, 300), False, 8),
    ((12, 50, 10, 10), False, 8),
    ((100, 50, 10, 10), False, 8),
    ((1024, 1024), False, 64),
]
_COMMON_OVERRIDES = ("reg.lambda=1e-3", "reg.mu=1e-7", "train.batch_size=128", "train.lr=2e-3")
_FASHION_OVERRIDES = ("data=fashion_mnist", "activation.init=relu", *_COMMON_OVERRIDES)
TRAINING_CASES = {
    "784-256-128-10, batch 128": (*_FASHION_OVERRIDES, "model.hidden=[256,128]", "train.epochs=20"),
    "784-300-100-10, batch 128, logging every epoch": (
        *_FASHION_OVERRIDES, "model.hidden=[300,100]", "train.epochs=20",
    ),
    "CNN of 16 and 32 channels, batch 128": (
        *_FASHION_OVERRIDES, "model=cnn", "model.batch_norm=false", "train.epochs=5",
    ),
    "2-4-4-2, batch 100": ("experiment=s_shape",),
    "50 layers of 64, batch 128": (
        *_COMMON_OVERRIDES, f"model.hidden={[64] * 50}", "train.epochs=100",
    ),
    "64-4096-10, batch 128": (*_COMMON_OVERRIDES, "model.hidden=[4096]", "train.epochs=200"),
}  # fmt: skip
_LOGGED_CASES = {"784-300-100-10, batch 128, logging every epoch"}
_BURST_COUNT = 40


def create_spline_step(config: Config, dataset: Dataset) -> tuple[Callable[[], object], int]:
    """Return a function that advances a `Trainer` by one step, and the total step count.

    The steps include both penalties, the knot moves and the evaluation of each logged epoch.
    """
    trainer = Trainer(config, create_network(config, dataset), dataset, torch.device("cpu"))
    training_iterator = trainer.run()
    return lambda: next(training_iterator, None), trainer.total_steps


def time_activations(name_pattern: str) -> None:
    """Print the forward and backward time of the `ACTIVATION_CASES` whose name matches."""
    print_heading("forward and backward", "knots", *TIME_COLUMNS)
    for shape, channels_last, knot_count in ACTIVATION_CASES:
        name = " × ".join(map(str, shape)) + (", channels last" if channels_last else "")
        if not re.search(name_pattern, name):
            continue
        x = torch.randn(shape)
        x = x.to(memory_format=torch.channels_last) if channels_last else x
        call_count = max(3, min(100, 10**7 // x.numel()))
        seconds = harness.measure_median_seconds(
            harness.create_activation_candidates(x, knot_count), call_count=call_count
        )
        print_row(name, str(knot_count), *format_time_cells(seconds))


def time_trainings(name_pattern: str, repeat_count: int) -> None:
    """Print the mean step time of complete runs, including knot moves and unpruned early steps."""
    print_heading("training step", *TIME_COLUMNS)
    for name, overrides in TRAINING_CASES.items():
        if not re.search(name_pattern, name):
            continue
        config, dataset = load_config_and_dataset(*overrides)
        if name not in _LOGGED_CASES:
            config = config.replace_values({"train.log_every": config.train.epochs})
        warmup_step, step_count = create_spline_step(
            config.replace_values({"train.epochs": 1}), dataset
        )
        for _ in range(step_count):
            warmup_step()
        means = [_time_training(config, dataset) for _ in range(repeat_count)]
        medians = {key: statistics.median(mean[key] for mean in means) for key in means[0]}
        print_row(name, *format_time_cells(medians))


def _time_training(config: Config, dataset: Dataset) -> dict[str, float]:
    spline_step, step_count = create_spline_step(config, dataset)
    candidates = {"relu": create_baseline_step(config, dataset, "relu"), "spline": spline_step}
    # Every `deepsplines` step takes the same time, so only one in ten is run.
    call_counter = itertools.count()
    deepsplines_step = create_baseline_step(config, dataset, "deepsplines")
    candidates["deepsplines"] = lambda: next(call_counter) % 10 or deepsplines_step()
    bursts = harness.measure_burst_seconds(
        candidates, round_count=_BURST_COUNT, call_count=step_count // _BURST_COUNT, warmup_count=1
    )
    means = {name: statistics.fmean(times) for name, times in bursts.items()}
    return means | {"deepsplines": 10 * means["deepsplines"]}


def time_penalty() -> None:
    """Compare `penalty` and torch's AdamW with `SplineOptimizer` on a very small network."""
    x, y = torch.randn(2, 100, 2)

    def create_step(use_spline_optimizer: bool) -> Callable[[], None]:
        sizes = itertools.pairwise((2, 4, 4, 2))
        model = nn.Sequential(
            *(
                module
                for fan_in, width in sizes
                for module in (nn.Linear(fan_in, width), Spline(width))
            )
        )
        optimizer = (
            SplineOptimizer(model, 1e-3)
            if use_spline_optimizer
            else torch.optim.AdamW(model.parameters())
        )

        def train_step() -> None:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            (loss if use_spline_optimizer else loss + penalty(model, 1e-3)).backward()
            optimizer.step()

        return train_step

    seconds = harness.measure_median_seconds(
        {"SplineOptimizer": create_step(True), "AdamW": create_step(False)}, call_count=50
    )
    ratio = seconds["AdamW"] / seconds["SplineOptimizer"]
    print(f"\npenalty with AdamW ÷ SplineOptimizer: {ratio:.2f}")


def measure_peak_bytes(step: Callable[[], object]) -> int:
    """Return the peak tensor memory of `step`, relative to the memory in use at its start."""
    step()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(sizes))


def measure_memory() -> None:
    """Print the peak memory of a ResNet-20 training step with each activation."""
    config, dataset = load_config_and_dataset("model=resnet", *_COMMON_OVERRIDES)
    dataset.splits["train"] = Split(torch.rand(256, 1, 32, 32), torch.randint(10, (256,)))
    steps = {name: create_baseline_step(config, dataset, name) for name in ("relu", "deepsplines")}
    relu_bytes, deepsplines_bytes, spline_bytes = (
        measure_peak_bytes(step)
        for step in (*steps.values(), create_spline_step(config, dataset)[0])
    )
    print_heading("peak memory of a step", "ReLU, MB", "spline, MB", *TIME_COLUMNS[2:])
    cells = (
        f"{relu_bytes / 1e6:.0f}",
        f"{spline_bytes / 1e6:.0f}",
        f"{spline_bytes / relu_bytes:.2f}",
        f"{deepsplines_bytes / spline_bytes:.1f}",
    )
    print_row("ResNet-20, 128 images of 32 × 32", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["activations", "steps", "penalty", "memory"])
    parser.add_argument("--match", default="", metavar="REGEX", help="select rows by name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="training runs per median")
    options = parser.parse_args()
    tune_process()  # as in `dsn train`; applies equally to all candidates
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(f"torch {torch.__version__}, {options.threads} threads")
    benchmarks = {
        "activations": lambda: time_activations(options.match),
        "steps": lambda: time_trainings(options.match, options.repeats),
        "penalty": time_penalty,
        "memory": measure_memory,
    }
    for name in [options.only] if options.only else benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
