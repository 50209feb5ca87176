"""Bounds on a denoiser's ℓ2 constant, for every image size. `docs/denoiser.md` has the proof."""

import copy
import math

import torch
from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.layers import convert_to_table
from dsn_cli.graph.trace import Activation
from dsn_cli.kernels.table import unpack_table
from dsn_cli.lipschitz.bounds.theorem1 import LayerNorms
from dsn_cli.splines.fixed import GroupSort
from dsn_cli.splines.paper_form import compute_slope_range
from dsn_cli.splines.shrinkage.block import Denoiser, Shrinkage
from dsn_cli.splines.shrinkage.filters import (
    SAMPLING_BOUND_FACTOR,
    STEPS_PER_DEGREE,
    expand_symmetric_copies,
)

_SEARCH_PATCH_COUNT, _DIFFERENCE_STEP = 2, 1e-5


@torch.no_grad()
def bound_filter_norm(block: Shrinkage) -> float:
    """Return an upper bound on ‖W‖ for the filter bank W of `block`, computed in float64."""
    filters = expand_symmetric_copies(block.bank.weight).cpu().double() / block.bank.gain
    frequency_count = 2 * STEPS_PER_DEGREE * (block.size - 1)
    responses = torch.fft.rfft2(filters, (frequency_count, frequency_count))
    responses = responses[:, :, : frequency_count // 2 + 1]
    power = torch.einsum("fiuv,fjuv->uvij", responses.conj(), responses)
    if not power.isfinite().all():
        return math.inf
    return math.sqrt(torch.linalg.eigvalsh(power).max() * SAMPLING_BOUND_FACTOR)


@torch.no_grad()
def compute_activation_slope_range(block: Shrinkage) -> tuple[float, float]:
    """Return the minimum and maximum eigenvalue of any Jacobian of the activation of `block`."""
    activation = block.activation
    if isinstance(activation, GroupSort):  # its Jacobian is a permutation that swaps pairs
        return -1.0, 1.0
    if not isinstance(activation, Activation):
        raise DsnError(
            f"No Lipschitz bound for Shrinkage with activation={type(activation).__name__}."
        )
    double_activation = copy.deepcopy(activation).cpu().double()
    _, b2, a, tau = unpack_table(
        *convert_to_table(double_activation, block.neurons, torch.empty(0, dtype=torch.float64))
    )
    low, high = compute_slope_range(b2, a.T, tau.T)
    return low.min().item(), high.max().item()


def bound_block_constant(block: Shrinkage) -> float:
    """Return an upper bound on the Lipschitz constant of `block`; `inf` if it is not finite.

    The Jacobian is I − WᵀDW, where the eigenvalues of D are 1 minus the activation's slopes.
    """
    squared_norm, (low, high) = bound_filter_norm(block) ** 2, compute_activation_slope_range(block)
    candidates = (1.0, squared_norm * (1 - low) - 1, 1 + squared_norm * (high - 1))
    return math.inf if any(map(math.isnan, candidates)) else max(candidates)


def bound_denoiser_constant(denoiser: Denoiser) -> float:
    """Return an upper bound on the Lipschitz constant of `denoiser`.

    If every block is nonexpansive, it is exactly 1, which constant images attain.
    """
    block_product = math.prod(bound_block_constant(block) for block in denoiser)
    return 1 + (denoiser.averaged or 1) * (block_product - 1)


def search_max_slope(
    denoiser: Denoiser, inputs: Tensor, iteration_count: int
) -> tuple[float, Tensor, Tensor]:
    """Search for the largest secant slope by power iteration at the first few `inputs`.

    Args:
        inputs: images of shape (batch, channels, height, width).
        iteration_count: the number of power iterations, at least 1.

    Returns:
        The slope, and the point and the unit direction that attain it.

    Raises:
        RuntimeError: if the slope exceeds the proven bound, which indicates a bug.
    """
    double_denoiser = copy.deepcopy(denoiser).cpu().double().requires_grad_(False)
    # The first direction is a constant image, and the others are random.
    points = torch.cat([inputs[:1], inputs[:_SEARCH_PATCH_COUNT]]).cpu().double().requires_grad_()
    direction = torch.randn(points.shape, generator=torch.Generator().manual_seed(0)).double()
    direction[0] = 1
    with torch.enable_grad():
        outputs = double_denoiser(points)
    for _ in range(iteration_count):
        direction = nn.functional.normalize(direction, dim=(1, 2, 3))
        shifted_outputs = double_denoiser(points.detach() + _DIFFERENCE_STEP * direction)
        secant = (shifted_outputs - outputs.detach()) / _DIFFERENCE_STEP
        last_direction = direction
        (direction,) = torch.autograd.grad(outputs, points, secant, retain_graph=True)
    slope, best_index = secant.flatten(1).norm(dim=1).max(0)
    bound = bound_denoiser_constant(denoiser)
    tolerance = 1e-13 * points.detach().norm().item() / _DIFFERENCE_STEP + 1e-9
    if slope > bound + tolerance:
        raise RuntimeError(
            f"The denoiser has a slope of {slope}, above its bound {bound}. This is a bug in "
            "dsn: discard both and report it."
        )
    return min(slope.item(), bound), points[best_index].detach(), last_direction[best_index]


class DenoiserBoundLogger:
    """The `BoundLogger` for a denoiser."""

    unsupported_reason: str | None = None

    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser = denoiser

    def compute_epoch_metrics(self, bv2_norms: LayerNorms | None = None) -> dict[str, float]:
        """Return the proven constant for the current weights."""
        return {"lipschitz/guaranteed": bound_denoiser_constant(self._denoiser)}

    def compute_final_metrics(self, inputs: Tensor) -> dict[str, float]:
        """Return the upper and lower bound. Raise `DsnError` if the upper bound exceeds 1."""
        if not (upper := bound_denoiser_constant(self._denoiser)) <= 1:
            raise DsnError(f"The denoiser's proven constant, {upper}, is above 1. Lower train.lr.")
        lower = search_max_slope(self._denoiser, inputs, iteration_count=3)[0]
        return {"lipschitz/upper": upper, "lipschitz/lower": lower}
