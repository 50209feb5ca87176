"""Learned filters whose convolution has a norm of at most 1 on images of any size."""

import math

import torch
from torch import Tensor, nn

COPY_COUNT = 4
# A trigonometric polynomial of degree d is sampled in STEPS_PER_DEGREE·d steps from 0 to π.
STEPS_PER_DEGREE = 8
# In two variables, its maximum exceeds its largest sample by at most this factor.
SAMPLING_BOUND_FACTOR = math.cos(math.pi / (2 * STEPS_PER_DEGREE)) ** -2
_ROUNDING_MARGIN = 1.001
_SQUARING_COUNT, _SOFT_MAX_ORDER = 3, 64


def expand_symmetric_copies(filters: Tensor) -> Tensor:
    """Concatenate `filters`, their mirror images and the transposes of both along dimension 0."""
    mirrored = torch.cat([filters, filters.flip(-1)])
    return torch.cat([mirrored, mirrored.mT])


class FilterBank(nn.Module):
    """Filters whose convolution W, with symmetric copies, has ‖W‖ ≤ `gain` for any parameters.

    Each filter sums to zero and is even or odd under rotation by 180°. Mirroring the bank therefore
    only permutes it and changes signs, so its frequency response bounds ‖W‖.

    Args:
        channels: the number of image channels.
        filter_count: the number of filters, without their symmetric copies.
        size: the width and height of each filter.
        gain: the bound on ‖W‖.
        bias: whether to learn a bias for each filter.
    """

    window: Tensor  # (size, size): the Gaussian that multiplies `coefficients`
    parity: Tensor  # +1 for even filters, −1 for odd ones
    to_nodes: Tensor  # maps filter taps to frequency responses at the interpolation nodes
    to_grid: Tensor  # interpolates from the nodes to the frequency grid, along one axis

    def __init__(
        self, channels: int, filter_count: int, size: int, gain: float, bias: bool
    ) -> None:
        super().__init__()
        self.gain = gain
        self.bias = nn.Parameter(torch.zeros(filter_count)) if bias else None
        tap_offsets = torch.cartesian_prod(*[torch.arange(size).double() - size // 2] * 2)
        # The window reduces the step size of the outer taps, whose gradients are mostly noise.
        window = (-tap_offsets.square().sum(1) / (0.26 * size**2)).exp().view(size, size)
        envelope = window.float() ** (0.058 * size**2)
        initial_taps = torch.randn(filter_count, channels, size, size) * envelope
        initial_taps /= torch.linalg.vector_norm(initial_taps, dim=(1, 2, 3), keepdim=True)
        self.coefficients = nn.Parameter(initial_taps / window.float())
        # The power spectrum is a cosine polynomial of degree below `size`, so `size` nodes per axis
        # determine it.
        degrees = torch.arange(size).double()
        nodes = math.pi * (degrees + 0.5) / size
        grid = torch.linspace(0, math.pi, STEPS_PER_DEGREE * (size - 1) + 1, dtype=torch.float64)
        phases = tap_offsets @ torch.cartesian_prod(nodes, nodes).T
        constants = {
            "window": window,
            "parity": (-1) ** torch.arange(filter_count).view(-1, 1, 1, 1),
            "to_nodes": phases.cos() + phases.sin(),  # by parity, one of the terms cancels
            "to_grid": grid.outer(degrees).cos() @ nodes.outer(degrees).cos().inverse(),
        }
        for name, value in constants.items():
            self.register_buffer(name, value.float(), persistent=False)

    @property
    def weight(self) -> Tensor:
        """The normalized filters, of shape (filter_count, channels, size, size)."""
        taps = self.coefficients * self.window
        taps = taps - taps.sum((2, 3), keepdim=True) * (self.window / self.window.sum())
        taps = taps + self.parity * taps.flip(2, 3)
        return taps * (self.gain * self._bound_squared_norm(taps).rsqrt())

    def _bound_squared_norm(self, taps: Tensor) -> Tensor:
        """Return a bound on ‖W‖². Its gradient is that of a soft maximum, to lower all peaks."""
        responses = expand_symmetric_copies(taps).flatten(2) @ self.to_nodes
        power = (responses[:, :, None] * responses[:, None]).sum(0).unflatten(2, taps.shape[2:])
        peak = _bound_largest_eigenvalues(self.to_grid @ power.detach() @ self.to_grid.T).max()
        bound = peak * (SAMPLING_BOUND_FACTOR * _ROUNDING_MARGIN)
        if not taps.requires_grad:
            return bound
        to_coarse_grid = self.to_grid[:: STEPS_PER_DEGREE // 2]
        samples = _bound_largest_eigenvalues(to_coarse_grid @ (power / peak) @ to_coarse_grid.T)
        soft_max = torch.linalg.vector_norm(samples, _SOFT_MAX_ORDER)
        return bound * (soft_max / soft_max.detach())


def _bound_largest_eigenvalues(matrices: Tensor) -> Tensor:
    """Return the bound (Σ λ¹⁶)^(1/16) for symmetric matrices in the first two dimensions."""
    if len(matrices) == 1:
        return matrices.clamp_min(1e-20)
    scale = matrices.detach().max().clamp_min(1e-20)
    matrices = matrices / scale
    for _ in range(_SQUARING_COUNT):
        matrices = (matrices[:, :, None] * matrices[None]).sum(1)
    return scale * (matrices.square().sum((0, 1)) + 1e-20) ** (0.5 ** (_SQUARING_COUNT + 1))
