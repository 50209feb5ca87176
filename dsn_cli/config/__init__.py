"""The typed, validated settings of a run, with their defaults and descriptions.

`Config(data={"name": "csv", "path": "a.csv"})` has the defaults of `dsn train data=csv`.
"""

import difflib
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from dsn_cli.config.data import DataConfig
from dsn_cli.config.lipschitz import LipschitzConfig
from dsn_cli.config.models import MODELS, ActivationConfig, BaseModelConfig, MlpConfig, ModelConfig
from dsn_cli.config.section import Index, Section, declare_key, flatten_dict, get_annotation
from dsn_cli.config.sources import TABLE_SOURCES, get_source, is_read_by
from dsn_cli.config.training import (
    KnotsConfig,
    RegConfig,
    SearchConfig,
    TrackingConfig,
    TrainConfig,
)
from dsn_cli.errors import DsnError

_TUNABLE_KEYS = (
    "reg.lambda",
    "train.epochs",
    "train.weight_decay",
    "model.dropout",
    "train.batch_size",
    "train.log_every",
)
_MAX_VALUE_CHARACTERS = 100


class Config(Section):
    """All settings of a run. A section is a dict or an instance, and may be partial or absent."""

    recipe: Literal["auto", "table", "plain"] = declare_key(
        "auto", "set of defaults: table, plain, or auto, which is table for tabular files"
    )
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelConfig = Field(default_factory=MlpConfig)
    activation: ActivationConfig = Field(default_factory=ActivationConfig)
    reg: RegConfig = Field(default_factory=RegConfig)
    knots: KnotsConfig = Field(default_factory=KnotsConfig)
    lipschitz: LipschitzConfig = Field(default_factory=LipschitzConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    tracking: TrackingConfig = Field(default_factory=TrackingConfig)
    search: SearchConfig = Field(default_factory=SearchConfig)
    seed: Index = declare_key(0, "seed of the initial weights, the batch order and the splits")
    device: str = declare_key(
        "auto", "auto, cpu, cuda, cuda:N or mps", pattern=r"^(auto|cpu|mps|cuda(:\d{1,2})?)$"
    )
    threads: Annotated[int, Field(ge=1, le=1024)] | None = declare_key(
        None, "CPU threads of a run; null derives them from the network and the sweep"
    )

    @model_validator(mode="before")
    @classmethod
    def _add_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: _copy_section(value) for key, value in values.items()}
        if not all(isinstance(values.setdefault(name, {}), dict) for name in _SECTIONS):
            return values  # pydantic then reports the invalid section
        for key, default in get_defaults(dict(flatten_dict(values)).get).items():
            section, _, name = key.rpartition(".")
            (values[section] if section else values).setdefault(name, default)
        if values["lipschitz"]["max"] is not None and values["train"]["start_from"] is None:
            model = MODELS.get(str(values["model"]["name"]), BaseModelConfig)
            values["model"] = model.adapt_to_constraint(values["model"])
        return values

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        self.model.check_data(self.data)
        self.model.check_training(self.activation, self.lipschitz, self.train)
        self.data.check_constraint(self.lipschitz)
        return self

    def as_dict(self) -> dict[str, Any]:
        """Return the keys that apply to the selected data, model and activation, as nested dicts.

        Runs store this form, and `migrations.restore_config` reads it.
        """
        return self.model_dump(by_alias=True, exclude_unset=True)

    def as_flat_dict(self) -> dict[str, Any]:
        """Return the values by dotted key, such as `{"reg.lambda": 0.001, …}`."""
        return dict(flatten_dict(self.as_dict()))

    def list_auto_keys(self) -> list[str]:
        """Return the tunable keys whose value is `auto`, which the run replaces by tuning."""
        values = self.as_flat_dict()
        return [key for key in _TUNABLE_KEYS if values.get(key) == "auto"]

    def replace_values(self, changes: dict[str, Any]) -> Config:
        """Return a validated copy with `changes`, by dotted key. Other keys keep their values.

        Raises:
            DsnError: If the result is invalid.
        """
        values = self.as_dict()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (values[section] if section else values)[name] = value
        return validate_config(values)


_SECTIONS: dict[str, Any] = {
    name: field.default_factory
    for name, field in Config.model_fields.items()
    if field.default_factory
}


def _copy_section(value: Any) -> Any:
    """Return a section's explicit values as a new dict, and any other value unchanged."""
    if isinstance(value, BaseModel):
        explicit_values = value.model_dump(by_alias=True, exclude_unset=True)
        return value.model_dump(include={"name"}) | explicit_values
    return dict(value) if isinstance(value, dict) else value


def _list_fields(model: type[BaseModelConfig]) -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, field in Config.get_fields().items():
        section = model if name == "model" else _SECTIONS.get(name)
        fields |= section.get_fields(f"{name}.") if section else {name: field}
    return fields


_FIELDS_BY_MODEL = {name: _list_fields(model) for name, model in MODELS.items()}
_ALL_FIELDS = {key: field for fields in _FIELDS_BY_MODEL.values() for key, field in fields.items()}
INTERNAL_KEYS = [key for key, field in _ALL_FIELDS.items() if get_annotation(field, "is_internal")]
KEYS = [key for key in _ALL_FIELDS if key not in INTERNAL_KEYS]
DEFAULT_CHOICES = {
    group: _SECTIONS[group].model_fields["name"].default
    for group in ("data", "model", "activation")
}


