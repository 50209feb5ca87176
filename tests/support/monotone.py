"""A table whose target is not monotone, and dense sweeps that measure a network's monotonicity."""

import copy

import numpy as np
import torch

from tests.support.tables import create_normal_table

MONOTONE_OVERRIDES = ("model.increasing=[a]", "model.decreasing=[b]")
SMALL_TABLE_OVERRIDES = (
    "model.hidden=[6,5]", "model.members=1", "reg.lambda=1e-4", "train.epochs=4",
    "train.batch_size=32", "train.weight_decay=0.1", "train.lr=0.05", "model.dropout=0.1",
)  # fmt: skip


def create_wave_table(row_count=200):
    """Return a table whose `y` rises in `a` and falls in `b` on average, but not everywhere."""
    frame = create_normal_table(row_count)
    a, b, c = frame.a, frame.b, frame.c
    return frame.assign(y=a - b - 2 * np.sin(2 * a) + 2 * np.sin(2 * b) + a * c + c**2)


@torch.no_grad()
def sweep_input(network, index):
    """Return the float64 changes of the monotone outputs along dense, wide sweeps of one input."""
    network = copy.deepcopy(network).double().eval()
    shape = network.interface.input_shape
    rows = 2 * torch.randn(8, 1, *shape, generator=torch.Generator().manual_seed(0)).double()
    rows = rows.repeat(1, 200, 1)
    rows[..., index] = torch.linspace(-6, 6, 200).sinh()
    outputs = network(network.input_scaling.denormalize(rows).flatten(0, 1)).unflatten(0, (8, -1))
    if network.interface.link == "log":
        outputs = outputs.clamp(1e-300, 1e300).log()
    return (outputs.diff(dim=2) if network.interface.classes else outputs).diff(dim=1)


def measure_violation(network):
    """Return the largest step against the directions of `MONOTONE_OVERRIDES`."""
    return max(-sweep_input(network, 0).min(), sweep_input(network, 1).max()).item()
