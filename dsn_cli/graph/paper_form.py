"""Converts a model's layers to the paper form, which `splines.paper_form` defines."""

import torch
from torch import nn

from dsn_cli.graph.affine import compute_layer_affine
from dsn_cli.graph.layers import Layer, find_layers
from dsn_cli.kernels.table import unpack_table
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.members import MemberAverage
from dsn_cli.splines.paper_form import PaperLayer


def paper_form(model: nn.Module) -> list[PaperLayer]:
    """Return the paper form of each layer of neurons in `model`, in execution order.

    An ensemble has block-diagonal weights, and its average is a last layer of linear neurons.
    """
    averages = (module for module in model.modules() if isinstance(module, MemberAverage))
    return [*compute_neuron_layers(model), *map(compute_average_layer, averages)]


def compute_average_layer(average: MemberAverage) -> PaperLayer:
    """Return the paper form of `average`: linear neurons that each sum one output's members."""
    matrix = average.compute_matrix()
    scale, no_knots = matrix.amax(1), matrix.new_zeros(len(matrix), 1)
    zeros = torch.zeros_like(scale)
    return PaperLayer(matrix.sign(), zeros, scale, no_knots, no_knots, scale, zeros)


def compute_neuron_layers(model: nn.Module) -> list[PaperLayer]:
    """Return the paper form of each result of `find_layers`: the layers that are trained."""
    return [compute_paper_layer(layer) for layer in find_layers(model)]


@torch.no_grad()
def compute_paper_layer(layer: Layer) -> PaperLayer:
    """Return the paper form of `layer`, in float64 on the CPU.

    A neuron with v = 0 is constant. It gets w = (1, 0, …) and no knots.
    """
    template = layer.get_template_tensor()
    # Apple's GPUs have no float64.
    template = template.new_empty(0, dtype=torch.float32 if template.is_mps else torch.float64)
    rows, shift = (
        tensor.detach().cpu().double() for tensor in compute_layer_affine(layer, template)
    )
    c0, c1, alpha, t = (
        tensor.detach().cpu().double() for tensor in unpack_table(*layer.get_spline_table(template))
    )
    scale = rows.abs().amax(1)
    is_constant = scale == 0
    divisor = torch.where(is_constant, 1, scale)
    weights = rows / divisor[:, None]
    weights[is_constant, 0] = 1
    constant_offset = torch.where(is_constant, (alpha * torch.relu(shift - t)).sum(0), 0)
    columns = None
    if isinstance(layer.activation, ColumnSplines):
        columns = layer.activation.get_input_indices().cpu()
    return PaperLayer(
        rows=weights,
        b1=c0 + c1 * shift + constant_offset,
        b2=c1 * scale,
        a=(alpha * scale).T,
        tau=((t - shift) / divisor).T,
        scale=scale,
        shift=shift.clone(),
        columns=columns,
        blocks=getattr(layer.sources[0].linear, "members", 1),
    )
