"""`Shrinkage`, the nonexpansive block, and `Denoiser`, a chain of them."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from dsn_cli.errors import DsnError
from dsn_cli.splines.module import Spline
from dsn_cli.splines.shrinkage.filters import COPY_COUNT, FilterBank, expand_symmetric_copies

MAX_FILTER_SIZE = 31
# Without gradients, a block processes an image in row bands of about this many filter responses.
_BAND_VALUES = 2**20


class Shrinkage(nn.Module):
    """Computes x − Wᵀ(Wx − ρ(Wx)), which is nonexpansive for images of any size.

    Inputs have shape (batch, channels, height, width). W pads the image by reflection and applies
    learned filters, scaled so that ‖W‖ ≤ 1. Every slope of ρ lies in [−1, 1]. A filter, its mirror
    image and their transposes share one spline.

    Args:
        channels: 1 for grayscale images, 3 for color.
        filters: the number of filters, a multiple of 8.
        size: the width and height of each filter, an odd integer from 3 to 31.
        noise: the noise standard deviation that the block initially removes, in the unit of the
            images. It is also the unit of the splines' inputs. In a chain, divide the total noise
            among the blocks.
        max_knots: the number of knot slots per spline, at least 2.
        activation: a module for `filters // 4` channels that replaces ρ. It follows a learned bias.

    Attributes:
        bank: the learned filters.
        neurons: the number of splines, `filters // 4`.

    Raises:
        DsnError: if an argument is invalid, or an input has the wrong shape or dtype.

    Example:
        >>> denoiser = nn.Sequential(*(Shrinkage(noise=0.1 / 4) for _ in range(4)))
    """

    def __init__(
        self,
        channels: int = 1,
        filters: int = 32,
        size: int = 11,
        noise: float = 0.1,
        max_knots: int = 8,
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if channels < 1:
            raise DsnError(f"channels must be at least 1, got {channels}.")
        if filters < 1 or filters % (2 * COPY_COUNT):
            raise DsnError(
                f"filters must be a positive multiple of {2 * COPY_COUNT}, got {filters}."
            )
        if size not in range(3, MAX_FILTER_SIZE + 1, 2):
            raise DsnError(f"size must be an odd integer from 3 to {MAX_FILTER_SIZE}, got {size}.")
        if not 0 < noise < math.inf:
            raise DsnError(f"noise must be positive and finite, got {noise}.")
        if max_knots < 2:
            raise DsnError(f"max_knots must be at least 2, got {max_knots}.")
        self.channels, self.size, self.neurons = channels, size, filters // COPY_COUNT
        gain = math.sqrt(filters / channels) / (0.8 * noise)
        self.bank = FilterBank(channels, self.neurons, size, gain, bias=activation is not None)
        self.activation = (
            _create_initial_spline(self.neurons, max_knots) if activation is None else activation
        )

    @property
    def widest_submodule(self) -> nn.Module:
        """The submodule with the block's largest output, from which batch sizes are chosen."""
        return self.activation

    def forward(self, x: Tensor) -> Tensor:
        check_images(x, self.channels)
        size, (batch_size, _, height, width) = self.size, x.shape
        filters = expand_symmetric_copies(self.bank.weight)
        # Each 2-D filter is applied as a vertical filter over `size` shifted copies of the image. A
        # convolution with one input or output channel would leave most SIMD lanes idle.
        analysis = filters.permute(0, 3, 1, 2).flatten(1, 2)[..., None]
        synthesis = analysis.transpose(0, 1).flip(2) / -(self.bank.gain**2)
        shifts = torch.arange(size, device=x.device)
        column_indices = _reflect_indices(
            torch.arange(width, device=x.device)[:, None] + shifts, width, size
        )
        row_indices = _reflect_indices(
            torch.arange(height + size - 1, device=x.device), height, size
        )
        bands = [row_indices]
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            band_height = max(_BAND_VALUES // (batch_size * width * len(filters)), 4 * size)
            bands = [
                row_indices[start : start + band_height + size - 1]
                for start in range(0, height, band_height)
            ]
        x = x.permute(0, 2, 3, 1)
        result = x.clone()
        for band in bands:
            residual = self._compute_residual(
                x.index_select(1, band), column_indices.flatten(), analysis, synthesis
            )
            result.scatter_add_(1, band[:, None, None].expand_as(residual), residual)
        return result.permute(0, 3, 1, 2)

    def _compute_residual(
        self, x: Tensor, column_indices: Tensor, analysis: Tensor, synthesis: Tensor
    ) -> Tensor:
        """Return −Wᵀ(Wx − ρ(Wx)) for a band `x` of shape (batch, rows, width, channels)."""
        batch_size, row_count, width, channels = x.shape
        gather_indices = column_indices[:, None].expand(batch_size, row_count, -1, channels)
        bias = self.bank.bias
        shifted = (
            x.gather(2, gather_indices).view(batch_size, row_count, width, -1).permute(0, 3, 1, 2)
        )
        responses = conv2d(shifted, analysis, None if bias is None else bias.repeat(COPY_COUNT))
        responses = responses.permute(0, 2, 3, 1)
        u = responses.reshape(batch_size, -1, self.neurons).transpose(1, 2)
        noise_estimate = u - self.activation(u)
        if bias is not None:  # so that a constant image is unchanged
            noise_estimate = noise_estimate - (
                bias[None, :, None] - self.activation(bias[None, :, None])
            )
        noise_estimate = noise_estimate.transpose(1, 2).reshape(responses.shape).permute(0, 3, 1, 2)
        shifted = conv2d(noise_estimate, synthesis, padding=(self.size - 1, 0)).permute(0, 2, 3, 1)
        return torch.zeros_like(x).scatter_add(
            2, gather_indices, shifted.reshape(gather_indices.shape)
        )


class Denoiser(nn.Module):
    """A sequence N of `Shrinkage` blocks. With `averaged` = θ, it computes (1 − θ)·x + θ·N(x)."""

    def __init__(self, blocks: Iterable[Shrinkage], averaged: float | None = None) -> None:
        super().__init__()
        self.blocks, self.averaged = nn.Sequential(*blocks), averaged

    def __iter__(self) -> Iterator[Shrinkage]:
        return iter(self.blocks)  # type: ignore[arg-type]

    @property
    def receptive_radius(self) -> int:
        """The maximum distance in pixels at which an input pixel affects an output pixel."""
        return sum(block.size - 1 for block in self)

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x) if self.averaged is None else x.lerp(self.blocks(x), self.averaged)


