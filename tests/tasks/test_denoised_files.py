"""`dsn predict` with a denoiser."""

import re
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.tasks.denoising import inference
from tests.support.images import (
    TINY_DENOISER,
    add_noise,
    compute_psnr,
    create_scene,
    create_smooth_pixels,
)

SCENE = create_scene()


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent") / "photos"
    directory.mkdir()
    for index in range(4):
        pixels = (255 * np.rot90(create_scene(24 + 8 * index), index)).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def run(train_run, training_directory):
    return train_run(*TINY_DENOISER, f"data.path={training_directory}")


@pytest.fixture(scope="module")
def color_run(train_run, training_directory):
    overrides = ("data.channels=3", "train.epochs=1", "data.patches=16")
    return train_run(*TINY_DENOISER, f"data.path={training_directory}", *overrides)


def run_predict(run, source, output_directory, *flags):
    return main(["predict", *map(str, (run.path, source, "--out", output_directory, *flags))])


@pytest.fixture
def denoise_tiff(run, tmp_path):
    def denoise_array(values, *flags, run=run, **options):
        tifffile.imwrite(source := tmp_path / "image.tif", values, **options)
        assert run_predict(run, source, tmp_path / "out", "--force", *flags) == 0
        result = tifffile.imread(tmp_path / "out" / source.name)
        assert (result.dtype, result.shape) == (values.dtype, values.shape)
        return result

    return denoise_array


@pytest.mark.parametrize("sigma", [5 / 255, 50 / 255])
def test_estimated_sigma_matches_psnr_of_true_sigma(denoise_tiff, capsys, sigma):
    noisy = add_noise(SCENE, sigma).astype("f4")
    blind_psnr = compute_psnr(denoise_tiff(noisy), SCENE)
    estimate = re.search(r"image.tif: estimated sigma (\S+)", capsys.readouterr().out)[1]
    assert float(estimate) == pytest.approx(sigma, rel=0.05)
    assert blind_psnr > compute_psnr(denoise_tiff(noisy, "--sigma", sigma), SCENE) - 0.3
    assert blind_psnr > compute_psnr(noisy, SCENE) + 2


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("u1", 255, 0), ("u2", 65535, 0), ("u2", 4095, 0), ("i2", 2000, -1000), ("f8", 1e-9, 1)],
)
def test_result_is_independent_of_the_pixel_type(denoise_tiff, dtype, scale, offset):
    noisy = (255 * add_noise(SCENE, 0.05)).round().clip(0, 255) / 255
    values = noisy * scale + offset
    result = denoise_tiff((values if dtype == "f8" else values.round()).astype(dtype))
    assert compute_psnr((result - offset) / scale, denoise_tiff(noisy.astype("f4"))) > 55


def test_nearly_clean_texture_is_unchanged(denoise_tiff, capsys):
    texture = gaussian_filter(add_noise(np.zeros((96, 96)), 1, seed=1), 0.7)
    noisy = add_noise(texture, 0.001).astype("f4")
    np.testing.assert_array_equal(denoise_tiff(noisy), noisy)
    assert "the pixels are unchanged" in capsys.readouterr().out


def test_hot_pixel_changes_no_pixel_by_over_five_sigma(run):
    network, noisy = load(run.path), add_noise(SCENE, 0.05)[..., None]
    first_block = next(iter(network.body))
    first_block.activation = torch.nn.Hardtanh()  # its residual grows with the input
    noisy[3, 3] = 1000
    result, (sigma,) = inference.denoise_pixels(network, noisy)
    assert sigma < np.abs(result - noisy).max() < 5.001 * sigma


@pytest.mark.slow
def test_example_plot_uses_the_range_of_the_clean_image(train_run, tmp_path):
    for index in range(3):
        tifffile.imwrite(tmp_path / f"{index}.tif", (4095 * create_scene(24 + index)).astype("u2"))
    overrides = (f"data.path={tmp_path}", "data.noise=0.004", "data.patches=16", "train.epochs=1")
    run = train_run(*TINY_DENOISER, *overrides, "tracking.plots=true")
    pixels = np.asarray(Image.open(run.path / "plots" / "denoised.png").convert("L"))
    assert np.mean((pixels > 40) & (pixels < 215)) > 0.2


def test_sigma_is_estimated_per_frame(denoise_tiff, capsys):
    frames = np.array([add_noise(SCENE, 0.02), add_noise(SCENE.T, 0.1)], "f4")
    result = denoise_tiff(frames)
    assert re.search(r"2 frames, estimated sigma 0\.0[12]\d* to 0\.(1|09)", capsys.readouterr().out)
    np.testing.assert_array_equal(result, [denoise_tiff(frame) for frame in frames])


@pytest.mark.slow
def test_stack_is_streamed_frame_by_frame(run, tmp_path):
    tifffile.imwrite(source := tmp_path / "in.tif", np.zeros((1, 64, 64)), compression="zlib")
    assert run_predict(run, source, tmp_path / "imports") == 0
    tifffile.imwrite(source, frames := np.zeros((100, 64, 64)), compression="zlib")
    tracemalloc.start()
    try:
        assert run_predict(run, source, tmp_path / "out") == 0
        assert tracemalloc.get_traced_memory()[1] < frames.nbytes / 2
    finally:
        tracemalloc.stop()


def test_miniswhite_photometric_is_preserved(denoise_tiff, tmp_path):
    noisy = (65535 * add_noise(SCENE, 0.04)).astype("u2")
    expected = ~denoise_tiff(noisy)
    np.testing.assert_array_equal(denoise_tiff(~noisy, photometric="miniswhite"), expected)
    with tifffile.TiffFile(tmp_path / "out" / "image.tif") as result:
        assert result.pages.first.photometric == tifffile.PHOTOMETRIC.MINISWHITE


