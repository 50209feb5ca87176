"""He et al.'s CIFAR network of depth 6n + 2, with 1 × 1 projections between stages."""

import math
from collections import OrderedDict
from typing import TYPE_CHECKING

from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.networks.models.layers import (
    create_activation,
    create_convolution,
    create_dense_layers,
)
from dsn_cli.networks.models.limits import LayerSize, list_dense_layers
from dsn_cli.networks.network import Interface

if TYPE_CHECKING:
    from dsn_cli.config.models import ActivationConfig, ResnetConfig


class Residual(nn.Module):
    """Computes branch(x) + shortcut(x)."""

    def __init__(self, branch: nn.Sequential, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class Subsample(nn.Module):
    """Selects every second row and column."""

    def forward(self, x: Tensor) -> Tensor:
        return x[:, :, ::2, ::2]


def _create_projection(in_channels: int, out_channels: int) -> nn.Module:
    # With AVX2, torch 2.14 corrupts the heap in the backward pass of a narrow 1 × 1 convolution
    # of stride 2. The names "0" and "1" are keys of the stored `state_dict`.
    conv, norm = create_convolution(in_channels, out_channels, True, kernel_size=1)
    return nn.Sequential(OrderedDict({"subsample": Subsample(), "0": conv, "1": norm}))


def list_layers(model: ResnetConfig, interface: Interface) -> list[LayerSize]:
    """Return the 3 × 3 convolutions and the dense layers. The projections are negligible."""
    if len(interface.input_shape) != 3:
        raise DsnError("model=resnet needs images. Use model=mlp, or model=cnn for signals.")
    in_channels, *sizes = interface.input_shape
    layers = []
    for stage, channels in enumerate(model.channels):
        positions = math.prod(math.ceil(size / 2**stage) for size in sizes)
        for _ in range((model.depth - 2) // 3 + (stage == 0)):
            layers.append(LayerSize(9 * in_channels, channels, positions, "model.channels"))
            in_channels = channels
    return layers + list_dense_layers([in_channels, *model.hidden, interface.outputs])


def build(model: ResnetConfig, activation: ActivationConfig, interface: Interface) -> nn.Module:
    """Return the stem, the residual stages, global average pooling and the dense layers."""
    in_channels = model.channels[0]
    modules = [
        *create_convolution(interface.input_shape[0], in_channels, True),
        create_activation(activation, in_channels),
    ]
    for stage, channels in enumerate(model.channels):
        for block in range((model.depth - 2) // 6):
            is_downsampling = stage > 0 and block == 0
            stride = 2 if is_downsampling else 1
            branch = nn.Sequential(
                *create_convolution(in_channels, channels, True, stride=stride),
                create_activation(activation, channels),
                *create_convolution(channels, channels, True),
            )
            shortcut = (
                _create_projection(in_channels, channels) if is_downsampling else nn.Sequential()
            )
            modules += [Residual(branch, shortcut), create_activation(activation, channels)]
            in_channels = channels
    head = create_dense_layers(activation, [in_channels, *model.hidden, interface.outputs])
    return nn.Sequential(*modules, nn.AdaptiveAvgPool2d(1), *head)
