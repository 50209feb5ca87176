"""Exports reproduce the trained network's outputs without dsn."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch

import dsn_cli
from dsn_cli import Spline
from dsn_cli.cli.main import main
from dsn_cli.networks.export import module as export_module
from dsn_cli.networks.export.module import ActiveSpline

POISSON_OVERRIDES = (
    "data=diabetes",
    "train.loss=poisson",
    "model.hidden=[3]",
    "activation.max_knots=1",
)
ENSEMBLE_OVERRIDES = (
    *("data=wine", "model.members=2", "model.input_splines=true", "model.dropout=0.1"),
    *("model.hidden=[3]", "activation.max_knots=1"),
)
RUN_OVERRIDES = {
    "cnn": ("model=cnn", "model.channels=[3]", "model.hidden=[]", "activation.max_knots=2"),
    "resnet": ("model=resnet", "model.depth=8", "model.channels=[2,2,3]", "activation.max_knots=1"),
    "prelu": ("model=cnn", "model.channels=[3]", "model.pool=avg", "activation=prelu"),
    "relu": ("data=wine", "activation=relu"),
    "poisson": POISSON_OVERRIDES,
    "ensemble": ENSEMBLE_OVERRIDES,
}
# Runs every export in the working directory, with the import of dsn_cli blocked.
STANDALONE_SCRIPT = """
import pathlib, sys
sys.modules["dsn_cli"] = None
import numpy as np, onnxruntime, torch
for path in pathlib.Path().glob("*.npy"):
    x, stem = np.load(path), path.stem
    session = onnxruntime.InferenceSession(f"{stem}.onnx")
    module, outputs = torch.export.load(f"{stem}.pt2").module(), {}
    for rows in (1, 3, len(x)):
        outputs[f"onnx {rows}"] = session.run(None, {"input": x[:rows]})[0]
        outputs[f"pt2 {rows}"] = module(torch.from_numpy(x[:rows])).numpy()
    np.savez(f"{stem}.npz", **outputs)
"""


def run_export(run, format_name, *flags):
    return main(["export", str(run.path), "--format", format_name, *map(str, flags)])


@pytest.fixture(scope="module")
def offset_inputs():
    """Inputs near 1e6, whose variation is below the resolution of float32."""
    return 1e6 + np.random.default_rng(0).normal(size=(300, 2)) / 100


@pytest.fixture(scope="module")
def offset_run(offset_inputs, train_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "offset.npz"
    np.savez(path, X=offset_inputs, y=1e6 + 100 * np.abs(offset_inputs - 1e6).sum(1))
    return train_run("data=npz", f"data.path={path}", "model.hidden=[6]", "activation.max_knots=3")


@pytest.fixture(scope="module")
def exports(offset_run, offset_inputs, train_run, tmp_path_factory):
    """The directory of all exports and their outputs, and each network's expected outputs."""
    pytest.importorskip("onnxruntime")
    directory, expected = tmp_path_factory.mktemp("exports"), {}
    runs = {
        name: train_run(*overrides, "train.epochs=1") for name, overrides in RUN_OVERRIDES.items()
    }
    for name, run in {"offset": offset_run, **runs}.items():
        network = run.load_network()
        x = network.input_scaling.denormalize(
            torch.rand(300, *network.interface.input_shape)
        ).float()
        x = torch.tensor(offset_inputs) if name == "offset" else x
        np.save(directory / f"{name}.npy", x)
        expected[name] = network(x).detach().numpy()
        for format_name in ("onnx", "pt2"):
            assert run_export(run, format_name, "--out", directory / f"{name}.{format_name}") == 0
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=directory, check=True)
    return directory, expected


