"""Verifies rules against the torch operations that they represent, in float64 on the CPU.

Each operation gets independent random inputs, so no error accumulates with depth. A zero weight,
an inactive neuron or a large offset elsewhere in the model cannot mask a wrong rule.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from dsn_cli.errors import DsnError
from dsn_cli.graph.affine import compute_layer_affine
from dsn_cli.graph.layers import Layer, Source
from dsn_cli.lipschitz.rules.graph import Step
from dsn_cli.lipschitz.rules.operations import PROBE_BATCH_SIZE, to_double
from dsn_cli.lipschitz.rules.primitives import Affine
from dsn_cli.networks.network import Network
from dsn_cli.splines.module import Spline

_RELATIVE_TOLERANCE = 1e-10  # relative to the sum of the absolute terms of a result
_ABSOLUTE_TOLERANCE = 1e-290
# The entries of successive samples have scales from 10^−n to 10^n.
_SCALE_EXPONENTS = (0.5, 6.0, 2.0)
# An operation with few outputs gets more samples, to reach about this many output entries.
_TARGET_ENTRY_COUNT, _MAX_BATCH_SIZE = 256, 64


def verify_steps(
    steps: Sequence[Step],
    new_steps: range,
    output_step: int,
    operand_steps: Sequence[int],
    operation: Callable[..., Tensor],
    reads_batch_size: bool = False,
) -> None:
    """Raise `DsnError` unless `new_steps` compute `operation`.

    This compares the values, and the derivatives as the bounds read them: `Rule.compute_jvp`,
    `Rule.propagate_radius` and `Rule.backpropagate_interval`.

    Args:
        steps: all steps so far.
        new_steps: the indices of the steps that were added for `operation`; none for a reshape.
        output_step: the index of the step that holds the result of `operation`.
        operand_steps: the index of the step that holds each operand.
        operation: takes the operands, each of shape (batch, size), and may overwrite them.
        reads_batch_size: whether `operation` takes batches of `PROBE_BATCH_SIZE` samples only.
    """
    # A convolution that is fused with its padding reads the step before its operand.
    sources = {source for index in new_steps for source in steps[index].sources}
    input_steps = sorted(sources.difference(new_steps) or set(operand_steps))
    paddings = {i: steps[i] for i in operand_steps if i not in input_steps}
    subgraph, output = {i: steps[i] for i in new_steps}, steps[output_step]

    def run_operation(*inputs: Tensor) -> Tensor:
        values = _propagate_values(paddings, dict(zip(input_steps, inputs, strict=True)), "forward")
        return operation(*(values[index].clone() for index in operand_steps)).flatten(1)

    batch_size = min(max(_TARGET_ENTRY_COUNT // output.size, PROBE_BATCH_SIZE), _MAX_BATCH_SIZE)
    batch_size = PROBE_BATCH_SIZE if reads_batch_size else batch_size
    generator = torch.Generator().manual_seed(0)
    inputs = {i: _sample_inputs(batch_size, steps[i].size, generator) for i in input_steps}
    variables = [x.detach().requires_grad_() for x in inputs.values()]
    with torch.enable_grad():
        result = run_operation(*variables)
    expected = result.detach()
    values = _propagate_values(subgraph, inputs, "forward")
    if values[output_step].shape != expected.shape:
        raise _create_error("output size")
    ones = {index: torch.ones_like(x[:1]) for index, x in inputs.items()}
    row_norm_bounds = _propagate_values(subgraph, ones, "propagate_radius")[output_step]
    last_rule = output.rule if new_steps else None
    slope_terms, constant_terms = last_rule.sum_absolute_terms() if last_rule else (0.0, 0.0)
    slope_scale = row_norm_bounds + slope_terms
    input_scale = torch.cat([*inputs.values()], 1).abs().amax(1, keepdim=True)
    value_scale = slope_scale * input_scale + constant_terms + expected.abs()
    _require_small_error((values[output_step] - expected).abs(), value_scale, "values")

    # The last sample selects one output, for which the forward and backward radii are tight.
    center = torch.randn(expected.shape, generator=generator).double()
    center[-1], radius = 0, torch.zeros_like(center)
    selected_output = int(row_norm_bounds.argmax())
    radius[-1, selected_output] = 1
    cotangent = center + radius
    with torch.enable_grad():
        total = (result * cotangent).sum()
    gradients = dict(zip(input_steps, torch.autograd.grad(total, variables), strict=True))
    row_norm = torch.cat([gradient[-1] for gradient in gradients.values()]).abs().sum()
    _require_small_error(
        row_norm - row_norm_bounds[0, selected_output], slope_scale[0, selected_output], "slopes"
    )

    boxes = _backpropagate_intervals(subgraph, {output_step: (center, radius)})
    for index, gradient in gradients.items():
        excess = (gradient - boxes[index][0]).abs() - boxes[index][1]
        _require_small_error(excess, slope_scale.max() + gradient.abs(), "slopes")

    directions = {
        index: torch.randn(x.shape, generator=generator).sign().double()
        for index, x in inputs.items()
    }
    tangent = _propagate_values(subgraph, directions, "compute_jvp", values)[output_step].detach()
    _require_small_error(tangent.abs() - row_norm_bounds, slope_scale, "slopes")
    derivative = sum((gradients[index] * directions[index]).sum(1) for index in input_steps)
    error = ((tangent * cotangent).sum(1) - derivative).abs()
    _require_small_error(error, (slope_scale * cotangent.abs()).sum(1), "slopes")


def verify_norm_folding(norm: Any, rule: Affine) -> None:
    """Raise `DsnError` unless the paper form, which Theorem 1 reads, folds `norm` as `rule` does.

    `norm` is a batch normalization module in float64 on the CPU.
    """
    layer = Layer(None, (Source(None, norm),), norm.num_features)
    slopes, biases = compute_layer_affine(layer, rule.slope)
    slope, offset, offset_scale = (
        torch.as_tensor(coefficient).view(layer.width, -1)[:, 0]
        for coefficient in (
            rule.slope,
            rule.bias - rule.shift * rule.slope,
            rule.sum_absolute_terms()[1],
        )
    )
    _require_small_error((slopes[:, 0] - slope).abs(), slope.abs(), "paper form")
    _require_small_error((biases - offset).abs(), offset_scale, "paper form")


def _sample_inputs(batch_size: int, size: int, generator: torch.Generator) -> Tensor:
    """Return (batch_size, size) random entries of both signs, at the `_SCALE_EXPONENTS`."""
    uniform = 2 * torch.rand(2, batch_size, size, generator=generator, dtype=torch.float64) - 1
    exponents = uniform.new_tensor(_SCALE_EXPONENTS).repeat(batch_size)[:batch_size, None]
    return uniform[0] * (math.log(10) * exponents * uniform[1]).exp()


def _propagate_values(
    subgraph: Mapping[int, Step],
    inputs: dict[int, Tensor],
    method_name: str,
    points: Mapping[int, Tensor] | None = None,
) -> dict[int, Tensor]:
    """Call the method `method_name` of each rule in order, and return the results by step.

    `points` supplies the first argument of `Rule.compute_jvp`.
    """
    results = dict(inputs)
    for index, step in subgraph.items():
        terms = [results[source] for source in step.sources]
        point = [points[step.sources[0]]] if points else []
        apply_rule = getattr(step.rule, method_name) if step.rule else None
        results[index] = apply_rule(*point, *terms) if apply_rule else torch.add(*terms)
    return results


def _backpropagate_intervals(subgraph: Mapping[int, Step], boxes: dict[int, Any]) -> dict[int, Any]:
    """Extend `boxes`, the (center, radius) of a gradient by step, to the subgraph's inputs."""
    for index, step in reversed([*subgraph.items()]):
        center, radius = (
            step.rule.backpropagate_interval(*boxes[index]) if step.rule else boxes[index]
        )
        for source in step.sources:
            previous_center, previous_radius = boxes.get(source, (0, 0))
            boxes[source] = center + previous_center, radius + previous_radius
    return boxes


