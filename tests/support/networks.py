"""Builds the built-in models without config validation, so that any size can be tested."""

import torch

from dsn_cli.config.models import ActivationConfig, CnnConfig, MlpConfig, ResnetConfig
from dsn_cli.networks.models import build_body


def make_body_builder(
    model="mlp", hidden=(), channels=(), activation="spline", max_knots=8, **model_options
):
    """Return a function that builds a new network body for an `Interface`."""
    config_class = {"mlp": MlpConfig, "cnn": CnnConfig, "resnet": ResnetConfig}[model]
    config = config_class.model_construct(
        hidden=hidden, channels=channels, **{"batch_norm": False} | model_options
    )
    activation_config = ActivationConfig(name=activation, max_knots=max_knots, init="relu")
    return lambda interface: build_body(config, activation_config, interface)


def randomize_state(model, seed=0):
    """Randomize the state of `model` in place, and return it in float64 and evaluation mode."""
    torch.manual_seed(seed)
    for name, tensor in model.double().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("var") else -1.5, 1.5)
        elif name.endswith("live"):
            tensor.random_(4)
    return model.eval()
