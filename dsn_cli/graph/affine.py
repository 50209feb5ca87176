"""The affine maps v·x + β at the neurons' inputs, with batch normalization folded in.

On a GPU and in a small network, the number of torch calls dominates the run time. The weights of
all sources are therefore stacked into a few matrices, whose shorter rows are padded with zeros.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dsn_cli.graph.layers import (
    Layer,
    NormCoefficients,
    Source,
    fold_batch_norm,
    get_norm_coefficients,
)
from dsn_cli.graph.modes import get_effective_weight
from dsn_cli.kernels.table import group_by_key

_MAX_PADDING = 2**20  # elements; beyond this, a stack costs more than the calls that it saves


class _SourceWeights(NamedTuple):
    """A source of the layer `layer_index`, with its weight and its normalization coefficients."""

    layer_index: int
    source: Source
    weight: Tensor
    norm: NormCoefficients | None

    @property
    def fan_in(self) -> int:
        return self.weight.numel() // len(self.weight)


def compute_layer_affine(layer: Layer, template: Tensor) -> tuple[Tensor, Tensor]:
    """Return v as (C, fan-in) and β as (C,), with the dtype and device of `template`."""
    sources = _list_source_weights([layer], template)
    affine_maps = (_compute_affine([source], template, keep_order=True) for source in sources)
    rows, biases = zip(*affine_maps, strict=True)
    return _concatenate(rows, 1), biases[0] if len(biases) == 1 else torch.stack(biases).sum(0)


def compute_stacked_affine(
    layers: Sequence[Layer], template: Tensor
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Compute v and β of all sources of `layers` in few torch calls.

    Args:
        layers: the layers, whose neurons are numbered consecutively.
        template: a tensor with the dtype and device of the results.

    Returns:
        The stacks of v, each (rows, padded fan-in); the β of all rows, followed by one zero; and
        each neuron's row indices, (max source count, neurons). For a neuron with fewer sources,
        the remaining indices point one past the last row.
    """
    sources = _list_source_weights(layers, template)
    groups = group_by_key(sources, lambda source: source.norm and source.norm.eps)
    stacks = [stack for group in groups for stack in _stack_by_fan_in(group)]
    rows, biases = zip(
        *(_compute_affine(stack, template, keep_order=False) for stack in stacks), strict=True
    )
    layout = tuple((source.layer_index, len(source.weight)) for stack in stacks for source in stack)
    padding = _get_constant(0.0, template.dtype, template.device)[None]
    return list(rows), torch.cat([*biases, padding]), _compute_row_indices(layout, template.device)


def _list_source_weights(layers: Sequence[Layer], template: Tensor) -> list[_SourceWeights]:
    """List every source of `layers`. A skip connection has the weight 1."""
    one = _get_constant(1.0, template.dtype, template.device)
    return [
        _SourceWeights(
            layer_index,
            s,
            get_effective_weight(s.linear) if s.linear else one.expand(layer.width, 1),
            get_norm_coefficients(s.norm) if s.norm else None,
        )
        for layer_index, layer in enumerate(layers)
        for s in layer.sources
    ]


def _stack_by_fan_in(sources: list[_SourceWeights]) -> list[list[_SourceWeights]]:
    """Split `sources` into stacks by descending fan-in, with at most `_MAX_PADDING` in each."""
    stacks, padding = list[list[_SourceWeights]](), 0
    for source in sorted(sources, key=lambda source: (-source.fan_in, source.weight.shape[1:])):
        padding += (stacks[-1][0].fan_in - source.fan_in) * len(source.weight) if stacks else 0
        if not stacks or padding > _MAX_PADDING:
            stacks, padding = [*stacks, []], 0
        stacks[-1].append(source)
    return stacks


def _compute_affine(
    stack: list[_SourceWeights], template: Tensor, keep_order: bool
) -> tuple[Tensor, Tensor]:
    """Return v and β of the sources in `stack`, concatenated along the neurons.

    Without `keep_order`, each row is in memory order, which saves a copy of a channels-last weight.
    """

    def concatenate_vectors(vectors: Iterable[Tensor | None], fill_value: float = 0.0) -> Tensor:
        filler = _get_constant(fill_value, template.dtype, template.device)
        segments = [
            filler.expand(len(source.weight)) if vector is None else vector
            for source, vector in zip(stack, vectors, strict=True)
        ]
        return _concatenate(segments).to(template.dtype)

    blocks = []
    for _, group in itertools.groupby(stack, lambda source: source.weight.shape[1:]):
        block = _concatenate([source.weight for source in group]).to(template.dtype)
        block = (block if keep_order or block.is_contiguous() else block.movedim(1, -1)).flatten(1)
        pad_width = stack[0].fan_in - block.shape[1]
        blocks.append(nn.functional.pad(block, (0, pad_width)) if pad_width else block)
    linears = (entry.source.linear for entry in stack)
    rows = _concatenate(blocks)
    bias = concatenate_vectors(get_effective_weight(m, "bias") if m else None for m in linears)
    if not (norms := [source.norm for source in stack if source.norm]):
        return rows, bias
    means, variances, (eps, *_), gains, shifts = zip(*norms, strict=True)
    return fold_batch_norm(
        rows,
        bias,
        concatenate_vectors(means),
        concatenate_vectors(variances) + eps,
        concatenate_vectors(gains, 1.0),
        concatenate_vectors(shifts),
    )


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([*tensors], dim)


@functools.cache
@torch.inference_mode(False)
def _get_constant(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _compute_row_indices(layout: tuple[tuple[int, int], ...], device: torch.device) -> Tensor:
    """Return each neuron's row indices. `layout` has each source's (layer index, width).

    The sources in `layout` are in the order of the rows.
    """
    *starts, padding_index = itertools.accumulate((width for _, width in layout), initial=0)
    layers = group_by_key(sorted(zip(layout, starts, strict=True)), lambda pair: pair[0][0])
    layer_indices = [
        torch.stack(
            [torch.arange(start, start + width, device=device) for (_, width), start in entries]
        )
        for entries in layers
    ]
    max_source_count = max(map(len, layer_indices))
    padded = [
        nn.functional.pad(indices, (0, 0, 0, max_source_count - len(indices)), value=padding_index)
        for indices in layer_indices
    ]
    return torch.cat(padded, 1)
