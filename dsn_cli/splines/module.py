"""`Spline`: a learned piecewise-linear activation for each channel."""

from collections.abc import Sequence, Sized
from typing import Any, Self

import torch
from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.kernels.op import apply_spline
from dsn_cli.kernels.table import build_table, unpack_table
from dsn_cli.splines import ddp_wrappers  # noqa: F401 (registers a hook)

# The slopes to the left and to the right of 0.
INITIAL_SLOPES = {
    "relu": (0.0, 1.0),
    "leaky_relu": (0.01, 1.0),
    "abs": (-1.0, 1.0),
    "identity": (1.0, 1.0),
}


class Spline(nn.Module):
    """Applies ρ(u) = b1 + b2·u + Σ a_k·ReLU(u − τ_k) (eq. 18), with one ρ per feature.

    Each neuron uses its first `live` slots, so knot moves change values and never shapes. A knot is
    *active* if its amplitude a_k is not exactly zero.

    Args:
        num_features: the size of the input along `dim`.
        max_knots: the number of knot slots per feature.
        init: the initial function: "relu", "leaky_relu", "abs" or "identity".
        dim: the feature dimension: 1 for (batch, channels, …), −1 for (batch, tokens, features).
        slopes: limits (low, high) on every slope, which `SplineOptimizer` and `KnotMover` enforce.

    Attributes:
        table: (2 + 2·max_knots, num_features), the only parameter, with the rows b1, b2, a…, τ….
        live: (num_features,), the number of slots that each neuron uses.

    Raises:
        DsnError: if an argument is invalid, or an input has the wrong shape or dtype.

    Example:
        >>> monotone = Spline(64, dim=-1, slopes=(0, math.inf))
    """

    live: Tensor
    # Defaults for older pickles, which lack these attributes.
    dim: int = 1
    slopes: tuple[float, float] | None = None

    def __init__(
        self,
        num_features: int,
        max_knots: int = 8,
        init: str = "relu",
        *,
        dim: int = 1,
        slopes: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        if init not in INITIAL_SLOPES:
            raise DsnError(f"Unknown init {init!r}. Choose from {', '.join(INITIAL_SLOPES)}.")
        if num_features < 1:
            raise DsnError(f"num_features must be at least 1, got {num_features}.")
        if max_knots < 1:
            raise DsnError(f"max_knots must be at least 1, got {max_knots}.")
        if dim == 0:
            raise DsnError("dim must be the feature dimension, got 0, the batch dimension.")
        if slopes is not None:
            if not (isinstance(slopes, Sized) and len(slopes) == 2 and slopes[0] < slopes[1]):
                raise DsnError(f"slopes must be (low, high) with low < high, got {slopes}.")
            self.slopes = float(slopes[0]), float(slopes[1])
        self.num_features, self.max_knots, self.dim = num_features, max_knots, dim
        left_slope, right_slope = INITIAL_SLOPES[init]
        # Slot 0 is the knot at 0. The other slots have zero amplitude and alternate in sign of τ.
        slot = torch.arange(max_knots)
        tau = (slot + 1) // 2 * (1 - 2 * (slot % 2)) * 4 / max_knots
        column = build_table(
            torch.tensor(0.0),
            torch.tensor(left_slope),
            (right_slope - left_slope) * (slot == 0),
            tau,
        )
        self.table = nn.Parameter(column[:, None].repeat(1, num_features))
        self.register_buffer("live", torch.full((num_features,), max_knots, dtype=torch.int32))
        self.clip_slopes()

    @classmethod
    def from_coefficients(cls, b1: Any, b2: Any, a: Any, tau: Any, **options: Any) -> Self:
        """Create a spline with C features and K knots from its coefficients.

        Args:
            b1: (C,), the offsets.
            b2: (C,), the slopes to the left of all knots.
            a: (C, K), the knot amplitudes.
            tau: (C, K), the knot positions.
            **options: `dim` and `slopes`. Slopes outside the limits are clipped.

        Raises:
            DsnError: if the shapes are inconsistent.
        """
        b1, b2, a, tau = (torch.as_tensor(values).detach() for values in (b1, b2, a, tau))
        if a.dim() != 2 or tau.shape != a.shape or not b1.shape == b2.shape == a.shape[:1]:
            shapes = ", ".join(str(tuple(values.shape)) for values in (b1, b2, a, tau))
            raise DsnError(
                f"b1, b2, a and tau must have shapes (C,), (C,), (C, K), (C, K), got {shapes}."
            )
        feature_count, knot_count = a.shape
        if not knot_count:
            a = tau = a.new_zeros(feature_count, 1)
        table = build_table(b1, b2, a.T, tau.T).contiguous()
        module = cls(feature_count, max(knot_count, 1), **options)
        module.table = nn.Parameter(table if table.is_floating_point() else table.float())
        module.live.fill_(knot_count)
        module.to(table.device).clip_slopes()
        return module

    def coefficients(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return b1, b2, a and τ in the shapes of `from_coefficients`; a = 0 in unused slots."""
        b1, b2, a, tau = unpack_table(self.table, self.live)
        return b1, b2, a.T, tau.T

    def limit_gain(self, gain: float, order: float) -> None:
        """Restrict the slopes to [−gain, gain], which bounds the gain in every ℓ`order` norm."""
        low, high = self.slopes or (-gain, gain)
        self.slopes = max(low, -gain), min(high, gain)
        self.clip_slopes()

    def clip_slopes(self) -> None:
        """Clip the slopes to their limits in place. Call it after a torch optimizer's step."""
        if self.slopes is not None and not self.table.is_meta:
            from dsn_cli.kernels.slopes import clip_slopes  # deferred: imports Numba

            clip_slopes(self.table, self.live, self.slopes)

    def forward(self, x: Tensor) -> Tensor:
        dim, width = self.dim, self.num_features
        if not (-x.dim() <= dim < x.dim() and x.shape[dim] == width and x.is_floating_point()):
            expected_shape = (
                f"of shape (batch, {width}, …)" if dim == 1 else f"of size {width} along dim={dim}"
            )
            raise DsnError(
                f"Spline expects a floating-point input {expected_shape}, "
                f"got {x.dtype} of shape {tuple(x.shape)}."
            )
        if dim == 1:
            return apply_spline(x, self.table, self.live)
        x = x.movedim(dim, -1)
        return apply_spline(x.reshape(-1, width), self.table, self.live).view_as(x).movedim(-1, dim)

    def extra_repr(self) -> str:
        dim_text = "" if self.dim == 1 else f", dim={self.dim}"
        slopes_text = "" if self.slopes is None else f", slopes={self.slopes}"
        return f"{self.num_features}, max_knots={self.max_knots}{dim_text}{slopes_text}"
