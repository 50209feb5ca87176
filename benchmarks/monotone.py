"""Compares monotone and additive models with their peers, on the same splits and constraints.

    python -m benchmarks.monotone DIRECTORY [--learners lightgbm,dsn] [--tables auto,heart]
    python -m benchmarks.monotone DIRECTORY --additive

DIRECTORY contains the files in `TABLES`. Every learner has its default settings and one thread, and
sees no test row. The peers need the packages lightgbm, catboost and interpret-core.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn import metrics
from threadpoolctl import threadpool_limits

from benchmarks.markdown import print_heading, print_row
from benchmarks.result_cache import compute_mean_results
from benchmarks.table_peers import PEERS, build_tree_inputs, fit_and_predict
from dsn_cli.config import Config
from dsn_cli.graph.paper_form import compute_neuron_layers
from dsn_cli.startup import tune_process
from dsn_cli.tasks import create_task, load_raw_data, prepare_dataset
from dsn_cli.training.fit import fit


def describe_split_files(name, target):
    """Return the data keys of a table that has a published test split."""
    return {"path": f"{name}_train.csv.gz", "test_path": f"{name}_test.csv.gz", "target": target}


# Each table's data keys, increasing columns and decreasing columns.
TABLES = {
    "auto": (describe_split_files("auto", "MPG"), [], ["Displacement", "Horsepower", "Weight"]),
    "heart": (describe_split_files("heart", "target"), ["trestbps", "chol"], []),
    "compas": (
        describe_split_files("compas", "two_year_recid"),
        ["priors_count", "juv_fel_count", "juv_misd_count", "juv_other_count"],
        [],
    ),
    "loan": (
        describe_split_files("loan", "loan_status"),
        ["pub_rec_bankruptcies", "dti"],
        ["grade", "emp_length", "annual_inc"],
    ),
    "housing": (
        {"path": "housing.csv.gz", "target": "median_house_value"},
        ["median_income", "total_rooms"],
        [],
    ),
    # The years of education, the capital gain and the hours per week.
    "adult": ({"path": "adult.data.gz", "target": "15", "header": False}, ["5", "11", "13"], []),
}
UNCONSTRAINED = {"increasing": [], "decreasing": []}
# The model keys with which each variant of dsn differs from the defaults.
VARIANTS = {"dsn": {}, "unconstrained": UNCONSTRAINED, "additive": UNCONSTRAINED | {"hidden": []}}


def predict_with_dsn(config, dataset):
    """Return the test predictions, and the network's number of knots."""
    network = fit(config, dataset)
    knots = sum(layer.knots().sum() for layer in compute_neuron_layers(network.body))
    return create_task(network).compute_predictions(dataset.splits["test"].inputs).numpy(), knots


def predict_with_ebm(config, dataset):
    """Return the test predictions of an unconstrained EBM without interactions, and its steps."""
    from interpret import glassbox

    inputs, categorical_indices, _ = build_tree_inputs(dataset)
    types = ["nominal" if i in categorical_indices else "auto" for i in range(inputs.shape[1])]
    suffix = "Classifier" if dataset.raw.has_labels else "Regressor"
    model = getattr(glassbox, f"ExplainableBoosting{suffix}")(
        feature_types=types, interactions=0, random_state=config.seed, n_jobs=1
    )
    predictions = fit_and_predict(model, inputs, dataset)
    # The first and the last score of a term are those of empty and of unknown values.
    return predictions, sum(np.count_nonzero(np.diff(term[1:-1])) for term in model.term_scores_)


def evaluate_learner(learner, directory, table, seed):
    """Return one training's `error` (test RMSE or log loss), `seconds` and other results."""
    data, increasing, decreasing = TABLES[table]
    paths = {key: str(directory / name) for key, name in data.items() if key.endswith("path")}
    model = {"increasing": increasing, "decreasing": decreasing} | VARIANTS.get(learner, {})
    config = Config(data={"name": "csv"} | data | paths, model=model, seed=seed, device="cpu")
    dataset = prepare_dataset(load_raw_data(config), config)
    start = time.process_time()
    with threadpool_limits(1):
        if learner in PEERS:
            predictions, knots = PEERS[learner](dataset, seed, 1), None
        else:
            predict = predict_with_ebm if learner == "ebm" else predict_with_dsn
            predictions, knots = predict(config, dataset)
    result = {"seconds": time.process_time() - start, "test rows": len(predictions)}
    if knots is not None:
        result["knots"] = int(knots)
    targets = dataset.raw.targets[dataset.rows["test"]]
    if dataset.raw.has_labels:
        accuracy = metrics.accuracy_score(targets, predictions.argmax(1))
        return result | {"error": metrics.log_loss(targets, predictions), "accuracy": accuracy}
    mse = metrics.mean_squared_error(targets, predictions)
    return result | {"error": mse**0.5, "MSE": mse}


def _format_cell(result, ratio, shows_knots):
    score = f"{result['accuracy']:.2%}" if "accuracy" in result else f"MSE {result['MSE']:.4g}"
    detail = f"{result['knots']:.0f} knots" if shows_knots else score
    return f"{result['error']:.5g} ({ratio:.3f}), {detail}, {result['seconds']:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--additive", action="store_true", help="model.hidden=[] beside an EBM")
    parser.add_argument("--learners", help="ratios are relative to the first")
    parser.add_argument("--tables")
    parser.add_argument("--seeds", default="0,1,2,3,4")
    parser.add_argument("--cache", type=Path, help="an existing directory that keeps each result")
    args = parser.parse_args()
    default_learners = "ebm,additive" if args.additive else "lightgbm,catboost,dsn,unconstrained"
    learners = (args.learners or default_learners).split(",")
    tables = (args.tables or ("housing" if args.additive else ",".join(TABLES))).split(",")
    tune_process()
    torch.set_num_threads(1)
    print_heading("table", *learners)
    ratios = []
    for table in tables:
        results = [
            compute_mean_results(
                partial(evaluate_learner, learner, args.directory, table),
                f"{table}_{learner}",
                map(int, args.seeds.split(",")),
                args.cache,
            )
            for learner in learners
        ]
        ratios.append([result["error"] / results[0]["error"] for result in results])
        pairs = zip(results, ratios[-1], strict=True)
        print_row(table, *(_format_cell(*pair, args.additive) for pair in pairs))
    means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    print_row("geometric mean", *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()
