"""Builds the rule for each supported torch module and single-input function."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.layers import convert_to_table, get_feature_axis, get_norm_coefficients
from dsn_cli.graph.trace import Activation, BatchNorm
from dsn_cli.kernels.table import unpack_table
from dsn_cli.lipschitz.rules.primitives import (
    Affine,
    FixedLinear,
    PairSort,
    PiecewiseLinear,
    Rule,
    Shape,
    SmoothActivation,
    WindowMaximum,
)
from dsn_cli.lipschitz.rules.weighted import (
    BlockDense,
    Convolution,
    Dense,
    PaddedConvolution,
    TransposedConvolution,
    expand_per_axis,
)
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.fixed import Absolute, GroupSort
from dsn_cli.splines.members import MemberAverage, MemberLinear

NO_RULE_REASON = "it has no rule (docs/bounds.md lists the supported operations)"
# These modules are leaves, because torch.fx cannot trace their `forward`.
CIRCULAR_PADS = (nn.CircularPad1d, nn.CircularPad2d, nn.CircularPad3d)
# Operations are evaluated on a probe batch of this size, and must preserve it as dimension 0.
PROBE_BATCH_SIZE = 3
# Each output of these operations is a sum of inputs with constant non-negative coefficients.
_FIXED_LINEAR_OPERATIONS = {
    *(f"{prefix}avg_pool{n}d" for prefix in ("", "adaptive_") for n in (1, 2, 3)),
    *("mean", "sum", "pad", "interpolate", "pixel_shuffle", "pixel_unshuffle"),
    *("getitem", "index_select", "repeat_interleave", "permute", "transpose", "movedim", "clone"),
}
# The minimum and maximum slope, rounded outward. GELU's range also covers its tanh approximation.
_SMOOTH_SLOPE_RANGES = {
    "tanh": (0, 1),
    "sigmoid": (0, 0.25),
    "silu": (-0.0999, 1.0999),
    "gelu": (-0.129, 1.129),
}
_WEIGHTED_RULE_TYPES: dict[str, Any] = {
    "linear": Dense,
    "conv": Convolution,
    "conv_transpose": TransposedConvolution,
}


def to_double(tensor: Tensor) -> Tensor:
    """Return a detached float64 CPU copy of `tensor`. Raise `DsnError` if it is not finite."""
    if not tensor.isfinite().all():
        raise DsnError("its weights are not finite")
    return tensor.detach().cpu().to(torch.float64, copy=True)


def create_probe(shape: Shape) -> Tensor:
    """Return a reproducible random float64 batch of shape (PROBE_BATCH_SIZE, *shape)."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(PROBE_BATCH_SIZE, *shape, generator=generator, dtype=torch.float64)


def get_sample_shape(probe_output: Tensor) -> Shape:
    """Return the shape of one sample of an operation's output for a `create_probe` batch.

    Raises:
        DsnError: if the operation changed the batch size or the dtype.
    """
    if probe_output.shape[:1] != (PROBE_BATCH_SIZE,) or probe_output.dtype != torch.float64:
        raise DsnError("it mixes the samples of a batch or changes their dtype")
    return tuple(probe_output.shape[1:])


@dataclass(frozen=True)
class Call:
    """A torch function, named `op_name`, with all arguments bound except the first."""

    op_name: str
    function: Any
    args: Any
    kwargs: Any

    def __call__(self, x: Tensor) -> Any:
        return self.function(x, *self.args, **self.kwargs)

    def is_view(self, shape: Shape) -> bool:
        """Return whether the output shares memory with an input whose samples have `shape`."""
        if self.op_name not in _FIXED_LINEAR_OPERATIONS:
            return False
        x = create_probe(shape)
        return self(x).untyped_storage().data_ptr() == x.data_ptr()


def build_call_rule(call: Call, shape: Shape) -> Rule:
    """Return the rule for `call` on samples of `shape`. Raise `DsnError` if it has none."""
    args, kwargs = fx.node.map_aggregate((call.args, call.kwargs), convert_argument)
    call, base_name = replace(call, args=args, kwargs=kwargs), call.op_name.rstrip("123d")
    if call.op_name in _FIXED_LINEAR_OPERATIONS:
        return _build_fixed_linear_rule(call, shape)
    if call.op_name in _SMOOTH_SLOPE_RANGES:
        return SmoothActivation(call, shape, _SMOOTH_SLOPE_RANGES[call.op_name])
    if call.op_name == "abs" and not kwargs:
        return build_module_rule(Absolute(), shape)
    if base_name == "max_pool":
        return _build_max_pool_rule(call, shape, *args, **kwargs)
    if base_name in _WEIGHTED_RULE_TYPES:
        return _WEIGHTED_RULE_TYPES[base_name](shape, *args, **kwargs)
    raise DsnError(NO_RULE_REASON)


def fuse_padding(rule: Rule, previous_rule: Any) -> Rule | None:
    """Return a fused rule if `rule` is a convolution and `previous_rule` a non-constant padding."""
    pad = getattr(previous_rule, "function", None)
    if type(rule) is Convolution and isinstance(pad, Call) and pad.op_name == "pad":
        mode, is_spatial = pad.kwargs.get("mode"), len(pad.args[0]) < 2 * len(rule.shape)
        if (
            mode not in (None, "constant")
            and is_spatial
            and previous_rule.output_shape == rule.shape
        ):
            return PaddedConvolution(previous_rule, mode == "circular", rule)
    return None


