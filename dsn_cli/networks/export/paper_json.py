"""The paper form of a fully connected network as JSON, with only its active knots."""

import math
from typing import Any, get_args

import torch
from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.paper_form import paper_form
from dsn_cli.graph.trace import Activation
from dsn_cli.networks.export.check import check_export
from dsn_cli.networks.export.metadata import build_metadata
from dsn_cli.networks.network import Network, Scaling
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.members import MemberAverage, MemberDropout, MemberLinear
from dsn_cli.splines.paper_form import PaperLayer

# A reader of format 1 would ignore "link", so only documents with that key have format 2.
FORMAT, LINK_FORMAT = 1, 2
_METADATA_KEYS = (
    "features", "targets", "classes", "logit_scales", "encoding", "fill_values", "input_ranges",
    "monotone",
)  # fmt: skip
_SUPPORTED_MODULES = (
    nn.Flatten, nn.Linear, nn.Dropout, ColumnSplines, MemberLinear, MemberDropout, MemberAverage,
    *get_args(Activation),
)  # fmt: skip


def build_paper_json(network: Network) -> dict[str, Any]:
    """Return the JSON document of `network`, whose format `docs/export.md` describes.

    It computes z = (x − offset)/scale, then σ(w·z) in each layer, then z·scale + offset.

    Raises:
        DsnError: if the body is not a sequence of dense layers and elementwise activations.
    """
    body = network.body
    if type(body) is not nn.Sequential or any(
        type(module) not in _SUPPORTED_MODULES for module in body
    ):
        raise DsnError(
            "--format json requires a fully connected network with an elementwise spline or hinge "
            "activation. Use --format onnx or pt2."
        )
    interface = network.interface
    metadata = {
        key: value for key, value in build_metadata(network).items() if key in _METADATA_KEYS
    }
    if interface.link != "identity":
        metadata |= {"format": LINK_FORMAT, "link": interface.link}
    return {
        "format": FORMAT,
        "input": _serialize_scaling(network.input_scaling, math.prod(interface.input_shape)),
        "layers": [serialize_layer(layer) for layer in paper_form(network.body)],
        "output": _serialize_scaling(network.output_scaling, interface.outputs),
        **{key: value for key, value in metadata.items() if value},
    }


def build_checked_paper_json(network: Network) -> dict[str, Any]:
    """Return `build_paper_json(network)` after checking its outputs with `check_export`."""
    document = build_paper_json(network)
    check_export(network, lambda x: _evaluate_document(document, x), torch.float64)
    return document


def _evaluate_document(document: dict[str, Any], x: Tensor) -> Tensor:
    """Compute the outputs for raw inputs `x` from `document` alone."""
    z = Scaling(**document["input"]).normalize(x.flatten(1))
    for layer in document["layers"]:
        preactivations = z.new_tensor(layer["weights"]) @ z.T
        outputs = [
            neuron["b1"]
            + neuron["b2"] * s
            + (s[:, None] - s.new_tensor(neuron["tau"])).relu() @ s.new_tensor(neuron["a"])
            for neuron, s in zip(layer["neurons"], preactivations, strict=True)
        ]
        z = torch.stack(outputs, 1)
    y = Scaling(**document["output"]).denormalize(z)
    return y.exp() if document.get("link") == "log" else y


def serialize_layer(layer: PaperLayer) -> dict[str, Any]:
    """Return the weights and neurons of `layer`, with active knots sorted by position."""
    neurons = []
    for b1, b2, a, tau in zip(layer.b1, layer.b2, layer.a, layer.tau, strict=True):
        positions, order = tau[a != 0].sort()
        knots = {"a": a[a != 0][order].tolist(), "tau": positions.tolist()}
        neurons.append({"b1": b1.item(), "b2": b2.item(), **knots})
    return {"weights": layer.weights.tolist(), "neurons": neurons}


def _serialize_scaling(scaling: Scaling, size: int) -> dict[str, list[float]]:
    return {name: values.expand(size).tolist() for name, values in scaling.named_buffers()}
