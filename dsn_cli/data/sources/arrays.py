"""Loads an NPZ array whose samples keep their shape, such as (rows, 2, 64), as the input."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.messages import format_names
from dsn_cli.data.raw import RawData
from dsn_cli.data.tables.source import TrainingTable
from dsn_cli.data.tables.table import Table
from dsn_cli.errors import DsnError


def get_input_array_names(table: Table) -> list[str]:
    """Return the names of the table's shaped arrays that are not in `data.exclude`."""
    return [name for name in table.shaped_arrays if name not in table.options.exclude]


def load_array(table: Table) -> RawData:
    """Load the only shaped array as the inputs, and the targets from the table's columns.

    Raises:
        DsnError: If several arrays could be the input, or its values are not real and finite.
    """
    name, *extra_names = get_input_array_names(table)
    if extra_names:
        raise DsnError(
            f"{table.path} has several arrays that could be the input: "
            f"{format_names([name, *extra_names])}. "
            "Stack them as the channels of one array, or put all but one in data.exclude."
        )
    reader, samples = TrainingTable(table), _convert_array(table, name)
    if unused_names := [table.names[column] for column in reader.feature_indices]:
        table.notes.append(
            f"Excluded, as the model takes only {name!r}: {format_names(unused_names)}."
        )
    table.notes.append(f"The input is {name!r}, with samples of shape {samples.shape[1:]}.")
    reader.feature_indices = []
    raw = reader.read()
    inputs = samples if raw.row_numbers is None else samples[raw.row_numbers - 1]
    return replace(raw, inputs=inputs, features=None, encoding=raw.encoding | {"array": name})


def read_array(table: Table, name: str | None, shape: tuple[int, ...]) -> NDArray:
    """Return the input array for an existing network, with shape (rows, *shape).

    Args:
        table: The NPZ file.
        name: The array's name in training. If the file lacks it, its only shaped array is used.
        shape: The network's input shape. The array may omit a leading axis of length 1.

    Raises:
        DsnError: If there is no such array, or it has another shape or invalid values.
    """
    names = [name] if name in table.shaped_arrays else get_input_array_names(table)
    accepted_shapes = [shape, shape[1:]] if shape[0] == 1 else [shape]
    if len(names) != 1 or table.shaped_arrays[names[0]].shape[1:] not in accepted_shapes:
        shapes = ", ".join(
            f"{array_name} is {array.shape}" for array_name, array in table.shaped_arrays.items()
        )
        raise DsnError(
            f"The network takes an array of shape (rows, {', '.join(map(str, shape))}), and in "
            f"{table.path} {shapes or 'no array has that many axes'}. Save it as {name or 'X'!r}."
        )
    return _convert_array(table, names[0]).reshape(-1, *shape)


def _convert_array(table: Table, name: str) -> NDArray:
    """Return the array `name` in a dtype that torch supports, with NaN for `data.missing`."""
    samples = table.shaped_arrays[name]
    if samples.dtype.kind not in "biuf" or not samples.size:
        raise DsnError(f"In {table.path}, {name!r} must contain real numbers. Convert it.")
    markers = [
        marker
        for marker in table.options.missing
        if marker.lstrip("-").replace(".", "", 1).isdigit()
    ]
    if markers:
        samples = np.where(np.isin(samples, np.array(markers, float)), np.nan, samples)
    if samples.dtype != np.uint8:
        dtype = np.float32 if np.can_cast(samples.dtype, np.float32) else np.float64
        samples = samples.astype(dtype, copy=False)
    if (has_infinity := np.isinf(samples).reshape(len(samples), -1).any(1)).any():
        raise DsnError(
            f"{table.path}, row {has_infinity.argmax() + 1} of {name!r} has an infinite value. "
            "Correct it, or set it to NaN, which counts as empty."
        )
    return samples
