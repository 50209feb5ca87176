"""Seeded synthetic data sets in one and two dimensions."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dsn_cli.config.data import DataConfig
from dsn_cli.data.raw import RawData

AREAS: dict[str, Callable[[NDArray, NDArray], NDArray]] = {
    "circle": lambda x, y: x**2 + y**2 < 2 / np.pi,
    "s_shape": lambda x, y: (np.abs(x - 0.4 * np.sin(-5 * y)) < 0.3) & (np.abs(y) < 0.8),
}
CURVES: dict[str, Callable[[NDArray], NDArray]] = {
    "wave": lambda x: np.sin(5 * x) + 2 * np.abs(x - 0.2),
    "cosine": lambda x: np.cos(7 * np.pi * x) / (7 * np.pi),
}


def generate_area(config: DataConfig) -> RawData:
    """Generate `config.points` uniform points in [−1, 1]², and a 200 × 200 test grid.

    The label is whether a point is inside the region `AREAS[config.name]`.
    """
    axis = np.linspace(-1, 1, 200)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    points = np.concatenate(
        [_create_generator(config).uniform(-1, 1, (config.points or 0, 2)), grid]
    )
    labels = AREAS[config.name](*points.T).astype(np.int64)
    names = ["outside", "inside"], ["x", "y"], ["target"]
    return RawData(points, labels, *names, len(grid), task="classification")


def generate_curve(config: DataConfig) -> RawData:
    """Generate `config.points` uniform points in [−1, 1], and a test grid of 10,000 points.

    The target is `CURVES[config.name]`. Except on the test grid, it has Gaussian noise with the
    standard deviation `config.noise`.
    """
    generator, point_count = _create_generator(config), config.points or 0
    x = np.concatenate([generator.uniform(-1, 1, point_count), np.linspace(-1, 1, 10_000)])
    y = CURVES[config.name](x)
    y[:point_count] += config.noise * generator.standard_normal(point_count)
    return RawData(
        x[:, None], y[:, None], None, ["x"], ["y"], len(x) - point_count, task="regression"
    )


def _create_generator(config: DataConfig) -> np.random.Generator:
    return np.random.default_rng([config.seed or 0, 1])  # independent of the partition's stream
