"""Adds the penalty's gradients to those of the loss, with a fused kernel or with autograd."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dsn_cli.graph.layers import Layer
from dsn_cli.kernels.memory import (
    DeviceScalars,
    GradientView,
    get_flat_view,
    is_fusable,
    load_update_kernels,
)
from dsn_cli.kernels.table import compute_live_mask, group_by_key, split_columns_into, split_table
from dsn_cli.optim.layer_cache import LayerCache
from dsn_cli.optim.penalty import compute_layers_penalty
from dsn_cli.splines.module import Spline
from dsn_cli.splines.paper_form import get_weight_exponent


class LayerBinding:
    """A list of layers, with views of their tensors at their current addresses.

    Attributes:
        layers: the layers.
        parameters: all their parameters.
        norms: their batch normalization modules.
        thresholds: for each spline's table, a tensor of its shape for the ℓ1 weights.
        fused: the layers that the Numba kernel supports.
        unfused: the other layers, which autograd differentiates.
        unfused_parameters: the parameters of `unfused`.
    """

    def __init__(self, layers: list[Layer]) -> None:
        self.layers, self.parameters = layers, list_parameters(layers)
        self.norms: list[Any] = [s.norm for layer in layers for s in layer.sources if s.norm]
        tables = (
            layer.activation.table for layer in layers if isinstance(layer.activation, Spline)
        )
        self.thresholds: dict[Tensor, Tensor] = {t: torch.zeros_like(t) for t in tables}
        self.fused = [
            FusedLayer(layer, self.thresholds) for layer in layers if is_fusable_layer(layer)
        ]
        self.unfused = [layer for layer in layers if not is_fusable_layer(layer)]
        self.unfused_parameters = list_parameters(self.unfused)
        modules = [
            submodule for layer in layers for m in layer.modules() for submodule in m.modules()
        ]
        tensor_dicts: list[dict] = [m._parameters for m in modules if m._parameters]
        tensor_dicts += [m._buffers for m in modules if isinstance(m, Spline)]
        self._tensor_views = [tensors.values() for tensors in tensor_dicts]
        self._tensors = [t for t in chain(*self._tensor_views) if t is not None]
        self._leaky_relus = [m for m in modules if isinstance(m, nn.LeakyReLU)]
        self._signature = self._compute_signature()

    def is_current(self) -> bool:
        """Return whether all tensors, their addresses and each `negative_slope` are unchanged."""
        return self._signature == self._compute_signature()

    def _compute_signature(self) -> list[float]:
        return [
            *map(id, chain(*self._tensor_views)),
            *map(Tensor.data_ptr, self._tensors),
            *[module.negative_slope for module in self._leaky_relus],
        ]


class LayerBinder:
    """Keeps the `LayerBinding` of one model up to date.

    Args:
        is_penalized: selects the layers; by default, all of them.

    Attributes:
        layer_cache: the model's layers, before the selection.
        binding: the latest result of `refresh`.
    """

    def __init__(self, is_penalized: Callable[[Layer], bool] | None = None) -> None:
        self._is_penalized, self.layer_cache = is_penalized, LayerCache()
        self._layers: list[Layer] = []
        self.binding: LayerBinding | None = None

    def refresh(self, model: nn.Module) -> LayerBinding:
        """Return the layers of `model`, traced and bound again only if the model has changed."""
        layers = self.layer_cache.get_layers(model)
        if self.binding is None or layers is not self._layers or not self.binding.is_current():
            self._layers = layers
            self.binding = LayerBinding([*filter(self._is_penalized, layers)])
        return self.binding


class PenaltyGradients:
    """Adds the penalty's smooth terms to `.grad`, and stores its ℓ1 weights in `thresholds`.

    A parameter whose `.grad` is None is skipped. The model is traced on first use.

    Args:
        model: the module whose layers are penalized.
        lam, mu, weight_norm: λ, μ and R, which is "l2" or "l1". `lam` and `mu` can be reassigned.
        is_penalized: selects the layers; by default, all of them.
    """

    def __init__(
        self,
        model: nn.Module,
        lam: float,
        mu: float,
        weight_norm: str,
        is_penalized: Callable[[Layer], bool] | None = None,
    ) -> None:
        self.lam, self.mu, self.weight_norm = float(lam), float(mu), weight_norm
        self._model, self._binder = model, LayerBinder(is_penalized)
        self._weight_exponent = get_weight_exponent(weight_norm)
        # Once λ or μ has been positive, the thresholds must be refreshed even if both are 0.
        self._has_been_active = False
        self._device_coefficients = DeviceScalars()

    @property
    def thresholds(self) -> dict[Tensor, Tensor]:
        """For each table: λ·m at the amplitudes and at b2 of a neuron without knots, else 0."""
        return (self._binder.binding or self.bind()).thresholds

    def bind(self) -> LayerBinding:
        """Return the model's current layers and the views of their tensors."""
        return self._binder.refresh(self._model)

    def add_gradients(self, binding: LayerBinding | None = None) -> float | Tensor:
        """Add the gradients, refresh the thresholds and return the penalty's value.

        Args:
            binding: the result of `bind`, if the caller has just called it.
        """
        binding = binding or self.bind()
        if not (self.lam or self.mu or self._has_been_active):
            return 0.0
        self._has_been_active = True
        coefficients = float(self.lam), float(self.mu), self._weight_exponent
        value = sum([layer.add_gradients(*coefficients) for layer in binding.fused])
        return value + self._add_by_autograd(binding) if binding.unfused else value

    @torch.no_grad()
    def _add_by_autograd(self, binding: LayerBinding) -> Tensor:
        lam, mu = self._device_coefficients.update(
            binding.unfused[0].get_template_tensor(), self.lam, self.mu
        )
        with torch.enable_grad():
            value, scales = compute_layers_penalty(
                binding.unfused, lam, mu if self.mu else None, self.weight_norm
            )
        trainable: list[Any] = [
            p for p in binding.unfused_parameters if p.requires_grad and p.grad is not None
        ]
        if trainable and value.requires_grad:
            grads = torch.autograd.grad(value, trainable, materialize_grads=True)
            torch._foreach_add_([p.grad for p in trainable], grads)
        spline_tensors = [
            (spline.table, spline.table.grad, spline.live, m)
            for layer, m in scales.items()
            if isinstance(spline := layer.activation, Spline) and spline.table.grad is not None
        ]
        for group in group_by_key(spline_tensors, lambda entry: (len(entry[0]), entry[0].dtype)):
            self._extract_l1_terms(lam, *zip(*group, strict=True))
        return value.detach()

    def _extract_l1_terms(
        self,
        lam: Tensor,
        tables: Sequence[Tensor],
        grads: Sequence[Tensor],
        live_counts: Sequence[Tensor],
        scales: Sequence[Tensor],
    ) -> None:
        """Move the terms λ·m·|value| from the gradients of `tables` to their thresholds."""
        table, grad, live, m = (torch.cat([*t], -1) for t in (tables, grads, live_counts, scales))
        threshold = torch.zeros_like(table)
        split_table(threshold).b2.copy_(live == 0)
        split_table(threshold).a.copy_(compute_live_mask(table, live))
        threshold.mul_(lam * m)
        grad.addcmul_(threshold, table.sign(), value=-1)
        split_columns_into(grad, grads)
        split_columns_into(threshold, [self.thresholds[t] for t in tables])


