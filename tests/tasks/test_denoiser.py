"""Training, certification, export and library use of a denoiser."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.config.data import DataConfig
from dsn_cli.data.sources.photos import load_photos
from dsn_cli.errors import DsnError
from dsn_cli.runs.stored_data import load_run_dataset
from tests.support.images import TINY_DENOISER, create_smooth_batch, create_smooth_pixels


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Grayscale and color images, some of them smaller than a patch."""
    image_directory = tmp_path_factory.mktemp("photos")
    for index in range(10):
        Image.fromarray(
            create_smooth_pixels(1 + index % 2 * 2, 5 + 4 * index, 30, seed=index)
        ).save(image_directory / f"{index}.png")
    return image_directory


@pytest.fixture(scope="module")
def run(train_run, image_directory):
    overrides = ("data.channels=1", "model.averaged=0.9", "tracking.plots=true")
    return train_run(*TINY_DENOISER, f"data.path={image_directory}", *overrides)


def compute_jacobian_norm(network, *shape):
    """Return the spectral norm of the Jacobian of `network` at a noisy image of `shape`."""
    x = create_smooth_batch(*shape).double() + 0.1 * torch.randn(
        shape, generator=torch.manual_seed(0)
    )
    jacobian = torch.autograd.functional.jacobian(network.double(), x, vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(x.numel(), -1), 2)


@pytest.mark.slow
def test_run_logs_psnr_and_constant_and_writes_plots(run):
    metrics, scores = run.read_summary()["metrics"], []
    for image in load_run_dataset(run).splits["test"].images:
        clean = torch.from_numpy(image / 255).permute(2, 0, 1).expand(50, -1, -1, -1)
        noisy = clean + 0.1 * torch.randn(clean.shape, generator=torch.manual_seed(0))
        scores.append(-10 * (load(run.path)(noisy) - clean).square().mean().log10().item())
    assert metrics["psnr/test"] == pytest.approx(np.mean(scores), abs=1) and min(scores) > 24
    assert metrics["lipschitz/guaranteed"] == 1
    assert {"denoised", "filters", "splines"} <= {p.stem for p in run.path.glob("plots/*")}


@pytest.mark.parametrize("size", [(1, 1), (1, 6), (7, 5)])
def test_averaged_denoiser_has_nonexpansive_operator(run, size):
    network = load(run.path).double()

    class NonexpansiveOperator(torch.nn.Module):
        def forward(self, x):
            return (network(x) - 0.1 * x) / 0.9

    assert compute_jacobian_norm(NonexpansiveOperator(), 1, *size) <= 1 + 1e-9


@pytest.mark.parametrize("activation", ["spline", "relu", "prelu", "abs", "groupsort"])
def test_color_denoiser_is_nonexpansive_for_every_activation(
    train_run, image_directory, activation
):
    overrides = ("train.lr=0.3", "train.epochs=1", "data.patches=64")
    run = train_run(
        *TINY_DENOISER, f"data.path={image_directory}", f"activation={activation}", *overrides
    )
    assert compute_jacobian_norm(load(run.path), 3, 4, 5) <= 1 + 1e-9


def test_resume_on_default_images_reproduces_uninterrupted_run(train_run, make_job):
    overrides, steps = (*TINY_DENOISER, "data.patches=32", "model.blocks=1"), iter(range(99))
    uninterrupted, interrupted = (
        train_run(*overrides),
        train_run(*overrides, should_stop=lambda: next(steps) == 4),
    )
    assert interrupted.read_status() == "interrupted"
    (job := make_job(*overrides)).attach_run(interrupted)
    job.execute_run(interrupted, lambda: False)
    assert interrupted.read_summary()["metrics"] == uninterrupted.read_summary()["metrics"]


