"""TIFF files of any pixel type, read and written one frame at a time with tifffile."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    PLANARCONFIG,
    TiffFile,
    TiffPage,
    TiffWriter,
)

from dsn_cli.data.sources.image_io import (
    Frame,
    apply_orientation,
    check_pixel_count,
    decode_frame,
    open_image,
    translate_decoder_errors,
)
from dsn_cli.errors import DsnError

_GRAYSCALE = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # the others are their own inverses
_MAX_CLASSIC_BYTES = 2**32 - 2**28  # pixel bytes without BigTIFF; the remainder is for tags
# Tags that contain no file offsets, and that remain valid when pixel values change.
_COPIED_TAGS = {
    *("DocumentName", "PageName", "PageNumber", "Make", "Model", "Software", "DateTime"),
    *("Artist", "Copyright", "Orientation", "XPosition", "YPosition", "XMP"),
    *("ImageDescription", "IJMetadata", "IJMetadataByteCounts"),
    *("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag"),
    *("GeoKeyDirectoryTag", "GeoDoubleParamsTag", "GeoAsciiParamsTag"),
}


class TiffStack:
    """The frames of a TIFF file, as a context manager. Only the current frame is in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_decoder_errors(path), ExitStack() as cleanup:
            file = self._file = cleanup.enter_context(TiffFile(path))
            first_page, self._frame_count = file.pages.first, len(file.pages)
            # In a truncated series, such as an ImageJ stack over 4 GB, one page has all frames.
            series = file.series if self._frame_count == 1 or file.is_shaped else []
            self._is_truncated = any(entry.is_truncated for entry in series)
            if self._is_truncated:
                if self._frame_count > 1:
                    raise ValueError("it has several series, and one lacks a page for each frame")
                self._frame_count = series[0].size // first_page.size
            cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._frame_count

    def __iter__(self) -> Iterator[Frame]:
        return map(self._read_frame, range(len(self)))

    def write_copy(self, destination: Path, frames: Iterator[Frame]) -> None:
        """Write `frames`, one for each stored frame, with this file's layout and tags."""
        file = self._file
        is_large = len(self) * file.pages.first.nbytes > _MAX_CLASSIC_BYTES
        with TiffWriter(
            destination, bigtiff=is_large, byteorder=file.byteorder, ome=False
        ) as writer:
            for index, frame in enumerate(frames):
                try:
                    self._write_frame(writer, self._get_page(index), frame)
                except (TypeError, ValueError) as error:
                    raise DsnError(
                        f"{self.path} has an invalid TIFF tag ({error}). Save the file again."
                    ) from error

    def _write_frame(self, writer: TiffWriter, page: TiffPage, frame: Frame) -> None:
        file, is_compressed = self._file, page.compression != COMPRESSION.NONE
        # ImageJ and tifffile read an uncompressed series in their formats as one contiguous block.
        continues_series = file.is_imagej or (file.is_shaped and not page.description)
        writer.write(
            **_encode_frame(page, frame),
            **_copy_tags(page, self._get_new_description()),
            compression="zlib" if is_compressed else None,
            contiguous=(self._is_truncated or continues_series) and not is_compressed,
            metadata=None,
        )

    def _get_new_description(self) -> str | None:
        """Return the description with its `truncated` flag cleared, or None if it is unchanged."""
        if not (self._is_truncated and self._file.shaped_metadata):
            return None
        return json.dumps(self._file.shaped_metadata[0] | {"truncated": False})

    def _get_page(self, index: int) -> TiffPage:
        return self._file.pages.first if self._is_truncated else self._file.pages[index].aspage()

    def _read_frame(self, index: int) -> Frame:
        with translate_decoder_errors(self.path):
            page = self._get_page(index)
            check_pixel_count(page.imagelength * page.imagewidth)
            if _has_intensity_samples(page):
                return _decode_samples(page, self._read_samples(page, index))
        with open_image(self.path, index) as image:
            return decode_frame(image, self.path)

    def _read_samples(self, page: TiffPage, index: int) -> NDArray:
        """Return the stored values of frame `index` as (height, width, samples)."""
        if page.imagedepth > 1 or page.dtype is None or page.dtype.kind not in "uif":
            raise ValueError("volumetric pages and complex pixels are not supported")
        if self._is_truncated:
            dtype, offset = page.dtype.newbyteorder(self._file.byteorder), page.dataoffsets[0]
            values = self._file.filehandle.read_array(
                dtype, page.size, offset + index * page.nbytes
            )
        else:
            values = page.asarray()
        planes = values.reshape(page.shaped)[:, 0]  # (planes, height, width, interleaved samples)
        return np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)


