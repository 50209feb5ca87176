"""Loads images for classification, from a directory with one subdirectory for each class."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dsn_cli.config.data import DataConfig
from dsn_cli.data.raw import EMPTY_CODE, EncodedSamples, RawData
from dsn_cli.data.sources.frames import is_tiff, open_stack
from dsn_cli.data.sources.image_io import (
    LUMA_WEIGHTS,
    Frame,
    decode_frame,
    get_full_range,
    has_high_bit_depth,
    open_image,
)
from dsn_cli.data.sources.vision import find_class_index
from dsn_cli.errors import DsnError

if TYPE_CHECKING:
    from dsn_cli.networks.network import Network

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_VALUES = 10**9
_MAX_NATIVE_SIZE, _DEFAULT_SIZE = 128, 64
_MAX_SAMPLE_VALUES, _MIN_SAMPLE_IMAGES, _OUTLIER_FRACTION = 2**22, 64, 0.001
_SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def find_image_files(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the images and the other files at any depth, sorted by path, without hidden files."""
    paths = sorted(
        Path(parent, name)
        for parent, _, names in os.walk(directory, followlinks=True)
        for name in names
    )
    files = [
        path for path in paths if path.is_file() and not _is_hidden(path.relative_to(directory))
    ]
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    return images, [path for path in files if path.suffix.lower() not in SUFFIXES]


def list_images(path: Path) -> tuple[Path, list[Path]]:
    """Return the base directory and the images of `path`, which is a directory or one image."""
    return (path.parent, [path]) if path.is_file() else (path, find_image_files(path)[0])


def normalize_file_name(name: str) -> str:
    """Return `name` in Unicode NFC, with "?" for each byte that could not be decoded."""
    return unicodedata.normalize("NFC", name).encode(errors="replace").decode()


def _read_single_frame(path: Path) -> Frame:
    with open_stack(path) as stack:
        if (frame_count := len(stack)) > 1:
            raise DsnError(
                f"{path} has {frame_count:,} frames, and a classifier takes one image per file. "
                "Save each frame as a file."
            )
        (frame,) = stack
    if (channel_count := frame.pixels.shape[2]) not in (1, 3):
        raise DsnError(
            f"{path} has {channel_count} channels, and a classifier takes 1 or 3. "
            "Save each channel as a grayscale image."
        )
    return frame


def _read_pixels(path: Path, shape: tuple[int, ...], rules: int) -> tuple[NDArray, bool]:
    """Return the image with `shape` (see `read_images`), and whether it had another size."""
    from PIL import Image, ImageOps

    if rules > 2 and is_tiff(path):
        return _convert_frame(_read_single_frame(path), shape, path)
    channel_count, height, width = shape
    with open_image(path) as source_image:
        if not (rules > 2 and has_high_bit_depth(source_image)):
            image = ImageOps.exif_transpose(source_image)
            if image.mode == "F" or (image.mode == "I" and source_image.format != "PPM"):
                raise ValueError("data.rules below 3 reads no signed or float pixels")
            if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255
                image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
            if image.has_transparency_data:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            image = image.convert("L" if channel_count == 1 else "RGB")
            if is_resized := image.size != (width, height):
                image = ImageOps.fit(image, (width, height))
            return np.asarray(image).reshape(height, width, -1).transpose(2, 0, 1), is_resized
        frame = decode_frame(source_image, path)
    return _convert_frame(frame, shape, path)


