"""Checks that a deep trace has the operations that the model runs on real tensors.

A `forward` can branch on what differs during tracing: `isinstance(x, Tensor)`, the gradient mode
or `requires_grad`. So the model and its trace both run on tensors, and the expressions of their
outputs are compared. Unlike a comparison of values, this needs no tolerance for the data, and finds
a difference of any size, at any input scale, behind any offset or zero weight.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from dsn_cli.errors import DsnError
from dsn_cli.graph.modes import preserve_module_state
from dsn_cli.graph.trace import RESHAPE_OPS, Tracer
from dsn_cli.splines.module import Spline

# (description, gradient mode, whether the input requires gradients, batch size)
_CONDITIONS: tuple[tuple[str, Callable[[], Any], bool, int], ...] = (
    ("under torch.no_grad()", torch.no_grad, False, 2),
    ("under torch.inference_mode()", torch.inference_mode, False, 2),
    ("with gradients enabled", torch.enable_grad, False, 2),
    ("on an input that requires gradients", torch.enable_grad, True, 2),
    ("under torch.no_grad() on an input that requires gradients", torch.no_grad, True, 2),
    ("on a batch of one sample", torch.no_grad, False, 1),
)
# These operations preserve the entries and their order, unless they change the dtype.
_IDENTITIES = RESHAPE_OPS | {"clone", "detach", "view_as", "reshape_as", "requires_grad"}
# These operations convert a tensor's entries to Python values, on which the model can branch.
_CONVERSIONS = {
    *("bool", "int", "float", "complex", "index", "item", "tolist", "numpy", "array", "dlpack"),
    *("is_nonzero", "equal", "allclose", "contains"),
}
_ASSIGNMENTS = {"__setitem__", "__set__"}
_CONSTANT_TOLERANCE = 16  # in machine epsilons: torch's choice of kernel can depend on the mode


@dataclass(frozen=True, eq=False)
class _Expression:
    """An operation on the model's input. `arguments` are expressions, constants or their tuples."""

    name: str
    arguments: tuple[Any, ...] = ()


class _Recorder(TorchFunctionMode):
    """Records the expression of each tensor that depends on the input `x`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.conversion: str | None = None  # the first use of one of `_CONVERSIONS`
        self._is_paused, self._write_counts = False, Counter[int]()
        # By id: the tensor, which keeps the id in use, its expression and its memory's write count.
        self._records: dict[int, tuple[Tensor, _Expression, int]] = {}
        self._store(x, _Expression("the input"))

    def _store(self, tensor: Tensor, expression: _Expression) -> None:
        self._records[id(tensor)] = tensor, expression, self._write_counts[_get_address(tensor)]

    def describe(self, value: Any) -> Any:
        """Return an argument or a result in the form that `_find_difference` compares."""
        if id(value) in self._records:
            _, expression, write_count = self._records[id(value)]
            if write_count != self._write_counts[_get_address(value)]:
                expression = _Expression("an in-place change through a view", (expression,))
            return expression, tuple(value.shape)
        if isinstance(value, Tensor):  # `forward` may overwrite a temporary after its use
            return value if isinstance(value, nn.Parameter) else value.detach().clone()
        if isinstance(value, slice):
            value = value.start, value.stop, value.step
        return tuple(map(self.describe, value)) if isinstance(value, tuple | list) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.record_call(func.__name__, func, None, *args, **kwargs or {})

    def record_call(
        self, name: str, function: Any, module: nn.Module | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call a torch function, or the `forward` of the leaf `module`, as one operation."""
        if self._is_paused:
            return function(*args, **kwargs)
        self._is_paused = True
        try:
            return self._record(name, function, module, args, kwargs)
        finally:
            self._is_paused = False

    def _record(self, name: str, function: Any, module: Any, args: Any, kwargs: Any) -> Any:
        operands = [t for t in _list_tensors((args, kwargs)) if id(t) in self._records]
        if not operands:
            return function(*args, **kwargs)
        op_name, x = name.strip("_"), operands[0]
        options = sorted((key, value) for key, value in kwargs.items() if key != "inplace")
        expression = _Expression(op_name, (module, self.describe(args), self.describe(options)))
        targets = _list_overwritten_tensors(name, args, kwargs)
        if not targets:
            args, kwargs = _map_tensors((args, kwargs), partial(self._convert_constant, x))
        result = function(*args, **kwargs)
        if op_name in _CONVERSIONS and not isinstance(result, Tensor):  # `x.float()` is a cast
            self.conversion = self.conversion or op_name
        if op_name in _IDENTITIES and args and args[0] is x and result.dtype == x.dtype:
            self._store(result, self.describe(x)[0])
        elif targets:
            for target in targets:
                self._write_counts[_get_address(target)] += 1
                self._store(target, expression)
        else:  # an operation that returns its operand, such as a cast to its dtype, has no effect
            for index, tensor in enumerate(_list_tensors(result)):
                if id(tensor) in self._records:
                    continue
                item = expression if tensor is result else _Expression(op_name, (expression, index))
                self._store(tensor, item)
        return result

    def _convert_constant(self, template: Tensor, tensor: Tensor) -> Tensor:
        """Copy a constant to the dtype and device of `template` if they differ.

        This supports models whose weights have mixed dtypes or devices, or are inference tensors.
        """
        if id(tensor) in self._records or not template.is_floating_point():
            return tensor
        dtype = template.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(template.device, dtype, copy=tensor.is_inference())


