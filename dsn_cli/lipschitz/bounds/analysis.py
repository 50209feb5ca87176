"""`lipschitz_bounds` and `Analysis`, which run every applicable bounding method on a model."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.bounds import interval
from dsn_cli.lipschitz.bounds.exact import AffinePieces, enumerate_affine_pieces
from dsn_cli.lipschitz.bounds.lipsdp import EnsembleRelaxation, Relaxation, build_relaxation
from dsn_cli.lipschitz.bounds.product import (
    LayerProduct,
    compute_layer_product,
    compute_member_product_log10,
)
from dsn_cli.lipschitz.bounds.search import (
    CONVOLUTIONAL_SEARCH,
    FULL_SEARCH,
    QUICK_SEARCH,
    Witness,
    search_witness,
    select_witness,
)
from dsn_cli.lipschitz.bounds.spectral.relaxation import SpectralRelaxation
from dsn_cli.lipschitz.bounds.theorem1 import compute_theorem1_log10
from dsn_cli.lipschitz.norms import (
    MethodNotApplicable,
    check_norm,
    compute_conversion_log10,
    compute_operator_norms,
    from_log10,
    sum_log10,
    to_log10,
)
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.lipschitz.rules.members import split_members

# Cost limits per method, in the unit of `Graph.estimate_cost`. Counting operations instead of
# seconds gives the same bounds on every machine.
QUICK_BUDGET = 1e9
BUDGET = 3e11
SPECTRAL_BUDGET = 2e12
MAX_QUICK_KNOTS = 128

NeuronRelaxation = Relaxation | EnsembleRelaxation


def lipschitz_bounds(
    model: nn.Module, input_shape: Sequence[int], norm: str = "l1", *, quick: bool = False
) -> dict[str, float]:
    """Compute proven upper bounds L with ‖f(x) − f(y)‖ ≤ L·‖x − y‖ for all x and y.

    Args:
        model: the function f, as in evaluation mode. It is not modified.
        input_shape: the shape of one sample, without the batch dimension.
        norm: "l1", "l2" or "linf", for both inputs and outputs.
        quick: whether to skip the methods that can take seconds.

    Returns:
        The bound of each applicable method, by method name. A method that fails is omitted, with a
        `RuntimeWarning`.

    Raises:
        DsnError: if an argument is invalid, a layer has no rule, or every method fails.
    """
    analysis = Analysis(build_graph(model, input_shape), norm, quick)
    bounds = analysis.compute_bounds()
    analysis.warn_about_failures()
    return bounds


def describe_failure(method: str, reason: str) -> str:
    """Return the message for an entry of `Analysis.failures`."""
    return f"The method {method} failed ({reason}). The other results remain valid."


class Analysis:
    """Computes and caches the Lipschitz bounds of one graph in one norm.

    Attributes:
        budget: the cost limit per method, in the unit of `Graph.estimate_cost`.
        failures: the type and message of the error of each method that has failed so far.
        trunk: `graph` without its trailing elementwise steps.
        output_slopes: the slope range of those steps, of shape (1, output_size).
    """

    def __init__(self, graph: Graph, norm: str, quick: bool = False) -> None:
        check_norm(norm)
        self.graph, self.norm, self.quick = graph, norm, quick
        self.budget = QUICK_BUDGET if quick else BUDGET
        self.failures: dict[str, str] = {}
        # The bounds depend only on the range of the output activations' slopes.
        self.trunk, self.output_slopes = interval.split_output_activations(graph)

    def compute_bounds(self) -> dict[str, float]:
        """Return the upper bound of each method in `log_bounds`; `inf` if it overflows float64."""
        return {method: from_log10(log) for method, log in self.log_bounds.items()}

    def run_method[T](self, method: str, compute: Callable[[], T]) -> T | None:
        """Return `compute()`, or None if `method` does not apply or fails.

        An exception or a NaN result is recorded in `failures`, and affects no other method.
        """
        try:
            result = compute()
            if isinstance(result, float | Tensor) and torch.as_tensor(result).isnan().any():
                raise FloatingPointError("the result is NaN")
        except MethodNotApplicable:
            return None
        except Exception as error:
            self.failures[method] = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")
            return None
        return result

    def warn_about_failures(self) -> None:
        """Issue a `RuntimeWarning` for each entry of `failures`."""
        for method, reason in self.failures.items():
            warnings.warn(describe_failure(method, reason), RuntimeWarning, stacklevel=3)

    @cached_property
    def log_bounds(self) -> dict[str, float]:
        """log10 of the bound of each method that applies and did not fail, by method name."""
        graph, norm = self.graph, self.norm
        methods: dict[str, Callable[[], float]] = {
            "theorem1": lambda: (
                compute_theorem1_log10(graph) + self._compute_conversion_log10("l1")
            ),
            "layer_product": lambda: self.product.total_log,
            "path": lambda: interval.compute_path_log10(graph, norm),
        }
        if members := split_members(self.trunk):
            methods["member_product"] = lambda: compute_member_product_log10(graph, norm)
        if norm != "l2":
            conversion = self._compute_conversion_log10("l2")
            methods["l2_product"] = lambda: compute_member_product_log10(graph, "l2") + conversion
        methods["interval"] = lambda: interval.compute_jacobian_box(graph).bound_norm_log10(norm)
        if norm == "l1" and (column_logs := self._signed_column_logs) is not None:
            methods["signed_interval"] = lambda: (
                self.output_slopes.log_scale + float(column_logs.max())
            )
        if (pieces := self.pieces) is not None:
            methods["exact"] = lambda: to_log10(
                compute_operator_norms(pieces.jacobians, norm).max()
            )
        elif members and not self.quick:
            methods["member_exact"] = lambda: self._compute_member_exact_log10(members)
        if (relaxation := self.relaxation) is not None:
            methods["lipsdp"] = lambda: (
                self.output_slopes.log_scale + self._compute_lipsdp_log10(relaxation)
            )
        results = {method: self.run_method(method, compute) for method, compute in methods.items()}
        if log_bounds := {method: log for method, log in results.items() if log is not None}:
            return log_bounds
        reasons = "; ".join(f"{method}: {reason}" for method, reason in self.failures.items())
        raise DsnError(f"No Lipschitz bound: every method failed ({reasons}).")

    def find_lower_bound(self, inputs: Tensor) -> Witness:
        """Search for the largest slope, starting from `inputs` of shape (batch, *input_shape).

        Returns:
            The slope and the point that attains it. The slope is 0 if the search fails.

        Raises:
            RuntimeError: if the slope exceeds an upper bound, which indicates a bug.
        """
        bounds = self.compute_bounds()
        witness = self.run_method("lower_bound", lambda: self._search_witness(inputs))
        if witness is None:
            point = torch.zeros(self.graph.input_size, dtype=torch.float64)
            direction = (torch.arange(len(point)) == 0).double()
            return Witness(slope=0.0, point=point, direction=direction)
        method = min(bounds, key=bounds.__getitem__)
        # Where paths cancel, rounding errors scale with the paths' magnitude, not with the slope.
        path_bounds = [bounds[name] for name in ("path", "layer_product") if name in bounds]
        tolerance = 1e-9 * bounds[method] + 1e-13 * min(path_bounds, default=max(bounds.values()))
        if witness.slope > bounds[method] + tolerance:
            raise RuntimeError(
                f"The network has a slope of {witness.slope} in {self.norm}, above the {method} "
                f"bound {bounds[method]}. This is a bug in dsn: discard both and report it."
            )
        return replace(witness, slope=min(witness.slope, bounds[method]))

    def _search_witness(self, inputs: Tensor) -> Witness:
        if self.pieces is not None:
            return select_witness(self.graph, self.pieces.points, self.pieces.jacobians, self.norm)
        # The quick search always runs, so the result is at least the logged lower bound.
        long_budget = (
            CONVOLUTIONAL_SEARCH if isinstance(self.relaxation, SpectralRelaxation) else FULL_SEARCH
        )
        budgets = [QUICK_SEARCH] if self.quick else [QUICK_SEARCH, long_budget]
        witnesses = (search_witness(self.graph, inputs, self.norm, budget) for budget in budgets)
        return max(witnesses, key=lambda witness: witness.slope)

    @cached_property
    def product(self) -> LayerProduct:
        """The product of layer norms, with its intermediate bounds."""
        return compute_layer_product(self.graph, self.norm)

    @property
    def layer_factors(self) -> list[tuple[str, float]]:
        """Each layer's name and its factor in `layer_product`; empty if that method failed."""
        return self.product.factors if "layer_product" in self.log_bounds else []

    @cached_property
    def pieces(self) -> AffinePieces | None:
        """The affine pieces of the network, or None if they cannot be enumerated."""
        max_knots = MAX_QUICK_KNOTS if self.quick else math.inf
        return self.run_method("exact", lambda: enumerate_affine_pieces(self.graph, max_knots))

    @cached_property
    def relaxation(self) -> NeuronRelaxation | SpectralRelaxation | None:
        """The LipSDP relaxation of `trunk`: per neuron if possible, else per channel, or None."""
        if self.quick:
            return None
        relaxation = self.run_method("lipsdp", lambda: build_relaxation(self.trunk))
        if relaxation is not None or "lipsdp" in self.failures:
            return relaxation
        return self.run_method("lipsdp", lambda: SpectralRelaxation(self.trunk, SPECTRAL_BUDGET))

    @cached_property
    def _signed_column_logs(self) -> Tensor | None:
        """log10 of a bound on the ℓ1 norm of each Jacobian column, or None if unavailable."""
        gains = self.output_slopes.compute_magnitude()[0]
        return self.run_method(
            "signed_interval",
            lambda: interval.bound_signed_columns_log10(self.trunk, gains, self.budget),
        )

    def _compute_conversion_log10(self, source_norm: str) -> float:
        """Return log10 of the factor that converts a bound in `source_norm` to `self.norm`."""
        input_log = compute_conversion_log10(self.graph.input_size, self.norm, source_norm)
        return input_log + compute_conversion_log10(self.graph.output_size, source_norm, self.norm)

    def _compute_member_exact_log10(self, members: list[Graph]) -> float:
        """Return log10 of the sum of the exact constants of `members`, which sum to `trunk`."""
        gains = self.output_slopes.compute_magnitude().T
        jacobians = (enumerate_affine_pieces(member, math.inf).jacobians for member in members)
        norms = (compute_operator_norms(gains * j, self.norm).max() for j in jacobians)
        return self.output_slopes.log_scale + sum_log10(map(to_log10, norms))

    def _compute_lipsdp_log10(self, relaxation: NeuronRelaxation | SpectralRelaxation) -> float:
        rows = self.output_slopes.compute_magnitude()[0].diag()
        if self.norm == "l2":
            return to_log10(compute_operator_norms(rows @ relaxation.compute_factor(rows), "l2"))
        if self.norm == "l1" and isinstance(relaxation, NeuronRelaxation):
            return self._compute_lipsdp_columns_log10(relaxation, rows)
        if self.norm == "l1":
            return to_log10(_bound_l2_to_l1_norm(rows @ relaxation.compute_factor(rows)))
        # ℓ∞: one solve per output if the budget allows it, with ‖Δx‖₂ ≤ √n·‖Δx‖∞.
        groups = rows.split(1) if len(rows) * relaxation.estimate_cost() < self.budget else [rows]
        max_row_norm = max(
            (group @ relaxation.compute_factor(group)).norm(dim=1).max() for group in groups
        )
        return to_log10(max_row_norm) + self._compute_conversion_log10("l2")

    def _compute_lipsdp_columns_log10(self, relaxation: NeuronRelaxation, rows: Tensor) -> float:
        """Bound ‖J‖₁, the largest column norm, by refining interval bounds in descending order."""
        column_logs = self._signed_column_logs
        if column_logs is None:
            box = interval.compute_jacobian_box(self.trunk)
            column_logs = box.log_scale + (rows @ box.compute_magnitude()).sum(0).log10()
        # A single solve bounds every column, since ‖Δx‖₂ ≤ ‖Δx‖₁.
        shared_log_bound = to_log10(_bound_l2_to_l1_norm(rows @ relaxation.compute_factor(rows)))
        logs, order = (tensor.tolist() for tensor in column_logs.sort(descending=True))
        max_solves = int(self.budget / relaxation.restrict_to_input(0).estimate_cost())
        max_log = max(logs[max_solves:], default=-math.inf)
        for log, column in zip(logs[:max_solves], order, strict=False):
            if min(log, shared_log_bound) <= max_log:
                break
            factor = relaxation.restrict_to_input(column).compute_factor(rows)
            refined_log = to_log10(_bound_l2_to_l1_norm(rows @ factor))
            max_log = max(max_log, min(log, refined_log))
        return min(max_log, shared_log_bound)


def _bound_l2_to_l1_norm(matrix: Tensor) -> Tensor:
    """Bound ‖A·v‖₁ for ‖v‖₂ ≤ 1 and A = `matrix`: the maximum of ‖s·A‖₂ over sign vectors s."""
    gram = matrix @ matrix.T
    if len(gram) > interval.MAX_SIGNED_OUTPUTS:
        spectral_bound = len(gram) * compute_operator_norms(gram, "l2")
        return torch.minimum(gram.abs().sum(), spectral_bound).sqrt()
    signs = interval.enumerate_sign_vectors(len(gram))
    return (signs @ gram * signs).sum(1).max().sqrt()
