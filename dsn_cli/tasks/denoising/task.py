"""The denoising task: removal of additive white Gaussian noise from images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import mse_loss

from dsn_cli.config import Config
from dsn_cli.config.data import DataConfig
from dsn_cli.data.raw import RawData
from dsn_cli.data.sources.photos import Photos
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.bounds.denoiser import DenoiserBoundLogger
from dsn_cli.networks.export.module import takes_any_channel_count
from dsn_cli.networks.network import Network
from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.splines.shrinkage.block import Denoiser
from dsn_cli.tasks.certificate import Certificate, CertifyOptions
from dsn_cli.tasks.denoising.certificate import certify_denoiser
from dsn_cli.tasks.denoising.files import denoise_files
from dsn_cli.tasks.denoising.patches import ImageSplit, convert_to_floats, prepare_photos
from dsn_cli.tasks.scores import NOISY_PSNR, PSNR, Score
from dsn_cli.tasks.task import PredictionRequest, Task, describe_bound_interval

# A split is scored on its first images, until they have this many pixels.
_EVALUATION_PIXELS = {"train": 2**18, "val": 2**21, "test": 2**25}
_EVALUATION_CROP_SIZE, _MAX_EVALUATION_PATCHES = 1024, 64
_ERROR_FLOOR = 0.5  # as a fraction of the noise variance


def _compute_log_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return a mean of logarithms, like PSNR; under MSE, textured patches would dominate."""
    return ((outputs - targets).square().flatten(1).mean(1) / _ERROR_FLOOR).log1p().mean()


class Denoising(Task):
    """Trains on random noisy patches. The body works in units of the noise level."""

    output_description = "images of the same shape"
    plot_module = "dsn_cli.tasks.denoising.plots"
    prediction_suffix = None
    prediction_options = ("sigma", "clean")
    default_norm = "l2"

    @classmethod
    def prepare_dataset(cls, raw: RawData, config: Config, parent: Network | None) -> Dataset:
        assert isinstance(raw, Photos)
        return prepare_photos(raw, config, parent)

    @property
    def denoiser(self) -> Denoiser:
        """The network's body."""
        assert isinstance(self.network.body, Denoiser)
        return self.network.body

    @property
    def noise_level(self) -> float:
        """The noise's standard deviation in training, as a fraction of the full pixel range."""
        return self.network.input_scaling.scale.item()

    def build_batch(
        self, split: Split, rows: Tensor, data: DataConfig, seed: Sequence[int]
    ) -> Split:
        return self._sample_patches(split, len(rows), np.random.default_rng(seed))

    def get_evaluation_samples(self, split: Split, row_count: int | None = None) -> Split:
        """Return fixed patches for diagnostics, with the full images for `compute_metrics`."""
        count = min(row_count or _MAX_EVALUATION_PATCHES, _MAX_EVALUATION_PATCHES)
        patches = self._sample_patches(split, count, np.random.default_rng(0))
        return replace(split, inputs=patches.inputs, targets=patches.targets)

    def _sample_patches(self, split: Split, count: int, generator: np.random.Generator) -> Split:
        """Sample noisy patches at random positions of random images, mirror-padding small ones."""
        assert isinstance(split, ImageSplit)
        shape, patches = self.interface.input_shape, []
        for index in generator.integers(len(split.images), size=count):
            image, side = split.images[index], shape[1]
            top, left = (generator.integers(max(n - side, 0) + 1) for n in image.shape[:2])
            patch = image[top : top + side, left : left + side]
            if patch.shape[:2] != shape[1:]:
                patch = np.pad(
                    patch, [(0, side - n) for n in patch.shape[:2]] + [(0, 0)], "symmetric"
                )
            patches.append(convert_to_floats(patch).expand(shape))
        return self._add_noise(torch.stack(patches), generator).to(split.inputs.device)

    def _add_noise(self, clean: Tensor, generator: np.random.Generator) -> Split:
        """Return (noisy, clean) images in units of the noise level."""
        clean = clean / self.noise_level
        return Split(clean + torch.from_numpy(generator.standard_normal(clean.shape, "f")), clean)

    def iterate_full_images(self, images: list[NDArray], pixel_budget: int) -> Iterator[Split]:
        """Yield each image's central crop with deterministic noise, as a split of one sample.

        Iteration stops once the yielded images have `pixel_budget` pixels.
        """
        for index, image in enumerate(images):
            top, left = (max(n - _EVALUATION_CROP_SIZE, 0) // 2 for n in image.shape[:2])
            clean = convert_to_floats(
                image[top : top + _EVALUATION_CROP_SIZE, left : left + _EVALUATION_CROP_SIZE]
            )
            clean = clean.expand(1, self.interface.outputs, -1, -1)
            yield self._add_noise(clean, np.random.default_rng([1, index]))
            pixel_budget -= clean[0, 0].numel()
            if pixel_budget <= 0:
                return

    def compute_metrics(
        self, split_name: str, split: Split, loss: LossFunction, include_final_scores: bool
    ) -> dict[str, float]:
        """Return means over full images, as is conventional for PSNR."""
        assert isinstance(split, ImageSplit)
        image_metrics = []
        for image in self.iterate_full_images(split.images, _EVALUATION_PIXELS[split_name]):
            noisy_psnr = float(self.compute_scores(image.inputs, image.targets)[PSNR])
            metrics = super().compute_metrics(
                split_name, image.to(split.inputs.device), loss, False
            )
            image_metrics.append(metrics | {NOISY_PSNR.get_key(split_name): noisy_psnr})
        return {
            key: float(np.mean([metrics[key] for metrics in image_metrics]))
            for key in image_metrics[0]
        }

    def create_loss(self, config: Config, train: Split) -> LossFunction:
        if config.train.class_weights is not None or config.data.crop or config.data.flip:
            raise DsnError(
                "train.class_weights, data.crop and data.flip do not apply to a denoiser. "
                "Remove them."
            )
        return _compute_log_error

    def compute_scores(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> dict[Score, Any]:
        """Return the PSNR in dB. Neither the noise nor the output is clipped."""
        return {
            PSNR: -10 * (mse_loss(outputs, targets) * self.noise_level**2).clamp_min(1e-30).log10()
        }

    def create_bound_logger(self) -> DenoiserBoundLogger:
        return DenoiserBoundLogger(self.denoiser)

    def certify(self, dataset: Dataset, options: CertifyOptions) -> Certificate:
        patches = self.get_evaluation_samples(dataset.splits["train"]).inputs
        return certify_denoiser(self.denoiser, self.network.input_scaling, patches, options)

    def write_predictions(self, request: PredictionRequest) -> list[str]:
        return denoise_files(self.network, request)

    def describe_signature(self) -> tuple[str, str]:
        channels = "channels" if takes_any_channel_count(self.interface) else self.interface.outputs
        return f"(batch, {channels}, height, width)", self.output_description

    @classmethod
    def describe_bounds(cls, metrics: dict[str, float], norm: str) -> dict[str, str]:
        return describe_bound_interval(metrics, "ℓ2, any image size")
