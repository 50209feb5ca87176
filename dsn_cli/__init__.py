"""Deep spline networks: learned piecewise-linear activations under the BV² penalty."""

from importlib import import_module
from typing import Any

from dsn_cli.pickle_aliases import register_pickle_aliases

# Public names are imported lazily, so that `dsn --help` does not import torch.
_MODULE_BY_NAME = {
    "Centring": "splines.fixed",
    "DeepSplineClassifier": "estimators.classifier",
    "DeepSplineRegressor": "estimators.regressor",
    "DsnWarning": "errors",
    "KnotMover": "optim.knots.moves",
    "Shrinkage": "splines.shrinkage.block",
    "Spline": "splines.module",
    "SplineOptimizer": "optim.optimizer",
    "hold_lipschitz": "lipschitz.constraints.constraint",
    "lipschitz_bounds": "lipschitz.bounds.analysis",
    "load": "runs.directory",
    "load_curves": "reporting.results",
    "load_knot_counts": "reporting.results",
    "load_results": "reporting.results",
    "paper_form": "graph.paper_form",
    "penalty": "optim.loss_term",
    "to_splines": "graph.convert",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


register_pickle_aliases(__getattr__)
