"""The builders that `model=` selects. Each is a module of that name, with these functions:

- `build(model, activation, interface, **sizes)` returns the body.
- `list_layers(model, interface, **sizes)`, optional, returns its `limits.LayerSize`s.
- `choose_sizes(model, interface)` and `read_sizes(model, state)`, optional, return the `sizes` that
  the config does not set: for a new body, and for a stored one.
- `adapt_body(body, inputs)`, optional, initializes a new body from the training inputs.
"""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from dsn_cli.networks.models.limits import check_size
from dsn_cli.networks.network import Interface

if TYPE_CHECKING:
    from dsn_cli.config.models import ActivationConfig, ModelConfig


def build_body(
    model: ModelConfig,
    activation: ActivationConfig,
    interface: Interface,
    sizes: Mapping[str, int] | None = None,
    batch_size: int = 1,
) -> nn.Module:
    """Build the layers between the input and the output scaling, using torch's global RNG.

    Args:
        sizes: the result of `read_sizes`, to rebuild a stored body. None chooses new sizes.
        batch_size: the training batch size, for the limit on activations.

    Raises:
        DsnError: if the model is incompatible with the interface, or exceeds a size limit.
    """
    builder = _import_builder(model)
    if sizes is None:
        sizes = builder.choose_sizes(model, interface) if hasattr(builder, "choose_sizes") else {}
    if hasattr(builder, "list_layers"):
        check_size(builder.list_layers(model, interface, **sizes), activation, batch_size)
    return builder.build(model, activation, interface, **sizes)


def read_sizes(model: ModelConfig, state: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes that a body's `state_dict` records and its config does not."""
    builder = _import_builder(model)
    return builder.read_sizes(model, state) if hasattr(builder, "read_sizes") else {}


def adapt_body(model: ModelConfig, body: nn.Module, inputs: Tensor) -> None:
    """Initialize a new body from its scaled training `inputs`, of shape (rows, *input_shape)."""
    if hasattr(builder := _import_builder(model), "adapt_body"):
        builder.adapt_body(body, inputs)


def _import_builder(model: ModelConfig) -> ModuleType:
    return import_module(f"{__name__}.{model.name}")
