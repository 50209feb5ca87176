"""Loads clean images of any size, to train a denoiser."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsn_cli.config.data import DataConfig
from dsn_cli.data.messages import format_count
from dsn_cli.data.raw import RawData
from dsn_cli.data.sources.frames import open_stack
from dsn_cli.data.sources.image_io import LUMA_WEIGHTS, get_full_range
from dsn_cli.data.sources.images import (
    MAX_VALUES,
    SUFFIXES,
    find_image_files,
    list_images,
    normalize_file_name,
)
from dsn_cli.errors import DsnError

_BUNDLED = {
    "sklearn": ("datasets/images/china.jpg", "datasets/images/flower.jpg"),
    "matplotlib": ("mpl-data/sample_data/grace_hopper.jpg",),
}
_MIN_SAMPLE_COUNT = 10  # for the default validation and test splits to be non-empty
_MAX_NOISE_FRACTION = 0.5  # as a fraction of the span of the pixel values


class _Sample(NamedTuple):
    """Frames that go to the same split."""

    name: str
    frames: list[NDArray]


@dataclass(frozen=True, kw_only=True)
class Photos(RawData):
    """The images of a denoising data set.

    A row of `inputs` is the digest of a sample, which suffices to split and to identify the data.
    """

    # Each row's frames: (height, width, 1 or `channels`), as uint8, uint16 or float32 in [0, 1].
    frames: list[list[NDArray]]
    channels: int


def load_photos(config: DataConfig) -> Photos:
    """Load the images of `config.path` and `config.test_path`, or else the bundled photographs.

    Raises:
        DsnError: If a path has no images, an image is invalid, or the images exceed `MAX_VALUES`.
    """
    notes: list[str] = []
    samples = _read_samples(config, "path", notes) if config.path else _read_bundled(notes)
    frames = [frame for sample in samples for frame in sample.frames]
    if len(samples) < _MIN_SAMPLE_COUNT and len(frames) > len(samples):
        samples = [block for sample in samples for block in _split_stack(sample)]
        notes.append(
            f"With under {_MIN_SAMPLE_COUNT} files, stacks are split in blocks of consecutive "
            "frames. Similar frames inflate the test score; data.test_path avoids that."
        )
    test_samples = _read_samples(config, "test_path", notes) if config.test_path else []
    has_color = bool(config.path) and any(frame.shape[2] == 3 for frame in frames)
    channel_count = config.channels or (3 if has_color else 1)
    names, stacks = zip(*samples, *test_samples, strict=True)
    rows = [
        [frame if frame.shape[2] <= channel_count else _convert_to_gray(frame) for frame in stack]
        for stack in stacks
    ]
    color_mode = "grayscale" if channel_count == 1 else "color"
    return Photos(
        np.array([list(_compute_digest(row, channel_count)) for row in rows], np.uint8),
        np.zeros((len(rows), 1)),
        test_row_count=len(test_samples),
        task="denoising",
        task_description=f"denoising, from {format_count(len(frames), f'{color_mode} image')}",
        notes=notes + _describe_low_contrast(frames, config.noise),
        row_numbers=np.array(names),
        frames=rows,
        channels=channel_count,
    )


def _read_samples(config: DataConfig, key: str, notes: list[str]) -> list[_Sample]:
    """Return a sample for each image file of the setting `key`, and append to `notes`."""
    path = Path(getattr(config, key))
    root, files = list_images(path)
    if not files:
        raise DsnError(f"{path} contains no images ({', '.join(SUFFIXES)}). Check data.{key}.")
    if non_images := find_image_files(path)[1]:
        first_skipped = str(non_images[0].relative_to(path))
        notes.append(
            f"Excluded as non-images: {len(non_images):,} of the files, such as {first_skipped!r}."
        )
    samples, value_count, rescaled_count = list[_Sample](), 0, 0
    for file in files:
        frames = []
        for pixels in _read_frames(file, config.rules):
            value_count += pixels.size
            if value_count > MAX_VALUES:
                raise DsnError(
                    f"The images in {path} exceed the limit of {MAX_VALUES:,} values in "
                    f"{file.name}. Use fewer images: a denoiser needs only a few million pixels."
                )
            frames.append(pixels)
        if any(frame.dtype not in (np.uint8, np.uint16) for frame in frames):
            rescaled_count += _scale_to_unit_interval(frames, file)
        samples.append(_Sample(normalize_file_name(file.relative_to(root).as_posix()), frames))
    if rescaled_count:
        notes.append(
            f"Scaled to [0, 1] from its minimum and maximum, as its pixel type has no white level: "
            f"{format_count(rescaled_count, 'file')} of data.{key}."
        )
    return samples


def _read_frames(path: Path, rules: int) -> Iterator[NDArray]:
    """Yield arrays (height, width, 1 or 3). For other channel counts, yield each channel."""
    with open_stack(path) as stack:
        for frame in stack:
            pixels = frame.pixels
            if rules < 3 and frame.is_inverted and pixels.dtype == np.uint16:
                pixels = ~pixels  # these rules read 16-bit white-is-zero as stored
            if pixels.shape[2] not in (1, 3):
                yield from np.dsplit(pixels, pixels.shape[2])
            elif pixels.shape[2] == 3 and (pixels == pixels[..., :1]).all():
                yield pixels[..., :1].copy()
            else:
                yield pixels


def _scale_to_unit_interval(frames: list[NDArray], path: Path) -> bool:
    """Replace `frames` by float32 arrays within [0, 1]; return whether that changed the values."""
    if not all(np.isfinite(frame).all() for frame in frames):
        raise DsnError(f"{path} has NaN or infinite pixels. Replace them, or remove the file.")
    low = min(float(frame.min()) for frame in frames)
    high = max(float(frame.max()) for frame in frames)
    is_rescaled = low < 0 or high > 1
    offset, scale = (low, high - low or 1) if is_rescaled else (0, 1)
    for index, frame in enumerate(frames):
        frames[index] = ((frame.astype(np.float64) - offset) / scale).astype(np.float32)
    return is_rescaled


def _split_stack(sample: _Sample) -> list[_Sample]:
    if len(sample.frames) == 1:
        return [sample]
    indices = np.arange(len(sample.frames))
    return [
        _Sample(f"{sample.name} {block[0] + 1}-{block[-1] + 1}", [sample.frames[i] for i in block])
        for block in np.array_split(indices, min(len(indices), _MIN_SAMPLE_COUNT))
    ]


def _compute_digest(frames: list[NDArray], channel_count: int) -> bytes:
    digest = hashlib.sha256()
    for frame in frames:
        digest.update(repr((frame.shape, channel_count)).encode() + frame.tobytes())
    return digest.digest()


def _describe_low_contrast(frames: list[NDArray], noise: float) -> list[str]:
    """Return a warning if `noise` is large for the pixel range, as with 12 bits stored in 16."""
    span = max(float(np.ptp(frame)) / get_full_range(frame.dtype) for frame in frames)
    if not 0 < span < noise / _MAX_NOISE_FRACTION:
        return []
    return [
        f"Warning: the pixel values span only {span:.3g} of their type's range, and data.noise is "
        f"{noise:g} of it. For that fraction of the span, set data.noise={noise * span:.3g}."
    ]


def _read_bundled(notes: list[str]) -> list[_Sample]:
    notes.append(
        "With no data.path, these are the quarters of three sample photographs. For a denoiser "
        "and scores that apply to your images, set data.path=DIRECTORY."
    )
    samples = []
    for package, files in _BUNDLED.items():
        directory = Path(find_spec(package).origin).parent  # type: ignore[union-attr,arg-type]
        for file in files:
            with open_stack(directory / file) as (frame,):
                halves = np.array_split(frame.pixels, 2)
            quarters = [quarter for half in halves for quarter in np.array_split(half, 2, axis=1)]
            samples += [
                _Sample(f"{Path(file).stem} {number}", [quarter])
                for number, quarter in enumerate(quarters, 1)
            ]
    return samples


def _convert_to_gray(pixels: NDArray) -> NDArray:
    luma = pixels @ LUMA_WEIGHTS
    return (luma if pixels.dtype.kind == "f" else luma.round().astype(pixels.dtype))[..., None]
