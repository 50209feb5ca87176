"""The forward and backward passes of an ensemble on the CPU, without autograd.

They use preallocated feature-major buffers, and one kernel for each layer's bias, spline and
dropout. The results equal autograd's up to rounding, with the same dropout masks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsn_cli.kernels.op import load_feature_major_kernels
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.members import MemberDropout, MemberLinear
from dsn_cli.splines.module import Spline


class SplineLayer(NamedTuple):
    """The modules of one dense layer: of a single network, or of all members of an ensemble."""

    linear: nn.Linear | MemberLinear
    spline: Spline
    dropout: MemberDropout | None


def list_spline_layers(body: nn.Module) -> list[SplineLayer]:
    """Return the dense layers of an MLP with spline activations, or [] for any other `body`.

    All parameters must be trained. An ensemble is passed without its average.
    """
    modules: list[Any] = list(body.children())
    is_trained = all(parameter.requires_grad for parameter in body.parameters())
    if not is_trained or type(modules[0]) not in (nn.Flatten, ColumnSplines):
        return []
    layers, remaining = [], modules[1:]
    while remaining:
        padded: list[Any] = [*remaining, None, None]
        linear, spline, dropout = padded[:3]
        if type(linear) not in (nn.Linear, MemberLinear) or type(spline) is not Spline:
            return []
        dropout = dropout if type(dropout) is MemberDropout else None
        layers.append(SplineLayer(linear, spline, dropout))
        remaining = remaining[3 if dropout else 2 :]
    return layers


class _LayerPasses:
    """The buffers of one layer. The backward pass overwrites `outputs` with gradients.

    Attributes:
        outputs: (features, batch).
    """

    def __init__(self, layer: SplineLayer, batch_size: int) -> None:
        linear, spline, self._dropout = layer
        self._kernels, block_count = load_feature_major_kernels(), getattr(linear, "members", 1)
        weight, bias, table = parameters = linear.weight, linear.bias, spline.table
        grads: list[Any] = [parameter.grad for parameter in parameters]
        products, self.outputs = weight.new_empty(2, len(weight), batch_size)
        self._weight, self._weight_grad, self._products, self._product_grads = (
            tensor.unflatten(0, (block_count, -1))
            for tensor in (weight.detach(), grads[0], products, self.outputs)
        )
        inputs = products, table, spline.live, bias, products[:0]
        tensors = *inputs, self.outputs, self.outputs, grads[2], grads[1]
        self._arrays = self._kernels.SplineArrays._make(t.detach().numpy() for t in tensors)

    def run_forward(self, inputs: Tensor) -> None:
        """Compute `outputs` from `inputs`, (features, batch)."""
        self._inputs = inputs.unflatten(0, (len(self._weight), -1))
        torch.bmm(self._weight, self._inputs, out=self._products)
        mask = self._arrays.x[:0]
        if self._dropout is not None and self._dropout.training:
            width = len(self.outputs) // self._dropout.members
            mask = self._dropout.sample_mask(self.outputs[:width]).numpy()
        self._arrays = self._arrays._replace(mask=mask)
        self._kernels.apply_spline(self._arrays, is_backward=False)

    def run_backward(self, needs_input_grad: bool) -> None:
        """Compute the parameters' gradients, and optionally overwrite the inputs with theirs."""
        self._arrays.grad_table.fill(0)
        self._kernels.apply_spline(self._arrays, is_backward=True)
        torch.bmm(self._product_grads, self._inputs.mT, out=self._weight_grad)
        if needs_input_grad:
            torch.bmm(self._weight.mT, self._product_grads, out=self._inputs)


class MemberPasses:
    """Both passes of `body` for one batch size. Each parameter needs a contiguous `.grad`.

    Args:
        body: a module for which `list_spline_layers` is not empty.
    """

    def __init__(self, body: nn.Module, batch_size: int) -> None:
        self._layers = [_LayerPasses(layer, batch_size) for layer in list_spline_layers(body)]
        self._parts: list[Any] = []
        if isinstance(input_splines := next(body.children()), ColumnSplines):
            self._parts = input_splines.get_parts()
            features = self._parts[0].slopes.new_empty(input_splines.num_features, batch_size)
            self._features = features.unflatten(0, (input_splines.members, -1))

    def run_forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs for `inputs`, (batch, features), in the last layer's buffer."""
        x = inputs.T
        if self._parts:
            parts = [(part.columns, part.places, part.slopes.detach()) for part in self._parts]
            load_feature_major_kernels().apply_segments(inputs, parts, self._features)
            x = self._features.flatten(0, 1)
        for layer in self._layers:
            layer.run_forward(x)
            x = layer.outputs
        return x.T

    def run_backward(self, inputs: Tensor) -> None:
        """Overwrite each `.grad`, once the outputs for `inputs` are replaced by their gradient."""
        for layer in reversed(self._layers):
            layer.run_backward(needs_input_grad=bool(self._parts) or layer is not self._layers[0])
        if self._parts:
            parts = [(part.columns, part.places, part.slopes.grad) for part in self._parts]
            load_feature_major_kernels().apply_segments(inputs, parts, self._features, True)
