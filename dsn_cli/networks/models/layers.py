"""The layer factories that the built-in models share."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from dsn_cli.splines.fixed import Absolute, Centring, GroupSort
from dsn_cli.splines.members import MemberDropout, MemberLinear
from dsn_cli.splines.module import Spline

if TYPE_CHECKING:
    from dsn_cli.config.models import ActivationConfig

_MAX_ORTHOGONAL_INIT_WIDTH = 16
_ACTIVATIONS: dict[str, Callable[[ActivationConfig, int], nn.Module]] = {
    "spline": lambda config, width: Spline(width, config.max_knots, config.init),
    "relu": lambda config, width: nn.ReLU(),
    "leaky_relu": lambda config, width: nn.LeakyReLU(config.negative_slope),
    "prelu": lambda config, width: nn.PReLU(width),
    "abs": lambda config, width: Absolute(),
    "groupsort": lambda config, width: GroupSort(),
}


def create_activation(activation: ActivationConfig, width: int) -> nn.Module:
    """Return the activation module for `width` neurons or channels."""
    return _ACTIVATIONS[activation.name](activation, width)


def create_dense_layers(
    activation: ActivationConfig,
    widths: Sequence[int],
    dropout: float = 0.0,
    use_centering: bool = False,
    members: int = 1,
    shares_inputs: bool = True,
) -> list[nn.Module]:
    """Return a flattening layer followed by fully connected layers.

    With spline activations, the last layer also has a spline, initialized as the identity.

    Args:
        activation: the activation of the hidden layers.
        widths: the number of inputs, followed by the width of each layer.
        dropout: the dropout probability after each hidden activation.
        use_centering: whether hidden layers have a `Centring` layer instead of a bias.
        members: the number of independent networks, each of which has these `widths`.
        shares_inputs: whether all members read the same inputs, instead of a block each.
    """
    networks = [_create_linears(widths) for _ in range(members)]
    linears: list[Any] = networks[0]
    if members > 1:
        linears = [MemberLinear(layers) for layers in zip(*networks, strict=True)]
        if shares_inputs:
            stacked_state = linears[0].state_dict()
            linears[0] = nn.Linear(widths[0], members * widths[1], device="meta")
            linears[0].load_state_dict(stacked_state, assign=True)
    modules: list[nn.Module] = [nn.Flatten()]
    for linear in linears[:-1]:
        width = linear.out_features
        modules.append(linear)
        if use_centering:
            linear.register_parameter("bias", None)
            modules.append(Centring(width))
        modules.append(create_activation(activation, width))
        if dropout:
            modules.append(MemberDropout(dropout, members) if members > 1 else nn.Dropout(dropout))
    modules.append(linears[-1])
    if activation.name == "spline":
        modules.append(Spline(members * widths[-1], activation.max_knots, "identity"))
    return modules


def _create_linears(widths: Sequence[int]) -> list[nn.Linear]:
    linears = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    for weight in (linear.weight for linear in linears):
        # Random weight rows of a narrow layer are often nearly parallel, and remain so.
        if max(weight.shape) <= _MAX_ORTHOGONAL_INIT_WIDTH:
            nn.init.orthogonal_(weight, gain=weight.norm().item() / math.sqrt(min(weight.shape)))
    return linears


def create_convolution(
    in_channels: int,
    out_channels: int,
    normalization: bool | str,
    kernel_size: int = 3,
    stride: int = 1,
    axis_count: int = 2,
) -> list[nn.Module]:
    """Return a convolution with padding (kernel_size − 1) // 2, and its normalization layer.

    Args:
        normalization: True for batch normalization, "centre" for `Centring`, False for none. The
            convolution has a bias only without normalization.
        axis_count: the number of spatial axes, from 1 to 3.
    """
    conv = getattr(nn, f"Conv{axis_count}d")(
        in_channels,
        out_channels,
        kernel_size,
        stride,
        (kernel_size - 1) // 2,
        bias=not normalization,
    )
    normalization_class = (
        Centring if normalization == "centre" else getattr(nn, f"BatchNorm{axis_count}d")
    )
    return [conv, normalization_class(out_channels)] if normalization else [conv]
