"""Rules for dense and convolutional layers, with ℓ2 bounds tighter than Schur's test."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.norms import NORM_ORDERS, compute_operator_norms
from dsn_cli.lipschitz.rules.primitives import FixedLinear, Linear, Shape
from dsn_cli.splines.members import apply_member_linear

MAX_SPECTRUM_ENTRIES = 2**25


class Dense(Linear):
    """`nn.Linear`, applied along the last dimension."""

    def __init__(self, shape: Shape, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__(nn.functional.linear, shape, weight, bias)

    def apply_transpose(self, rows: Tensor, weight: Tensor) -> Tensor:
        return (rows.reshape(-1, *self.output_shape) @ weight).flatten(1)

    def bound_norm(self, norm: str, input_gain: Tensor, output_gain: Tensor) -> float:
        row_count, column_count = self.weight.shape
        output_gain = output_gain.reshape(-1, row_count).amax(0)
        input_gain = input_gain.reshape(-1, column_count).amax(0)
        return float(compute_operator_norms(output_gain[:, None] * self.weight * input_gain, norm))


class BlockDense(Linear):
    """`MemberLinear`: a block-diagonal matrix, whose `members` blocks `weight` stacks."""

    def __init__(self, shape: Shape, weight: Tensor, bias: Tensor, members: int) -> None:
        self.members = members
        super().__init__(lambda x, w: apply_member_linear(x, w, None, members), shape, weight, bias)

    def apply_transpose(self, rows: Tensor, weight: Tensor) -> Tensor:
        blocks = weight.unflatten(0, (self.members, -1))
        return (blocks.mT @ rows.T.unflatten(0, (self.members, -1))).flatten(0, 1).T

    def bound_norm(self, norm: str, input_gain: Tensor, output_gain: Tensor) -> float:
        """Return the largest norm of a block."""
        blocks = self.weight.unflatten(0, (self.members, -1))
        output_gain = output_gain.reshape(self.members, -1, 1)
        input_gain = input_gain.reshape(self.members, 1, -1)
        return float(compute_operator_norms(output_gain * blocks * input_gain, norm).max())


class ColumnGather(Linear):
    """Copies input columns: output i equals input `columns[i]`."""

    def __init__(self, shape: Shape, columns: Tensor) -> None:
        self.columns, one = columns, torch.ones(1, dtype=torch.float64)
        super().__init__(lambda x, weight: x[:, columns] * weight, shape, one)

    def bound_norm(self, norm: str, input_gain: Tensor, output_gain: Tensor) -> float:
        """Return the largest column norm in ℓ1 and ℓ2, since the columns have disjoint supports."""
        if norm == "linf":
            return super().bound_norm(norm, input_gain, output_gain)
        powers = torch.zeros_like(input_gain).index_add_(
            1, self.columns, output_gain ** NORM_ORDERS[norm]
        )
        return float((powers ** (1 / NORM_ORDERS[norm]) * input_gain).max())


class Convolution(Linear):
    """`torch.conv1d`, `conv2d` or `conv3d` on samples of `shape`, with the same arguments."""

    def __init__(
        self,
        shape: Shape,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        # With one dimension missing, torch would interpret the batch dimension as the channels.
        if len(shape) != (axis_count := weight.dim() - 2) + 1:
            raise DsnError(
                f"it expects channels and {axis_count} spatial dimensions, got shape {shape}"
            )
        bias = None if bias is None else bias.reshape(-1, *[1] * axis_count)
        super().__init__(self._convolve, shape, weight, bias)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        convolve = getattr(torch, f"conv{x.dim() - 2}d")
        return convolve(x, weight, None, self.stride, self.padding, self.dilation, self.groups)

    def bound_norm(self, norm: str, input_gain: Tensor, output_gain: Tensor) -> float:
        bound = super().bound_norm(norm, input_gain, output_gain)
        return min(bound, self._bound_l2_norm(input_gain, output_gain)) if norm == "l2" else bound

    def _bound_l2_norm(self, input_gain: Tensor, output_gain: Tensor) -> float:
        return self._compute_circular_norm(input_gain, output_gain, self.output_shape[1:])

    def _compute_circular_norm(
        self,
        input_gain: Tensor,
        output_gain: Tensor,
        spatial_shape: Shape,
        is_periodic: bool = False,
    ) -> float:
        """Return the ℓ2 norm of a circular convolution that contains this one as a submatrix.

        Its period is long enough that no output in `spatial_shape` wraps around, or equals
        `spatial_shape` if `is_periodic`. The result is `inf` if the spectrum is too large or the
        kernel is longer than the period.
        """
        out_channels, in_channels, *kernel_size = self.weight.shape
        output_gain = output_gain.reshape(self.groups, out_channels // self.groups, 1, -1)
        input_gain = input_gain.reshape(self.groups, 1, in_channels, -1)
        weight = self.weight.reshape(self.groups, -1, in_channels, math.prod(kernel_size))
        weight = output_gain.amax(-1, keepdim=True) * weight * input_gain.amax(-1, keepdim=True)
        # Polyphase decomposition: stride s equals stride 1 on s times as many input channels.
        stride = expand_per_axis(self.stride, len(kernel_size))
        dilation = expand_per_axis(self.dilation, len(kernel_size))
        spans = [d * (size - 1) + 1 for d, size in zip(dilation, kernel_size, strict=True)]
        taps = [math.ceil(span / s) for span, s in zip(spans, stride, strict=True)]
        periods = [
            n if is_periodic else n + t - 1 for n, t in zip(spatial_shape, taps, strict=True)
        ]
        entry_count = out_channels * in_channels * math.prod([*periods, *stride])
        if entry_count > MAX_SPECTRUM_ENTRIES or any(map(operator.gt, taps, periods, strict=True)):
            return math.inf
        polyphase_shape = [n for pair in zip(taps, stride, strict=True) for n in pair]
        kernel = weight.new_zeros(*weight.shape[:3], *polyphase_shape)
        flat_kernel = kernel.view(*weight.shape[:3], *map(operator.mul, taps, stride, strict=True))
        tap_slices: Any = [slice(0, span, d) for span, d in zip(spans, dilation, strict=True)]
        flat_kernel[(..., *tap_slices)] = weight.unflatten(3, kernel_size)
        tap_dims = list(range(3, kernel.dim(), 2))
        spectrum = torch.fft.rfftn(kernel, periods, tap_dims)
        blocks = spectrum.movedim(tap_dims, list(range(len(taps)))).flatten(len(taps) + 2)
        return float(compute_operator_norms(blocks, "l2").max())


class TransposedConvolution(Convolution):
    """`torch.conv_transpose1d`, `2d` or `3d`, whose matrix is the transpose of a convolution's."""

    def __init__(
        self,
        shape: Shape,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> None:
        self._options = stride, padding, output_padding, groups, dilation
        super().__init__(shape, weight, bias, stride, padding, dilation, groups)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return getattr(torch, f"conv_transpose{x.dim() - 2}d")(x, weight, None, *self._options)

    def _bound_l2_norm(self, input_gain: Tensor, output_gain: Tensor) -> float:
        return self._compute_circular_norm(output_gain, input_gain, self.shape[1:])


class PaddedConvolution(Convolution):
    """A padding that copies inputs, fused with the convolution that follows it.

    The fused rule has a tighter bound than the product of the two norms.
    """

    def __init__(self, pad: FixedLinear, is_circular: bool, conv: Convolution) -> None:
        self._pad, self._is_circular = pad, is_circular
        options = conv.stride, conv.padding, conv.dilation, conv.groups
        super().__init__(pad.shape, conv.weight, None, *options)
        self.bias = conv.bias

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return super()._convolve(self._pad.function(x), weight)

    def _bound_l2_norm(self, input_gain: Tensor, output_gain: Tensor) -> float:
        input_sizes = torch.tensor(self.shape[1:])
        output_sizes = torch.tensor(self.output_shape[1:])
        stride = torch.tensor(self.stride)
        padding_norm = math.sqrt(self._pad.theorem1_factor)
        bound = super()._bound_l2_norm(input_gain, output_gain) * padding_norm
        fits_period = (
            not (input_sizes % stride).any() and (output_sizes * stride <= input_sizes).all()
        )
        is_unpadded = set(expand_per_axis(self.padding, len(input_sizes))) == {0}
        if not (self._is_circular and fits_period and is_unpadded):
            return bound
        periods = tuple((input_sizes // stride).tolist())
        periodic_norm = self._compute_circular_norm(
            input_gain, output_gain, periods, is_periodic=True
        )
        return min(bound, periodic_norm)


def expand_per_axis(option: Any, axis_count: int) -> list:
    """Return one value per axis for a torch option that is a scalar or a sequence."""
    options = list(option) if isinstance(option, tuple | list) else [option]
    return options * (axis_count // len(options))
