"""Show a trained network in paper form, layer by layer and neuron by neuron.

For an additive model (model.hidden=[]), it prints each column's knots and values instead, and
writes them to additive.csv. It also writes layers.csv, neurons.csv and plots of the activations.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsn_cli.cli.output_directory import add_force_argument, stage_outputs
from dsn_cli.files import can_write
from dsn_cli.reporting.console import is_eta_informative, print_table

if TYPE_CHECKING:
    from dsn_cli.reporting.neurons import Inspection

_MAX_PRINTED_ROWS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn inspect` to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the run directory that `dsn train` printed")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: RUN/inspect")
    parser.add_argument(
        "--all",
        action="store_true",
        help="print and plot all layers and neurons, not only those with the largest BV² norm",
    )
    add_force_argument(parser)


def main(args: argparse.Namespace) -> int:
    """Run `dsn inspect` and return the exit code."""
    from dsn_cli.runs.directory import RunDirectory

    run = RunDirectory.open(args.run)
    from dsn_cli.reporting.additive import print_additive_form
    from dsn_cli.reporting.neurons import Inspection

    model_stamp, inspection = run.get_model_stamp(), Inspection(run)
    if inspection.additive_form:
        print_additive_form(inspection.additive_form, inspection.interface)
    if args.all or not inspection.additive_form:
        _print_layers(inspection, args.all, is_eta_informative(run.read_config()))
    output_directory = args.out.expanduser() if args.out else run.path / "inspect"
    if not args.out and not can_write(run.path):
        print("\nThe run is read-only. For CSV files and plots, add --out DIR.")
        return 0
    from dsn_cli.reporting.activation_plot import write_inspection

    destination = (
        stage_outputs(output_directory, args.force) if args.out else nullcontext(output_directory)
    )
    with run.lock_model(model_stamp, output_directory), destination as directory:
        for page_path in write_inspection(inspection, directory, args.all):
            if args.all:
                print(f"Plotted {page_path.name}", flush=True)
    print(f"\nCSV files and plots: {output_directory}")
    return 0


def _print_layers(inspection: Inspection, include_all: bool, include_eta: bool) -> None:
    """Print the layers, then the inputs and the top neurons, or with `include_all` every neuron."""
    from dsn_cli.reporting.neurons import select_top_neurons

    if inspection.additive_form:
        print()
    _print_rows(inspection.build_layer_rows(), include_eta)
    for paper_layer, rows in zip(inspection.paper_layers, inspection.neuron_rows, strict=True):
        if include_all:
            selected_rows = rows
        elif "input" in rows[0]:
            rows = inspection.build_input_rows()
            selected_rows = rows[:_MAX_PRINTED_ROWS]
        elif inspection.member_count == 1:
            selected_rows = [rows[i] for i in select_top_neurons(paper_layer, _MAX_PRINTED_ROWS)]
        else:
            continue
        print()
        _print_rows(selected_rows, include_eta)
        if omitted_count := len(rows) - len(selected_rows):
            print(f"… and {omitted_count} with a smaller BV² norm (--all shows them)")
    if inspection.member_count > 1 and not include_all:
        print(f"\nThe rows sum over {inspection.member_count} members. --all lists their neurons.")


def _print_rows(rows: list[dict[str, Any]], include_eta: bool) -> None:
    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:z.4g}"
        return "–" if value is None else str(value)

    column_titles = {"tv2": "TV²", "bv2": "BV²", "eta_max": "max |η|"}
    keys = [key for key in rows[0] if include_eta or key != "eta_max"]
    header = [column_titles.get(key, key.replace("_", " ")) for key in keys]
    print_table([header, *([format_cell(row[key]) for key in keys] for row in rows)])
