"""A fully connected network or ensemble, which for a table can start with input splines."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dsn_cli.config.models import ActivationConfig, MlpConfig
from dsn_cli.errors import DsnError
from dsn_cli.networks.models import additive
from dsn_cli.networks.models.layers import create_dense_layers
from dsn_cli.networks.models.limits import LayerSize, list_dense_layers
from dsn_cli.networks.network import Interface
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.members import MemberAverage

# The factor on torch's initial weights of the layer after the input splines.
_FIRST_LAYER_SCALE = 0.3


def choose_sizes(model: MlpConfig, interface: Interface) -> dict[str, int]:
    """Return the sizes of new input splines: fewer and coarser per column for a wide table."""
    if not model.input_splines:
        return {}
    if len(interface.input_shape) > 1:
        raise DsnError("model.input_splines is for tables, but the inputs are images. Remove it.")
    if model.is_additive:
        return additive.choose_sizes(interface)
    numeric_count = max(sum(interface.get_numeric_mask()), 1)
    return {
        "segments": min(max(512 // numeric_count, 6), 32),
        "copies": min(max(56 // numeric_count, 1), 8),
    }


def read_sizes(model: MlpConfig, state: Mapping[str, Any]) -> dict[str, int]:
    """Read the input splines' sizes from their first part, which holds any numeric columns."""
    if not model.input_splines:
        return {}
    _, segments, spline_count = state["0.parts.0.slopes"].shape
    return {"segments": segments, "copies": spline_count // model.members}


def list_layers(model: MlpConfig, interface: Interface, **sizes: int) -> list[LayerSize]:
    """Return the dense layers. Input splines widen the first one."""
    input_count = math.prod(interface.input_shape)
    if model.input_splines:
        input_count += sum(interface.get_numeric_mask()) * (sizes["copies"] - 1)
    layers = list_dense_layers([input_count, *model.hidden, interface.outputs])
    if model.members == 1:
        return layers
    key = "model.members or model.hidden"
    return [layer._replace(width=model.members * layer.width, key=key) for layer in layers]


def build(
    model: MlpConfig, activation: ActivationConfig, interface: Interface, **sizes: int
) -> nn.Module:
    """Return the dense layers, preceded by input splines of the given `sizes` if enabled.

    An ensemble ends with a `MemberAverage`, so `body[:-1]` returns the outputs of all members.
    """
    if model.is_additive:
        return additive.build_additive_body(interface, model.members, **sizes)
    input_splines, input_count = None, math.prod(interface.input_shape)
    if model.input_splines:
        input_splines = ColumnSplines(interface.get_numeric_mask(), members=model.members, **sizes)
        input_count = input_splines.num_features // model.members
    flatten, *layers = create_dense_layers(
        activation,
        [input_count, *model.hidden, interface.outputs],
        model.dropout,
        members=model.members,
        shares_inputs=input_splines is None,
    )
    if model.members > 1:
        layers.append(MemberAverage(model.members, interface.outputs))
    return nn.Sequential(input_splines or flatten, *layers)


def adapt_body(body: nn.Sequential, inputs: Tensor) -> None:
    """Initialize the input splines from scaled `inputs`, or zero constant columns' weights."""
    if isinstance(first_module := body[0], ColumnSplines):
        for segments in first_module.get_parts():
            segments.initialize_from_data(inputs)
        if (weight := body[1].get_parameter("weight")).requires_grad:
            weight.data *= _FIRST_LAYER_SCALE
        else:  # an additive model has no symmetry to break
            for segments in first_module.get_parts():
                segments.slopes.data.zero_()
    elif inputs.dim() == 2:
        # A column that is constant in training gets no gradient, and must not act on other data.
        linear = next(module for module in body if isinstance(module, nn.Linear))
        linear.weight.data[:, inputs.amin(0) == inputs.amax(0)] = 0
