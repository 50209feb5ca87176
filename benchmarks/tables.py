"""Compares the defaults for tables with other learners, on the same rows.

    python -m benchmarks.tables DIRECTORY [--learners catboost,dsn] [--tables adult,wine]

DIRECTORY contains the files in `TABLES`. TabArena's tables have its first split, which
NAME.folds.csv.gz records, and the others a random one for each seed. The error is the test RMSE or
log loss. The time of `dsn` is that of the whole command, and a peer's that of its fit.
"""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn import metrics

from benchmarks.intervals import measure_intervals
from benchmarks.markdown import print_heading, print_row
from benchmarks.processes import DSN, ScratchDirectory
from benchmarks.result_cache import compute_mean_results
from benchmarks.table_peers import PEERS
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.sweeps.plan import make_plan
from dsn_cli.tasks import create_task, load_raw_data, prepare_dataset

# Each table's file, and its data keys. TabArena declares some columns of numbers categorical.
TABLES = {
    "housing": ("tables/housing.csv.gz", "target=median_house_value"),
    "adult": ("tables/adult.data.gz", "target=15", "header=false"),
    "diamonds": ("tables/diamonds.csv.gz", "target=price"),
    "taxis": ("tables/taxis.csv.gz", "target=fare", "exclude=[total,tip]"),
    "wine": ("tables/winequality-red.csv.gz", "target=quality", "task=regression"),
    "titanic": ("tables/titanic.csv.gz", "target=Survived"),
    "fiat": ("tabarena/Another-Dataset-on-used-Fiat-500.csv.gz", "target=price"),
    "miami": ("tabarena/miami_housing.csv.gz", "target=SALE_PRC"),
    "shoppers": (
        "tabarena/online_shoppers_intention.csv.gz",
        "target=Revenue",
        "categorical=[OperatingSystems,Browser,Region,TrafficType]",
    ),
    "coupons": ("tabarena/in_vehicle_coupon_recommendation.csv.gz", "target=AcceptCoupon"),
    "bank": ("tabarena/bank-marketing.csv.gz", "target=SubscribeTermDeposit"),
    "card": (
        "tabarena/credit_card_clients_default.csv.gz",
        "target=DefaultOnPaymentNextMonth",
        "categorical=[SEX,EDUCATION,MARRIAGE]",
    ),
}
# The overrides of each variant of dsn.
VARIANTS = {
    "dsn": [],
    "relu": ["activation=relu"],
    "single": ["model.members=1", "data.val_fraction=0"],
}


def build_data_overrides(directory, table, scratch_path):
    """Return the overrides that select the table. TabArena's split is written to two files."""
    name, *keys = TABLES[table]
    path = (directory / name).absolute()
    if name.startswith("tabarena"):
        folds_path = path.with_name(path.name.replace(".csv", ".folds.csv"))
        frame = pd.read_csv(path, dtype=str, keep_default_na=False)
        is_test = pd.read_csv(folds_path).repeat0 == 0
        frame[~is_test].to_csv(path := scratch_path / "train.csv", index=False)
        frame[is_test].to_csv(test_path := scratch_path / "test.csv", index=False)
        keys.append(f"test_path={test_path}")
    return ["data=csv", *(f"data.{key}" for key in (f"path={path}", *keys))]


def train_with_dsn(overrides, dataset, scratch):
    """Run `dsn train`; return its test predictions, with its seconds and interval results."""
    seconds, megabytes, _ = scratch.measure_process(*DSN, "train", *overrides, "hydra.run.dir=run")
    network = RunDirectory.open(scratch.path / "run").load_network()
    result, raw = (
        {"seconds": seconds, "MB": megabytes},
        dataset.raw.select_rows(dataset.rows["test"]),
    )
    if network.residual_model is not None:
        result["coverage"], result["width"] = measure_intervals(network, raw.inputs, raw.targets)
    task = create_task(network)
    if not raw.has_labels:
        return task.predict_outputs(raw.inputs), result
    columns = task.build_prediction_columns(task.predict_outputs(raw.inputs))
    return pd.DataFrame(
        {name: columns[f"probability_{name}"] for name in raw.classes}
    ).values, result


