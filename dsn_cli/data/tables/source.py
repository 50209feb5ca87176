"""Converts the user's table to a data set, and records each inference in a note."""

import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.messages import format_count, format_names
from dsn_cli.data.raw import RawData
from dsn_cli.data.tables import categories
from dsn_cli.data.tables.cells import detect_decimal_mark, read_numbers, read_text
from dsn_cli.data.tables.encoding import encode_inputs
from dsn_cli.data.tables.input_columns import InputInference
from dsn_cli.data.tables.quantities import detect_quantity, parse_quantities
from dsn_cli.data.tables.roles import add_role_values, find_roles
from dsn_cli.data.tables.table import Table
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import Column, TableSchema

_SAVED_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")


class TrainingTable:
    """Infers the task and the `TableSchema` of a table, and encodes its rows.

    Attributes:
        target_indices: The indices of the `data.target` columns.
        categorical_indices: The indices of the `data.categorical` columns.
        keep_indices: The indices of the `data.keep` columns.
        feature_indices: The indices of the candidate input columns.
        roles: The group, time and weight columns.
        target_columns: The schemas of the regression targets that are parsed from text.
    """

    def __init__(self, table: Table) -> None:
        if not (options := table.options).target:
            raise DsnError(
                f"Name the column to predict: data.target=COLUMN. {table.describe_columns()}"
            )
        self.table, self.task = table, options.task
        self.target_indices = table.select_columns(options.target, "data.target")
        self.categorical_indices = table.select_columns(options.categorical, "data.categorical")
        self.keep_indices = table.select_columns(options.keep, "data.keep")
        excluded = table.select_columns(options.exclude, "data.exclude")
        if excluded_targets := set(excluded) & set(self.target_indices):
            raise DsnError(
                f"{table.names[min(excluded_targets)]!r} is the target. "
                "Remove it from data.exclude."
            )
        self.roles = find_roles(table, [table.names[column] for column in self.target_indices])
        excluded += table.select_columns(self.roles.get_non_inputs(), "The option")
        candidates = sorted(set(range(len(table.names))) - {*self.target_indices, *excluded})
        self.feature_indices = [
            column for column in candidates if not _SAVED_INDEX.fullmatch(table.names[column])
        ]
        if unnamed_indices := sorted(set(candidates) - set(self.feature_indices)):
            positions = ", ".join(str(column + 1) for column in unnamed_indices[:12])
            table.add_warning(f"Excluded as unnamed, like a saved index: column {positions}.")
        name_counts = Counter(
            table.names[column] for column in self.target_indices + self.feature_indices
        )
        name, max_count = name_counts.most_common(1)[0]
        if max_count > 1:
            raise DsnError(f"{table.path} has {max_count} columns named {name!r}. Rename them.")
        if len(self.target_indices) > 1 and self.task == "classification":
            raise DsnError("Classification takes one target. Name one column in data.target.")
        self.target_columns: list[Column] = []

    def read(self) -> RawData:
        """Parse and encode the rows that have a target.

        Raises:
            DsnError: If a cell is invalid or ambiguous, an input is the target recoded, or there
                are no usable targets or inputs.
        """
        table = self.table
        used_columns = self.feature_indices + self.target_indices
        options = self.table.options
        table.decimal = detect_decimal_mark(table, used_columns)
        if table.decimal == "," and not options.decimal:
            table.notes.append("The decimal mark is a comma.")
        self._read_columns(used_columns)
        task = self._infer_task()
        target_index = self.target_indices[0]
        numeric_labels = self.numbers.pop(target_index, None) if task == "classification" else None
        read_columns = self.numbers.keys() | self.texts.keys()
        unread_columns = [column for column in used_columns if column not in read_columns]
        self.texts |= read_text(table, unread_columns)
        classes = None
        if task == "classification":
            classes, targets = self._encode_classes(is_numeric=numeric_labels is not None)
            has_target = targets >= 0
        else:
            targets = self._stack_target_values()
            has_target = ~np.isnan(targets).any(1)
        if not has_target.any():
            raise DsnError(f"No row of {table.path} has a target. Check data.target.")
        if excluded_count := int((~has_target).sum()):
            table.add_warning(
                f"Excluded for an empty target: {format_count(excluded_count, 'row')}."
            )
        targets = targets[has_target]
        columns, values = InputInference(
            table=table,
            feature_indices=self.feature_indices,
            categorical_indices=self.categorical_indices,
            keep_indices=self.keep_indices,
            code_indices=self.code_indices,
            numbers=self.numbers,
            texts=self.texts,
            targets=targets,
            has_target=has_target,
        ).infer_columns()
        headerless_width = len(table.names) if options.header is False and table.separator else 0
        # Prediction has always parsed by version 2 or later.
        schema = TableSchema(
            columns,
            self.target_columns,
            options.missing,
            headerless_width,
            rules=max(options.rules, 2),
        )
        inputs = encode_inputs(schema, table, values, has_target)
        target_names = [table.names[column] for column in self.target_indices]
        task_suffix = " (inferred; data.task sets it)" if self.task == "auto" else ""
        class_suffix = f", {len(classes)} classes: {format_names(classes)}" if classes else ""
        raw = RawData(
            inputs,
            targets,
            classes,
            schema.get_input_names(),
            target_names,
            task=task,
            encoding=schema.to_dict(),
            task_description=f"{task}{task_suffix} of {format_names(target_names)}{class_suffix}",
            notes=list(dict.fromkeys(table.notes)),
            row_numbers=None if has_target.all() else np.flatnonzero(has_target) + 1,
        )
        return add_role_values(raw, table, self.roles)

    def _read_columns(self, columns: list[int]) -> None:
        """Set `numbers`, the categorical `code_indices`, and `texts` for non-numeric targets."""
        table, zero_padded = self.table, set[int]()
        is_regression = self.task == "regression" or len(self.target_indices) > 1
        numeric_columns = set(self.keep_indices)
        if is_regression:
            numeric_columns.update(self.target_indices)
        self.code_indices = table.declared_categories - numeric_columns
        columns = [
            column
            for column in columns
            if column not in self.categorical_indices and column not in self.code_indices
        ]
        self.numbers = read_numbers(table, columns, zero_padded)
        for column in (zero_padded & self.numbers.keys()) - numeric_columns:
            if table.rules.detects_codes and _are_repeated_integers(self.numbers[column]):
                self.code_indices.add(column)
                del self.numbers[column]
        self.texts = read_text(
            table, [column for column in self.target_indices if column not in self.numbers]
        )
        for column, text in self.texts.items():
            if column not in columns:
                continue
            column_schema = None
            if is_regression or (
                self.task == "auto" and text.is_filled.sum() > categories.LOW_CARDINALITY
            ):
                column_schema = detect_quantity(text)
            if is_regression and categories.parse_booleans(text) is not None:
                column_schema = Column(text.name)
            if column_schema is not None:
                self.target_columns.append(column_schema)
                self.numbers[column] = parse_quantities(text, column_schema)

    def _infer_task(self) -> str:
        """Return `data.task`. For `auto`, text or a few repeated integers mean classification."""
        if self.task != "auto":
            return self.task
        if len(self.target_indices) > 1 or self.target_columns:
            return "regression"
        if (numbers := self.numbers.get(self.target_indices[0])) is None:
            return "classification"
        filled_values = numbers[~np.isnan(numbers)]
        values = np.unique(filled_values)
        has_few_values = 0 < len(values) <= min(categories.LOW_CARDINALITY, len(filled_values) / 2)
        return "classification" if has_few_values and not (values % 1).any() else "regression"

    def _encode_classes(self, is_numeric: bool) -> tuple[list[str], NDArray]:
        """Return the classes and each row's code. `is_numeric`: whether all labels are numbers."""
        text = self.texts[self.target_indices[0]]
        is_categorical = self.target_indices[0] in self.categorical_indices
        subject, remedy = f"The target {text.name!r}", "Choose another data.target"
        is_code = self.target_indices[0] in self.code_indices
        if self.task == "auto" and not (is_categorical or is_code or is_numeric):
            classification_hint = "if the cells are class names, set data.task=classification"
            categories.check_not_malformed_numbers(text, f"; {classification_hint}")
            if categories.is_identifier(text):
                raise DsnError(
                    f"{subject} has a new value in most rows. {remedy} or, {classification_hint}."
                )
        classes = categories.infer_categories(
            text, is_categorical, False, f"{remedy} or data.task."
        )
        if is_numeric and "?" in classes:
            classes.remove("?")
        if len(classes) < 2:
            raise DsnError(f"{subject} is always {format_names(classes) or 'empty'}. {remedy}.")
        empty_cells = set(text.cells.filter(~text.is_filled).tolist())
        if empty_markers := format_names(sorted(empty_cells - {"", *classes})):
            option = self.table.options.format_option("categorical", text.name)
            self.table.notes.append(f"{empty_markers} counts as empty; {option} makes it a class.")
        return classes, categories.encode_categories(text, classes).astype(np.int64)

    def _stack_target_values(self) -> NDArray:
        if set(self.target_indices) & set(self.categorical_indices):
            raise DsnError("Regression needs numbers. Remove the target from data.categorical.")
        for column in self.target_indices:
            if column not in self.numbers:
                extra_remedy = "; regression and several targets need numbers"
                raise self.texts[column].create_non_numeric_error(extra_remedy)
        return np.stack([self.numbers.pop(column) for column in self.target_indices], 1)


def _are_repeated_integers(numbers: NDArray) -> bool:
    """Return whether the values could be codes: integers with at least two rows per value."""
    filled_values = numbers[~np.isnan(numbers)]
    return not (filled_values % 1).any() and len(np.unique(filled_values)) <= len(filled_values) / 2
