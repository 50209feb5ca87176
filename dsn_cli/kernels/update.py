"""Fused CPU kernels for the penalty's gradient and the optimizer update.

`optim.penalty` and `optim.update` define the results. `splines.paper_form` defines the symbols.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from dsn_cli.kernels.jit import FASTMATH_FLAGS, create_launcher, jit
from dsn_cli.kernels.table import split_table
from dsn_cli.kernels.update_types import Rates, UpdateBuffers

# Smaller moments are flushed to zero: those of a dead neuron would become subnormal, which is slow.
_MIN_MOMENT = 1e-32


class NeuronArrays(NamedTuple):
    """NumPy views of the tensors of a layer with C neurons."""

    weights: NDArray  # the weights v, (C, fan-in)
    weight_bits: NDArray  # the same memory, viewed as signed integers
    bias: NDArray
    table: NDArray
    live: NDArray
    thresholds: NDArray  # the ℓ1 weight of each table entry in the proximal step


# The flat gradients of a layer's v, β and table. Numba dispatches faster on an unnamed tuple.
Gradients = tuple[NDArray, NDArray, NDArray]


@jit()
def compute_norm_terms(
    column: NDArray, live_count: int, m: float, beta: float
) -> tuple[float, float, float]:
    """Return Σ|α_k|, σ(0) and σ(1) − σ(0) for σ(s) = ρ(m·s + β), where `column` defines ρ."""
    b1, b2, a, tau = split_table(column)
    variation, value_at_zero, increment = 0.0, b1 + b2 * beta, b2 * m
    for slot in range(live_count):
        alpha, t = a[slot], tau[slot]
        variation += abs(alpha)
        value_at_zero += alpha * max(beta - t, 0.0)
        increment += alpha * (max(m + beta - t, 0.0) - max(beta - t, 0.0))
    return variation, value_at_zero, increment


@jit()
def _find_abs_argmax(weight_bits: NDArray, row: int) -> int:
    """Return the last index of the largest |v| in `row`.

    Non-negative floats have the same order as their bit patterns, and the integer search
    vectorizes.
    """
    magnitude_mask = weight_bits.dtype.type(np.iinfo(weight_bits.dtype).max)
    max_magnitude = weight_bits.dtype.type(0)
    for i in range(weight_bits.shape[1]):
        max_magnitude = max(
            max_magnitude, weight_bits.dtype.type(weight_bits[row, i] & magnitude_mask)
        )
    argmax = np.int32(0)
    for i in range(weight_bits.shape[1]):
        is_max = weight_bits.dtype.type(weight_bits[row, i] & magnitude_mask) == max_magnitude
        argmax = max(argmax, np.int32(i) if is_max else np.int32(0))
    return int(argmax)


@jit(fastmath=FASTMATH_FLAGS)
def _add_weight_cost(
    weights: NDArray, grad: NDArray, n: int, m: float, mu: float, exponent: int
) -> float:
    """Return μ·Σ|v/m|^exponent for neuron `n`, and add its gradient at fixed m to `grad`."""
    float_type = weights.dtype.type
    inverse, factor, total = float_type(1 / m), float_type(mu * exponent / m), float_type(0)
    for i in range(weights.shape[1]):
        w = weights[n, i] * inverse
        slope = w if exponent == 2 else float_type(w > 0) - float_type(w < 0)
        total += w * slope
        grad[n, i] += factor * slope
    return mu * total


@jit()
def _add_penalty_chunk(
    neurons: NeuronArrays,
    grads: Gradients,
    lam: float,
    mu: float,
    exponent: int,
    chunk_index: int,
    chunk_count: int,
) -> float:
    """Return the penalty of one chunk of neurons and add its gradients to `grads`.

    The subgradient λ·m·sign(α) is not added. λ·m is written to the proximal thresholds instead.
    """
    weights, weight_bits, bias, table, live, thresholds = neurons
    flat_grad_weights, grad_bias, flat_grad_table = grads
    grad_weights = flat_grad_weights.reshape(weights.shape)
    grad = split_table(flat_grad_table.reshape(table.shape))
    spline, threshold, total = split_table(table), split_table(thresholds), 0.0
    for n in range(
        len(weights) * chunk_index // chunk_count, len(weights) * (chunk_index + 1) // chunk_count
    ):
        argmax = _find_abs_argmax(weight_bits, n)
        m, beta = np.float64(abs(weights[n, argmax])), np.float64(bias[n])
        variation, value_at_zero, increment = compute_norm_terms(table[:, n], live[n], m, beta)
        total += lam * (m * variation + abs(value_at_zero) + abs(increment))
        # Locally, λ·(|σ(0)| + |σ(1) − σ(0)|) = weight0·ρ(β) + weight1·ρ(m + β).
        weight1 = lam * np.sign(increment)
        weight0 = lam * np.sign(value_at_zero) - weight1
        grad.b1[n] += weight0 + weight1
        # Without knots, |σ(1) − σ(0)| = m·|c1| is also an ℓ1 term, so c1 can become exactly 0.
        threshold.b2[n] = 0 if live[n] else lam * m
        grad.b2[n] += weight0 * beta + weight1 * (m + beta if live[n] else beta)
        slope0 = slope1 = np.float64(spline.b2[n])
        for slot in range(live[n]):
            alpha, t = spline.a[slot, n], spline.tau[slot, n]
            mask0, mask1 = beta > t, m + beta > t
            slope0, slope1 = slope0 + alpha * mask0, slope1 + alpha * mask1
            grad.a[slot, n] += weight0 * mask0 * (beta - t) + weight1 * mask1 * (m + beta - t)
            grad.tau[slot, n] -= alpha * (weight0 * mask0 + weight1 * mask1)
            threshold.a[slot, n] = lam * m
        grad_bias[n] += weight0 * slope0 + weight1 * slope1
        grad_m = lam * variation + weight1 * slope1
        if m == 0:
            total += mu
        elif mu:
            cost = _add_weight_cost(weights, grad_weights, n, m, mu, exponent)
            total += cost
            grad_m -= exponent * cost / m
        grad_weights[n, argmax] += grad_m * np.sign(weights[n, argmax])
    return total


@jit(parallel=True)
def _add_penalty_parallel(
    neurons: NeuronArrays, grads: Gradients, lam: float, mu: float, exponent: int, thread_count: int
) -> float:
    total = 0.0
    for thread_index in numba.prange(thread_count):
        total += _add_penalty_chunk(
            neurons, grads, lam, mu, exponent, np.int64(thread_index), thread_count
        )
    return total


@jit(inline="always")
def compute_moments(
    mean: float, square: float, grad: float, rates: Rates, float_type: Any
) -> tuple[float, float]:
    """Return one entry's two moments after the gradient `grad`, as NumPy `float_type` values."""
    _, _, _, momentum, square_decay, _ = rates
    return (
        float_type(momentum) * mean + float_type(1 - momentum) * grad,
        float_type(square_decay) * square + float_type(1 - square_decay) * grad * grad,
    )


