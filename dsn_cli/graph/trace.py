"""The `torch.fx` tracer that the penalty, the Lipschitz bounds and `to_splines` share."""

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any, get_args

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from dsn_cli.errors import DsnError
from dsn_cli.graph.modes import preserve_module_state
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.fixed import Absolute, Centring, GroupSort
from dsn_cli.splines.members import MemberAverage, MemberLinear
from dsn_cli.splines.module import Spline

Linear = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | MemberLinear
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
Activation = Spline | nn.ReLU | nn.LeakyReLU | nn.PReLU | Absolute
# Their `forward` communicates with other devices and processes.
ParallelWrapper = nn.DataParallel | nn.parallel.DistributedDataParallel
RESHAPE_OPS = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}

_PACKAGE_LEAF_TYPES = (
    Spline,
    ColumnSplines,
    Absolute,
    GroupSort,
    Centring,
    MemberLinear,
    MemberAverage,
)
_IN_PLACE_OPS = ("iadd", "isub", "imul", "itruediv")
_ACTIVATIONS: dict[str, Any] = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}


class _Proxy(fx.Proxy):
    """Records `x += y` as in place. fx records `x + y`, which misses the change to x's aliases."""

    def _record_operator(self, name: str, operand: Any) -> fx.Proxy:
        return self.tracer.create_proxy(
            "call_function", getattr(operator, name), (self, operand), {}
        )

    __iadd__, __isub__, __imul__, __itruediv__ = map(
        partialmethod, [_record_operator] * 4, _IN_PLACE_OPS, strict=True
    )


class Tracer(fx.Tracer):
    """A tracer that annotates its nodes, and keeps an untraceable submodule as a single node.

    A node's `meta` can have these keys:

        op_name   the name of the torch function, method or operator, without an in-place affix
        in_place  whether the node overwrites its first argument
        module    the module that computes the node; an equivalent one for a functional (leaky) ReLU
        owner     the innermost module whose `forward` contains the node
        error     the exception that tracing the node's module raised

    Pickles of the result of `to_splines` refer to this class by its import path.

    Args:
        deep: whether to trace torch's built-in layers into the functions that they call, and to
            evaluate the expressions that do not depend on the input.
        leaf_types: additional module types that remain single nodes.
    """

    def __init__(self, deep: bool = False, leaf_types: tuple[type, ...] = ()) -> None:
        super().__init__()
        self._deep, self._owner = deep, nn.Module()
        self._leaf_types = (*_PACKAGE_LEAF_TYPES, nn.PReLU, *get_args(BatchNorm), *leaf_types)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str = "") -> bool:
        if isinstance(m, ParallelWrapper) or _has_standard_forward(m, self._leaf_types):
            return True
        return not self._deep and (
            super().is_leaf_module(m, "") or _has_standard_forward(m, get_args(Linear))
        )

    def proxy(self, node: fx.Node) -> fx.Proxy:
        target: Any = node.target
        op_name = target if node.op == "call_method" else getattr(target, "__name__", "")
        candidates = (
            getattr(namespace, op_name, None) for namespace in (torch, operator, functional)
        )
        op_name = op_name if node.op == "call_method" or target in (getattr, *candidates) else ""
        in_place = op_name.endswith("_") or op_name in _IN_PLACE_OPS or node.kwargs.get("inplace")
        op_name = op_name[1:] if op_name in _IN_PLACE_OPS else op_name.removesuffix("_")
        node.meta |= {"op_name": op_name, "in_place": in_place, "owner": self._owner}
        if op_name in _ACTIVATIONS and node.all_input_nodes == list(node.args[:1]):
            node.meta["module"] = _ACTIVATIONS[op_name](*node.args[1:], **node.kwargs)
        return _Proxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val if self._deep else super().getattr(attr, attr_val, {})

    def create_arg(self, a: Any) -> Any:
        return a if self._deep and isinstance(a, Tensor) else super().create_arg(a)

    def call_module(self, m: nn.Module, forward: Callable, args: Any, kwargs: Any) -> Any:
        previous_owner, self._owner = self._owner, m
        try:
            if m not in (self.submodule_paths or ()):
                return forward(*args, **kwargs)
            return self._trace_submodule(m, forward, args, kwargs)
        finally:
            self._owner = previous_owner

    def _trace_submodule(self, m: nn.Module, forward: Callable, args: Any, kwargs: Any) -> Any:
        error, node_count = None, len(self.graph.nodes)
        if not self.is_leaf_module(m, ""):  # unpickling overrides it, with both arguments required
            try:
                result = forward(*args, **kwargs)
                if isinstance(result, fx.Proxy) and _has_standard_forward(m, get_args(Linear)):
                    result.node.meta["module"] = m
                return result
            except Exception as exception:  # data-dependent control flow can raise any exception
                error = exception
                for node in reversed(list(self.graph.nodes)[node_count:]):
                    self.graph.erase_node(node)
        result = self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
        result.node.meta |= {"module": m, "error": error, "in_place": vars(m).get("inplace")}
        return result


def _has_standard_forward(module: nn.Module, module_types: tuple[type, ...]) -> bool:
    """Return whether `module` has one of `module_types` and does not override its computation."""
    module_type = next(
        (module_type for module_type in module_types if isinstance(module, module_type)), None
    )
    return module_type is not None and all(
        name not in vars(module) and getattr(type(module), name, 0) is getattr(module_type, name, 0)
        for name in ("forward", "_conv_forward")
    )


def trace_model(
    model: nn.Module, deep: bool = False, leaf_types: tuple[type, ...] = ()
) -> list[fx.Node]:
    """Return the graph's nodes in execution order, without changing `model`.

    `deep` and `leaf_types` are as for `Tracer`. With `deep`, the model must take a single input.

    Raises:
        DsnError: if the `forward` of `model` cannot be traced.
    """
    tracer = Tracer(deep, leaf_types)
    root = nn.Sequential(model) if deep or tracer.is_leaf_module(model) else model
    try:
        with preserve_module_state(m for m in root.modules() if not tracer.is_leaf_module(m)):
            return list(tracer.trace(root).nodes)
    except Exception as error:
        raise DsnError(f"torch.fx cannot trace {type(model).__name__} ({error}).") from error
