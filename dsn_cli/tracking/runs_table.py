"""The columns and the links of the runs table in MLflow's UI, without importing MLflow."""

from typing import Any

from dsn_cli.runs.extra_metrics import TRAIN_SECONDS_METRIC
from dsn_cli.tasks.scores import MAIN_SCORES

_SHARE_KEY = "dsn"
SHARED_VIEW_TAG = f"mlflow.sharedViewState.{_SHARE_KEY}"
# MLflow shows a selected metric once a listed run has logged it, so the list is the same for all
# experiments. The results come first, because a run's name already has its λ and μ.
_METRIC_COLUMNS = (
    *(score.get_key("val") for score in MAIN_SCORES),
    "knots/mean",
    "lipschitz/guaranteed",
    "lipschitz/upper",
    "lipschitz/theorem1",
    "hparam/lambda",
    "hparam/mu",
    TRAIN_SECONDS_METRIC,
)
_CHARACTER_WIDTH, _CELL_PADDING = 7, 28  # in pixels


def build_table_state() -> dict[str, Any]:
    """Return the state of the runs table, in the format of MLflow's shared and stored views."""
    widths = {
        f"metrics.`{key}`": _CELL_PADDING + _CHARACTER_WIDTH * len(key) for key in _METRIC_COLUMNS
    }
    widths["attributes.`Dataset`"] = 220
    return {
        "selectedColumns": list(widths),
        "columnOrder": list(widths),
        "columnWidths": widths,
        # Ordering by the equivalent start_time would collapse each sweep into one row. The sort
        # menu takes its label from the backticks.
        "orderByKey": "attributes.`created`",
        "orderByAsc": False,
    }


def format_table_fragment(experiment_id: str, is_shared_view: bool) -> str:
    """Return the URL fragment, including `#`, of an experiment's runs table.

    Args:
        is_shared_view: load the columns from the experiment's `SHARED_VIEW_TAG`. This works on any
            MLflow server, but only until the page is reloaded or left.
    """
    # Without `workflowType`, the UI opens on its GenAI page.
    fragment = f"#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    return f"{fragment}&viewStateShareKey={_SHARE_KEY}" if is_shared_view else fragment