@jit(inline="always")
def compute_step_size(square: float, threshold: float, rates: Rates, float_type: Any) -> float:
    """Return one entry's step size under Adam or SGD, as a NumPy `float_type` value.

    `square` is the entry's second moment, and `threshold` its ℓ1 weight. The entry moves by
    −step size · first moment · `rates.mean_scale`.
    """
    lr, _, square_scale, momentum, _, epsilon = rates
    rms = np.sqrt(square * float_type(square_scale) + threshold * threshold)
    denominator = rms + float_type(epsilon)
    return float_type(lr) / (denominator if square_scale else float_type(1 - momentum))


@jit(fastmath=FASTMATH_FLAGS)
def _update_chunk(
    buffers: UpdateBuffers,
    grad: NDArray,
    thresholds: NDArray | None,
    rates: Rates,
    chunk_index: int,
    chunk_count: int,
) -> None:
    """Apply one Adam or SGD update to a chunk in place, then soft-threshold by `thresholds`."""
    values, mean, square = buffers
    float_type, mean_scale = values.dtype.type, rates[1]
    start = len(values) * chunk_index // chunk_count
    end = len(values) * (chunk_index + 1) // chunk_count
    # An unsigned index removes Numba's check for negative indices, so the loop vectorizes.
    for i in range(np.uint64(start), np.uint64(end)):
        g = grad[i]
        new_mean, new_square = compute_moments(mean[i], square[i], g, rates, float_type)
        mean[i] = float_type(0) if abs(new_mean) < float_type(_MIN_MOMENT) else new_mean
        square[i] = float_type(0) if new_square < float_type(_MIN_MOMENT) else new_square
        threshold = float_type(0) if thresholds is None else thresholds[i]
        step_size = compute_step_size(square[i], threshold, rates, float_type)
        new_value = values[i] - step_size * mean[i] * float_type(mean_scale)
        if thresholds is not None:
            new_value -= min(max(new_value, -step_size * threshold), step_size * threshold)
        values[i] = new_value


@jit(parallel=True)
def _update_parallel(
    buffers: UpdateBuffers,
    grad: NDArray,
    thresholds: NDArray | None,
    rates: Rates,
    thread_count: int,
) -> None:
    for thread_index in numba.prange(thread_count):
        _update_chunk(buffers, grad, thresholds, rates, np.int64(thread_index), thread_count)


# Both take the number of values first; see `create_launcher`.
add_penalty = create_launcher(_add_penalty_chunk, _add_penalty_parallel, 0, 1)
update_parameter = create_launcher(_update_chunk, _update_parallel, 0, 1)
