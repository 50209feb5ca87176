"""An evolutionary search for the smallest and the largest slope of each output in each input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.lipschitz.bounds.interval import split_into_batches
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.slopes.ranges import InputSegments
from dsn_cli.networks.network import Network

# Maps a network's outputs (rows, outputs) and an index for each row to the value (rows,) there.
OutputSelector = Callable[[Tensor, Tensor], Tensor]
QUICK_ROUNDS, FULL_ROUNDS = 4, 24
_ROUND_MULTIPLICATIONS, _MIN_ROUND_ROWS, _MAX_ROUND_ROWS = 4e8, 32, 1024
_MAX_ROUND_ENTRIES, _MAX_SWEEP_ROWS = 2**19, 8192
_DEFAULT_BREAKPOINTS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)  # scaled; without input splines


class AttainedSlopes(NamedTuple):
    """The extreme slopes that were found. Dimension 0 is the minimum and then the maximum."""

    slopes: Tensor  # (2, selectable outputs, inputs), in float64 and the data's units
    point_indices: Tensor  # of the same shape: the row of `points` that attains each slope
    points: Tensor  # (rows, all inputs), raw


def _compute_gradients(
    function: Callable[[Tensor], Tensor], select: OutputSelector, x: Tensor, outputs: Tensor
) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(select(function(x), outputs).sum(), x)[0]


def get_sweep_values(segments: dict[int, InputSegments], index: int) -> Tensor:
    """Return an input's scaled breakpoints, and one value beyond them at each end."""
    values = segments[index].breakpoints if segments else torch.tensor(_DEFAULT_BREAKPOINTS)
    first, last = values[:1], values[-1:]
    return torch.cat([first - 1 - first.abs(), values, last + 1 + last.abs()]).double()


class _Sampler:
    """Creates scaled rows whose categories and empty cells are encoded as in the data.

    Attributes:
        edges: (inputs, 1 + S), the `get_sweep_values` of each searched input, padded with inf.
    """

    def __init__(
        self, network: Network, segments: dict[int, InputSegments], indices: Sequence[int]
    ) -> None:
        columns, scaling = network.interface.get_columns(), network.input_scaling
        self._generator, self._indices = torch.Generator().manual_seed(0), torch.tensor(indices)
        edges = [get_sweep_values(segments, index).float() for index in indices]
        self._segment_counts = torch.tensor([len(values) - 1 for values in edges])
        self.edges = torch.nn.utils.rnn.pad_sequence(edges, True, torch.inf)
        sizes = torch.tensor([len(column.get_input_names()) for column in columns])
        self._input_columns, self._column_count = torch.repeat_interleave(sizes), len(sizes)
        searched_columns = self._input_columns[self._indices]
        self._has_indicator = torch.tensor([c.has_indicator for c in columns])[searched_columns]
        self._indicators = (sizes.cumsum(0) - 1)[searched_columns]
        filled_values = scaling.normalize(torch.zeros(len(self._input_columns))).float()
        self._filled_values = filled_values[self._indicators]

    def sample_indices(self, limit: int, count: int) -> Tensor:
        """Return `count` random integers below `limit`."""
        return torch.randint(limit, (count,), generator=self._generator)

    def _sample_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator)

    def move_inputs(self, x: Tensor, rows: Tensor, inputs: Tensor, segments: Tensor) -> None:
        """Set the searched `inputs` of `rows` to random values inside `segments`, in place."""
        segments = segments % self._segment_counts[inputs]
        fractions = 0.02 + 0.96 * self._sample_uniform(len(rows))
        values = self.edges[inputs, segments].lerp(self.edges[inputs, segments + 1], fractions)
        x[rows, self._indices[inputs]] = values
        rows, inputs = rows[self._has_indicator[inputs]], inputs[self._has_indicator[inputs]]
        x[rows, self._indicators[inputs]] = self._filled_values[inputs]

    def mutate(self, parents: Tensor, donors: Tensor, inputs: Tensor) -> Tensor:
        """Move `inputs` in half of the rows, and copy random other columns from `donors`."""
        rates = self._sample_uniform(len(parents), 1).square() * 0.7
        is_copied = self._sample_uniform(len(parents), self._column_count) < rates
        is_copied[range(len(parents)), self._input_columns[self._indices[inputs]]] = False
        x = torch.where(is_copied[:, self._input_columns], donors, parents)
        rows = torch.arange(0, len(x), 2)
        self.move_inputs(x, rows, inputs[rows], self.sample_indices(2**30, len(rows)))
        return x

    def has_slope(self, x: Tensor) -> Tensor:
        """Return whether each searched input is filled and off its breakpoints: (rows, inputs)."""
        values = x[:, self._indices].T.contiguous()
        next_edges = pad(self.edges, (0, 1)).gather(1, torch.searchsorted(self.edges, values))
        is_empty = self._has_indicator & (x[:, self._indicators] != self._filled_values)
        return (next_edges != values).T & ~is_empty


