"""Versioned tensor files that load with `weights_only=True`, and networks stored in them."""

import io
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from dsn_cli.config.migrations import migrate_model_file
from dsn_cli.config.models import ActivationConfig, ModelConfig
from dsn_cli.errors import DsnError
from dsn_cli.files import check_format, write_bytes
from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.networks.models import build_body, read_sizes
from dsn_cli.networks.network import Interface, Network, Scaling, wrap_body
from dsn_cli.networks.orthogonal import build_unfactorized_state
from dsn_cli.networks.residual_model import ResidualModel

MODEL_FORMAT = 4
# Relative to the largest probe output; large enough for rounding on another device.
_PROBE_TOLERANCE = 1e-2


def _serialize_tensors(version: int, content: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save({"format": version, **content}, buffer)
    return buffer.getvalue()


def save_tensors(path: Path, version: int, content: dict[str, Any]) -> None:
    """Write `content` atomically and durably, with `version` under the key "format"."""
    write_bytes(path, _serialize_tensors(version, content), durable=True)


def _describe_source(source: Path | bytes) -> str:
    return "The serialized model" if isinstance(source, bytes) else str(source)


def load_tensors(source: Path | bytes, max_version: int, remedy: str) -> dict[str, Any]:
    """Load a file written by `save_tensors` onto the CPU.

    Args:
        source: the file, or its content.
        max_version: the latest supported format.
        remedy: the sentence that ends the error message for a damaged file.

    Raises:
        DsnError: if the file is damaged or has a later format.
    """

    def open_source() -> Path | io.BytesIO:
        return io.BytesIO(source) if isinstance(source, bytes) else source

    try:
        # torch does not check the archive's checksums, so a corrupted file would load.
        with zipfile.ZipFile(open_source()) as archive:
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        content = torch.load(open_source(), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can fail in any way
        raise DsnError(f"{_describe_source(source)} is damaged. {remedy}") from error
    check_format(content, max_version, _describe_source(source))
    return content


def build_body_state(network: Network, model: ModelConfig, state: dict[str, Any]) -> dict[str, Any]:
    """Return the stored form of `state`, with probe outputs to detect changes in custom code."""
    state = {k: v.cpu().contiguous() if isinstance(v, Tensor) else v for k, v in state.items()}
    return {"body": state, "probe": _compute_probe_outputs(network) if model.is_user_code else None}


def load_body_state(network: Network, stored: dict[str, Any]) -> None:
    """Load the result of `build_body_state` into `network.body`.

    Raises:
        DsnError: if the weights do not match the body, or the probe outputs differ.
    """
    try:
        network.body.load_state_dict(stored["body"])
        if (expected := stored.get("probe")) is not None:
            tolerance = _PROBE_TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
            actual = _compute_probe_outputs(network)
            if not torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
                raise RuntimeError("The same weights produce different outputs.")
    except RuntimeError as error:
        raise DsnError(
            "The network's code has changed since this run was trained. Restore the earlier code, "
            f"or train a new run. {' '.join(str(error).split())[:300]}"
        ) from error


@torch.no_grad()
def _compute_probe_outputs(network: Network) -> Tensor:
    """Return the body's outputs for fixed random inputs, without changing the global RNG."""
    with torch.random.fork_rng(devices=[]), evaluation_mode(network.body):
        torch.default_generator.manual_seed(0)
        inputs = torch.randn(4, *network.interface.input_shape)
        return network.body(inputs.to(next(network.body.parameters()))).cpu()


def save_network(
    path: Path, network: Network, model: ModelConfig, activation: ActivationConfig
) -> None:
    """Write the result of `serialize_network` atomically and durably."""
    write_bytes(path, serialize_network(network, model, activation), durable=True)


def serialize_network(network: Network, model: ModelConfig, activation: ActivationConfig) -> bytes:
    """Return a model file's content: `network`, and the configs that rebuild its body."""
    content: dict[str, Any] = {
        "model": model.model_dump(by_alias=True),
        "activation": activation.model_dump(),
        "interface": asdict(network.interface),
        "scalings": [dict(s.state_dict()) for s in (network.input_scaling, network.output_scaling)],
        "background": network.background,
        "residual_model": network.residual_model and vars(network.residual_model),
    }
    state, content["factors"] = build_unfactorized_state(network.body)
    return _serialize_tensors(MODEL_FORMAT, content | build_body_state(network, model, state))


def load_network(source: Path | bytes) -> Network:
    """Rebuild the network of a model file or its content, on the CPU and in evaluation mode.

    Raises:
        DsnError: if the file is damaged or unsupported, or its custom code is untrusted or changed.
    """
    remedy = "Restore it from a copy, or delete it and recreate it with `dsn resume`."
    stored = load_tensors(source, MODEL_FORMAT, remedy)
    try:
        stored = migrate_model_file(stored)
        model: ModelConfig = TypeAdapter(ModelConfig).validate_python(stored["model"])
        activation = ActivationConfig(**stored["activation"])
        interface = Interface(**stored["interface"])
        sizes = read_sizes(model, stored["body"])
    except (KeyError, TypeError, ValueError) as error:
        raise DsnError(
            f"{_describe_source(source)} is not a model that this dsn supports. "
            "Pass a run directory."
        ) from error
    with torch.random.fork_rng(devices=[]):
        body = build_body(model, activation, interface, sizes)
    network = wrap_body(body, interface, *(Scaling(**scaling) for scaling in stored["scalings"]))
    load_body_state(network, stored)
    network.background = stored.get("background")
    if residual_model := stored.get("residual_model"):
        network.residual_model = ResidualModel(**residual_model)
    for name, factors in stored.get("factors", {}).items():  # to fine-tune under `lipschitz.max`
        body.get_submodule(name).factors = factors
    return network.eval()
