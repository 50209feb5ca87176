"""Infers the categories or classes of a text column, and encodes its cells as their indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.messages import format_names
from dsn_cli.data.raw import EMPTY_CODE, UNKNOWN_CODE
from dsn_cli.data.tables.cells import EMPTY_MARKERS, NUMBER, TextColumn
from dsn_cli.errors import DsnError

MAX_CATEGORIES = 1000
LOW_CARDINALITY = 20  # the maximum number of distinct values that counts as few
# Matches $5, 12%, (0.5) and 3.5 kg.
_NUMBER_WITH_UNIT = rf"[-+(]?[\pS'\x22]*\pZ?{NUMBER}\pZ?[\pL\pS%/²³)\-\x22]{{0,5}}"
_CODE = r"[A-Z][^a-z]*\d[^a-z]*"  # KX/40000
_TIMESTAMP = re.compile(r"^(\d{4}-\d\d-\d\d)[ t](?:00:00:00|(\S{8}))(\.0+)?$")
_BOOLEANS = {"false": 0, "0": 0, "true": 1, "1": 1}
_MIN_ROWS_PER_CODE = 3


def is_identifier(text: TextColumn) -> bool:
    """Return whether the values are too distinct to be categories.

    They are if each row has a unique value, or if there are over `LOW_CARDINALITY` values with
    fewer than two filled rows per value.
    """
    distinct_count, filled_count = text.is_filled.sum(), text.is_filled[text.codes].sum()
    max_category_count = max(filled_count / 2, LOW_CARDINALITY)
    return distinct_count == len(text.codes) or distinct_count > max_category_count


def check_not_malformed_numbers(text: TextColumn, extra_remedy: str) -> None:
    """Raise if a text column looks like numbers with invalid cells or with units.

    Such a column becomes categories only on request, unless its values are codes or booleans.

    Args:
        text: The column.
        extra_remedy: A clause to append to the remedy in the error message.
    """
    is_number, unit_count = text.match_pattern(NUMBER), text.match_pattern(_NUMBER_WITH_UNIT).sum()
    is_word, row_counts = text.is_filled & ~is_number, np.bincount(text.codes)
    if text.table.rules.detects_codes and is_word.any():
        # A repeated word such as 50plus is a category; one in a single row is likely an error.
        max_count = min(LOW_CARDINALITY, row_counts[text.is_filled].sum() / _MIN_ROWS_PER_CODE)
        is_repeated = text.is_filled.sum() <= max_count and row_counts[is_word].min() > 1
        if is_repeated or parse_booleans(text) is not None:
            return
    is_coded = text.match_pattern(_CODE).sum() > max(2, is_word.sum() / 2, is_number.sum() / 10)
    if is_coded and (text.match_pattern(r"\d+") == is_number).all():
        return
    has_mostly_numbers = (
        row_counts[is_number].sum() >= row_counts[is_word].sum() or is_number.sum() > is_word.sum()
    )
    has_units = unit_count > 0.9 * is_word.sum() and (
        unit_count > LOW_CARDINALITY / 2 or is_identifier(text)
    )
    if has_mostly_numbers or has_units:
        raise text.create_non_numeric_error(extra_remedy)


def parse_booleans(text: TextColumn) -> NDArray | None:
    """Return 0, 1 or NaN for each distinct cell, or None unless all filled cells are booleans."""
    if text.has_value.sum() > LOW_CARDINALITY:
        return None
    values = np.array(
        [_BOOLEANS.get(_get_spelling_key(cell), np.nan) for cell in text.cells.to_pylist()]
    )
    return None if np.isnan(values[text.has_value]).any() else values


def is_boolean_pair(names: Sequence[str]) -> bool:
    """Return whether `names` are a spelling of false followed by a spelling of true."""
    return [_get_boolean_key(name) for name in names] == ["0", "1"]


def _are_booleans(names: Sequence[str]) -> bool:
    return all(_get_spelling_key(name) in _BOOLEANS for name in names)


def _get_boolean_key(name: str) -> str:
    """Return a key that is the same for True, TRUE and 1."""
    key = _get_spelling_key(name)
    return str(_BOOLEANS.get(key, key))


def _get_unpadded_key(name: str) -> str:
    """Return a key that is the same for 007 and 7, since many formats store codes as integers."""
    return re.sub(r"^0+(?=\d+$)", "", _get_spelling_key(name))


def normalize_label(cell: str) -> str:
    """Return an integer that was saved as a float, such as 1.0 or 1.0e+00, without its fraction.

    Other cells are unchanged. So is 1.000, in which the point could be a thousands separator.
    """
    if not re.fullmatch(r"-?\d{1,15}[.,](0|00|0000+|\d+e\+\d\d)", cell):
        return cell
    number = float(cell.replace(",", "."))
    return str(int(number)) if number.is_integer() else cell


def _get_spelling_key(name: str) -> str:
    """Return one key for "New York" and "NEW  YORK.", 1 and 1.0, or a date and its midnight."""
    name = " ".join(unicodedata.normalize("NFKC", normalize_label(name)).casefold().split())
    return _TIMESTAMP.sub(r"\1\2", name.removesuffix("."))


def _get_sort_key(name: str) -> tuple[float, str]:
    is_number = re.fullmatch(r"[-+]?\d+([.,]\d+)?", name)
    return float(name.replace(",", ".")) if is_number else np.inf, name


def infer_categories(
    text: TextColumn, is_categorical: bool, drops_rare: bool, remedy: str
) -> list[str]:
    """Return the category names of a column, sorted with numbers first, and add table notes.

    Args:
        text: The column.
        is_categorical: Whether the column is declared categorical, so its cells are names as
            written and only "" is empty.
        drops_rare: Whether to omit names that occur in a single row, if there are over
            `LOW_CARDINALITY` names.
        remedy: The last sentence of the error message.

    Raises:
        DsnError: If there are over `MAX_CATEGORIES` names.
    """
    table, row_counts = text.table, Counter[str]()
    get_label = (
        str if is_categorical and table.rules.keeps_categorical_spelling else normalize_label
    )
    for cell, count in zip(text.cells.to_pylist(), np.bincount(text.codes), strict=True):
        row_counts[get_label(cell)] += int(count)
    # Among two-letter codes such as EU and AS, NA is a name and not an empty cell.
    has_region_codes = sum(bool(re.fullmatch("[A-Z]{2}", name)) for name in row_counts) > 2
    empty_markers = {""} if is_categorical else set(EMPTY_MARKERS)
    if has_region_codes:
        empty_markers.discard("NA")
    names = sorted(row_counts.keys() - empty_markers, key=_get_sort_key)
    if table.rules.matches_equal_values and not is_categorical and _are_booleans(names):
        names = sorted(
            {_get_boolean_key(name): name for name in names}.values(), key=_get_boolean_key
        )
    # Among many categories, an input that is 1 in a single row can only learn that row's noise.
    rare_names = [name for name in names if row_counts[name] == 1]
    if drops_rare and rare_names and len(names) > LOW_CARDINALITY:
        table.notes.append(
            f"Treated as unknown, as they occur in a single row of {text.name!r}: "
            f"{format_names(rare_names, 3)}."
        )
        names = [name for name in names if row_counts[name] > 1]
    if len(names) > MAX_CATEGORIES:
        raise DsnError(
            f"{table.path}, column {text.name!r} has {len(names):,} distinct values, and the "
            f"limit for categories is {MAX_CATEGORIES:,}. {remedy}"
        )
    key_counts = Counter(map(_get_spelling_key, names))
    if near_duplicates := [name for name in names if key_counts[_get_spelling_key(name)] > 1]:
        table.notes.append(
            f"Similar spellings in {text.name!r} remain separate categories: "
            f"{format_names(near_duplicates)}."
        )
    return names


def encode_categories(text: TextColumn, categories: Sequence[str]) -> NDArray:
    """Return each row's int32 index into `categories`, or `EMPTY_CODE` or `UNKNOWN_CODE`.

    A cell without an exact match gets the category with the same normalized spelling, provided that
    there is only one.
    """
    index_by_name = dict.fromkeys((*EMPTY_MARKERS, "?"), EMPTY_CODE)
    index_by_name |= {name: index for index, name in enumerate(categories)}
    index_by_key: dict[str, int] = {}
    get_key = _get_spelling_key
    if text.table.rules.matches_equal_values:
        get_key = _get_boolean_key if _are_booleans(categories) else _get_unpadded_key
    for index, key in enumerate(map(get_key, categories)):
        index_by_key[key] = UNKNOWN_CODE if key in index_by_key else index
    names = (
        cell if cell in index_by_name else normalize_label(cell) for cell in text.cells.to_pylist()
    )
    codes = [
        index_by_name[name]
        if name in index_by_name
        else index_by_key.get(get_key(name), UNKNOWN_CODE)
        for name in names
    ]
    return np.array(codes, np.int32)[text.codes]
