"""A network as a directed acyclic graph of rules, which is the input of all bounding methods."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from torch import Tensor, nn

from dsn_cli.graph.layers import Layer
from dsn_cli.lipschitz.norms import NORM_ORDERS, sum_log10
from dsn_cli.lipschitz.rules.primitives import Rule, Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Step:
    """A graph node: `rule` applied to one earlier step or, without a rule, a sum or the input.

    Attributes:
        name: the label used in error messages and certificates.
        sources: the indices of the steps that it reads: two for a sum, none for the input.
        shape: the shape of its output, without the batch dimension.
        layer: in `Graph.neuron_graph` only, a layer of neurons; `sources` matches its sources.
        is_disjoint: whether the two terms of the sum have disjoint supports (a concatenation).
        has_weights: whether `rule` stores a copy of values that training can change.
        module: the module that produces this output, if any.
    """

    name: str
    rule: Rule | None
    sources: tuple[int, ...]
    shape: Shape
    layer: Layer | None = None
    is_disjoint: bool = False
    has_weights: bool = False
    module: nn.Module | None = None

    @property
    def size(self) -> int:
        """The number of output entries per sample."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class Graph:
    """A network as a sequence of steps, all of which contribute to the output.

    Attributes:
        steps: in topological order. Step 0 is the input and the last step is the output.
        neuron_graph: the same network with one step per layer of neurons, for Theorem 1.
    """

    steps: tuple[Step, ...]
    neuron_graph: Graph | None = None

    @property
    def input_size(self) -> int:
        """The number of input entries per sample."""
        return self.steps[0].size

    @property
    def output_size(self) -> int:
        """The number of output entries per sample."""
        return self.steps[-1].size

    @property
    def max_step_size(self) -> int:
        """The largest `size` of any step."""
        return max(step.size for step in self.steps)

    def estimate_cost(self) -> int:
        """Estimate the time per sample, in units of one multiplication in a matrix product."""
        return 1 + sum(step.rule.estimate_cost() for step in self.steps if step.rule)

    def count_consumers(self) -> Counter[int]:
        """Return the number of uses of each step's output, by step index."""
        return Counter(source for step in self.steps for source in step.sources)

    def extract_subgraph(self, output_step: int) -> Self:
        """Return the graph of step `output_step` and its ancestors, with renumbered steps."""
        required_steps = {0, output_step}
        for index in range(output_step, 0, -1):
            if index in required_steps:
                required_steps.update(self.steps[index].sources)
        new_indices = {
            old_index: new_index for new_index, old_index in enumerate(sorted(required_steps))
        }
        steps = (self.steps[old_index] for old_index in new_indices)
        return type(self)(
            tuple(
                replace(step, sources=tuple(new_indices[s] for s in step.sources)) for step in steps
            )
        )

    def fold(
        self, initial: T, apply_rule: Callable[[Rule, T], T], add_terms: Callable[[T, T], T]
    ) -> T:
        """Propagate a value from the input to the output, releasing results after their last use.

        Args:
            initial: the value at step 0.
            apply_rule: maps a step's rule and the value at its source to the value at the step.
            add_terms: combines the values at the two sources of a sum.
        """
        results, remaining_uses = {0: initial}, self.count_consumers()
        for index, step in enumerate(self.steps[1:], 1):
            terms = [results[source] for source in step.sources]
            results[index] = apply_rule(step.rule, *terms) if step.rule else add_terms(*terms)
            remaining_uses.subtract(step.sources)
            results = {
                i: result for i, result in results.items() if remaining_uses[i] or i == index
            }
        return results[len(self.steps) - 1]

    def propagate_log10(
        self,
        log_factors: Sequence[float],
        norm: str,
        source_log_factors: Mapping[int, Sequence[float]] | None = None,
    ) -> list[float]:
        """Return log10 of a Lipschitz bound from the input to each step's result.

        Factors multiply along a branch. Bounds add at a sum, and combine in `norm` at a
        concatenation.

        Args:
            log_factors: log10 of each step's factor, by step index. Index 0 is ignored.
            norm: "l1", "l2" or "linf".
            source_log_factors: by step index, log10 of an additional factor for each source.
        """
        logs = [0.0]
        for index, step in enumerate(self.steps[1:], 1):
            terms = [logs[source] for source in step.sources]
            if source_log_factors and index in source_log_factors:
                terms = [a + b for a, b in zip(terms, source_log_factors[index], strict=True)]
            order = NORM_ORDERS[norm] if step.is_disjoint else 1
            logs.append(log_factors[index] + sum_log10(terms, order))
        return logs

    def forward(self, x: Tensor) -> Tensor:
        """Evaluate the network in float64, from (batch, input_size) to (batch, output_size)."""
        return self.fold(x, lambda rule, value: rule.forward(value), Tensor.add)
