"""The scikit-learn regressor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from dsn_cli.estimators.base import PARAMETER_DOCUMENTATION, Columns, DeepSplineEstimator
from dsn_cli.estimators.inputs import get_target_names


class DeepSplineRegressor(RegressorMixin, DeepSplineEstimator):
    __doc__ = f"""A deep spline network for the regression of one or more targets on a table.
    {PARAMETER_DOCUMENTATION}\
        loss: "poisson" for counts, or "auto" for the squared error (`train.loss`).
    """

    _task_name = "regression"

    def __init__(
        self,
        *,
        reg_lambda: float | str | None = None,
        mu: float | None = None,
        members: int | None = None,
        hidden: Sequence[int] | None = None,
        epochs: int | str | None = None,
        increasing: Columns = None,
        decreasing: Columns = None,
        lipschitz: float | None = None,
        categorical: Columns = None,
        random_state: int | np.random.RandomState | None = None,
        threads: int | None = None,
        device: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        loss: str | None = None,
    ) -> None:
        self.reg_lambda, self.mu, self.lipschitz = reg_lambda, mu, lipschitz
        self.members, self.hidden, self.epochs = members, hidden, epochs
        self.increasing, self.decreasing, self.categorical = increasing, decreasing, categorical
        self.random_state, self.threads, self.device = random_state, threads, device
        self.overrides, self.loss = overrides, loss

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def predict(self, X: Any) -> NDArray:
        """Return the predictions: (rows,), or (rows, targets) if `y` had two axes."""
        return self._match_target_shape(self._predict_outputs(X))

    def predict_interval(self, X: Any, level: float = 0.9) -> NDArray:
        """Return conformal prediction intervals, as `dsn predict --interval` does.

        Args:
            X: The rows, as for `predict`.
            level: The probability that an interval contains the target, in (0, 1).

        Returns:
            The shape of `predict`, with a last axis for the lower and the upper limit.

        Raises:
            DsnError: If `level` is invalid, or the training had too few held-out rows for it.
        """
        with self._prepare_prediction(X) as encoded_inputs:
            limits = self._model.float64_task.predict_interval(encoded_inputs, level)
        return self._match_target_shape(np.stack(limits, -1))

    def _match_target_shape(self, values: NDArray) -> NDArray:
        return values if self._has_target_axis else values[:, 0]

    def _convert_targets(self, y: Any) -> list[tuple[str, pa.Array]]:
        targets = check_array(y, dtype=np.float64, ensure_2d=False, estimator=self, input_name="y")
        self._has_target_axis = targets.ndim == 2
        columns = targets.reshape(len(targets), -1).T
        return list(zip(get_target_names(y, len(columns)), map(pa.array, columns), strict=True))

    def _restore_targets(self) -> None:
        self._has_target_axis = self.network_.interface.outputs > 1
