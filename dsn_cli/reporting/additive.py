"""An additive model as a table of knots and values for each column, in the data's units."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsn_cli.data.messages import format_count
from dsn_cli.files import escape_csv_cell
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.primitives import Elementwise, Linear
from dsn_cli.lipschitz.slopes.ranges import SPLINE_STEP, enclose_gradient, read_input_segments
from dsn_cli.networks.network import Interface, Network
from dsn_cli.networks.table_schema import Column
from dsn_cli.reporting.column_values import format_column_value
from dsn_cli.reporting.console import print_table
from dsn_cli.splines.paper_form import PaperLayer
from dsn_cli.tasks.certificate import remove_link
from dsn_cli.tasks.slope_outputs import create_slope_outputs

_SIGNIFICANT_DIGITS = 7  # relative to the outputs' scale; the network computes in float32


class Entry(NamedTuple):
    """One row of a term: its value for each output at a knot, a category or an empty cell."""

    kind: Literal["intercept", "knot", "category", "filled", "empty"]
    label: str
    values: list[float]
    knot: float | None = None  # the number that `label` denotes; for a date, days since 1970


class Term(NamedTuple):
    """The function of one column, or of one part of a date."""

    name: str
    unit: str | None
    entries: list[Entry]


@dataclass(frozen=True)
class AdditiveForm:
    """Each of `outputs` equals its `intercept` plus its `terms`."""

    outputs: list[str]
    intercept: list[float]
    terms: list[Term]
    decimals: int  # the number of decimals with which the values reproduce the predictions

    def build_rows(self) -> list[dict[str, Any]]:
        """Return the rows of `additive.csv`."""
        intercept = Term("", None, [Entry("intercept", "", self.intercept)])
        return [
            {
                "output": escape_csv_cell(output),
                "column": escape_csv_cell(term.name),
                "kind": entry.kind,
                "label": escape_csv_cell(entry.label),
                "knot": entry.knot,
                "value": entry.values[index],
            }
            for index, output in enumerate(self.outputs)
            for term in (intercept, *self.terms)
            for entry in term.entries
        ]


def compute_additive_form(network: Network, paper_layers: list[PaperLayer]) -> AdditiveForm | None:
    """Return the terms of `network`, or None unless it is affine after its input splines."""
    if paper_layers[0].columns is None or any(layer.knots().any() for layer in paper_layers[1:]):
        return None
    interface, scaling = network.interface, network.input_scaling
    graph = build_graph(remove_link(network), interface.input_shape)
    if not all(
        isinstance(rule, Linear) or (isinstance(rule, Elementwise) and rule.low.equal(rule.high))
        for rule in (step.rule for step in graph.steps[SPLINE_STEP + 1 :])
    ):
        return None
    names, objectives = create_slope_outputs(interface).names, torch.eye(interface.outputs).double()
    if interface.task == "classification" and interface.outputs == 2:
        objectives = objectives.diff(dim=0)
    elif interface.task == "classification":
        names = [f"the logit of {name!r}" for name in interface.classes or []]
    builder = _TermBuilder(network, graph, objectives)
    terms = [term for column in interface.get_columns() for term in builder.build_terms(column)]
    # Every input spline is 0 at its input's offset.
    intercept = objectives @ graph.forward(scaling.offset.expand(1, graph.input_size))[0]
    exponent = math.floor(math.log10(network.output_scaling.scale.min()))
    return AdditiveForm(
        names, intercept.tolist(), terms, max(_SIGNIFICANT_DIGITS - 1 - exponent, 0)
    )


class _TermBuilder:
    """Sums the splines of each input, with their weights in the `objectives` (Q, outputs)."""

    def __init__(self, network: Network, graph: Graph, objectives: Tensor) -> None:
        self._scaling, self._segments = network.input_scaling, read_input_segments(graph)
        self._weights = torch.stack(enclose_gradient(graph, objectives, SPLINE_STEP)).mean(0).T

    def _scale_value(self, index: int, value: float) -> float:
        return (value - self._scaling.offset[index].item()) / self._scaling.scale[index].item()

    def _evaluate_input(self, index: int, scaled_values: list[float]) -> Tensor:
        """Return the contribution (values, Q) of the input `index` at `scaled_values`."""
        neurons, breakpoints, slopes = self._segments[index]
        x = breakpoints.new_tensor([0.0, *scaled_values])[:, None]
        lengths = x.clamp(breakpoints[:-1], breakpoints[1:])
        return (lengths[1:] - lengths[0]) @ slopes[1:-1] @ self._weights[neurons]

    def _evaluate_binary_input(self, index: int) -> Tensor:
        """Return the contribution (2, Q) of the input `index` at the raw values 0 and 1."""
        return self._evaluate_input(index, [self._scale_value(index, value) for value in (0, 1)])

    def build_terms(self, column: Column) -> list[Term]:
        """Return the column's term, followed by one for each part of a date."""
        filled_value, empty_entries = torch.zeros_like(self._weights[0]), []
        if column.has_indicator:
            filled_value, empty_value = self._evaluate_binary_input(column.inputs.stop - 1)
            empty_entries = [Entry("empty", "(empty)", empty_value.tolist())]
        if column.kind == "category":
            entries = self._list_categories(column, filled_value)
            return [Term(column.name, None, entries + empty_entries)]
        entries = self._list_knots(column, column.first_input, filled_value)
        unit = "seconds" if column.kind in ("time", "duration") else column.unit
        part_names = column.get_input_names()[1 : 1 + len(column.date_parts)]
        return [Term(column.name, unit, entries + empty_entries)] + [
            Term(name, None, self._list_knots(Column(name), index, 0 * filled_value))
            for index, name in enumerate(part_names, column.first_input + 1)
        ]

    def _list_categories(self, column: Column, shift: Tensor) -> list[Entry]:
        if not column.categories:
            return [Entry("filled", "(filled)", shift.tolist())]
        indices = range(column.first_input, column.value_inputs.stop)
        absent, present = torch.stack([self._evaluate_binary_input(i) for i in indices], 1)
        values = (shift + absent.sum(0) + present - absent).tolist()
        return [Entry("category", *pair) for pair in zip(column.categories, values, strict=True)]

    def _list_knots(self, column: Column, index: int, shift: Tensor) -> list[Entry]:
        """Return the active knots of an input, or one point if its function is constant."""
        neurons, breakpoints, slopes = self._segments[index]
        is_active = (slopes.diff(dim=0)[:, self._weights[neurons].any(1)] != 0).any(1)
        knots = (breakpoints[is_active] if is_active.any() else breakpoints[:1]).tolist()
        offset, scale = (buffer[index].item() for buffer in self._scaling.buffers())
        entries = []
        for knot, values in zip(knots, self._evaluate_input(index, knots) + shift, strict=True):

            def is_accurate(value: float, knot: float = knot) -> bool:
                return np.float32(self._scale_value(index, value)) == np.float32(knot)

            label, number = format_column_value(column, knot * scale + offset, is_accurate)
            entries.append(Entry("knot", label, values.tolist(), number))
        return entries


