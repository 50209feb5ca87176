"""Synthetic images, and the overrides of a small denoiser."""

import numpy as np
import torch

TINY_DENOISER = (
    *("experiment=denoiser", "model.blocks=2", "model.filters=8", "model.filter_size=5"),
    *("data.patch_size=12", "data.patches=160", "train.epochs=2", "data.noise=0.1"),
)


def create_smooth_batch(*shape, seed=0):
    """Return one smooth image (1, *shape) in [0, 1], for a shape (channels, height, width)."""
    coarse = torch.rand(1, shape[0], 3, 3, generator=torch.manual_seed(seed))
    return torch.nn.functional.interpolate(coarse, shape[1:], mode="bilinear")


def create_smooth_pixels(*shape, seed=0):
    """Return a smooth uint8 image, as (height, width) if it has one channel."""
    values = create_smooth_batch(*shape, seed=seed)[0].permute(1, 2, 0).numpy() * 255
    return np.ascontiguousarray(values.squeeze(2) if shape[0] == 1 else values, np.uint8)


def create_scene(size=96):
    """Return a gray image in [0.2, 0.8] with a gradient, a disk and a textured quadrant."""
    y, x = np.mgrid[:size, :size] / size
    disk = np.hypot(x - 0.3, y - 0.35) < 0.2
    texture = (x > 0.5) * (y > 0.5) * np.sin(40 * x * y + 25 * x)
    return 0.3 + 0.2 * x + 0.3 * disk + 0.1 * texture


def add_noise(values, sigma, seed=0):
    """Return `values` plus Gaussian noise of standard deviation `sigma`."""
    return values + sigma * np.random.default_rng(seed).standard_normal(values.shape)


def compute_psnr(values, clean, peak=1):
    """Return the PSNR of `values` against `clean`, in decibels."""
    return 10 * np.log10(peak**2 / np.mean(np.square(np.asarray(values, float) - clean)))
