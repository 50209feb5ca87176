"""The `Rule` interface and its basic implementations. `docs/bounds.md` has the proofs.

All tensors are float64 on the CPU, and samples are flattened to shape (batch, entries).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from dsn_cli.splines.paper_form import compute_slope_range

Shape = tuple[int, ...]
Function = Callable[[Tensor], Tensor]


class Rule(ABC):
    """A continuous map from `input_size` to `output_size` entries, with Jacobians J."""

    input_size: int
    output_size: int
    output_shape: Shape

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """Map `x` of shape (batch, input_size) to shape (batch, output_size)."""

    @abstractmethod
    def compute_jvp(self, x: Tensor, dx: Tensor) -> Tensor:
        """Return the Jacobian-vector product J(x)·dx, of shape (batch, output_size)."""

    @abstractmethod
    def propagate_radius(self, radius: Tensor) -> Tensor:
        """Return an elementwise upper bound on |J|·radius that is valid for every J."""

    @abstractmethod
    def backpropagate_interval(self, center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Enclose g·J for every J and every row vector g in the interval `center` ± `radius`.

        Returns:
            The center and the radius of the enclosure, each of shape (batch, input_size).
        """

    def estimate_cost(self) -> int:
        """Estimate the time per sample, in units of one multiplication in a matrix product."""
        return 100 * self.input_size

    def sum_absolute_terms(self) -> tuple[Tensor | float, Tensor | float]:
        """Return Σ|slope| and Σ|constant| for each output, over terms that can cancel in the rule.

        They set the scale of its rounding errors, where `propagate_radius` and the output do not.
        """
        return 0.0, 0.0

    def bound_norm(self, norm: str, input_gain: Tensor, output_gain: Tensor) -> float:
        """Return an upper bound on ‖diag(output_gain)·J·diag(input_gain)‖ for every J.

        The gains are non-negative, with shapes (1, input_size) and (1, output_size). In ℓ2 this
        default implementation uses Schur's test.
        """
        if norm == "l1":
            _, column_sums = self.backpropagate_interval(torch.zeros_like(output_gain), output_gain)
            return float((column_sums * input_gain).max())
        if norm == "linf":
            return float((self.propagate_radius(input_gain) * output_gain).max())
        return math.prod(
            math.sqrt(self.bound_norm(factor_norm, input_gain, output_gain))
            for factor_norm in ("l1", "linf")
        )

    @cached_property
    def theorem1_factor(self) -> float:
        """The factor that the rule contributes to eq. 15 when it is not part of a neuron."""
        return self.bound_norm(
            "l1", *(torch.ones(1, n).double() for n in (self.input_size, self.output_size))
        )