def test_non_finite_pixels_are_preserved_and_do_not_propagate(denoise_tiff):
    noisy = add_noise(SCENE, 0.05).astype("f4")
    noisy[:10, :10], noisy[50, 50] = np.nan, np.inf
    result, is_finite = denoise_tiff(noisy), np.isfinite(noisy)
    np.testing.assert_array_equal(result[~is_finite], noisy[~is_finite])
    assert compute_psnr(result[is_finite], SCENE[is_finite]) > 29


def test_noise_free_image_is_unchanged(denoise_tiff, capsys):
    pattern_image = np.kron(np.eye(6, dtype="u1"), np.full((8, 8), 200, "u1"))
    np.testing.assert_array_equal(denoise_tiff(pattern_image), pattern_image)
    assert "unchanged" in capsys.readouterr().out


def test_sigma_is_estimated_per_channel(denoise_tiff, run, color_run):
    clean = np.dstack([SCENE, SCENE, 0 * SCENE])
    noisy = add_noise(clean, np.array([0.02, 0.08, 0])).astype("f4")
    for denoiser in (run, color_run):
        errors = (denoise_tiff(noisy, run=denoiser, photometric="rgb") - clean).std((0, 1))
        assert errors[0] < 0.02 and errors[1] < 0.06 and errors[2] == 0
    gray = noisy[..., 1]
    result = denoise_tiff(np.dstack([gray] * 3), run=color_run, photometric="rgb")
    np.testing.assert_array_equal(result, np.dstack([denoise_tiff(gray, run=color_run)] * 3))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("suffix", "dtype"), [("png", "u1"), ("png", "u2"), ("tiff", "u2")])
def test_tiled_output_matches_loaded_module(run, tmp_path, monkeypatch, channels, suffix, dtype):
    monkeypatch.setattr(inference, "TILE_SIZE", 16)
    white_level, source = np.iinfo(dtype).max, tmp_path / f"é.{suffix}"
    noisy = np.random.default_rng(0).integers(0, white_level, (37, 41, channels)).astype(dtype)
    source.write_bytes(getattr(imagecodecs, f"{suffix}_encode")(noisy.squeeze()))
    assert run_predict(run, source, tmp_path / "out", "--sigma", 0.1) == 0
    actual = getattr(imagecodecs, f"{suffix}_decode")((tmp_path / "out" / source.name).read_bytes())
    batch = torch.from_numpy(noisy / white_level).permute(2, 0, 1)[None]
    untiled = load(run.path)(batch)[0].detach()
    assert actual.dtype == dtype
    expected = (untiled.clamp(0, 1) * white_level).permute(1, 2, 0).squeeze()
    np.testing.assert_allclose(actual, expected, atol=0.6)


def test_sigma_in_pixel_values_is_rejected(run, training_directory, tmp_path, capsys):
    assert run_predict(run, training_directory, tmp_path, "--sigma", 15) == 2
    assert capsys.readouterr().err.count("--sigma 0.0588") == 1
    assert not list(tmp_path.iterdir())


def test_clean_option_reports_psnr_and_ssim(denoise_tiff, run, tmp_path, capsys):
    (clean_directory := tmp_path / "clean").mkdir()
    clean, noisy = (255 * SCENE).round(), add_noise(SCENE, 0.05).astype("f4")
    Image.fromarray(clean.astype("u1")).save(clean_directory / "image.png")
    result = denoise_tiff(noisy, "--clean", clean_directory)
    psnr, noisy_psnr = (compute_psnr(x, clean / 255) for x in (result, noisy))
    pattern = rf"PSNR {psnr:.2f} dB \(input {noisy_psnr:.2f} dB\), SSIM (\S+) \(input (\S+)\)"
    ssim, noisy_ssim = map(float, re.search(pattern, capsys.readouterr().out).groups())
    assert 0 < noisy_ssim < ssim < 1
    Image.new("L", (5, 5)).save(clean_directory / "image.png")
    for path in (clean_directory, tmp_path / "absent"):
        assert run_predict(run, tmp_path / "image.tif", tmp_path / "new", "--clean", path) == 2
        assert "--clean" in capsys.readouterr().err


def test_existing_files_are_replaced_only_with_force(run, training_directory, tmp_path, capsys):
    (existing := tmp_path / "3.png").write_text("original")
    assert run_predict(run, training_directory, tmp_path) == 2
    assert "--force" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [existing] and existing.read_text() == "original"
    assert run_predict(run, training_directory, tmp_path, "--force") == 0
    assert existing.read_bytes().startswith(b"\x89PNG")


def test_force_never_overwrites_inputs_or_training_images(run, training_directory, tmp_path):
    source, clean = tmp_path / "noisy", tmp_path / "clean"
    for root in (source, clean):
        (root / "photos").mkdir(parents=True)
        Image.new("L", (9, 9)).save(root / "photos" / "0.png")
    files = [*tmp_path.rglob("*.png"), *training_directory.iterdir()]
    inodes = [file.stat().st_ino for file in files]
    for output_directory in (source, clean, training_directory, training_directory.parent):
        assert run_predict(run, source, output_directory, "--force", "--clean", clean) == 2
    assert [file.stat().st_ino for file in files] == inodes


def test_invalid_file_does_not_abort_remaining_files(run, training_directory, tmp_path, capsys):
    (tmp_path / "bad.png").write_text("no image")
    Image.fromarray(create_smooth_pixels(3, 9, 9)).save(tmp_path / "good.jpg")
    for output_directory in (tmp_path, training_directory):
        assert run_predict(run, tmp_path, output_directory) == 2
        assert not (output_directory / "good.png").exists()
    assert run_predict(run, tmp_path, tmp_path / "out") == 2
    assert "bad.png" in capsys.readouterr().err
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["good.png"]
