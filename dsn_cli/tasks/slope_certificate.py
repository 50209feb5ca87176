"""The part of a table's certificate that `docs/slopes.md` describes: slopes and directions."""

from typing import Any

import torch
from torch import Tensor

from dsn_cli.lipschitz.bounds.interval import compute_path_column_sums, split_into_batches
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.slopes.arithmetic import Interval
from dsn_cli.lipschitz.slopes.ranges import prove_slope_ranges, read_input_segments
from dsn_cli.lipschitz.slopes.search import (
    FULL_ROUNDS,
    QUICK_ROUNDS,
    AttainedSlopes,
    get_sweep_values,
    search_slopes,
)
from dsn_cli.networks.network import DIRECTION_SIGNS, Network
from dsn_cli.networks.table_schema import Column
from dsn_cli.tasks.slope_outputs import create_slope_outputs

_TIME_STEPS = {"date": "day", "time": "second", "duration": "second"}
_PART_STEPS = {"hour": "hour", "weekday": "day", "month": "month"}
_COUNTEREXAMPLE_ROWS = 2048  # evaluated in addition to the sweeps through the found points


def certify_columns(network: Network, graph: Graph, rows: Tensor, quick: bool) -> dict[str, Any]:
    """Return the keys `slopes`, `monotone` and `unproven`, or {} unless the inputs are a table.

    Args:
        graph: the graph of `network`, without a log link.
        rows: scaled training rows in random order.
        quick: whether to shorten the search. The proofs are the same.

    Raises:
        RuntimeError: if a found slope is outside its proven range, which indicates a bug.
    """
    interface = network.interface
    if len(interface.input_shape) > 1 or not interface.get_columns():
        return {}
    analysis = _SlopeAnalysis(network, graph, rows, QUICK_ROUNDS if quick else FULL_ROUNDS)
    content: dict[str, Any] = {"slopes": analysis.build_records(), "monotone": {}, "unproven": {}}
    columns = {column.name: column for column in interface.get_columns()}
    for name, direction in (interface.monotone or {}).items():
        if analysis.proves_direction(columns[name], DIRECTION_SIGNS[direction]):
            content["monotone"][name] = direction
        else:
            counterexample = analysis.find_counterexample(columns[name], DIRECTION_SIGNS[direction])
            content["unproven"][name] = {"direction": direction, "counterexample": counterexample}
    return content


