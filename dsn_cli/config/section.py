"""The base class of config sections, and functions that declare their keys."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Never

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo


def _wrap_in_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


if TYPE_CHECKING:
    Auto = Never  # `training.pilot` replaces it with a number before any arithmetic
else:
    Auto = Literal["auto"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
# One name or a list of them.
Names = Annotated[list[Text], BeforeValidator(_wrap_in_list)]
# Integers that determine no allocation, and only have to fit in int64.
Count = Annotated[int, Field(ge=1, lt=2**63)]
Index = Annotated[int, Field(ge=0, lt=2**63)]


def declare_key(default: Any, description: str, *, table: Any = None, **options: Any) -> Any:
    """Declare a key that users can set.

    Args:
        default: The default value, unless the recipe, the data or the model overrides it.
        description: The key's text in `dsn train --help`.
        table: The default under the table recipe, if it differs.
        **options: Additional arguments of `pydantic.Field`.
    """
    return Field(default, description=description, json_schema_extra={"table": table}, **options)


def declare_internal_key(default: Any) -> Any:
    """Declare a key that only selects the behavior of stored runs. New runs cannot set it."""
    return Field(default, json_schema_extra={"is_internal": True})


def get_annotation(field: FieldInfo, name: str) -> Any:
    """Return the field's annotation `name` (`table` or `is_internal`), or None if it is unset."""
    extra = field.json_schema_extra
    return extra.get(name) if isinstance(extra, dict) else None


class Section(BaseModel):
    """A group of keys with the current defaults. `migrations` supplies those of stored runs."""

    # Deferring the validators keeps `dsn train --help` fast.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def get_fields(cls, prefix: str = "") -> dict[str, FieldInfo]:
        """Return the fields by their user-facing names, each prefixed with `prefix`."""
        return {prefix + (field.alias or name): field for name, field in cls.model_fields.items()}


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) pairs: `("reg.lambda", 0.001)` for `{"reg": {"lambda": 0.001}}`."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_dict(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
