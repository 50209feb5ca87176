"""Proposes each neuron's knot moves from a second-order model of eq. 17.

A move adds δ(u) = p + q·u + Σ_j α_j·ReLU(u − t_j) to ρ. With the loss gradients g and the curvature
probes r at the neuron's outputs, the loss changes by about Σ g·δ + ½·Σ_samples (Σ r·δ)²; the change
of the penalty is exact. `u`, `g` and `r` are (positions, samples) for one neuron.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsn_cli.kernels.jit import FASTMATH_FLAGS, jit
from dsn_cli.kernels.table import B1, B2, split_table
from dsn_cli.kernels.update import compute_norm_terms
from dsn_cli.optim.knots.probe import Probe

MERGE, DROP, FOLD = range(3)


class Knots(NamedTuple):
    """An editable copy of a layer's splines, with one row for each neuron."""

    columns: NDArray  # (C, 2 + 2K): the table, transposed
    source_slots: NDArray  # (C, K): each knot's slot before the edits, or −1 for a new knot
    live: NDArray  # (C,): the number of slots in use


class PruningRule(NamedTuple):
    """The criteria for merging or removing a knot."""

    lam: float
    max_cost: float  # the maximum increase of eq. 17 for one move
    z_score: float  # a first-order cost within this many standard errors is ignored
    is_aggressive: bool  # whether to consider all moves, not only the conservative ones


@jit(fastmath=FASTMATH_FLAGS)
def _estimate_loss_change(
    delta: NDArray, u: NDArray, g: NDArray, r: NDArray, prior_changes: NDArray, workspace: NDArray
) -> tuple[float, float, float]:
    """Return the first-order change of the loss, its standard error and the second-order change.

    The second-order change is in addition to that of `prior_changes`, each sample's Σ r·δ of the
    earlier moves. On return, `workspace[1]` holds each sample's Σ r·δ of this move.
    """
    p, q, a1, t1, a2, t2, a3, t3 = delta
    workspace[:] = 0
    for position in range(len(u)):
        for i in range(u.shape[1]):
            x = u[position, i]
            change = p + q * x + a1 * max(x - t1, 0) + a2 * max(x - t2, 0) + a3 * max(x - t3, 0)
            workspace[0, i] += g[position, i] * change
            workspace[1, i] += r[position, i] * change
    first_order = square_sum = second_order = 0.0
    for i in range(u.shape[1]):
        first_order += workspace[0, i]
        square_sum += workspace[0, i] ** 2
        second_order += workspace[1, i] * (prior_changes[i] + workspace[1, i] / 2)
    return first_order, np.sqrt(max(square_sum - first_order**2 / u.shape[1], 0.0)), second_order


@jit(fastmath=True)  # the caller has ruled out NaN
def _find_range(values: NDArray) -> tuple[float, float]:
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return low, high


@jit()
def _compute_bv2_norm(column: NDArray, live: int, m: float, beta: float) -> float:
    variation, at_zero, rise = compute_norm_terms(column, live, m, beta)
    return m * variation + abs(at_zero) + abs(rise)


@jit()
def _compact_neuron(column: NDArray, source_slots: NDArray, live: int) -> int:
    """Free the slots with zero amplitude, sort the others by position and return their count."""
    _, _, a, t = split_table(column)
    active_count = 0
    for slot in range(live):
        amplitude, position, source_slot, index = a[slot], t[slot], source_slots[slot], active_count
        if amplitude != 0:
            while index > 0 and t[index - 1] > position:
                a[index], t[index] = a[index - 1], t[index - 1]
                source_slots[index] = source_slots[index - 1]
                index -= 1
            a[index], t[index], source_slots[index] = amplitude, position, source_slot
            active_count += 1
    a[active_count:], source_slots[active_count:] = 0, -1
    return active_count


@jit()
def apply_move(column: NDArray, move_type: int, slot: int, delta: NDArray) -> None:
    """Remove one knot from a neuron, in place.

    Args:
        column: the neuron's column of the table, with its knots sorted by position.
        move_type: `MERGE` (with the next knot), `DROP` or `FOLD`.
        slot: the knot's slot.
        delta: (8,), receives the change of ρ as (p, q, α_1, t_1, α_2, t_2, α_3, t_3).
    """
    _, _, a, t = split_table(column)
    delta[:] = 0
    delta[2], delta[3] = -a[slot], t[slot]
    if move_type == FOLD:  # preserves ρ to the right of the knot; DROP preserves it to the left
        delta[0], delta[1] = -a[slot] * t[slot], a[slot]
        column[B1] += delta[0]
        column[B2] += delta[1]
    elif move_type == MERGE:
        merged_amplitude = a[slot] + a[slot + 1]
        merged_position = t[slot] + (t[slot + 1] - t[slot]) * a[slot + 1] / merged_amplitude
        delta[4], delta[5] = -a[slot + 1], t[slot + 1]
        delta[6], delta[7] = merged_amplitude, merged_position
        # The merged knot takes the slot, and so the optimizer state, of the larger amplitude.
        larger_offset = int(abs(a[slot + 1]) > abs(a[slot]))
        a[slot + larger_offset], t[slot + larger_offset] = merged_amplitude, merged_position
        slot += 1 - larger_offset
    a[slot] = 0


