"""The LipSDP condition, with a diagonal multiplier and a slope range per neuron.

A neuron with slopes in m ± r maps an input difference z to m·z + r·u with |u| ≤ |z|. Every
difference in the network is then linear in ξ = (Δx, u): z = Z·ξ and Δy = C·ξ. If λ ≥ 0 and

    G = diag(ρ·I, λ) − Zᵀ·diag(λ)·Z  ⪰  CᵀC

then ‖Δy‖² ≤ ξᵀGξ ≤ ρ·‖Δx‖². The solver's ρ and λ are used only after `verify_multipliers`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsn_cli.lipschitz.bounds.multipliers import propose_multipliers
from dsn_cli.lipschitz.norms import MethodNotApplicable, compute_operator_norms, require_safe_range
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.members import split_members
from dsn_cli.lipschitz.rules.primitives import Elementwise, Linear, Rule

MAX_NEURONS = 3000
MAX_LAYERS = 40
MAX_INPUTS = 4096
MAX_ENTRIES = 2**25
SOLVER_TOLERANCE = 5e-4


@dataclass(frozen=True)
class Relaxation:
    """The LipSDP problem of a network, with one multiplier per nonlinear neuron.

    Attributes:
        z: Z, of shape (neurons, inputs + neurons). A row reads only inputs and earlier layers.
        c: C, of shape (outputs, inputs + neurons).
        layer_sizes: the number of neurons in each layer.
    """

    z: Tensor
    c: Tensor
    layer_sizes: list[int]

    @property
    def input_size(self) -> int:
        """The number of entries of Δx."""
        return self.z.shape[1] - self.z.shape[0]

    def estimate_cost(self) -> float:
        """Estimate the time of one `compute_factor`, in the unit of `Graph.estimate_cost`."""
        neuron_count, variable_count = self.z.shape
        return 4 * neuron_count**3 + variable_count**3 + 1e8 * len(self.layer_sizes)

    def restrict_to_input(self, input_index: int) -> Relaxation:
        """Return the relaxation in which only the input `input_index` varies."""
        columns = [input_index, *range(self.input_size, self.z.shape[1])]
        return Relaxation(self.z[:, columns], self.c[:, columns], self.layer_sizes)

    def compute_factor(self, rows: Tensor) -> Tensor:
        """Return F with ‖R·Δy‖₂ ≤ ‖R·F‖₂·‖Δx‖₂ for every matrix R, optimized for R = `rows`.

        Raises:
            MethodNotApplicable: if no proposed multipliers pass the verification.
        """
        if not self.layer_sizes or not self.c.any():
            return self.c
        target = rows @ self.c
        target = target if target.any() else self.c
        stacked = torch.cat([self.z, target / compute_operator_norms(target, "l2")])
        # Restrict Δx to the subspace that affects the network, to shrink the problem.
        input_columns = stacked[:, : self.input_size]
        if self.input_size > len(stacked):
            eigenvalues, eigenvectors = torch.linalg.eigh(input_columns @ input_columns.T)
            is_significant = eigenvalues > 1e-13 * eigenvalues[-1]
            input_columns = eigenvectors[:, is_significant] * eigenvalues[is_significant].sqrt()
        *blocks, target = torch.cat([input_columns, stacked[:, self.input_size :]], 1).split(
            [*self.layer_sizes, len(target)]
        )
        z, column_count = [], input_columns.shape[1]
        for block in blocks:
            z.append(block[:, :column_count].contiguous())
            column_count += len(block)
        for point in propose_multipliers(z, target, SOLVER_TOLERANCE):
            if (factor := self.verify_multipliers(point[0], point[1:])) is not None:
                return factor
        raise MethodNotApplicable

    def verify_multipliers(self, rho: Tensor, multipliers: Tensor) -> Tensor | None:
        """Return F = √ρ·C·L⁻ᵀ if G minus a rounding margin has a Cholesky factor L, else None.

        Then G ⪰ L·Lᵀ, so ‖R·C·ξ‖ ≤ ‖R·C·L⁻ᵀ‖·‖Lᵀξ‖ ≤ ‖R·F‖·‖Δx‖.
        """
        diagonal = torch.cat([rho.expand(self.input_size), multipliers])
        rounding_margin = 4 * (len(diagonal) + 1) ** 2 * torch.finfo(torch.float64).eps
        neuron_form = self.z.T @ (multipliers[:, None] * self.z)
        matrix = ((1 - rounding_margin) * diagonal).diag() - neuron_form
        lower, status = torch.linalg.cholesky_ex(matrix)
        if status or not ((diagonal > 0).all() and lower.diagonal().isfinite().all()):
            return None
        return rho.sqrt() * torch.linalg.solve_triangular(lower, self.c.T, upper=False).T


@dataclass(frozen=True)
class EnsembleRelaxation:
    """The LipSDP problems of networks whose outputs are summed, with `Relaxation`'s interface."""

    members: list[Relaxation]

    def estimate_cost(self) -> float:
        """Estimate the time of one `compute_factor`, in the unit of `Graph.estimate_cost`."""
        return sum(member.estimate_cost() for member in self.members)

    def restrict_to_input(self, input_index: int) -> EnsembleRelaxation:
        """Return the relaxation in which only the input `input_index` varies."""
        return EnsembleRelaxation([m.restrict_to_input(input_index) for m in self.members])

    def compute_factor(self, rows: Tensor) -> Tensor:
        """Return F as for `Relaxation`, where ‖rows·F‖₂ is at most the sum of the members' bounds.

        Member k changes by F_k·v_k with ‖v_k‖ ≤ ‖Δx‖. For positive p that sum to 1, the total is
        [F_1/√p_1 …]·(√p_1·v_1, …), and the second factor's norm is at most ‖Δx‖.
        """
        factors = [member.compute_factor(rows) for member in self.members]
        bounds = torch.stack([compute_operator_norms(rows @ factor, "l2") for factor in factors])
        weights = bounds.clamp_min(max(1e-9 * float(bounds.max()), 1e-300))
        multipliers = (weights.sum() / weights).sqrt()
        return torch.cat([f * m for f, m in zip(factors, multipliers, strict=True)], 1)