def _convert_frame(frame: Frame, shape: tuple[int, ...], path: Path) -> tuple[NDArray, bool]:
    """Convert `frame` as `_read_pixels` does, but in float32, which preserves 16-bit values."""
    from PIL import Image, ImageOps

    channel_count, height, width = shape
    full_range = get_full_range(frame.pixels.dtype)
    values = frame.pixels.astype(np.float32) / (full_range / 255)
    if not np.isfinite(values).all():
        raise DsnError(f"{path} has NaN or infinite pixels. Replace them, or remove the file.")
    if frame.alpha.size:
        opacity = frame.alpha[..., :1].astype(np.float32) / full_range
        if not frame.is_premultiplied:
            values = values * opacity + 255 * (1 - opacity)
        elif not frame.is_inverted:  # otherwise, the negative of a transparent pixel is white
            values = values + 255 * (1 - opacity)
    planes = (
        np.moveaxis(values, 2, 0) if values.shape[2] <= channel_count else [values @ LUMA_WEIGHTS]
    )
    if is_resized := values.shape[:2] != (height, width):
        planes = [
            np.asarray(ImageOps.fit(Image.fromarray(plane), (width, height))) for plane in planes
        ]
    values = np.broadcast_to(planes, shape)
    if frame.pixels.dtype == np.uint8:
        values = values.round().clip(0, 255).astype(np.uint8)
    return values, is_resized


def read_images(
    files: Sequence[Path], shape: tuple[int, ...], rules: int
) -> tuple[NDArray, list[str]]:
    """Read images for a classifier.

    Args:
        files: The paths, each of a single image.
        shape: The (channels, height, width) to which each image is converted.
        rules: The value of `data.rules`. Below 3, all images are rounded to 8 bits.

    Returns:
        An array (files, *shape) in which 255 is a pixel type's full range, and a note if any image
        was resized. The array is uint8, or float32 if an image has over 8 bits.
    """
    if len(files) * np.prod(shape, dtype=float) > MAX_VALUES:
        raise DsnError(
            f"{len(files):,} images of {' × '.join(map(str, shape))} exceed the limit of "
            f"{MAX_VALUES:,} values. Use fewer images, or train with a lower data.image_size."
        )
    images: NDArray = np.zeros((len(files), *shape), np.uint8)
    resized_count = 0
    for index, path in enumerate(files):
        pixels, is_resized = _read_pixels(path, shape, rules)
        images = images.astype(np.promote_types(images.dtype, pixels.dtype), copy=False)
        images[index] = pixels
        resized_count += is_resized
    size = f"{shape[2]} × {shape[1]}"
    note = f"Resized and center-cropped to {size}: {resized_count:,} of the images."
    return images, [note] if resized_count else []


