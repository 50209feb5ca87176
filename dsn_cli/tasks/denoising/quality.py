"""PSNR and SSIM of an image against its clean reference."""

import math

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.sources.image_io import get_full_range

# The constants of Wang, Bovik, Sheikh and Simoncelli (2004).
_WINDOW_SIGMA, _WINDOW_RADIUS = 1.5, 5
_LUMINANCE_CONSTANT, _CONTRAST_CONSTANT = 0.01**2, 0.03**2
_BAND_HEIGHT = 256  # rows converted to float64 at a time


def choose_peak(clean: NDArray) -> float:
    """Return the peak value for PSNR and SSIM, in the unit of `clean`.

    It is 2ⁿ − 1 for unsigned pixels that use n ≥ 8 bits, and 1 for floats within [0, 1]. Other
    images have no white level, and get the span of their finite values.
    """
    if clean.dtype.kind == "u":
        return 2 ** max(int(clean.max()).bit_length(), 8) - 1
    is_finite = np.isfinite(clean)
    values = clean if is_finite.all() else clean[is_finite]
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    return 1 if 0 <= low <= high <= 1 else high - low or 1


def measure_quality(pixels: NDArray, clean: NDArray) -> tuple[float, float]:
    """Return the PSNR in dB and the mean SSIM of `pixels` against `clean`.

    Both have the shape (height, width, channels). Different pixel types are compared as fractions
    of their full ranges. Non-finite pixels are ignored. SSIM is NaN if no 11 × 11 window fits.
    """
    peak = choose_peak(clean)
    pixels_peak = peak * get_full_range(pixels.dtype) / get_full_range(clean.dtype)
    sums, counts = np.zeros(2), np.zeros(2)
    with np.errstate(invalid="ignore", divide="ignore"):
        for top in range(0, len(clean), _BAND_HEIGHT):
            band = slice(top, top + _BAND_HEIGHT + 2 * _WINDOW_RADIUS)
            x, y = pixels[band].astype(float) / pixels_peak, clean[band].astype(float) / peak
            maps = np.square(x - y)[:_BAND_HEIGHT], _compute_ssim_map(x, y)
            finite_values = [values[np.isfinite(values)] for values in maps]
            sums += [values.sum() for values in finite_values]
            counts += [values.size for values in finite_values]
        squared_error, ssim = (sums / counts).tolist()
    return -10 * math.log10(squared_error) if squared_error else math.inf, ssim


def _compute_ssim_map(x: NDArray, y: NDArray) -> NDArray:
    """Return the SSIM of each window inside `x` and `y`, whose peak value is 1."""
    from scipy.ndimage import gaussian_filter

    def average_windows(values: NDArray) -> NDArray:
        means = gaussian_filter(values, _WINDOW_SIGMA, radius=_WINDOW_RADIUS, axes=(0, 1))
        return means[_WINDOW_RADIUS:-_WINDOW_RADIUS, _WINDOW_RADIUS:-_WINDOW_RADIUS]

    offset = np.ma.masked_invalid(y).mean() or 0  # prevents cancellation in the second moments
    x, y = x - offset, y - offset
    mean_x, mean_y = average_windows(x), average_windows(y)
    covariance = average_windows(x * y) - mean_x * mean_y
    variances = average_windows(x**2 + y**2) - mean_x**2 - mean_y**2
    mean_x, mean_y = mean_x + offset, mean_y + offset
    mean_product, mean_squares = mean_x * mean_y, mean_x**2 + mean_y**2
    luminance = (2 * mean_product + _LUMINANCE_CONSTANT) / (mean_squares + _LUMINANCE_CONSTANT)
    return luminance * (2 * covariance + _CONTRAST_CONSTANT) / (variances + _CONTRAST_CONSTANT)