@pytest.mark.slow
def test_graphs_run_standalone_at_any_batch_size_and_contain_no_paths(exports):
    directory, expected = exports
    for name, expected_outputs in expected.items():
        outputs = np.load(directory / f"{name}.npz")
        assert len(outputs) == 6
        rtol = 2e-5 if name == "poisson" else 0  # the error is absolute in the logarithm
        for key, actual_outputs in outputs.items():
            batch_size = int(key.split()[1])
            np.testing.assert_allclose(
                actual_outputs, expected_outputs[:batch_size], rtol, 2e-5, err_msg=f"{name} {key}"
            )
        onnx.checker.check_model(directory / f"{name}.onnx", full_check=True)
        with zipfile.ZipFile(directory / f"{name}.pt2") as archive:
            contents = [archive.read(member) for member in archive.namelist()]
        for content in (*contents, (directory / f"{name}.onnx").read_bytes()):
            for path_fragment in (
                Path(dsn_cli.__file__).parent,
                sys.prefix,
                directory,
                '.py"',
                '.py\\"',
            ):
                assert os.fsencode(path_fragment) not in content


@pytest.mark.parametrize("seed", range(6))
def test_exported_spline_stores_only_active_knots(seed):
    generator = torch.Generator().manual_seed(seed)
    b1, b2 = torch.randn(2, 7, generator=generator)
    a, tau = torch.randn(2, 7, 5, generator=generator)
    a *= torch.rand(7, 5, generator=generator) < seed / 5
    module = ActiveSpline(Spline.from_coefficients(b1, b2, a, tau), trailing_dims=1)
    u = torch.randn(4, 7, 3, generator=generator)
    hinges = (a[:, None] * (u[..., None] - tau[:, None]).relu()).sum(-1)
    torch.testing.assert_close(module(u), b1[:, None] + b2[:, None] * u + hinges)
    stored_count = sum(values.numel() for values in module.buffers() if values.is_floating_point())
    assert stored_count == 2 * 7 + 2 * a.count_nonzero()


def export_json(run):
    assert run_export(run, "json") == 0
    return json.loads((run.path / "export" / "model.json").read_text())


def evaluate_json(document, inputs):
    z = (inputs - document["input"]["offset"]) / document["input"]["scale"]
    for layer in document["layers"]:
        assert (np.abs(layer["weights"]).max(1) == 1).all()
        z = z @ np.transpose(layer["weights"])
        for s, neuron in zip(z.T, layer["neurons"], strict=True):
            s[:] = (
                neuron["b1"]
                + neuron["b2"] * s
                + np.maximum(s[:, None] - neuron["tau"], 0) @ neuron["a"]
            )
    return z * document["output"]["scale"] + document["output"]["offset"]


def test_json_export_includes_log_link(train_run):
    run = train_run(*POISSON_OVERRIDES, "train.epochs=1")
    document, network = export_json(run), run.load_network()
    assert (document["format"], document["link"]) == (2, "log")
    x = network.input_scaling.denormalize(torch.randn(5, 10, generator=torch.manual_seed(0)))
    np.testing.assert_allclose(
        np.exp(evaluate_json(document, x.numpy())), network(x).detach(), 1e-5
    )


def test_json_export_of_ensemble_has_its_outputs_and_its_theorem1_bound(train_run):
    run = train_run(*ENSEMBLE_OVERRIDES, "train.epochs=1")
    document, network = export_json(run), run.load_network()
    x = network.input_scaling.denormalize(torch.randn(5, 13, generator=torch.manual_seed(0)))
    np.testing.assert_allclose(evaluate_json(document, x.numpy()), network(x).detach(), 0, 1e-5)

    def compute_bv2_norm(b1, b2, a, tau):
        at_zero, at_one = (b1 + b2 * s + np.maximum(s - np.array(tau), 0) @ a for s in (0, 1))
        return np.abs(a).sum() + abs(at_zero) + abs(at_one - at_zero)

    sums = [sum(compute_bv2_norm(**n) for n in layer["neurons"]) for layer in document["layers"]]
    assert run.read_summary()["metrics"]["lipschitz/theorem1"] == pytest.approx(np.prod(sums))


