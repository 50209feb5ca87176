"""Writes `splits.csv`, the split of each sample, and `held_out.csv`, the held-out predictions."""

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.splits import Dataset
from dsn_cli.data.tables.output import create_text_column, save_columns
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.tasks.row_task import RowTask


def write_held_out(run: RunDirectory, task: RowTask, dataset: Dataset, splits: dict) -> None:
    """Write `splits.csv` and, if there is a validation or test split, `held_out.csv`.

    Args:
        splits: the splits of `dataset` by name, on the network's device.
    """
    targets, sample_ids = dataset.raw.targets, dataset.raw.get_sample_ids()

    def build_index_columns(split_names: list[str]) -> tuple[NDArray, NDArray, dict]:
        """Return the splits' sorted rows, the sorting permutation, and id and split columns."""
        rows = np.concatenate([dataset.rows[name] for name in split_names])
        order = rows.argsort(kind="stable")
        split_codes = np.arange(len(split_names), dtype=np.int8).repeat(
            [len(dataset.rows[name]) for name in split_names]
        )
        rows = rows[order]
        columns: dict = {}
        if sample_ids.dtype.kind == "U":
            columns["file"] = create_text_column(sample_ids.tolist(), rows)
        else:
            columns["row"] = sample_ids[rows]
        columns["split"] = create_text_column(split_names, split_codes[order])
        return rows, order, columns

    save_columns(run.path / "splits.csv", build_index_columns(list(splits))[2])
    if held_out_names := [name for name in splits if name != "train"]:
        rows, order, columns = build_index_columns(held_out_names)
        scaled_outputs = (task.compute_outputs(splits[name].inputs) for name in held_out_names)
        outputs = np.concatenate([task.decode_outputs(y) for y in scaled_outputs])
        columns |= task.build_target_columns(targets[rows])
        columns |= task.build_prediction_columns(outputs[order])
        save_columns(run.path / "held_out.csv", columns)
