"""Compares plug-and-play reconstruction by an averaged denoiser with total variation.

    python -m benchmarks.reconstruction RUN TUNING_IMAGES TEST_IMAGES

Both priors use deepinv's solver, with a strength that is tuned on TUNING_IMAGES. Images are cropped
to their central 128 × 128 pixels. Prints a table of docs/denoiser.md.
"""

import sys
from pathlib import Path

import deepinv as dinv
import torch
from torchvision.transforms.functional import center_crop

from benchmarks.denoiser import read_images
from benchmarks.markdown import print_heading, print_row
from dsn_cli import load
from dsn_cli.startup import tune_process

_CROP_SIZE, _ITERATION_COUNT, _NOISE_STD = 128, 100, 0.02
_STRENGTHS = [0.0005 * 2**n for n in range(8)]


def read_crops(directory, count):
    """Return the central crops of the first `count` images in `directory`, as one batch."""
    return torch.stack([center_crop(x, _CROP_SIZE) for x in read_images(Path(directory), count)])


def create_problems():
    """Return each problem's measurement operator and channel count, by its label."""
    noise_options = {"noise_model": dinv.physics.GaussianNoise(_NOISE_STD)}
    kernel = dinv.physics.functional.gaussian_blur(sigma=(1.5, 1.5))
    mask_generator = dinv.physics.generator.GaussianMaskGenerator(
        (2, *[_CROP_SIZE] * 2), acceleration=4
    )
    mask = mask_generator.step(seed=0)["mask"]
    return {
        "Gaussian blur of 1.5 pixels": (dinv.physics.Blur(kernel, "reflect", **noise_options), 1),
        "a quarter of the Fourier lines": (dinv.physics.MRI(mask, **noise_options), 2),
    }


def measure_psnr(physics, channel_count, clean, **prior_options):
    """Return the mean PSNR in dB of the images reconstructed from measurements of `clean`."""
    torch.manual_seed(0)
    x = torch.cat([clean, torch.zeros_like(clean)], 1)[:, :channel_count]
    solver = dinv.optim.PGD(
        dinv.optim.L2(), stepsize=1.0, max_iter=_ITERATION_COUNT, **prior_options
    )
    errors = (solver(physics(x), physics) - x)[:, 0]
    return -10 * errors.square().mean((1, 2)).log10().mean().item()


def tune_strength(create_prior, problem, images):
    """Return a locally optimal strength, by hill climbing from the middle of `_STRENGTHS`."""
    psnrs, best_index = {}, len(_STRENGTHS) // 2
    all_indices = set(range(len(_STRENGTHS)))
    while indices := {best_index - 1, best_index, best_index + 1} & (all_indices - psnrs.keys()):
        psnrs |= {i: measure_psnr(*problem, images, **create_prior(_STRENGTHS[i])) for i in indices}
        best_index = max(psnrs, key=psnrs.get)
    return _STRENGTHS[best_index]


@torch.no_grad()
def main(run_directory, tuning_directory, test_directory):
    tune_process()
    priors = {
        "total variation": lambda x: {"prior": dinv.optim.TVPrior(n_it_max=20), "lambda_reg": x},
        "denoiser": lambda x: {"prior": dinv.optim.PnP(load(run_directory)), "sigma_denoiser": x},
    }
    tuning_images, test_images = read_crops(tuning_directory, 2), read_crops(test_directory, 8)
    print_heading(f"PSNR in dB (strength), with noise of {_NOISE_STD}", *priors)
    for label, problem in create_problems().items():
        cells = []
        for create_prior in priors.values():
            strength = tune_strength(create_prior, problem, tuning_images)
            psnr = measure_psnr(*problem, test_images, **create_prior(strength))
            cells.append(f"{psnr:.2f} ({strength:g})")
        print_row(label, *cells)


if __name__ == "__main__":
    main(*sys.argv[1:])
