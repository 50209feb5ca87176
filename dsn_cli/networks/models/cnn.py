"""Stages of convolutions and pooling, on signals, images or volumes."""

import math

from torch import nn

from dsn_cli.config.models import ActivationConfig, CnnConfig
from dsn_cli.errors import DsnError
from dsn_cli.networks.models.layers import (
    create_activation,
    create_convolution,
    create_dense_layers,
)
from dsn_cli.networks.models.limits import LayerSize, list_dense_layers
from dsn_cli.networks.network import Interface


def list_layers(model: CnnConfig, interface: Interface) -> list[LayerSize]:
    """Return the convolutions, followed by the dense layers."""
    in_channels, *sizes = interface.input_shape
    if not 1 <= len(sizes) <= 3:
        raise DsnError(
            "model=cnn needs images, or arrays with channels such as (rows, 2, 64), but the sample "
            f"shape is {interface.input_shape}. Use model=mlp."
        )
    layers, kernel_size = [], model.kernel_size
    for channels in model.channels:
        for stride in _list_strides(model):
            sizes = [max((size - 2 + kernel_size % 2) // stride + 1, 0) for size in sizes]
            fan_in, in_channels = in_channels * kernel_size ** len(sizes), channels
            layers.append(LayerSize(fan_in, channels, math.prod(sizes), "model.channels"))
        if model.pool != "stride":
            sizes = [size // 2 for size in sizes]
    if min(sizes) < 1:
        shape = " × ".join(map(str, interface.input_shape[1:]))
        raise DsnError(
            f"{len(model.channels)} stages reduce the size {shape} to 0. Shorten model.channels."
        )
    return layers + list_dense_layers(
        [in_channels * math.prod(sizes), *model.hidden, interface.outputs]
    )


def build(model: CnnConfig, activation: ActivationConfig, interface: Interface) -> nn.Module:
    """Return the convolutional stages, followed by the dense layers."""
    in_channels, axis_count = interface.input_shape[0], len(interface.input_shape) - 1
    modules: list[nn.Module] = []
    for channels in model.channels:
        for stride in _list_strides(model):
            modules += create_convolution(
                in_channels, channels, model.batch_norm, model.kernel_size, stride, axis_count
            )
            modules.append(create_activation(activation, channels))
            in_channels = channels
        if model.pool != "stride":
            modules.append(getattr(nn, f"{model.pool.title()}Pool{axis_count}d")(2))
    first_dense_layer = list_layers(model, interface)[-1 - len(model.hidden)]
    widths = [first_dense_layer.fan_in, *model.hidden, interface.outputs]
    return nn.Sequential(
        *modules,
        *create_dense_layers(activation, widths, use_centering=model.batch_norm == "centre"),
    )


def _list_strides(model: CnnConfig) -> list[int]:
    """Return the stride of each convolution in a stage."""
    return [1] * (model.convs_per_stage - 1) + [2 if model.pool == "stride" else 1]
