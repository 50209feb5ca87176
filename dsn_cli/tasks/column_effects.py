"""Permutation importance of a table's columns, on training rows."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsn_cli.files import escape_csv_cell, write_csv
from dsn_cli.graph.layers import find_layers
from dsn_cli.graph.paper_form import compute_paper_layer
from dsn_cli.networks.table_schema import Column
from dsn_cli.tasks.row_task import RowTask

MAX_ROWS = 2048
_MIN_ROWS = 64
_MAX_MULTIPLICATIONS = 2e9  # the budget of the ranking, and that of the plot


class ColumnEffect(NamedTuple):
    """A source column with its permutation importance and its input splines' knots."""

    column: Column
    effect: float  # the root mean square change of the prediction when the column is shuffled
    knots: dict[int, Tensor]  # for each numeric input, the distinct knots in scaled units


def write_ranking(path: Path, columns: list[ColumnEffect]) -> None:
    """Write the result of `rank_columns` as a CSV file."""
    rows = [
        {
            "rank": rank,
            "column": escape_csv_cell(column.name),
            "effect": effect,
            "knots": sum(map(len, knots.values())),
        }
        for rank, (column, effect, knots) in enumerate(columns, 1)
    ]
    write_csv(path, rows)


def compute_row_budget(task: RowTask) -> int:
    """Return the number of rows that the ranking or the plot may evaluate in total."""
    parameter_count = sum(parameter.numel() for parameter in task.network.body.parameters())
    return int(_MAX_MULTIPLICATIONS / parameter_count)


def rank_columns(task: RowTask, inputs: Tensor) -> list[ColumnEffect]:
    """Return the source columns by decreasing effect. A column's inputs are shuffled together.

    `inputs` are scaled training rows in random order.
    """
    columns = task.interface.get_columns()
    inputs = inputs[: min(max(compute_row_budget(task) // len(columns), _MIN_ROWS), MAX_ROWS)]
    outputs, effects = task.compute_predictions(inputs), []
    first_layer = next(map(compute_paper_layer, find_layers(task.network.body)), None)
    for column in columns:
        indices = column.first_input + np.flatnonzero(column.get_numeric_mask())
        knots = dict.fromkeys(indices.tolist(), torch.empty(0))
        if first_layer is not None and first_layer.columns is not None:
            for index in knots:
                is_neuron = first_layer.columns == index
                is_knot = first_layer.a[is_neuron] != 0
                knots[index] = first_layer.tau[is_neuron][is_knot].unique().float()
        effect = compute_effect(task, inputs, outputs, column.inputs)
        effects.append(ColumnEffect(column, effect, knots))
    return sorted(effects, key=lambda item: -item.effect)


def compute_effect(task: RowTask, inputs: Tensor, outputs: Tensor, indices: slice | int) -> float:
    """Return the root mean square change of `outputs` when the inputs at `indices` are shuffled."""
    shuffled = inputs.clone()
    shuffled[:, indices] = inputs[:, indices].roll(1, 0)  # the rows are in random order
    return (task.compute_predictions(shuffled) - outputs).square().mean().sqrt().item()
