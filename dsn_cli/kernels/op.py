"""The spline op: dispatches to the fused kernels where possible, and otherwise to `reference`."""

import functools
import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsn_cli.kernels import reference
from dsn_cli.kernels.memory import has_memory, is_transform_active, make_dense, match_layout


@functools.cache
def get_backend(device: torch.device) -> ModuleType:
    """Return the module that implements `forward` and `backward` for `device`."""
    if device.type == "cpu":
        return import_module("dsn_cli.kernels.cpu")
    if device.type == "cuda" and os.environ.get("DSN_TRITON") != "0" and find_spec("triton"):
        return import_module("dsn_cli.kernels.gpu")
    return reference


@functools.cache
def load_feature_major_kernels() -> ModuleType:
    """Import `kernels.feature_major` on first use, since it imports Numba."""
    return import_module("dsn_cli.kernels.feature_major")


def supports_feature_major_kernels(x: Tensor) -> bool:
    """Return whether `x` is a float matrix on the CPU, and no tracer or transform is active."""
    return (
        isinstance(x, Tensor)  # and not a proxy of `torch.fx`
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transform_active())
        and x.is_cpu
        and x.dim() == 2
        and x.numel() > 0
        and x.dtype in (torch.float32, torch.float64)
        and has_memory(x)
    )


def _select_backend(x: Tensor, table: Tensor) -> ModuleType:
    """Return the kernels of the device, or on the CPU those that need no transposed copy of `x`."""
    if not x.is_contiguous() and x.stride() == (1, len(x)) and x.is_cpu and x.dtype is table.dtype:
        return load_feature_major_kernels()
    return get_backend(x.device)


def apply_spline(x: Tensor, table: Tensor, live: Tensor) -> Tensor:
    """Return ρ(x) for the channels on dimension 1, computed in at least float32.

    Args:
        x: (batch, C, …). The result has the same shape and dtype.
        table: (2 + 2K, C), the coefficients; see `kernels.table`.
        live: (C,), int32, the number of slots in use.
    """
    compute_dtype = torch.float64 if torch.float64 in (x.dtype, table.dtype) else torch.float32
    if table.dtype != compute_dtype:
        table = table.to(compute_dtype)
    # An exported graph must run without this package.
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or x.numel() == 0:
        return reference.forward(x, table, live)
    if torch.compiler.is_compiling():
        return _forward_op(x, table, live)
    if is_transform_active() or not (has_memory(x) and has_memory(table)):
        return reference.forward(x, table, live)
    return _EagerSpline.apply(x, table, live)


class _EagerSpline(torch.autograd.Function):
    """The eager-mode path, where the custom op would make a small layer about 50% slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, live: Tensor) -> Tensor:
        ctx.save_for_backward(x, table, live)
        ctx.is_spline = True
        ctx.backend = _select_backend(x, table)
        return ctx.backend.forward(x, table, live)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend = ctx.backend if has_memory(grad) else reference
        return _compute_gradients(backend.backward, ctx, grad)


def _compute_gradients(kernel: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # second derivatives need a differentiable backward pass
        kernel = reference.backward
    return *kernel(grad, *ctx.saved_tensors), None


@torch.library.custom_op("dsn::spline", mutates_args=())
def _forward_op(x: Tensor, table: Tensor, live: Tensor) -> Tensor:
    return get_backend(x.device).forward(make_dense(x), table, live)


@torch.library.custom_op("dsn::spline_backward", mutates_args=())
def _backward_op(grad: Tensor, x: Tensor, table: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    x = make_dense(x)
    return get_backend(x.device).backward(match_layout(grad, x), x, table, live)


_forward_op.register_fake(lambda x, table, live: torch.empty_like(make_dense(x)))
_backward_op.register_fake(
    lambda grad, x, table, live: (torch.empty_like(make_dense(x)), table.new_empty(table.shape))
)
_forward_op.register_autograd(
    functools.partial(_compute_gradients, _backward_op),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
# A compiled `torch.func` transform cannot differentiate a custom op, so it gets the reference.
torch.library.impl("dsn::spline", "FuncTorchDynamicLayerFrontMode", reference.forward)


def recompute_spline_outputs() -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context in which spline outputs are recomputed for the backward pass, not saved.

    A spline saves its input, whereas ReLU needs only its output, which the next layer saves anyway.
    Recomputing the output from the saved input reduces the memory usage to that of ReLU.
    """

    def pack_tensor(tensor: Tensor) -> Any:
        return tensor.grad_fn if hasattr(tensor.grad_fn, "is_spline") else tensor.detach()

    def unpack_tensor(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        x, table, live = packed.saved_tensors
        return get_backend(x.device).forward(x, table, live)

    return torch.autograd.graph.saved_tensors_hooks(pack_tensor, unpack_tensor)
