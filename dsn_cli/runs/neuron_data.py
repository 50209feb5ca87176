"""Reads and writes `neurons.npz`, the per-neuron statistics that depend on the data."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsn_cli.files import check_format, write_bytes
from dsn_cli.runs.directory import RunDirectory

FORMAT = 1
NeuronData = list[dict[str, NDArray]]  # one dict for each layer, from `diagnose_neurons`


def write_neuron_data(run: RunDirectory, layers: NeuronData) -> None:
    """Write the arrays of `layers` under keys of the form `layerN/NAME`."""
    arrays: dict[str, Any] = {
        f"layer{layer_number}/{name}": array
        for layer_number, layer in enumerate(layers, 1)
        for name, array in layer.items()
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, format=FORMAT, **arrays)
    write_bytes(run.path / "neurons.npz", buffer.getvalue())


def read_neuron_data(run: RunDirectory) -> NeuronData:
    """Return the arrays that `write_neuron_data` stored in `run`."""
    layers: dict[str, dict[str, NDArray]] = {}
    path = run.path / "neurons.npz"
    with np.load(path) as archive:
        check_format({"format": int(archive["format"])}, FORMAT, path)
        for key in archive.files[1:]:
            layer, name = key.split("/")
            layers.setdefault(layer, {})[name] = archive[key]
    return list(layers.values())
