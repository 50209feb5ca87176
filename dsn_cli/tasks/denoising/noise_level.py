"""Estimation of the standard deviation of white noise from a single noisy image.

Natural image patches lie near a low-dimensional subspace, so the smallest eigenvalues of their
covariance are the noise variance (Chen, Zhu and Heng, 2015). The covariance is computed from weakly
textured patches only, which are selected iteratively (Liu, Tanaka and Okutomi, 2013).
"""

import math
from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_PATCH_SIZES = (7, 5, 3)
_MIN_PATCHES_PER_DIMENSION = 16
_MAX_PATCH_COUNT = 2**15
_FLAT_SIZE = 3  # a constant square of this side is padding, a mask or saturation
_MAX_CLIPPED_FRACTION = 0.05
_TEXTURE_DEVIATIONS = 3
_ITERATION_COUNT = 4


def estimate_noise_level(channel: NDArray) -> float:
    """Estimate the standard deviation of additive white noise in one channel.

    Args:
        channel: pixel values of shape (height, width), of any real type. NaN and ±inf are ignored.

    Returns:
        The estimate in the unit of `channel`. It is 0 if too few patches are neither flat nor
        non-finite, as in a noise-free drawing or an image of a few pixels.
    """
    for size in _PATCH_SIZES:
        min_count = _MIN_PATCHES_PER_DIMENSION * size**2
        if len(patches := _sample_patches(channel, size)) >= min_count:
            return math.sqrt(_estimate_variance(_drop_clipped(patches, min_count), size, min_count))
    return 0.0


def _sample_patches(channel: NDArray, size: int) -> NDArray:
    """Return finite patches (count, size²) on a regular grid that overlap no flat region."""
    if min(channel.shape) < size:
        return np.empty((0, size**2))
    has_variation = _dilate_mask(channel[1:] != channel[:-1], _FLAT_SIZE - 1, _FLAT_SIZE)
    has_variation |= _dilate_mask(channel[:, 1:] != channel[:, :-1], _FLAT_SIZE, _FLAT_SIZE - 1)
    is_flat = _dilate_mask(np.pad(~has_variation, _FLAT_SIZE - 1), _FLAT_SIZE, _FLAT_SIZE)
    is_valid = ~_dilate_mask(is_flat | ~np.isfinite(channel), size, size)
    step = max(math.ceil(math.sqrt(np.count_nonzero(is_valid) / _MAX_PATCH_COUNT)), 1)
    patches = sliding_window_view(channel, (size, size))[::step, ::step][is_valid[::step, ::step]]
    return patches.reshape(-1, size**2).astype(np.float64)


def _dilate_mask(mask: NDArray, height: int, width: int) -> NDArray:
    """Return, for each window of `height` × `width` inside `mask`, whether any element is set."""
    for axis, size in enumerate((height, width)):
        mask = reduce(np.logical_or, np.moveaxis(sliding_window_view(mask, size, axis), -1, 0))
    return mask


def _drop_clipped(patches: NDArray, min_count: int) -> NDArray:
    """Drop patches with many pixels at the minimum or maximum, where clipping reduces the noise."""
    fractions = ((patches == patches.min()) | (patches == patches.max())).mean(1)
    rank = max(min_count, len(patches) // 10) - 1
    return patches[fractions <= max(_MAX_CLIPPED_FRACTION, np.partition(fractions, rank)[rank])]


def _estimate_variance(patches: NDArray, size: int, min_count: int) -> float:
    """Alternate between estimating the variance and selecting patches that it can explain."""
    # Texture is half the mean squared difference of pixels two apart: σ² for pure noise, with a
    # standard deviation of about σ²·√2/size.
    images = patches.reshape(-1, size, size)
    differences = images[:, 2:] - images[:, :-2], images[..., 2:] - images[..., :-2]
    textures = sum(np.einsum("nij,nij->n", d, d) / (4 * d[0].size) for d in differences)
    order = np.argsort(textures)
    textures, patches = np.take(textures, order), patches[order]
    threshold = 1 + _TEXTURE_DEVIATIONS * math.sqrt(2) / size
    count = len(patches)
    for _ in range(_ITERATION_COUNT):
        variance = _estimate_noise_eigenvalue(patches[:count])
        count = max(int(np.searchsorted(textures, threshold * variance)), min_count)
    return variance


def _estimate_noise_eigenvalue(patches: NDArray) -> float:
    """Return the mean of the covariance's eigenvalues, without those of the signal.

    The largest is dropped while it exceeds the upper Marchenko–Pastur edge of pure noise and the
    mean exceeds the median. Fine texture raises even the remaining ones, but unequally, so the
    result is limited to the variance whose lower edge is the smallest eigenvalue.
    """
    spread = math.sqrt(patches.shape[1] / len(patches))
    lower_edge, upper_edge = (1 - spread) ** 2, (1 + spread) ** 2
    eigenvalues = np.linalg.eigvalsh(np.cov(patches, rowvar=False)).clip(min=0)
    while np.median(eigenvalues) < eigenvalues.mean() < eigenvalues[-1] / upper_edge:
        eigenvalues = eigenvalues[:-1]
    return min(eigenvalues.mean(), eigenvalues[0] / lower_edge)
