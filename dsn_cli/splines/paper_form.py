"""The paper form of a network: σ(w·x) with ‖w‖∞ = 1 and no bias (eq. 6 and 18).

Training uses a linear layer v·x + β followed by ρ(u) = c0 + c1·u + Σ α_k·ReLU(u − t_k). With m =
‖v‖∞, the exact conversion is

    w = v/m      σ(s) = ρ(m·s + β)      a_k = m·α_k      τ_k = (t_k − β)/m
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dsn_cli.errors import DsnError

# R(w) = Σ|w_i|^exponent
WEIGHT_EXPONENTS = {"l2": 2, "l1": 1}


def get_weight_exponent(weight_norm: str) -> int:
    """Return the exponent of the weight penalty R(w) for `weight_norm`.

    Raises:
        DsnError: if `weight_norm` is neither "l2" nor "l1".
    """
    if weight_norm not in WEIGHT_EXPONENTS:
        raise DsnError(f"Unknown weight_norm {weight_norm!r}. Choose 'l2' or 'l1'.")
    return WEIGHT_EXPONENTS[weight_norm]


def compute_bv2_norms(
    c0: Tensor, c1: Tensor, alpha: Tensor, t: Tensor, m: Tensor, beta: Tensor
) -> Tensor:
    """Return the BV² norm (eq. 8) of σ(s) = ρ(m·s + β): m·Σ|α_k| + |ρ(β)| + |ρ(m + β) − ρ(β)|.

    `alpha` and `t` have shape (K, C). The other arguments and the result have shape (C,).
    """
    hinges = torch.relu(beta - t)
    value_at_zero = c0 + c1 * beta + (alpha * hinges).sum(0)
    increment = c1 * m + (alpha * (torch.relu(m + beta - t) - hinges)).sum(0)
    return m * alpha.abs().sum(0) + value_at_zero.abs() + increment.abs()


def compute_weight_costs(rows: Tensor, m: Tensor, weight_norm: str) -> Tensor:
    """Return R(v/m) for each row v of `rows`, (C, fan-in). A zero row counts as a unit vector."""
    weights = rows / torch.where(m > 0, m, 1)[:, None]
    return torch.where(m > 0, weights.abs().pow(get_weight_exponent(weight_norm)).sum(1), 1)


@dataclass(frozen=True)
class PaperLayer:
    """A layer of C neurons in the paper form, in float64 on the CPU. Unused slots have a = 0."""

    rows: Tensor  # (C, fan-in): the weights w; without the zeros of `columns` or `blocks`
    b1: Tensor  # (C,)
    b2: Tensor  # (C,)
    a: Tensor  # (C, K)
    tau: Tensor  # (C, K)
    scale: Tensor  # (C,): m
    shift: Tensor  # (C,): β
    columns: Tensor | None = None  # (C,): each neuron's input index, for input splines only
    blocks: int = 1  # the number of diagonal blocks of w, which `rows` stacks: one for each member

    @property
    def weights(self) -> Tensor:
        """The normalized weights w, of shape (C, fan-in)."""
        if self.columns is not None:
            return nn.functional.one_hot(self.columns).double()
        return self.rows if self.blocks == 1 else torch.block_diag(*self.rows.chunk(self.blocks))

    def knots(self) -> Tensor:
        """Return each neuron's number of active knots: those with a_k ≠ 0 exactly."""
        return (self.a != 0).sum(1)

    def is_dead(self) -> Tensor:
        """Return a mask of the neurons that are exactly constant."""
        return (self.knots() == 0) & (self.b2 == 0)

    def is_linear(self) -> Tensor:
        """Return a mask of the neurons that have a nonzero slope and no knots."""
        return (self.knots() == 0) & (self.b2 != 0)

    def tv2(self) -> Tensor:
        """Return each neuron's TV² = Σ|a_k| (eq. 7)."""
        return self.a.abs().sum(1)

    def bv2(self) -> Tensor:
        """Return each neuron's ‖σ‖_BV² (eq. 8)."""
        ones = torch.ones_like(self.b1)
        return compute_bv2_norms(
            self.b1, self.b2, self.a.T, self.tau.T, ones, torch.zeros_like(ones)
        )

    def compute_weight_cost(self, weight_norm: str) -> Tensor:
        """Return each neuron's weight penalty R(w) for `weight_norm`, "l2" or "l1"."""
        return compute_weight_costs(self.rows, torch.ones_like(self.b1), weight_norm)

    def slope_range(self) -> tuple[Tensor, Tensor]:
        """Return the minimum and maximum slope of each σ over ℝ."""
        return compute_slope_range(self.b2, self.a, self.tau)

    def evaluate_activation(self, s: Tensor) -> Tensor:
        """Return σ(s) for `s` of shape (C, points)."""
        y = self.b1[:, None] + self.b2[:, None] * s
        for a, tau in zip(self.a.T, self.tau.T, strict=True):
            y += a[:, None] * torch.relu(s - tau[:, None])
        return y


def compute_slope_range(b2: Tensor, a: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """Return the exact minimum and maximum slope of each spline.

    `b2` and both results have shape (C,). `a` and `tau` have shape (C, K) and need not be sorted.
    """
    tau, order = tau.sort(dim=1)
    slopes = b2[:, None] + a.gather(1, order).cumsum(1)
    # Between coincident knots there is no segment, and so no slope.
    is_segment = torch.cat(
        [tau[:, 1:] > tau[:, :-1], torch.ones_like(tau[:, :1], dtype=torch.bool)], 1
    )
    slopes = torch.cat([b2[:, None], torch.where(is_segment, slopes, b2[:, None])], 1)
    return slopes.amin(1), slopes.amax(1)
