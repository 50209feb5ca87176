"""Random shifts and flips of a batch of images, computed in one gather."""

import torch
from torch import Tensor


def augment_images(images: Tensor, crop: int, flip: bool, generator: torch.Generator) -> Tensor:
    """Randomly shift and flip each image of a batch.

    Args:
        images: A batch of shape (batch, channels, height, width).
        crop: The maximum shift in pixels along each axis. Vacated pixels are 0.
        flip: Whether to flip each image horizontally with probability 0.5.
        generator: A random generator on the device of `images`.
    """
    batch, _, height, width = images.shape
    device = images.device

    def sample_integers(upper_bound: int) -> Tensor:
        return torch.randint(upper_bound, (batch, 1), generator=generator, device=device)

    rows = torch.arange(height, device=device) + sample_integers(2 * crop + 1)
    columns = torch.arange(width, device=device) + sample_integers(2 * crop + 1)
    if flip:
        columns = torch.where(sample_integers(2) == 1, columns.flip(1), columns)
    padded = torch.nn.functional.pad(images, [crop] * 4).permute(0, 2, 3, 1)
    sample_indices = torch.arange(batch, device=device)[:, None, None]
    return padded[sample_indices, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