class _SlopeAnalysis:
    """The proven and the found slopes of a table's network, by input index."""

    def __init__(self, network: Network, graph: Graph, rows: Tensor, round_count: int) -> None:
        self._network, self._graph, self._rows = network, graph, rows
        interface, self._segments = network.interface, read_input_segments(graph)
        self._columns, self._outputs = interface.get_columns(), create_slope_outputs(interface)
        numeric_inputs = [index for index, flag in enumerate(interface.get_numeric_mask()) if flag]
        boolean_inputs = [
            column.first_input + offset
            for column in self._columns
            if column.kind == "category" and column.name in (interface.monotone or {})
            for offset in range(column.value_count)
        ]
        indices = numeric_inputs + boolean_inputs
        ranges = prove_slope_ranges(graph, self._outputs.objectives, self._segments, indices)
        self._proven = dict(zip(indices, map(self._outputs.combine_ranges, ranges), strict=True))
        self._attained: dict[int, AttainedSlopes] = {}
        if numeric_inputs:
            self._search_inputs(numeric_inputs, round_count)

    def _search_inputs(self, indices: list[int], round_count: int) -> None:
        attained = search_slopes(
            self._network,
            self._graph,
            self._segments,
            indices,
            self._outputs.select_values,
            len(self._outputs.names),
            self._rows,
            round_count,
        )
        # Where paths cancel, rounding errors scale with the paths' magnitude, not with the slope.
        paths = compute_path_column_sums(self._graph)
        path_sums = paths.compute_magnitude()[0] * 10 ** paths.center.new_tensor(paths.log_scale)
        tolerances = 1e-9 * path_sums * max(self._network.interface.logit_scales or [1])
        for position, index in enumerate(indices):
            slopes, (low, high) = attained.slopes[..., position], self._proven[index]
            if ((slopes - slopes.clamp(low, high)).abs() > tolerances[index]).any():
                raise RuntimeError(
                    f"The network has the slopes {slopes.tolist()} in input {index}, outside the "
                    f"proven range from {low.tolist()} to {high.tolist()}. This is a bug in dsn: "
                    "discard both and report it."
                )
            # The graph computes a slope of 0 as a sum with rounding errors.
            is_zero = slopes.abs() <= 1e-12 * slopes.abs().amax(0)
            slopes = slopes.masked_fill(is_zero, 0).clamp(low, high)
            self._attained[index] = AttainedSlopes(
                slopes, attained.point_indices[..., position], attained.points
            )

    def build_records(self) -> list[dict[str, Any]]:
        """Return a record for each numeric input and output."""
        records = []
        for column in (column for column in self._columns if column.kind != "category"):
            units = [
                _TIME_STEPS.get(column.kind, column.unit),
                *map(_PART_STEPS.get, column.date_parts),
            ]
            for offset, (name, unit) in enumerate(
                zip(column.get_input_names(), units, strict=False)
            ):
                index = column.first_input + offset
                # Adding 0 turns −0 into 0.
                proven = (torch.stack(self._proven[index], 1) + 0).tolist()
                attained = (self._attained[index].slopes.T + 0).tolist()
                records += [
                    {
                        "column": name,
                        "per": unit,
                        "output": output,
                        "proven": bounds,
                        "found": slopes,
                    }
                    for output, bounds, slopes in zip(
                        self._outputs.names, proven, attained, strict=True
                    )
                ]
        return records

    def proves_direction(self, column: Column, sign: int) -> bool:
        """Return whether `sign` times every output is non-decreasing in the column's filled cells.

        A boolean column moves from its first category to its second. The parts of a date are not
        monotone in the date, so their slopes must be 0.
        """
        input_signs = [-sign, sign] if column.kind == "category" else [sign]
        input_signs += [0] * len(column.date_parts)
        ranges: list[Interval] = [
            self._proven[column.first_input + i] for i in range(len(input_signs))
        ]
        return all(
            (input_sign < 0 or (low >= 0).all()) and (input_sign > 0 or (high <= 0).all())
            for input_sign, (low, high) in zip(input_signs, ranges, strict=True)
        )

    def find_counterexample(self, column: Column, sign: int) -> dict[str, Any] | None:
        """Return two rows that differ only in `column` and contradict `sign`, or None.

        It sweeps the column in float64, through the point of the worst slope and training rows.
        """
        scaling, index = self._network.input_scaling, column.first_input
        if column.kind == "category":
            values, witness_points = torch.tensor([0.0, 1.0]).double(), self._rows[:0].double()
        else:
            attained = self._attained[index]
            witness_points = attained.points[attained.point_indices[int(sign < 0)]]
            steps = scaling.scale[index] * torch.logspace(-6, 0, 13, dtype=torch.float64)
            nearby_values = witness_points[:, index, None] + torch.cat([-steps, steps])
            sweep = (
                get_sweep_values(self._segments, index) * scaling.scale[index]
                + scaling.offset[index]
            )
            values = torch.cat([sweep, nearby_values.flatten()]).unique()
        training_rows = self._rows[: _COUNTEREXAMPLE_ROWS // len(values)].double()
        base_rows = torch.cat([witness_points, scaling.denormalize(training_rows)])
        x = self._encode_sweeps(base_rows, column, values)
        batches = split_into_batches(self._graph, x.flatten(0, 1))
        network_outputs = torch.cat([self._graph.forward(batch) for batch in batches])
        y = torch.stack(
            [
                self._outputs.select_values(network_outputs, torch.full((len(network_outputs),), i))
                for i in range(len(self._outputs.names))
            ]
        ).unflatten(1, x.shape[:2])
        running_maxima, start_indices = (sign * y).cummax(2)
        magnitudes = y.abs().amax(2, keepdim=True) + self._network.output_scaling.scale.max()
        violations = (running_maxima - sign * y - 1e-9 * magnitudes).nan_to_num(0.0)
        if violations.max() <= 0:
            return None
        output, row, stop = map(int, torch.unravel_index(violations.argmax(), y.shape))
        pair = [int(start_indices[output, row, stop]), stop]
        return {
            "values": values[pair].tolist(),
            "output": self._outputs.names[output],
            "outputs": y[output, row, pair].tolist(),
            "inputs": x[row, pair].tolist(),
        }

    def _encode_sweeps(self, base_rows: Tensor, column: Column, values: Tensor) -> Tensor:
        """Return raw inputs (base rows, values, inputs) with `column` set to each of `values`."""
        from dsn_cli.data.tables.times import compute_date_part  # Arrow is slow to import

        x = base_rows[:, None].repeat(1, len(values), 1)
        x[..., column.inputs] = 0
        is_boolean = column.kind == "category"
        x[..., column.value_inputs] = torch.stack(
            [1 - values, values] if is_boolean else [values], 1
        )
        for date in self._columns:  # the search varies a date and its parts independently
            cells = x.flatten(0, 1)[:, date.inputs]
            is_filled = cells[:, -1] < 0.5 if date.has_indicator else slice(None)
            for offset, part in enumerate(date.date_parts, 1):
                part_values = compute_date_part(cells[is_filled, 0].numpy(), part)
                cells[is_filled, offset] = cells.new_tensor(part_values)
        return x
