"""Caches a model's layers, because tracing takes far longer than a training step."""

import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

from torch import Tensor, nn

from dsn_cli.graph.layers import Layer, find_layers

# The modules of these packages take one path through `forward`, or are leaves of the trace.
_LIBRARY_PACKAGES = ("torch", "dsn_cli")
# The maximum nesting depth of containers and objects that is compared within an attribute.
_MAX_DEPTH = 3
# The compared prefix of a list. Without a limit, a list that `forward` appends to would invalidate
# the cache in every step.
_MAX_LIST_ITEMS = 64
_MISSING = object()
_RECORDING_LOCK = threading.RLock()


class LayerCache:
    """The result of `find_layers` for one model, valid while the trace would be the same.

    The model is traced again when a submodule is added, removed or replaced, or when a module
    attribute that the model's code read during the trace has another value. Global variables and
    the values of tensors are not compared. The cache holds no strong reference to the root module.
    """

    def __init__(self) -> None:
        self._layers: list[Layer] | None = None
        self._children: list[dict] = []
        self._traced_children: list[dict] = []
        self._attributes: list[tuple[weakref.ref[nn.Module], str]] = []
        self._traced_values: list[Any] = []

    def get_layers(self, model: nn.Module) -> list[Layer]:
        """Return the layers of `model`: the same list object until the model is traced again."""
        if (
            self._layers is None
            or self._children != self._traced_children
            or (self._attributes and self._read_attributes() != self._traced_values)
        ):
            with _record_attribute_reads() as reads:
                self._layers = find_layers(model)
            modules = list(model.modules())
            self._children = [module._modules for module in modules]
            self._traced_children = [children.copy() for children in self._children]
            self._attributes = [
                (weakref.ref(module), name)
                for module in modules
                for name in reads.get(id(module), ())
                # The reads inside a method or a property are recorded themselves.
                if name not in module._modules and not _is_descriptor(type(module), name)
            ]
            self._traced_values = self._read_attributes()
        return self._layers

    def _read_attributes(self) -> list[Any]:
        return [
            _snapshot_value(getattr(module(), name, _MISSING)) for module, name in self._attributes
        ]


@contextmanager
def _record_attribute_reads() -> Iterator[dict[int, set[str]]]:
    """Yield the names of the attributes that user code reads, by the `id` of their module.

    `torch.fx` patches `nn.Module` in the same way while it traces.
    """
    reads: dict[int, set[str]] = {}

    def record_read(module: nn.Module, name: str) -> Any:
        caller_module_name = sys._getframe(1).f_globals.get("__name__", "")
        if caller_module_name.partition(".")[0] not in _LIBRARY_PACKAGES:
            reads.setdefault(id(module), set()).add(name)
        return object.__getattribute__(module, name)

    with _RECORDING_LOCK:
        is_nested = "__getattribute__" in vars(nn.Module)
        previous_getattribute = nn.Module.__getattribute__
        nn.Module.__getattribute__ = record_read  # type: ignore[assignment, method-assign]
        try:
            yield reads
        finally:
            if is_nested:
                nn.Module.__getattribute__ = previous_getattribute  # type: ignore[method-assign]
            else:
                del nn.Module.__getattribute__


def _is_descriptor(module_class: type, name: str) -> bool:
    return any(hasattr(vars(base).get(name), "__get__") for base in module_class.__mro__)


def _snapshot_value(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Return a snapshot of `value` to compare with `==`. It refers to no module or tensor."""
    if value is None or isinstance(value, str | Number):
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        return Tensor
    if callable(value) or not depth:
        return id(value)
    if isinstance(value, Mapping):
        return [(key, _snapshot_value(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        items = value[:_MAX_LIST_ITEMS] if isinstance(value, list) else value
        return [_snapshot_value(item, depth - 1) for item in items]
    return _snapshot_value(vars(value), depth) if hasattr(value, "__dict__") else id(value)
