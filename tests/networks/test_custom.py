"""Custom models (`model=custom`) and fine-tuning (`train.start_from`)."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from tests.support.runs import assert_same_run, resume_run, stop_after_steps

USER_MODEL_SOURCE = """
import torch
from torch import nn
from dsn_cli import Spline

def build(input_shape, outputs, width=4):
    return nn.Sequential(
        nn.Linear(input_shape[0], width), Spline(width), nn.Dropout(0.3),
        nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs),
    )

class TokenModel(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.embed, self.spline = nn.Linear(1, 4), Spline(4, dim=-1)
        self.norm, self.relu = nn.LayerNorm(4), nn.ReLU(inplace=True)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head, self.unused = nn.Linear(4 * input_shape[0], outputs), nn.Linear(2, 2)
        self.first.bias.requires_grad_(False)

    def forward(self, x):
        tokens = self.norm(self.spline(self.embed(x[..., None])))
        tokens = self.relu(self.second(self.relu(self.first(tokens))))
        return self.head(torch.relu(tokens + tokens.mean(1, keepdim=True)).flatten(1))

class BranchingModel(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(input_shape[0], outputs))

    def forward(self, x):
        return x @ self.weight if x.sum() > -1e9 else x[:, :3] * self.weight.sum()

def build_wrong_shape(input_shape, outputs):
    return nn.Linear(input_shape[0], outputs + 1)

def raise_error(input_shape, outputs):
    return 1 / 0
"""


def build_overrides(function, *extra_overrides):
    return (
        "data=iris",
        "model=custom",
        f"model._target_=user_model.{function}",
        "train.epochs=6",
        *extra_overrides,
    )


@pytest.fixture(autouse=True)
def user_model_module(working_directory, monkeypatch):
    """Write `user_model.py` to the working directory, and undo its import afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (working_directory / "user_model.py").write_text(USER_MODEL_SOURCE)
    yield
    sys.modules.pop("user_model", None)


@pytest.mark.slow
def test_custom_model_with_dropout_resumes_exactly_and_logs_bound(train_run):
    overrides = build_overrides("build", "+model.width=6")
    interrupted = train_run(*overrides, should_stop=stop_after_steps(5))
    torch.manual_seed(99)
    resume_run(interrupted)
    assert_same_run(interrupted, uninterrupted := train_run(*overrides))
    body, metrics = load(uninterrupted.path).body, uninterrupted.read_summary()["metrics"]
    slopes = torch.vmap(torch.func.jacrev(lambda x: body(x[None])[0]))(torch.randn(200, 4))
    assert body[0].out_features == 6 and slopes.abs().sum(1).max() <= metrics["lipschitz/upper"]


@pytest.mark.parametrize("name", ["TokenModel", "BranchingModel"])
@pytest.mark.slow
def test_model_without_lipschitz_rules_trains_and_logs_no_bound(name, train_run):
    run = train_run(*build_overrides(name, "tracking.plots=true", "train.lr=0.05"))
    summary = run.read_summary()
    assert summary["status"] == "finished" and summary["metrics"]["accuracy/train"] > 0.6
    assert not [key for key in summary["metrics"] if key.startswith("lipschitz/")]
    assert any("no Lipschitz bound" in note for note in run.read_record()["notes"])
    assert main(["certify", str(run.path)]) == 2


@pytest.mark.slow
def test_custom_model_supports_predict_and_export(train_run, capsys):
    run = train_run(*build_overrides("TokenModel"))
    network, x = load(run.path), 3 + torch.randn(7, 4)
    pd.DataFrame(x.numpy(), columns=network.interface.features).to_csv("x.csv", index=False)
    assert main(["predict", str(run.path), "x.csv", "--out", "y.csv"]) == 0
    expected = network(x).detach()
    np.testing.assert_allclose(pd.read_csv("y.csv").iloc[:, 1:], expected.softmax(1), atol=1e-5)
    assert main(["inspect", str(run.path)]) == 0
    assert main(["export", str(run.path), "--format", "json"]) == 2
    assert (
        main(["export", str(train_run(*build_overrides("BranchingModel")).path), "--format", "pt2"])
        == 2
    )
    assert "cannot export this network" in capsys.readouterr().err
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", str(run.path), "--format", "onnx", "--out", "m.onnx"]) == 0
    actual = onnxruntime.InferenceSession("m.onnx").run(None, {"input": x.numpy()})[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (build_overrides("absent"), "Cannot import user_model.absent"),
        (build_overrides("build_wrong_shape"), r"returns \(2, 4\). Return \(2, 3\)"),
        (build_overrides("raise_error"), r"ZeroDivisionError.*user_model.py, line"),
        (build_overrides("build", "+model.depht=2"), "depht"),
        (("model=custom",), "model._target_=mine.build"),
    ],
)
def test_invalid_custom_model_is_rejected_before_run_creation(overrides, message, make_job):
    with pytest.raises(DsnError, match=message):
        make_job(*overrides)


