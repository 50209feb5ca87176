"""Runs with `device=cuda` on a simulated GPU, compared with the same runs on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

from dsn_cli import Spline, SplineOptimizer
from tests.support.runs import resume_run, stop_after_steps
from tests.support.simulated_gpu import simulate_gpu
from tests.support.tables import create_normal_table, write_table

SMALL_CNN = (
    "data=digits data.val_fraction=0.02 data.test_fraction=0.95 model.channels=[2] "
    "model.hidden=[] activation.max_knots=2"
)
PRESET_SETTINGS = {
    "cifar10": f"{SMALL_CNN} model.convs_per_stage=1",
    "mnist_certified_fine": SMALL_CNN,
    "spline_1d": "activation.max_knots=2 train.finish=2",
    "denoiser": (
        "data.patches=8 data.patch_size=8 model.blocks=1 model.filters=8 model.filter_size=3 "
        "activation.max_knots=2"
    ),
}
SMALL_ENSEMBLE = (
    "model.members=2 model.hidden=[4] activation.max_knots=2 train.epochs=1 train.batch_size=32 "
    "train.optimizer=adam"
)


def assert_similar_metrics(run, expected_run):
    """Assert that `run` has finished with the loss and the bound of `expected_run`."""
    summary, expected = run.read_summary(), expected_run.read_summary()["metrics"]
    assert summary["status"] == "finished", summary
    for key in ("loss/objective", "loss/test", "lipschitz/upper"):
        assert summary["metrics"][key] == pytest.approx(expected[key], rel=1e-2), key


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESET_SETTINGS)
def test_preset_matches_cpu_run(train_run, preset):
    overrides = (f"experiment={preset}", *PRESET_SETTINGS[preset].split(), "train.epochs=1")
    with simulate_gpu() as gpu:
        run = train_run(*overrides, "device=cuda")
    assert gpu.synchronizations
    assert_similar_metrics(run, train_run(*overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", ["reg.lambda=auto", "reg.lambda=1e-3 model.increasing=[a] lipschitz.max=2"]
)
def test_resumed_ensemble_matches_cpu_run(train_run, tmp_path, settings):
    frame = create_normal_table(64).assign(c=np.tile(["u", "v"], 32), y=lambda f: f.a - f.b**2)
    overrides = write_table(frame, tmp_path / "table.csv", *f"{SMALL_ENSEMBLE} {settings}".split())
    with simulate_gpu() as gpu:
        run = train_run(*overrides, "device=cuda", should_stop=stop_after_steps(1))
        resume_run(run)
    assert gpu.synchronizations
    assert_similar_metrics(run, train_run(*overrides))


def test_soap_steps_match_cpu_steps():
    # In float32, Adam normalizes the rounding errors in the null space of a gradient covariance.
    def train_weight(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 16), Spline(16)).to(device, torch.float64)
        inputs = torch.randn(8, 3).to(device, torch.float64)
        optimizer = SplineOptimizer(model, 1e-3, lr=0.1, method="soap")
        for _ in range(2):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        assert optimizer.state[model[0].weight]["left_basis"].device.type == device
        return model[0].weight.detach().cpu()

    with simulate_gpu():
        actual = train_weight("cuda")
    torch.testing.assert_close(actual, train_weight("cpu"), rtol=0, atol=1e-6)


@pytest.mark.slow
def test_constraint_projection_does_not_synchronize(make_job):
    overrides = ("experiment=mnist_certified_fine", *SMALL_CNN.split(), "activation=abs")
    with simulate_gpu() as gpu:
        trainer = make_job(*overrides, "device=cuda").trainer
        rows = trainer.sample_batches(0)[0]
        trainer.train_step(rows)
        gpu.synchronizations.clear()
        trainer.train_step(rows)
    assert gpu.synchronizations == []


def test_simulation_enforces_placement_rules():
    with simulate_gpu() as gpu:
        x = torch.ones(2, device="cuda") * torch.tensor(2.0)
        with pytest.raises(RuntimeError, match="both the CPU and the GPU"):
            x + torch.ones(2)
        with pytest.raises(TypeError, match="NumPy"):
            x.numpy()
        with pytest.raises(RuntimeError, match="generator"):
            torch.rand(2, device="cuda", generator=torch.Generator())
        assert (x.device.type, gpu.synchronizations) == ("cuda", [])
        assert x.cpu().numpy().sum() == x.sum().item() == 4
        assert len(gpu.synchronizations) == 2
