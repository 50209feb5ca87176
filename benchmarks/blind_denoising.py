"""Compares a denoiser's PSNR with estimated and with true noise levels.

    python -m benchmarks.blind_denoising RUN TEST_IMAGES

The noisy images are unclipped floats. Prints a table of docs/denoiser.md.
"""

import sys
from pathlib import Path

import numpy as np

from benchmarks.denoiser import read_images
from benchmarks.markdown import print_heading, print_row
from dsn_cli import load
from dsn_cli.startup import tune_process
from dsn_cli.tasks.denoising.inference import denoise_pixels
from dsn_cli.tasks.denoising.quality import measure_quality

_NOISE_LEVELS = (5, 15, 25, 50)  # in units of 1/255
_ROW_LABELS = ("noisy input", "estimated σ", "true σ", "smallest gain of an image, estimated σ")


def measure_level(network, images, sigma):
    """Return the value in dB for each of `_ROW_LABELS`, at noise standard deviation `sigma`."""
    psnrs = []
    for index, clean in enumerate(images):
        noisy = clean + sigma * np.random.default_rng(index).standard_normal(clean.shape, "f")
        results = [denoise_pixels(network, noisy, level)[0] for level in (None, sigma)]
        psnrs.append([measure_quality(pixels, clean)[0] for pixels in (noisy, *results)])
    noisy_psnrs, blind_psnrs, _ = np.transpose(psnrs)
    return *np.mean(psnrs, 0), (blind_psnrs - noisy_psnrs).min()


def main(run_directory, test_directory):
    tune_process()
    network = load(run_directory)
    images = [image.permute(1, 2, 0).numpy() for image in read_images(Path(test_directory))]
    columns = [measure_level(network, images, level / 255) for level in _NOISE_LEVELS]
    print_heading("PSNR in dB", *(f"σ = {level}/255" for level in _NOISE_LEVELS))
    for name, *values in zip(_ROW_LABELS, *columns, strict=True):
        print_row(name, *(f"{value:.2f}" for value in values))


if __name__ == "__main__":
    main(*sys.argv[1:])
