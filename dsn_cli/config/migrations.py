"""Migration of stored configs and model files to the current schema.

A run stores every resolved value, so a key is absent only if the run predates the key. The tables
in this module hold the values that reproduce the behavior of such runs. Add an entry for each new
key and never change an existing entry, so that a changed default never affects a stored run.
"""

from typing import Any

from dsn_cli.config import Config, get_fields, validate_config
from dsn_cli.config.section import flatten_dict
from dsn_cli.errors import DsnError

_SECTION_VALUES: dict[str, dict[str, Any]] = {
    "data": {
        "root": None, "val_fraction": 0.1, "test_fraction": 0.2, "folds": None, "fold": 0,
        "seed": None, "crop": 0, "flip": False, "rules": 1, "points": None, "noise": 0.0,
        "path": None, "test_path": None, "target": [], "task": "auto", "group": None, "time": None,
        "weight": None, "exclude": [], "categorical": [], "keep": [], "missing": [], "header": True,
        "date_order": None, "separator": None, "decimal": None, "encoding": "utf-8-sig",
        "image_size": None, "channels": None, "patch_size": 32, "patches": 4096,
    },
    "activation": {"max_knots": 8, "init": "abs", "negative_slope": 0.01},
    "reg": {"lambda": 1e-4, "mu": 0.0, "weight_norm": "l2"},
    "knots": {"rounds": 16, "tolerance": 0.003},
    "lipschitz": {
        "max": None, "norm": "l2", "units": "raw", "margin": 0.2, "temperature": 0.15,
        "saturation": 0.0, "radius": None,
    },
    "train": {
        "epochs": 50, "batch_size": 64, "fill_batches": False, "lr": 5e-3, "spline_lr_scale": 1.0,
        "optimizer": "adam", "schedule": "cosine", "warmup": 0.02, "weight_decay": 0.0,
        "loss": "auto", "limit_targets": False, "class_weights": None, "start_from": None,
        "finish": 0, "log_every": 1, "checkpoint_seconds": 5.0,
    },
    "tracking": {"experiment": "dsn", "max_neurons": 512, "plots": True},
    "search": {"trials": None, "aims": "score"},
}  # fmt: skip
_TOP_LEVEL_VALUES = {"recipe": "plain", "seed": 0, "device": "auto", "threads": None}
_MODEL_VALUES: dict[str, dict[str, Any]] = {
    "mlp": {
        "hidden": [128], "input_splines": False, "dropout": 0.0, "members": 1,
        "increasing": [], "decreasing": [], "sums_columns": False,
    },
    "cnn": {
        "hidden": [], "channels": [16, 32], "convs_per_stage": 1, "kernel_size": 3,
        "batch_norm": True, "pool": "max",
    },
    "resnet": {"hidden": [], "channels": [16, 32, 64], "depth": 20},
    "denoiser": {"blocks": 8, "filters": 32, "filter_size": 11, "averaged": None},
}  # fmt: skip


def restore_config(stored: Any) -> Config:
    """Validate the stored result of `Config.as_dict()`, of this release or an earlier one.

    Raises:
        DsnError: If it is invalid, or does not name its data, model and activation.
    """
    flat_values = dict(flatten_dict(stored)) if isinstance(stored, dict) else {}
    names = [flat_values.get(f"{group}.name") for group in ("data", "model", "activation")]
    if None in names:
        raise DsnError("The stored config lacks data.name, model.name or activation.name.")
    fields = get_fields(*names)
    values = _TOP_LEVEL_VALUES | stored | {"model": _complete_model(stored["model"])}
    for name, section in _SECTION_VALUES.items():
        if isinstance(explicit_values := stored.get(name, {}), dict):
            old_values = {key: value for key, value in section.items() if f"{name}.{key}" in fields}
            values[name] = old_values | explicit_values
    return validate_config(values)


def migrate_model_file(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a model file of any format in the current format."""
    if stored["format"] == 1:
        stored = _convert_model_format_1(stored)
    return stored | {
        "model": _complete_model(stored["model"]),
        "activation": _SECTION_VALUES["activation"] | stored["activation"],
    }


def _complete_model(model: dict[str, Any]) -> dict[str, Any]:
    return _MODEL_VALUES.get(str(model["name"]), {}) | model


def _convert_model_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1: one `architecture` schema for all models, no task, and one state dict."""
    model, interface = dict(stored["architecture"]), stored["interface"]
    activation = {key: model.pop(key) for key in ("max_knots", "init", "negative_slope")}
    activation["name"], model["name"] = model.pop("activation"), model.pop("model")
    if model["name"] == "mlp":
        del model["channels"]

    def select_state(module_name: str) -> dict[str, Any]:
        entries = ((*key.split(".", 1), value) for key, value in stored["state"].items())
        return {key: value for prefix, key, value in entries if prefix == module_name}

    task = "classification" if interface["classes"] else "regression"
    return {
        "model": model,
        "activation": activation,
        "interface": {**interface, "task": task},
        "scalings": [select_state("input_scaling"), select_state("output_scaling")],
        "body": select_state("body"),
    }
