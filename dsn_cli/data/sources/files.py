"""Loads the user's files, with an inferred encoding or with that of an existing network."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.messages import format_count, format_names
from dsn_cli.data.raw import EncodedSamples, RawData
from dsn_cli.data.sources import arrays, images
from dsn_cli.data.tables.encoding import apply_schema_options, encode_samples
from dsn_cli.data.tables.formats import open_table
from dsn_cli.data.tables.roles import Roles, add_role_values, find_roles
from dsn_cli.data.tables.source import TrainingTable
from dsn_cli.data.tables.table import Table, get_name_key
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import TableSchema

if TYPE_CHECKING:
    from dsn_cli.networks.network import Interface


def load_files(options: ReadOptions, interface: Interface | None = None) -> RawData:
    """Load `options.path`, and append `options.test_path` as the test split if it is set.

    Args:
        options: The paths and the parsing options.
        interface: An existing network's interface, whose columns, categories and classes the data
            get. If None, they are inferred from `options.path`.

    Raises:
        DsnError: If a file is missing or invalid, or does not match `interface`.
    """
    if not options.path and (interface or options.name != "images"):
        raise DsnError(f"data={options.name} needs a file. Add data.path=FILE data.target=COLUMN.")
    path = Path(options.path or "")
    roles = Roles()
    if interface is not None:
        raw, table = _load_for_interface(path, options, interface)
        if table is not None:
            raw, roles = _add_inherited_roles(raw, table, interface)
    elif options.name == "images":
        raw = images.load_images(options)
    elif arrays.get_input_array_names(table := open_table(path, options, options.target)):
        raw, roles = arrays.load_array(table), find_roles(table, options.target)
    else:
        reader = TrainingTable(table)
        raw, roles = reader.read(), reader.roles
    if not options.test_path:
        return raw
    test_data, table = _load_for_interface(Path(options.test_path), options, raw.create_interface())
    if table is not None:
        if options.group == "auto" and roles.group and table.find_column(roles.group) is None:
            roles = replace(roles, group=None)
        test_data = add_role_values(test_data, table, replace(roles, time=None))
    heading = (
        f"The test split is {options.test_path}: {format_count(len(test_data.inputs), 'row')}."
    )
    return replace(
        raw,
        inputs=np.concatenate([raw.inputs, test_data.inputs]),
        targets=np.concatenate([raw.targets, test_data.targets]),
        test_row_count=len(test_data.inputs),
        notes=[*raw.notes, heading, *(f"  {note}" for note in test_data.notes)],
        row_numbers=np.concatenate([raw.get_sample_ids(), test_data.get_sample_ids()]),
        weights=_append_test_values(raw.weights, test_data.weights, len(test_data.inputs)),
        groups=_append_test_values(raw.groups, test_data.groups, len(test_data.inputs)),
        times=_append_test_values(raw.times, None, len(test_data.inputs)),
    )


def _append_test_values(
    values: NDArray | None, test_values: NDArray | None, test_row_count: int
) -> NDArray | None:
    """Concatenate a field of `RawData`. If the test file lacks it, its rows get 0: `NO_GROUP`."""
    if values is None:
        return None
    return np.append(
        values, np.zeros(test_row_count, values.dtype) if test_values is None else test_values
    )


def _add_inherited_roles(raw: RawData, table: Table, parent: Interface) -> tuple[RawData, Roles]:
    """Find and read the roles of a fine-tuning table, whose inputs `parent` determines."""
    schema, note_count = TableSchema.from_dict(parent.encoding, parent.features), len(table.notes)
    # Under earlier rules, an identifier could become an input without the user's decision.
    input_names = [column.name for column in schema.columns] if schema.rules >= 3 else []
    roles = find_roles(table, parent.targets or [], input_names)
    raw = replace(raw, notes=raw.notes + table.notes[note_count:])
    return add_role_values(raw, table, roles), roles


def read_samples(
    path: Path, options: ReadOptions, interface: Interface, requires_valid_targets: bool = False
) -> EncodedSamples:
    """Read new samples as the unscaled inputs of an existing network.

    Args:
        path: A table, an NPZ array, an image or a directory of images.
        options: The parsing options.
        interface: The network's interface.
        requires_valid_targets: Whether a regression target that cannot be parsed is an error.

    Raises:
        DsnError: If `path` is invalid or does not match `interface`.
    """
    schema = TableSchema.from_dict(interface.encoding, interface.features)
    expects_images = len(interface.input_shape) == 3 and schema.array is None
    is_image = path.suffix.lower() in images.SUFFIXES
    if expects_images and (is_image or path.is_dir()):
        return images.read_image_samples(
            path, interface.input_shape, interface.classes or [], options.rules
        )
    if is_image or (interface.features is None and path.suffix.lower() != ".npz"):
        if interface.features:
            input_kind = "a table"
        else:
            input_kind = "images" if expects_images else "an array in NPZ"
        raise DsnError(
            f"This network takes {input_kind}, but {path} is of another type. Check the path."
        )
    overrides = {"header": not schema.unnamed, "keeps_shape": interface.features is None}
    target_names = interface.targets or options.target or ["y"]
    options = apply_schema_options(schema, options).model_copy(update=overrides)
    table = open_table(path, options, [*(column.name for column in schema.columns), *target_names])
    samples = encode_samples(schema, table, target_names, interface.classes, requires_valid_targets)
    matches_no_class = samples.targets is not None and (samples.targets < 0).all()
    if interface.classes and not interface.encoding and matches_no_class:
        # A file for a built-in data set may give the classes by index.
        class_indices = list(map(str, range(len(interface.classes))))
        samples = encode_samples(schema, table, target_names, class_indices)
    samples = replace(samples, table=table)
    if interface.features is None:
        return replace(
            samples, inputs=arrays.read_array(table, schema.array, interface.input_shape)
        )
    return replace(samples, inputs=samples.inputs.reshape(-1, *interface.input_shape))


def _load_for_interface(
    path: Path, options: ReadOptions, interface: Interface
) -> tuple[RawData, Table | None]:
    """Return the data of `path` encoded for `interface`, and their table (None for images)."""
    if not path.exists():
        raise DsnError(f"{path} does not exist. Check the path.")
    requested_targets = {get_name_key(name) for name in options.target or ()}
    network_targets = {get_name_key(name) for name in interface.targets or ()}
    is_column_group = len(requested_targets) == 1 and all(
        name.startswith(f"{min(requested_targets)} ") for name in network_targets
    )
    if options.task not in ("auto", interface.task) or (
        requested_targets and requested_targets != network_targets and not is_column_group
    ):
        raise DsnError(
            f"The network is for the {interface.task} of "
            f"{format_names(interface.targets or ['images'])}. "
            "Set data.target and data.task to match, or train a new network."
        )
    samples = read_samples(path, options, interface, requires_valid_targets=True)
    if samples.unknown_classes:
        raise DsnError(
            f"{path} has a class that the network lacks: {format_names(samples.unknown_classes)}. "
            f"Its classes are {format_names(interface.classes or [])}. "
            "Remove those samples, or train on data with them."
        )
    if (targets := samples.targets) is None:
        raise DsnError(
            f"{path} is missing the target, {format_names(interface.targets or ['y'])}. Add it."
        )
    has_target = targets >= 0 if targets.ndim == 1 else ~np.isnan(targets).any(1)
    if not has_target.any():
        raise DsnError(f"No sample in {path} has a target. Check the path.")
    selected_rows = slice(None) if has_target.all() else has_target
    notes = list(samples.notes)
    if excluded_count := int((~has_target).sum()):
        notes.append(f"Excluded for an empty target: {format_count(excluded_count, 'row')}.")
    sample_ids = (
        np.arange(1, len(has_target) + 1) if samples.files is None else np.array(samples.files)
    )
    raw = RawData(
        samples.inputs[selected_rows],
        targets[selected_rows].astype(np.int64 if targets.ndim == 1 else float),
        interface.classes,
        interface.features,
        interface.targets,
        task=interface.task,
        divisor=1.0 if samples.files is None else 255.0,
        encoding=interface.encoding,
        notes=notes,
        row_numbers=sample_ids[selected_rows],
    )
    return raw, samples.table
