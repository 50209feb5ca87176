"""Computes a batch's loss and gradients with autograd or, for MLPs on the CPU, without it.

Autograd defines the results. Each other implementation removes what dominates the step of one kind
of MLP:

- `build_fused_backprop`, for tiny networks, makes no torch call, since one takes longer than a
  layer. Its matrix products are plain loops, which are too slow for larger layers.
- `_BufferedPasses`, for other single networks, calls the kernels that autograd would. Its gradients
  are bitwise equal to autograd's, so the choice does not change a run.
- `MemberPasses`, for ensembles, stays in the feature-major layout of batched matrix products. Its
  spline kernel includes the bias and the dropout, and therefore rounds differently from the one in
  `kernels.cpu`, which the first two share.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from dsn_cli.config.models import ModelConfig
from dsn_cli.graph.layers import find_layers
from dsn_cli.kernels.op import recompute_spline_outputs
from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.splines.members import MemberLinear
from dsn_cli.splines.module import Spline
from dsn_cli.training.member_backprop import MemberPasses, SplineLayer, list_spline_layers

# Takes inputs and targets, overwrites each parameter's `.grad` and returns the loss.
Backprop = Callable[[Tensor, Tensor], float | Tensor]

# Above these limits, torch's faster matrix products outweigh the overhead of autograd.
_MAX_FUSED_PARAMETERS, _MAX_FUSED_MULTIPLICATIONS = 4096, 2**20
_FUSED_LOSSES = (nn.functional.cross_entropy, nn.functional.mse_loss)
_FUSED_MODULES = (nn.Flatten, nn.Linear, Spline, nn.ReLU, nn.LeakyReLU)


def choose_backprop(
    body: nn.Module, model_config: ModelConfig, loss: LossFunction, batch_size: int
) -> Backprop:
    """Return the fastest backward pass that supports `body` and `loss`.

    `body` must already have its final device and dtype.
    """
    parameters = list(body.parameters())
    parameter_count, is_cpu = sum(p.numel() for p in parameters), parameters[0].is_cpu
    is_small = (
        parameter_count <= _MAX_FUSED_PARAMETERS
        and parameter_count * batch_size <= _MAX_FUSED_MULTIPLICATIONS
    )
    is_supported = model_config.is_fully_connected and all(
        type(m) in _FUSED_MODULES for m in body.children()
    )
    if is_cpu and is_small and is_supported and loss in _FUSED_LOSSES:
        return build_fused_backprop(body, loss)
    layers = list_spline_layers(body) if is_cpu and model_config.is_fully_connected else []
    if any(isinstance(layer.linear, MemberLinear) for layer in layers):
        return build_buffered_backprop(body, partial(MemberPasses, body), loss)
    if layers and isinstance(next(body.children()), nn.Flatten):
        return build_buffered_backprop(body, partial(_BufferedPasses, layers), loss)
    # On a GPU, the hooks would add work on the host, which is the bottleneck of a step.
    saves_memory = model_config.recomputes_splines and is_cpu

    def backpropagate(inputs: Tensor, targets: Tensor) -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        with recompute_spline_outputs() if saves_memory else nullcontext():
            loss_value = loss(body(inputs), targets)
        loss_value.backward()
        return loss_value.detach()

    return backpropagate


def build_buffered_backprop(
    body: nn.Module,
    create_passes: Callable[[int], _BufferedPasses | MemberPasses],
    loss: LossFunction,
) -> Backprop:
    """Return a `Backprop` that calls the layers' kernels on preallocated tensors.

    It writes to `.grad` tensors that are allocated here and must not be replaced.

    Args:
        create_passes: takes a batch size, and returns the passes of `body`, an MLP on the CPU.
    """
    for parameter in body.parameters():
        parameter.grad = torch.zeros_like(parameter)
    # The batches of an epoch have at most two sizes.
    get_passes = lru_cache(maxsize=2)(create_passes)

    def backpropagate(inputs: Tensor, targets: Tensor) -> Tensor:
        passes, x = get_passes(len(inputs)), inputs.flatten(1)
        loss_value = _differentiate_loss(loss, passes.run_forward(x), targets)
        passes.run_backward(x)
        return loss_value

    return backpropagate


def _differentiate_loss(loss: LossFunction, outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the value of `loss`, and overwrite `outputs` with their gradient."""
    if loss is nn.functional.cross_entropy:  # autograd's engine takes a fifth of a small step
        log_probabilities = outputs.log_softmax(1)
        grad = torch.zeros_like(outputs).scatter_(1, targets[:, None], -1 / len(targets))
        # This is autograd's kernel. The same formula in public operations rounds differently.
        torch._log_softmax_backward_data(grad, log_probabilities, 1, grad.dtype, out=outputs)
        return nn.functional.nll_loss(log_probabilities, targets)
    leaf = outputs.detach().requires_grad_()
    loss_value = loss(leaf, targets)
    outputs.copy_(torch.autograd.grad(loss_value, leaf)[0])
    return loss_value.detach()


