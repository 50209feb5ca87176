"""Checks, layout conversions and views that give kernels access to tensor memory."""

import functools
import weakref
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad


@functools.cache
def load_update_kernels() -> ModuleType:
    """Import `kernels.update` on first use, so that training on a GPU does not need Numba."""
    return import_module("dsn_cli.kernels.update")


def is_transform_active() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation is in progress.

    Both need operations that torch can differentiate itself.
    """
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_memory(tensor: Tensor) -> bool:
    """Return whether a kernel can read the values of `tensor` from its storage.

    It cannot for batched, sparse, fake and distributed tensors, or lazily zero or negated ones.
    """
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and torch._C._has_storage(tensor)
        and not (tensor._is_zerotensor() or tensor.is_neg())
    )


def is_fusable(tensor: Tensor) -> bool:
    """Return whether a Numba kernel can operate on the storage of `tensor` in place."""
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    is_supported_dtype = tensor.dtype in (torch.float32, torch.float64)
    return tensor.is_cpu and is_dense and is_supported_dtype and has_memory(tensor)


def get_flat_view(tensor: Tensor) -> NDArray:
    """Return a 1-D NumPy view of a fusable tensor, in memory order."""
    return tensor.detach().numpy().ravel("K")


def make_dense(x: Tensor) -> Tensor:
    """Return `x` in a contiguous channels-first or channels-last layout, copying if needed."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return x
    if x.stride(1) == 1:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.contiguous()


def match_layout(tensor: Tensor, template: Tensor) -> Tensor:
    """Return `tensor` with the strides and dtype of `template`, copying only if they differ."""
    if tensor.stride() == template.stride() and tensor.dtype is template.dtype:
        return tensor
    return torch.empty_like(template).copy_(tensor)


class GradientView:
    """Exposes a fusable parameter's `.grad` as a flat array in the parameter's memory order."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._cache: tuple[Any, ...] = (None, None, None)
        self._previous_grad: weakref.ref[Tensor] | None = None

    def get_array(self) -> NDArray:
        """Return a view of the gradient, or a scratch array if the gradient is None.

        A gradient that is sparse, requires grad or has other strides is first replaced by a copy.
        """
        parameter, grad = self._parameter, self._parameter.grad
        cached_grad, address, array = self._cache
        if grad is cached_grad and address == (0 if grad is None else grad.data_ptr()):
            return array
        if grad is None:
            self._cache = None, 0, get_flat_view(torch.zeros_like(parameter))
            return self._cache[2]
        # Only gradients from `backward` are guaranteed to have the parameter's strides.
        if grad.is_sparse or grad.requires_grad or grad.stride() != parameter.stride():
            grad = parameter.grad = torch.empty_like(parameter).copy_(grad.detach().to_dense())
        array = grad.numpy().ravel("K")
        # Only a reused gradient is cached. The cache would keep any other alive for a whole step.
        is_reused = self._previous_grad is not None and self._previous_grad() is grad
        self._cache = (grad, grad.data_ptr(), array) if is_reused else (None, None, None)
        self._previous_grad = weakref.ref(grad)
        return array


class DeviceScalars:
    """Per-step scalars in tensors at fixed addresses: a CUDA graph would freeze Python floats."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._values: list[float | None] = []

    def update(self, template: Tensor, *values: float) -> list[Tensor]:
        """Store `values` and return them as 0-D tensors on the device of `template`.

        The dtype is that of `template`, made real and promoted to at least float32. Only the
        values that have changed are copied to the device.
        """
        dtype = torch.promote_types(template.dtype.to_real(), torch.float32)
        if [(t.dtype, t.device) for t in self._tensors[:1]] != [(dtype, template.device)]:
            self._tensors = [template.new_empty((), dtype=dtype) for _ in values]
            self._values = [None] * len(values)
        for tensor, value, previous_value in zip(self._tensors, values, self._values, strict=True):
            if value != previous_value:
                tensor.copy_(torch.tensor(value, dtype=dtype, device="cpu"), non_blocking=True)
        self._values = list(values)
        return self._tensors
