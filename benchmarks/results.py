"""Print the tables of docs/results.md, method.md and bounds.md.

    python -m benchmarks.results TABLE [TABLE ...] [--seeds N] [--set KEY=VALUE ...]

Each run uses one thread, and `--workers` runs execute in parallel.
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks import runs
from benchmarks.baseline_loop import load_config_and_dataset
from benchmarks.convex_baseline import solve_single_neuron
from benchmarks.markdown import print_heading, print_row
from dsn_cli.tasks import create_task
from dsn_cli.tasks.certificate import CertifyOptions

ACTIVATIONS = ("spline", "relu", "prelu")
LAMBDAS = ("1e-6", "1e-5", "1e-4", "1e-3", "1e-2", "1e-1")
SWEEP_COLUMNS = {
    "test accuracy": "accuracy/test",
    "knots per neuron": "knots/mean",
    "dead neurons": "neurons/dead",
    "Σ R(w)": "loss/weights",
    "Theorem 1": "lipschitz/theorem1",
    "upper bound": "lipschitz/upper",
    "lower bound": "lipschitz/lower",
    r"max \|η\|": "certificate/eta_max",
}


def measure_run(overrides):
    """Train with `overrides` and return the final metrics."""
    return runs.train_run(*overrides).metrics


def measure_neuron(overrides):
    """Return the run's metrics with the convex solver's optimum and knot count added."""
    config, dataset = load_config_and_dataset(*overrides)
    split = dataset.splits["train"]
    inputs, targets = (
        values.flatten().double().numpy() for values in (split.inputs, split.targets)
    )
    optimum, knot_count = solve_single_neuron(inputs, targets, config.reg.lam)
    return measure_run(overrides) | {"optimum": optimum, "solver_knots": knot_count}


def measure_certificates(norms, overrides):
    """Train with `overrides` and return the certificate content for each of `norms`."""
    task = create_task(runs.train_run(*overrides).network)
    dataset = load_config_and_dataset(*overrides)[1]
    options = (CertifyOptions(norm, False, {}, 1, lambda _: None) for norm in norms)
    return [task.certify(dataset, norm_options).content for norm_options in options]


class SeedRunner:
    """Runs each setting with several seeds in a process pool."""

    def __init__(self, pool, seed_count, common_overrides):
        self.pool, self.seed_count, self.common_overrides = pool, seed_count, common_overrides

    def run_settings(self, settings, default_seed_count, measure=measure_run):
        """Yield (label, one result for each seed) for each item of {label: overrides}."""
        seeds = [f"seed={seed}" for seed in range(self.seed_count or default_seed_count)]
        futures = {
            label: [
                self.pool.submit(measure, [*overrides, *self.common_overrides, seed])
                for seed in seeds
            ]
            for label, overrides in settings.items()
        }
        for label, seed_futures in futures.items():
            yield label, [future.result() for future in seed_futures]


def format_number(value):
    """Format `value` with three significant digits, or as an integer from 1,000 to 10⁷."""
    return f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value:.3g}"


def format_mean(results, key):
    """Format the mean of the metric `key` over `results`; accuracies as percentages."""
    mean = statistics.fmean(result[key] for result in results)
    return f"{mean:.2%}" if key.startswith("accuracy") else format_number(mean)


def print_areas_table(runner):
    """Print the test error of each activation on the two-dimensional presets."""
    print_heading("preset", "activation", "median error", "range", "knots per neuron")
    settings = {
        (f"`{preset}`", name): [f"experiment={preset}", f"activation={name}"]
        for preset in ("circle", "s_shape")
        for name in ACTIVATIONS
    }
    for labels, results in runner.run_settings(settings, 5):
        errors = [1 - result["accuracy/test"] for result in results]
        knots = statistics.median(result["knots/mean"] for result in results)
        error_range = f"{min(errors):.2%} to {max(errors):.2%}"
        print_row(*labels, f"{statistics.median(errors):.2%}", error_range, f"{knots:.1f}")


def print_neuron_table(runner):
    """Print a single trained neuron's objective relative to the convex optimum, for each λ."""
    print_heading("λ", "knots", "the solver's knots", "largest excess objective", "test RMSE")
    settings = {lam: ["experiment=spline_1d", f"reg.lambda={lam}"] for lam in LAMBDAS[2:]}
    for lam, results in runner.run_settings(settings, 5, measure_neuron):
        excess = max(result["loss/objective"] / result["optimum"] - 1 for result in results)
        knots = (format_mean(results, key) for key in ("knots/total", "solver_knots"))
        print_row(lam, *knots, f"{excess:.4%}", format_mean(results, "error/rmse_test"))


