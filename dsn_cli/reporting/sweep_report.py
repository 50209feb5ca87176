"""Writes a sweep's report: the runs as CSV, the table as Markdown and LaTeX, and the figures."""

import re
from pathlib import Path

from dsn_cli.files import escape_csv_cell, write_csv, write_text
from dsn_cli.reporting.console import print_table
from dsn_cli.reporting.latex_table import format_latex_table
from dsn_cli.reporting.sweep_table import (
    RunResult,
    build_table,
    format_overrides,
    format_value,
    group_by_setting,
    select_best_settings,
)

_CAPTION = (
    "Mean ± sample standard deviation over n seeds or folds; "
    "* is the best on validation data, for each data set."
)


def generate_report(runs: list[RunResult], output_directory: Path) -> None:
    """Write the report into `output_directory`, which belongs to dsn, and print its path."""
    write_report(runs, output_directory)
    print(f"\nTables and figures: {output_directory}")


def write_report(runs: list[RunResult], output_directory: Path) -> None:
    """Print the table of `runs`, and write the tables and plots into `output_directory`."""
    from dsn_cli.reporting.sweep_plots import write_sweep_plots

    settings = group_by_setting(runs)
    rows = build_table(settings)
    failure_lines = [_describe_unfinished_run(run) for run in runs if run.status != "finished"]
    print_table(rows)
    for best_setting in select_best_settings(settings):
        label = format_overrides(best_setting.values) or "the only setting"
        print(f"* Best on validation data: {label}")
    for line in failure_lines:
        print(line)
    write_csv(output_directory / "runs.csv", [_build_csv_row(run) for run in runs])
    write_text(output_directory / "table.md", _format_markdown(rows, failure_lines))
    write_text(output_directory / "table.tex", format_latex_table(settings, failure_lines))
    write_sweep_plots(settings, output_directory)


def _describe_unfinished_run(run: RunResult) -> str:
    cause = f": {' '.join(run.error.split())}" if run.error else ""
    return f"job {run.name} ({format_overrides(run.values)}) {run.status}{cause}"


def _build_csv_row(run: RunResult) -> dict[str, object]:
    values = {
        key: format_value(value) if isinstance(value, list) else value
        for key, value in run.values.items()
    }
    row = {"run": run.name, "status": run.status, **values, **run.metrics, "error": run.error}
    return {key: escape_csv_cell(value) for key, value in row.items()}


def _format_markdown(rows: list[list[str]], failure_lines: list[str]) -> str:
    def escape_markdown(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))

    lines = ["| " + " | ".join(map(escape_markdown, row)) + " |" for row in rows]
    lines.insert(1, "|" + " --- |" * len(rows[0]))
    notes = [f"- {escape_markdown(line)}" for line in failure_lines]
    return "\n".join([*lines, "", escape_markdown(_CAPTION), *([""] if notes else []), *notes, ""])
