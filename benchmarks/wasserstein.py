"""Compares the estimates of `experiment=wasserstein` with known distances.

    python -m benchmarks.wasserstein [KEY=VALUE …]

The critic is trained from a file and then evaluated on new samples: those matched by the exact
solver, or enough Gaussian samples that the sampling error is negligible.
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from benchmarks.markdown import print_heading, print_row
from benchmarks.runs import train_run

_ROWS_PER_GROUP, _GAUSSIAN_SAMPLE_COUNT, _SOLVER_SAMPLE_COUNT = 20_000, 200_000, 3_000


def _create_shift_sampler(dimension):
    def sample_pair(rng, row_count):
        x = rng.normal(size=(row_count, dimension))
        return x, x + 2 / math.sqrt(dimension)

    return sample_pair


def _create_scale_sampler(dimension):
    def sample_pair(rng, row_count):
        x = rng.normal(size=(row_count, dimension))
        return x, 2 * x

    return sample_pair


def _sample_bimodal(rng, row_count):
    signs = np.arange(row_count)[:, None] % 2 * 2 - 1
    return rng.normal(size=(row_count, 1)), 2 * signs + 0.3 * rng.normal(size=(row_count, 1))


def _sample_ring(rng, row_count):
    angles = np.arange(row_count) % 8 * np.pi / 4
    centers = 3 * np.stack([np.cos(angles), np.sin(angles)], 1)
    return 0.7 * rng.normal(size=(row_count, 2)), centers + 0.2 * rng.normal(size=(row_count, 2))


CASES = {
    "one mode and two, 1": _sample_bimodal,
    "a blob and a ring of eight, 2": _sample_ring,
    **{f"shifted, {dimension}": _create_shift_sampler(dimension) for dimension in (2, 8, 32)},
    **{f"rescaled, {dimension}": _create_scale_sampler(dimension) for dimension in (2, 8, 32)},
}


def _sample_optimal_pairs(sampler):
    """Return new samples of both groups, paired by an optimal transport plan.

    The shift and scale samplers already return optimal pairs.
    """
    if sampler not in (_sample_bimodal, _sample_ring):
        return sampler(np.random.default_rng(0), _GAUSSIAN_SAMPLE_COUNT)
    first_samples, second_samples = sampler(np.random.default_rng(0), _SOLVER_SAMPLE_COUNT)
    assignment = linear_sum_assignment(cdist(first_samples, second_samples))[1]
    return first_samples, second_samples[assignment]


def main(*overrides):
    print_heading(
        "case, dimensions", "true distance", "held-out estimate", "fraction of the true distance"
    )
    for name, sampler in CASES.items():
        first_samples, second_samples = _sample_optimal_pairs(sampler)
        true_distance = np.linalg.norm(second_samples - first_samples, axis=1).mean()
        x = np.vstack(
            [sampler(np.random.default_rng(group + 1), _ROWS_PER_GROUP)[group] for group in (0, 1)]
        )
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "groups.npz"
            np.savez(path, X=x, y=np.arange(len(x)) // _ROWS_PER_GROUP)
            run = train_run("experiment=wasserstein", "data=npz", f"data.path={path}", *overrides)
        with torch.no_grad():
            first_mean, second_mean = (
                run.network(torch.from_numpy(samples)).mean()
                for samples in (first_samples, second_samples)
            )
        estimate, standard_error = (
            run.metrics[f"wasserstein{suffix}/test"] for suffix in ("", "_se")
        )
        print_row(
            name,
            f"{true_distance:.3f}",
            f"{estimate:.3f} ± {standard_error:.3f}",
            f"{(second_mean - first_mean) / true_distance:.2%}",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
