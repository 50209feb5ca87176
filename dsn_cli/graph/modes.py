"""Utilities that run and inspect a model without changing its state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore the mode of each submodule on exit."""
    training_flags = {module: module.training for module in model.modules()}
    try:
        for module in training_flags:
            module.training = False
        yield
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training


@contextmanager
def preserve_module_state(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore the attributes and buffers of `modules` on exit, which undoes a `forward` call."""
    snapshots = [(m, vars(m).copy(), dict(m.named_buffers(recurse=False))) for m in modules]
    # Containers are restored in place, as several modules can share one.
    containers: list[tuple[Any, Any]] = [
        (value, value.copy())
        for _, attributes, _ in snapshots
        for name, value in attributes.items()
        if name not in _MODULE_ATTRIBUTES and type(value) in (list, dict, set)
    ]
    try:
        for module, _, buffers in snapshots:
            for name, buffer in buffers.items():
                setattr(module, name, buffer.clone())
        yield
    finally:
        for container, items in containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
        for module, attributes, buffers in snapshots:
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                setattr(module, name, buffer)


def list_forward_hooks(module: nn.Module) -> list[Any]:
    """List the forward hooks and pre-hooks, including global ones. torch has no public accessor."""
    global_registry = nn.modules.module
    pre_hooks = global_registry._global_forward_pre_hooks | module._forward_pre_hooks
    return [*(pre_hooks | global_registry._global_forward_hooks | module._forward_hooks).values()]


def is_weight_hook(hook: Any) -> bool:
    """Return whether `hook` computes `weight` for `spectral_norm` or `weight_norm`."""
    return isinstance(hook, SpectralNorm | WeightNorm) and hook.name == "weight"


def get_effective_weight(module: Any, name: str = "weight") -> Any:
    """Return the tensor `name` of `module` as a forward pass in evaluation mode would use it.

    Under pruning, weight normalization or spectral normalization, reading the attribute directly
    can return a stale value or advance the power iteration.
    """
    if name in vars(module) and hasattr(module, f"{name}_mask") and hasattr(module, f"{name}_orig"):
        return getattr(module, f"{name}_orig") * getattr(module, f"{name}_mask")  # pruned
    for hook in filter(is_weight_hook, list_forward_hooks(module) if name == "weight" else ()):
        if isinstance(hook, WeightNorm):
            return hook.compute_weight(module)
        # The next forward pass changes the power iteration's vectors in place.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.clone, lambda saved: saved):
            return hook.compute_weight(module, do_power_iteration=False)
    with evaluation_mode(module):
        return getattr(module, name)
