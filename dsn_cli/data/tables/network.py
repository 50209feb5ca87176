"""A network that also takes a table in memory, and encodes it as `dsn predict` does."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsn_cli.networks.network import Network
from dsn_cli.networks.storage import load_network
from dsn_cli.networks.table_schema import TableSchema

_BLOCK_ROWS = 2048


class TableNetwork(Network):
    """A `Network` whose inputs are a table's columns."""

    def __call__(self, x: Any) -> Tensor:
        """Return logits, or values in the targets' units, of shape (rows, outputs).

        Args:
            x: a tensor of encoded inputs, as for `Network`; or a DataFrame, dict, array or list,
                of source columns or of encoded inputs. Those give a float64 result without a
                gradient.

        Raises:
            DsnError: if a column is missing, or a cell is invalid.
        """
        if not (isinstance(x, np.ndarray | list | dict) or hasattr(type(x), "__arrow_c_stream__")):
            return super().__call__(x)
        from dsn_cli.data.tables.frames import read_model_inputs  # pandas is slow to import

        schema = TableSchema.from_dict(self.interface.encoding, self.interface.features)
        offset = self.input_scaling.offset
        inputs = torch.tensor(read_model_inputs(schema, x)[0], device=offset.device)
        blocks = torch.where(inputs.isnan(), offset, inputs).split(_BLOCK_ROWS)
        with torch.no_grad():
            return torch.cat([self(block) for block in blocks])


def load_table_network(source: Path | bytes) -> Network:
    """Return `load_network(source)`, as a `TableNetwork` if its inputs are named columns."""
    network = load_network(source)
    if network.interface.features:
        network.__class__ = TableNetwork  # it adds no state
    return network
