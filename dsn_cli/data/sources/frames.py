"""Image files of every supported format as sequences of frames."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

from dsn_cli.data.sources.image_io import (
    Frame,
    decode_frame,
    open_image,
    translate_decoder_errors,
    write_png,
)

_TIFF_BYTE_ORDERS = (b"II", b"MM")


class Stack(Protocol):
    """The frames of one open file."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Frame]: ...

    def write_copy(self, destination: Path, frames: Iterator[Frame]) -> None:
        """Write `frames`, one for each stored frame, losslessly and with the file's metadata."""


class _SingleImage:
    """A `Stack` for an image file that is not a TIFF. Its copy is written as a PNG."""

    def __init__(self, path: Path) -> None:
        with open_image(path) as image:
            if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
                raise ValueError("it has several frames, which are read from TIFF only")
            self._dpi, self._frame = image.info.get("dpi"), decode_frame(image, path)

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Frame]:
        yield self._frame

    def write_copy(self, destination: Path, frames: Iterator[Frame]) -> None:
        (frame,) = frames
        write_png(destination, frame, self._dpi)


def is_tiff(path: Path) -> bool:
    """Return whether the file starts with a TIFF byte order mark, regardless of its suffix."""
    with translate_decoder_errors(path), path.open("rb") as file:
        return file.read(2) in _TIFF_BYTE_ORDERS


def open_stack(path: Path) -> AbstractContextManager[Stack]:
    """Open an image file. Errors in decoding it are raised as DsnError."""
    if not is_tiff(path):
        return nullcontext(_SingleImage(path))
    from dsn_cli.data.sources.tiff_io import TiffStack  # tifffile is slow to import

    return TiffStack(path)


def get_lossless_name(path: Path) -> Path:
    """Return `path` with the suffix of the format that `Stack.write_copy` writes for it."""
    return path if path.suffix.lower() in (".png", ".tif", ".tiff") else path.with_suffix(".png")
