"""A simulated CUDA device: tensors in CPU memory that follow torch's rules for device placement.

It detects mixed devices, NumPy views of device memory and synchronization. It runs no GPU kernel,
so it says nothing about Triton, cuDNN, rounding or speed.
"""

import contextlib
import functools

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dsn_cli.kernels.op import get_backend

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
aten = torch.ops.aten
# Operations whose second argument, the indices, may be on the CPU.
_INDEXING_OPERATIONS = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Operations that transfer no values between their arguments.
_UNCHECKED_OPERATIONS = (aten.set_, aten._has_compatible_shallow_copy_type, aten.is_same_size)
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _is_on_gpu(tensor):
    return torch._C._has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_on_gpu")


def _mark_on_gpu(result):
    for tensor in _list_tensors(result):
        if torch._C._has_storage(tensor):
            tensor.untyped_storage().is_on_gpu = True
    return result


def _list_tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _is_gpu(device):
    return torch.device(device).type == GPU.type


class _Generator(torch.Generator):
    """A CPU generator that records the requested device."""

    def __new__(cls, device=CPU):
        generator = super().__new__(cls)
        generator.is_on_gpu = _is_gpu(device)
        return generator

    def __init__(self, device=CPU):
        pass


class _Transfer(torch.autograd.Function):
    """Copies a tensor to the other device, and its gradient back."""

    @staticmethod
    def forward(ctx, tensor, simulation, is_blocking):
        ctx.simulation = simulation
        if is_blocking:
            simulation.synchronizations.append("copy")
        with torch._C._DisableTorchDispatch():
            result = tensor.detach().clone()
        return result if _is_on_gpu(tensor) else _mark_on_gpu(result)

    @staticmethod
    def backward(ctx, grad):
        return _Transfer.apply(grad, ctx.simulation, True), None, None


class _DeviceArguments(TorchFunctionMode):
    """Replaces each `device` argument with the CPU, and marks the result instead."""

    def __init__(self, simulation):
        super().__init__()
        self._simulation = simulation

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "numpy" and _is_on_gpu(args[0]) and not kwargs.get("force"):
            raise TypeError("Cannot convert a CUDA tensor to NumPy.")
        if name in ("tolist", "numpy") and _is_on_gpu(args[0]):
            self._simulation.synchronizations.append(name)
            return function(self._move(args[0], False), **kwargs)
        if name == "__array__" and _is_on_gpu(args[0]):
            raise TypeError("Cannot convert a CUDA tensor to NumPy.")
        if name == "cpu":
            return self._move(args[0], False)
        if name in ("to", "type_as"):
            return self._convert(*args, **kwargs)
        if name == "__deepcopy__":
            result = function(*args, **kwargs)
            return _mark_on_gpu(result) if _is_on_gpu(args[0]) else result
        if kwargs.get("device") is None and name != "new_tensor":
            return self._check_generator(function(*args, **kwargs), kwargs)
        is_gpu = _is_gpu(kwargs["device"]) if kwargs.get("device") else _is_on_gpu(args[0])
        result = function(*args, **kwargs | ({"device": CPU} if is_gpu else {}))
        is_from_host = name in ("tensor", "as_tensor", "new_tensor")
        return self._check_generator(self._move(result, is_gpu, is_from_host), kwargs)

    def _move(self, tensor, is_gpu, is_blocking=True):
        if _is_on_gpu(tensor) == is_gpu:
            return tensor
        return _Transfer.apply(tensor, self._simulation, is_blocking)

    def _convert(self, tensor, *args, copy=False, **kwargs):
        device, dtype, is_non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            device = GPU if _is_on_gpu(args[0]) else CPU
        if device is not None:
            tensor = self._move(tensor, _is_gpu(device), not is_non_blocking)
        return tensor.to(dtype, copy=copy, memory_format=layout or torch.preserve_format)

    @staticmethod
    def _check_generator(result, kwargs):
        generator = kwargs.get("generator")
        if generator and getattr(generator, "is_on_gpu", False) != _is_on_gpu(result):
            raise RuntimeError("The generator and the tensor are on different devices.")
        return result


class SimulatedGpu(TorchDispatchMode):
    """Checks the devices of each operation's arguments, and propagates them to its results.

    Attributes:
        synchronizations: the name of each operation so far that would wait for the GPU.
    """

    def __init__(self):
        super().__init__()
        self.synchronizations = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the wrapper that skips Dynamo is slow

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        operation, kwargs = function.overloadpacket, kwargs or {}
        tensors, result = _list_tensors([*args, *kwargs.values()]), function(*args, **kwargs)
        if operation in _UNCHECKED_OPERATIONS or not any(map(_is_on_gpu, tensors)):
            return result
        if operation is aten.copy_:
            if not all(map(_is_on_gpu, tensors)) and not any(args[2:]):  # non_blocking
                self.synchronizations.append("copy")
            return result
        synchronizes = not _SYNCHRONIZING_TAGS.isdisjoint(function.tags)
        if operation in _INDEXING_OPERATIONS and _is_on_gpu(args[0]):
            indices, tensors = _list_tensors(args[1]), _list_tensors(args[2:])
            synchronizes = any(i.dtype is torch.bool or not _is_on_gpu(i) for i in indices)
        # A 0-D tensor on the CPU acts as a scalar, unless it is written to.
        is_written_on_cpu = function._schema.is_mutable and not all(
            map(_is_on_gpu, _list_tensors(kwargs.get("out", args[0])))
        )
        if is_written_on_cpu or any(t.dim() and not _is_on_gpu(t) for t in tensors):
            raise RuntimeError(f"{function} received tensors on both the CPU and the GPU.")
        if synchronizes or operation is aten._linalg_check_errors:
            self.synchronizations.append(str(operation))
        return _mark_on_gpu(result)


@contextlib.contextmanager
def simulate_gpu():
    """Make `cuda` available, without Triton, and yield the `SimulatedGpu`."""
    with pytest.MonkeyPatch.context() as patch, SimulatedGpu() as simulation:
        patch.setenv("DSN_TRITON", "0")
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch, "Generator", _Generator)
        for name, gpu_value in (("device", GPU), ("is_cpu", False), ("is_cuda", True)):
            getter = functools.partial(_get_attribute, getattr(Tensor, name), gpu_value)
            patch.setattr(Tensor, name, property(getter), raising=False)
        # torch exits a function mode while that handles `backward`, so it is entered again.
        run_backward = functools.partial(
            _call_in_mode, simulation, torch.autograd._engine_run_backward
        )
        patch.setattr(torch.autograd, "_engine_run_backward", run_backward)
        try:
            with _DeviceArguments(simulation):
                yield simulation
        finally:
            get_backend.cache_clear()


def _get_attribute(descriptor, gpu_value, tensor):
    with torch._C.DisableTorchFunction():
        return gpu_value if _is_on_gpu(tensor) else descriptor.__get__(tensor)


def _call_in_mode(simulation, function, *args, **kwargs):
    with _DeviceArguments(simulation):
        return function(*args, **kwargs)
