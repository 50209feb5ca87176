"""Denoising of one frame of any pixel type and size, tile by tile."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from dsn_cli.data.sources.image_io import get_full_range
from dsn_cli.networks.network import Network
from dsn_cli.tasks.denoising.noise_level import estimate_noise_level

TILE_SIZE = 1024
_MAX_SCALED_VALUE = 1e6  # in noise levels; float32 does not resolve the noise far beyond it
_MEDIAN_GRID_SIZE = 256
_MAX_NOISE = 5  # in noise levels; a larger residual is signal, such as ringing around a hot pixel
_PROBE_SIZE, _PROBE_GRID_SIZE = 24, 4  # the side of a patch, and the most patches per axis
_PROBE_AMPLITUDE = 0.25  # in noise levels


def denoise_pixels(
    network: Network,
    pixels: NDArray,
    sigma: float | None = None,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> tuple[NDArray, NDArray]:
    """Denoise a frame. Non-finite pixels, and channels without noise, are left unchanged.

    Args:
        network: a trained denoiser.
        pixels: (height, width, channels), of any real type.
        sigma: the noise's standard deviation as a fraction of the type's full range. None
            estimates it for each channel, and limits the correction to what that noise explains.
        on_progress: receives each tile's fraction of the work.

    Returns:
        The denoised pixels, with the shape and type of `pixels`, and each distinct channel's noise
        level in the unit of `sigma`.
    """
    shape, full_range = pixels.shape, get_full_range(pixels.dtype)
    if (pixels[..., 1:] == pixels[..., :1]).all():  # grayscale stored as color has one noise field
        pixels = pixels[..., :1]
    channel_count = pixels.shape[2]
    if sigma is None:
        levels = np.array([estimate_noise_level(channel) for channel in np.moveaxis(pixels, 2, 0)])
    else:
        levels = np.full(channel_count, sigma * full_range)
    scales, medians = np.where(levels > 0, levels, levels.max() or 1), _estimate_medians(pixels)
    max_residual, weights = np.inf, levels
    if sigma is None:
        max_residual = _MAX_NOISE
        weights = levels * _estimate_step_size(network, (_sample_probes(pixels) - medians) / scales)
    result, radius = np.empty_like(pixels), network.body.receptive_radius
    assert isinstance(radius, int)
    tile_origins = list(itertools.product(*(range(0, length, TILE_SIZE) for length in shape[:2])))
    for top, left in tile_origins:
        # With a margin of `radius` pixels, a tile's result equals that of the full frame.
        tile = np.s_[top : top + TILE_SIZE, left : left + TILE_SIZE]
        rows, columns = (slice(max(axis.start - radius, 0), axis.stop + radius) for axis in tile)
        (residual,) = _compute_residual(network, (pixels[None, rows, columns] - medians) / scales)
        residual = residual[top - rows.start :, left - columns.start :][:TILE_SIZE, :TILE_SIZE]
        values = pixels[tile] + residual.clip(-max_residual, max_residual) * weights
        if pixels.dtype.kind != "f":
            values = values.round().clip(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
        result[tile] = values
        on_progress(1 / len(tile_origins))
    return np.broadcast_to(result, shape), levels / full_range


def _estimate_medians(pixels: NDArray) -> NDArray:
    """Return each channel's median over a grid of its finite pixels, in float64."""
    row_step, column_step = (length // _MEDIAN_GRID_SIZE + 1 for length in pixels.shape[:2])
    sample = np.ma.masked_invalid(pixels[::row_step, ::column_step].astype(np.float64))
    return np.ma.median(sample, (0, 1)).filled(0)


def _sample_probes(pixels: NDArray) -> NDArray:
    """Return patches (count, height, width, channels) from the centers of a grid's cells."""
    slices = []
    for length in pixels.shape[:2]:
        size = min(_PROBE_SIZE, length)
        count = min(max(length // (2 * size), 1), _PROBE_GRID_SIZE)
        starts = ((2 * index + 1) * length // (2 * count) - size // 2 for index in range(count))
        slices.append([slice(start, start + size) for start in starts])
    return np.stack([pixels[window] for window in itertools.product(*slices)])


def _estimate_step_size(network: Network, probes: NDArray) -> NDArray:
    """Return each channel's smallest step size in [0, 1] that is as good as the full residual.

    By Stein's lemma, the squared error of input + step·residual is a parabola with its minimum at
    α = −div(residual)/‖residual‖², for noise of level 1. A random perturbation estimates the
    divergence. The step 2α − 1 has the same error as the step 1, but tolerates an overestimated
    noise level. It is 0 if the full residual would increase the error, as in a nearly clean image.

    Args:
        network: a trained denoiser.
        probes: (count, height, width, channels), with a noise level of 1.
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], probes.shape)
    residuals = _compute_residual(network, np.vstack([probes, probes + _PROBE_AMPLITUDE * signs]))
    residual, perturbed = np.split(residuals.clip(-_MAX_NOISE, _MAX_NOISE), 2)
    # Padding, masks and saturation have no noise, and would add to the divergence alone.
    is_noisy = np.isfinite(probes) & (probes != np.roll(probes, 1, 1))
    correlation = np.sum((residual - perturbed) * signs, (0, 1, 2), where=is_noisy)
    energy = _PROBE_AMPLITUDE * np.sum(residual**2, (0, 1, 2), where=is_noisy)
    optimum = np.divide(correlation, energy, np.ones(len(energy)), where=energy > 0)
    return (2 * optimum - 1).clip(0, 1)


@torch.no_grad()
def _compute_residual(network: Network, scaled: NDArray) -> NDArray:
    """Return output − input for `scaled` (count, height, width, channels), with noise level 1.

    Non-finite values are replaced by 0, the median.
    """
    scaled = np.nan_to_num(scaled, posinf=0, neginf=0).clip(-_MAX_SCALED_VALUE, _MAX_SCALED_VALUE)
    channels = torch.from_numpy(scaled).float().permute(0, 3, 1, 2)
    is_color = channels.shape[1] == network.interface.outputs
    batch = channels if is_color else channels.flatten(0, 1)[:, None]
    return (network(batch, sigma=1.0) - batch).reshape(channels.shape).permute(0, 2, 3, 1).numpy()
