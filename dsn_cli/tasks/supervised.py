"""The base class of regression and classification, which explain their predictions for a table."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.data.splits import Split, scale_rows
from dsn_cli.errors import DsnError
from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.tasks.background import create_background
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.tasks.prediction_columns import build_value_columns
from dsn_cli.tasks.row_task import RowTask
from dsn_cli.tasks.shapley import ShapleyExplainer
from dsn_cli.tasks.task import PredictionRequest


class SupervisedTask(RowTask):
    """A task that predicts a target, and attributes the prediction to a table's columns."""

    prediction_options: tuple[str, ...] = ("keep", "explain")

    @property
    def takes_table(self) -> bool:
        """Whether the inputs are named columns, and not images or an array."""
        return self.interface.features is not None and len(self.interface.input_shape) == 1

    def finalize(self, train: Split, held_out: HeldOut | None) -> dict[str, float]:
        """Store the background of a table's explanations."""
        metrics = super().finalize(train, held_out)
        if self.takes_table:
            self.network.background = create_background(
                train,
                self.interface.get_columns(),
                lambda inputs: self.compute_explained_values(self.compute_outputs(inputs)),
            )
        return metrics

    def compute_explained_values(self, outputs: Tensor) -> Tensor:
        """Convert the body's `outputs` to the values (rows, values) that can be explained."""
        return self.decode_outputs(outputs)

    def select_explained_values(self, outputs: NDArray) -> NDArray:
        """Return the indices (rows, count) of the values to explain, for the network's outputs."""
        return np.broadcast_to(np.arange(outputs.shape[1]), outputs.shape)

    def build_value_columns(self, prefix: str, values: NDArray) -> dict[str, NDArray]:
        """Return `values` (rows, count) by header: `prefix`, or `prefix`_TARGET for each target."""
        return build_value_columns(prefix, values, self.interface.targets)

    def scale_inputs(self, inputs: NDArray) -> Tensor:
        """Return a table's raw `inputs`, with NaN for empty cells, as the body's float32 inputs."""
        return scale_rows(inputs, np.arange(len(inputs)), self.network.input_scaling)

    @torch.no_grad()
    def build_explanation_columns(self, inputs: NDArray) -> dict[str, NDArray]:
        """Return the baseline and each column's Shapley value by header, for raw `inputs`.

        A network without a stored background is compared with the row of its input offsets.

        Raises:
            DsnError: if the network does not take a table, or a value is not finite.
        """
        if not self.takes_table:
            raise DsnError(
                "Explanations require a model of a table's columns, but this model takes images "
                "or an array."
            )
        selected = self.select_explained_values(self.predict_outputs(inputs))
        columns, background = self.interface.get_columns(), self.network.background
        contributions = np.empty((len(columns), *selected.shape))

        def build_contribution_columns() -> dict[str, NDArray]:
            result: dict[str, NDArray] = {}
            for column, values in zip(columns, contributions, strict=True):
                named_values = self.build_value_columns(f"contribution_{column.name}", values)
                if duplicates := named_values.keys() & result.keys():
                    raise DsnError(
                        f"Two pairs of a column and a target have the header {min(duplicates)!r}. "
                        f"Rename the column {column.name!r}, and train again."
                    )
                result |= named_values
            return result

        contribution_columns = build_contribution_columns()  # views of `contributions`
        if background is None:
            background = torch.zeros(1, *self.interface.input_shape)
        with evaluation_mode(body := self.network.body), np.errstate(invalid="ignore"):
            explainer = ShapleyExplainer(body, columns, background, self.compute_explained_values)
            for index, row in enumerate(self.scale_inputs(inputs)):
                contributions[:, index] = explainer.explain_row(row)[:, selected[index]]
        if not (is_finite := np.isfinite(contributions).all((0, 2))).all():
            raise DsnError(
                f"The explanation of row {is_finite.argmin() + 1} overflows: it is too far from "
                "the training data. Check its values."
            )
        baselines = explainer.baseline[selected]
        return self.build_value_columns("baseline", baselines) | contribution_columns

    def build_requested_columns(
        self, request: PredictionRequest, inputs: NDArray, outputs: NDArray
    ) -> tuple[dict[str, Any], list[str]]:
        if not request.explain:
            return {}, []
        note = (
            "This model has no stored background, so the baseline is its prediction for one row of "
            "central values. Train it again to compare with the distribution of the training data."
        )
        return self.build_explanation_columns(inputs), [note] * (self.network.background is None)