def build_relaxation(graph: Graph) -> Relaxation | EnsembleRelaxation:
    """Return the LipSDP problem of `graph`, or those of its members if it is an ensemble.

    Raises:
        MethodNotApplicable: if `graph` or a member exceeds a size limit, or has a rule that is
            neither linear nor elementwise.
    """
    if members := split_members(graph):
        return EnsembleRelaxation([_build_network_relaxation(member) for member in members])
    return _build_network_relaxation(graph)


def _build_network_relaxation(graph: Graph) -> Relaxation:
    """Return one problem for all of `graph`. Affine and constant neurons get no variable."""
    if (
        graph.input_size > MAX_INPUTS
        or (graph.input_size + MAX_NEURONS) * graph.max_step_size > MAX_ENTRIES
    ):
        raise MethodNotApplicable
    blocks: list[Tensor] = []

    def pad_rows(differences: Tensor) -> Tensor:
        variable_count = graph.input_size + sum(map(len, blocks))
        return pad(differences, (0, 0, 0, variable_count - len(differences)))

    def apply_rule(rule: Rule, differences: Tensor) -> Tensor:
        require_safe_range(differences.abs().amax(0))
        if isinstance(rule, Linear):
            return rule.apply_weight(differences, rule.weight)
        if not isinstance(rule, Elementwise):
            raise MethodNotApplicable
        # Scale each z and u so that its row of Z has norm 1.
        differences, scales = pad_rows(differences), differences.norm(dim=0)
        radius = (rule.high - rule.low) / 2 * scales
        neuron_indices = radius.nonzero()[:, 0]
        if len(differences) - graph.input_size + len(neuron_indices) > MAX_NEURONS:
            raise MethodNotApplicable
        blocks.append((differences[:, neuron_indices] / scales[neuron_indices]).T)
        new_rows = radius * (torch.arange(rule.output_size) == neuron_indices[:, None])
        return torch.cat([differences * (rule.high + rule.low) / 2, new_rows])

    identity = torch.eye(graph.input_size, dtype=torch.float64)
    c = pad_rows(graph.fold(identity, apply_rule, lambda a, b: pad_rows(a) + pad_rows(b))).T
    require_safe_range(c.abs().amax(1))
    z = torch.cat([c[:0], *(pad_rows(block.T).T for block in blocks)])
    layer_sizes = [len(block) for block in blocks if len(block)]
    if len(layer_sizes) > MAX_LAYERS:
        raise MethodNotApplicable
    return Relaxation(z, c, layer_sizes)
