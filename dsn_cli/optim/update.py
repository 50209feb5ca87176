"""One proximal step of Adam or SGD, in torch. `kernels.update` fuses it for the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dsn_cli.kernels.memory import (
    DeviceScalars,
    GradientView,
    get_flat_view,
    is_fusable,
    load_update_kernels,
)
from dsn_cli.kernels.table import group_by_key
from dsn_cli.kernels.update_types import Rates, UpdateBuffers
from dsn_cli.optim.proximal import ProximalStep


class ParameterUpdater:
    """The cached state for updating one parameter: its moments and, for Numba, array views.

    Args:
        parameter: the parameter to update.
        state: its entry of the optimizer's `state`, which is initialized here if empty.
        thresholds: the ℓ1 weights of each spline table.
        proximal_step: the update that can replace the elementwise one, if its module has one.
    """

    def __init__(
        self,
        parameter: Tensor,
        state: dict[str, Any],
        thresholds: dict[Tensor, Tensor],
        proximal_step: ProximalStep | None,
    ) -> None:
        threshold = thresholds.get(parameter)
        self._thresholds, self.threshold = thresholds, threshold
        self.proximal_step = proximal_step
        state.setdefault("step", 0)
        for name in ("exp_avg", "exp_avg_sq"):  # loaded moments can have another memory layout
            state[name] = torch.empty_like(parameter).copy_(state.get(name, 0))
        self.buffers = UpdateBuffers(parameter, state["exp_avg"], state["exp_avg_sq"])
        self._address = parameter.data_ptr()
        self.arrays = None
        self.device_scalars = DeviceScalars()
        if is_fusable(parameter):
            self.arrays = tuple(map(get_flat_view, self.buffers))
            self.gradient_view = GradientView(parameter)
            self.kernel = load_update_kernels().update_parameter
            self.threshold_array = None if threshold is None else get_flat_view(threshold)

    def is_current(self, state: dict[str, Any], thresholds: dict[Tensor, Tensor]) -> bool:
        """Return whether none of the cached tensors has been reallocated or replaced."""
        parameter, mean, square = self.buffers
        has_state = state.get("exp_avg") is mean and state.get("exp_avg_sq") is square
        return (
            has_state and parameter.data_ptr() == self._address and thresholds is self._thresholds
        )


def update_parameters(updaters: list[ParameterUpdater], rates: Rates, weight_decay: float) -> None:
    """Apply one elementwise proximal step to each updater's parameter, in place.

    Args:
        updaters: either all of them update spline tables, or none does.
        rates: the scalars of this update.
        weight_decay: the decoupled weight decay, as in AdamW.
    """
    # Numba takes a microsecond to infer the type of a named tuple.
    unfused, rates_tuple = [], tuple(rates)
    decay_factor = 1 - rates.lr * weight_decay
    for updater in updaters:
        if updater.arrays is None:
            unfused.append(updater)
        else:
            if weight_decay:
                np.multiply(updater.arrays[0], decay_factor, out=updater.arrays[0])
            grad = updater.gradient_view.get_array()
            updater.kernel(grad.size, updater.arrays, grad, updater.threshold_array, rates_tuple)
    if unfused:
        for group in group_by_key(unfused, lambda updater: updater.buffers.values.device):
            _update_on_device(group, rates, weight_decay)


def _update_on_device(updaters: list[ParameterUpdater], rates: Rates, weight_decay: float) -> None:
    """Apply `update_parameters` with torch operations, to parameters on one device."""
    tensors = (
        map(_view_as_real, (*updater.buffers, updater.buffers.values.grad.to_dense()))
        for updater in updaters
    )
    values, means, squares, grads = map(list, zip(*tensors, strict=True))
    *scalars, decay_factor = updaters[0].device_scalars.update(
        updaters[0].buffers.values,
        rates.lr * rates.mean_scale,
        rates.mean_scale,
        rates.square_scale,
        1 - rates.lr * weight_decay,
    )
    if weight_decay:
        torch._foreach_mul_([tensor.data for tensor in values], decay_factor)
    thresholds = [updater.threshold for updater in updaters if updater.threshold is not None]
    _apply_foreach_update(UpdateBuffers(values, means, squares), grads, thresholds, rates, scalars)


def _view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


@torch.no_grad()
def _apply_foreach_update(
    buffers: UpdateBuffers,
    grads: list[Tensor],
    thresholds: list[Tensor],
    rates: Rates,
    scalars: list[Tensor],
) -> None:
    """Set p ← soft(p − step·mean, step·threshold), on any device.

    For Adam, step = lr/√(square + threshold²), so an amplitude shrinks by at most lr. For SGD,
    step = lr/(1 − momentum), which makes it torch's SGD with momentum.
    """
    (values, means, squares), (step_scale, mean_scale, square_scale) = buffers, scalars
    torch._foreach_lerp_(means, grads, 1 - rates.momentum)
    torch._foreach_mul_(squares, rates.square_decay)
    torch._foreach_addcmul_(squares, grads, grads, 1 - rates.square_decay)
    denominators = torch._foreach_mul(squares, square_scale)
    if thresholds and rates.square_scale:
        torch._foreach_addcmul_(denominators, thresholds, thresholds)
    torch._foreach_sqrt_(denominators)
    torch._foreach_add_(denominators, rates.epsilon if rates.square_scale else 1 - rates.momentum)
    torch._foreach_div_(denominators, step_scale)
    torch._foreach_addcdiv_(values, means, denominators, -1)
    if thresholds:
        scaled_thresholds = torch._foreach_div(
            torch._foreach_div(thresholds, denominators), mean_scale
        )
        shrinkages = torch._foreach_clamp_max(values, scaled_thresholds)
        torch._foreach_clamp_min_(shrinkages, torch._foreach_neg(scaled_thresholds))
        torch._foreach_sub_(values, shrinkages)