def evaluate_learner(learner, table, args, seed):
    """Return a training's `error` and `seconds`, and its `arena_error`: RMSE or 1 − AUC."""
    with tempfile.TemporaryDirectory() as path:
        overrides = [*build_data_overrides(args.directory, table, Path(path)), f"seed={seed}"]
        config = make_plan(overrides, False).jobs[0].config
        dataset = prepare_dataset(load_raw_data(config), config)
        if learner in PEERS:
            start = time.perf_counter()
            predictions = PEERS[learner](dataset, seed, args.threads)
            result = {"seconds": time.perf_counter() - start}
        else:
            scratch = ScratchDirectory(path, OMP_NUM_THREADS=str(args.threads))
            predictions, result = train_with_dsn([*overrides, *VARIANTS[learner]], dataset, scratch)
    targets = dataset.raw.targets[dataset.rows["test"]]
    if not dataset.raw.has_labels:
        rmse = metrics.root_mean_squared_error(targets, predictions)
        return result | {"error": rmse, "arena_error": rmse}
    return result | {
        "error": metrics.log_loss(targets, predictions),
        "arena_error": 1 - metrics.roc_auc_score(targets, predictions[:, 1]),
    }


def print_ratios(results, key, references):
    """Print each result's `key`, and its ratio to the table's entry of `references`."""
    print_heading("table", "reference", *next(iter(results.values())))
    ratios = []
    for table, reference in references.items():
        ratios.append([result[key] / reference for result in results[table].values()])
        print_row(table, f"{reference:.5g}", *(f"{ratio:.3f}" for ratio in ratios[-1]))
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print_row("geometric mean", "", *(f"{mean:.3f}" for mean in means))


def read_published_errors(directory, tables):
    """Return default XGBoost's published error on each of `tables` that is from TabArena."""
    frame = pd.read_csv(directory / "tabarena" / "tabarena_results.csv")
    errors = frame[frame.method == "XGB (default)"].set_index("dataset").metric_error
    names = {table: Path(TABLES[table][0]).name.partition(".")[0] for table in tables}
    return {table: errors[name] for table, name in names.items() if name in errors}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--learners", default=",".join([*PEERS, *VARIANTS]))
    parser.add_argument("--tables", default=",".join(TABLES))
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="an existing directory that keeps each result")
    args = parser.parse_args()
    learners, seeds = args.learners.split(","), list(map(int, args.seeds.split(",")))
    results = {table: {} for table in args.tables.split(",")}
    for table, row in results.items():
        for learner in learners:
            evaluate = functools.partial(evaluate_learner, learner, table, args)
            row[learner] = compute_mean_results(evaluate, f"{table}_{learner}", seeds, args.cache)
    print(f"Error ÷ that of {learners[0]}")
    print_ratios(
        results, "error", {name: row[learners[0]]["error"] for name, row in results.items()}
    )
    if published_errors := read_published_errors(args.directory, results):
        print("RMSE or 1 − AUC ÷ the published one of default XGBoost")
        print_ratios(results, "arena_error", published_errors)
    print("Seconds, and the coverage and relative width of 90% intervals")
    print_heading("table", *learners)
    for table, row in results.items():
        print_row(table, *map(_format_details, row.values()))
    totals = (sum(row[learner]["seconds"] for row in results.values()) for learner in learners)
    print_row("sum", *(f"{total:.0f}" for total in totals))


def _format_details(result):
    text = f"{result['seconds']:.1f}"
    return f"{text}, {result['coverage']:.1%}, {result['width']:.2f}" if "width" in result else text


if __name__ == "__main__":
    main()
