"""The columns that describe the rows: `data.group`, `data.time` and `data.weight`."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.messages import format_count
from dsn_cli.data.raw import NO_GROUP, RawData
from dsn_cli.data.row_keys import hash_bytes
from dsn_cli.data.tables.categories import LOW_CARDINALITY
from dsn_cli.data.tables.cells import read_text
from dsn_cli.data.tables.named_columns import read_group_column, read_numeric_column
from dsn_cli.data.tables.table import Table, get_name_key
from dsn_cli.errors import DsnError

_ID_SUFFIX = r"( ?(id|no\.?|nr\.?|num|number|code|key|#))"
# `mrn` is a medical record number; `subjid` and `usubjid` are CDISC's subject identifiers.
_STUDY_SUBJECT = r"patient|subject|participant|mrn|medical record|u?subjid"
_PERSON = (
    rf"{_STUDY_SUBJECT}|customer|client|user|person|member|student|employee"
    r"|policy ?holder|claimant|borrower"
)
_ENTITY_NAME = re.compile(
    rf"({_PERSON}){_ID_SUFFIX}?"
    r"|(account|household|policy|claim|loan|insured|device|session|order|case|record|item|product"
    rf"|store){_ID_SUFFIX}"
)
_IDENTIFIER_NAME = re.compile(r"(.* )?(id|identifier|uuid|guid)|id .*|.* key")
_STUDY_SUBJECT_NAME = re.compile(rf"({_STUDY_SUBJECT})(\b.*|{_ID_SUFFIX})")
_PERSON_NAME = re.compile(rf"({_PERSON})(\b.*|{_ID_SUFFIX})")
_MIN_PERSON_COUNT = 10  # clinical studies often have few participants
_MAX_WEIGHT_RATIO = 1e30  # weights are stored in float32


@dataclass(frozen=True)
class Roles:
    """The names of a table's group, time and weight columns."""

    group: str | None = None
    time: str | None = None
    weight: str | None = None

    def get_non_inputs(self) -> list[str]:
        """Return the names of the columns that their role excludes from the inputs."""
        return [name for name in (self.group, self.weight) if name is not None]


def find_roles(table: Table, targets: Collection[str], inputs: Collection[str] = ()) -> Roles:
    """Determine the group, time and weight columns, and append notes to `table.notes`.

    Args:
        table: The training table.
        targets: The names of the target columns.
        inputs: The columns that must stay inputs, besides `data.categorical` and `data.keep`.
    """
    options, names_by_role = table.options, {}
    input_names = {*inputs, *options.categorical, *options.keep}
    input_indices = {table.find_column(name) for name in input_names}
    target_indices = {table.find_column(name) for name in targets}
    for role in ("group", "time", "weight"):
        if (name := getattr(options, role)) is None or (role, name) == ("group", "auto"):
            continue
        index = table.select_columns([name], f"data.{role}")[0]
        if index in target_indices:
            raise DsnError(f"data.{role} names the target, {name!r}. Name another column.")
        if role != "time" and index in input_indices:
            raise DsnError(
                f"The data.{role} column {name!r} cannot be an input, but data.categorical, "
                f"data.keep or train.start_from makes it one. Remove data.{role} or that key."
            )
        names_by_role[role] = name
    roles = Roles(**names_by_role)
    if options.group == "auto":
        skipped_indices = (
            input_indices | target_indices | set(map(table.find_column, names_by_role.values()))
        )
        if (name := _detect_group(table, skipped_indices)) is not None and roles.time is not None:
            table.notes.append(
                f"The test rows are later rows, also of known values of {name!r}. To test on new "
                f"values only, set {options.format_option('group', name)}."
            )
        elif name is not None:
            table.add_warning(
                f"{name!r} is named like an identifier and its values repeat, so it is data.group. "
                "To use it as a category instead, "
                f"set {options.format_option('categorical', name)}."
            )
            roles = replace(roles, group=name)
    # When fine-tuning, the inputs are the parent's, which may include such a column.
    exclusion = " It is not an input." if options.start_from is None else ""
    for name, effect in (
        (roles.group, "Rows with the same {!r} share a split and a fold." + exclusion),
        (roles.time, "The splits follow {!r}: held-out rows are later than the training rows."),
        (roles.weight, "The loss and the scores are weighted by {!r}." + exclusion),
    ):
        if name is not None:
            table.notes.append(effect.format(name))
    return roles


