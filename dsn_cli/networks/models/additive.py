"""The additive form of `model=mlp`: each output is a bias plus one spline for each column."""

import torch
from torch import Tensor, nn

from dsn_cli.networks.network import Interface
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.members import MemberAverage, MemberLinear

_MAX_SEGMENTS, _MAX_TOTAL_SEGMENTS = 256, 4096


def choose_sizes(interface: Interface) -> dict[str, int]:
    """Return the sizes of the input splines. Two classes share one spline for each column."""
    numeric_count = max(sum(interface.get_numeric_mask()), 1)
    return {
        "segments": min(max(_MAX_TOTAL_SEGMENTS // numeric_count, 4), _MAX_SEGMENTS),
        "copies": 1 if len(interface.classes or ()) == 2 else interface.outputs,
    }


def build_additive_body(
    interface: Interface, members: int, segments: int, copies: int
) -> nn.Sequential:
    """Return input splines followed by a linear layer whose frozen weights sum them.

    Trained weights would grow while the splines shrink, which evades the penalty on the splines.
    For two classes, the sum is the difference of the logits.
    """
    input_splines = ColumnSplines(interface.get_numeric_mask(), segments, copies, members, copies)
    weights = torch.eye(copies) if copies == interface.outputs else torch.tensor([[-0.5], [0.5]])
    linear = nn.Linear(input_splines.num_features // members, interface.outputs)
    linear.weight.data.copy_(weights.repeat(1, interface.input_shape[0]))
    linear.bias.data.zero_()
    summation = linear if members == 1 else MemberLinear([linear] * members)
    summation.weight.requires_grad_(False)
    average = [MemberAverage(members, interface.outputs)] if members > 1 else []
    return nn.Sequential(input_splines, summation, *average)


def initialize_intercepts(body: nn.Module, class_counts: Tensor) -> None:
    """Make a new additive classifier predict the frequencies of `class_counts`, (classes,).

    The intercept of a rare class is too far from 0 for a short training, in which the splines
    would bend to make up for it.
    """
    logits = (class_counts + 0.5).log()
    body.get_parameter("1.bias").data.view(-1, len(logits)).copy_(logits - logits.mean())
