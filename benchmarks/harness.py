"""Shared benchmark code: interleaved timing, and `deepsplines` equivalents of spline networks."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from dsn_cli.splines.module import Spline

HAS_DEEPSPLINES = find_spec("deepsplines") is not None


Candidates = dict[str, Callable[[], object]]
KNOT_COUNT = 8
TIME_COLUMNS = ("ReLU, ms", "spline, ms", "spline ÷ ReLU", "deepsplines ÷ spline")


def measure_median_seconds(candidates: Candidates, **timing_options: Any) -> dict[str, float]:
    """Return each candidate's median time per call; see `measure_burst_seconds`."""
    bursts = measure_burst_seconds(candidates, **timing_options)
    return {name: statistics.median(times) for name, times in bursts.items()}


def measure_burst_seconds(
    candidates: Candidates,
    *,
    round_count: int = 15,
    call_count: int = 10,
    warmup_count: int = 3,
    device: torch.device | str = "cpu",
) -> dict[str, list[float]]:
    """Return each candidate's wall time per call in `round_count` bursts of `call_count` calls.

    The candidates are interleaved, in an order that rotates every round, so that drift in the
    machine's speed affects them equally. Each burst ends with a device synchronization.
    """
    device = torch.device(device)

    def time_burst(name: str, burst_length: int) -> float:
        start = time.perf_counter()
        for _ in range(burst_length):
            candidates[name]()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    names = list(candidates)
    for name in names:
        time_burst(name, warmup_count)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(round_count):
        offset = round_index % len(names)
        for name in names[offset:] + names[:offset]:
            samples[name].append(time_burst(name, call_count) / call_count)
    return samples


def format_time_cells(seconds: dict[str, float]) -> list[str]:
    """Return the table cells for `TIME_COLUMNS`."""
    relu, spline, baseline = seconds["relu"], seconds["spline"], seconds.get("deepsplines")
    times = [f"{1e3 * relu:.3f}", f"{1e3 * spline:.3f}", f"{spline / relu:.2f}"]
    return [*times, "–" if baseline is None else f"{baseline / spline:.1f}"]


def create_activation_candidates(
    x: Tensor, knot_count: int = KNOT_COUNT, include_deepsplines: bool = HAS_DEEPSPLINES
) -> Candidates:
    """Return functions that run each activation forward and backward, with all knots active.

    `deepsplines` receives the same values with channels first, the only layout that it supports.
    """
    channel_count, grad = x.shape[1], torch.randn_like(x)
    spline = Spline.from_coefficients(
        *torch.randn(2, channel_count), *torch.randn(2, channel_count, knot_count)
    )
    cases = {"relu": (nn.ReLU(), x, grad), "spline": (spline.to(x.device), x, grad)}
    if include_deepsplines:
        baseline = build_deepsplines_activation(channel_count, x.dim()).to(x.device)
        cases["deepsplines"] = (baseline, x.contiguous(), grad.contiguous())

    def run_forward_backward(module: nn.Module, x: Tensor, grad: Tensor) -> None:
        torch.autograd.grad(module(x.requires_grad_()), [x, *module.parameters()], grad)

    return {name: functools.partial(run_forward_backward, *case) for name, case in cases.items()}


def build_deepsplines_activation(channel_count: int, input_rank: int) -> nn.Module:
    """Return a `deepsplines` activation with default settings, for an `input_rank` of 2 or 4."""
    from deepsplines.ds_modules import dsnn

    mode = "fc" if input_rank == 2 else "conv"
    return dsnn.DeepBSpline(mode, channel_count, size=51, range_=4, init="leaky_relu")


def build_deepsplines_network(body: nn.Module, example: Tensor) -> nn.Module:
    """Return a copy of `body` in which each `Spline` is replaced by a `deepsplines` activation.

    `example` is a batch of inputs. Add λ·network.BV2() to the loss to include the penalty.
    """
    from deepsplines.ds_modules import dsnn

    class DeepSplinesNetwork(dsnn.DSModule):
        def __init__(self) -> None:
            super().__init__()
            self.body = copy.deepcopy(body)

        def forward(self, x: Tensor) -> Tensor:
            return self.body(x)

    baseline = DeepSplinesNetwork()
    for name, input_rank in _get_spline_input_ranks(body, example).items():
        channel_count = body.get_submodule(name).num_features
        baseline.body.set_submodule(
            name, build_deepsplines_activation(channel_count, input_rank).to(example.device)
        )
    return baseline


@torch.no_grad()
def _get_spline_input_ranks(body: nn.Module, example: Tensor) -> dict[str, int]:
    body_copy, ranks = copy.deepcopy(body).eval(), {}
    for name, module in body_copy.named_modules():
        if isinstance(module, Spline):
            module.register_forward_pre_hook(
                lambda _, inputs, name=name: ranks.update({name: inputs[0].dim()})
            )
    body_copy(example)
    return ranks