def get_fields(data: object, model: object, activation: object) -> dict[str, FieldInfo]:
    """Return the fields that apply to the choices with these names, by flat key."""
    fields = _FIELDS_BY_MODEL.get(str(model)) or _list_fields(BaseModelConfig)
    return {
        key: field
        for key, field in fields.items()
        if (not key.startswith("data.") or is_read_by(data, key.removeprefix("data.")))
        and (key != "activation.negative_slope" or activation == "leaky_relu")
    }


def get_defaults(get_value: Callable[[str], Any]) -> dict[str, Any]:
    """Return the default of each key that applies, by flat key.

    The model's defaults take precedence over the data's, and those over the recipe's.

    Args:
        get_value: Returns the explicit value of a flat key, or None. The defaults depend on the
            names of the data, the model and the activation, on `recipe` and on `train.finish`.
    """
    names = {group: get_value(f"{group}.name") or name for group, name in DEFAULT_CHOICES.items()}
    model = MODELS.get(str(names["model"]), BaseModelConfig)
    # L-BFGS refinement solves the paper's problem, which has no dropout and no weight decay.
    supports_table_recipe = model.is_fully_connected and not get_value("train.finish")
    recipe = get_value("recipe") or "auto"
    uses_table_recipe = recipe == "table" or (
        recipe == "auto" and supports_table_recipe and names["data"] in TABLE_SOURCES
    )
    defaults = {}
    for key, field in get_fields(**names).items():
        table_default = get_annotation(field, "table") if uses_table_recipe else None
        default = field.get_default(call_default_factory=True)
        defaults[key] = default if table_default is None else table_default
    defaults |= get_source(names["data"]).defaults
    if uses_table_recipe:
        defaults |= _adapt_table_defaults(get_value, defaults)
    defaults |= model.get_default_overrides(names["activation"])
    return defaults | {f"{group}.name": name for group, name in names.items()}


def _adapt_table_defaults(
    get_value: Callable[[str], Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    """Return the table recipe's defaults that depend on other keys."""
    changes: dict[str, Any] = {}
    if "model.members" in defaults and (
        get_value("train.finish")
        or get_value("activation.name") == "groupsort"
        or get_value("data.task") == "wasserstein"
        or get_value("model.hidden") == []
    ):
        changes["model.members"] = 1
    if "model.sums_columns" in defaults and get_value("model.hidden") == []:
        changes["model.sums_columns"] = True
    # Out-of-fold scores replace an ensemble's validation split, unless its rows are special.
    members = get_value("model.members") or (defaults | changes).get("model.members", 1)
    if members != 1 and get_value("data.time") is None and get_value("train.start_from") is None:
        changes["data.val_fraction"] = 0.0
    if get_value("lipschitz.max") is not None:  # its retraction expects elementwise steps
        changes |= {"train.optimizer": "adam", "train.lr": 0.02, "train.spline_lr_scale": 1.0}
    return changes


def format_unknown_key_message(key: str) -> str:
    """Return the error message for an unknown `key`, with the most similar key as a suggestion.

    A key is suggested only if its last component is similar. A common section name is not enough.
    """
    name = key.rpartition(".")[2]

    def is_close(candidate: str) -> bool:
        candidate_name = candidate.rpartition(".")[2]
        is_abbreviation = len(name) >= 3 and candidate_name.startswith(name)
        return is_abbreviation or bool(difflib.get_close_matches(name, [candidate_name], 1, 0.75))

    close_matches = difflib.get_close_matches(key, list(filter(is_close, KEYS)), 1, 0)
    hint = f"Did you mean {close_matches[0]}? " if close_matches else ""
    return f"Unknown key {abbreviate_value(key)}. {hint}`dsn train --help` lists the keys."


def abbreviate_value(value: object) -> str:
    """Return `value` as a string, truncated for use in an error message."""
    text = str(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}…"


def validate_config(values: Any) -> Config:
    """Return a `Config` with the current defaults, or raise a DsnError with a line per bad key."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        details = [
            detail for detail in error.errors() if detail["loc"][-1:] != ("literal['auto']",)
        ]
        messages = dict.fromkeys(map(_format_validation_error, details))
        raise DsnError("\n".join(messages)) from None


def _format_validation_error(detail: Any) -> str:
    key_components = [component for component in detail["loc"] if not isinstance(component, int)]
    model = (
        key_components.pop(1) if key_components[:1] == ["model"] and key_components[1:] else None
    )
    key, value = ".".join(key_components[:2]), abbreviate_value(detail["input"])
    if detail["type"] == "extra_forbidden" and key in KEYS:
        return f"{key} does not apply to model={model}. Remove it, or choose another model."
    if detail["type"] == "extra_forbidden":
        return format_unknown_key_message(key)
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}.".removeprefix(": ")
    if detail["type"] == "union_tag_invalid":
        return f"Unknown model {detail['ctx']['tag']!r}. Choose from {', '.join(MODELS)}."
    if detail["type"] == "string_pattern_mismatch":
        return f"{key}={value} is not a device. Use auto, cpu, cuda, cuda:N or mps."
    hint = f" Write it as '{key}=[64,32]'." if detail["type"] == "list_type" else ""
    return f"{key}={value}: {detail['msg'].replace('Input', 'it')}.{hint}"
