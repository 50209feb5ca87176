"""Splits of full images, from which a denoiser's patches are sampled."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.config import Config
from dsn_cli.data.messages import format_count
from dsn_cli.data.partition import partition_rows
from dsn_cli.data.sources.image_io import get_full_range
from dsn_cli.data.sources.photos import Photos
from dsn_cli.data.sources.registry import get_data_seed
from dsn_cli.data.splits import Dataset, Split, compute_fingerprint
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface, Network, Scaling


@dataclass(frozen=True)
class ImageSplit(Split):
    """A split of images, from which the task samples patches in units of the noise level.

    Attributes:
        images: the frames, each (height, width, channels). As prepared, `inputs` and `targets` are
            placeholder indices that only set the split's length.
    """

    images: list[NDArray]

    def to(self, device: torch.device) -> ImageSplit:
        return replace(self, inputs=self.inputs.to(device), targets=self.targets.to(device))


def convert_to_floats(pixels: NDArray) -> Tensor:
    """Return (height, width, channels) as (channels, height, width), with a full range of 1."""
    values = pixels.astype(np.float32) / get_full_range(pixels.dtype)
    return torch.from_numpy(values).permute(2, 0, 1)


def prepare_photos(raw: Photos, config: Config, parent: Network | None) -> Dataset:
    """Split by image. The scaling is `data.noise`, also when `parent` is fine-tuned."""
    data = config.data
    interface = Interface((raw.channels, *[data.patch_size] * 2), raw.channels, task=raw.task)
    scalings = Scaling(scale=[data.noise]), Scaling(scale=[data.noise])
    if parent is not None:
        if parent.interface.task != raw.task:
            raise DsnError("train.start_from names a run that is not a denoiser. Remove it.")
        if (channels := parent.interface.outputs) != raw.channels:
            raise DsnError(
                f"train.start_from has another channel count. Set data.channels={channels}."
            )
    rows, notes = partition_rows(raw, data, get_data_seed(config))
    splits: dict[str, Split] = {}
    images = {
        name: [frame for row in split_rows for frame in raw.frames[row]]
        for name, split_rows in rows.items()
    }
    for name, frames in images.items():
        indices = torch.arange(data.patches if name == "train" else len(frames))
        splits[name] = ImageSplit(indices, indices, frames)
    epoch_note = (
        f"An epoch has {data.patches:,} random patches of {data.patch_size} × {data.patch_size} "
        f"from {format_count(len(images['train']), 'training image')}."
    )
    notes = [f"Task: {raw.task_description}.", *raw.notes, *notes, epoch_note]
    return Dataset(splits, rows, interface, *scalings, compute_fingerprint(raw), notes, raw, parent)
