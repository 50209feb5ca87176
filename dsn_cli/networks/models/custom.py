"""A custom network, built by the function that `model._target_` names."""

import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import invalidate_caches
from pathlib import Path

import torch
from torch import nn

from dsn_cli import trust
from dsn_cli.config.models import ActivationConfig, CustomModelConfig
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface


def build(model: CustomModelConfig, _: ActivationConfig, interface: Interface) -> nn.Module:
    """Import and call `model.target`, and validate the result on a batch of zeros.

    Raises:
        DsnError: if the code is untrusted or fails, or it does not return a trainable module with
            outputs of shape (batch, interface.outputs).
    """
    directory, name = trust.get_trusted_directory(model.model_dump(by_alias=True)), model.target
    if sys.path[:1] != [directory]:
        sys.path.insert(0, directory)
    invalidate_caches()
    with _translate_errors(f"Cannot import {name} from {directory} or your packages", directory):
        function = pkgutil.resolve_name(name)
    with _translate_errors(f"{name}(input_shape, outputs, …) failed", directory):
        body = function(interface.input_shape, interface.outputs, **model.model_extra or {})
    if not isinstance(body, nn.Module):
        raise DsnError(f"{name} returned a {type(body).__name__}. Return a torch.nn.Module.")
    batch, expected_shape = torch.zeros(2, *interface.input_shape), (2, interface.outputs)
    with _translate_errors(f"The network of {name} fails on {tuple(batch.shape)}", directory):
        outputs = body.eval()(batch)  # this also initializes lazy layers
    if (actual_shape := getattr(outputs, "shape", None)) != expected_shape:
        actual_shape = (
            f"a {type(outputs).__name__}" if actual_shape is None else tuple(actual_shape)
        )
        raise DsnError(
            f"For 2 samples, the network of {name} returns {actual_shape}. Return {expected_shape}."
        )
    if not outputs.requires_grad and torch.is_grad_enabled():
        raise DsnError(f"The network of {name} has no trainable parameter. Add one.")
    return body.train()


@contextmanager
def _translate_errors(message: str, directory: str) -> Iterator[None]:
    """Re-raise any exception as a DsnError with `message` and its last frame in `directory`."""
    try:
        yield
    except Exception as error:  # the user's code can fail in any way
        frames = traceback.extract_tb(error.__traceback__)
        locations = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in frames
            if _is_user_file(frame.filename, directory)
        ]
        text = " ".join(str(error).split())[:300]
        cause = f"{type(error).__name__}: {text}{locations[-1] if locations else ''}"
        raise DsnError(f"{message}. {cause}. Check that code and the model's keys.") from error


def _is_user_file(file: str, directory: str) -> bool:
    return Path(file).is_relative_to(directory) and "site-packages" not in file
