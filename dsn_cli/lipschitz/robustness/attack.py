"""A gradient attack that finds a small adversarial perturbation for each sample.

Its norm is an upper bound on the robust radius, so it must not be below the certified radius.
"""

import math

import torch
from torch import Tensor

from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.lipschitz.norms import DUAL_NORMS, compute_ascent_directions, compute_vector_norms
from dsn_cli.lipschitz.robustness.radii import compute_logits
from dsn_cli.lipschitz.rules.graph import Graph
from dsn_cli.networks.network import Network

TARGET_CLASS_COUNT = 3  # the incorrect classes with the highest logits, attacked one at a time
ATTACK_STEPS = 12
OVERSHOOT_SCHEDULE = (0.1, 0.002)  # (initial, final) fraction beyond the linearized boundary


def estimate_attack_cost(graph: Graph) -> int:
    """Estimate the time to attack one sample, in the unit of `Graph.estimate_cost`."""
    return graph.estimate_cost() * ATTACK_STEPS * min(TARGET_CLASS_COUNT, graph.output_size - 1)


def compute_attack_radii(
    network: Network, graph: Graph, inputs: Tensor, labels: Tensor, norm: str
) -> Tensor:
    """Return the norm of the smallest adversarial perturbation found for each sample.

    The search runs on `network`, which is faster. `graph`, its float64 form, confirms each result.

    Returns:
        Shape (samples,): 0 for a misclassified sample, and ∞ if no perturbation was found.
    """
    radii = []
    batch_size = max(1, 2**18 // graph.max_step_size)
    for x, y in zip(inputs.flatten(1).split(batch_size), labels.split(batch_size), strict=True):
        x = x.double()
        logits = compute_logits(graph, x)
        incorrect_logits = logits.scatter(1, y[:, None], -math.inf)
        min_norms = torch.where(_is_misclassified(logits, y), 0, math.inf).double()
        target_count = min(TARGET_CLASS_COUNT, graph.output_size - 1)
        for target_classes in incorrect_logits.topk(target_count).indices.T:
            with evaluation_mode(network), torch.enable_grad():
                perturbation = _find_min_perturbation(network, graph, x, y, target_classes, norm)
            is_adversarial = _is_misclassified(compute_logits(graph, x + perturbation), y)
            min_norms = min_norms.minimum(
                torch.where(is_adversarial, compute_vector_norms(perturbation, norm), math.inf)
            )
        radii.append(min_norms)
    return torch.cat(radii)


def _is_misclassified(logits: Tensor, labels: Tensor) -> Tensor:
    """Return a mask of the misclassified samples. A tie counts, as in the certificate."""
    return (logits >= logits.gather(1, labels[:, None])).sum(1) > 1


def _find_min_perturbation(
    network: Network, graph: Graph, x: Tensor, labels: Tensor, target_classes: Tensor, norm: str
) -> Tensor:
    """Average the minimal steps to the decision boundary, linearized at each iterate."""
    perturbation = best_perturbation = torch.zeros_like(x)
    min_norm = x.new_full((len(x),), math.inf)
    for step in range(ATTACK_STEPS + 1):
        point = (x + perturbation).requires_grad_()
        logits = network(point)
        perturbation_norm = compute_vector_norms(perturbation, norm)
        is_better = _is_misclassified(logits, labels) & (perturbation_norm < min_norm)
        best_perturbation = torch.where(is_better[:, None], perturbation, best_perturbation)
        min_norm = perturbation_norm.where(is_better, min_norm)
        target_logits = logits.gather(1, target_classes[:, None])
        margin = (logits.gather(1, labels[:, None]) - target_logits)[:, 0]
        (gradient,) = torch.autograd.grad(margin.sum(), point)
        margin_at_sample = margin.detach() - (gradient * perturbation).sum(1)
        gradient_norm = compute_vector_norms(gradient, DUAL_NORMS[norm])
        distance = (margin_at_sample / gradient_norm).nan_to_num(0, 0, 0)
        update_weight = 1 / (1 + step / 3)
        perturbation = perturbation.lerp(
            -distance[:, None] * compute_ascent_directions(gradient, norm), update_weight
        )
        # The average does not reach the latest boundary, so rescale it to just beyond.
        scale = (margin_at_sample / -(gradient * perturbation).sum(1)).nan_to_num(1).clamp(0.5, 2)
        initial, final = OVERSHOOT_SCHEDULE
        overshoot = initial * (final / initial) ** (step / (ATTACK_STEPS - 1))
        perturbation = perturbation * (scale * (1 + overshoot))[:, None]
    return best_perturbation