class _BufferedPasses:
    """The kernel calls of an MLP's forward and backward passes for one batch size.

    Each layer has two buffers, the pre-activation u and the output y. The backward pass overwrites
    y with its gradient, and then with that of u.
    """

    def __init__(self, layers: list[SplineLayer], batch_size: int) -> None:
        from dsn_cli.kernels.cpu import bind_kernel

        self._forward_calls: list[Callable[[], object]] = []
        self._backward_calls: list[Callable[[], object]] = []
        x = None
        for linear, spline, _ in layers:
            weight, bias, table = (p.detach() for p in (linear.weight, linear.bias, spline.table))
            u, y = (weight.new_empty(batch_size, len(weight)) for _ in range(2))
            apply_linear = partial(torch.addmm, bias, mat2=weight.T, out=u)
            compute_weight_grad = partial(torch.mm, y.T, out=linear.weight.grad)
            assert spline.table.grad is not None
            backward_calls: list[Callable[[], object]] = [
                bind_kernel(u, y, table, spline.live, (y, spline.table.grad)),
                partial(torch.sum, y, 0, out=linear.bias.grad),
            ]
            if x is None:
                self._apply_first_linear = apply_linear
                self._compute_first_weight_grad = compute_weight_grad
            else:
                self._forward_calls.append(partial(apply_linear, x))
                backward_calls.append(partial(compute_weight_grad, x))
                backward_calls.append(partial(torch.mm, y, weight, out=x))
            self._forward_calls.append(bind_kernel(u, y, table, spline.live))
            self._backward_calls[:0] = backward_calls
            x = self._outputs = y

    def run_forward(self, inputs: Tensor) -> Tensor:
        """Return the outputs for `inputs`, (batch, features), in the last layer's buffer."""
        self._apply_first_linear(inputs)
        for call in self._forward_calls:
            call()
        return self._outputs

    def run_backward(self, inputs: Tensor) -> None:
        """Overwrite each `.grad`, once the outputs for `inputs` are replaced by their gradient."""
        for call in self._backward_calls:
            call()
        self._compute_first_weight_grad(inputs)


def build_fused_backprop(body: nn.Module, loss: LossFunction) -> Backprop:
    """Return a `Backprop` that makes one Numba call for each pass of each layer.

    It writes to `.grad` tensors that are allocated here and must not be replaced. `body` is an MLP
    on the CPU, and `loss` is torch's `cross_entropy` or `mse_loss`.
    """
    from dsn_cli.kernels import dense

    layers, fused_loss = [], getattr(dense, loss.__name__)
    for layer in find_layers(body):
        linear = layer.sources[0].linear
        assert linear is not None and linear.bias is not None
        table, live = layer.get_spline_table(linear.weight)
        tensors = (linear.weight, linear.bias, table)
        for tensor in tensors:
            tensor.grad = torch.zeros_like(tensor)
        arrays = (*tensors, live, *(tensor.grad for tensor in tensors))
        layers.append(dense.LayerArrays._make(array.detach().numpy() for array in arrays))  # type: ignore[union-attr]

    def backpropagate(inputs: Tensor, targets: Tensor) -> float:
        x = np.ascontiguousarray(inputs.numpy().reshape(len(inputs), -1).T)
        layer_states: list[tuple] = []
        for layer in layers:
            u, y = dense.forward(x, layer)
            layer_states.append((x, u, layer, not layer_states))
            x = y
        loss_value = fused_loss(x, targets.numpy())
        for layer_state in reversed(layer_states):
            x = dense.backward(x, *layer_state)
        return loss_value

    return backpropagate
