"""`penalty`: the regularization terms of eq. 17 as a loss term, for torch's optimizers."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from dsn_cli.graph.layers import find_layers
from dsn_cli.kernels.memory import is_transform_active
from dsn_cli.optim.gradients import LayerBinder, LayerBinding
from dsn_cli.optim.penalty import compute_layers_penalty
from dsn_cli.splines.paper_form import get_weight_exponent

_BINDERS: weakref.WeakKeyDictionary[nn.Module, LayerBinder] = weakref.WeakKeyDictionary()


def penalty(model: nn.Module, lam: float, mu: float = 0.0, weight_norm: str = "l2") -> Tensor:
    """Return λ·Σ‖σ‖_BV² + μ·Σ R(w) over the paper form of `model`, as a scalar tensor.

    Add it to a mean loss for eq. 17. The model is traced again only after it has changed.

    Args:
        model: any module. The penalty is that of its neurons.
        lam, mu: λ and μ, as numbers or scalar tensors.
        weight_norm: R, which is "l2" or "l1".
    """
    get_weight_exponent(weight_norm)  # rejects an unknown name even if μ = 0
    if torch.compiler.is_compiling():
        layers = find_layers(model)
    else:
        binder = _BINDERS.pop(model, None) or LayerBinder()
        needs_reference = is_transform_active() or torch.is_tensor(lam) or torch.is_tensor(mu)
        binding = None if needs_reference else binder.refresh(model)
        layers = binding.layers if binding else binder.layer_cache.get_layers(model)
        # A weak dictionary never frees an entry whose value refers to its key.
        if not any(model in layer.modules() for layer in layers):
            _BINDERS[model] = binder
        if binding and binding.fused and not binding.unfused:
            return _FusedPenalty.apply(binding, lam, mu, weight_norm, *binding.parameters)
    if not layers:
        return torch.zeros(())
    return compute_layers_penalty(layers, lam, mu or None, weight_norm)[0]


class _FusedPenalty(torch.autograd.Function):
    """The penalty from the kernel of `SplineOptimizer`, with the ℓ1 terms' subgradients added."""

    @staticmethod
    def forward(
        ctx: Any, binding: LayerBinding, lam: float, mu: float, weight_norm: str, *_: Tensor
    ) -> Tensor:
        grads: dict[Tensor, Tensor] = {p: torch.zeros_like(p) for p in binding.parameters}
        coefficients = float(lam), float(mu), get_weight_exponent(weight_norm)
        value = sum(layer.add_gradients(*coefficients, grads) for layer in binding.fused)
        for table, threshold in binding.thresholds.items():
            grads[table].addcmul_(threshold, table.sign())
            threshold.zero_()  # the kernel writes only the thresholds of live slots
        ctx.grads, ctx.binding = list(grads.values()), binding
        ctx.penalty_arguments = lam, mu or None, weight_norm
        return binding.parameters[0].new_tensor(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return *[None] * 4, *(saved_grad * grad for saved_grad in ctx.grads)
        # Second derivatives need an autograd graph, so recompute the penalty with torch operations.
        value = compute_layers_penalty(ctx.binding.layers, *ctx.penalty_arguments)[0]
        parameters = ctx.binding.parameters
        trainable = [p for p in parameters if p.requires_grad]
        gradients = iter(
            torch.autograd.grad(value, trainable, grad, create_graph=True, allow_unused=True)
        )
        return *[None] * 4, *(next(gradients) if p.requires_grad else None for p in parameters)
