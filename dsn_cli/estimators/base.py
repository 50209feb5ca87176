"""The parameters, training and input handling that both estimators share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from dsn_cli.config import Config
from dsn_cli.data.raw import RawData
from dsn_cli.data.tables.formats import MemoryTable
from dsn_cli.data.tables.frames import convert_to_table, encode_table, is_frame, warn_about_data
from dsn_cli.data.tables.source import TrainingTable
from dsn_cli.errors import DsnError
from dsn_cli.estimators import inputs
from dsn_cli.estimators.parameters import create_config, extract_parameters

if TYPE_CHECKING:
    from dsn_cli.estimators.model import FittedModel
    from dsn_cli.networks.network import Network

# A name, an index, a sequence of either, or a boolean mask.
Columns = str | int | Sequence[str | int] | NDArray | None

PARAMETER_DOCUMENTATION = """
    Each parameter sets the key of `dsn train` in parentheses. None selects that key's default for
    tables, and `config_` has the values that were used.

    Args:
        reg_lambda: λ, the weight of the BV² penalty, or "auto" to tune it (`reg.lambda`).
        mu: μ, the weight of the penalty on the linear layers (`reg.mu`).
        members: The size of the ensemble; 1 is a single network (`model.members`).
        hidden: The widths of the hidden layers; `[]` is an additive model (`model.hidden`).
        epochs: The number of passes over the rows, or "auto" to tune it (`train.epochs`).
        increasing, decreasing: The columns in which the prediction is monotone, as names, indices
            or a boolean mask (`model.increasing`, `model.decreasing`).
        lipschitz: A guaranteed Lipschitz constant, in the data's units (`lipschitz.max`).
        categorical: Columns to read as categories although they are numeric (`data.categorical`).
        random_state: An integer, or a `RandomState` to draw it from (`seed`).
        threads: The number of CPU threads (`threads`).
        device: "auto", "cpu", "cuda", "cuda:N" or "mps", for training only (`device`).
        overrides: Any other keys, such as `{"train.lr": 0.01}`.
