"""Convolution kernels of operator norm 1. `docs/guaranteed.md` has the derivation."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils import parametrize

from dsn_cli.graph.modes import get_effective_weight

_FITTING_ROUNDS = 10


def compute_polar_factor(q: Tensor) -> Tensor:
    """Return the nearest matrix to `q` with orthonormal rows, or columns if `q` is tall."""
    left, _, right = torch.linalg.svd(q, full_matrices=False)
    return left @ right


class Phases:
    """The polyphase decomposition of a strided convolution.

    Stride s is equivalent to stride 1 with s times the input channels for each axis. If s does not
    divide the kernel size, `split` omits the trailing entries and `join` sets them to 0.

    Attributes:
        counts: the number of phases on each axis: the stride, at most the kernel size.
        taps: the size of the equivalent stride-1 kernel on each axis.
    """

    def __init__(self, conv: Any) -> None:
        # These names are pickled with `OrthogonalKernel`. `_axes` is the number of spatial axes,
        # `_pairs` the interleaved taps and counts, `_used` the kernel size without the omitted
        # entries, and `_places` the source and destination of the tap axes in `split`.
        self._sizes, self._axes = conv.kernel_size, len(conv.kernel_size)
        self.counts = list(map(min, conv.stride, self._sizes, strict=True))
        self.taps = [size // phases for size, phases in zip(self._sizes, self.counts, strict=True)]
        self._pairs = [n for pair in zip(self.taps, self.counts, strict=True) for n in pair]
        self._used = [taps * phases for taps, phases in zip(self.taps, self.counts, strict=True)]
        self._places = tuple(range(2, 2 + 2 * self._axes, 2)), tuple(range(self._axes))

    def split(self, kernel: Tensor) -> Tensor:
        """Reshape `kernel` from (outputs, inputs, *sizes) to (*taps, outputs, inputs × phases)."""
        slices: Any = (..., *map(slice, self._used))
        cropped = kernel[slices].reshape(*kernel.shape[:2], *self._pairs)
        return cropped.movedim(*self._places).flatten(self._axes + 1)

    def join(self, taps: Tensor) -> Tensor:
        """Invert `split`. `taps` may also have the shape (all taps × outputs, inputs × phases)."""
        input_channels = taps.shape[-1] // math.prod(self.counts)
        entries = taps.reshape(*self.taps, -1, input_channels, *self.counts)
        entries = entries.movedim(*self._places[::-1])
        padding = [(0, size - used) for size, used in zip(self._sizes, self._used, strict=True)]
        return pad(entries.reshape(-1, input_channels, *self._used), sum(padding[::-1], ()))


class OrthogonalKernel(nn.Module):
    """A kernel as `gain` times an orthonormal matrix Q and one shift for each further tap.

    Each shift translates the component of the channels in the span of some orthonormal rows by one
    position, and leaves the complement unchanged. Each factor preserves the ℓ2 norm, and so does
    their product.
    """

    def __init__(self, conv: Any, gain: float) -> None:
        super().__init__()
        self.gain, self._phases, self._strides = gain, Phases(conv), conv.weight.stride()
        # These names are pickled. `_known` holds the factors from a stored model until
        # `right_inverse` consumes them, and `_axes` the spatial axis of each shift.
        self._known: list[Tensor] | None = vars(conv).pop("factors", None)
        taps = self._phases.taps
        self._axes = [
            axis
            for tap_index in range(1, max(taps))
            for axis, tap_count in enumerate(taps)
            if tap_index < tap_count
        ]

    def forward(self, q: Tensor, *spans: Tensor) -> Tensor:
        """Return the kernel for the matrix `q` and the orthonormal rows `spans` of each shift."""
        kernel = self._build_kernel(q, [rows.T @ rows for rows in spans])
        return kernel.new_empty_strided(kernel.shape, self._strides).copy_(kernel)  # channels last

    def _build_kernel(self, q: Tensor, projections: list[Tensor]) -> Tensor:
        is_tall, axis_count = len(q) >= q.shape[1], len(self._phases.taps)
        taps = (q if is_tall else q.T)[(None,) * axis_count]  # shifts act on the larger dimension
        for axis, projection in zip(self._axes, projections, strict=True):
            shifted, padding = projection @ taps, (0, 0) * (axis_count + 1 - axis)
            taps = pad(shifted, (*padding, 1, 0)) + pad(taps - shifted, (*padding, 0, 1))
        return self._phases.join(self.gain * (taps if is_tall else taps.mT))

    @torch.enable_grad()
    def right_inverse(self, kernel: Tensor) -> list[Tensor]:
        """Return the stored factors of `kernel` if there are any, or else fitted factors."""
        factors = self._known or self._fit_factors(kernel.detach().cpu().double())
        self._known = None
        return [factor.to(kernel).contiguous() for factor in factors]

    def _fit_factors(self, target: Tensor) -> list[Tensor]:
        """Fit factors by block coordinate ascent: the kernel is linear in Q and each projection."""
        q = compute_polar_factor(self._phases.split(target).flatten(0, -3).sum(0))
        width = max(q.shape)
        matrices = [q, *(torch.eye(width, dtype=q.dtype) / 2 for _ in self._axes)]
        factors = list(matrices)
        for index in [*reversed(range(len(matrices)))] * _FITTING_ROUNDS:
            variable = matrices[index] = matrices[index].detach().requires_grad_()
            (gradient,) = torch.autograd.grad(
                (self._build_kernel(matrices[0], matrices[1:]) * target).sum(), variable
            )
            if index:
                rows = torch.linalg.eigh(gradient + gradient.T).eigenvectors.T[width // 2 :]
                factors[index], matrices[index] = rows, rows.T @ rows
            else:
                factors[0] = matrices[0] = compute_polar_factor(gradient)
        return factors


def get_kernel_factors(module: Any) -> list[Tensor]:
    """Return Q and each shift's rows, or [] if the weight is not an `OrthogonalKernel`."""
    if not parametrize.is_parametrized(module, "weight"):
        return []
    parametrizations = module.parametrizations.weight
    is_factorized = len(parametrizations) == 1 and isinstance(parametrizations[0], OrthogonalKernel)
    return list(parametrizations.parameters()) if is_factorized else []


