"""Input splines: a first layer that applies separate splines to each input column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dsn_cli.kernels.op import load_feature_major_kernels, supports_feature_major_kernels
from dsn_cli.kernels.table import build_table

_MAX_BREAKPOINT = 1e12  # keeps the squared gradients finite in float32
_MAX_DENSE_SEGMENTS = 64  # the torch form stores a value for each row and segment


class Segments(nn.Module):
    """Splines with fixed breakpoints, parameterized by their segment slopes.

    Each spline is 0 at 0 and constant outside its breakpoints. It has a knot at each breakpoint
    where the adjacent slopes differ. Unlike a sum of ReLU terms, this form loses no precision on
    inputs of large magnitude.

    Args:
        columns: the indices of the F input columns.
        segments: K, the number of segments per spline.
        copies: the number of splines per input column and member.
        members: the number of ensemble members.

    Attributes:
        places: (F, 1 + K), the breakpoints in ascending order. A column with fewer breakpoints
            repeats its last one.
        slopes: (F, K, members·copies), the learned slopes. Those of one member are adjacent.
        steepest: (F, 1, 1), the maximum absolute slopes, which `SplineOptimizer` enforces; or None.
    """

    columns: Tensor
    places: Tensor
    members: int = 1  # the default for older pickles

    def __init__(
        self, columns: Sequence[int], segments: int, copies: int, members: int = 1
    ) -> None:
        super().__init__()
        self.members = members
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.register_buffer("places", torch.zeros(len(columns), segments + 1))
        self.slopes = nn.Parameter(torch.zeros(len(columns), segments, members * copies))
        self.steepest: Tensor | None = None

    @property
    def copies(self) -> int:
        """The number of splines per input column and member."""
        return self.slopes.shape[2] // self.members

    def clip_slopes(self) -> None:
        """Clip the slopes to ±`steepest` in place, if it is set."""
        if self.steepest is not None:
            self.slopes.data.clamp_(-self.steepest, self.steepest)

    def compute_covered_lengths(self, x: Tensor) -> Tensor:
        """Return the signed length of each segment's overlap with the interval from 0 to `x`.

        `x` has shape (F, samples), and the result has shape (F, samples, K).
        """
        low, high = (
            endpoints.to(x.dtype)[:, None]
            for endpoints in (self.places[:, :-1], self.places[:, 1:])
        )
        return x[:, :, None].clamp(low, high) - low.clamp_min(0).minimum(high)

    def forward(self, x: Tensor) -> Tensor:
        lengths = self.compute_covered_lengths(x.T.index_select(0, self.columns))
        return torch.bmm(lengths, self.slopes).transpose(0, 1).flatten(1)

    def to_table(self, slot_count: int, dtype: torch.dtype) -> Tensor:
        """Return the equivalent coefficient table, (2 + 2·slot_count, F·members·copies)."""
        slopes, breakpoints = self.slopes.to(dtype), self.places.to(dtype)
        b1 = torch.bmm(self.compute_covered_lengths(breakpoints[:, :1]), slopes).flatten()
        padding = slot_count - breakpoints.shape[1]
        a = nn.functional.pad(slopes, (0, 0, 1, 1 + padding)).diff(dim=1).transpose(0, 1).flatten(1)
        tau = nn.functional.pad(breakpoints, (0, padding)).T.repeat_interleave(slopes.shape[2], 1)
        return build_table(b1, torch.zeros_like(b1), a, tau)

    @torch.no_grad()
    def initialize_from_data(self, inputs: Tensor) -> None:
        """Set the breakpoints to quantiles of `inputs`, (samples, inputs), and set the slopes.

        The splines of a column start as sinusoids of the rank, from the rank itself upward in
        frequency. If there are several, the last is linear in the value instead.
        """
        frequencies = torch.arange(self.copies).repeat(self.members)
        for breakpoints, slopes, column in zip(self.places, self.slopes, self.columns, strict=True):
            values = inputs[:, column].clamp(-_MAX_BREAKPOINT, _MAX_BREAKPOINT)
            quantiles = torch.from_numpy(_select_quantiles(values.numpy(), len(breakpoints)))
            breakpoints[:], segment_count = quantiles[-1], len(quantiles) - 1
            breakpoints[: segment_count + 1] = quantiles
            if segment_count:
                ranks = (torch.arange(segment_count)[:, None] + 0.5) / segment_count
                increments = (
                    (torch.pi * ranks * frequencies).cos() * 4 / (segment_count * (2 + frequencies))
                )
                slopes[:segment_count] = increments / quantiles.diff()[:, None].clamp_min(1e-6)
                if self.copies > 1 or segment_count == 1:
                    # The range limits the slope of a heavy-tailed column.
                    spread = values.double().std().clamp_min((quantiles[-1] - quantiles[0]) / 10)
                    linear_slope = 0.5 / spread.clamp_min(0.5)
                    slopes[:segment_count, self.copies - 1 :: self.copies] = linear_slope


def _select_quantiles(values: NDArray, max_count: int) -> NDArray:
    """Return up to `max_count` distinct quantiles of `values`, in ascending order.

    A repeated value is weighted as at most one quantile interval.
    """
    unique_values, counts = np.unique(values, return_counts=True)
    if len(unique_values) <= max_count:
        return unique_values
    counts = counts.clip(max=len(values) / max_count)
    ranks = counts.cumsum() - counts / 2
    indices = np.interp(np.linspace(ranks[0], ranks[-1], max_count), ranks, np.arange(len(ranks)))
    return np.unique(unique_values[indices.round().astype(int)])


class ColumnSplines(nn.Module):
    """A layer in which each neuron reads one input: w = e_j in the paper form.

    The neurons of one member are adjacent, and those of its numeric inputs come first. A
    categorical input is 0 or 1, so its splines have one segment.

    Args:
        is_number: whether each input is numeric.
        segments: the number of segments in each spline of a numeric input.
        copies: the number of splines per numeric input and member.
        members: the number of ensemble members, which share the breakpoints but not the slopes.
        categorical_copies: the number of splines per categorical input and member.

    Attributes:
        parts: one `Segments` for the numeric inputs and one for the categorical inputs, if present.
        num_features: the number of neurons of all members.
    """

    members: int = 1  # the default for older pickles

    def __init__(
        self,
        is_number: Sequence[bool],
        segments: int,
        copies: int,
        members: int = 1,
        categorical_copies: int = 1,
    ) -> None:
        super().__init__()
        self.members = members
        numeric_columns = [column for column, flag in enumerate(is_number) if flag]
        categorical_columns = [column for column, flag in enumerate(is_number) if not flag]
        part_arguments = (
            (numeric_columns, segments, copies),
            (categorical_columns, 1, categorical_copies),
        )
        self.parts = nn.ModuleList(Segments(*args, members) for args in part_arguments if args[0])
        self.num_features = len(self.get_input_indices())

    def get_parts(self) -> list[Segments]:
        """Return `parts` as a typed list."""
        return list(self.parts)  # type: ignore[arg-type]

    def get_input_indices(self) -> Tensor:
        """Return the index of each neuron's input, with shape (num_features,)."""
        indices = [part.columns.repeat_interleave(part.copies) for part in self.get_parts()]
        return torch.cat(indices).repeat(self.members)

    def to_table(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the equivalent `table` and `live` arguments of the spline op."""
        slot_count = max(part.places.shape[1] for part in self.get_parts())
        table = self._concatenate([part.to_table(slot_count, dtype) for part in self.get_parts()])
        return table, torch.full_like(table[0], slot_count, dtype=torch.int32)

    def forward(self, x: Tensor) -> Tensor:
        is_large = self.members > 1 or self.get_parts()[0].slopes.shape[1] > _MAX_DENSE_SEGMENTS
        if is_large and supports_feature_major_kernels(x) and not x.requires_grad:
            slopes = [part.slopes for part in self.get_parts()]
            if slopes[0].dtype is x.dtype:
                return _FusedColumnSplines.apply(self, x, *slopes)
        return self.evaluate_with_torch(x)

    def evaluate_with_torch(self, x: Tensor) -> Tensor:
        """Return the outputs, computed with differentiable torch operations on any device."""
        return self._concatenate([part(x) for part in self.parts])

    def _concatenate(self, part_values: list[Tensor]) -> Tensor:
        """Join each part's (rows, F·members·copies) into (rows, num_features), in neuron order."""
        blocks = [
            values.unflatten(1, (-1, self.members, part.copies)).transpose(1, 2).flatten(2)
            for part, values in zip(self.get_parts(), part_values, strict=True)
        ]
        return torch.cat(blocks, 2).flatten(1)

    def limit_gain(self, gain: float | Tensor, order: float) -> None:
        """Restrict the slopes so that ‖f(x) − f(y)‖ ≤ ‖gain·(x − y)‖ in the ℓ`order` norm.

        `gain` is a scalar or has shape (inputs,). The splines of one input share its gain equally.
        In an ensemble, f is each member's part of the layer.
        """
        input_count = sum(len(part.columns) for part in self.get_parts())
        gains = torch.as_tensor(gain, dtype=torch.float64).expand(input_count)
        for part in self.get_parts():
            limits = gains * part.copies ** (-1 / order)
            part.steepest = limits.to(part.slopes)[part.columns, None, None]
        self.clip_slopes()

    def clip_slopes(self) -> None:
        """Clip the slopes to the limits that `limit_gain` set."""
        for part in self.get_parts():
            part.clip_slopes()


class _FusedColumnSplines(torch.autograd.Function):
    """`ColumnSplines` on the CPU, with a feature-major output and no gradient of the input."""

    @staticmethod
    def forward(ctx: Any, layer: ColumnSplines, x: Tensor, *slopes: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x, *slopes)
        ctx.grids = [(part.columns, part.places) for part in layer.get_parts()]
        y = x.new_empty_strided((len(x), layer.num_features), (1, len(x)))
        _FusedColumnSplines._run_kernel(ctx, x, slopes, y, is_backward=False)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *slopes = ctx.saved_tensors
        if torch.is_grad_enabled():  # second derivatives need a differentiable backward pass
            y = ctx.layer.evaluate_with_torch(x)
            return None, None, *torch.autograd.grad(y, slopes, grad, create_graph=True)
        grads = [torch.empty_like(part_slopes) for part_slopes in slopes]
        _FusedColumnSplines._run_kernel(ctx, x, grads, grad, is_backward=True)
        return None, None, *grads

    @staticmethod
    def _run_kernel(
        ctx: Any, x: Tensor, slopes: Sequence[Tensor], y: Tensor, is_backward: bool
    ) -> None:
        parts = [(*grid, tensor) for grid, tensor in zip(ctx.grids, slopes, strict=True)]
        values = y.T.contiguous().view(ctx.layer.members, -1, len(x))
        load_feature_major_kernels().apply_segments(x, parts, values, is_backward)
