"""Compares the denoiser's PSNR with published results and with fixed activations.

    python -m benchmarks.denoiser TRAIN_IMAGES TEST_IMAGES

Each activation's learning rate is selected on a tenth of the training images. Prints two tables of
docs/denoiser.md.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import runs
from benchmarks.markdown import print_heading, print_row
from dsn_cli.data.sources.frames import open_stack
from dsn_cli.data.sources.images import find_image_files
from dsn_cli.tasks.denoising.patches import convert_to_floats

_NOISE_LEVELS = (5, 15, 25)  # in units of 1/255
_LEARNING_RATES = (0.005, 0.015, 0.05)
_PUBLISHED_PSNRS = {  # on BSD68
    "Goujon et al. 2023, convex ridge regularizer, as published": ("36.96", "30.54", "28.10"),
    "Ducotterd et al. 2024, splines on a grid, as published": ("36.86", "30.38", ""),
}
_FIXED_ACTIVATIONS = {"ReLU": "relu", "PReLU": "prelu", r"\|x\|": "abs", "GroupSort": "groupsort"}


def read_images(directory, count=None):
    """Return the first `count` images as tensors (channels, height, width) in [0, 1]."""
    images = []
    for path in find_image_files(directory)[0][:count]:
        with open_stack(path) as (frame,):
            images.append(convert_to_floats(frame.pixels))
    return images


def train_denoiser(*overrides):
    """Return the validation PSNR, the test PSNR and the CPU seconds."""
    metrics, _, seconds = runs.train_run("experiment=denoiser", *overrides)
    return metrics["psnr/val"], metrics["psnr/test"], seconds


def main(train_directory, test_directory):
    data_overrides = f"data.path={train_directory}", f"data.test_path={test_directory}"
    one_epoch_overrides = (*data_overrides, f"data.noise={15 / 255}", "train.epochs=1")

    def list_trials(activation):
        return [(f"activation={activation}", f"train.lr={rate}") for rate in _LEARNING_RATES]

    trials = {
        "spline": list_trials("spline"),
        "frozen spline": [("train.spline_lr_scale=0", "knots.rounds=0")],
        **{label: list_trials(name) for label, name in _FIXED_ACTIVATIONS.items()},
    }
    with ProcessPoolExecutor(2) as pool:
        preset_futures = [
            pool.submit(train_denoiser, *data_overrides, f"data.noise={level / 255}")
            for level in _NOISE_LEVELS
        ]
        trial_futures = [
            [pool.submit(train_denoiser, *one_epoch_overrides, *overrides) for overrides in group]
            for group in trials.values()
        ]
    _, psnrs, seconds = zip(*(future.result() for future in preset_futures), strict=True)
    print_heading("PSNR in dB", *(f"σ = {level}/255" for level in _NOISE_LEVELS))
    label = f"`experiment=denoiser`, {max(seconds) / 60:.0f} minutes on one core"
    print_row(label, *(f"{psnr:.2f}" for psnr in psnrs))
    for name, published_psnrs in _PUBLISHED_PSNRS.items():
        print_row(name, *published_psnrs)
    best_trials = [max(future.result() for future in group) for group in trial_futures]
    print_heading("activation, at 15/255", *trials)
    print_row("PSNR after one epoch", *(f"{psnr:.2f}" for _, psnr, _ in best_trials))


if __name__ == "__main__":
    main(*sys.argv[1:])