class Linear(Rule):
    """function(x, weight) + bias, where each matrix entry is a weight times a number ≥ 0.

    `shape` is the shape of one input sample.
    """

    def __init__(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        shape: Shape,
        weight: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        self._function, self.shape, self.weight = function, shape, weight
        zero_output = function(weight.new_zeros(1, *shape), weight)
        self.output_shape = tuple(zero_output.shape[1:])
        self.input_size, self.output_size = math.prod(shape), zero_output.numel()
        self.bias = (zero_output if bias is None else zero_output + bias).flatten(1)

    def apply_weight(self, x: Tensor, weight: Tensor) -> Tensor:
        """Apply the linear map with `weight` and without the bias; return (batch, output_size)."""
        return self._function(x.reshape(-1, *self.shape), weight).flatten(1)

    def apply_transpose(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Multiply `rows`, of shape (batch, output_size), by the map's matrix for `weight`."""
        with torch.enable_grad():
            x = rows.new_zeros(len(rows), self.input_size, requires_grad=True)
            return torch.autograd.grad((self.apply_weight(x, weight) * rows).sum(), x)[0]

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_weight(x, self.weight) + self.bias

    def compute_jvp(self, x: Tensor, dx: Tensor) -> Tensor:
        return self.apply_weight(dx, self.weight)

    def propagate_radius(self, radius: Tensor) -> Tensor:
        return self.apply_weight(radius, self.weight.abs())

    def backpropagate_interval(self, center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        input_center = self.apply_transpose(center, self.weight)
        return input_center, self.apply_transpose(radius, self.weight.abs())

    def estimate_cost(self) -> int:
        return super().estimate_cost() + self.output_size * self.weight.shape[1:].numel()


class FixedLinear(Linear):
    """An affine map with constant non-negative coefficients: an average, a copy or a padding."""

    def __init__(self, function: Function, shape: Shape) -> None:
        self.function, one = function, torch.ones(1, dtype=torch.float64)
        offset = function(one.new_zeros(1, *shape))
        super().__init__(lambda x, weight: (function(x) - offset) * weight, shape, one, offset)

    @cached_property
    def theorem1_factor(self) -> float:
        return max(super().theorem1_factor, 1)  # pooling never lowers eq. 15


class Elementwise(Rule):
    """A map with a diagonal Jacobian whose entries lie between `low` and `high`.

    `low`, `high` and `gain`, the largest absolute slope, have shape (input_size,).
    """

    def __init__(self, shape: Shape, low: Tensor, high: Tensor) -> None:
        self.output_shape, self.low, self.high = shape, low, high
        self.gain = torch.maximum(low.abs(), high.abs())
        self.input_size = self.output_size = len(low)

    def propagate_radius(self, radius: Tensor) -> Tensor:
        return radius * self.gain

    def backpropagate_interval(self, center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        # For a slope d, the product lies in center·d ± radius·|d|, extremal at d = low or high.
        centers = center * self.low, center * self.high
        radii = radius * self.low.abs(), radius * self.high.abs()
        upper = torch.maximum(centers[0] + radii[0], centers[1] + radii[1])
        lower = torch.minimum(centers[0] - radii[0], centers[1] - radii[1])
        return (upper + lower) / 2, (upper - lower) / 2


class Affine(Elementwise):
    """(x − shift)·slope + bias: batch normalization, a stored scaling or scalar arithmetic."""

    def __init__(
        self,
        shape: Shape,
        slope: Tensor | float = 1.0,
        shift: Tensor | float = 0.0,
        bias: Tensor | float = 0.0,
    ) -> None:
        self.slope, self.shift, self.bias = (
            torch.as_tensor(coefficient, dtype=torch.float64).expand(1, *shape).flatten()
            for coefficient in (slope, shift, bias)
        )
        super().__init__(shape, self.slope, self.slope)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift) * self.slope + self.bias

    def compute_jvp(self, x: Tensor, dx: Tensor) -> Tensor:
        return dx * self.slope

    def sum_absolute_terms(self) -> tuple[Tensor | float, Tensor | float]:
        return 0.0, (self.shift * self.slope).abs() + self.bias.abs()


class PiecewiseLinear(Elementwise):
    """b1 + b2·x + Σ a_k·ReLU(x − τ_k), with the coefficients of each entry's channel.

    Args:
        channels: the channel index of each entry, in the shape of one sample.
        b1, b2: the offsets and the leftmost slopes, of shape (channel count,).
        a, tau: the knots' amplitudes and positions, of shape (knot slots, channel count).
    """

    def __init__(self, channels: Tensor, b1: Tensor, b2: Tensor, a: Tensor, tau: Tensor) -> None:
        shape, channels = tuple(channels.shape), channels.flatten()
        super().__init__(shape, *(limit[channels] for limit in compute_slope_range(b2, a.T, tau.T)))
        slot_order = (a == 0).argsort(dim=0, stable=True)[: int((a != 0).sum(0).max())]
        self.b1, self.b2, self.a, self.tau = (
            coefficient[..., channels]
            for coefficient in (b1, b2, a.gather(0, slot_order), tau.gather(0, slot_order))
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:  # linearize, since autograd would store one tensor per knot
            return self.forward(x.detach()) + self.compute_slopes(x) * (x - x.detach())
        y = torch.addcmul(self.b1, self.b2, x)
        for a, tau in zip(self.a, self.tau, strict=True):
            y = torch.addcmul(y, a, torch.relu(x - tau))
        return y

    def compute_slopes(self, x: Tensor) -> Tensor:
        """Return the derivative at each entry of `x`; at a knot, the left derivative."""
        slopes = self.b2.expand_as(x)
        for a, tau in zip(self.a, self.tau, strict=True):
            slopes = slopes + a * (x > tau)
        return slopes

    def compute_jvp(self, x: Tensor, dx: Tensor) -> Tensor:
        return dx * self.compute_slopes(x)

    def estimate_cost(self) -> int:
        return super().estimate_cost() * (1 + len(self.a))

    def sum_absolute_terms(self) -> tuple[Tensor | float, Tensor | float]:
        return self.b2.abs() + self.a.abs().sum(0), self.b1.abs() + (self.a * self.tau).abs().sum(0)


class SmoothActivation(Elementwise):
    """An elementwise differentiable `function` whose derivative lies in `slope_range`."""

    def __init__(self, function: Function, shape: Shape, slope_range: tuple[float, float]) -> None:
        self.function = function
        ones = torch.ones(math.prod(shape), dtype=torch.float64)
        super().__init__(shape, *(slope * ones for slope in slope_range))

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x.clone())  # `function` may modify its argument in place

    @torch.enable_grad()
    def compute_jvp(self, x: Tensor, dx: Tensor) -> Tensor:
        x = x if x.requires_grad else x.detach().requires_grad_()
        return dx * torch.autograd.grad(self.forward(x).sum(), x, create_graph=True)[0]


class WindowMaximum(Rule):
    """The maximum over each pooling window.

    Args:
        input_size: the number of input entries.
        windows: input indices, (*output_shape, window size); `input_size` denotes padding.
    """

    def __init__(self, input_size: int, windows: Tensor) -> None:
        self.output_shape, self.windows = tuple(windows.shape[:-1]), windows.flatten(0, -2)
        self.input_size, self.output_size = input_size, len(self.windows)

    def gather_windows(self, x: Tensor, padding_value: float) -> Tensor:
        """Return the entries of `x` in each window, of shape (batch, output_size, window size)."""
        return torch.nn.functional.pad(x, (0, 1), value=padding_value)[:, self.windows]

    def forward(self, x: Tensor) -> Tensor:
        return self.gather_windows(x, -math.inf).amax(2)

    def compute_jvp(self, x: Tensor, dx: Tensor) -> Tensor:
        max_indices = self.gather_windows(x.detach(), -math.inf).argmax(2, keepdim=True)
        return self.gather_windows(dx, 0).gather(2, max_indices)[..., 0]

    def propagate_radius(self, radius: Tensor) -> Tensor:
        return self.gather_windows(radius, 0).amax(2)

    def backpropagate_interval(self, center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        # Each window that contains an input contributes either its gradient or 0.
        endpoints = torch.stack([(center + radius).clamp_min(0), (center - radius).clamp_max(0)])
        totals = endpoints.new_zeros(2, len(center), self.input_size + 1)
        for input_indices in self.windows.T:
            totals.index_add_(2, input_indices, endpoints)
        upper, lower = totals[..., :-1]
        return (upper + lower) / 2, (upper - lower) / 2


class PairSort(Rule):
    """GroupSort with groups of two. Each Jacobian is a permutation that swaps a subset of pairs."""

    def __init__(self, shape: Shape) -> None:
        self.output_shape, indices = shape, torch.arange(math.prod(shape))
        self.input_size = self.output_size = len(indices)
        pair_count = shape[0] // 2 * math.prod(shape[1:])
        self._partner_indices = torch.cat(
            [indices[: 2 * pair_count].roll(pair_count), indices[2 * pair_count :]]
        )
        self._partner_signs = (self._partner_indices - indices).sign()

    def forward(self, x: Tensor) -> Tensor:
        return self.compute_jvp(x, x)

    def compute_jvp(self, x: Tensor, dx: Tensor) -> Tensor:
        return torch.where(
            (x[:, self._partner_indices] - x) * self._partner_signs > 0,
            dx[:, self._partner_indices],
            dx,
        )

    def propagate_radius(self, radius: Tensor) -> Tensor:
        return radius.maximum(radius[:, self._partner_indices])

    def backpropagate_interval(self, center: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        upper = self.propagate_radius(center + radius)
        lower = -self.propagate_radius(radius - center)
        return (upper + lower) / 2, (upper - lower) / 2
