"""Splits an ensemble's graph into one graph for each member."""

from dataclasses import replace

import torch

from dsn_cli.lipschitz.rules.graph import Graph, Step
from dsn_cli.lipschitz.rules.primitives import Affine, PiecewiseLinear, Rule
from dsn_cli.lipschitz.rules.weighted import BlockDense, ColumnGather, Dense
from dsn_cli.splines.members import MemberAverage


def split_members(graph: Graph) -> list[Graph]:
    """Return the graphs of the members, whose outputs sum to those of `graph`.

    The result is empty unless `graph` is a chain that ends with a `MemberAverage` and any scalings,
    and its members are independent after the last layer that reads all of its inputs.
    """
    steps, average_index = graph.steps, len(graph.steps) - 1
    while isinstance(steps[average_index].rule, Affine):
        average_index -= 1
    average = steps[average_index]
    is_chain = all(step.sources == (index,) for index, step in enumerate(steps[1:]))
    if not (is_chain and isinstance(average.module, MemberAverage)):
        return []
    member_count, first_index = average.module.members, average_index - 1
    while isinstance(rule := steps[first_index].rule, PiecewiseLinear) or (
        isinstance(rule, BlockDense) and rule.members == member_count
    ):
        first_index -= 1
    if not isinstance(rule, Dense | ColumnGather) or len(rule.output_shape) > 1:
        return []
    assert isinstance(average.rule, Dense)
    # Every member has the same diagonal block of the average's matrix.
    scaling = Affine(average.shape, average.rule.weight.diagonal())
    last_steps = [replace(average, rule=scaling, module=None)]
    for step in steps[average_index + 1 :]:
        rule = step.rule
        assert isinstance(rule, Affine)
        coefficients = rule.slope, rule.shift / member_count, rule.bias / member_count
        last_steps.append(replace(step, rule=Affine((step.size,), *coefficients)))
    graphs, stacked_steps = [], steps[first_index:average_index]
    for member in range(member_count):
        member_steps = (_select_member(step, member, member_count) for step in stacked_steps)
        graphs.append(Graph((*steps[:first_index], *member_steps, *last_steps)))
    return graphs


def _select_member(step: Step, member: int, member_count: int) -> Step:
    """Return the step that computes the outputs of `step` that belong to `member`."""
    width, rule = step.size // member_count, step.rule
    outputs = slice(member * width, (member + 1) * width)
    member_rule: Rule
    if isinstance(rule, PiecewiseLinear):
        coefficients = (tensor[..., outputs] for tensor in (rule.b1, rule.b2, rule.a, rule.tau))
        member_rule = PiecewiseLinear(torch.arange(width), *coefficients)
    elif isinstance(rule, ColumnGather):
        member_rule = ColumnGather(rule.shape, rule.columns[outputs])
    else:
        assert isinstance(rule, Dense | BlockDense)
        member_rule = Dense((rule.weight.shape[1],), rule.weight[outputs], rule.bias[0, outputs])
    return replace(step, rule=member_rule, shape=(width,), module=None)
