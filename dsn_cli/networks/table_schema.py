"""The mapping from a table's columns to a network's inputs, which is stored with the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from dsn_cli.errors import DsnError

FORMAT = 3


@dataclass(frozen=True)
class Column:
    """One source column: how its cells are parsed, and which inputs it feeds.

    Its inputs are consecutive: the value (or one 0/1 input for each category), the date parts, and
    the indicator. In an empty cell the indicator is 1 and the other inputs are NaN. In a cell with
    an unknown category, all are NaN. A NaN input is replaced by its scaling offset.

    Attributes:
        name: The column's header.
        kind: A `date` is in days since 1970-01-01 UTC. A `time` of day and a `duration` are in
            seconds.
        unit: The currency or percent sign of a `number`. It is "h:mm" for a `time` column that
            exceeds 24:00, whose fields could equally be minutes and seconds.
        categories: The names of a `category` column, in the order of their inputs. With none,
            as for an identifier that is often empty, the indicator is its only input.
        date_order: "dmy" or "mdy", if the training dates determined it.
        year_pivot: The first of the 100 years that a two-digit year can denote.
        inferred_years: The first and last training year, if all had two digits.
        has_time_zone: True if training timestamps had nonzero UTC offsets, False if they named no
            zone, and None if either form is accepted.
        date_parts: Any of "hour" (0 to 23), "weekday" (0 is Monday) and "month" (1 to 12), in UTC.
        has_indicator: Whether the column had empty cells in training.
        first_input: The index of its first input. `TableSchema` assigns it.
    """

    name: str
    kind: Literal["number", "category", "date", "time", "duration"] = "number"
    unit: str | None = None
    categories: list[str] = field(default_factory=list)
    date_order: str | None = None
    year_pivot: int | None = None
    inferred_years: list[int] | None = None
    has_time_zone: bool | None = None
    date_parts: list[str] = field(default_factory=list)
    has_indicator: bool = False
    first_input: int = 0

    @property
    def value_count(self) -> int:
        """The number of inputs that hold the value itself."""
        return len(self.categories) if self.kind == "category" else 1

    @property
    def value_inputs(self) -> slice:
        """The indices of the inputs that hold the value itself."""
        return slice(self.first_input, self.first_input + self.value_count)

    @property
    def inputs(self) -> slice:
        """The indices of all of its inputs."""
        stop = self.value_inputs.stop + len(self.date_parts) + self.has_indicator
        return slice(self.first_input, stop)

    def get_input_names(self) -> list[str]:
        """Return a name for each input, such as `city=Paris`, `day (hour)` or `age (empty)`."""
        values = [f"{self.name}={category}" for category in self.categories]
        suffixes = [*self.date_parts, "empty"] if self.has_indicator else self.date_parts
        derived = [f"{self.name} ({suffix})" for suffix in suffixes]
        return (values if self.kind == "category" else [self.name]) + derived

    def get_numeric_mask(self) -> list[bool]:
        """Return whether each input is a number, as opposed to a 0/1 input."""
        values = [self.kind != "category"] * self.value_count
        return values + [True] * len(self.date_parts) + [False] * self.has_indicator

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that apply to this column, as JSON values."""
        return {key: value for key, value in vars(self).items() if value not in (None, [])}


@dataclass
class TableSchema:
    """The typed form of `Interface.encoding`.

    Attributes:
        columns: The input columns, in the order of the inputs.
        targets: The regression targets that have a unit, or are times or durations.
        missing: Additional spellings of an empty cell.
        unnamed: The number of columns if the training file had no header, and otherwise 0.
        array: The name of the NPZ array that is the entire input, instead of columns.
        rules: The version of the parsing rules (`data.rules`) that the model was trained with.
    """

    columns: list[Column]
    targets: list[Column] = field(default_factory=list)
    missing: Sequence[str] = ()
    unnamed: int = 0
    array: str | None = None
    rules: int = 3

    def __post_init__(self) -> None:
        columns, self.columns = self.columns, []
        for column in columns:
            first_input = self.columns[-1].inputs.stop if self.columns else 0
            self.columns.append(replace(column, first_input=first_input))

    def get_input_names(self) -> list[str]:
        """Return a name for each of the network's inputs."""
        return [name for column in self.columns for name in column.get_input_names()]

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which holds only JSON values."""
        return vars(self) | {
            "format": FORMAT,
            "columns": [column.to_dict() for column in self.columns],
            "targets": [column.to_dict() for column in self.targets],
            "missing": list(self.missing),
        }

    @classmethod
    def from_dict(cls, encoding: dict[str, Any], features: Sequence[str] | None = None) -> Self:
        """Load an encoding of any format.

        Args:
            encoding: The stored form. It is empty for built-in data sets.
            features: The names of the inputs, which are numeric columns if `encoding` is empty.
        """
        if not encoding:
            return cls([Column(name) for name in features or ()])
        if (version := encoding.get("format", 1)) > FORMAT:
            raise DsnError("The model's encoding is from a newer dsn. Upgrade dsn.")
        fields = _migrate_encoding(encoding) if version < 3 else dict(encoding)
        fields.pop("format", None)
        for key in ("columns", "targets"):
            fields[key] = [Column(**record) for record in fields[key]]
        return cls(**fields)


def _migrate_encoding(encoding: dict[str, Any]) -> dict[str, Any]:
    """Convert formats 1 and 2, which map names to categories and, in `times`, to date orders."""
    fields, records = dict(encoding), []
    date_orders = fields.pop("times", {})
    for name, categories in encoding["columns"].items():
        kind = "number" if categories is None else "category"
        if name in date_orders:
            kind = "date"
        details = {"categories": categories or [], "date_order": date_orders.get(name)}
        records.append({"name": name, "kind": kind, **details})
    return fields | {"columns": records, "targets": [], "rules": 2}