@pytest.mark.parametrize("replacement", [("nn.Tanh", "nn.Sigmoid"), ("width=4", "width=5")])
def test_changed_code_is_rejected(replacement, train_run):
    run = train_run(*build_overrides("build"))
    Path("user_model.py").write_text(USER_MODEL_SOURCE.replace(*replacement))
    del sys.modules["user_model"]
    for open_run in (lambda: load(run.path), lambda: resume_run(run)):
        with pytest.raises(DsnError, match="code has changed"):
            open_run()


@pytest.mark.slow
def test_untrusted_run_imports_no_code(train_run, monkeypatch, capsys):
    run = str(train_run(*build_overrides("build")).path)
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("another user").absolute()))
    del sys.modules["user_model"]
    Path("x.csv").write_text("a\n1\n")
    for command in (
        ["inspect", run],
        ["certify", run],
        ["predict", run, "x.csv"],
        ["export", run, "--format", "pt2"],
        ["resume", run, "train.epochs=7"],
        ["train", "data=iris", f"train.start_from={run}"],
    ):
        assert main(command) == 2
        assert "--trust" in capsys.readouterr().err and "user_model" not in sys.modules
    with pytest.raises(DsnError, match="DSN_TRUST"):
        load(run)
    assert main(["inspect", run, "--trust"]) == 0


def test_trusted_run_loads_from_another_working_directory(train_run):
    run = train_run(*build_overrides("build"))
    del sys.modules["user_model"], sys.path[0]
    Path("other_directory").mkdir()
    Path("other_directory/user_model.py").write_text("raise SystemExit")
    os.chdir("other_directory")
    assert load(run.path)(torch.ones(1, 4)).shape == (1, 3)


def write_table(name, shift, row_count=200):
    x = np.random.default_rng(row_count).normal(size=(row_count, 2)) + shift
    pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": abs(x[:, 0]) - x[:, 1]}).to_csv(
        name, index=False
    )
    return "data=csv", f"data.path={name}", "data.target=y", "train.weight_decay=0.1"


@pytest.mark.slow
def test_start_from_inherits_weights_and_scaling(train_run, make_job):
    parent_run = train_run(*write_table("old.csv", 0), "model.hidden=[5]", "train.epochs=10")
    overrides = (
        *write_table("new.csv", 0.5, 150),
        f"train.start_from={parent_run.path}",
        "train.epochs=4",
    )
    parent_network = load(parent_run.path)
    torch.testing.assert_close(
        make_job(*overrides).network.state_dict(), parent_network.state_dict()
    )
    uninterrupted, interrupted = (
        train_run(*overrides),
        train_run(*overrides, should_stop=stop_after_steps(3)),
    )
    with pytest.raises(DsnError, match=r"model.hidden=\[5\]"):
        make_job(*overrides, "model.hidden=[9]")
    with pytest.raises(DsnError, match="start_from"):
        make_job("data=iris", f"train.start_from={parent_run.path}")
    parent_run.path.rename("moved")
    resume_run(interrupted)
    assert_same_run(interrupted, uninterrupted)
    tuned_network = load(uninterrupted.path)
    assert torch.equal(tuned_network.input_scaling.offset, parent_network.input_scaling.offset)
    assert not torch.equal(
        *(next(network.body.parameters()) for network in (tuned_network, parent_network))
    )
    assert main(["certify", str(uninterrupted.path), "--quick", "--out", "c.json"]) == 0
    assert json.loads(Path("c.json").read_text())["upper"] > 0
