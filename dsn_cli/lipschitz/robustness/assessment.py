"""Brackets a classifier's robust radii between certified radii and the results of an attack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsn_cli.lipschitz.bounds.analysis import Analysis
from dsn_cli.lipschitz.robustness.attack import compute_attack_radii, estimate_attack_cost
from dsn_cli.lipschitz.robustness.radii import (
    compute_certified_radii,
    compute_logits,
    compute_pair_bounds,
)
from dsn_cli.networks.network import Network

MIN_ATTACK_SAMPLES = 100


@dataclass(frozen=True)
class Robustness:
    """Lower and upper bounds on the distance from each sample to a misclassification.

    Attributes:
        pair_bounds: the Lipschitz bound of each logit difference, of shape (classes, classes).
        certified_radii: the certified radius of each sample, of shape (samples,).
        attacked_rows: the indices of the attacked samples.
        attack_radii: for each attacked sample, the norm of the smallest adversarial perturbation
            found, or ∞ if there is none.
    """

    pair_bounds: Tensor
    certified_radii: Tensor
    attacked_rows: Tensor
    attack_radii: Tensor


def compute_fraction_above(radii: Tensor, eps: float) -> float:
    """Return the fraction of `radii` above `eps`, which is the robust accuracy at `eps`."""
    return float((radii > eps).double().mean())


def assess_robustness(
    network: Network,
    analysis: Analysis,
    inputs: Tensor,
    labels: Tensor,
    attack_samples: int | None = None,
) -> Robustness:
    """Certify every sample, and attack a reproducible random subset.

    Args:
        network: the classifier.
        analysis: the analysis of `network`, which determines the norm.
        inputs: raw inputs, of shape (samples, *input_shape).
        labels: class indices, of shape (samples,).
        attack_samples: the size of the subset; by default, as large as `analysis.budget` allows.

    Raises:
        RuntimeError: if the attack succeeds within a certified radius, which indicates a bug.
    """
    graph, bounds = analysis.graph, compute_pair_bounds(analysis)
    certified_radii = compute_certified_radii(compute_logits(graph, inputs), labels, bounds)
    attack_count = attack_samples or max(
        MIN_ATTACK_SAMPLES, int(2 * analysis.budget / estimate_attack_cost(graph))
    )
    rows = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:attack_count]
    attack_radii = analysis.run_method(
        "attack",
        lambda: compute_attack_radii(network, graph, inputs[rows], labels[rows], analysis.norm),
    )
    if attack_radii is None:  # the attack failed: 0 for misclassified samples, ∞ for the others
        margins = compute_certified_radii(
            compute_logits(graph, inputs[rows]), labels[rows], torch.ones_like(bounds)
        )
        attack_radii = torch.where(margins > 0, torch.inf, margins)
    if (is_violated := attack_radii < certified_radii[rows] * (1 - 1e-9)).any():
        raise RuntimeError(
            f"An attack changed the class of {int(is_violated.sum())} samples within their "
            "certified radius. This is a bug in dsn: discard its certificates and report it."
        )
    return Robustness(bounds, certified_radii, rows, attack_radii)
