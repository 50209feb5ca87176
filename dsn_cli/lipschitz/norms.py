"""Vector and operator norms, and log10 arithmetic that keeps deep networks' bounds finite."""

import math
import sys
from collections.abc import Iterable

import torch
from torch import Tensor

from dsn_cli.errors import DsnError

NORM_ORDERS = {"l1": 1.0, "l2": 2.0, "linf": math.inf}
DUAL_NORMS = {"l1": "linf", "l2": "l2", "linf": "l1"}
# Each final bound is increased by this fraction, so that rounding errors cannot make it too small.
ROUNDING_MARGIN = 1e-12


def check_norm(norm: str) -> None:
    """Raise `DsnError` unless `norm` is "l1", "l2" or "linf"."""
    if norm not in NORM_ORDERS:
        raise DsnError(f"norm must be one of {', '.join(NORM_ORDERS)}, got {norm!r}.")


def compute_vector_norms(vectors: Tensor, norm: str) -> Tensor:
    """Return the norm of each vector along the last dimension."""
    return torch.linalg.vector_norm(vectors, NORM_ORDERS[norm], dim=-1)


def compute_operator_norms(matrices: Tensor, norm: str) -> Tensor:
    """Return max ‖Ax‖/‖x‖ for each matrix A in `matrices`, of shape (…, rows, columns)."""
    return torch.linalg.matrix_norm(matrices, NORM_ORDERS[norm])


def compute_ascent_directions(gradients: Tensor, norm: str) -> Tensor:
    """Return for each row g of `gradients` a unit vector v that maximizes g·v, or 0 if g = 0."""
    if norm == "l2":
        return (gradients / compute_vector_norms(gradients, norm)[:, None]).nan_to_num(0, 0, 0)
    if norm == "linf":
        return gradients.sign()
    max_indices = gradients.abs().argmax(1, keepdim=True)
    return torch.zeros_like(gradients).scatter_(
        1, max_indices, gradients.gather(1, max_indices).sign()
    )


def compute_conversion_log10(size: int, source: str, target: str) -> float:
    """Return log10 of the smallest c with ‖v‖_target ≤ c·‖v‖_source for all v of length `size`."""
    return max(0, 1 / NORM_ORDERS[target] - 1 / NORM_ORDERS[source]) * math.log10(size)


def to_log10(value: float | Tensor) -> float:
    """Return log10 of a non-negative scalar, or −∞ for 0."""
    return math.log10(value) if value != 0 else -math.inf


def sum_log10(logs: Iterable[float], order: float = 1) -> float:
    """Return log10 of the ℓ`order` norm of the values 10^x for x in `logs`, without overflow."""
    *smaller_logs, max_log = sorted(logs)
    if math.isinf(max_log) or math.isinf(order):
        return max_log
    return (
        max_log + math.log10(1 + sum(10 ** (order * (x - max_log)) for x in smaller_logs)) / order
    )


def from_log10(log: float) -> float:
    """Return a float that is at least 10^log: `inf` beyond the range of float64, 0 only for −∞."""
    if log == -math.inf:
        return 0.0
    if log >= math.log10(sys.float_info.max):
        return math.inf
    return max(10**log * (1 + ROUNDING_MARGIN), sys.float_info.min)


class MethodNotApplicable(Exception):
    """The network exceeds a bounding method's size or value limits, or has unsupported layers."""


def require_safe_range(values: Tensor) -> None:
    """Raise `MethodNotApplicable` unless `values` can be squared in float64.

    The methods that do not use logarithms call this to exclude overflow and underflow.
    """
    magnitudes = values.abs()
    if not ((magnitudes == 0) | ((magnitudes > 1e-140) & (magnitudes < 1e140))).all():
        raise MethodNotApplicable