def build_concatenation_rules(shapes: list[Shape], dim: int) -> list[Rule]:
    """Return for each operand of `torch.cat` the rule that zero-pads it to the output shape.

    `shapes` exclude the batch dimension, and `dim` counts it.
    """
    output_shape = get_sample_shape(torch.cat([create_probe(shape) for shape in shapes], dim))
    axis, start = range(len(output_shape) + 1)[dim] - 1, 0
    rules: list[Rule] = []
    for shape in shapes:
        pad_widths = [0, 0] * (len(output_shape) - axis - 1) + [
            start,
            output_shape[axis] - start - shape[axis],
        ]
        rules.append(FixedLinear(Call("pad", nn.functional.pad, (pad_widths,), {}), shape))
        start += shape[axis]
    return rules


def convert_argument(arg: Any) -> Any:
    """Return a tensor on the CPU, in float64 if it is floating-point, and other values as is."""
    if not isinstance(arg, Tensor):
        return arg
    return to_double(arg) if arg.is_floating_point() else arg.cpu()


def build_module_rule(module: Any, shape: Shape) -> Rule:
    """Return the rule for a leaf `module` on samples of `shape`, or raise `DsnError`."""
    if isinstance(module, CIRCULAR_PADS):
        pad = Call("pad", nn.functional.pad, (module.padding,), {"mode": "circular"})
        return _build_fixed_linear_rule(pad, shape)
    if isinstance(module, GroupSort):
        return PairSort(shape)
    if isinstance(module, MemberLinear):
        return BlockDense(shape, to_double(module.weight), to_double(module.bias), module.members)
    if isinstance(module, MemberAverage):
        return Dense(shape, module.compute_matrix())
    if not isinstance(module, Activation | ColumnSplines | BatchNorm):
        raise DsnError(NO_RULE_REASON)
    axis = range(len(shape) + 1)[get_feature_axis(module)] - 1
    channel_count, reference = shape[axis], torch.empty(0, dtype=torch.float64)
    if axis < 0 or getattr(module, "num_features", channel_count) != channel_count:
        raise DsnError(f"it expects {module.num_features} channels, got shape {shape}")
    channels = torch.arange(channel_count).view(-1, *[1] * (len(shape) - axis - 1)).expand(shape)
    if not isinstance(module, BatchNorm):
        table, live = convert_to_table(copy.deepcopy(module).cpu(), channel_count, reference)
        return PiecewiseLinear(channels, *unpack_table(to_double(table), live))
    if module.running_var is None or module.running_mean is None:
        raise DsnError("it depends on batch statistics; set track_running_stats=True")
    norm = get_norm_coefficients(module)
    mean, variance = to_double(norm.mean), to_double(norm.variance)
    weight = 1 if norm.weight is None else to_double(norm.weight)
    bias = torch.zeros_like(mean) if norm.bias is None else to_double(norm.bias)
    coefficients = to_double(weight * (variance + norm.eps).rsqrt()), mean, bias
    return Affine(shape, *(coefficient[channels] for coefficient in coefficients))


def _build_fixed_linear_rule(call: Call, shape: Shape) -> Rule:
    index = call.args[0] if call.op_name == "getitem" else (...,)
    batch_index = index[0] if isinstance(index, tuple) else index
    x, rule = create_probe(shape), FixedLinear(call, shape)
    get_sample_shape(y := call(x))
    if batch_index not in (..., slice(None)) or not call(x[1:2]).allclose(y[1:2]):
        raise DsnError("it mixes the samples of a batch")
    has_negative_coefficients = call.kwargs.get("mode") in ("bicubic", "lanczos")
    if has_negative_coefficients or not (rule.apply_weight(x, rule.weight) >= 0).all():
        raise DsnError("there is no rule for negative coefficients or infinite values")
    return rule


def _build_max_pool_rule(
    call: Call,
    shape: Shape,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
    **__: Any,
) -> Rule:
    """Enumerate the input indices of each window; the parameters follow `max_pool2d`."""
    axis_count, output_shape = int(call.op_name[-2]), get_sample_shape(call(create_probe(shape)))
    options = kernel_size, stride or kernel_size, padding, dilation
    axis_options = zip(*(expand_per_axis(option, axis_count) for option in options), strict=True)
    padding_index = math.prod(shape)
    windows = torch.arange(padding_index).reshape(shape)
    for axis, (axis_kernel_size, axis_stride, axis_padding, axis_dilation) in enumerate(
        axis_options, len(shape) - axis_count
    ):
        starts = torch.arange(output_shape[axis]) * axis_stride - axis_padding
        positions = starts[:, None] + torch.arange(axis_kernel_size) * axis_dilation
        positions[(positions < 0) | (positions >= shape[axis])] = shape[axis]
        padded = nn.functional.pad(windows.movedim(axis, -1), (0, 1), value=padding_index)
        windows = padded[..., positions].movedim(-2, axis)
    return WindowMaximum(padding_index, windows.flatten(len(shape)))
