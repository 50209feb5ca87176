"""The `mlflow.app` plugin that `dsn ui` serves: MLflow's own application, with other defaults.

MLflow keeps the table's columns and the navigation mode in the browser's local storage. Only a
script of the same origin can write there, so the plugin adds one to the index page.
"""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from mlflow import MlflowClient
from mlflow.server import app as flask_app

from dsn_cli.tracking.runs_table import build_table_state

if TYPE_CHECKING:
    from fastapi import FastAPI

# A value that the user has chosen is kept. The keys are why MLflow's version is capped.
_DEFAULTS_SCRIPT = """
(experimentIds, tableState) => {
  const defaults = {
    "mlflow.workflowType_v1": "machine_learning",
    "mlflow.assistant.fab.autoOpenedOnFirstLoad_v1": true, // its panel would cover the metrics
  };
  for (const [key, value] of Object.entries(defaults)) {
    if (localStorage.getItem(key) === null) localStorage.setItem(key, JSON.stringify(value));
  }
  for (const id of experimentIds) {
    const key = `MLflowLocalStorage-1.1-ExperimentPage-["${id}"]-ReactComponentState`;
    const state = JSON.parse(localStorage.getItem(key)) ?? {};
    if (!state.selectedColumns?.some((column) => /^(metrics|params|tags)[.]/.test(column))) {
      localStorage.setItem(key, JSON.stringify({ ...state, ...tableState }));
    }
  }
}
"""


def create_app() -> FastAPI:
    """Return MLflow's ASGI application, with the index page replaced."""
    # The launcher imports this module too, and only its worker needs FastAPI.
    from mlflow.server.fastapi_app import create_fastapi_app

    flask_app.view_functions["serve"] = _render_index_page
    return create_fastapi_app(flask_app)


def _render_index_page() -> str:
    experiments = MlflowClient(os.environ["MLFLOW_BACKEND_STORE_URI"]).search_experiments()
    arguments = [[experiment.experiment_id for experiment in experiments], build_table_state()]
    script = f"<script>({_DEFAULTS_SCRIPT})(...{json.dumps(arguments)})</script>"
    page = Path(str(flask_app.static_folder), "index.html").read_text("utf-8")
    return page.replace("</head>", f"{script}</head>", 1)
