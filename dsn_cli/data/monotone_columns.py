"""Resolves `model.increasing` and `model.decreasing` to the columns of a table."""

import difflib

from dsn_cli.config.models import BaseModelConfig
from dsn_cli.data.messages import format_names
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface
from dsn_cli.networks.table_schema import Column


def resolve_directions(
    model: BaseModelConfig, interface: Interface, parent: Interface | None
) -> dict[str, str] | None:
    """Return the value of `Interface.monotone` for a network that will be trained.

    Args:
        model: the settings that name the columns.
        interface: the network's inputs and outputs.
        parent: the interface of the network of `train.start_from`, whose directions are inherited.

    Raises:
        DsnError: if a name is not an ordered input column, a column has both directions, there are
            more than two classes, or `model` names a direction that `parent` lacks.
    """
    directions: dict[str, str] = {}
    for direction, names in model.get_monotone_columns().items():
        key = f"model.{direction}"
        if names and len(interface.classes or ()) > 2:
            raise DsnError(
                f"{key} requires a regression or two classes, but the target has "
                f"{interface.outputs} classes. Remove it or, if the classes are ordered numbers, "
                "set data.task=regression."
            )
        for name in names:
            column = _find_ordered_column(interface.get_columns(), name, key)
            if directions.setdefault(column.name, direction) != direction:
                raise DsnError(
                    f"{column.name!r} is in both model.increasing and model.decreasing. "
                    "Remove it from one, or exclude the column with data.exclude."
                )
    if parent is None:
        return directions or None
    for name, direction in directions.items() - (parent.monotone or {}).items():
        raise DsnError(
            f"train.start_from keeps that run's network, which is not {direction} in {name!r}. "
            f"Remove it from model.{direction}, or remove train.start_from."
        )
    return parent.monotone


def describe_monotone_output(interface: Interface) -> str:
    """Return the name of the output that the directions refer to."""
    if interface.task == "classification":
        return f"the probability of {(interface.classes or [])[1]!r}"
    return "the prediction" if interface.outputs == 1 else "each prediction"


def describe_directions(interface: Interface) -> list[str]:
    """Return notes for the user that name the monotone output and its columns."""
    if not (directions := interface.monotone):
        return []
    clauses = [
        f"{direction} in {format_names([n for n in directions if directions[n] == direction])}"
        for direction in dict.fromkeys(directions.values())
    ]
    subject = describe_monotone_output(interface)
    return [f"Monotone: {subject} is {' and '.join(clauses)}."] + [
        f"Ignored, as {column.name!r} is monotone: its {', '.join(column.date_parts)}."
        for column in interface.get_columns()
        if column.name in directions and column.date_parts
    ]


def _find_ordered_column(columns: list[Column], name: str, key: str) -> Column:
    """Return the numeric or boolean column `name`, matched as `data.target` is matched."""
    # Arrow is slow to import.
    from dsn_cli.data.tables.categories import is_boolean_pair
    from dsn_cli.data.tables.table import get_name_key

    if not columns:
        raise DsnError(f"{key} requires a table, but the inputs have no columns. Remove it.")
    matches = [column for column in columns if column.name == name] or [
        column for column in columns if get_name_key(column.name) == get_name_key(name)
    ]
    if len(matches) != 1:
        names = [column.name for column in columns]
        similar_names = difflib.get_close_matches(name, names, 1)
        hint = f" Did you mean {similar_names[0]!r}?" if similar_names else ""
        raise DsnError(
            f"{key} names {name!r}, which is not an input column.{hint} The inputs, without the "
            f"target and excluded columns, are {format_names(names, 40)}."
        )
    (column,) = matches
    if column.kind == "category" and not is_boolean_pair(column.categories):
        raise DsnError(
            f"{key} names {column.name!r}, which is a text or categorical column and has no "
            "order. Remove it, or encode its values as numbers that are not in data.categorical."
        )
    return column
