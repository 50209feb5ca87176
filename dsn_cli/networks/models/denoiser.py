"""A chain of nonexpansive shrinkage blocks."""

import math

from torch import nn

from dsn_cli.config.models import ActivationConfig, DenoiserConfig
from dsn_cli.networks.models.layers import create_activation
from dsn_cli.networks.models.limits import LayerSize
from dsn_cli.networks.network import Interface
from dsn_cli.splines.shrinkage import block
from dsn_cli.splines.shrinkage.filters import COPY_COUNT


def list_layers(model: DenoiserConfig, interface: Interface) -> list[LayerSize]:
    """Return the filter bank of each block."""
    channels, *sizes = interface.input_shape
    fan_in = channels * model.filter_size**2
    key = "data.patch_size, model.filters or model.blocks"
    return [LayerSize(fan_in, model.filters, math.prod(sizes), key)] * model.blocks


def build(model: DenoiserConfig, activation: ActivationConfig, interface: Interface) -> nn.Module:
    """Return `model.blocks` shrinkage blocks, whose input is in units of the noise level."""
    noise = 1 / (model.blocks * (model.averaged or 1))
    sizes = interface.outputs, model.filters, model.filter_size

    def create_baseline_activation() -> nn.Module | None:
        """Return a baseline activation with slopes in [−1, 1], or None for the block's spline."""
        if activation.name == "spline":
            return None
        module = create_activation(activation, model.filters // COPY_COUNT)
        if isinstance(module, nn.PReLU):
            nn.utils.parametrize.register_parametrization(module, "weight", nn.Tanh())
        return module

    blocks = [
        block.Shrinkage(*sizes, noise, activation.max_knots, create_baseline_activation())
        for _ in range(model.blocks)
    ]
    return block.Denoiser(blocks, model.averaged)
