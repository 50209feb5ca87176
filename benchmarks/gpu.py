"""Compares splines with ReLU and `deepsplines` on a GPU: python -m benchmarks.gpu"""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks import harness
from benchmarks.harness import KNOT_COUNT, Candidates, format_time_cells
from benchmarks.markdown import print_heading, print_row
from dsn_cli import SplineOptimizer
from dsn_cli.config.models import ActivationConfig, ResnetConfig
from dsn_cli.kernels.op import get_backend
from dsn_cli.networks.models import build_body
from dsn_cli.networks.network import Interface

LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CLASS_COUNT, LAMBDA = 10, 1e-4


def should_include_deepsplines(layout: torch.memory_format, dtype: torch.dtype) -> bool:
    """Return whether `deepsplines` is installed and the case is float32 with channels first.

    That is the configuration that its authors used.
    """
    return harness.HAS_DEEPSPLINES and layout == LAYOUTS["first"] and dtype == torch.float32


def create_activation_candidates(
    shape: tuple[int, ...], layout: torch.memory_format, dtype: torch.dtype, device: torch.device
) -> Candidates:
    """Return the activation candidates for a random input of this shape, layout and dtype."""
    x = torch.randn(shape).to(device, dtype, memory_format=layout)
    return harness.create_activation_candidates(
        x, include_deepsplines=should_include_deepsplines(layout, dtype)
    )


def create_training_candidates(
    shape: tuple[int, ...], layout: torch.memory_format, dtype: torch.dtype, device: torch.device
) -> Candidates:
    """Return ResNet-32 training steps with Adam. Both spline networks include their penalty."""
    images = torch.rand(shape).to(device, memory_format=layout)
    labels = torch.randint(CLASS_COUNT, shape[:1], device=device)

    def build_resnet(activation: str) -> nn.Module:
        model_config = ResnetConfig(channels=[16, 32, 64], depth=32)
        activation_config = ActivationConfig(name=activation, max_knots=KNOT_COUNT, init="relu")
        body = build_body(model_config, activation_config, Interface(shape[1:], CLASS_COUNT))
        return body.to(device, memory_format=layout)

    def train_step(
        model: nn.Module,
        optimizer: SplineOptimizer | torch.optim.Optimizer,
        compute_penalty: Callable[[], Tensor] | None = None,
    ) -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = nn.functional.cross_entropy(model(images), labels)
        (loss if compute_penalty is None else loss + LAMBDA * compute_penalty()).backward()
        optimizer.step()

    relu, spline = build_resnet("relu"), build_resnet("spline")
    step_arguments = {
        "relu": (relu, torch.optim.Adam(relu.parameters(), fused=True)),
        "spline": (spline, SplineOptimizer(spline, LAMBDA)),
    }
    if should_include_deepsplines(layout, dtype):
        baseline = harness.build_deepsplines_network(spline, images)
        step_arguments["deepsplines"] = (
            baseline,
            torch.optim.Adam(baseline.parameters(), fused=True),
            baseline.BV2,
        )
    return {
        name: functools.partial(train_step, *arguments)
        for name, arguments in step_arguments.items()
    }


# Workload name: (candidate factory, input shape, input shape with --tiny)
WORKLOADS = {
    "activation": (create_activation_candidates, (256, 64, 32, 32), (2, 4, 8, 8)),
    "ResNet-32 step": (create_training_candidates, (128, 3, 32, 32), (2, 3, 8, 8)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available. For a smoke test, use --device cpu --tiny.")

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{hardware}, torch {torch.__version__}, {get_backend(device).__name__}")
    print_heading("workload", "input", "channels", "dtype", *harness.TIME_COLUMNS)
    timing_options = (
        {"round_count": 1, "call_count": 1, "warmup_count": 1}
        if options.tiny
        else {"call_count": 30}
    )
    for workload, (create_candidates, full_shape, tiny_shape) in WORKLOADS.items():
        shape = tiny_shape if options.tiny else full_shape
        for dtype in options.dtype:
            for layout in LAYOUTS:
                candidates = create_candidates(shape, LAYOUTS[layout], DTYPES[dtype], device)
                seconds = harness.measure_median_seconds(
                    candidates, device=device, **timing_options
                )
                print_row(
                    workload, "×".join(map(str, shape)), layout, dtype, *format_time_cells(seconds)
                )


if __name__ == "__main__":
    main()
