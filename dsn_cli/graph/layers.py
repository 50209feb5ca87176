"""Finds the neurons of any torch model: each activation with the affine maps at its input.

Pickles from earlier releases refer to `Layer` and `Source` by this module's path.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.trace import Activation, BatchNorm, Linear, ParallelWrapper, trace_model
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.fixed import Absolute, Centring
from dsn_cli.splines.module import Spline
from dsn_cli.splines.shrinkage.block import Shrinkage


@dataclass(frozen=True)
class Source:
    """One summand of a neuron's input: norm(linear(x)). With neither, it is a skip connection."""

    linear: Linear | None = None
    norm: BatchNorm | None = None


class NormCoefficients(NamedTuple):
    """The map weight·(x − mean)/√(variance + eps) + bias. Each tensor has shape (channels,)."""

    mean: Tensor
    variance: Tensor
    eps: float
    weight: Tensor | None
    bias: Tensor | None


def get_norm_coefficients(norm: Any) -> NormCoefficients:
    """Return the map that a batch normalization with running statistics applies in evaluation."""
    if isinstance(norm, Centring):  # its `forward` ignores `running_var`, `eps` and `weight`
        mean: Any = norm.running_mean
        return NormCoefficients(mean, torch.ones_like(mean), 0.0, None, norm.bias)
    return NormCoefficients(norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)


