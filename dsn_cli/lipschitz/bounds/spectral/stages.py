"""Expresses a network's Jacobians as shift-invariant stages on a periodic grid."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsn_cli.lipschitz.norms import MethodNotApplicable
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.primitives import (
    Elementwise,
    FixedLinear,
    Linear,
    Rule,
    Shape,
    WindowMaximum,
)
from dsn_cli.lipschitz.rules.weighted import Convolution, expand_per_axis

MAX_DENSE_OUTPUTS, MAX_DENSE_ENTRIES = 2048, 2**24


class Stage(NamedTuple):
    """Computes the value `target` from the values `sources`. Value IDs are step indices."""

    method_name: str  # the method of `Ellipsoid` to call
    target: int
    sources: tuple[int, ...]
    arguments: tuple[Any, ...] = ()


class Filter(NamedTuple):
    """The kernel of a convolution or of a window mean, with one stride for all axes."""

    weight: Tensor  # (outputs, inputs, *taps)
    offsets: list[Tensor]  # the taps' positions along each axis
    stride: int


@dataclass(frozen=True)
class _Layout:
    """The arrangement of a value on the grid."""

    shape: Shape  # (channels, *positions), or (channels,) after a dense layer
    spacing: int = 1  # the distance between adjacent positions, in input positions
    is_masked: bool = True  # whether the value is 0 on the grid outside `shape`


class StagePlan:
    """The stages of `graph`. The constructor raises `MethodNotApplicable` if it is unsupported.

    Attributes:
        stages: in execution order.
        channels: the number of input channels.
        periods: the grid size per axis, large enough that no convolution wraps around into data.
    """

    def __init__(self, graph: Graph) -> None:
        first_convolution = next((s.rule for s in graph.steps if type(s.rule) is Convolution), None)
        if (
            not isinstance(first_convolution, Convolution)
            or first_convolution.input_size != graph.input_size
        ):
            raise MethodNotApplicable
        self.channels = first_convolution.shape[0]
        self._min_periods = list(first_convolution.shape[1:])
        self.stages: list[Stage] = []
        self._layouts = {0: _Layout(first_convolution.shape)}
        self._consumer_counts = consumer_counts = graph.count_consumers()
        deferred_slopes = dict[int, Tensor]()
        consumer_rules = {source: step.rule for step in graph.steps for source in step.sources}
        for index, step in enumerate(graph.steps[1:], 1):
            source, rule = step.sources[0], step.rule
            layout, slopes = self._layouts[source], deferred_slopes.pop(source, None)
            if isinstance(rule, Elementwise):
                slopes = _compose_slope_ranges(slopes, rule, layout.shape[0])
                self._add_stage("apply_sum", index, step.sources, layout)
            elif rule is not None:
                self._add_rule(rule, index, source)
            else:
                second_layout = self._layouts[step.sources[1]]
                if (second_layout.shape, second_layout.spacing) != (layout.shape, layout.spacing):
                    raise MethodNotApplicable
                self._add_stage(
                    "apply_sum",
                    index,
                    step.sources,
                    layout if second_layout.is_masked else second_layout,
                )
            # Slopes commute with max pooling, so defer them and apply them once per window.
            can_defer = consumer_counts[index] == 1 and isinstance(
                consumer_rules[index], Elementwise | WindowMaximum
            )
            if slopes is not None and can_defer:
                deferred_slopes[index] = slopes
            elif slopes is not None:
                self._add_slopes(index, slopes)
        if len(self._layouts[len(graph.steps) - 1].shape) > 1:
            raise MethodNotApplicable
        common_spacing = math.lcm(*(layout.spacing for layout in self._layouts.values()))
        self.periods = [
            math.ceil(min_period / common_spacing) * common_spacing
            for min_period in self._min_periods
        ]

    def _add_stage(
        self, method_name: str, target: int, sources: tuple, layout: _Layout, *arguments: Any
    ) -> None:
        self.stages.append(Stage(method_name, target, sources, arguments))
        self._layouts[target] = layout

    def _add_slopes(self, index: int, slopes: Tensor) -> None:
        """Add an activation stage. A slope range that includes 0 also models the zero padding."""
        layout, (low, high) = self._layouts[index], slopes
        if len(layout.shape) > 1 and not low.equal(high):
            low, high, layout = low.clamp_max(0), high.clamp_min(0), replace(layout, is_masked=True)
        self._add_stage("apply_slopes", index, (index,), layout, (high + low) / 2, (high - low) / 2)

    def _add_rule(self, rule: Rule, index: int, source: int) -> None:
        layout = self._layouts[source]
        is_grid = len(rule.output_shape) == len(layout.shape) > 1
        if isinstance(rule, Linear) and not (is_grid and rule.output_size > rule.output_shape[0]):
            if (
                rule.output_size > MAX_DENSE_OUTPUTS
                or rule.output_size * rule.input_size > MAX_DENSE_ENTRIES
            ):
                raise MethodNotApplicable
            # A dense layer discards the grid, so no other step can read the same feature map.
            if len(layout.shape) > 1 and self._consumer_counts[source] > 1:
                raise MethodNotApplicable
            rows = rule.apply_transpose(
                torch.eye(rule.output_size, dtype=torch.float64), rule.weight
            )
            flat_layout = _Layout((rule.output_size,))
            return self._add_stage(
                "apply_dense", index, (source,), flat_layout, rows.reshape(-1, *layout.shape)
            )
        if not is_grid or getattr(rule, "shape", layout.shape) != layout.shape:
            raise MethodNotApplicable
        kernel = (
            _build_convolution_filter(rule)
            if type(rule) is Convolution
            else _build_pooling_filter(rule, layout.shape)
        )
        axes = zip(layout.shape[1:], rule.output_shape[1:], kernel.offsets, strict=True)
        for axis, (size, output_length, offsets) in enumerate(axes):
            left_padding = -int(offsets[0])
            last_position = kernel.stride * (output_length - 1) + int(offsets[-1])
            required_length = max(
                size + left_padding, last_position + 1, kernel.stride * output_length
            )
            self._min_periods[axis] = max(self._min_periods[axis], required_length * layout.spacing)
            if (left_padding or last_position >= size) and not self._layouts[source].is_masked:
                self._add_slopes(
                    source, torch.arange(2.0).double()[:, None].expand(2, layout.shape[0])
                )
        output_layout = _Layout(rule.output_shape, layout.spacing * kernel.stride, is_masked=False)
        method_name = "apply_max_pool" if isinstance(rule, WindowMaximum) else "apply_convolution"
        return self._add_stage(method_name, index, (source,), output_layout, kernel, layout.spacing)


def _compose_slope_ranges(slopes: Tensor | None, rule: Elementwise, channel_count: int) -> Tensor:
    """Return each channel's slope range, (2, channel_count), times the preceding `slopes`."""
    endpoints = torch.cat(
        [rule.low.reshape(channel_count, -1), rule.high.reshape(channel_count, -1)], 1
    )
    if slopes is not None:
        endpoints = torch.cat([endpoints * endpoint[:, None] for endpoint in slopes], 1)
    return torch.stack([endpoints.amin(1), endpoints.amax(1)])