def _require_small_error(error: Tensor, scale: Tensor, quantity: str) -> None:
    """Raise unless `error` is small relative to `scale`, except where `scale` nears overflow."""
    if not ((error <= _RELATIVE_TOLERANCE * scale + _ABSOLUTE_TOLERANCE) | ~(scale < 1e300)).all():
        raise _create_error(quantity)


def _create_error(quantity: str) -> DsnError:
    return DsnError(
        f"it disagrees with its rule in the {quantity}. Replace the layer, and report this as a "
        "bug in dsn unless the layer was modified"
    )


def _run_without_kernel(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    """Run in a `torch.func` transform, which avoids the slow compilation of a float64 kernel."""
    return torch.func.vjp(forward, x)[0]


def copy_as_double(module: nn.Module) -> Any:
    """Return a float64 CPU copy of a leaf module, with each parametrized tensor evaluated first."""
    duplicate: Any = copy.deepcopy(module).cpu().double().requires_grad_(False)
    for name in duplicate.parametrizations if is_parametrized(module) else ():
        duplicate.parametrizations[name].forward = to_double(getattr(module, name)).clone
    if isinstance(module, Spline):
        duplicate.forward = partial(_run_without_kernel, duplicate.forward)
    return duplicate


class _BodyStub(nn.Module):
    """Replaces a network's body: records its input and returns the constant `outputs`."""

    def __init__(self, outputs: Tensor) -> None:
        super().__init__()
        self.inputs = self.outputs = outputs
        self.dtype_marker = nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        self.inputs = x
        return self.outputs


def run_without_body(network: Network, x: Tensor, body_outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run `network.forward` in float64 as if its body returned `body_outputs`.

    Returns:
        The input that the body gets, and the output of the network.
    """
    stub = _BodyStub(body_outputs)
    duplicate = copy.copy(network)
    duplicate._modules = {
        name: stub if child is network.body else copy_as_double(child)
        for name, child in network.named_children()
    }
    outputs = duplicate(x)
    return stub.inputs, outputs