def fold_batch_norm(
    rows: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return v and β of gain·(rows·x + bias − mean)/√variance + shift.

    `rows` is (…, fan-in), and the other tensors are (…). `variance` includes the epsilon.
    """
    # The running statistics compensate for the norm of v and the bias, so neither gets a gradient.
    row_norms = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).clamp_min(1e-30)
    rows = rows * (row_norms.detach() / row_norms)
    gain = variance.rsqrt() if gain is None else variance.rsqrt() * gain
    bias = (bias.detach() - mean) * gain
    return rows * gain[..., None], bias if shift is None else bias + shift


@dataclass(frozen=True)
class Layer:
    """`width` neurons that compute ρ(v·x + β). Without an activation, ρ is the identity."""

    activation: Activation | ColumnSplines | None
    sources: tuple[Source, ...]
    width: int

    def get_spline_table(self, template: Tensor) -> tuple[Tensor, Tensor]:
        """Return ρ as the spline op's `table` and `live`; see `convert_to_table`."""
        return convert_to_table(self.activation, self.width, template)

    def modules(self) -> list[nn.Module]:
        """Return the activation, then the linear and normalization modules."""
        modules = [self.activation, *(m for s in self.sources for m in (s.linear, s.norm))]
        return [module for module in modules if module is not None]

    def get_template_tensor(self) -> Tensor:
        """Return a tensor with the layer's dtype and device: the spline's table if there is one."""
        return next(t for m in self.modules() for t in (*m.parameters(), *m.buffers()))


def convert_to_table(
    activation: nn.Module | None, width: int, template: Tensor
) -> tuple[Tensor, Tensor]:
    """Express an activation differentiably as the arguments of the spline op.

    Args:
        activation: an `Activation`, a `ColumnSplines`, or None for the identity.
        width: the number of neurons, C.
        template: a tensor with the dtype and device of the table.

    Returns:
        `table`, (2 + 2K, C) for K knot slots, and `live`, (C,): the number of slots in use.
    """
    if isinstance(activation, Spline):
        return activation.table.to(template.dtype), activation.live
    if isinstance(activation, ColumnSplines):
        return activation.to_table(template.dtype)
    zero = template.new_zeros(width)
    if isinstance(activation, nn.PReLU):
        left_slope = zero + activation.weight
    elif isinstance(activation, nn.LeakyReLU):
        left_slope = zero + activation.negative_slope
    elif isinstance(activation, Absolute):
        left_slope = zero - 1
    else:
        left_slope = zero + (activation is None)
    table = torch.stack([zero, left_slope, 1 - left_slope, zero])
    return table, torch.ones_like(zero, dtype=torch.int32)


def get_feature_axis(module: nn.Module) -> int:
    """Return the input dimension that indexes the features of `module`."""
    if isinstance(module, Spline):
        return module.dim
    return -1 if isinstance(module, nn.Linear) else 1


class SourceNodes(NamedTuple):
    """A `Source` in the graph: its input node, and the nodes of its modules."""

    source: Source
    input_node: fx.Node
    nodes: tuple[fx.Node, ...] = ()


def match_layer(node: fx.Node, rank: int | None = None) -> tuple[Layer, list[SourceNodes]] | None:
    """Return the layer whose output is `node`, with the nodes of its sources, or None.

    `rank` is the number of dimensions of that output, including the batch, if it is known.
    """
    activation = node.meta.get("module")
    if isinstance(activation, ColumnSplines):
        term = SourceNodes(Source(), node.all_input_nodes[0])
        return Layer(activation, (term.source,), activation.num_features), [term]
    if isinstance(activation, Activation):
        terms = _match_sources(node.all_input_nodes[0], rank)
    elif isinstance(activation, Linear) or _is_fixed_norm(activation):
        activation, terms = None, _match_sources(node, rank)
    else:
        return None
    modules = [source_node.meta["module"] for term in terms for source_node in term.nodes]
    if isinstance(activation, Spline):
        modules.append(activation)
        if not _have_same_neurons(modules, rank):
            modules, terms = [activation], [SourceNodes(Source(), node.all_input_nodes[0])]
    has_neuron_slopes = isinstance(activation, nn.PReLU) and activation.num_parameters > 1
    sized_modules = [*modules, activation] if has_neuron_slopes else modules
    if not modules or not _have_same_neurons(sized_modules, rank):
        return None
    return Layer(activation, tuple(term.source for term in terms), _get_width(modules[0])), terms


def _match_sources(node: fx.Node, rank: int | None) -> list[SourceNodes]:
    """Split the value of `node` into summands of the form norm(linear(x))."""
    summands = [arg for arg in node.args if isinstance(arg, fx.Node)]
    if node.meta.get("op_name") == "add" and len(summands) == 2 and not node.kwargs:
        return [term for summand in summands for term in _match_sources(summand, rank)]
    norm, nodes = None, []
    if _is_fixed_norm(node.meta.get("module")):
        norm, nodes, node = node.meta["module"], [node], node.all_input_nodes[0]
    linear = node.meta.get("module")
    if isinstance(linear, Linear) and _have_same_neurons([linear, norm or linear], rank):
        return [SourceNodes(Source(linear, norm), node.all_input_nodes[0], (*nodes, node))]
    return [SourceNodes(Source(None, norm), node, tuple(nodes))]


def _is_fixed_norm(module: object) -> bool:
    return isinstance(module, BatchNorm) and module.running_var is not None


def _get_width(module: nn.Module) -> int:
    names = ("out_features", "out_channels", "num_features", "num_parameters")
    return next(getattr(module, name) for name in names if hasattr(module, name))


def _have_same_neurons(modules: Sequence, rank: int | None) -> bool:
    """Return whether the widths and feature axes match. With an unknown rank, only widths count."""
    rank = rank or next((len(m.kernel_size) + 2 for m in modules if hasattr(m, "kernel_size")), 1)
    return len({(_get_width(module), get_feature_axis(module) % rank) for module in modules}) == 1


def find_layers(model: nn.Module) -> list[Layer]:
    """Return the model's layers of neurons in execution order. Each `Spline` is in exactly one."""
    traced_layers, layers = list(_iterate_layers(model)), []
    unassigned_splines = {
        m: Layer(m, (Source(),), m.num_features) for m in model.modules() if isinstance(m, Spline)
    }
    for layer in traced_layers:
        spline = layer.activation
        if not isinstance(spline, Spline):
            layers.append(layer)
            continue
        if any(
            other_layer.activation is spline and other_layer != layer
            for other_layer in traced_layers
        ):
            # A shared spline has no unique w, so it and each of its sources form separate layers.
            layers += [Layer(None, (s,), layer.width) for s in layer.sources if s != Source()]
            layer = Layer(spline, (Source(),), layer.width)
        if unassigned_splines.pop(spline, None):
            layers.append(layer)
    return [*layers, *unassigned_splines.values()]


def _iterate_layers(model: nn.Module) -> Iterator[Layer]:
    """Yield the layers of `model`, or those of each child if `model` cannot be traced."""
    if isinstance(model, Shrinkage):
        if isinstance(model.activation, Activation):
            yield Layer(model.activation, (Source(model.bank),), model.neurons)  # type: ignore[arg-type]
        return
    try:
        nodes = trace_model(model)
    except DsnError:
        yield from (layer for child in model.children() for layer in _iterate_layers(child))
        return
    matches = {node: match for node in nodes if (match := match_layer(node))}
    interior_nodes = {
        n
        for output_node, (_, terms) in matches.items()
        for term in terms
        for n in term.nodes
        if n is not output_node
    }
    for node in nodes:
        module = node.meta.get("module")
        if node in matches:
            if node not in interior_nodes:
                yield matches[node][0]
        elif module is not None and (
            node.meta.get("error")
            or isinstance(module, ParallelWrapper)
            or any(isinstance(submodule, Spline) for submodule in module.modules())
        ):
            submodules = [module] if isinstance(module, Shrinkage) else module.children()
            yield from (layer for submodule in submodules for layer in _iterate_layers(submodule))
