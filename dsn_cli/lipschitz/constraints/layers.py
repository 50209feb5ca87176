"""Finds the layers that a Lipschitz constraint acts on, and rejects unsupported ones."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.trace import BatchNorm, Linear
from dsn_cli.lipschitz.constraints.projection import SlopeClipping
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.weighted import Convolution, Dense
from dsn_cli.networks.orthogonal import Phases, get_kernel_factors, get_weight_id
from dsn_cli.splines.fixed import Centring
from dsn_cli.splines.members import MemberAverage, MemberLinear, get_member_average
from dsn_cli.splines.module import Spline

DenseLayer = nn.Linear | MemberLinear


@runtime_checkable
class SlopeLimited(SlopeClipping, Protocol):
    """A module whose Lipschitz constant is bounded by limits on its slopes."""

    def limit_gain(self, gain: Any, order: float) -> None:
        """Set and apply limits such that ‖f(x) − f(y)‖ ≤ ‖gain·(x − y)‖ in the ℓ`order` norm."""


def find_linear_layers(model: nn.Module, graph: Graph, norm: str) -> list[Any]:
    """Return the Linear and Conv layers of `model` in execution order, each once.

    Raises:
        DsnError: if the model cannot be constrained in `norm`.
    """
    for name, module in _iterate_modules(model):
        if reason := _find_unsupported_reason(module, norm):
            label = type(module).__name__
            raise _create_error(f"{label} ({name})" if name else label, reason)
    strides: dict[int, list[int]] = {}
    for step in graph.steps:
        is_supported = isinstance(step.module, Linear) and type(step.rule) in (Dense, Convolution)
        is_supported |= isinstance(step.module, MemberAverage)
        if isinstance(step.rule, Dense | Convolution) and not is_supported:
            raise _create_error(step.name, "use a Linear or Conv module, and pad it with zeros")
        if isinstance(step.rule, Convolution):
            stride = Phases(step.module).counts
            if strides.setdefault(get_weight_id(step.module), stride) != stride:
                reason = "its weight is tied to a convolution with another stride. Untie them"
                raise _create_error(step.name, reason)
    _check_aliasing(model)
    if layers := [step.module for step in graph.steps if isinstance(step.module, Linear)]:
        return list(dict.fromkeys(layers))
    raise _create_error(type(model).__name__, "it needs a Linear or Conv layer")


def count_weight_blocks(model: nn.Module) -> dict[nn.Module, int]:
    """Return the number of members whose matrices each dense layer of an ensemble stacks."""
    counts: dict[nn.Module, int] = {}
    for module in model.modules():
        if average := get_member_average(module):
            counts |= {m: average.members for m in module.children() if isinstance(m, DenseLayer)}
    return counts


def _create_error(name: str, reason: str) -> DsnError:
    return DsnError(f"Cannot constrain the Lipschitz constant of {name}: {reason}.")


def _iterate_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield as `named_modules` does, but skip children of slope-limited and factorized layers."""
    yield name, module
    if not (isinstance(module, SlopeLimited) or get_kernel_factors(module)):
        for child_name, child in module.named_children():
            yield from _iterate_modules(child, f"{name}.{child_name}".removeprefix("."))


def _find_unsupported_reason(module: Any, norm: str) -> str | None:
    parameters = dict(module.named_parameters(recurse=False))
    if isinstance(module, Centring):
        return None
    if isinstance(module, BatchNorm):
        return "its gain depends on the data. Remove it, or use dsn_cli.Centring"
    if isinstance(module, Spline) and module.slopes:
        low, high = module.slopes
        if low >= 1 or high <= -1:
            return f"its slope limits must overlap (-1, 1), got slopes={module.slopes}"
    if not isinstance(module, Linear):
        if not parameters or isinstance(module, SlopeLimited | nn.PReLU):
            return None
        return "its parameters have no rule. Use Linear, Conv and Spline layers"
    if get_kernel_factors(module):
        return None if norm == "l2" else "its weight is factorized for norm='l2'. Use that norm"
    if "weight" not in parameters:
        return "its weight is computed by a parametrization or hook. Remove it"
    if isinstance(module, DenseLayer):
        return None
    if module.groups > 1 or min(max(module.stride), max(module.dilation)) > 1:
        return "use groups=1, and a stride or a dilation but not both"
    return None


def _check_aliasing(model: nn.Module) -> None:
    """Reject a weight that shares memory with anything but the same weight of a tied layer."""
    parameters_by_storage: dict[Any, list[tuple[str, Tensor, bool]]] = {}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            is_weight = isinstance(module, Linear) and name.rpartition(".")[2] == "weight"
            key = parameter.device, parameter.untyped_storage().data_ptr()
            earlier_parameters = parameters_by_storage.setdefault(key, [])
            for other_name, other_parameter, is_other_weight in earlier_parameters:
                is_tied = parameter is other_parameter and is_weight == is_other_weight
                involves_weight = is_weight or is_other_weight
                if involves_weight and not is_tied and _have_overlap(parameter, other_parameter):
                    reason = f"it shares memory with {other_name}. Tie them with"
                    raise _create_error(name, f"{reason} `b.weight = a.weight`, or clone one")
            earlier_parameters.append((name, parameter, is_weight))


def _have_overlap(*tensors: Tensor) -> bool:
    """Return whether the index ranges of these views of one storage intersect."""
    last_indices = (
        t.storage_offset() + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True))
        for t in tensors
    )
    return bool(max(t.storage_offset() for t in tensors) <= min(last_indices))
