"""Tests of `dsn certify` on trained runs, with a real MLflow store."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from mlflow import MlflowClient

from dsn_cli import lipschitz_bounds, load
from dsn_cli.cli.certify import _format_upper_bound
from dsn_cli.cli.main import main
from dsn_cli.lipschitz.robustness.assessment import Robustness
from dsn_cli.reporting.certificate_plot import create_certificate_figure
from dsn_cli.tasks.task import Task

DATA_OVERRIDES = {"wine": "data=wine", "diabetes": "data=diabetes"}


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    project_directory = tmp_path_factory.mktemp("certify")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project_directory)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        for name, data_override in DATA_OVERRIDES.items():
            small_overrides = ["model.hidden=[8]", "train.epochs=20", "reg.lambda=1e-5"]
            assert (
                main(
                    [
                        "train",
                        data_override,
                        *small_overrides,
                        "tracking.plots=false",
                        f"hydra.run.dir={name}",
                    ]
                )
                == 0
            )
        yield project_directory


def run_certify(project_directory, name, *options):
    assert (
        main(
            [
                "certify",
                str(project_directory / name),
                "--out",
                str(project_directory / "out.json"),
                *options,
            ]
        )
        == 0
    )
    return json.loads((project_directory / "out.json").read_text())


@pytest.mark.slow
def test_classifier_certificate_is_consistent_and_uploaded(project_directory, capsys):
    certificate = run_certify(project_directory, "wine", "--norm", "l2", "--eps", "0,0.02,1e3")
    output, run_path = capsys.readouterr().out, project_directory / "wine"
    summary = json.loads((run_path / "summary.json").read_text())
    assert certificate["bounds"] == lipschitz_bounds(load(run_path), (13,), "l2")
    network = load(run_path).double()
    x = network.input_scaling.denormalize(torch.randn(200, 13, generator=torch.manual_seed(0)))
    jacobians = torch.autograd.functional.jacobian(lambda x: network(x).sum(0), x).transpose(0, 1)
    slope = torch.linalg.matrix_norm(jacobians, 2).max()
    assert slope <= certificate["upper"] == min(certificate["bounds"].values())
    assert certificate["lower"] == pytest.approx(slope.item(), rel=0.5)
    assert certificate["eq15"] == pytest.approx(summary["metrics"]["lipschitz/theorem1"])
    assert math.prod(layer["factor"] for layer in certificate["layers"]) == pytest.approx(
        certificate["bounds"]["layer_product"]
    )
    certified, attacked = certificate["certified_accuracy"], certificate["attacked_accuracy"]
    assert certificate["accuracy"] == pytest.approx(summary["metrics"]["accuracy/test"])
    assert certificate["accuracy"] == certified["0"] >= certified["0.02"] > certified["1e3"] == 0
    assert all(certified[eps] <= attacked[eps] for eps in certified)
    assert all(text in output for text in ("eq. 15", "lipsdp", f"{certified['0.02']:.2%}"))
    client = MlflowClient(f"sqlite:///{project_directory / 'mlflow.db'}")
    artifacts = client.list_artifacts(summary["mlflow_run_id"], "certificates")
    assert {"certificates/l2.json", "certificates/l2.png"} <= {file.path for file in artifacts}


@pytest.mark.parametrize(("norm", "order"), [("l1", 1), ("l2", 2), ("linf", math.inf)])
@pytest.mark.slow
def test_witness_attains_lower_bound_in_raw_units(project_directory, norm, order):
    certificate = run_certify(project_directory, "diabetes", "--norm", norm, "--eps", "0.1")
    assert (certificate["accuracy"], certificate["certified_accuracy"]) == (None, {})
    point, direction = torch.tensor(list(certificate["witness"].values()), dtype=torch.float64)
    outputs = load(project_directory / "diabetes").double()(
        torch.stack([point, point + 1e-8 * direction])
    )
    slope = (outputs[1] - outputs[0]).norm(order) / (1e-8 * direction.norm(order))
    assert slope.item() == pytest.approx(certificate["lower"], rel=1e-4)


def test_default_radii_and_partial_attack(project_directory, capsys):
    certificate = run_certify(project_directory, "wine", "--quick", "--attack-samples", "5")
    assert "lipsdp" not in certificate["bounds"]
    assert len(certificate["certified_accuracy"]) == 3
    assert max(certificate["certified_accuracy"].values()) > 0
    assert certificate["attacked_samples"] == 5
    assert "certified (subset)" in capsys.readouterr().out


def test_plot_curves_use_same_samples():
    # The attacked sample has the smallest radius, so a certified curve of all would be higher.
    radii = torch.tensor([0.1, 5, 6, 7])
    robustness = Robustness(torch.ones(2, 2), radii, torch.tensor([0]), torch.tensor([0.2]))
    (axes,) = create_certificate_figure(robustness, "l2", [0.15]).axes
    curves = {line.get_label(): line.get_ydata() for line in axes.lines}
    assert max(curves["certified"]) == 1
    assert all(a <= b for a, b in zip(curves["certified"], curves["under attack"], strict=True))
    assert "1 of the 4 samples" in axes.get_title()


@pytest.fixture
def copied_run(project_directory, tmp_path):
    ignored = shutil.ignore_patterns("certificates")
    return shutil.copytree(project_directory / "diabetes", tmp_path / "run", ignore=ignored)


def test_read_only_run_requires_out_and_is_unchanged(copied_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dsn_cli.cli.certify.can_write", lambda path: False)  # root ignores modes
    files = sorted(copied_run.rglob("*"))
    assert main(["certify", str(copied_run), "--quick"]) == 2
    captured = capsys.readouterr()
    assert "Add --out" in captured.err and not captured.out
    assert run_certify(tmp_path, "run", "--quick")["upper"] > 0
    assert sorted(copied_run.rglob("*")) == files


def test_unwritable_out_is_rejected_before_certification(copied_run, capsys):
    assert (
        main(["certify", str(copied_run), "--out", str(copied_run / "knots.csv" / "out.json")]) == 2
    )
    captured = capsys.readouterr()
    assert "Cannot write" in captured.err and not captured.out


@pytest.mark.slow
def test_certificate_is_discarded_after_concurrent_resume(copied_run, monkeypatch, capsys):
    original_certify = Task.certify

    def certify_then_resume(*options):
        certificate = original_certify(*options)
        assert main(["resume", str(copied_run), "train.epochs=21"]) == 0
        return certificate

    monkeypatch.setattr(Task, "certify", certify_then_resume)
    assert main(["certify", str(copied_run), "--quick"]) == 2
    assert "resumed meanwhile" in capsys.readouterr().err
    assert not (copied_run / "certificates").exists()


def test_unsupported_layer_gives_one_line_error(copied_run, monkeypatch, capsys):
    network = load(copied_run)
    network.body.append(torch.nn.LayerNorm(1))
    monkeypatch.setattr("dsn_cli.runs.directory.RunDirectory.load_network", lambda run: network)
    assert main(["certify", str(copied_run)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "No Lipschitz bound for LayerNorm" in line


def test_failed_methods_are_reported_with_remaining_bounds(project_directory, monkeypatch, capsys):
    def raise_memory_error(*args):
        raise MemoryError

    for name in ("build_relaxation", "compute_layer_product"):
        monkeypatch.setattr(f"dsn_cli.lipschitz.bounds.analysis.{name}", raise_memory_error)
    monkeypatch.setattr(
        "dsn_cli.lipschitz.robustness.assessment.compute_attack_radii", raise_memory_error
    )
    certificate = run_certify(project_directory, "wine", "--norm", "l2")
    assert certificate["failures"] == dict.fromkeys(
        ["lipsdp", "layer_product", "attack"], "MemoryError"
    )
    assert set(certificate["bounds"]) == {"theorem1", "path", "interval"}
    assert 0 < certificate["lower"] <= certificate["upper"] and certificate["accuracy"] > 0
    assert "The method lipsdp failed (MemoryError)" in capsys.readouterr().err


def test_certificate_is_saved_despite_corrupt_store(project_directory, monkeypatch, capsys):
    (project_directory / "broken.db").write_text("not a database")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project_directory / 'broken.db'}")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert run_certify(project_directory, "diabetes", "--quick")["upper"] > 0
    assert "dsn sync" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        *((f"--eps={eps}", "--eps takes") for eps in ("", "a", "0.1,", "-1", "nan", "inf")),
        ("--attack-samples=0", "at least 1"),
        ("--out=wine/model.pt", "run's record"),
        ("--out=wine/summary.json", "run's record"),
    ],
)
def test_invalid_options_are_rejected(project_directory, capsys, option, message):
    assert main(["certify", "wine", option]) == 2
    assert message in capsys.readouterr().err


def test_printed_bounds_round_up():
    log10_bounds = [math.log10(1.23412), math.log10(2), 450.1, -math.inf]
    assert list(map(_format_upper_bound, log10_bounds)) == ["1.235", "2", "1.259e+450", "0"]


@pytest.mark.slow
def test_poisson_certificate_gives_slopes_of_the_logarithm(train_run, project_directory, capsys):
    run = train_run("data=diabetes", "model.hidden=[3]", "train.epochs=1", "train.loss=poisson")
    records = run_certify(project_directory, run.path, "--quick")["slopes"]
    assert [record["column"] for record in records] == load(run.path).interface.features
    assert all(record["output"].startswith("the logarithm of ") for record in records)
    assert "multiplies the prediction by exp(s)" in capsys.readouterr().out


def test_unproven_direction_is_saved_and_exits_with_1(copied_run, monkeypatch, capsys):
    network = load(copied_run)
    network.interface = replace(network.interface, monotone={"bmi": "decreasing"})
    monkeypatch.setattr("dsn_cli.runs.directory.RunDirectory.load_network", lambda run: network)
    assert main(["certify", str(copied_run), "--quick"]) == 1
    assert "NOT PROVEN: the prediction is declared decreasing in 'bmi'" in capsys.readouterr().out
    certificate = json.loads((copied_run / "certificates/l1.json").read_text())
    inputs = torch.tensor(certificate["unproven"]["bmi"]["counterexample"]["inputs"])
    assert certificate["monotone"] == {} and network(inputs).diff(dim=0) > 0