def search_slopes(
    network: Network,
    graph: Graph,
    segments: dict[int, InputSegments],
    indices: Sequence[int],
    select: OutputSelector,
    output_count: int,
    rows: Tensor,
    round_count: int,
) -> AttainedSlopes:
    """Search with the network itself, and evaluate the best points with its graph in float64.

    Args:
        segments: the result of `read_input_segments`.
        indices: the numeric inputs whose slopes are searched.
        select: computes the outputs whose slopes are searched, of which there are `output_count`.
        rows: scaled training rows in random order.
        round_count: the number of generations after the first.
    """
    sampler, body = _Sampler(network, segments, indices), network.body
    parameters = list(body.parameters())
    round_size = int(_ROUND_MULTIPLICATIONS / sum(parameter.numel() for parameter in parameters))
    round_size = max(
        min(round_size, _MAX_ROUND_ENTRIES // graph.input_size, _MAX_ROUND_ROWS), _MIN_ROUND_ROWS
    )
    best_scores = torch.full((2, output_count, len(indices)), -torch.inf)
    best_rows = torch.zeros_like(best_scores, dtype=torch.int64)

    def run_network(x: Tensor) -> Tensor:
        return network.output_scaling.denormalize(body(x.to(parameters[0].dtype)))

    def evaluate_rows(start: int, stop: int) -> None:
        x, outputs = points[start:stop], point_outputs[start:stop]
        gradients = _compute_gradients(run_network, select, x, outputs)[:, indices]
        scores = torch.stack([-gradients, gradients])
        scores = scores.where(sampler.has_slope(x) & scores.isfinite(), -torch.inf)
        groups, previous_scores = outputs[:, None].expand_as(scores), best_scores.clone()
        best_scores.scatter_reduce_(1, groups, scores, "amax")
        is_best = (scores == best_scores.gather(1, groups)) & (
            scores > previous_scores.gather(1, groups)
        )
        row_indices = torch.arange(start, stop)[:, None] * is_best
        best_rows.scatter_reduce_(1, groups, row_indices, "amax")

    # The first generation has a row inside every segment for each output, and training rows.
    sweep_count = output_count * min(
        sampler.edges.shape[1], max(_MAX_SWEEP_ROWS // output_count, 1)
    )
    first_count = sweep_count + round_size
    points = rows[torch.arange(first_count + round_count * round_size) % len(rows)].float()
    point_outputs = torch.arange(len(points)) % output_count
    sweep_rows, inputs = torch.cartesian_prod(*map(torch.arange, (sweep_count, len(indices)))).T
    sampler.move_inputs(points, sweep_rows, inputs, sweep_rows // output_count)
    with evaluation_mode(body):
        for start in range(0, first_count, round_size):
            evaluate_rows(start, min(start + round_size, first_count))
        for start in range(first_count, len(points), round_size):
            targets = sampler.sample_indices(best_rows.numel(), round_size)
            sides, outputs, inputs = torch.unravel_index(targets, best_rows.shape)
            parents = points[best_rows[sides, outputs, inputs]]
            donors = points[sampler.sample_indices(first_count, round_size)]
            points[start : start + round_size] = sampler.mutate(parents, donors, inputs)
            point_outputs[start : start + round_size] = outputs
            evaluate_rows(start, start + round_size)
    selected_rows, point_indices = best_rows.unique(return_inverse=True)
    raw_points = network.input_scaling.denormalize(points[selected_rows].double())
    batches = (split_into_batches(graph, x) for x in (raw_points, point_outputs[selected_rows]))
    gradients = torch.cat(
        [
            _compute_gradients(graph.forward, select, x, outputs)[:, indices]
            for x, outputs in zip(*batches, strict=True)
        ]
    )
    slopes = gradients[point_indices, range(len(indices))]
    return AttainedSlopes(
        slopes.where(best_scores.isfinite(), torch.nan), point_indices, raw_points
    )
