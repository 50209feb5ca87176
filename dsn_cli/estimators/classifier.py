"""The scikit-learn classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from dsn_cli.config import Config
from dsn_cli.data.raw import RawData
from dsn_cli.data.tables.categories import normalize_label
from dsn_cli.data.tables.frames import decode_labels
from dsn_cli.data.tables.table import normalize_name
from dsn_cli.errors import DsnError
from dsn_cli.estimators.base import PARAMETER_DOCUMENTATION, Columns, DeepSplineEstimator
from dsn_cli.estimators.inputs import get_target_names
from dsn_cli.tasks.prediction_columns import compute_log_probabilities


class DeepSplineClassifier(ClassifierMixin, DeepSplineEstimator):
    __doc__ = f"""A deep spline network for the classification of a table's rows.

    With two classes, `increasing` and `decreasing` refer to the probability of `classes_[1]`.
    {PARAMETER_DOCUMENTATION}\
        class_weight: "balanced", or a dict of positive weights by label (`train.class_weights`).

    Attributes:
        classes_: The sorted labels, in the order of the columns of `predict_proba`.
    """

    _task_name = "classification"
    classes_: NDArray
    # The network orders its classes as `dsn train` does, with numeric text sorted by value.
    _output_indices: NDArray  # the network's output for each of `classes_`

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
        class_weight: str | Mapping[Any, float] | None = None,
    ) -> None:
        self.reg_lambda, self.mu, self.lipschitz = reg_lambda, mu, lipschitz
        self.members, self.hidden, self.epochs = members, hidden, epochs
        self.increasing, self.decreasing, self.categorical = increasing, decreasing, categorical
        self.random_state, self.threads, self.device = random_state, threads, device
        self.overrides, self.class_weight = overrides, class_weight

    def predict(self, X: Any) -> NDArray:
        """Return the most probable label of each row, with shape (rows,)."""
        logits = self._predict_outputs(X)
        return self.classes_[logits[:, self._output_indices].argmax(1)]

    def predict_proba(self, X: Any) -> NDArray:
        """Return the calibrated probabilities, of shape (rows, classes)."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> NDArray:
        """Return the logarithm of `predict_proba`, which stays finite where that rounds to 0."""
        logits, scales = self._predict_outputs(X), self.network_.interface.logit_scales
        return compute_log_probabilities(logits, scales)[:, self._output_indices]

    def decision_function(self, X: Any) -> NDArray:
        """Return the logits (rows, classes); for two classes, their difference (rows,)."""
        logits = self._predict_outputs(X)[:, self._output_indices]
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def explain(self, X: Any) -> pd.DataFrame:
        contributions = super().explain(X)
        return -contributions if self._has_reversed_outputs else contributions

    def _convert_targets(self, y: Any) -> list[tuple[str, pa.Array]]:
        labels = column_or_1d(y, warn=True)
        if (is_empty := pd.isna(labels)).any():
            raise DsnError(
                f"Input y contains NaN, first in row {is_empty.argmax() + 1}. Remove those rows."
            )
        if labels.dtype == object and not isinstance(labels[0], str):
            labels = pd.Series(labels).infer_objects().to_numpy()
        if labels.dtype.kind in "fc":
            check_classification_targets(labels)
        try:
            self.classes_, codes = np.unique(labels, return_inverse=True)
        except TypeError as error:
            raise DsnError(
                "y has labels of types that cannot be sorted. Convert them to str."
            ) from error
        if len(self.classes_) < 2:
            raise DsnError(f"y has {len(self.classes_)} class, and a classifier needs at least 2.")
        return [(get_target_names(y, 1)[0], pa.array(self._get_class_names()).take(codes))]

    def _get_class_names(self) -> list[str]:
        """Return `classes_` as cells of a file, or their indices if those would not be distinct."""
        names = [normalize_name(str(label)) for label in self.classes_]
        if self.classes_.dtype.kind == "f":
            names = list(map(normalize_label, names))
        if len(set(names) - {""}) < len(names):
            return list(map(str, range(len(names))))
        return names

    def _get_config_parameters(self) -> dict[str, Any]:
        parameters = self.get_params()
        if isinstance(self.class_weight, Mapping):  # `_adapt_config` orders the weights
            parameters["class_weight"] = "balanced"
        return parameters

    def _get_target_values(self, target_names: list[str]) -> dict[str, Any]:
        return super()._get_target_values(target_names) | {"data.categorical": target_names}

    def _adapt_config(self, config: Config, raw: RawData) -> Config:
        indices_by_name = {name: index for index, name in enumerate(raw.classes or [])}
        if missing_names := set(self._get_class_names()) - indices_by_name.keys():
            raise DsnError(f"data.missing has the class {min(missing_names)!r}. Remove those rows.")
        self._output_indices = np.array([indices_by_name[name] for name in self._get_class_names()])
        changes: dict[str, Any] = {}
        if isinstance(self.class_weight, Mapping):
            weights = compute_class_weight(
                dict(self.class_weight), classes=self.classes_, y=self.classes_
            )
            changes["train.class_weights"] = weights[self._output_indices.argsort()].tolist()
        if self._has_reversed_outputs:
            values = config.as_flat_dict()
            changes["model.increasing"] = values["model.decreasing"]
            changes["model.decreasing"] = values["model.increasing"]
        return config.replace_values(changes) if changes else config

    def _restore_targets(self) -> None:
        labels = decode_labels(self.network_.interface.classes or [])
        self._output_indices = labels.argsort()
        self.classes_ = labels[self._output_indices]
        if isinstance(self.class_weight, list):
            self.class_weight = dict(zip(labels.tolist(), self.class_weight, strict=True))
        if self._has_reversed_outputs:
            self.increasing, self.decreasing = self.decreasing, self.increasing

    @property
    def _has_reversed_outputs(self) -> bool:
        return self._output_indices.tolist() == [1, 0]