def check_images(x: Tensor, channels: int) -> None:
    """Raise `DsnError` unless `x` is a non-empty float batch (batch, channels, height, width)."""
    if x.dim() != 4 or x.shape[1] != channels or not x.is_floating_point() or x.numel() == 0:
        raise DsnError(
            "The denoiser expects a floating-point input of shape "
            f"(batch, {channels}, height, width), got {x.dtype} of shape {tuple(x.shape)}."
        )


def _reflect_indices(indices: Tensor, length: int, filter_size: int) -> Tensor:
    """Map padded indices to pixel indices by repeated reflection: … 1 0 | 0 1 2 | 2 1 …."""
    period = torch.full((), 2 * length, dtype=indices.dtype, device=indices.device)
    indices = (indices - filter_size // 2) % period
    return torch.minimum(indices, period - 1 - indices)


def _create_initial_spline(neuron_count: int, max_knots: int) -> Spline:
    """Create ρ(u) = u − 2·clip(u, −1, 1), with inactive knots at ±2, ±1/2, ±4, ±1/4, …."""
    slots = torch.arange(max_knots)
    pair_index, sign = slots // 2, 1.0 - 2 * (slots % 2)
    tau = sign * 2.0 ** ((pair_index + 1) // 2 * (2 * (pair_index % 2) - 1)).clamp(-6, 6)
    a, ones = 2 * sign * (pair_index == 0), torch.ones(neuron_count)
    return Spline.from_coefficients(2 * ones, ones, ones.outer(a), ones.outer(tau), slopes=(-1, 1))
