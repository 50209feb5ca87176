"""Decoded image frames, and the image formats that Pillow reads."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from dsn_cli.errors import DsnError

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 250_000_000  # the limit for one frame
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Frame:
    """One upright image in the file's pixel type, in which larger values are brighter."""

    pixels: NDArray  # (height, width, channels)
    alpha: NDArray  # (height, width, 0 or more)
    icc_profile: bytes | None = None
    is_inverted: bool = False  # whether `pixels` is the negative of the stored values
    is_premultiplied: bool = False  # whether `pixels` is already multiplied by the opacity

    def concatenate_samples(self) -> NDArray:
        """Return the channels followed by the alpha channels, as (height, width, samples)."""
        return np.concatenate([self.pixels, self.alpha], 2)


def get_full_range(dtype: np.dtype) -> float:
    """Return the span of a pixel type: 255 for 8 bits, 65,535 for 16 bits and 1 for floats."""
    return 1 if dtype.kind == "f" else 2 ** (8 * dtype.itemsize) - 1


def check_pixel_count(pixel_count: int) -> None:
    """Raise ValueError if a frame of `pixel_count` pixels exceeds `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise ValueError(f"it has {pixel_count:,} pixels, and the limit is {MAX_PIXELS:,}")


@contextmanager
def translate_decoder_errors(path: Path) -> Iterator[None]:
    """Convert any exception from decoding `path` to a DsnError, and suppress warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # each decoder raises its own exception types
        raise DsnError(f"Cannot read the image {path} ({error}). Replace or remove it.") from error


@contextmanager
def open_image(path: Path, frame_index: int = 0) -> Iterator[ImageFile]:
    """Open one frame with Pillow, whose pixel limit is replaced by `MAX_PIXELS`."""
    from PIL import Image

    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with translate_decoder_errors(path), Image.open(path) as image:
            image.seek(frame_index)
            check_pixel_count(image.width * image.height)
            yield image
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def has_high_bit_depth(image: Any) -> bool:
    """Return whether an unloaded Pillow image, other than a TIFF, has over 8 bits per sample."""
    if image.mode.startswith(("I", "F")):
        return True
    if image.format == "PPM" and image.tile[0].codec_name != "raw" and image.mode == "RGB":
        return image.tile[0].args[-1] > 255
    return image.format == "PNG" and ";16" in image.tile[0].args


def decode_frame(image: Any, path: Path) -> Frame:
    """Decode the current frame of the unloaded Pillow `image`, which was opened from `path`."""
    from PIL import ExifTags, Image, ImageOps

    icc_profile = image.info.get("icc_profile") if image.mode != "CMYK" else None
    if image.mode.startswith("RGB") and has_high_bit_depth(image):  # Pillow drops the low 8 bits
        from imagecodecs import png_decode

        if image.format != "PNG":
            raise ValueError("16-bit color is read from PNG and TIFF only")
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        samples = apply_orientation(png_decode(path.read_bytes()), orientation)
    else:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            samples = np.asarray(image, np.float32 if image.mode == "F" else np.uint16)
        else:
            mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
            if image.has_transparency_data:
                mode += "A"
            samples = np.asarray(image if image.mode == mode else image.convert(mode))
    samples = np.atleast_3d(samples)
    channel_count = 1 if samples.shape[2] < 3 else 3
    return Frame(samples[..., :channel_count], samples[..., channel_count:], icc_profile)


def apply_orientation(samples: NDArray, orientation: int) -> NDArray:
    """Return `samples` (height, width, …) upright, for an Exif `orientation` from 1 to 8."""
    samples = samples.swapaxes(0, 1) if orientation > 4 else samples
    samples = samples[:, ::-1] if orientation in (2, 3, 6, 7) else samples
    return samples[::-1] if orientation in (3, 4, 7, 8) else samples


def write_png(path: Path, frame: Frame, dpi: tuple[float, float] | None) -> None:
    """Write a `frame` of 8 or 16 bits. 16-bit color is written without profile and `dpi`."""
    from PIL import Image

    samples = frame.concatenate_samples()
    if samples.dtype.kind == "f":
        raise DsnError("PNG cannot store float pixels. Convert the input to TIFF.")
    if samples.dtype == np.uint8 or samples.shape[2] == 1:
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        image.save(path, "PNG", icc_profile=frame.icc_profile, dpi=dpi)
    else:
        from imagecodecs import png_encode

        path.write_bytes(png_encode(samples))
