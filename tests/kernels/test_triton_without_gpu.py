"""Tests of the GPU path that need no GPU: Triton's interpreter and the `meta` device."""

import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsn_cli import Spline
from dsn_cli.kernels import op, reference
from tests.gpu.support import create_resnet_training

# Import names of the dependencies that the library must not need. filelock is required by torch.
NON_LIBRARY_DEPENDENCIES = [
    "PIL",
    "contourpy",
    "cvxpy",
    "hydra",
    "imagecodecs",
    "joblib",
    "llvmlite",
    "matplotlib",
    "mlflow",
    "omegaconf",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "openpyxl",
    "optuna",
    "pandas",
    "platformdirs",
    "pyarrow",
    "pydantic",
    "rich",
    "scipy",
    "sklearn",
    "submitit",
    "threadpoolctl",
    "tifffile",
    "torchvision",
    "yaml",
]


def run_module(arguments, blocked_modules, **environment):
    """Return the output of `python -m ARGUMENTS`, with imports of `blocked_modules` failing."""
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked_modules})); del sys.argv[0];"
        "runpy.run_module(sys.argv[0], run_name='__main__')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_gpu_tests_pass_in_interpreter():
    """Uses a subprocess, because Triton reads TRITON_INTERPRET at import time."""
    pytest.importorskip("triton")
    environment_variables = {"TRITON_INTERPRET": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = run_module(
        ["pytest", "tests/gpu"], [*NON_LIBRARY_DEPENDENCIES, "numba"], **environment_variables
    )
    assert re.search(r"\d+ passed", output)


@pytest.mark.slow
def test_gpu_benchmark_runs_on_cpu():
    arguments = ["benchmarks.gpu", "--device", "cpu", "--tiny", "--dtype", "float32"]
    output = run_module(arguments, ["hydra", "mlflow"])
    assert output.count("| activation |") == output.count("| ResNet-32 step |") == 2


class DispatchRecorder(TorchDispatchMode):
    """Records the ops that access host memory, and the peak total size of live tensors."""

    def __init__(self):
        super().__init__()
        self.host_ops, self.peak_bytes, self._live_storages = [], 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            self.host_ops.append(function)
        self._live_storages.update(tensor.untyped_storage() for tensor in tensors)
        self.peak_bytes = max(
            self.peak_bytes, sum(storage.nbytes() for storage in self._live_storages)
        )
        return result


@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_resnet_step_uses_no_host_memory(method):
    """`meta` tensors have no values, so any device-to-host read raises an error.

    `tests/optim/test_host_copies.py` covers the other update paths, including those that do copy.
    """
    body, _, train_step = create_resnet_training("meta", method=method)
    with DispatchRecorder() as recorder:
        loss = train_step()
    assert recorder.host_ops == []
    assert all(parameter.grad.is_meta for parameter in body.parameters())
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


def test_reference_memory_is_independent_of_knot_count():
    x = torch.empty(64, 16, 32, 32, device="meta", requires_grad=True)
    assert op.get_backend(x.device) is reference

    def measure_peak_ratio(max_knots):
        spline = Spline(16, max_knots).to("meta")
        with DispatchRecorder() as recorder:
            torch.autograd.grad(spline(x).sum(), [x, spline.table])
        return recorder.peak_bytes / x.nbytes

    assert 3 < measure_peak_ratio(64) < min(measure_peak_ratio(2) + 0.1, 10)


@pytest.mark.parametrize(
    ("device", "is_triton_installed", "env_value", "expected"),
    [
        ("cuda", True, "", "gpu"),
        ("cuda", True, "0", "reference"),
        ("cuda", False, "", "reference"),
        ("mps", True, "", "reference"),
    ],
)
def test_backend_selection_depends_on_device_triton_and_environment(
    monkeypatch, device, is_triton_installed, env_value, expected
):
    if is_triton_installed:
        pytest.importorskip("triton")
    else:
        monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("DSN_TRITON", env_value)
    assert op.get_backend.__wrapped__(torch.device(device)).__name__.endswith(expected)
