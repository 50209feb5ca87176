"""The description of a network's inputs and outputs that every export contains."""

from dataclasses import asdict
from typing import Any

from dsn_cli.networks.network import Network
from dsn_cli.networks.table_schema import TableSchema


def build_metadata(network: Network) -> dict[str, Any]:
    """Return the fields of `network.interface` as JSON values, with a table's entire encoding.

    `encoding` is in the current format, and `fill_values` has each input's imputed value.
    """
    interface = network.interface
    metadata = asdict(interface)
    if interface.encoding:
        metadata["encoding"] = TableSchema.from_dict(interface.encoding).to_dict()
    if interface.features:
        offsets = network.input_scaling.offset.expand(interface.input_shape)
        metadata["fill_values"] = offsets.flatten().tolist()
    return metadata