def _build_convolution_filter(rule: Any) -> Filter:
    kernel_size = rule.weight.shape[2:]
    strides = expand_per_axis(rule.stride, len(kernel_size))
    dilations = expand_per_axis(rule.dilation, len(kernel_size))
    if rule.groups > 1 or len(set(strides)) > 1:
        raise MethodNotApplicable
    offsets = []
    for size, dilation, padding in zip(
        kernel_size, dilations, expand_per_axis(rule.padding, len(kernel_size)), strict=True
    ):
        left_padding = {"same": dilation * (size - 1) // 2, "valid": 0}.get(padding, padding)
        offsets.append(torch.arange(size) * dilation - left_padding)
    return Filter(rule.weight, offsets, strides[0])


def _build_pooling_filter(rule: Rule, shape: Shape) -> Filter:
    """Return the window mean filter if `rule` subsamples or pools over non-overlapping windows."""
    axis_count, ratio = len(shape) - 1, shape[1] / rule.output_shape[1]
    x = torch.rand(4, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for stride in {max(math.floor(ratio), 1), math.ceil(ratio)}:
        for size in (stride, 1) if isinstance(rule, FixedLinear) else (stride,):
            windows = torch.arange(rule.input_size).view(shape)
            for axis in range(1, axis_count + 1) if size <= min(shape[1:]) else ():
                windows = windows.unfold(axis, size, stride)
            if windows.shape != (*rule.output_shape, *[size] * axis_count):
                continue
            windows = windows.reshape(rule.output_size, -1)
            if isinstance(rule, FixedLinear):
                means = x.flatten(1)[:, windows].mean(2)
                is_equivalent = rule.apply_weight(x, rule.weight).allclose(means, 1e-14, 0)
            else:
                is_equivalent = isinstance(rule, WindowMaximum) and windows.sort().values.equal(
                    rule.windows.sort().values
                )
            if is_equivalent:
                identity = torch.eye(shape[0], dtype=torch.float64)[(..., *[None] * axis_count)]
                weight = identity.expand(-1, -1, *[size] * axis_count) / size**axis_count
                return Filter(weight, [torch.arange(size)] * axis_count, stride)
    raise MethodNotApplicable
