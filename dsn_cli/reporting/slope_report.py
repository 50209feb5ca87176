"""Prints the slopes and the monotone directions in a table's certificate."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR
from functools import partial
from typing import Any

from dsn_cli.data.monotone_columns import describe_monotone_output
from dsn_cli.formatting import format_bound
from dsn_cli.networks.network import Interface
from dsn_cli.networks.table_schema import Column
from dsn_cli.reporting.column_values import format_column_value
from dsn_cli.reporting.console import print_table

_MAX_PRINTED_SLOPES = 40


def print_slopes(records: list[dict[str, Any]], interface: Interface) -> None:
    """Print the certificate's `slopes`, with a sentence on how to read them."""
    outputs = {record["output"] for record in records}
    subject = records[0]["output"] if len(outputs) == 1 else "each output"
    print(f"\nThe change of {subject} when one column increases by 1 and the others are fixed:")
    rows = [["column", "output", "proven, for all inputs", "found"]]
    for record in records[:_MAX_PRINTED_SLOPES]:
        label = record["column"] + (f", per {record['per']}" if record["per"] else "")
        attained_range = " to ".join(f"{slope:.4g}" for slope in record["found"])
        rows.append([label, record["output"], " to ".join(_format_range(record)), attained_range])
    print_table(rows if len(outputs) > 1 else [[row[0], *row[2:]] for row in rows])
    if len(records) > _MAX_PRINTED_SLOPES:
        print(f"… and {len(records) - _MAX_PRINTED_SLOPES:,} more in the certificate")
    monotone_records = [r for r in records if r["column"] in (interface.monotone or ())]
    example = min(monotone_records or records, key=_rank_example)
    step, (low, high) = f"1 {example['per'] or ''}".rstrip(), _format_range(example)
    print(
        f"For example, increasing {example['column']!r} by {step} changes {example['output']} "
        f"by between {low} and {high}."
    )
    columns = [column for column in interface.get_columns() if column.kind != "category"]
    notes = {
        "The log-odds of a probability p are log(p/(1 − p)), so a change of s multiplies the odds "
        "by exp(s).": interface.task == "classification",
        "A change of s in the logarithm multiplies the prediction by exp(s).": (
            interface.link == "log"
        ),
        "A date's slope is its trend, with its hour, weekday and month fixed.": any(
            column.date_parts for column in columns
        ),
        "Slopes and directions compare filled cells. An empty cell is outside the order.": any(
            column.has_indicator for column in columns
        ),
    }
    for note in filter(notes.get, notes):
        print(note)


def _rank_example(record: dict[str, Any]) -> tuple[bool, int]:
    """Return a sort key that prefers a nonzero range with a short text."""
    return not any(record["proven"]), len("".join(_format_range(record)))


def _format_range(record: dict[str, Any]) -> list[str]:
    """Return the proven endpoints, rounded outward."""
    roundings = (ROUND_FLOOR, ROUND_CEILING)
    return list(map(format_bound, record["proven"], roundings, strict=True))


def print_directions(certificate: dict[str, Any], interface: Interface) -> None:
    """Print the proven directions, then each unproven one with its counterexample."""
    subject = describe_monotone_output(interface)
    print()
    for direction, verb in (("increasing", "decreases"), ("decreasing", "increases")):
        names = [
            repr(name) for name, value in certificate["monotone"].items() if value == direction
        ]
        if names:
            columns_text = names[0] if len(names) == 1 else f"any of {', '.join(names)}"
            print(f"Proven {direction}: {subject} never {verb} when {columns_text} increases.")
    columns = {column.name: column for column in interface.get_columns()}
    for name, failure in certificate["unproven"].items():
        print(f"NOT PROVEN: {subject} is declared {failure['direction']} in {name!r}.")
        if (example := failure["counterexample"]) is None:
            print("  No counterexample was found, but the weights do not guarantee the direction.")
            continue
        start, stop = _format_pair(columns[name], example["values"])
        before, after = _format_pair(Column(example["output"]), example["outputs"])
        print(
            f"  Counterexample: when {name!r} goes from {start} to {stop}, {example['output']} "
            f"goes from {before} to {after}. The certificate has both rows."
        )


def _format_pair(column: Column, values: list[float]) -> list[str]:
    """Format two values of `column` with enough digits to show their difference."""
    if column.kind == "category":
        return column.categories
    tolerance = 1e-4 * abs(values[1] - values[0])
    return [
        format_column_value(column, value, partial(math.isclose, value, abs_tol=tolerance))[0]
        for value in values
    ]
