"""Numba forward and backward passes of a small fully connected layer, and two loss functions.

Autograd defines the results. Activations have shape (features, samples), so that the loops
vectorize even for narrow layers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsn_cli.kernels.cpu import evaluate_spline
from dsn_cli.kernels.jit import FASTMATH_FLAGS, jit


class LayerArrays(NamedTuple):
    """NumPy views of a layer's tensors and of their gradients."""

    weight: NDArray
    bias: NDArray
    table: NDArray
    live: NDArray
    grad_weight: NDArray
    grad_bias: NDArray
    grad_table: NDArray


@jit(fastmath=FASTMATH_FLAGS)
def _add_matrix_product(out: NDArray, matrix: NDArray, x: NDArray) -> None:
    for i in range(len(out)):
        for j in range(len(x)):
            factor = matrix[i, j]
            for sample in range(x.shape[1]):
                out[i, sample] += factor * x[j, sample]


@jit()
def forward(x: NDArray, layer: LayerArrays) -> tuple[NDArray, NDArray]:
    """Return the pre-activation u = weight·x + bias and the output ρ(u)."""
    weight, bias, table, live = layer.weight, layer.bias, layer.table, layer.live
    u = np.empty((len(weight), x.shape[1]), x.dtype)
    for i in range(len(u)):
        for sample in range(u.shape[1]):
            u[i, sample] = bias[i]
    _add_matrix_product(u, weight, x)
    y = np.empty(u.shape, u.dtype)
    evaluate_spline(u.reshape(-1), None, y.reshape(-1), table, live, None, u.shape[1], None)
    return u, y


@jit(fastmath=FASTMATH_FLAGS)
def _compute_linear_gradients(
    grad_weight: NDArray, grad_bias: NDArray, grad: NDArray, x: NDArray
) -> None:
    """Write grad·xᵀ to `grad_weight` and the row sums of `grad` to `grad_bias`."""
    for i in range(len(grad)):
        total = x.dtype.type(0)
        for sample in range(x.shape[1]):
            total += grad[i, sample]
        grad_bias[i] = total
        for j in range(len(x)):
            total = x.dtype.type(0)
            for sample in range(x.shape[1]):
                total += grad[i, sample] * x[j, sample]
            grad_weight[i, j] = total


@jit()
def backward(
    grad: NDArray, x: NDArray, u: NDArray, layer: LayerArrays, is_first_layer: bool
) -> NDArray:
    """Overwrite the gradients in `layer` and return the gradient of its input `x`.

    `grad` is the output gradient and `u` the pre-activation from `forward`. If `is_first_layer`,
    the input gradient is not computed and the result is zero.
    """
    weight, _, table, live, grad_weight, grad_bias, grad_table = layer
    grad_u, grad_x = np.empty(u.shape, u.dtype), np.zeros(x.shape, x.dtype)
    flat_u, flat_grad, flat_grad_u = u.reshape(-1), grad.reshape(-1), grad_u.reshape(-1)
    evaluate_spline(flat_u, flat_grad, flat_grad_u, table, live, grad_table, u.shape[1], None)
    _compute_linear_gradients(grad_weight, grad_bias, grad_u, x)
    if not is_first_layer:
        _add_matrix_product(grad_x, weight.T, grad_u)
    return grad_x


# The loss kernels are looked up by the names of their `torch.nn.functional` equivalents.
@jit()
def cross_entropy(y: NDArray, labels: NDArray) -> float:
    """Return the mean cross-entropy and overwrite the logits `y` with their gradient."""
    total, sample_count = 0.0, len(labels)
    for sample in range(sample_count):
        max_logit, label_logit, exp_sum = y[0, sample], y[labels[sample], sample], y.dtype.type(0)
        for i in range(len(y)):
            max_logit = max(max_logit, y[i, sample])
        for i in range(len(y)):
            y[i, sample] = np.exp(y[i, sample] - max_logit)
            exp_sum += y[i, sample]
        for i in range(len(y)):
            y[i, sample] = (y[i, sample] / exp_sum - (i == labels[sample])) / sample_count
        total += np.log(exp_sum) + (max_logit - label_logit)
    return total / sample_count


@jit()
def mse_loss(y: NDArray, targets: NDArray) -> float:
    """Return the mean squared error and overwrite the outputs `y` with their gradient.

    `y` has shape (outputs, samples) and `targets` has shape (samples, outputs).
    """
    total = 0.0
    for i in range(len(y)):
        for sample in range(len(targets)):
            error = y[i, sample] - targets[sample, i]
            total += error * error
            y[i, sample] = 2 * error / y.size
    return total / y.size
