"""Size limits that reject an oversized model before any of its tensors is allocated."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from dsn_cli.errors import DsnError

if TYPE_CHECKING:
    from dsn_cli.config.models import ActivationConfig

MAX_PARAMETERS = 10**9
MAX_BATCH_ACTIVATIONS = 10**10


class LayerSize(NamedTuple):
    """A dense or convolutional layer with its activation.

    Attributes:
        fan_in: the number of weights of one neuron.
        width: the number of neurons, or output channels.
        positions: the number of outputs of one neuron for one sample.
        key: the config key that sets `width`.
    """

    fan_in: int
    width: int
    positions: int
    key: str


def list_dense_layers(widths: Sequence[int]) -> list[LayerSize]:
    """Return the layer sizes for `widths`: the number of inputs, then each layer's width."""
    return [LayerSize(*pair, 1, "model.hidden") for pair in itertools.pairwise(widths)]


def check_size(layers: Sequence[LayerSize], activation: ActivationConfig, batch_size: int) -> None:
    """Raise a DsnError if the parameters, or the activations of one batch, exceed their limit."""
    # A spline has two affine coefficients, and an amplitude and a position for each knot.
    spline_size = 2 + 2 * activation.max_knots if activation.name == "spline" else 0
    parameter_count = sum(layer.width * (layer.fan_in + 1 + spline_size) for layer in layers)
    if parameter_count > MAX_PARAMETERS:
        largest_layer = max(layers, key=lambda layer: layer.width * (layer.fan_in + spline_size))
        knots_hint = " or activation.max_knots" if spline_size > largest_layer.fan_in else ""
        raise DsnError(
            f"The model has {parameter_count:,} parameters, over the limit of {MAX_PARAMETERS:,}. "
            f"Lower {largest_layer.key}{knots_hint}."
        )
    activation_count = batch_size * sum(layer.width * layer.positions for layer in layers)
    if activation_count > MAX_BATCH_ACTIVATIONS:
        largest_layer = max(layers, key=lambda layer: layer.width * layer.positions)
        raise DsnError(
            f"A batch of {batch_size:,} samples has {activation_count:,} activations, over the "
            f"limit of {MAX_BATCH_ACTIVATIONS:,}. Lower train.batch_size or {largest_layer.key}."
        )
