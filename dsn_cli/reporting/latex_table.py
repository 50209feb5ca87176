"""Formats a sweep's main results as a LaTeX table for a paper."""

import itertools
import re

from dsn_cli.reporting.labels import build_key_labels, get_bound_units
from dsn_cli.reporting.sweep_table import (
    SCORES_BY_METRIC,
    Setting,
    format_cell,
    format_value,
    list_swept_keys,
    select_best_settings,
    select_main_metrics,
)

_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "μ": r"$\mu$",
    "–": "--",
    # After a line break, LaTeX would parse these as options of `\\`.
    "[": "{[}",
    "*": "{*}",
    **{char: "\\" + char for char in "&%$#_{}"},
}
# The upper and the lower line of each heading. Neighbors share an equal upper line.
_HEADINGS = {
    "knots/mean": ("Knots", "per neuron"),
    "lipschitz/theorem1": ("Lipschitz upper bound", "Theorem 1"),
    "lipschitz/upper": ("Lipschitz upper bound", "tightest"),
}


def format_latex_table(settings: list[Setting], comment_lines: list[str]) -> str:
    """Return a `tabular` with a row for each setting, preceded by a caption and `comment_lines`.

    The number of runs has a column only if it differs between settings, or if some did not finish.
    """
    keys, metrics = list_swept_keys(settings), select_main_metrics(settings)
    has_count_column = not metrics or len({setting.format_count() for setting in settings}) > 1
    headings = [
        *(("", _escape_text(_capitalize(label))) for label in build_key_labels(keys).values()),
        *([("", "$n$")] if has_count_column else []),
        *map(_format_heading, metrics),
    ]
    best_settings, rows = select_best_settings(settings), []
    for setting in settings:
        cells = [
            *(_format_key_value(setting.values.get(key, "")) for key in keys),
            *([setting.format_count()] if has_count_column else []),
            *(_format_numbers(format_cell(setting, metric)) for metric in metrics),
        ]
        if setting in best_settings:
            cells = [rf"\bfseries\boldmath {cell}" for cell in cells]
        rows.append(" & ".join(cells) + r" \\")
    comments = [r"Needs \usepackage{booktabs}.", _format_caption(settings, has_count_column)]
    alignment = "l" * len(keys) + "r" * (len(headings) - len(keys))
    return "\n".join([
        *(f"% {' '.join(line.split())}" for line in (*comments, *comment_lines)),
        r"{\footnotesize\setlength{\tabcolsep}{4pt}%",
        rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}",
        r"\toprule", *_format_header_lines(headings), r"\midrule", *rows, r"\bottomrule",
        r"\end{tabular}}", "",
    ])  # fmt: skip


def _format_caption(settings: list[Setting], has_count_column: bool) -> str:
    count_text = "n" if has_count_column else settings[0].format_count()
    units = {get_bound_units(setting.score) for setting in settings if setting.finished_runs}
    caption = f"Mean and sample standard deviation over {count_text} seeds or folds."
    if count_text == "1":
        caption = "One run per setting."
    if select_best_settings(settings):
        caption += " Bold marks the best setting on validation data."
    caption += f" Norm of the bounds: {' or '.join(sorted(units)) or 'none'}."
    return re.sub(r"ℓ(\d)", r"$\\ell_\1$", caption)


def _format_heading(metric: str) -> tuple[str, str]:
    if metric in _HEADINGS:
        return _HEADINGS[metric]
    score = SCORES_BY_METRIC[metric]
    split_label = "validation" if metric == score.get_key("val") else "test"
    return _escape_text(_capitalize(score.format_label())), split_label


def _format_header_lines(headings: list[tuple[str, str]]) -> list[str]:
    upper_cells, rules, first_column = [], [], 1
    for title, group in itertools.groupby(headings, key=lambda heading: heading[0]):
        column_count = len(list(group))
        alignment = "c" if column_count > 1 else "r"
        upper_cells.append(rf"\multicolumn{{{column_count}}}{{{alignment}}}{{{title}}}")
        if title and column_count > 1:
            rules.append(rf"\cmidrule(l){{{first_column}-{first_column + column_count - 1}}}")
        first_column += column_count
    lower_cells = [subtitle for _, subtitle in headings]
    return [" & ".join(upper_cells) + r" \\", *rules, " & ".join(lower_cells) + r" \\"]


def _capitalize(label: str) -> str:
    """Capitalize a label that starts with an English word, unlike `λ` and `data.seed`."""
    return re.sub(r"^[a-z](?![a-z]*\.[a-z])", lambda match: match[0].upper(), label)


def _escape_text(text: str) -> str:
    return "".join(_ESCAPES.get(char, char) for char in " ".join(text.split()))


def _format_key_value(value: object) -> str:
    if isinstance(value, float) and 0 < abs(value) <= 1e-2:
        return _format_numbers(re.sub(r"\.?0*e", "e", f"{value:.5e}"))
    is_number = type(value) in (int, float)
    return (_format_numbers if is_number else _escape_text)(format_value(value))


def _format_numbers(text: str) -> str:
    """Typeset the minus signs and the powers of ten in `text`, which has only numbers and `±`."""

    def format_power(match: re.Match[str]) -> str:
        if not float(match[1]):
            return "0"
        factor = "" if match[1] == "1" else rf"{match[1]}{{\cdot}}"
        return f"${factor}10^{{{int(match[2])}}}$"

    text = re.sub(r"([\d.]+)e([+-]\d+)", format_power, _escape_text(text))
    return re.sub(r"^-(?!-)", r"\\textminus{}", text)
