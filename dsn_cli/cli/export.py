"""Export a trained network, with its scaling and active knots only, for use without dsn.

formats:
  json     the paper form of a fully connected network
  onnx     for onnxruntime and others
  pt2      for torch.export.load
  mlflow   a model in the run's MLflow run, for mlflow.pyfunc.load_model
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from dsn_cli.cli.destination import check_destination
from dsn_cli.errors import DsnError

if TYPE_CHECKING:
    from dsn_cli.networks.network import Network
    from dsn_cli.runs.directory import RunDirectory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `dsn export` to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the run directory that `dsn train` printed")
    parser.add_argument("--format", required=True, choices=["json", "onnx", "pt2", "mlflow"])
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: RUN/export/model.FORMAT")
    parser.add_argument(
        "--dtype",
        choices=["float32", "float64"],
        help="of the inputs and outputs; default: float32, unless the data needs more precision",
    )


def main(args: argparse.Namespace) -> int:
    """Run `dsn export` and return the exit code."""
    from dsn_cli.runs.directory import RunDirectory

    run = RunDirectory.open(args.run)
    output_path = (args.out or run.path / "export" / f"model.{args.format}").expanduser()
    if args.format == "mlflow" and args.out:
        raise DsnError("--format mlflow writes to the MLflow store. Remove --out.")
    if args.format == "json" and args.dtype:
        raise DsnError("--format json has no dtype. Remove --dtype.")
    check_destination(output_path, run, f".{args.format}")
    from dsn_cli.files import write_bytes, write_json

    model_stamp, network = run.get_model_stamp(), run.load_network()
    if args.format == "json":
        from dsn_cli.networks.export.paper_json import build_checked_paper_json

        document = build_checked_paper_json(network)
        with run.lock_model(model_stamp, output_path):
            write_json(output_path, document)
    elif args.format == "mlflow":
        # `dsn predict` scales a table in float64, in which timestamps keep their precision.
        is_table = bool(network.interface.encoding and network.interface.features)
        dtype_name = args.dtype or ("float64" if is_table else None)
        content = _export_and_describe(network, "onnx", dtype_name)
        if is_table:
            print("For a DataFrame of the source columns, returns the columns of `dsn predict`.")
        return _log_to_mlflow(run, content, model_stamp)
    else:
        content = _export_and_describe(network, args.format, args.dtype)
        with run.lock_model(model_stamp, output_path):
            write_bytes(output_path, content)
    print(f"Wrote {output_path}")
    return 0


def _export_and_describe(network: Network, format_name: str, dtype_name: str | None) -> bytes:
    """Export `network`, print its signature and its error, and return the file's content."""
    from dsn_cli.networks.export.graphs import export_graph
    from dsn_cli.tasks import create_task

    print("Tracing the network, and checking the result…", flush=True)
    graph = export_graph(network, format_name, dtype_name)
    input_shape, output_description = create_task(network).describe_signature()
    print(f"Takes raw {graph.dtype} inputs {input_shape}; returns {output_description}.")
    if graph.needs_float64:
        print("The data's offset is large relative to its scale, so float32 loses precision.")
    print(f"Checked against the trained network: relative difference {graph.error:.1e}.")
    return graph.content


def _log_to_mlflow(run: RunDirectory, onnx_content: bytes, model_stamp: tuple[int, int]) -> int:
    from dsn_cli.tracking.model import log_model
    from dsn_cli.tracking.stores import resolve_store_uri, strip_credentials

    run.check_model_unchanged(model_stamp)
    uri = resolve_store_uri(run)
    model_uri = log_model(uri, run, onnx_content)
    print(
        f"Logged in {strip_credentials(uri)}; mlflow.pyfunc.load_model loads it from\n{model_uri}"
    )
    return 0
