"""ONNX and `torch.export` files, each checked against the trained network."""

import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import NamedTuple

import torch

from dsn_cli.errors import DsnError
from dsn_cli.networks.export.check import Runner, check_export
from dsn_cli.networks.export.metadata import build_metadata
from dsn_cli.networks.export.module import ExportableNetwork, needs_float64
from dsn_cli.networks.network import Network

FORMAT, OPSET = 1, 18
_TRACE_METADATA_KEYS = ("stack_trace", "nn_module_stack", "source_fn_stack", "from_node")


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the exporters' warnings, which concern only their internals."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _export_program(module: ExportableNetwork) -> torch.export.ExportedProgram:
    # torch.export makes an axis of size 1 static.
    sizes = enumerate((1, *module.input_shape))
    shape = [max(size, 2) if axis in module.dynamic_axes else size for axis, size in sizes]
    example = torch.zeros(shape, dtype=module.dtype)
    shapes = (dict.fromkeys(module.dynamic_axes, torch.export.Dim.DYNAMIC),)
    return torch.export.export(module, (example,), dynamic_shapes=shapes)


def _serialize_pt2(module: ExportableNetwork, description: str) -> tuple[bytes, Runner]:
    program, buffer = _export_program(module), io.BytesIO()
    for node in program.graph.nodes:
        for key in _TRACE_METADATA_KEYS:
            node.meta.pop(key, None)
    torch.export.save(program, buffer, extra_files={"dsn.json": description})
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def _serialize_onnx(module: ExportableNetwork, description: str) -> tuple[bytes, Runner]:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise DsnError(
            "ONNX and MLflow exports need onnxruntime, which is not installed. Install it (it has "
            "no build for Python 3.15, so use 3.14), or use --format pt2."
        ) from error
    program = torch.onnx.export(
        _export_program(module),
        input_names=["input"],
        output_names=["output"],
        dynamic_shapes=(module.dynamic_axes,),
        opset_version=OPSET,
        verbose=False,
    )
    assert program is not None
    model = program.model_proto
    graph = model.graph
    for proto in (
        graph,
        *graph.node,
        *graph.input,
        *graph.output,
        *graph.value_info,
        *graph.initializer,
    ):
        proto.ClearField("metadata_props")  # stack traces, with local paths
        proto.ClearField("doc_string")
    model.metadata_props.add(key="dsn.json", value=description)
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


_SERIALIZERS = {"onnx": _serialize_onnx, "pt2": _serialize_pt2}


class ExportedGraph(NamedTuple):
    """The content of an exported file, and the result of its check."""

    content: bytes
    dtype: str  # of its inputs and outputs
    needs_float64: bool
    error: float  # the relative difference from the network; see `check_export`


def export_graph(
    network: Network, format_name: str, dtype_name: str | None = None
) -> ExportedGraph:
    """Serialize `network`, and check the result against it.

    Args:
        network: the trained network.
        format_name: "onnx" or "pt2".
        dtype_name: the type of the inputs and outputs. None selects "float32", or "float64" if the
            data requires it.

    Raises:
        DsnError: if the network cannot be exported, or the export fails its check.
    """
    description = json.dumps({"format": FORMAT, **build_metadata(network)})
    requires_float64 = needs_float64(network)
    dtype_name = dtype_name or ("float64" if requires_float64 else "float32")
    dtype = getattr(torch, dtype_name)
    with _suppress_warnings():
        try:
            module = ExportableNetwork(network, dtype)
            content, run_export = _SERIALIZERS[format_name](module, description)
            relative_error = check_export(network, run_export, dtype)
            return ExportedGraph(content, dtype_name, requires_float64, relative_error)
        except DsnError:
            raise
        except Exception as error:  # exporting a custom network can raise any exception
            cause = str(error).strip().partition("\n")[0][:200]
            raise DsnError(
                f"torch cannot export this network as {format_name} ({cause}). Try another "
                "--format, or use dsn_cli.load(RUN). No branch of the network may depend on its "
                "input's values."
            ) from error
