"""The noise estimator against the true level, and the image metrics against their formulas."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter

from dsn_cli.tasks.denoising import quality
from dsn_cli.tasks.denoising.noise_level import estimate_noise_level
from tests.support.images import add_noise, compute_psnr, create_scene


@pytest.mark.parametrize("sigma", [2 / 255, 15 / 255, 50 / 255])
def test_estimate_is_near_the_true_level(sigma):
    assert estimate_noise_level(add_noise(create_scene(), sigma)) == pytest.approx(sigma, rel=0.04)


def test_fine_texture_is_not_counted_as_noise():
    scene = create_scene(128)
    scene[:80] = add_noise(scene[:80], 0.1, seed=1)
    assert estimate_noise_level(add_noise(scene, 0.02)) == pytest.approx(0.02, rel=0.05)


def test_smallest_eigenvalue_limits_the_estimate_for_uniform_texture():
    texture = gaussian_filter(add_noise(np.zeros((128, 128)), 1, seed=1), 0.7)
    assert 0.1 < estimate_noise_level(add_noise(texture, 0.1)) < 0.14  # the mean eigenvalue: 0.156


@pytest.mark.parametrize("fill_value", [0, 0.5, 1, np.nan, np.inf])
def test_flat_and_non_finite_regions_are_ignored(fill_value):
    noisy = add_noise(create_scene(128), 0.05)
    noisy[:, :80] = fill_value
    assert estimate_noise_level(noisy) == pytest.approx(0.05, rel=0.05)


def test_clipped_noise_is_ignored():
    scene = create_scene(128)
    scene[:50], scene[50:80] = 0.01, 0.99
    noisy = (255 * add_noise(scene, 0.06)).round().clip(0, 255).astype(np.uint8)
    assert estimate_noise_level(noisy) == pytest.approx(255 * 0.06, rel=0.05)


def test_estimate_is_zero_for_noise_free_and_tiny_images():
    checkerboard = np.kron(np.indices((12, 12)).sum(0) % 2, np.full((5, 5), 200, np.uint8))
    for image in (checkerboard, np.zeros((40, 40)), np.arange(6).reshape(2, 3)):
        assert estimate_noise_level(image) == 0
    assert estimate_noise_level(create_scene()) < 1e-4


def test_estimate_is_scale_equivariant_and_offset_invariant():
    noisy = add_noise(create_scene(), 0.05)
    expected = 1000 * estimate_noise_level(noisy)
    assert estimate_noise_level(1e6 - 1000 * noisy) == pytest.approx(expected)


def test_metrics_match_their_definitions(monkeypatch):
    monkeypatch.setattr(quality, "_BAND_HEIGHT", 8)
    clean = np.dstack([create_scene(27), create_scene(27).T])
    noisy = add_noise(clean, 0.1)
    weights = np.exp(-(np.arange(-5, 6)[:, None] ** 2 + np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    windows = [sliding_window_view(z, (11, 11), (0, 1)).reshape(-1, 121) for z in (noisy, clean)]
    ssims = []
    for pair in zip(*windows, strict=True):
        mean_x, mean_y = np.average(pair, 1, weights.ravel())
        covariance = np.cov(pair, aweights=weights.ravel(), ddof=0)
        luminance = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
        ssims.append(luminance * (2 * covariance[0, 1] + 9e-4) / (covariance.trace() + 9e-4))
    expected = compute_psnr(noisy, clean), np.mean(ssims)
    assert quality.measure_quality(noisy, clean) == pytest.approx(expected)
    assert quality.measure_quality(clean, clean) == pytest.approx((np.inf, 1))


def test_ssim_is_accurate_at_a_large_offset():
    clean = create_scene(27)[..., None]
    noisy = add_noise(clean, 0.1)
    expected = quality.measure_quality(noisy + 1e3, clean + 1e3)
    assert quality.measure_quality(noisy + 1e9, clean + 1e9) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("values", "dtype", "peak"),
    [
        ([0, 9], "u1", 255),
        ([9, 3000], "u2", 4095),
        ([9, 40000], "u2", 65535),
        ([-100, 300], "i2", 400),
        ([0.25, 0.5, np.nan], "f4", 1),
        ([10, 30], "f4", 20),
    ],
)
def test_peak_depends_on_dtype_and_value_range(values, dtype, peak):
    assert quality.choose_peak(np.array(values, dtype)) == peak
