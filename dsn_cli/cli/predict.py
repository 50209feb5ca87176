"""Apply a trained network to a table, an image or a directory of images, and write CSV.

Columns are matched by name, in any order. There is one row for each data row, with the label and
the probabilities, or with values in the target's unit. A target in FILE is scored. Without --out,
the CSV goes to stdout.

A denoiser writes a denoised image for each image, into the directory --out.
"""

import argparse
import math
import sys
from pathlib import Path

from dsn_cli.errors import DsnError

_READ_OPTIONS = ("separator", "decimal", "encoding", "missing", "date_order")
# See `Task.prediction_options`.
_TASK_OPTIONS = ("sigma", "clean", "keep", "interval", "explain")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn predict` to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the run directory that `dsn train` printed")
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a table or NPZ; or an image or a directory"
    )
    parser.add_argument(
        "--out", type=Path, metavar="PATH", help="a .csv file, or a directory for a denoiser"
    )
    parser.add_argument(
        "--force", action="store_true", help="replace existing files in an output directory"
    )
    parser.add_argument(
        "--keep", action="append", metavar="COLUMN", help="copy this input column to the output"
    )
    parser.add_argument(
        "--interval",
        type=float,
        metavar="LEVEL",
        help="for regression: add the columns lower and upper, which contain the target with this "
        "probability, such as 0.9",
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        default=None,
        help="for a table: add a baseline and each column's contribution (Shapley value), which "
        "sum to the prediction, or to the logit for classes",
    )
    parser.add_argument(
        "--sigma",
        type=float,
        metavar="S",
        help="for a denoiser: the noise's standard deviation as a fraction of the pixel type's "
        "range, like data.noise; default: estimated for each image",
    )
    parser.add_argument(
        "--clean",
        type=Path,
        metavar="PATH",
        help="for a denoiser: the clean image or directory, for PSNR and SSIM",
    )
    parser.add_argument("--separator", help="one character, tab or space; default: from the header")
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help=". or ,; default: from the numbers"
    )
    parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252; default: UTF-8")
    parser.add_argument(
        "--missing", action="append", metavar="TEXT", help="another marker of missing values"
    )
    parser.add_argument(
        "--date-order", choices=["dmy", "mdy"], help="default: from the dates, or as in training"
    )


def main(args: argparse.Namespace) -> int:
    """Run `dsn predict` and return the exit code."""
    from dsn_cli.cli.destination import check_destination, get_data_paths
    from dsn_cli.runs.directory import RunDirectory

    run, input_path = RunDirectory.open(args.run), args.file.expanduser()
    if not input_path.exists():
        raise DsnError(f"{input_path} does not exist. Check the path.")
    if args.sigma is not None and not 0 < args.sigma < math.inf:
        raise DsnError(f"--sigma must be positive and finite, got {args.sigma}.")
    output_path = args.out and args.out.expanduser()
    from dsn_cli.config.data import ReadOptions
    from dsn_cli.tasks import create_task
    from dsn_cli.tasks.task import PredictionRequest

    task = create_task(run.load_network())
    for option in _TASK_OPTIONS:
        if vars(args)[option] is not None and option not in task.prediction_options:
            raise DsnError(f"--{option} does not apply to a {task.interface.task} run. Remove it.")
    if output_path and task.prediction_suffix:
        check_destination(output_path, run, task.prediction_suffix, input_path)
    read_flags = {key: vars(args)[key] for key in _READ_OPTIONS}
    data_config = run.read_config().data
    read_options = ReadOptions(
        name="csv",
        as_flags=True,
        rules=max(data_config.rules, 2),
        weight=data_config.weight,
        **read_flags,
    )
    request = PredictionRequest(
        source=input_path,
        destination=output_path,
        read_options=read_options,
        run_data_paths=get_data_paths(run),
        force=args.force,
        sigma=args.sigma,
        copied_columns=args.keep or (),
        clean=args.clean and args.clean.expanduser(),
        interval=args.interval,
        explain=bool(args.explain),
    )
    for message in task.write_predictions(request):
        print(message, file=sys.stdout if output_path else sys.stderr)
    return 0
