"""Estimation of the Wasserstein-1 distance between two groups with a 1-Lipschitz critic."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.config import Config
from dsn_cli.data.messages import format_names
from dsn_cli.data.partition import partition_rows
from dsn_cli.data.raw import RawData
from dsn_cli.data.sources.registry import get_data_seed, load_source_data
from dsn_cli.data.splits import Split
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface, Scaling
from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.tasks.row_task import RowTask, ScalingContext
from dsn_cli.tasks.scores import WASSERSTEIN, WASSERSTEIN_ERROR, Score


def _compute_negative_gap(values: Tensor, groups: Tensor) -> Tensor:
    """Return the mean of group 0 minus the mean of group 1, or 0 if either group is absent."""
    centered_groups = groups.to(values.dtype) - groups.to(values.dtype).mean()
    return -(centered_groups @ values[:, 0]) / (centered_groups @ centered_groups).clamp_min(0.5)


def _compute_standard_error(values: NDArray, groups: NDArray) -> float:
    """Return the standard error of the difference of the group means; NaN for a group under 2."""
    group_values = [values[groups == group] for group in (0, 1)]
    if min(map(len, group_values)) < 2:
        return math.nan
    return math.sqrt(sum(sample.var(ddof=1) / len(sample) for sample in group_values))


class Wasserstein(RowTask):
    """Maximizes the difference of the critic's group means, a lower bound on the distance."""

    output_description = "the critic's values"

    @classmethod
    def load_raw_data(cls, config: Config, parent_interface: Interface | None) -> RawData:
        """Read the two groups as the classes of a classification."""
        if config.data.weight is not None:
            raise DsnError("data.task=wasserstein weights all rows equally. Remove data.weight.")
        raw = load_source_data(
            config.replace_values({"data.task": "classification"}),
            parent_interface and replace(parent_interface, task="classification"),
        )
        if len(groups := raw.classes or []) != 2:
            actual = f"{len(groups)}: {format_names(groups)}" if groups else "none"
            raise DsnError(
                f"data.task=wasserstein requires two groups of rows, but the data has {actual}. "
                "Set data.target to a column with two values."
            )
        description = f"the distance between the groups {format_names(groups)}"
        return replace(raw, task="wasserstein", task_description=description)

    @classmethod
    def build_interface(cls, raw: RawData) -> Interface:
        return replace(raw.create_interface(), outputs=1)

    @classmethod
    def partition_rows(cls, raw: RawData, config: Config) -> tuple[dict[str, NDArray], list[str]]:
        """Duplicate rows are independent samples of a distribution, so they are not grouped."""
        rows, notes = partition_rows(
            raw, config.data, get_data_seed(config), group_duplicates=False
        )
        for name, indices in rows.items():
            if np.bincount(raw.targets[indices], minlength=2).min() < 2:
                raise DsnError(f"The {name} split needs two rows of each group. Add rows.")
        return rows, notes

    @classmethod
    def fit_output_scaling(cls, context: ScalingContext) -> Scaling:
        """Use the inputs' root mean square scale, which gives the body a gain of about 1."""
        scales = context.input_scaling.scale
        if not context.config.model.is_fully_connected:
            scales = scales.min()
        return Scaling(scale=[scales.square().mean().sqrt().item()])

    @classmethod
    def describe_result(cls, metrics: dict[str, float], split: str) -> str:
        if split == "train":
            return "No rows were held out, so this value is too high. Set data.test_fraction=0.3."
        value, error = (metrics[score.get_key(split)] for score in (WASSERSTEIN, WASSERSTEIN_ERROR))
        return (
            f"Wasserstein-1 distance: {value:.4g} ± {error:.2g} (standard error), in the data's "
            f"units, on the {split} rows.\n"
            "This estimates a lower bound: a better critic could raise it."
        )

    @property
    def _output_scale(self) -> float:
        return self.network.output_scaling.scale.item()

    def create_loss(self, config: Config, train: Split) -> LossFunction:
        if config.train.class_weights is not None:
            raise DsnError(
                "data.task=wasserstein weights both groups equally. Remove train.class_weights."
            )
        return _compute_negative_gap

    def compute_scores(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None
    ) -> dict[Score, Any]:
        return {WASSERSTEIN: -_compute_negative_gap(outputs, targets) * self._output_scale}

    def compute_final_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None
    ) -> dict[Score, Any]:
        return {WASSERSTEIN_ERROR: _compute_standard_error(outputs, targets) * self._output_scale}

    def compute_predictions(self, inputs: Tensor) -> Tensor:
        return self.compute_outputs(inputs) * self._output_scale

    def get_prediction_labels(self) -> dict[int, str]:
        return {0: f"critic, higher for {(self.interface.classes or [])[1]}"}

    def compute_plot_values(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Plot group 1 at the critic's maximum, and group 0 at its minimum."""
        values = outputs[:, 0] * self._output_scale
        return values, torch.where(targets == 1, values.max(), values.min())

    def build_prediction_columns(self, outputs: NDArray) -> dict[str, Any]:
        return {"critic": outputs[:, 0]}

    def describe_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None, rows_description: str
    ) -> list[str]:
        if np.isnan(error := _compute_standard_error(outputs, targets)):
            return ["No distance: it needs two rows of each group."]
        gap = outputs[targets == 1].mean() - outputs[targets == 0].mean()
        return [f"Wasserstein-1 is at least about {gap:.4g} ± {error:.2g}, on {rows_description}"]