def _list_overwritten_tensors(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """List the tensors that a call overwrites, according to torch's naming convention.

    Version counters cannot be used, because inference tensors have none.
    """
    if "dropout" in name and not kwargs.get("training", True):
        return []
    name = name.partition(".")[0]  # `torch.ops` appends the overload
    is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or kwargs.get("inplace"):
        return _list_tensors(args[0] if args else kwargs)
    return _list_tensors(kwargs.get("out"))


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    return fx.node.map_aggregate(value, lambda v: function(v) if isinstance(v, Tensor) else v)


def _list_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def check_trace(
    model: nn.Module, nodes: list[fx.Node], input_shape: Sequence[int], leaf_types: tuple[type, ...]
) -> None:
    """Raise `DsnError` unless `model` runs the operations of `nodes` in every gradient mode.

    The model's attributes and buffers are restored after each run.

    Args:
        model: a module in evaluation mode.
        nodes: the result of `trace_model(model, deep=True, leaf_types=leaf_types)`.
        input_shape: the shape of one sample.
        leaf_types: the additional types of leaf modules.
    """
    leaf_modules = list(filter(Tracer(True, leaf_types).is_leaf_module, model.modules()))
    weights = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
    template = next(weights, torch.empty(0))

    def record_expression(function: Any, mode: Any, requires_grad: bool, batch_size: int) -> Any:
        with torch.enable_grad():
            x = torch.ones(batch_size, *input_shape).to(template.device, template.dtype)
            x = x.requires_grad_(requires_grad).clone()  # in-place operations fail on a leaf
        recorder = _Recorder(x)
        with preserve_module_state(model.modules()):
            for leaf in leaf_modules:
                # Values do not matter here, and a spline's kernel may need to be compiled.
                forward = _copy_input if isinstance(leaf, Spline) else leaf.forward
                leaf.forward = partial(recorder.record_call, type(leaf).__name__, forward, leaf)
            with mode(), recorder:
                y = function(x)
        if recorder.conversion:
            return _Expression(f"control flow on the data (`{recorder.conversion}`)")
        return recorder.describe(y)

    record_trace = cache(
        partial(record_expression, partial(_run_nodes, nodes), torch.no_grad, False)
    )
    errors = []
    for description, mode, requires_grad, batch_size in _CONDITIONS:
        try:
            actual = record_expression(model, mode, requires_grad, batch_size)
        except MemoryError, torch.OutOfMemoryError:
            raise
        except Exception as error:  # under this condition the model computes nothing to compare
            errors.append(error)
            continue
        if difference := _find_difference(actual, record_trace(batch_size)):
            raise DsnError(
                f"{description}, its forward differs from its torch.fx trace: {difference}. Remove "
                "any branch on the input's type, the gradient mode or the number of calls"
            )
    if len(errors) == len(_CONDITIONS):
        raise DsnError(f"its forward fails on a tensor ({errors[0]})") from errors[0]


def _copy_input(x: Tensor) -> Tensor:
    return x.clone()


def _run_nodes(nodes: list[fx.Node], x: Tensor) -> Any:
    values: dict[fx.Node, Any] = {nodes[0]: x}
    for node in nodes[1:-1]:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = call_node(node, args, kwargs)
    return fx.node.map_arg(nodes[-1].args[0], values.__getitem__)


def call_node(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Return the result of the node's function, method or module for these arguments."""
    target: Any = node.meta["module"] if node.op == "call_module" else node.target
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _find_difference(actual: Any, expected: Any) -> str | None:
    """Describe a difference between two results of `_Recorder.describe`, if there is one."""
    pending, visited = [(actual, expected, "the output")], set()
    while pending:
        actual, expected, parent = pending.pop()
        if isinstance(actual, _Expression) and isinstance(expected, tuple):
            return f"it has {actual.name}"
        if isinstance(actual, _Expression) and isinstance(expected, _Expression):
            if actual.name != expected.name:
                return f"it has {actual.name} where the trace has {expected.name}"
            if (actual, expected) not in visited:
                visited.add((actual, expected))
                pending.append((actual.arguments, expected.arguments, actual.name))
        elif type(actual) is type(expected) is tuple and len(actual) == len(expected):
            pending += [(*pair, parent) for pair in zip(actual, expected, strict=True)][::-1]
        elif not _is_same_constant(actual, expected):
            return f"{parent} has other arguments"
    return None


def _is_same_constant(actual: Any, expected: Any) -> bool:
    tensor_count = isinstance(actual, Tensor) + isinstance(expected, Tensor)
    if actual is expected or tensor_count < 2:
        is_scalar = not tensor_count and not isinstance(actual, tuple)
        return actual is expected or (is_scalar and actual == expected)
    # Two parameters that are equal now can differ after a training step.
    if isinstance(actual, nn.Parameter) and isinstance(expected, nn.Parameter):
        return False
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (actual.is_floating_point() and actual.numel()):
        return actual.equal(expected)
    tolerance = _CONSTANT_TOLERANCE * torch.finfo(actual.dtype).eps * expected.abs().max()
    return bool(((actual - expected).abs() <= tolerance).all())