@pytest.mark.slow
def test_certify_proves_l2_constant_and_inspect_succeeds(run, working_directory, capsys):
    assert main(["certify", str(run.path)]) == main(["inspect", str(run.path)]) == 0
    assert "every image size, and it is 0.9-averaged" in capsys.readouterr().out
    certificate = json.loads((run.path / "certificates" / "l2.json").read_text())
    assert 0.999 < certificate["lower"] <= certificate["upper"] == 1
    assert main(["certify", str(run.path), "--norm", "l1"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["onnx", "pt2"])
def test_grayscale_exports_accept_any_size_and_channel_count(run, tmp_path, format_name):
    onnxruntime = pytest.importorskip("onnxruntime") if format_name == "onnx" else None
    output_path = f"{tmp_path}/m.{format_name}"
    assert main(["export", str(run.path), "--format", format_name, "--out", output_path]) == 0
    for x in (
        create_smooth_batch(1, 1, 1),
        create_smooth_batch(1, 33, 9).repeat(2, 1, 1, 1),
        create_smooth_batch(3, 6, 7),
    ):
        if format_name == "pt2":
            y = torch.export.load(tmp_path / "m.pt2").module()(x)
        else:
            (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": x.numpy()})
        np.testing.assert_allclose(y, load(run.path)(x).detach(), atol=1e-5)


def test_noisy_psnr_and_patch_count_are_reported(run):
    assert run.read_summary()["metrics"]["noisy_psnr/train"] == pytest.approx(20, abs=0.3)
    assert "160 random patches of 12 × 12 from 7 training images" in load_run_dataset(run).notes[-1]


def create_dataset(make_job, path, *overrides):
    return make_job(*TINY_DENOISER, f"data.path={path}", *overrides).dataset


def test_frames_of_one_stack_share_a_split(make_job, tmp_path):
    for index in range(10):
        frames = np.full((2, 12, 12), index, np.uint8) + np.eye(12, dtype=np.uint8) * 99
        tifffile.imwrite(tmp_path / f"{index}.tif", frames + np.uint8([[[0]], [[20]]]))
    splits = create_dataset(make_job, tmp_path).splits.values()
    file_indices = [{image.min() % 20 for image in split.images} for split in splits]
    assert [len(split.images) for split in splits] == [14, 2, 4]
    assert [len(indices) for indices in file_indices] == [7, 1, 2]


@pytest.mark.parametrize(("dtype", "scale", "offset"), [("f4", 1, 0), ("i2", 2550, -1000)])
def test_training_accepts_single_float_or_signed_stack(train_run, tmp_path, dtype, scale, offset):
    frames = np.array([create_smooth_pixels(1, 16, 16, seed=seed) / 255 for seed in range(10)])
    frames[0, 0, :2] = 0, 1
    tifffile.imwrite(path := tmp_path / "stack.tif", (frames * scale + offset).astype(dtype))
    run = train_run(*TINY_DENOISER, f"data.path={path}", "train.epochs=1", "data.patches=16")
    dataset, metrics = load_run_dataset(run), run.read_summary()["metrics"]
    images = np.array(dataset.splits["test"].images)[..., 0]
    np.testing.assert_allclose(images, frames[dataset.rows["test"]], atol=1e-3)
    assert metrics["psnr/test"] > metrics["noisy_psnr/test"] + 2


@pytest.mark.parametrize(("rules", "expected"), [(2, 1000), (3, 64535)])
def test_miniswhite_inversion_depends_on_rules_version(tmp_path, rules, expected):
    tifffile.imwrite(tmp_path / "0.tif", np.full((4, 4), 1000, "u2"), photometric="miniswhite")
    config = DataConfig(name="photos", path=str(tmp_path), noise=0.1, rules=rules)
    assert (load_photos(config).frames[0][0] == expected).all()


def test_noise_above_image_range_is_reported(make_job, tmp_path):
    tifffile.imwrite(tmp_path / "0.tif", 4095 * np.eye(4, dtype="u2"))
    assert any("data.noise=0.00625" in note for note in create_dataset(make_job, tmp_path).notes)


def test_zero_sigma_returns_the_input(run):
    network, x = load(run.path), torch.rand(2, 1, 9, 9, generator=torch.manual_seed(0))
    y = network(x, sigma=torch.tensor([0, 0.1]), gain=None)
    torch.testing.assert_close(y, torch.cat([x[:1], network(x[1:])]))
    with pytest.raises(DsnError, match="sigma"):
        network(x, -0.1)


@pytest.mark.slow
@torch.no_grad()
def test_deepinv_wrappers_and_samplers_accept_the_module(run):
    import deepinv as dinv

    network, x = load(run.path), create_smooth_batch(1, 24, 24)
    counts = 0.02 * torch.poisson(x / 0.02)
    denoised = dinv.models.AnscombeDenoiser(network)(counts, sigma=0.0, gain=0.02)
    assert (denoised - x).norm() < 0.7 * (counts - x).norm()
    physics = dinv.physics.Denoising(dinv.physics.GaussianNoise(0.1))
    noisy = physics(x)
    sample = dinv.sampling.DDRM(network, sigmas=np.linspace(1, 0, 20))(noisy, physics)
    assert (sample - x).norm() < (noisy - x).norm()


@pytest.mark.slow
def test_documented_reconstructions_converge(run):
    manual, namespace = (Path(__file__).parents[2] / "docs" / "denoiser.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], namespace)
    for physics, channels in ((namespace["blur"](), 1), (namespace["fourier_lines"](32), 2)):
        x = create_smooth_batch(channels, 32, 32)
        y = physics(x)
        y = y + 0.05 * torch.randn(y.shape, generator=torch.manual_seed(0))
        early, late, last = (
            namespace["reconstruct"](y, physics, run.path, 0.1, iterations)
            for iterations in (1, 150, 300)
        )
        assert (last - late).norm() < 0.01 * (late - early).norm()
        assert (last - x).norm() < (early - x).norm()