def fit_intensity_range(images: NDArray, rows: NDArray) -> tuple[float, float]:
    """Return the offset and scale that map nearly all values of `images[rows]` to [0, 1].

    Images with over 8 bits often use a small part of their type's range. `rows` is in random
    order. Quantiles exclude hot pixels, unless the images are otherwise constant.
    """
    sample = images[rows[: max(_MAX_SAMPLE_VALUES // images[0].size, _MIN_SAMPLE_IMAGES)]]
    low, high = np.quantile(sample, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]).tolist()
    return low, high - low or float(np.ptp(sample)) or 255.0


def get_white_level(network: Network) -> float:
    """Return the input of `network` for a white pixel: 16 for scikit-learn's digits, or else 1."""
    return network.input_scaling.scale.item() if network.interface.features else 1.0


def _read_geometry(path: Path, rules: int) -> tuple[tuple[int, ...], bool]:
    """Return the upright (height, width) of an image, and whether it is grayscale."""
    from PIL import ExifTags, Image, ImageOps

    if rules > 2 and is_tiff(path):
        pixels = _read_single_frame(path).pixels
        return pixels.shape[:2], pixels.shape[2] == 1
    with open_image(path) as image:
        size, is_gray = image.size, Image.getmodebase(image.mode) == "L"
        if image.getexif().get(ExifTags.Base.Orientation, 1) <= 4:
            return size[::-1], is_gray
        # Pillow has transposed a TIFF's size, but no other format's.
        return ImageOps.exif_transpose(image).size[::-1] if rules > 1 else size, is_gray


def _choose_shape(files: Sequence[Path], config: DataConfig) -> tuple[int, ...]:
    """Return (channels, height, width) for the data set.

    There is one channel if all images are grayscale. Unless `data.image_size` is set, a common size
    of up to `_MAX_NATIVE_SIZE` is preserved.
    """
    sizes, gray_flags = zip(*{_read_geometry(path, config.rules) for path in files}, strict=True)
    channel_count, side_length = 1 if all(gray_flags) else 3, config.image_size
    if side_length is None and len(set(sizes)) == 1 and max(sizes[0]) <= _MAX_NATIVE_SIZE:
        return channel_count, *sizes[0]
    return channel_count, side_length or _DEFAULT_SIZE, side_length or _DEFAULT_SIZE


def load_images(config: DataConfig) -> RawData:
    """Load the directory `config.path`, in which each subdirectory with images is a class.

    Raises:
        DsnError: If there are fewer than two classes, the subdirectories are named like splits, an
            image is invalid, or the images exceed `MAX_VALUES`.
    """
    if not config.path or not (root := Path(config.path)).is_dir():
        raise DsnError(
            f"data=images needs a directory with one subdirectory per class, but data.path is "
            f"{config.path or 'not set'}. Set data.path=DIRECTORY."
        )
    entries = sorted(path for path in root.iterdir() if not _is_hidden(Path(path.name)))
    skipped_paths = [path for path in entries if not path.is_dir()]
    images_by_class: dict[str, list[Path]] = {}
    for directory in filter(Path.is_dir, entries):
        images, non_images = find_image_files(directory)
        if images:
            images_by_class[normalize_file_name(directory.name)] = images
            skipped_paths += non_images
        else:
            skipped_paths.append(directory)
    if "train" in images_by_class and images_by_class.keys() <= _SPLIT_NAMES:
        raise DsnError(
            f"The subdirectories of {root} are splits, not classes. "
            f"Set data.path={root / 'train'}, and data.test_path to the test directory."
        )
    if len(images_by_class) < 2:
        raise DsnError(
            f"{root} needs two or more subdirectories, one per class, with images "
            f"({', '.join(SUFFIXES)}); it has {len(images_by_class)}. Check data.path."
        )
    files = [path for images in images_by_class.values() for path in images]
    channel_count, height, width = shape = _choose_shape(files, config)
    inputs, notes = read_images(files, shape, config.rules)
    color_mode = "grayscale" if channel_count == 1 else "color"
    description = (
        f"classification into {len(images_by_class)} classes, of {len(files):,} {color_mode} "
        f"images of {width} × {height} (data.image_size sets the size)"
    )
    if skipped_paths:
        first_skipped = skipped_paths[0].relative_to(root)
        notes.append(
            f"Excluded, as they are not images of a class: {len(skipped_paths):,} of the paths, "
            f"such as {str(first_skipped)!r}."
        )
    labels = np.repeat(
        np.arange(len(images_by_class)), [len(images) for images in images_by_class.values()]
    )
    return RawData(
        inputs,
        labels,
        list(images_by_class),
        task="classification",
        task_description=description,
        divisor=255.0,
        notes=notes,
        row_numbers=np.array(
            [normalize_file_name(file.relative_to(root).as_posix()) for file in files]
        ),
    )


def read_image_samples(
    path: Path, shape: tuple[int, ...], classes: Sequence[str], rules: int
) -> EncodedSamples:
    """Read an image or a directory of images for an existing network.

    Args:
        path: An image or a directory. A subdirectory that names a class labels its images.
        shape: The network's input shape, (channels, height, width).
        classes: The network's classes. If there are none, no targets are returned.
        rules: The value of `data.rules`.
    """
    files, non_images = find_image_files(path) if path.is_dir() else ([path], [])
    if not files:
        raise DsnError(f"{path} contains no images. Check the path.")
    images, notes = read_images(files, shape, rules)
    if non_images:
        notes.append(f"Excluded as non-images: {len(non_images):,} of the files.")
    root = path if path.is_dir() else path.parent
    names = [normalize_file_name(file.relative_to(root).as_posix()) for file in files]
    directories = [name.partition("/")[0] if "/" in name else "" for name in names]
    indices = {name: find_class_index(name, classes) for name in set(directories) - {""}}
    labels = [EMPTY_CODE if (index := indices.get(name)) is None else index for name in directories]
    unknown_names = sorted(name for name, index in indices.items() if index is None)
    return EncodedSamples(
        images, np.array(labels) if classes else None, notes, unknown_names, names
    )
