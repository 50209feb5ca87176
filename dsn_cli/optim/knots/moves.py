"""Knot moves: removal, merging and insertion, each selected by its effect on eq. 17."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed, nn

from dsn_cli.errors import DsnError
from dsn_cli.graph.layers import Layer
from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.graph.paper_form import compute_paper_layer
from dsn_cli.kernels.table import split_table
from dsn_cli.optim.knots import edits
from dsn_cli.optim.knots.dual_certificate import (
    GRID_POINTS,
    CertificateGrid,
    find_certificate_peaks,
)
from dsn_cli.optim.knots.edits import Knots, PruningRule
from dsn_cli.optim.knots.probe import LossFunction, Probe, probe_splines
from dsn_cli.optim.layer_cache import LayerCache
from dsn_cli.optim.replicas import Replicas
from dsn_cli.splines.module import Spline
from dsn_cli.splines.paper_form import compute_bv2_norms

DEFAULT_TOLERANCE = 0.003
# On a sample of the data, an effect is significant beyond this many standard errors.
_Z_SCORE = 3.0
_MAX_OBJECTIVE_CHECKS = 12
_FIRST_MOMENT_KEYS = ("exp_avg", "momentum_buffer")
_PICKLED_ARGUMENTS = ("model", "optimizer", "lam", "tolerance")


@dataclass
class _SplineDraft:
    """A layer's spline, with the m and β of its paper form and an edited copy of its knots."""

    spline: Spline
    m: NDArray
    beta: NDArray
    knots: Knots

    @classmethod
    def from_layer(cls, layer: Layer) -> _SplineDraft:
        spline, paper_layer = layer.activation, compute_paper_layer(layer)
        assert isinstance(spline, Spline)
        columns = spline.table.detach().cpu().double().numpy().T.copy()
        live = spline.live.cpu().numpy().astype(np.int64)
        source_slots = np.tile(np.arange(spline.max_knots), (layer.width, 1))
        return cls(
            spline,
            paper_layer.scale.numpy(),
            paper_layer.shift.numpy(),
            Knots(columns, source_slots, live),
        )

    def set_neuron(self, neuron: int, knots: Knots) -> None:
        for destination, source in zip(self.knots, knots, strict=True):
            destination[neuron] = source[neuron]

    @torch.no_grad()
    def write_to_spline(self) -> float:
        """Copy the edited knots to the spline and return its Σ‖σ‖_BV²."""
        self.spline.table.copy_(torch.from_numpy(self.knots.columns.T))
        self.spline.live.copy_(torch.from_numpy(self.knots.live))
        self.spline.clip_slopes()  # a move is evaluated after clipping to the slope limits
        rows = split_table(self.spline.table.cpu().double())
        return float(
            compute_bv2_norms(*rows, torch.from_numpy(self.m), torch.from_numpy(self.beta)).sum()
        )


@dataclass
class _Proposal:
    """The pruning of one neuron, and the increase of the objective that is allowed for it."""

    draft: _SplineDraft
    neuron: int
    original_knots: Knots
    pruned_knots: Knots
    allowance: float


