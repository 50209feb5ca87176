"""A trained network in standard torch operations, with its scaling and only its active knots."""

import copy

import torch
from torch import Tensor, nn

from dsn_cli.networks.network import Interface, Network
from dsn_cli.splines.module import Spline

# Above this |offset|/scale, rounding to float32 can change a value by more than 2⁻¹² of its scale.
_MAX_FLOAT32_OFFSET_RATIO = 2**12


class ActiveSpline(nn.Module):
    """Computes b1 + b2·u + Σ a_k·ReLU(u − τ_k) (eq. 18) over only the knots with a_k ≠ 0.

    Neurons are sorted by decreasing knot count, so those with a k-th knot form a prefix. The k-th
    hinges are therefore one slice, which requires no padding of a and τ and no scatter.

    Args:
        spline: the spline to convert.
        trailing_dims: the input's number of dimensions minus 2, for the batch and the neurons.
    """

    b1: Tensor
    b2: Tensor
    order: Tensor
    inverse: Tensor

    def __init__(self, spline: Spline, trailing_dims: int) -> None:
        super().__init__()
        b1, b2, a, tau = (coefficient.detach() for coefficient in spline.coefficients())
        self.dim = spline.dim
        counts, order = (a != 0).sum(1).sort(descending=True, stable=True)
        active_first = (a == 0).int().argsort(dim=1, stable=True)
        a, tau = (coefficient.gather(1, active_first)[order] for coefficient in (a, tau))
        self.widths = [int((counts > k).sum()) for k in range(int(counts[0]))]
        self.is_ordered = order.tolist() == sorted(order.tolist())
        values = {"b1": b1[order], "b2": b2[order]}
        for k, width in enumerate(self.widths):
            values |= {f"a{k}": a[:width, k], f"tau{k}": tau[:width, k]}
        for name, value in values.items():
            self.register_buffer(name, value.reshape(-1, *[1] * trailing_dims).clone())
        self.register_buffer("order", order)
        self.register_buffer("inverse", order.argsort())

    def forward(self, u: Tensor) -> Tensor:
        if self.dim == 1:
            return self._evaluate_channels(u)
        return self._evaluate_channels(u.transpose(1, self.dim)).transpose(1, self.dim)

    def _evaluate_channels(self, u: Tensor) -> Tensor:
        u = u if self.is_ordered else u.index_select(1, self.order)
        y, completed_slices = self.b1 + self.b2 * u, list[Tensor]()
        for k, width in enumerate(self.widths):
            if width < u.shape[1]:
                completed_slices.insert(0, y[:, width:])
                y, u = y[:, :width], u[:, :width]
            y = y + getattr(self, f"a{k}") * torch.relu(u - getattr(self, f"tau{k}"))
        y = torch.cat([y, *completed_slices], 1) if completed_slices else y
        return y if self.is_ordered else y.index_select(1, self.inverse)


class ExportableNetwork(nn.Module):
    """Maps raw inputs of `dtype` to raw outputs of `dtype`; the layers compute in float32.

    Attributes:
        dynamic_axes: the name of each input axis whose size may vary, by its index.
    """

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.input_shape = dtype, tuple(network.interface.input_shape)
        self.has_log_link = network.interface.link == "log"
        self.dynamic_axes = {0: "batch"}
        if network.interface.takes_any_size:
            self.dynamic_axes |= {2: "height", 3: "width"}
        if takes_any_channel_count(network.interface):
            self.dynamic_axes |= {1: "channels"}
        self.input_scaling = copy.deepcopy(network.input_scaling)
        self.output_scaling = copy.deepcopy(network.output_scaling)
        for scaling in (self.input_scaling, self.output_scaling):
            if not scaling.offset.any():  # no cancellation, and some runtimes lack float64
                scaling.to(dtype)
        self.body = _convert_splines(network.body, self.input_shape)
        self.eval().requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        scaled = self.input_scaling.normalize(inputs).float()
        if 1 in self.dynamic_axes:  # each channel is a grayscale image
            # A direct reshape makes torch.export add a stride guard that fails for height 1.
            channels = scaled.flatten().view(-1, 1, *inputs.shape[2:])
            outputs = self.body(channels).flatten().view(inputs.shape)
        else:
            outputs = self.body(scaled)
        outputs = self.output_scaling.denormalize(outputs)
        return (outputs.exp() if self.has_log_link else outputs).to(self.dtype)


def takes_any_channel_count(interface: Interface) -> bool:
    """Return whether `interface` is that of a grayscale denoiser, which maps each channel."""
    return interface.takes_any_size and interface.outputs == 1


def _convert_splines(body: nn.Module, input_shape: tuple[int, ...]) -> nn.Module:
    """Return a copy of `body` with each `Spline` replaced by an `ActiveSpline`."""
    body, input_ndims = copy.deepcopy(body).eval(), {}
    named_modules = body.named_modules(remove_duplicate=False)
    splines = {name: module for name, module in named_modules if isinstance(module, Spline)}
    for spline in splines.values():
        spline.register_forward_pre_hook(
            lambda module, args: input_ndims.update({module: args[0].dim()})
        )
    with torch.no_grad():
        body(torch.zeros(1, *input_shape))
    for name, spline in splines.items():
        body.set_submodule(name, ActiveSpline(spline, input_ndims.get(spline, 2) - 2))
    return body


def needs_float64(network: Network) -> bool:
    """Return whether a feature's or target's offset or scale is too extreme for float32."""
    return any(
        (s.offset.abs() > _MAX_FLOAT32_OFFSET_RATIO * s.scale).any()
        or (s.scale.log10().abs() > 30).any()
        for s in (network.input_scaling, network.output_scaling)
    )
