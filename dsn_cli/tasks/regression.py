"""Least-squares regression of one or more targets."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import mse_loss

from dsn_cli.config import Config
from dsn_cli.data import outliers
from dsn_cli.data.messages import format_count
from dsn_cli.data.splits import Split, fit_column_scaling, scale_rows
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Scaling
from dsn_cli.networks.residual_model import ResidualModel
from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.splines.members import split_ensemble
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.tasks.intervals import FOLD_COUNT, MAX_CALIBRATION_ROWS, fit_residual_model
from dsn_cli.tasks.row_task import ScalingContext
from dsn_cli.tasks.scores import R2, RMSE, Score
from dsn_cli.tasks.supervised import SupervisedTask
from dsn_cli.tasks.task import PredictionRequest
from dsn_cli.tasks.weighting import compute_mean, create_mean_loss

_MAX_CALIBRATION_VALUES, _INTERVAL_BLOCK_ROWS = 2**22, 2**13


class Regression(SupervisedTask):
    """Predicts real values; the body is trained on standardized targets.

    Attributes:
        min_target: the lowest valid target, at which prediction intervals are clipped.
    """

    output_description = "target values"
    prediction_options = (*SupervisedTask.prediction_options, "interval")
    limits_gain = True
    min_target = -math.inf

    @classmethod
    def fit_output_scaling(cls, context: ScalingContext) -> Scaling:
        """Standardize each target, or keep the parent's scaling."""
        if context.parent is not None:
            return context.parent.output_scaling
        weights = context.training_weights

        def compute_moments(index: int, values: NDArray) -> tuple[float, float]:
            if context.config.train.limit_targets:
                values = values.clip(*outliers.compute_clip_limits(values))
            mean = np.average(values, weights=weights)
            return mean, np.sqrt(np.average(np.square(values - mean), weights=weights))

        return fit_column_scaling(context.raw.targets, context.training_rows, compute_moments)

    @classmethod
    def encode_targets(cls, targets: NDArray, rows: NDArray, output_scaling: Scaling) -> Tensor:
        return scale_rows(targets, rows, output_scaling)

    def decode_targets(self, targets: Tensor) -> Tensor:
        """Convert the result of `encode_targets` to float64 values in the targets' units."""
        return self.network.output_scaling.denormalize(targets)

    @classmethod
    def describe_targets(cls, training_targets: NDArray, config: Config) -> list[str]:
        if not config.train.limit_targets:
            return []
        count = sum(
            (column != column.clip(*outliers.compute_clip_limits(column))).sum()
            for column in training_targets.T
        )
        warning = (
            f"Warning: {format_count(count, 'training target')} far beyond all others. The loss "
            "clips these outliers to the nearest remaining value (train.limit_targets)."
        )
        return [warning] if count else []

    def create_loss(self, config: Config, train: Split) -> LossFunction:
        if config.train.class_weights is not None:
            raise DsnError("train.class_weights does not apply to regression. Remove it.")
        return self._create_regression_loss(config, train)

    def _create_regression_loss(self, config: Config, train: Split) -> LossFunction:
        """Return the mean squared error on the scaled targets."""
        limits = None
        if config.train.limit_targets:
            columns = train.targets.T.cpu().double().numpy()
            limits = train.targets.new_tensor(
                [outliers.compute_clip_limits(column) for column in columns]
            ).T

        def clip_targets(targets: Tensor) -> Tensor:
            return targets if limits is None else targets.clamp(*limits.to(targets))

        if train.weights is not None:
            return create_mean_loss(lambda x, y: (x - clip_targets(y)).square().mean(1), train)
        # The fused training step requires the `mse_loss` function itself, not a wrapper.
        return mse_loss if limits is None else lambda x, y: mse_loss(x, clip_targets(y))

    def compute_scores(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None
    ) -> dict[Score, Any]:
        errors = (outputs - targets) * self.network.output_scaling.scale
        return {RMSE: compute_mean(errors.square(), weights).sqrt()}

    def compute_final_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None
    ) -> dict[Score, Any]:
        from sklearn.metrics import r2_score

        if not np.ptp(targets, axis=0).all():
            return {}
        return {R2: r2_score(targets, outputs, sample_weight=weights)}

    def compute_predictions(self, inputs: Tensor) -> Tensor:
        return self.decode_outputs(self.compute_outputs(inputs))

    def get_prediction_labels(self) -> dict[int, str]:
        return dict(enumerate(self.interface.targets or ["target"]))

    def compute_plot_values(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        denormalize = self.network.output_scaling.denormalize
        return denormalize(outputs)[:, 0], denormalize(targets)[:, 0]

    def build_prediction_columns(self, outputs: NDArray) -> dict[str, Any]:
        return self.build_value_columns("prediction", outputs)

    def build_target_columns(self, targets: NDArray) -> dict[str, Any]:
        return self.build_value_columns("truth", targets)

    def finalize(self, train: Split, held_out: HeldOut | None) -> dict[str, float]:
        """Calibrate the prediction intervals on `held_out`."""
        metrics = super().finalize(train, held_out)
        self.network.residual_model = None if held_out is None else self._fit_residuals(held_out)
        return metrics

    def _fit_residuals(self, held_out: HeldOut) -> ResidualModel | None:
        rows = slice(min(MAX_CALIBRATION_ROWS, _MAX_CALIBRATION_VALUES // held_out.inputs.shape[1]))
        features = predictions = self.decode_outputs(held_out.outputs[rows])
        if self.takes_table:
            features = torch.cat([predictions, held_out.inputs[rows].cpu()], 1)
        weights = torch.ones(len(features)) if held_out.weights is None else held_out.weights[rows]
        targets, in_sample_errors = self.decode_targets(held_out.targets[rows]), None
        if held_out.member_indices is not None:
            in_sample_errors = self._compute_in_sample_errors(
                held_out.inputs[rows], targets, held_out.member_indices[rows]
            )
        residuals = targets - predictions
        return fit_residual_model(features, residuals, weights.double(), in_sample_errors)

    def _compute_in_sample_errors(
        self, inputs: Tensor, targets: Tensor, excluded_members: Tensor
    ) -> Tensor:
        """Return the `in_sample_errors` of `fit_residual_model`, for decoded `targets`."""
        member_layers, average = split_ensemble(self.network.body)
        assert average is not None
        outputs = self.compute_outputs(inputs, member_layers).unflatten(1, (average.members, -1))
        is_included = torch.arange(average.members) != excluded_members[:, None]
        outputs = outputs[is_included].unflatten(0, (len(inputs), -1)) * average.scale.cpu()
        member_errors = (self.decode_outputs(outputs) - targets[:, None]).abs().mean(1)
        average_errors = (self.decode_outputs(outputs.mean(1)) - targets).abs()
        return torch.stack([member_errors, average_errors], 1)

    def predict_interval(
        self, inputs: NDArray, level: float, outputs: NDArray | None = None
    ) -> tuple[NDArray, NDArray]:
        """Return the lower and upper limits (rows, targets) of conformal prediction intervals.

        Args:
            inputs: raw inputs, with NaN for empty cells.
            level: the probability that an interval contains the target, in (0, 1).
            outputs: the result of `predict_outputs` for `inputs`, if it is available.

        Raises:
            DsnError: if `level` is invalid, or too high for the number of held-out rows.
        """
        if not 0 < level < 1:
            raise DsnError(f"The interval's level must be in (0, 1), such as 0.9, got {level}.")
        if (model := self.network.residual_model) is None:
            raise DsnError(
                "This model has no calibration for intervals: it is from an earlier release, or "
                f"had fewer than {FOLD_COUNT} out-of-fold or validation rows. Train it again, as "
                "an ensemble or with a validation split."
            )
        if level > model.max_level:
            raise DsnError(
                f"The level {level} is too high for this model's number of held-out rows. Use at "
                f"most {math.floor(model.max_level * 1e5) / 1e5}, or train with more rows."
            )
        outputs = self.predict_outputs(inputs) if outputs is None else outputs
        half_widths = np.empty_like(outputs)
        for start in range(0, len(outputs), _INTERVAL_BLOCK_ROWS):
            rows = slice(start, start + _INTERVAL_BLOCK_ROWS)
            features = torch.from_numpy(outputs[rows])
            if self.takes_table:
                features = torch.cat([features, self.scale_inputs(inputs[rows])], 1)
            half_widths[rows] = model.compute_half_widths(features, level).numpy()
        return (outputs - half_widths).clip(min=self.min_target), outputs + half_widths

    def build_requested_columns(
        self, request: PredictionRequest, inputs: NDArray, outputs: NDArray
    ) -> tuple[dict[str, Any], list[str]]:
        limits = {}
        if request.interval is not None:
            lower, upper = self.predict_interval(inputs, request.interval, outputs)
            limits = self.build_value_columns("lower", lower)
            limits |= self.build_value_columns("upper", upper)
        columns, notes = super().build_requested_columns(request, inputs, outputs)
        return limits | columns, notes

    def has_target(self, targets: NDArray) -> NDArray:
        return ~np.isnan(targets).any(1)

    def describe_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None, rows_description: str
    ) -> list[str]:
        mean_squared_errors = np.average(np.square(outputs - targets), axis=0, weights=weights)
        names = self.interface.targets or []
        lines = [f"RMSE {mean_squared_errors.mean() ** 0.5:.6g} on {rows_description}"]
        if len(names) > 1:
            for name, mse in zip(names, mean_squared_errors, strict=True):
                lines.append(f"  {name}: {mse**0.5:.6g}")
        return lines