class KnotMover:
    """Removes, merges and inserts the knots of each `Spline` in `model` to minimize eq. 17.

    A knot is merged or removed if that raises eq. 17 by at most `tolerance`·λ. One is inserted, at
    zero amplitude, where |η| > 1. The state of `optimizer`, a `SplineOptimizer` or one of torch's,
    is remapped to the knots' new slots. A frozen spline is not changed.

    Args:
        model: any module, or its `DistributedDataParallel` wrapper.
        optimizer: the optimizer that trains `model`, or None.
        lam: λ.
        tolerance: the allowed increase of eq. 17 for each removed knot, in units of λ.
        process_group: the processes that train replicas of `model`. By default it is that of
            `optimizer`, or else that of the model's wrapper. It is not pickled or copied.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        lam: float,
        tolerance: float = DEFAULT_TOLERANCE,
        *,
        process_group: distributed.ProcessGroup | None = None,
    ) -> None:
        self.model, self.optimizer, self.process_group = model, optimizer, process_group
        self.lam, self.tolerance = float(lam), float(tolerance)
        self._layer_cache = LayerCache()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED_ARGUMENTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        KnotMover.__init__(self, *(state[name] for name in _PICKLED_ARGUMENTS))

    @property
    def layers(self) -> list[Layer]:
        """The model's current layers whose activation is a `Spline`."""
        layers = self._layer_cache.get_layers(self.model)
        return [layer for layer in layers if isinstance(layer.activation, Spline)]

    def _find_replicas(self) -> Replicas:
        group = self.process_group or getattr(self.optimizer, "process_group", None)
        return Replicas(self.model, group)

    def step(
        self,
        inputs: Tensor,
        targets: Tensor,
        loss: LossFunction,
        *,
        population: float = math.inf,
        insert: bool = True,
        seed: int = 0,
    ) -> None:
        """Apply one round of knot moves.

        Under `DistributedDataParallel`, all processes must call it, and the batch of rank 0
        determines the moves.

        Args:
            inputs, targets: a random batch of about a thousand training samples.
            loss: `loss(outputs, targets)` returns the mean over the batch.
            population: the size of the training set, which determines the sampling error.
            insert: whether knots may be inserted.
            seed: the seed of the random curvature estimate.
        """
        replicas = self._find_replicas()
        drafts = [
            _SplineDraft.from_layer(layer)
            for layer in self.layers
            if layer.get_template_tensor().requires_grad
        ]
        if drafts and replicas.is_rank_zero():
            model, generator = replicas.model, torch.Generator().manual_seed(seed)
            probes = probe_splines(
                model, [draft.spline for draft in drafts], inputs, targets, loss, generator
            )
            z_score = _Z_SCORE * math.sqrt(max(1 - len(inputs) / population, 0))

            @torch.no_grad()
            def evaluate_objective() -> float:
                bv2_norm = sum(draft.write_to_spline() for draft in drafts)
                with evaluation_mode(model):
                    return float(loss(model(inputs), targets)) + self.lam * bv2_norm

            # A sum finds a NaN or an infinity without allocating a mask as large as the probe.
            if all(
                torch.from_numpy(array).sum().isfinite()
                for probe in probes.values()
                for array in probe
            ):
                probed_drafts = [
                    (draft, probes[draft.spline]) for draft in drafts if draft.spline in probes
                ]
                self._edit_knots(probed_drafts, evaluate_objective, z_score, insert)
        final_knots = replicas.broadcast_objects([draft.knots for draft in drafts])
        for draft, knots in zip(drafts, final_knots, strict=True):
            draft.knots = knots
            draft.write_to_spline()
            self._remap_optimizer_state(draft)

    def _edit_knots(
        self,
        probed_drafts: list[tuple[_SplineDraft, Probe]],
        evaluate_objective: Callable[[], float],
        z_score: float,
        insert: bool,
    ) -> None:
        # Conservative moves go first, so that they are not reverted with a rejected aggressive one.
        current_objective = None
        for is_aggressive in (False, True):
            proposals = [
                proposal
                for pair in probed_drafts
                for proposal in self._propose_pruning(*pair, z_score, is_aggressive)
            ]
            if proposals:
                current_objective = _apply_verified_proposals(
                    proposals, evaluate_objective, current_objective or evaluate_objective()
                )
        if insert:
            for draft, (u, g, _) in probed_drafts:
                self._insert_knots(draft, u, g, z_score)

    def largest_pulls(
        self, inputs: Tensor, targets: Tensor, loss: LossFunction, batch_size: int | None = None
    ) -> list[NDArray]:
        """Return each neuron's maximum of the dual certificate |η|. λ must be positive.

        Args:
            inputs, targets: the samples on which η is computed.
            loss: `loss(outputs, targets)` returns the mean over the batch.
            batch_size: the number of samples in each forward pass; by default all. With several
                batches, the maximum is taken over the points of a `CertificateGrid`.

        Returns:
            An array of shape (width,) for each of `layers`. It is 0 for an unused spline.
        """
        if not self.lam > 0:
            raise DsnError(f"η is divided by lam, which must be positive, got {self.lam}.")
        drafts = [_SplineDraft.from_layer(layer) for layer in self.layers]
        rows_per_batch = batch_size or len(inputs)
        model, splines = self._find_replicas().model, [draft.spline for draft in drafts]
        points, grids = {}, dict[Spline, CertificateGrid]()
        for x, y in zip(inputs.split(rows_per_batch), targets.split(rows_per_batch), strict=True):
            for spline, (u, g, _) in probe_splines(model, splines, x, y, loss, None).items():
                points[spline] = _flatten_samples(u), _flatten_samples(g) * (len(x) / len(inputs))
                if len(x) < len(inputs):
                    if spline not in grids:
                        grids[spline] = CertificateGrid(_flatten_samples(u), relative_margin=0.5)
                    grid = grids[spline]
                    grid.add_batch(*points[spline])
                    points[spline] = grid.u, grid.g
        return [
            np.abs(find_certificate_peaks(*points[draft.spline], draft.m, draft.beta)[1]) / self.lam
            if draft.spline in points
            else np.zeros_like(draft.m)
            for draft in drafts
        ]

    def _propose_pruning(
        self, draft: _SplineDraft, probe: Probe, z_score: float, is_aggressive: bool
    ) -> list[_Proposal]:
        edits.compact_knots(draft.knots)
        original_knots, pruned_knots = (Knots(*map(np.copy, draft.knots)) for _ in range(2))
        rule = PruningRule(self.lam, self.lam * self.tolerance, z_score, is_aggressive)
        allowances = edits.prune_knots(pruned_knots, probe, draft.m, draft.beta, rule)
        pruned_neurons = np.flatnonzero(pruned_knots.live < original_knots.live).tolist()
        return [
            _Proposal(draft, n, original_knots, pruned_knots, allowances[n]) for n in pruned_neurons
        ]

    def _insert_knots(self, draft: _SplineDraft, u: NDArray, g: NDArray, z_score: float) -> None:
        """Add a knot with zero amplitude to each neuron whose peak |η| is significantly above 1."""
        points = _flatten_samples(u), _flatten_samples(g)
        if u[0].size > 2 * GRID_POINTS:  # sorting a channel's values would dominate the run time
            grid = CertificateGrid(points[0], relative_margin=0)
            grid.add_batch(*points)
            points = grid.u, grid.g
        t, certificates = find_certificate_peaks(*points, draft.m, draft.beta)
        noise_margin = z_score * edits.compute_certificate_errors(u, g, t, draft.m, draft.beta)
        columns, _, live = draft.knots
        has_free_slot = live < draft.spline.max_knots
        should_insert = (np.abs(certificates) > self.lam + noise_margin) & has_free_slot
        split_table(columns.T).tau[live[should_insert], should_insert] = t[should_insert]
        live[should_insert] += 1

    @torch.no_grad()
    def _remap_optimizer_state(self, draft: _SplineDraft) -> None:
        """Move each knot's moments to its new slot.

        A new knot gets zero momentum and the second moment of its neuron's slope b2.
        """
        table = draft.spline.table
        source_slots = torch.from_numpy(draft.knots.source_slots.T).to(table.device)
        states = {} if self.optimizer is None else self.optimizer.state.get(table, {})
        for name, state in states.items():
            if isinstance(state, Tensor) and state.shape == table.shape:
                _, b2, *knot_states = split_table(state)
                initial_state = 0 if name in _FIRST_MOMENT_KEYS else b2
                for knot_state in knot_states:
                    remapped = knot_state.gather(0, source_slots.clamp_min(0))
                    knot_state.copy_(torch.where(source_slots < 0, initial_state, remapped))


def _flatten_samples(values: NDArray) -> NDArray:
    return values.reshape(len(values), -1)


def _apply_verified_proposals(
    proposals: list[_Proposal], evaluate_objective: Callable[[], float], current_objective: float
) -> float:
    """Apply the proposals whose measured cost is within their allowance, by bisection.

    A rejected group is reverted, and its halves are tried separately.

    Returns:
        The objective's value with the accepted proposals.
    """
    groups = deque([proposals])
    for _ in range(_MAX_OBJECTIVE_CHECKS):
        if not groups:
            break
        group = groups.popleft()
        for proposal in group:
            proposal.draft.set_neuron(proposal.neuron, proposal.pruned_knots)
        rounding_tolerance = 1e-6 * abs(current_objective)
        max_objective = current_objective + sum(p.allowance for p in group) + rounding_tolerance
        if (candidate_objective := evaluate_objective()) <= max_objective:
            current_objective = candidate_objective
            continue
        for proposal in group:
            proposal.draft.set_neuron(proposal.neuron, proposal.original_knots)
        if midpoint := len(group) // 2:
            groups += [group[:midpoint], group[midpoint:]]
    return current_objective