def factorize_kernel(conv: Any, tied_convs: list[Any], gain: float) -> list[Tensor]:
    """Parametrize the weight of `conv` as an `OrthogonalKernel` with `gain`; return its factors.

    The layers in `tied_convs` share that parametrization. An existing one keeps its factors.
    """
    for layer in (conv, *tied_convs):
        if not get_kernel_factors(layer):
            parametrize.register_parametrization(layer, "weight", OrthogonalKernel(layer, gain))
        layer.parametrizations.weight = conv.parametrizations.weight
    conv.parametrizations.weight[0].gain = gain
    return get_kernel_factors(conv)


def get_weight_id(layer: Any) -> int:
    """Return a key that is equal for layers with tied weights, whether factorized or not."""
    return id(layer.parametrizations.weight if get_kernel_factors(layer) else layer.weight)


def build_unfactorized_state(model: nn.Module) -> tuple[dict[str, Any], dict[str, list[Tensor]]]:
    """Return the `state_dict` with kernels instead of factors, and the factors by module name."""
    state, factors = model.state_dict(), {}
    for name, module in model.named_modules(remove_duplicate=False):
        if module_factors := get_kernel_factors(module):
            prefix = f"{name}." if name else ""
            for key in [key for key in state if key.startswith(f"{prefix}parametrizations.")]:
                del state[key]
            state[f"{prefix}weight"] = get_effective_weight(module).detach()
            factors[name] = [factor.detach().cpu() for factor in module_factors]
    return state, factors