def print_classifier_table(preset, variants, seed_count, runner):
    """Print the test accuracy of `preset` with each string of overrides in `variants`."""
    print_heading(f"`{preset}`", "accuracy, %", "knots per neuron", "Theorem 1")
    settings = {f"`{variant}`": [f"experiment={preset}", *variant.split()] for variant in variants}
    for label, results in runner.run_settings(settings, seed_count):
        accuracies = [100 * result["accuracy/test"] for result in results]
        std_suffix = f" ± {statistics.stdev(accuracies):.2f}" if len(results) > 1 else ""
        metric_cells = (format_mean(results, key) for key in ("knots/mean", "lipschitz/theorem1"))
        print_row(label, f"{statistics.fmean(accuracies):.2f}{std_suffix}", *metric_cells)


def print_sweep_table(dataset_name, key, values, seed_count, runner):
    """Print `SWEEP_COLUMNS` for each of the `values` of the config key `key`."""
    print_heading(f"`{key}`", *SWEEP_COLUMNS)
    settings = {value: [f"data={dataset_name}", f"{key}={value}"] for value in values}
    for value, results in runner.run_settings(settings, seed_count):
        print_row(value, *(format_mean(results, metric) for metric in SWEEP_COLUMNS.values()))


def print_bounds_table(settings, norms, runner):
    """Print a column for each network and norm, and a row for each method."""
    certificates = {
        f"{label}, {certificate['norm']}": certificate
        for label, results in runner.run_settings(settings, 1, partial(measure_certificates, norms))
        for certificate in results[0]
    }
    print_heading("method", *certificates)
    columns = certificates.values()
    for method in dict.fromkeys(method for column in columns for method in column["bounds"]):
        bounds = (column["bounds"].get(method) for column in columns)
        print_row(f"`{method}`", *(format_number(bound) if bound else "" for bound in bounds))
    print_row("lower bound", *(format_number(column["lower"]) for column in columns))
    print_row("upper ÷ lower", *(format_number(c["upper"] / c["lower"]) for c in columns))


_VARIANTS = [f"activation={name}" for name in ACTIVATIONS]
_CONVOLUTIONAL_NETWORKS = {
    "`model=cnn`": ["data=fashion_mnist", "model=cnn"],
    "`fashion_cnn`": ["experiment=fashion_cnn"],
    "`model=resnet`": ["data=fashion_mnist", "model=resnet", "train.epochs=1"],
}
TABLES = {
    "areas": print_areas_table,
    "neuron": print_neuron_table,
    "fashion_mlp": partial(
        print_classifier_table, "fashion_mlp", [*_VARIANTS, "activation=relu reg.lambda=0"], 3
    ),
    "fashion_cnn": partial(print_classifier_table, "fashion_cnn", _VARIANTS[:2], 3),
    "mnist_cnn": partial(print_classifier_table, "mnist_cnn", _VARIANTS[:1], 1),
    "cifar10": partial(print_classifier_table, "cifar10", _VARIANTS[:2], 1),
    "mnist": partial(print_sweep_table, "mnist", "reg.lambda", LAMBDAS, 2),
    "lambda": partial(print_sweep_table, "digits", "reg.lambda", LAMBDAS, 3),
    "mu": partial(print_sweep_table, "digits", "reg.mu", LAMBDAS[:-1], 3),
    "dense_bounds": partial(
        print_bounds_table, {"`fashion_mlp`": ["experiment=fashion_mlp"]}, ("l1", "l2", "linf")
    ),
    "convolutional_bounds": partial(print_bounds_table, _CONVOLUTIONAL_NETWORKS, ("l2",)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--seeds", type=int, metavar="N", help="default: depends on the table")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run"
    )
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.workers) as pool:
        for name in args.tables:
            TABLES[name](SeedRunner(pool, args.seeds, args.set))


if __name__ == "__main__":
    main()