def _has_intensity_samples(page: TiffPage) -> bool:
    """Return whether the stored values are intensities. Pillow converts the other pages."""
    if page.photometric not in (*_GRAYSCALE, PHOTOMETRIC.RGB) or np.min(page.bitspersample) < 8:
        return False
    return page.dtype != np.uint8 or EXTRASAMPLE.ASSOCALPHA not in page.extrasamples


def _get_orientation(page: TiffPage) -> int:
    return page.tags.valueof("Orientation", 1)


def _invert(pixels: NDArray) -> NDArray:
    return -pixels if pixels.dtype.kind == "f" else ~pixels


def _decode_samples(page: TiffPage, samples: NDArray) -> Frame:
    samples = apply_orientation(samples, _get_orientation(page))
    if page.photometric not in _GRAYSCALE:
        channel_count = 3
    else:  # unspecified extra samples are further channels
        channel_count = 1 if any(page.extrasamples) else samples.shape[2]
    frame = Frame(
        samples[..., :channel_count],
        samples[..., channel_count:],
        icc_profile=page.iccprofile,
        is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples[:1],
    )
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return replace(frame, pixels=_invert(frame.pixels), is_inverted=True)
    return frame


def _encode_frame(page: TiffPage, frame: Frame) -> dict[str, Any]:
    """Return the arguments of `TiffWriter.write` that store `frame` in the layout of `page`."""
    if frame.is_inverted:
        frame = replace(frame, pixels=_invert(frame.pixels))
    orientation = _get_orientation(page)
    inverse_orientation = _INVERSE_ORIENTATIONS.get(orientation, orientation)
    samples = apply_orientation(frame.concatenate_samples(), inverse_orientation)
    arguments: dict[str, Any] = {"iccprofile": frame.icc_profile}
    if _has_intensity_samples(page):
        arguments |= {"photometric": page.photometric, "extrasamples": page.extrasamples or None}
    else:
        arguments["photometric"] = "rgb" if frame.pixels.shape[2] == 3 else "minisblack"
        arguments["extrasamples"] = [EXTRASAMPLE.UNASSALPHA] * frame.alpha.shape[2] or None
    if samples.shape[2] == 1:
        return arguments | {"data": samples[..., 0]}
    if page.planarconfig == PLANARCONFIG.SEPARATE:
        return arguments | {"data": np.moveaxis(samples, 2, 0), "planarconfig": "separate"}
    return arguments | {"data": samples, "planarconfig": "contig"}


def _copy_tags(page: TiffPage, description: str | None) -> dict[str, Any]:
    """Return the arguments of `TiffWriter.write` that reproduce the metadata of `page`.

    If `description` is given, it replaces the page's description.
    """
    names = _COPIED_TAGS - {"ImageDescription"} if description else _COPIED_TAGS
    resolution = tuple(page.tags.valueof(name, (1, 1)) for name in ("XResolution", "YResolution"))
    has_resolution = "XResolution" in page.tags and all(
        denominator for _, denominator in resolution
    )
    return {
        "resolution": resolution if has_resolution else None,
        "resolutionunit": page.resolutionunit if has_resolution else None,
        "subfiletype": page.subfiletype,
        "description": description,
        "software": False,
        "extratags": [tag.astuple() for tag in page.tags.values() if tag.name in names],
    }
