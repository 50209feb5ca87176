"""The code of a logged MLflow model. `bundle` copies it and its imports, so it needs no dsn.

MLflow's ONNX flavor would select a DataFrame's columns by position, and flatten the outputs.
"""

import json
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
from mlflow.exceptions import MlflowException
from numpy.typing import NDArray

from dsn_cli.data.tables.frames import decode_labels, read_model_inputs
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import TableSchema
from dsn_cli.tasks.prediction_columns import build_probability_columns, build_value_columns

_BLOCK_ROWS = 2048


class SplineNetwork:
    """An ONNX export, with the encoding and the outputs that its metadata describe."""

    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path)
        self.interface = json.loads(self.session.get_modelmeta().custom_metadata_map["dsn.json"])
        self._schema = TableSchema.from_dict(self.interface["encoding"])
        is_double = self.session.get_inputs()[0].type == "tensor(double)"
        self._dtype = np.float64 if is_double else np.float32

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame | NDArray:
        """Return the columns of `dsn predict` for a table; the outputs for encoded inputs."""
        if not self._schema.columns:
            return self._compute_outputs(self._convert_array(model_input))
        try:
            return self._predict_table(model_input)
        except DsnError as error:  # the server replaces the message of any other exception
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _predict_table(self, model_input: Any) -> pd.DataFrame | NDArray:
        inputs, is_source_table = read_model_inputs(self._schema, model_input)
        inputs = np.where(np.isnan(inputs), self.interface["fill_values"], inputs)
        blocks = np.split(inputs, range(_BLOCK_ROWS, len(inputs), _BLOCK_ROWS))
        outputs = np.concatenate([self._compute_outputs(block) for block in blocks])
        if not is_source_table:
            return outputs
        if not (is_finite := np.isfinite(outputs).all(1)).all():
            raise DsnError(
                f"The outputs of row {is_finite.argmin() + 1} overflow. Check its values."
            )
        index = model_input.index if isinstance(model_input, pd.DataFrame) else None
        return pd.DataFrame(self._build_columns(outputs), index)

    def get_raw_model(self) -> onnxruntime.InferenceSession:
        """Return the ONNX session, for the method of MLflow's wrapper that has this name."""
        return self.session

    def _convert_array(self, model_input: Any) -> NDArray:
        """Return images, or the features of built-in data, with shape (batch, *input_shape)."""
        names, shape = list(getattr(model_input, "columns", [])), self.interface["input_shape"]
        if self.interface["features"] and any(isinstance(name, str) for name in names):
            model_input = model_input[self.interface["features"]]
        inputs = np.asarray(model_input)
        return inputs if inputs.ndim == 1 + len(shape) else inputs.reshape(len(inputs), *shape)

    def _compute_outputs(self, inputs: NDArray) -> NDArray:
        return self.session.run(None, {"input": inputs.astype(self._dtype, copy=False)})[0]

    def _build_columns(self, outputs: NDArray) -> dict[str, NDArray]:
        if self.interface["task"] == "wasserstein":
            return {"critic": outputs[:, 0]}
        if not (classes := self.interface["classes"]):
            return build_value_columns("prediction", outputs, self.interface["targets"])
        probabilities = build_probability_columns(outputs, classes, self.interface["logit_scales"])
        return {"prediction": decode_labels(classes)[outputs.argmax(1)], **probabilities}


def _load_pyfunc(path: str) -> SplineNetwork:
    """The entry point that MLflow calls, with the path of the ONNX file."""
    return SplineNetwork(path)
