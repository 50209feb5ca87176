"""Formats metrics and tables for the terminal."""

from collections.abc import Sequence
from decimal import ROUND_CEILING, Decimal
from typing import TYPE_CHECKING

from dsn_cli.formatting import format_bound
from dsn_cli.tasks.scores import MAIN_SCORES, SCORES, get_main_score

if TYPE_CHECKING:
    from dsn_cli.config import Config

_KEYS_OUTSIDE_EQ_17 = (
    "model.dropout",
    "train.weight_decay",
    "lipschitz.max",
    "model.increasing",
    "model.decreasing",
)
_PROGRESS_LABELS = {
    "loss/train": "loss",
    **{score.get_key("val"): f"val. {score.label}" for score in MAIN_SCORES},
    "knots/mean": "knots/neuron",
    "lipschitz/theorem1": "Theorem 1",
}


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` untruncated, the first column left-aligned and the others right-aligned."""
    widths, lines = [max(map(len, column)) for column in zip(*rows, strict=True)], []
    for first_cell, *other_cells in rows:
        cells = (cell.rjust(width) for cell, width in zip(other_cells, widths[1:], strict=True))
        lines.append("  ".join([first_cell.ljust(widths[0]), *cells]).rstrip())
    return "\n".join(lines)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` in aligned columns."""
    print(format_table(rows))


def format_progress_metrics(metrics: dict[str, float]) -> str:
    """Format the loss, the validation score, the knot count and the bound on one line."""
    return "  ".join(
        f"{name} {metrics[key]:.4g}" for key, name in _PROGRESS_LABELS.items() if key in metrics
    )


def is_eta_informative(config: Config) -> bool:
    """Return whether a run with `config` minimizes eq. 17 alone, so that |η| ≤ 1 at its optimum.

    Dropout and weight decay change the objective, and constraints exclude some knots.
    """
    values = config.as_flat_dict()
    return not config.data.is_for_denoising and not any(map(values.get, _KEYS_OUTSIDE_EQ_17))


def print_results(metrics: dict[str, float], config: Config) -> None:
    """Print the scores, knots and bounds of a finished run with `config`."""
    from dsn_cli.tasks import get_task_class

    task_class = get_task_class(MAIN_SCORES[get_main_score(metrics)])
    splits = [split for split in ("train", "val", "test") if f"loss/{split}" in metrics]
    rows = [["", *splits], ["loss", *(f"{metrics[f'loss/{split}']:.4g}" for split in splits)]]
    for score in SCORES:
        values = [metrics.get(score.get_key(split)) for split in splits]
        if any(value is not None for value in values):
            cells = ("" if value is None else score.format_value(value) for value in values)
            rows.append([score.label, *cells])
    print()
    print_table(rows)
    neuron_counts = (
        f"{metrics.get(f'neurons/{state}', 0):.0f} {state}" for state in ("dead", "linear", "full")
    )
    lines = {
        "objective": f"{metrics['loss/objective']:.4g} (the training loss and the penalties)",
        "knots": f"{metrics['knots/total']:.0f} active, {metrics['knots/mean']:.2f} per neuron",
        "neurons": ", ".join(neuron_counts),
    }
    if metrics.get("neurons/full"):
        lines["neurons"] += " (out of slots: raise activation.max_knots)"
    # Without the full-batch refinement, the noise of the last mini-batches dominates |η|.
    if "certificate/eta_max" in metrics and config.train.finish and is_eta_informative(config):
        lines["max |η|"] = f"{metrics['certificate/eta_max']:.3g} (1 or less at an optimum)"
    lines |= task_class.describe_bounds(metrics, config.lipschitz.norm)
    if (log10_bound := metrics.get("lipschitz/theorem1_log10")) is not None:
        bound = metrics.get("lipschitz/theorem1", 10 ** Decimal(log10_bound))
        lines["Theorem 1"] = f"{format_bound(bound, ROUND_CEILING)} (ℓ1, scaled units)"
    print("", *(f"{name:11}{text}" for name, text in lines.items()), sep="\n")
    if paragraph := task_class.describe_result(metrics, splits[-1]):
        print("\n" + paragraph)
    if metrics.get("lipschitz/theorem1") == 0 and not config.data.is_for_denoising:
        remedy = "Lower reg.lambda"
        if config.lipschitz.max is not None:
            remedy += ", or raise lipschitz.max, which is in the data's units"
        print(f"\nThe model is constant: no input affects its output. {remedy}.")
