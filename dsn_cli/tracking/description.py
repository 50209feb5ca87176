"""Builds the Markdown description on the MLflow page of a run or sweep.

MLflow shows only the first three lines until the description is expanded. User text is in code
spans, which escape it.
"""

import re
from typing import Any

from dsn_cli.reporting.labels import build_key_labels
from dsn_cli.reporting.sweep_table import (
    Setting,
    build_table,
    format_overrides,
    group_by_setting,
    list_swept_keys,
    read_runs,
    select_best_settings,
    select_main_metrics,
)
from dsn_cli.runs.directory import RecordDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory
from dsn_cli.tracking.runs_table import format_table_fragment

# These keep a description within MLflow's limit of 8,000 characters for a tag.
_MAX_SPAN_CHARACTERS, _MAX_TABLE_CHARACTERS = 600, 3000
_CELL_PADDING = "\N{EM SPACE}\N{WORD JOINER}"  # MLflow's cells have none, and it strips spaces


def describe_directory(
    directory: RecordDirectory, summary: dict[str, Any] | None
) -> tuple[list[str], list[str]]:
    """Return the lines with the outcome, and the paragraphs with the details."""
    headlines, paragraphs = list[str](), list[str]()
    if error := (summary or {}).get("error"):
        headlines.append(f"**Failed:** {_format_code_span(error)}")
    if isinstance(directory, SweepDirectory) and summary:
        headlines, paragraphs = _describe_sweep(directory)
    return headlines, [*paragraphs, f"Directory: {_format_code_span(directory.path.resolve())}"]


def format_description(headlines: list[str], paragraphs: list[str], experiment_id: str) -> str:
    """Join the parts from `describe_directory` with a link to the experiment's runs table."""
    link = f"[Table of runs]({format_table_fragment(experiment_id, is_shared_view=True)})"
    return "\n\n".join(["  \n".join([*headlines, link]), *paragraphs])


def _describe_sweep(sweep: SweepDirectory) -> tuple[list[str], list[str]]:
    runs = read_runs(sweep)
    settings, headlines = group_by_setting(runs), []
    if labels := [format_overrides(best.values) for best in select_best_settings(settings)]:
        label_text = "; ".join(labels) or "the only setting"
        headlines.append(f"**Best on validation data:** {_format_code_span(label_text)}")
    if failed_runs := [run for run in runs if run.status == "failed"]:
        reason = _format_code_span(f"job {failed_runs[0].name}: {failed_runs[0].error}")
        headlines.append(f"**{len(failed_runs)} of {len(runs)} jobs failed:** {reason}")
    if not (sweep.path / "report").exists():
        return headlines, []
    note = "The full table and the figures are in `report`, under **Artifacts**."
    return headlines, [_format_sweep_table(settings), note]


def _format_sweep_table(settings: list[Setting]) -> str:
    """Return a table that fits beside the page's side panel, with the best settings in bold."""
    metrics = [metric for metric in select_main_metrics(settings) if metric != "lipschitz/theorem1"]
    key_labels = build_key_labels(list_swept_keys(settings)).values()
    header, *body = build_table(settings, metrics)
    key_count = len(key_labels)
    rows = [[*map(_format_code_span, key_labels), *header[key_count:-1]]]
    for *cells, best_mark in body:
        value_cells = [cell and _format_code_span(cell) for cell in cells[:key_count]]
        metric_cells = [f"**{cell}**" if best_mark else cell for cell in cells[key_count:]]
        rows.append(value_cells + metric_cells)
    lines = ["|" + "".join(f"{cell}{_CELL_PADDING}|" for cell in row) for row in rows]
    lines.insert(1, "|" + "---|" * len(rows[0]))
    if len(table := "\n".join(lines)) > _MAX_TABLE_CHARACTERS:
        table = table[:_MAX_TABLE_CHARACTERS].rpartition("\n")[0] + "\n|…|"
    return table


def _format_code_span(value: object) -> str:
    text = re.sub(r"[\r\n]+", " ", str(value))[:_MAX_SPAN_CHARACTERS]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"