@jit()
def _is_candidate(
    column: NDArray,
    live: int,
    move_type: int,
    slot: int,
    low: float,
    high: float,
    is_aggressive: bool,
) -> bool:
    """Return whether to evaluate a move, for inputs in [`low`, `high`].

    The conservative moves are merges of amplitudes with equal signs, and removals that change no
    sample's output.
    """
    rows = split_table(column)
    a, t = rows.a[slot], rows.tau[slot]
    if move_type != MERGE:
        return is_aggressive or (t >= high if move_type == DROP else t <= low)
    if slot + 1 == live:
        return False
    next_amplitude = rows.a[slot + 1]
    return a * next_amplitude > 0 or (
        is_aggressive and abs(a + next_amplitude) > min(abs(a), abs(next_amplitude))
    )


@jit()
def _prune_neuron(
    column: NDArray,
    source_slots: NDArray,
    live: int,
    u: NDArray,
    g: NDArray,
    r: NDArray,
    m: float,
    beta: float,
    rule: PruningRule,
) -> tuple[int, float]:
    """Repeatedly apply the cheapest move while its cost is at most `rule.max_cost`.

    A first-order gain is ignored, because the next gradient steps would realize it anyway. So is a
    first-order cost within `rule.z_score` standard errors, which is sampling noise.

    Returns:
        The number of remaining knots, and the allowed increase of the objective on the batch.
    """
    lam, max_cost, z_score, is_aggressive = rule
    low, high = _find_range(u.reshape(-1))
    prior_changes, workspace, delta = np.zeros(u.shape[1]), np.zeros((2, u.shape[1])), np.zeros(8)
    allowance = 0.0
    while live:
        norm = _compute_bv2_norm(column, live, m, beta)
        best_cost, best_move_type, best_slot, ignored_cost = max_cost, -1, 0, 0.0
        for slot in range(live):
            for move_type in (MERGE, DROP, FOLD):
                if _is_candidate(column, live, move_type, slot, low, high, is_aggressive):
                    candidate = column.copy()
                    apply_move(candidate, move_type, slot, delta)
                    first_order, standard_error, second_order = _estimate_loss_change(
                        delta, u, g, r, prior_changes, workspace
                    )
                    first_order += lam * (_compute_bv2_norm(candidate, live, m, beta) - norm)
                    significant_cost = max(first_order - z_score * standard_error, 0.0)
                    if significant_cost + second_order <= best_cost:
                        best_cost = significant_cost + second_order
                        best_move_type, best_slot = move_type, slot
                        ignored_cost = first_order - significant_cost
        if best_move_type < 0:
            break
        apply_move(column, best_move_type, best_slot, delta)
        _estimate_loss_change(delta, u, g, r, prior_changes, workspace)
        for i in range(len(prior_changes)):
            prior_changes[i] += workspace[1, i]
        allowance += max_cost + ignored_cost
        live = _compact_neuron(column, source_slots, live)
    return live, allowance


@jit()
def compact_knots(knots: Knots) -> None:
    """Free the slots with zero amplitude and sort each neuron's knots by position, in place."""
    columns, source_slots, live = knots
    for n in range(len(live)):
        live[n] = _compact_neuron(columns[n], source_slots[n], live[n])


@jit()
def prune_knots(
    knots: Knots, probe: Probe, m: NDArray, beta: NDArray, rule: PruningRule
) -> NDArray:
    """Merge and remove knots in place, and return each neuron's allowed objective increase, (C,).

    `knots` must have been compacted. `m` and `beta` are the paper form's scale and shift, (C,).
    """
    (columns, source_slots, live), (u, g, r) = knots, probe
    allowances = np.zeros(len(live))
    for n in range(len(live)):
        if live[n]:
            live[n], allowances[n] = _prune_neuron(
                columns[n], source_slots[n], live[n], u[n], g[n], r[n], m[n], beta[n], rule
            )
    return allowances


@jit()
def compute_certificate_errors(
    u: NDArray, g: NDArray, t: NDArray, m: NDArray, beta: NDArray
) -> NDArray:
    """Return each neuron's standard error of λ·η(t), which is that of the loss change along h.

    `u` and `g` are (C, positions, samples). `t`, `m`, `beta` and the result are (C,).
    """
    errors, delta = np.zeros(len(u)), np.zeros(8)
    prior_changes, workspace = np.zeros(u.shape[2]), np.zeros((2, u.shape[2]))
    for n in range(len(u)):
        if m[n] > 0:
            at_zero, at_one = max(beta[n] - t[n], 0), max(beta[n] + m[n] - t[n], 0)
            chord = (at_one - at_zero) / m[n]
            delta[0], delta[1], delta[2], delta[3] = chord * beta[n] - at_zero, -chord, 1, t[n]
            _, error, _ = _estimate_loss_change(delta, u[n], g[n], g[n], prior_changes, workspace)
            errors[n] = error / m[n]
    return errors
