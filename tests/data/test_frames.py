"""Tests of reading image files as frames, and of writing copies."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from dsn_cli.data.sources import image_io
from dsn_cli.data.sources.frames import open_stack
from dsn_cli.errors import DsnError

IMAGEJ = {"imagej": True, "metadata": {"axes": "TCYX", "unit": "um", "Labels": list("abcdef")}}
LAYOUTS = {
    "float": ((6, 7), "f4", {}),
    "big-endian": ((2, 6, 7), "i2", {"byteorder": ">"}),
    "compressed": ((2, 6, 7), "u2", {"compression": "lzw"}),
    "tiled BigTIFF": ((2, 20, 35), "f8", {"tile": (16, 16), "bigtiff": True}),
    "RGBA": ((2, 6, 7, 4), "u2", {"photometric": "rgb"}),
    "planar": ((3, 6, 7), "u1", {"photometric": "rgb", "planarconfig": "separate"}),
    "five channels": ((6, 7, 5), "u2", {"photometric": "minisblack", "planarconfig": "contig"}),
    "white is zero": ((6, 7), "u2", {"photometric": "miniswhite"}),
    "rotated": ((6, 7), "u2", {"extratags": [(274, "H", 1, 6)]}),
    "description": ((6, 7), "u1", {"description": "5 µm".encode(), "metadata": None}),
    "ImageJ": ((3, 2, 6, 7), "u2", IMAGEJ | {"byteorder": ">"}),
    "truncated ImageJ": ((3, 2, 6, 7), "u2", IMAGEJ | {"truncate": True, "byteorder": ">"}),
    "truncated": ((5, 6, 7), "u2", {"truncate": True}),
    "OME": ((2, 2, 6, 7), "f4", {"ome": True, "metadata": {"axes": "ZCYX", "PhysicalSizeX": 0.3}}),
}


def copy_image(source, destination):
    with open_stack(source) as stack:
        stack.write_copy(destination, iter(stack))
    return destination


def read_pixels(path):
    with open_stack(path) as stack:
        return np.array([frame.pixels for frame in stack])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiff_copy_keeps_values_type_and_metadata(tmp_path, layout):
    shape, dtype, options = LAYOUTS[layout]
    values = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    resolution = {"resolution": ((40000, 3), (20000, 1)), "resolutionunit": "centimeter"}
    tifffile.imwrite(source := tmp_path / "in.tif", values, **options, **resolution)
    copy = copy_image(source, tmp_path / "out.tif")
    with tifffile.TiffFile(source) as expected, tifffile.TiffFile(copy) as actual:
        np.testing.assert_array_equal(actual.asarray(), values, strict=True)
        assert actual.imagej_metadata == expected.imagej_metadata
        assert actual.series[0].axes == expected.series[0].axes
        assert not actual.is_imagej or actual.series[0].dataoffset is not None
        for name in ("resolution", "resolutionunit", "photometric", "extrasamples"):
            assert getattr(actual.pages.first, name) == getattr(expected.pages.first, name)
        description = expected.pages.first.description
        description = description.replace('"truncated": true', '"truncated": false')
        assert actual.pages.first.description == description
    np.testing.assert_array_equal(read_pixels(copy), read_pixels(source))


def test_tiff_copy_preserves_series_shapes(tmp_path):
    stacks = [np.arange(count * 42, dtype="u2").reshape(count, 6, 7) for count in (2, 5)]
    for stack in stacks:
        tifffile.imwrite(source := tmp_path / "in.tif", stack, append=True)
    with tifffile.TiffFile(copy_image(source, tmp_path / "out.tif")) as copy:
        for series, stack in zip(copy.series, stacks, strict=True):
            np.testing.assert_array_equal(series.asarray(), stack)


def test_tiff_copy_preserves_page_sizes_and_descriptions(tmp_path):
    with tifffile.TiffWriter(source := tmp_path / "in.tif") as writer:
        for size in (4, 4, 5):
            writer.write(np.eye(size, dtype="u2"), description=f"size {size}", metadata=None)
    with tifffile.TiffFile(copy_image(source, tmp_path / "out.tif")) as copy:
        pages = [(page.shape, page.description) for page in copy.pages]
    assert pages == [((size, size), f"size {size}") for size in (4, 4, 5)]


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "LA", "RGB"])
@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_tiff_frames_match_pillow_decoding(tmp_path, mode, orientation):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 4, 6, 3), np.uint8)
    first, second = (Image.fromarray(frame).convert(mode) for frame in pixels)
    options = {"save_all": True, "append_images": [second], "tiffinfo": {274: orientation}}
    first.save(source := tmp_path / "in.tif", compression="tiff_lzw", **options)
    with Image.open(source) as image:
        image.seek(1)
        expected = np.atleast_3d(image.convert("L" if mode in ("1", "LA") else "RGB"))
    for path in (source, copy_image(source, tmp_path / "out.tif")):
        np.testing.assert_array_equal(read_pixels(path)[1], expected)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_white_is_zero_pixels_are_inverted(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "in.tif", np.array([[0, 9]], dtype), photometric="miniswhite")
    white_level = np.iinfo(dtype).max
    assert read_pixels(tmp_path / "in.tif").ravel().tolist() == [white_level, white_level - 9]


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_max_pixels_replaces_pillow_limit(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(image_io, "MAX_PIXELS", 100)
    Image.new("L", (10, 10)).save(path := tmp_path / f"image.{suffix}")
    assert read_pixels(path).size == 100 and Image.MAX_IMAGE_PIXELS == 10
    for height in (11, 50):
        Image.new("L", (10, height)).save(path)
        with pytest.raises(DsnError, match=f"{10 * height} pixels, and the limit is 100"):
            read_pixels(path)


@pytest.mark.parametrize("size", [0, 4, 8, 100, 2000, 8400])
def test_truncated_tiff_file_raises(tmp_path, size):
    tifffile.imwrite(path := tmp_path / "truncated.tif", np.ones((5, 40, 40), "u1"))
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DsnError, match=r"truncated\.tif"):
        read_pixels(path)


def test_invalid_tiff_tag_raises(tmp_path):
    tifffile.imwrite(path := tmp_path / "in.tif", np.ones((4, 4), "u1"))
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["ResolutionUnit"].overwrite(99)
    with pytest.raises(DsnError, match="invalid TIFF tag"):
        copy_image(path, tmp_path / "out.tif")