def test_json_export_includes_logit_scales(train_run):
    overrides = ("lipschitz.max=1", "model.hidden=[4]", "train.epochs=1")
    run = train_run("data=wine", *overrides)
    scales = export_json(run)["logit_scales"]
    assert len(scales) == 3 and scales == run.load_network().interface.logit_scales


def test_json_export_matches_network(offset_run, offset_inputs):
    document = export_json(offset_run)
    expected = offset_run.load_network()(torch.tensor(offset_inputs)).detach()
    np.testing.assert_allclose(evaluate_json(document, offset_inputs), expected, 0, 1e-5)
    knots = [a for layer in document["layers"] for neuron in layer["neurons"] for a in neuron["a"]]
    assert all(knots)
    assert len(knots) == offset_run.read_summary()["metrics"]["knots/total"]


def test_mismatching_export_is_not_written(offset_run, tmp_path, monkeypatch, capsys):
    (output_path := tmp_path / "model.pt2").write_text("earlier")
    monkeypatch.setattr(export_module.ActiveSpline, "forward", lambda self, u: u.relu())
    assert run_export(offset_run, "pt2", "--out", output_path) == 2
    assert "not written" in capsys.readouterr().err
    assert output_path.read_text() == "earlier"


@pytest.mark.slow
def test_out_never_overwrites_run_files(offset_run, tmp_path, capsys):
    for format_name, output_path in [
        ("json", offset_run.path / "summary.json"),
        ("pt2", offset_run.path / "model.pt"),
        ("onnx", offset_run.read_config().data.path),
        ("onnx", tmp_path),
        ("onnx", tmp_path / "model.json"),
        ("mlflow", tmp_path / "model"),
    ]:
        assert run_export(offset_run, format_name, "--out", output_path) == 2
        assert "--out" in capsys.readouterr().err


@pytest.mark.parametrize("format_name", ["onnx", "mlflow"])
def test_missing_onnxruntime_is_reported(offset_run, monkeypatch, capsys, format_name):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert run_export(offset_run, format_name) == 2
    assert "need onnxruntime, which is not installed" in capsys.readouterr().err
    assert not (offset_run.path / "export" / f"model.{format_name}").exists()


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["json", "pt2", "onnx"])
def test_export_writes_only_the_named_file(offset_run, tmp_path, monkeypatch, format_name):
    if format_name == "onnx":
        pytest.importorskip("onnxruntime")
    else:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    (external_data := tmp_path / f"model.{format_name}.data").write_text("unrelated")
    assert run_export(offset_run, format_name, "--out", tmp_path / f"model.{format_name}") == 0
    assert set(tmp_path.iterdir()) == {tmp_path / f"model.{format_name}", external_data}
    assert external_data.read_text() == "unrelated"


@pytest.mark.slow
def test_mlflow_model_is_logged_to_run_and_matches_network(
    offset_run, offset_inputs, mlflow_client, monkeypatch, capsys
):
    import mlflow

    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_client.tracking_uri)
    assert run_export(offset_run, "mlflow") == 0
    uri = capsys.readouterr().out.split()[-1]
    model = mlflow.pyfunc.load_model(uri)
    expected = offset_run.load_network()(torch.tensor(offset_inputs)).detach()
    np.testing.assert_allclose(model.predict(offset_inputs[:1]), expected[:1], 0, 1e-5)
    reordered_frame = pd.DataFrame(offset_inputs[:, ::-1], columns=["X_1", "X_0"])
    np.testing.assert_allclose(model.predict(reordered_frame), expected, 0, 1e-5)
    mlflow_run = mlflow_client.get_run(offset_run.read_summary()["mlflow_run_id"])
    assert mlflow_run.info.status == "FINISHED"
    assert [f"models:/{output.model_id}" for output in mlflow_run.outputs.model_outputs] == [uri]
    directory = Path(mlflow.artifacts.download_artifacts(uri))
    assert "onnxruntime==" in (directory / "requirements.txt").read_text()
    assert "dsn" not in (directory / "requirements.txt").read_text()