def list_parameters(layers: list[Layer]) -> list[nn.Parameter]:
    """List the parameters of `layers`, without duplicates."""
    return list(nn.ModuleList(m for layer in layers for m in layer.modules()).parameters())


def is_fusable_layer(layer: Layer) -> bool:
    """Return whether the Numba kernel supports `layer`.

    It needs a single linear source whose weight and bias are stored parameters, not computed.
    """
    source, *extra_sources = layer.sources
    if extra_sources or source.norm or source.linear is None:
        return False
    if isinstance(layer.activation, nn.PReLU):
        return False
    parameters = list_parameters([layer])
    names = {name for name, _ in source.linear.named_parameters()}
    is_stored = names == ({"weight"} if source.linear.bias is None else {"weight", "bias"})
    return is_stored and all(is_fusable(p) and p.dtype == parameters[0].dtype for p in parameters)


class FusedLayer:
    """Cached NumPy views of a layer's tensors, for the Numba penalty kernel."""

    def __init__(self, layer: Layer, thresholds: dict[Tensor, Tensor]) -> None:
        linear = layer.sources[0].linear
        assert linear is not None
        table, live = layer.get_spline_table(linear.weight)
        bias = linear.weight.new_zeros(layer.width) if linear.bias is None else linear.bias
        self._tensors = linear.weight, bias, table
        self._gradient_views = list(map(GradientView, self._tensors))
        rows = get_flat_view(linear.weight).reshape(layer.width, -1)
        table_thresholds = thresholds.get(table, torch.zeros_like(table))
        arrays = (t.detach().numpy() for t in (bias, table, live, table_thresholds))
        self._kernels = load_update_kernels()
        # Numba infers the type of a built-in tuple faster than that of a named tuple.
        self._neurons = tuple(
            self._kernels.NeuronArrays(rows, rows.view(f"i{rows.itemsize}"), *arrays)
        )

    def add_gradients(
        self, lam: float, mu: float, weight_exponent: int, output_grads: dict | None = None
    ) -> float:
        """Add the smooth terms' gradients, refresh the thresholds and return the layer's penalty.

        Args:
            lam, mu: λ and μ.
            weight_exponent: 1 or 2, the exponent in R(w).
            output_grads: accumulators by parameter, which receive the gradients instead of `.grad`.
        """
        if output_grads is None:
            weight, bias, table = self._gradient_views
            grads: tuple[NDArray, ...] = weight.get_array(), bias.get_array(), table.get_array()
        else:
            tensors = (
                output_grads[t] if t in output_grads else torch.zeros_like(t) for t in self._tensors
            )
            grads = tuple(map(get_flat_view, tensors))
        return self._kernels.add_penalty(
            grads[0].size, self._neurons, grads, lam, mu, weight_exponent
        )
