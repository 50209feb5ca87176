"""`dsn predict` for a denoiser: writes an image file for each input, and reports on it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from dsn_cli.data.messages import format_count
from dsn_cli.data.sources.frames import Stack, open_stack
from dsn_cli.data.sources.image_io import Frame, get_full_range
from dsn_cli.data.sources.images import normalize_file_name
from dsn_cli.errors import DsnError
from dsn_cli.files import replace_atomically
from dsn_cli.networks.network import Network
from dsn_cli.tasks.denoising.file_plan import FileJob, plan_files
from dsn_cli.tasks.denoising.inference import denoise_pixels
from dsn_cli.tasks.denoising.quality import measure_quality
from dsn_cli.tasks.task import PredictionRequest


class _SigmaUnitError(DsnError):
    """`--sigma` was given in pixel values. This aborts the command, as it affects every file."""


@dataclass
class _FileReport:
    """The measurements on the frames of one file."""

    frame_count: int
    is_changed: bool = False  # whether any output pixel differs from the input
    sigmas: list[float] = field(default_factory=list)  # of each frame and channel
    pixel_sigmas: list[float] = field(default_factory=list)  # the same, in pixel values
    # For each frame, the PSNR and SSIM of the input and then of the output.
    scores: list[tuple[float, ...]] = field(default_factory=list)


def denoise_files(network: Network, request: PredictionRequest) -> list[str]:
    """Denoise each image of `request.source` and print its report; return closing messages."""
    jobs, failure_count, file_scores = plan_files(request), 0, []
    with Progress(console=Console(stderr=True), redirect_stdout=Console().is_terminal) as progress:
        on_progress = partial(progress.advance, progress.add_task("denoising", total=len(jobs)))
        for job in jobs:
            try:
                report = _denoise_file(network, job, request.sigma, on_progress)
            except _SigmaUnitError:
                raise
            except DsnError as error:  # the other files are still processed
                progress.console.print(str(error), markup=False, emoji=False, soft_wrap=True)
                failure_count += 1
                continue
            description = _describe_report(report, is_estimated=request.sigma is None)
            print(f"{normalize_file_name(str(job.name))}: {description}", flush=True)
            if report.scores:
                file_scores.append(np.mean(report.scores, 0))
    if failure_count:
        raise DsnError(
            f"{failure_count:,} of the {len(jobs):,} images failed; see the errors above."
        )
    messages = [f"Wrote {format_count(len(jobs), 'image')} to {request.destination}"]
    if len(file_scores) > 1:
        messages.insert(0, f"Mean: {_describe_scores(np.mean(file_scores, 0))}")
    return messages


def _denoise_file(
    network: Network, job: FileJob, sigma: float | None, on_progress: Callable[[float], None]
) -> _FileReport:
    """Write `job.destination`, with one frame in memory at a time."""

    def denoise_frame(frame: Frame, clean: Frame | None) -> Frame:
        _check_frame(job, frame, clean, sigma)
        pixels, sigmas = denoise_pixels(
            network,
            frame.pixels,
            sigma,
            lambda fraction: on_progress(fraction / report.frame_count),
        )
        report.is_changed |= not np.array_equal(pixels, frame.pixels, equal_nan=True)
        report.sigmas.extend(sigmas)
        report.pixel_sigmas.extend(sigmas * get_full_range(pixels.dtype))
        if clean is not None:
            input_scores, output_scores = (
                measure_quality(x, clean.pixels) for x in (frame.pixels, pixels)
            )
            report.scores.append(input_scores + output_scores)
        return replace(frame, pixels=pixels)

    with replace_atomically(job.destination) as temporary_path, ExitStack() as open_files:
        stack = open_files.enter_context(open_stack(job.source))
        clean_stack = open_files.enter_context(open_stack(job.clean)) if job.clean else None
        report = _FileReport(len(stack))
        references = _iterate_references(job, clean_stack, report.frame_count)
        stack.write_copy(temporary_path, map(denoise_frame, stack, references, strict=True))
    return report


def _iterate_references(
    job: FileJob, clean_stack: Stack | None, frame_count: int
) -> Iterator[Frame | None]:
    """Return each frame's clean reference. A single clean frame is used for all frames."""
    if clean_stack is None:
        return itertools.repeat(None, frame_count)
    if len(clean_stack) == 1:
        return itertools.repeat(next(iter(clean_stack)), frame_count)
    if len(clean_stack) != frame_count:
        raise DsnError(
            f"{job.source} has {format_count(frame_count, 'frame')}, but {job.clean} has "
            f"{len(clean_stack):,}. Check --clean."
        )
    return iter(clean_stack)


def _check_frame(job: FileJob, frame: Frame, clean: Frame | None, sigma: float | None) -> None:
    if sigma is not None and sigma > 1 and frame.pixels.dtype.kind != "f":
        full_range = get_full_range(frame.pixels.dtype)
        raise _SigmaUnitError(
            f"--sigma is a fraction of the full range, which is {full_range:,} for {job.source}. "
            f"For a noise level of {sigma:g} pixel values, use --sigma {sigma / full_range:.3g}."
        )
    if clean is not None and clean.pixels.shape != frame.pixels.shape:
        raise DsnError(
            f"{job.source} has the (height, width, channels) {frame.pixels.shape}, but "
            f"{job.clean} has {clean.pixels.shape}. Check --clean."
        )


def _describe_report(report: _FileReport, is_estimated: bool) -> str:
    text = f"{report.frame_count:,} frames, " if report.frame_count > 1 else ""
    if is_estimated:
        text += "estimated "
    text += f"sigma {_describe_range(report.sigmas)}"
    if report.pixel_sigmas != report.sigmas:
        text += f" ({_describe_range(report.pixel_sigmas)} in pixel values)"
    if is_estimated and not report.is_changed:
        text += ", too low to remove, so the pixels are unchanged (--sigma sets a level)"
    return f"{text}; {_describe_scores(np.mean(report.scores, 0))}" if report.scores else text


def _describe_range(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{float(f'{x:.3g}'):g}" for x in (min(values), max(values))))


def _describe_scores(scores: NDArray) -> str:
    noisy_psnr, noisy_ssim, psnr, ssim = scores
    text = f"PSNR {psnr:.2f} dB (input {noisy_psnr:.2f} dB)"
    return text if np.isnan(ssim) else f"{text}, SSIM {ssim:.4f} (input {noisy_ssim:.4f})"
