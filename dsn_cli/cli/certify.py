"""Prove Lipschitz bounds for a trained network and, for a classifier, its certified accuracy.

For a table, it also proves each numeric column's range of slopes and each monotone direction. The
exit code is 1 if a declared direction is not proven.

All values are in your data's units: pixels are in [0, 1], or in [0, 16] for digits. The results
are saved in RUN/certificates and attached to the MLflow run. docs/bounds.md derives each bound.
"""

import argparse
import math
import sys
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from functools import partial
from pathlib import Path
from typing import Any

from dsn_cli.cli.destination import check_destination
from dsn_cli.errors import DsnError
from dsn_cli.files import can_write
from dsn_cli.formatting import NORM_SYMBOLS, format_bound, quote_path
from dsn_cli.reporting.console import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn certify` to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the run directory that `dsn train` printed")
    parser.add_argument(
        "--norm", choices=NORM_SYMBOLS, help="default: l1, as in the paper; l2 for a denoiser"
    )
    parser.add_argument(
        "--eps", metavar="0.1,0.3", help="radii to certify; default: three near the median radius"
    )
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="also write the result here")
    parser.add_argument("--quick", action="store_true", help="cheap bounds and a short attack only")
    parser.add_argument(
        "--attack-samples", type=int, metavar="N", help="default: all, or fewer for a large network"
    )


def main(args: argparse.Namespace) -> int:
    """Run `dsn certify` and return the exit code."""
    from dsn_cli.runs.directory import RunDirectory

    run, radii = RunDirectory.open(args.run), _parse_radii(args.eps)
    if args.attack_samples is not None and args.attack_samples < 1:
        raise DsnError(f"--attack-samples must be at least 1, got {args.attack_samples}.")
    model_stamp, certificate_directory = run.get_model_stamp(), run.path / "certificates"
    is_run_writable = can_write(run.path) and can_write(certificate_directory)
    if args.out:
        args.out = args.out.expanduser()
        check_destination(args.out, run, ".json")
    elif not is_run_writable:
        raise DsnError(
            f"{run.path} is read-only. Add --out FILE.json to save the result elsewhere."
        )
    from dsn_cli.lipschitz.bounds.analysis import describe_failure
    from dsn_cli.reporting.certificate_plot import write_certificate_plot
    from dsn_cli.reporting.slope_report import print_directions, print_slopes
    from dsn_cli.runs.stored_data import load_run_dataset
    from dsn_cli.tasks import create_task
    from dsn_cli.tasks.certificate import CertifyOptions, write_certificate
    from dsn_cli.tracking.stores import resolve_store_uri
    from dsn_cli.tracking.sync import sync_directory

    task = create_task(run.load_network())
    norm = args.norm or task.default_norm
    options = CertifyOptions(
        norm, args.quick, radii, args.attack_samples, partial(print, flush=True)
    )
    result = task.certify(load_run_dataset(run), options)
    certificate_path = certificate_directory / f"{norm}.json"
    certificate, robustness = result.content, result.robustness
    print()
    _print_bounds(certificate)
    if result.remark:
        print(result.remark)
    if robustness is not None:
        _print_accuracies(certificate)
    else:
        _print_output_changes(certificate, radii)
    if certificate.get("slopes"):
        print_slopes(certificate["slopes"], task.interface)
    if task.interface.monotone:
        print_directions(certificate, task.interface)
    for method, reason in certificate.get("failures", {}).items():
        print(describe_failure(method, reason), file=sys.stderr)
    if args.out:
        with run.lock_model(model_stamp, args.out):
            write_certificate(args.out, certificate)
    if is_run_writable:
        with run.lock_model(model_stamp, certificate_path):
            write_certificate(certificate_path, certificate)
            if robustness is not None:
                marked_radii = list(map(float, certificate["certified_accuracy"]))
                write_certificate_plot(
                    certificate_path.with_suffix(".png"), robustness, norm, marked_radii
                )
        try:
            sync_directory(resolve_store_uri(run), run.path, force=True)
        except DsnError as error:
            print(
                f"{error}\nUpload the results later with: dsn sync {quote_path(run.path)}",
                file=sys.stderr,
            )
    print(f"\nSaved in {certificate_path.parent if is_run_writable else args.out}")
    return 1 if certificate.get("unproven") else 0


def _parse_radii(option: str | None) -> dict[str, float]:
    """Parse `--eps` into a mapping from each radius as typed to its value."""
    if option is None:
        return {}
    try:
        radii = {radius_text.strip(): float(radius_text) for radius_text in option.split(",")}
        if all(0 <= eps < math.inf for eps in radii.values()):
            return radii
    except ValueError:
        pass
    raise DsnError(f"--eps takes finite radii of 0 or more, such as 0.1,0.3, got {option!r}.")


def _print_bounds(certificate: dict[str, Any]) -> None:
    norm, log10_bounds = NORM_SYMBOLS[certificate["norm"]], certificate["bounds_log10"]
    factor_rows = ([layer["name"], f"{layer['factor']:.4g}"] for layer in certificate["layers"])
    print_table([["layer", f"{norm} factor"], *factor_rows])
    print()
    bound_rows = ([name, _format_upper_bound(log10)] for name, log10 in log10_bounds.items())
    print_table([["method", f"{norm} bound"], *bound_rows])
    lower, upper_text = certificate["lower"], _format_upper_bound(min(log10_bounds.values()))
    ratio = f" (ratio {certificate['upper'] / lower:.3g})" if lower else ""
    print(
        f"\nIn {norm} and the data's units, the Lipschitz constant is between "
        f"{format_bound(lower, ROUND_FLOOR)} and {upper_text}{ratio}."
    )
    if (eq15_log10 := certificate.get("eq15_log10")) is not None:
        print(
            f"The paper's bound (eq. 15: ℓ1, on scaled data) is {_format_upper_bound(eq15_log10)}."
        )


def _print_output_changes(certificate: dict[str, Any], radii: dict[str, float]) -> None:
    output_name = certificate.get("output", "prediction")
    for radius_text, eps in radii.items():
        bound = format_bound(certificate["upper"] * eps, ROUND_CEILING)
        print(f"An input change of {radius_text} changes the {output_name} by at most {bound}.")


def _print_accuracies(certificate: dict[str, Any]) -> None:
    template = "\nAccuracy on the {samples:,} samples of the {split} split: {accuracy:.2%}"
    columns = {"certified": certificate["certified_accuracy"]}
    if certificate["attacked_samples"] < certificate["samples"]:
        template += (
            "\nThe last two columns are for {attacked_samples:,} of them; see --attack-samples."
        )
        columns["certified (subset)"] = certificate["certified_where_attacked"]
    columns["under attack"] = certificate["attacked_accuracy"]
    print(template.format_map(certificate))
    rows = (
        [eps, *(f"{accuracies[eps]:.2%}" for accuracies in columns.values())]
        for eps in columns["certified"]
    )
    print_table([["radius", *columns], *rows])


def _format_upper_bound(log10: float) -> str:
    return format_bound(10 ** Decimal(log10), ROUND_CEILING)
