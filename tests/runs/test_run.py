"""End-to-end tests of one job, including its metrics recomputed in NumPy from the JSON export."""

import json
import math

import numpy as np
import pytest
import torch

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.data.sources.registry import load_source_data
from dsn_cli.runs.stored_data import load_run_dataset


def evaluate_activation(neuron, s):
    hinges = np.maximum(np.subtract.outer(s, np.array(neuron["tau"])), 0)
    return neuron["b1"] + neuron["b2"] * s + hinges @ np.array(neuron["a"])


def compute_bv2_norm(neuron):
    """Evaluate eq. 8 for an exported neuron."""
    value_at_zero, value_at_one = evaluate_activation(neuron, np.array([0.0, 1.0]))
    return np.abs(neuron["a"]).sum() + abs(value_at_zero) + abs(value_at_one - value_at_zero)


def compute_predictions(exported, x):
    z = (x.reshape(len(x), -1) - exported["input"]["offset"]) / exported["input"]["scale"]
    for layer in exported["layers"]:
        pairs = zip(layer["neurons"], layer["weights"], strict=True)
        z = np.stack([evaluate_activation(neuron, z @ w) for neuron, w in pairs], 1)
    return z * exported["output"]["scale"] + exported["output"]["offset"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["data=digits"],
        ["data=diabetes", "reg.weight_norm=l1"],
        ["data=linnerud", "model.hidden=[]"],
        ["data=circle", "train.finish=30"],
        ["data=wine", "activation=relu"],
        ["data=iris", "activation=leaky_relu", "train.optimizer=sgd"],
        ["data=diabetes", "activation=prelu", "train.schedule=linear"],
    ],
)
def test_logged_metrics_match_json_export(train_run, tmp_path, overrides):
    common_overrides = ["model.hidden=[12,7]", "train.epochs=6", "reg.lambda=1e-3", "reg.mu=1e-4"]
    run = train_run(*common_overrides, *overrides)
    assert main(["export", str(run.path), "--format=json", f"--out={tmp_path}/m.json"]) == 0
    exported = json.loads((tmp_path / "m.json").read_text())
    logged_metrics = run.read_summary()["metrics"]
    layers, power = exported["layers"], 1 if "reg.weight_norm=l1" in overrides else 2
    norms = [sum(map(compute_bv2_norm, layer["neurons"])) for layer in layers]
    knot_counts = [[len(neuron["a"]) for neuron in layer["neurons"]] for layer in layers]
    expected = {
        "loss/bv2": sum(norms),
        "loss/weights": sum((np.abs(layer["weights"]) ** power).sum() for layer in layers),
        "lipschitz/theorem1": math.prod(norms),
        "lipschitz/theorem1_log10": math.log10(math.prod(norms)),
        "knots/total": sum(map(sum, knot_counts)),
        "knots/mean": np.concatenate(knot_counts).mean(),
        **{f"knots/layer{number}": sum(layer) for number, layer in enumerate(knot_counts, 1)},
    }
    raw = load_source_data(run.read_config())
    for split, rows in load_run_dataset(run).rows.items():
        y, targets = compute_predictions(exported, raw.inputs[rows]), raw.targets[rows]
        network_outputs = load(run.path)(torch.from_numpy(raw.inputs[rows])).detach()
        np.testing.assert_allclose(network_outputs, y, rtol=1e-4, atol=1e-4)
        if raw.classes:
            expected[f"accuracy/{split}"] = (y.argmax(1) == targets).mean()
            losses = np.logaddexp.reduce(y, 1) - y[np.arange(len(y)), targets]
        else:
            expected[f"error/rmse_{split}"] = np.sqrt(((y - targets) ** 2).mean())
            losses = ((y - targets) / exported["output"]["scale"]) ** 2
        expected[f"loss/{split}"] = losses.mean()
    penalties = 1e-3 * expected["loss/bv2"] + 1e-4 * expected["loss/weights"]
    expected["loss/objective"] = expected["loss/train"] + penalties

    assert {key: logged_metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert list(run.read_rows("knots.csv")[-1].values())[1:] == np.concatenate(knot_counts).tolist()
    assert all((np.abs(layer["weights"]).max(1) == 1).all() for layer in layers)
    assert all(all(neuron["a"]) for layer in layers for neuron in layer["neurons"])
    assert (
        logged_metrics["lipschitz/lower"]
        <= logged_metrics["lipschitz/upper"]
        <= logged_metrics["lipschitz/theorem1"] * (1 + 1e-9)
    )
    assert ["loss/test" in row for row in run.read_rows("metrics.csv")] == [False] * 5 + [True]


@pytest.mark.slow
def test_defaults_reach_97_percent_on_digits(train_run):
    assert train_run().read_summary()["metrics"]["accuracy/test"] >= 0.97


@pytest.mark.slow
def test_lambda_reduces_knots_and_bound_and_mu_reduces_weights(train_run):
    def collect_metrics(key, values, metric_names):
        runs = (train_run(f"{key}={value}") for value in values)
        return np.array(
            [[run.read_summary()["metrics"][name] for name in metric_names] for run in runs]
        )

    lambda_metrics = collect_metrics(
        "reg.lambda", [1e-5, 1e-3, 1e-1], ["knots/total", "lipschitz/theorem1"]
    )
    assert (np.diff(lambda_metrics, axis=0) < 0).all()
    assert (np.diff(collect_metrics("reg.mu", [0, 1e-4, 1e-2], ["loss/weights"]), axis=0) < 0).all()


def test_non_finite_loss_fails_run(train_run):
    summary = train_run("data=diabetes", "train.optimizer=sgd", "train.lr=1e6").read_summary()
    assert summary["status"] == "failed"
    assert "not finite" in summary["error"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn", "resnet"])
def test_image_models_train_prune_knots_and_load(train_run, measure_secant_slope, model):
    size_overrides = (
        ["model.channels=[6,8]"] if model == "cnn" else ["model.depth=8", "model.channels=[4,6,8]"]
    )
    run = train_run(
        f"model={model}",
        *size_overrides,
        "train.epochs=4",
        "train.batch_size=32",
        "data.crop=1",
        "reg.lambda=1e-3",
    )
    metrics, test_split = run.read_summary()["metrics"], load_run_dataset(run).splits["test"]
    accuracy = (
        (load(run.path)(test_split.inputs * 16).argmax(1) == test_split.targets).double().mean()
    )
    assert metrics["accuracy/test"] == pytest.approx(accuracy.item(), abs=0.003)
    assert accuracy > 0.5
    assert metrics["knots/mean"] < 4
    assert 0 < measure_secant_slope(run) <= metrics["lipschitz/upper"]


@pytest.mark.slow
@pytest.mark.parametrize("data", ["wave", "circle", "iris"])
def test_plots_are_written_and_inspect_matches_metrics(train_run, capsys, data):
    run = train_run(f"data={data}", "model.hidden=[5]", "train.epochs=3", "tracking.plots=true")
    plot_names = {path.stem for path in (run.path / "plots").iterdir()}
    assert plot_names == {"activations", "curves", "knots"} | (set() if data == "iris" else {"fit"})
    assert main(["inspect", str(run.path)]) == 0
    assert "slope min" in capsys.readouterr().out
    table = np.genfromtxt(run.path / "inspect/neurons.csv", delimiter=",", names=True)
    metrics = run.read_summary()["metrics"]
    assert table["knots"].sum() == metrics["knots/total"]
    assert table["bv2"].sum() == pytest.approx(metrics["loss/bv2"])
    assert table["eta_max"].max() == metrics["certificate/eta_max"]
    assert (run.path / "inspect/layer2.png").exists()


@pytest.mark.slow
def test_dead_and_full_neurons_are_counted(train_run):
    high_lambda_metrics = train_run(
        "data=wine", "reg.lambda=0.03", "train.epochs=200"
    ).read_summary()["metrics"]
    two_slot_metrics = train_run("experiment=spline_1d", "activation.max_knots=2").read_summary()[
        "metrics"
    ]
    assert high_lambda_metrics["neurons/dead"] > 0
    assert two_slot_metrics["neurons/full"] == 1
    assert two_slot_metrics["certificate/eta_max"] > 1


def test_resnet_step_has_no_host_synchronization(make_job):
    """The meta device has no values, so any read of one on the host raises."""
    from dsn_cli.training.loop import Trainer

    job = make_job("model=resnet", "model.depth=8", "reg.mu=1e-4")
    job.network.body.to("meta")
    trainer = Trainer(job.config, job.network, job.dataset, torch.device("meta"))
    trainer.train_step(trainer.sample_batches(0)[0])
    assert trainer.step == 1