def print_additive_form(form: AdditiveForm, interface: Interface) -> None:
    """Print how to evaluate the model, its intercept and each term."""

    def format_values(values: list[float]) -> list[str]:
        return [f"{value:z.{form.decimals}f}" for value in values]

    subject, titles = (
        ("each output", form.outputs) if form.outputs[1:] else (*form.outputs, ["value"])
    )
    print(
        f"An additive model: {subject} is the intercept plus one term for each column.\n"
        "A term is linear between its knots and constant beyond them, as with numpy.interp.\n"
        "An unknown category, or an empty cell that is not listed, adds 0."
    )
    if any(column.date_parts for column in interface.get_columns()):
        print("The parts of a date are in UTC, and weekday 0 is Monday.")
    if interface.logit_scales:
        print("The sum precedes the calibration of the probabilities under lipschitz.max.")
    print()
    intercept_rows = [["", *titles]] if form.outputs[1:] else []
    print_table([*intercept_rows, ["intercept", *format_values(form.intercept)]])
    for name, unit, entries in form.terms:
        knot_count = sum(entry.kind == "knot" for entry in entries)
        details = [
            {0: None, 1: "constant"}.get(knot_count, format_count(knot_count, "knot")),
            unit and f"in {unit}",
            (interface.monotone or {}).get(name),
        ]
        print(f"\n{name}: {', '.join(filter(None, details))}" if any(details) else f"\n{name}:")
        rows = [[f"  {entry.label}", *format_values(entry.values)] for entry in entries]
        print_table([["  knot" if knot_count else "  category", *titles], *rows])
