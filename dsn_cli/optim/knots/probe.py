"""Records each spline's inputs on a batch, with the gradient and curvature of the loss."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.graph.trace import Linear
from dsn_cli.kernels.table import group_by_key
from dsn_cli.splines.module import Spline

LossFunction = Callable[[Tensor, Tensor], Tensor]
_CURVATURE_PASSES = 16


class Probe(NamedTuple):
    """One spline's inputs and loss derivatives on a batch, each (C, positions, samples).

    r = Jᵀ·(z·√H) for random signs z and the loss's second derivatives H at the model's outputs, so
    that E (r·δ)² is the Gauss–Newton curvature along a change δ of the spline's outputs.
    """

    u: NDArray  # the spline's inputs
    g: NDArray  # the loss's gradient at its outputs
    r: Any = None  # the curvature probe, if requested


@torch.no_grad()
def count_activations_per_sample(model: nn.Module, inputs: Tensor) -> int:
    """Return the number of activations for one sample of `inputs`, to size batches by memory.

    It counts the outputs of the linear layers, and of each module's `widest_submodule`, which a
    module can declare if it computes its linear maps without calling such layers.
    """
    sizes: list[int] = []
    with ExitStack() as hooks, evaluation_mode(model):
        for module in model.modules():
            is_linear = isinstance(module, Linear)
            counted_module = module if is_linear else getattr(module, "widest_submodule", None)
            if counted_module is not None:
                hook = counted_module.register_forward_hook(
                    lambda _, __, y: sizes.append(y.numel())
                )
                hooks.callback(hook.remove)
        model(inputs[:1])
    return sum(sizes) or inputs[0].numel()


def arrange_by_neuron(values: Tensor, dim: int = 1) -> NDArray:
    """Return a batch with C features along `dim` as an array of shape (C, positions, samples)."""
    values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
    values = torch.atleast_2d(values).movedim(dim, 1)
    transposed = values.movedim(0, -1).contiguous()
    return transposed.view(len(transposed), -1, len(values)).cpu().numpy()


def probe_splines(
    model: nn.Module,
    splines: Sequence[Spline],
    inputs: Tensor,
    targets: Tensor,
    loss: LossFunction,
    generator: torch.Generator | None,
) -> dict[Spline, Probe]:
    """Run `model` on a batch in evaluation mode and return a `Probe` of each called spline.

    Args:
        model: the module that contains `splines`.
        splines: the splines to record.
        inputs, targets: the batch.
        loss: `loss(outputs, targets)` returns the mean over the batch.
        generator: the source of the random signs of `Probe.r`. If it is None, `r` is None.
    """
    calls: list[tuple[Any, Tensor, Tensor]] = []

    def record_call(module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        calls.append((module, args[0], output if output.requires_grad else output.requires_grad_()))
        return output.clone()  # later operations may modify the output in place

    with ExitStack() as stack, evaluation_mode(model), torch.enable_grad():
        if "torch._dynamo" in sys.modules:  # a compiled model would ignore the hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for spline in splines:
            stack.callback(spline.register_forward_hook(record_call).remove)
        outputs = model(inputs)
        if not (calls := [call for call in calls if call[1].numel()]):
            return {}
        leaf = outputs.detach().requires_grad_()
        (loss_grad,) = torch.autograd.grad(loss(leaf, targets), leaf, create_graph=True)
        cotangents = [loss_grad.detach()]
        if generator is not None:
            cotangents.append(_sample_sqrt_curvature(loss_grad, leaf, generator))
        called_splines, spline_inputs, spline_outputs = zip(*calls, strict=True)
        output_grads = [
            _compute_vjp(outputs, cotangent, spline_outputs) for cotangent in cotangents
        ]
    probes = {}
    records = zip(called_splines, spline_inputs, *output_grads, strict=True)
    for spline_records in group_by_key(records, lambda record: record[0]):
        (spline, *_), *fields = zip(*spline_records, strict=True)
        arrays = ([arrange_by_neuron(x, spline.dim) for x in tensors] for tensors in fields)
        probes[spline] = Probe(*map(_concatenate_calls, arrays))
    return probes


def _concatenate_calls(calls: list[NDArray]) -> NDArray:
    """Concatenate the arrays from several calls of one spline along the position axis."""
    sample_count = math.gcd(*(call.shape[2] for call in calls))
    reshaped = [call.reshape(len(call), -1, sample_count) for call in calls]
    return np.concatenate(reshaped, 1) if len(reshaped) > 1 else reshaped[0]


def _compute_vjp(y: Tensor, cotangent: Tensor, xs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return Jᵀ·cotangent. Passing it as `grad_outputs` would make torch import SymPy."""
    return torch.autograd.grad((y * cotangent).sum(), xs, retain_graph=True, materialize_grads=True)


def _sample_sqrt_curvature(
    loss_grad: Tensor, outputs: Tensor, generator: torch.Generator
) -> Tensor:
    """Return z·√diag(H). The diagonal is exact for up to 16 outputs, or an elementwise loss."""
    signs = (torch.randint(2, outputs.shape, generator=generator) * 2 - 1).to(outputs)
    diagonal = torch.zeros_like(outputs)
    width = int(np.prod(outputs.shape[1:]))
    groups = torch.arange(width, device=outputs.device).view(outputs.shape[1:]) % _CURVATURE_PASSES
    for group in range(min(width, _CURVATURE_PASSES) if loss_grad.requires_grad else 0):
        z = signs * (groups == group)
        diagonal += z * _compute_vjp(loss_grad, z, [outputs])[0]
    return signs * diagonal.clamp_min(0).sqrt()
