"""The differentiable reference of the two penalties of eq. 17, in training coordinates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsn_cli.graph.affine import compute_stacked_affine
from dsn_cli.graph.layers import Layer
from dsn_cli.kernels.table import group_by_key, unpack_table
from dsn_cli.splines.paper_form import compute_bv2_norms, compute_weight_costs, get_weight_exponent


def compute_layers_penalty(
    layers: Sequence[Layer], lam: float | Tensor, mu: float | Tensor | None, weight_norm: str
) -> tuple[Tensor, dict[Layer, Tensor]]:
    """Compute λ·Σ‖σ‖_BV² + μ·Σ R(w) with torch operations.

    Args:
        layers: at least one layer.
        lam, mu: λ and μ. If `mu` is None, the second term is skipped.
        weight_norm: R, which is "l2" or "l1".

    Returns:
        The scalar penalty, and each layer's detached scales m = ‖v‖∞, of shape (width,).
    """
    template = layers[0].get_template_tensor()
    template = template.new_empty(0, dtype=torch.promote_types(template.dtype, torch.float32))
    # Tables with the same number of slots are concatenated.
    entries = [(layer, *layer.get_spline_table(template)) for layer in layers]
    groups = list(group_by_key(entries, lambda entry: len(entry[1])))
    layers = [layer for group in groups for layer, _, _ in group]
    stacks, biases, row_indices = compute_stacked_affine(layers, template)
    row_scales, padding = [rows.abs().amax(1) for rows in stacks], biases[-1:].detach()
    source_scales = torch.cat([*row_scales, padding])[row_indices]
    m, beta, terms = source_scales.amax(0), biases[row_indices].sum(0), []
    if mu is not None:
        costs = [
            compute_weight_costs(*pair, weight_norm)
            for pair in zip(stacks, row_scales, strict=True)
        ]
        relative_scales = source_scales / torch.where(m > 0, m, 1)
        source_factors = relative_scales ** get_weight_exponent(weight_norm)
        neuron_costs = (torch.cat([*costs, padding])[row_indices] * source_factors).sum(0)
        terms.append(mu * torch.where(m > 0, neuron_costs, 1).sum())
    widths = [sum(layer.width for layer, _, _ in group) for group in groups]
    for group, group_m, group_beta in zip(groups, m.split(widths), beta.split(widths), strict=True):
        _, tables, live_counts = zip(*group, strict=True)
        coefficients = unpack_table(torch.cat(tables, 1), torch.cat(live_counts))
        terms.append(lam * compute_bv2_norms(*coefficients, group_m, group_beta).sum())
    scales = m.detach().split([layer.width for layer in layers])
    return sum(terms[1:], terms[0]), dict(zip(layers, scales, strict=True))
