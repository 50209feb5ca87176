"""Converts a network with fixed activations to a spline network with the same outputs."""

import copy
import warnings
from typing import Any

import torch
from torch import fx, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.layers import convert_to_table, get_feature_axis
from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.graph.trace import BatchNorm, Linear, Tracer
from dsn_cli.kernels.table import split_table, unpack_table
from dsn_cli.splines.module import Spline

_Convertible = nn.ReLU | nn.LeakyReLU | nn.PReLU
_CURVED_ACTIVATIONS = {
    "gelu",
    "silu",
    "elu",
    "selu",
    "celu",
    "mish",
    "tanh",
    "softplus",
    "relu6",
    "hardswish",
}
_FEATURES_LAST_TYPES = (nn.Embedding, nn.LayerNorm, nn.RMSNorm)
_FEATURES_FIRST_TYPES = (nn.ConvTranspose1d, nn.GroupNorm, nn.InstanceNorm1d)
_PERMUTATION_OPS = ("transpose", "permute", "movedim", "swapaxes")


def to_splines(model: nn.Module, example: torch.Tensor, max_knots: int = 8) -> nn.Module:
    """Return a copy of `model` with an equivalent `Spline` for each ReLU, leaky ReLU and PReLU.

    Each call of an activation, as a module or as a function, gets a separate spline. Curved
    activations such as GELU have no equivalent spline, and remain with a warning.

    Args:
        model: a module that `torch.fx` can trace. It is not modified.
        example: a batch of inputs, which determines each activation's number of features.
        max_knots: the number of knot slots of each spline.

    Raises:
        DsnError: if the model cannot be traced, has neither a convertible activation nor a
            `Spline`, or has an activation whose feature axis cannot be inferred.
    """
    model = copy.deepcopy(model)
    try:
        graph = Tracer().trace(model)
        for error in filter(None, (node.meta.get("error") for node in graph.nodes)):
            raise error
    except Exception as error:  # control flow that depends on the data can raise any exception
        raise DsnError(
            f"torch.fx cannot trace {type(model).__name__} ({error}). "
            "Convert its submodules one at a time."
        ) from error
    traced = fx.GraphModule(model, graph)
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    with torch.no_grad(), evaluation_mode(traced):
        interpreter.run(example)
    node_indices = {node: index for index, node in enumerate(graph.nodes)}
    _check_activations(model, list(node_indices))
    for node in list(node_indices):
        if isinstance(activation := node.meta.get("module"), _Convertible):
            spline = _build_equivalent_spline(activation, node, interpreter.env, max_knots)
            name = f"spline_{node.name}"
            traced.add_submodule(name, spline)
            source = node.all_input_nodes[0]
            if node.meta["in_place"]:
                # Later consumers of the input read the values that the activation wrote to it.
                for consumer in list(source.users):
                    if node_indices[consumer] > node_indices[node]:
                        consumer.replace_input_with(source, node)
            node.op, node.target, node.args, node.kwargs = "call_module", name, (source,), {}
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def _check_activations(model: nn.Module, nodes: list[fx.Node]) -> None:
    """Raise `DsnError` if there is nothing to convert, and warn about curved activations."""
    modules = [node.meta.get("module") for node in nodes]
    names = [type(m).__name__ for m in model.modules()] + [n.meta.get("op_name", "") for n in nodes]
    curved_names = ", ".join(
        sorted({name for name in names if name.lower() in _CURVED_ACTIVATIONS})
    )
    remedy = "Replace each activation with a Spline manually, and train it."
    if not any(isinstance(module, _Convertible | Spline) for module in modules):
        cause = " outside torch's built-in layers"
        if curved_names:
            cause = f", and no spline equals {curved_names}"
        raise DsnError(f"The network has no ReLU, leaky ReLU or PReLU{cause}. {remedy}")
    if curved_names:
        warnings.warn(
            f"No spline equals {curved_names}, so they are not converted. {remedy}", stacklevel=3
        )


@torch.no_grad()
def _build_equivalent_spline(
    activation: Any, node: fx.Node, node_values: dict, max_knots: int
) -> Spline:
    output, axis = node_values[node], _infer_feature_axis(node, node_values)
    if axis is None:  # fall back to the layers that consume the output
        consumers = (user.meta.get("module") for user in node.users)
        axis = next(
            (get_feature_axis(m) for m in consumers if isinstance(m, Linear | BatchNorm)), None
        )
    if axis is None and output.dim() == 3:
        raise DsnError(
            f"Cannot infer which axis of {tuple(output.shape)} has the features of {node.name}. "
            "Replace it with Spline(num_features, dim=…) manually."
        )
    axis = axis or 1
    width = output.shape[axis]
    spline = Spline(width, max_knots, dim=axis).to(output)
    spline_rows = split_table(spline.table)
    activation_rows = unpack_table(*convert_to_table(activation, width, output))
    spline_rows.b2[:], spline_rows.a[0] = activation_rows.b2, activation_rows.a[0]
    return spline


def _infer_feature_axis(node: fx.Node, node_values: dict) -> int | None:
    """Return the feature axis of a node's output, from the nearest preceding layer, or None."""
    module, rank = node.meta.get("module"), node_values[node].dim()
    if (
        rank == 2
        or getattr(module, "num_parameters", 1) > 1
        or isinstance(module, _FEATURES_FIRST_TYPES)
    ):
        return 1
    if isinstance(module, _FEATURES_LAST_TYPES):
        return -1
    if isinstance(module, Linear | BatchNorm | Spline):
        return get_feature_axis(module)
    for source in node.all_input_nodes:
        if getattr(node_values[source], "ndim", 0) != rank:
            continue
        if axis := _infer_feature_axis(source, node_values):
            if node.meta["op_name"] not in _PERMUTATION_OPS:
                return axis
            marker = torch.empty([1 + (n == axis % rank) for n in range(rank)])
            permuted = getattr(marker, node.meta["op_name"])(*node.args[1:], **node.kwargs)
            return -1 if permuted.shape[-1] == 2 else permuted.shape.index(2)
    return None