def add_role_values(raw: RawData, table: Table, roles: Roles) -> RawData:
    """Return `raw`, which was read from `table`, with its groups, times and weights."""
    rows = slice(None) if raw.row_numbers is None else raw.row_numbers - 1
    if roles.group is not None:
        codes, labels = read_group_column(table, roles.group, "data.group")
        keys = np.append(hash_bytes(label.encode() for label in labels), NO_GROUP)
        raw = replace(raw, groups=keys[codes[rows]])  # an empty cell has the code −1
    if roles.time is not None:
        times = read_numeric_column(table, roles.time, "data.time", allows_dates=True)
        _check_values(table, roles.time, np.isnan(times), rows, "data.time needs a time")
        raw = replace(raw, times=times[rows])
    if roles.weight is not None:
        raw = replace(raw, weights=read_weights(table, roles.weight, rows))
    return raw


def read_weights(table: Table, name: str, rows: NDArray | slice) -> NDArray:
    """Return the weights of `rows`, or raise unless they are non-negative and not all 0."""
    weights = read_numeric_column(table, name, "data.weight", allows_dates=False)
    _check_values(table, name, ~(weights >= 0), rows, "data.weight needs a number of 0 or more")
    if not (max_weight := weights[rows].max()):
        raise DsnError(f"{table.path}: all weights in {name!r} are 0. Check data.weight.")
    return np.where(weights[rows] * _MAX_WEIGHT_RATIO < max_weight, 0, weights[rows])


def _check_values(
    table: Table, name: str, is_invalid: NDArray, rows: NDArray | slice, requirement: str
) -> None:
    invalid_rows = np.arange(len(is_invalid))[rows][is_invalid[rows]]
    if len(invalid_rows):
        column = table.select_columns([name], "The option")[0]
        location = table.describe_cell(invalid_rows[0], column)
        raise DsnError(
            f"{location}: {requirement} in each row, and lacks one in "
            f"{format_count(len(invalid_rows), 'row')}. Correct or remove those rows."
        )


def _detect_group(table: Table, skipped_indices: Collection[int | None]) -> str | None:
    """Return the identifier column of highest priority, or one that it is nested in.

    Study subjects precede other persons, which precede other entities, because a person's rows
    usually share the target. Within a kind, the column with the most repeating values is first.
    """
    candidates = []
    for index, name in enumerate(table.names):
        key = get_name_key(re.sub(r"(?<=[a-z])(?=[A-Z])|[-.](?=\w)", " ", name))
        if index in skipped_indices or not (
            _IDENTIFIER_NAME.fullmatch(key) or _ENTITY_NAME.fullmatch(key)
        ):
            continue
        try:
            text = read_text(table, [index])[index]
        except DsnError:  # such as a list column, which is an error only if it is an input
            continue
        repeat_count = int((text.is_filled & (np.bincount(text.codes) > 1)).sum())
        is_subject = bool(_STUDY_SUBJECT_NAME.fullmatch(key))
        min_count = _MIN_PERSON_COUNT if is_subject else LOW_CARDINALITY + 1
        is_measurement = text.match_pattern(r"[-+]?\d*[.,]\d*[1-9]\d*").mean() > 0.5
        if repeat_count >= min_count and not is_measurement:
            codes = np.where(text.is_filled[text.codes], text.codes, -1)
            priority = (is_subject, bool(_PERSON_NAME.fullmatch(key)), repeat_count)
            candidates.append((priority, name, codes))
    best_name, best_codes = None, None
    for _, name, codes in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        if best_codes is None or _is_nested(best_codes, codes):
            best_name, best_codes = name, codes
    return best_name


def _is_nested(inner_codes: NDArray, outer_codes: NDArray) -> bool:
    """Return whether each code of `inner_codes` occurs with one outer code. −1 is empty."""
    inner_codes, outer_codes = inner_codes[inner_codes >= 0], outer_codes[inner_codes >= 0]
    outer_by_inner = np.empty(inner_codes.max() + 1, outer_codes.dtype)
    outer_by_inner[inner_codes] = outer_codes
    return bool((outer_codes >= 0).all() and (outer_by_inner[inner_codes] == outer_codes).all())