"""


class DeepSplineEstimator(BaseEstimator, ABC):
    """Base class of the estimators. Subclasses declare the parameters and convert the targets."""

    _task_name: ClassVar[str]
    threads: int | None
    _model: FittedModel

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self)  # the defaults of parameters that the pickle predates
        super().__setstate__(state)

    @property
    def network_(self) -> Network:
        """The trained network, as `dsn_cli.load` returns a run's."""
        check_is_fitted(self)
        return self._model.network

    @property
    def config_(self) -> Config:
        """All settings of the training, with the tuned values in place of "auto"."""
        check_is_fitted(self)
        return self._model.config

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train as `dsn train data.test_fraction=0` does on the same rows.

        Args:
            X: A DataFrame or an array of shape (rows, columns), which may have text, dates and
                empty cells.
            y: The targets, of shape (rows,); or (rows, targets) for a regressor.
            sample_weight: Non-negative relative weights, of shape (rows,) (`data.weight`).
            groups: Labels of shape (rows,). Rows with the same label share a fold in tuning and
                calibration (`data.group`).

        Raises:
            DsnError: A `ValueError`, if a parameter or a cell is invalid.

        Warns:
            DsnWarning: If a column is omitted, or nearly determines the target.
        """
        from dsn_cli.estimators.model import FittedModel

        self.__dict__.pop("_model", None)  # a failed call must not leave an earlier model in use
        X = inputs.validate_features(self, X)
        validate_data(self, X, y, skip_check_array=True)
        self._column_labels = inputs.get_column_labels(X)
        default_names = [f"x{index}" for index in range(self.n_features_in_)]
        self._column_names = list(getattr(self, "feature_names_in_", default_names))
        table = convert_to_table(X).rename_columns(self._column_names)
        for name, cells in self._convert_targets(y):
            table = inputs.append_column(table, name, cells)
        target_names = table.column_names[self.n_features_in_ :]
        data_values = self._get_target_values(target_names)
        if sample_weight is not None:
            weights = inputs.convert_weights(sample_weight, len(table))
            table = inputs.append_column(table, "sample_weight", weights)
            data_values["data.weight"] = table.column_names[-1]
        if groups is not None:
            table = inputs.append_column(table, "groups", inputs.convert_groups(groups))
            data_values["data.group"] = table.column_names[-1]
        config = create_config(self._get_config_parameters(), self._column_names, data_values)
        source = MemoryTable(table, inputs.EstimatorOptions.from_config(config))
        raw = TrainingTable(source).read()
        warn_about_data(source.warnings)
        self._model = FittedModel.train(self._adapt_config(config, raw), raw)
        return self

    def explain(self, X: Any) -> pd.DataFrame:
        """Return the columns of `dsn predict --explain`: `baseline` and `contribution_COLUMN`.

        The contributions are Shapley values. A row sums to the prediction; for two classes, to the
        log odds of `classes_[1]`; and for more, to the log odds of the predicted class.
        """
        with self._prepare_prediction(X) as encoded_inputs:
            columns = self._model.task.build_explanation_columns(encoded_inputs)
        return pd.DataFrame(columns, X.index if isinstance(X, pd.DataFrame) else None)

    @classmethod
    def from_run(cls, run_directory: str | Path) -> Self:
        """Return a fitted estimator with the model and the settings of a finished run.

        Raises:
            DsnError: If the run is unfinished, is not of a table, or has the other task.
        """
        from dsn_cli.estimators.model import FittedModel
        from dsn_cli.runs.directory import RunDirectory

        run, estimator = RunDirectory.open(run_directory), cls()
        model = FittedModel(run.get_model_path().read_bytes(), run.read_config())
        if not (interface := model.network.interface).features:
            raise DsnError(f"{run.path} was not trained on a table. Use dsn_cli.load.")
        if interface.task != cls._task_name:
            remedy = _LOADERS_BY_TASK.get(interface.task, "dsn_cli.load")
            raise DsnError(f"The task of {run.path} is {interface.task}. Use {remedy}.")
        estimator.set_params(**extract_parameters(model.config, list(estimator.get_params())))
        estimator._column_names = [column.name for column in model.schema.columns]
        estimator.feature_names_in_ = np.array(estimator._column_names, object)
        estimator.n_features_in_ = len(estimator._column_names)
        estimator._column_labels, estimator._model = None, model
        estimator._restore_targets()
        return estimator

    def _encode_features(self, X: Any) -> NDArray:
        """Return the network's raw inputs. Columns match by name if both tables have names."""
        check_is_fitted(self)
        X = inputs.validate_features(self, X)
        labels = inputs.get_column_labels(X)
        if hasattr(self, "feature_names_in_") and is_frame(X) and labels is None:
            table = convert_to_table(X)
        else:
            if labels and self._column_labels and set(self._column_labels) <= set(labels):
                X = X[self._column_labels]
            validate_data(self, X, reset=False, skip_check_array=True)
            table = convert_to_table(X).rename_columns(self._column_names)
        options = inputs.EstimatorOptions.from_config(self.config_)
        return encode_table(self._model.schema, table, options)

    def _predict_outputs(self, X: Any) -> NDArray:
        """Return logits or target values, of shape (rows, outputs)."""
        with self._prepare_prediction(X) as encoded_inputs:
            return self._model.float64_task.predict_outputs(encoded_inputs)

    @contextmanager
    def _prepare_prediction(self, X: Any) -> Iterator[NDArray]:
        """Yield the network's raw inputs for `X`, while `threads` is in effect."""
        from dsn_cli.training.setup import use_threads

        with use_threads(self.threads):
            yield self._encode_features(X)

    def _get_config_parameters(self) -> dict[str, Any]:
        """Return the parameters for `create_config`."""
        return self.get_params()

    def _get_target_values(self, target_names: list[str]) -> dict[str, Any]:
        """Return the config keys that describe the target columns."""
        return {"data.target": target_names, "data.task": self._task_name}

    def _adapt_config(self, config: Config, raw: RawData) -> Config:
        """Return `config` with the values that depend on the parsed data."""
        return config

    @abstractmethod
    def _convert_targets(self, y: Any) -> list[tuple[str, pa.Array]]:
        """Validate `y`, record how predictions are shaped like it, and return its columns."""

    @abstractmethod
    def _restore_targets(self) -> None:
        """Set the attributes of `_convert_targets` and `_adapt_config` from a run's model."""


_LOADERS_BY_TASK = {
    "classification": "DeepSplineClassifier.from_run",
    "regression": "DeepSplineRegressor.from_run",
}
