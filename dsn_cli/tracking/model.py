"""Logs a run's network as an MLflow model, which onnxruntime serves without dsn or torch."""

import tempfile
from importlib.metadata import version
from pathlib import Path

from dsn_cli.runs.directory import RunDirectory
from dsn_cli.tracking.bundle import write_bundle
from dsn_cli.tracking.client import connect_to_store
from dsn_cli.tracking.sync import sync_and_get_run_id

_REQUIREMENTS = ("mlflow", "numpy", "onnxruntime", "pandas", "pyarrow", "pydantic")
_LOADER_MODULE = "tracking.model_loader"


def log_model(uri: str, run: RunDirectory, onnx_content: bytes) -> str:
    """Sync `run` to the store `uri`, log the ONNX model in it, and return the model's URI."""
    from mlflow import pyfunc
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import Model

    run_id = sync_and_get_run_id(uri, run)
    with tempfile.TemporaryDirectory() as temporary_directory, connect_to_store(uri) as client:
        package_directory = write_bundle(_LOADER_MODULE, Path(temporary_directory))
        onnx_path = Path(temporary_directory, "network.onnx")
        onnx_path.write_bytes(onnx_content)
        model_directory = str(Path(temporary_directory, "model"))
        experiment_id = client.get_run(run_id).info.experiment_id
        model_id = client.create_logged_model(experiment_id, "model", run_id).model_id
        # A signature would reject encoded inputs, and an integer column with empty cells.
        pyfunc.save_model(
            model_directory,
            loader_module=f"{package_directory.name}.{_LOADER_MODULE}",
            code_paths=[str(package_directory)],
            data_path=str(onnx_path),
            mlflow_model=Model(run_id=run_id, model_id=model_id),
            pip_requirements=[f"{name}=={version(name)}" for name in _REQUIREMENTS],
        )
        client.log_model_artifacts(model_id, model_directory)
        client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
        client.finalize_logged_model(model_id, "READY")
    return f"models:/{model_id}"
