"""Tests of image directories as data sets, and of prediction on images."""

import io

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import ExifTags, Image

from dsn_cli.cli.main import main
from dsn_cli.config.data import DataConfig
from dsn_cli.data.sources import images
from dsn_cli.data.sources.vision import find_class_index
from dsn_cli.errors import DsnError


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


@pytest.fixture
def image_directory(tmp_path):
    """A directory of noisy 6 × 8 images, whose class is the side that is bright."""
    generator = np.random.default_rng(0)
    for name, side in {"=left": slice(4), "right": slice(4, 8)}.items():
        for index in range(20):
            pixels = generator.integers(0, 100, (6, 8), np.uint8)
            pixels[:, side] += 150
            save_image(tmp_path / "set" / name / f"{index:02}.png", pixels)
    return tmp_path / "set"


@pytest.fixture
def load_dataset(make_job):
    return lambda path, *overrides: make_job("data=images", f"data.path={path}", *overrides).dataset


def test_subdirectories_are_classes_and_pixels_are_in_unit_interval(image_directory, load_dataset):
    (image_directory / "right" / "notes.txt").write_text("")
    (image_directory / "right" / "._00.png").write_text("not an image")
    data = load_dataset(image_directory)
    assert (data.interface.input_shape, data.interface.classes) == ((1, 6, 8), ["=left", "right"])
    row, train = data.rows["train"][0], data.splits["train"]
    path = image_directory / data.interface.classes[train.targets[0]] / f"{row % 20:02}.png"
    np.testing.assert_allclose(train.inputs[0, 0], np.asarray(Image.open(path)) / 255, atol=1e-7)
    assert "notes.txt" in data.notes[-1]


def test_mixed_sizes_and_color_modes_get_common_shape(image_directory, load_dataset):
    save_image(image_directory / "right" / "photo.JPG", np.zeros((30, 20, 3), np.uint8))
    assert load_dataset(image_directory).interface.input_shape == (3, 64, 64)
    assert load_dataset(image_directory, "data.image_size=5").interface.input_shape == (3, 5, 5)


@pytest.mark.parametrize("rules", [2, 3])
def test_bit_depth_transparency_and_orientation_are_applied(tmp_path, rules):
    pixels, rotation_exif = np.arange(0, 240, 40, dtype=np.uint8).reshape(2, 3), Image.Exif()
    rotation_exif[ExifTags.Base.Orientation] = 6
    transparent_pixels = np.stack([pixels, np.where(pixels > 0, 255, 0).astype(np.uint8)], -1)
    files = [
        save_image(tmp_path / "16_bit.png", pixels.astype(np.uint16) * 257),
        save_image(tmp_path / "rotated.png", np.rot90(pixels), exif=rotation_exif),
        save_image(tmp_path / "transparent.png", transparent_pixels),
    ]
    actual, notes = images.read_images(files, (1, 2, 3), rules)
    np.testing.assert_array_equal(actual[:, 0], [pixels, pixels, np.where(pixels > 0, pixels, 255)])
    assert not notes


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_rotated_images_determine_upright_input_shape(tmp_path, load_dataset, suffix):
    pixels, rotation_exif = np.arange(0, 240, 40, dtype=np.uint8).reshape(2, 3), Image.Exif()
    rotation_exif[ExifTags.Base.Orientation] = 6
    for name in ("a", "b"):
        save_image(tmp_path / name / f"0.{suffix}", np.rot90(pixels), exif=rotation_exif)
    image = load_dataset(tmp_path).splits["train"].inputs[0, 0]
    np.testing.assert_allclose(image, pixels / 255, atol=1e-7)


def test_invalid_image_directories_raise(image_directory, load_dataset):
    with pytest.raises(DsnError, match=r"limit.*data\.image_size"):
        load_dataset(image_directory, "data.image_size=8000")
    with pytest.raises(DsnError, match="two or more subdirectories"):
        load_dataset(image_directory / "right")
    (image_directory / "right" / "truncated.png").write_bytes(
        (image_directory / "right" / "00.png").read_bytes()[:50]
    )
    with pytest.raises(DsnError, match=r"truncated\.png"):
        load_dataset(image_directory)
    (image_directory / "right").rename(image_directory / "train")
    (image_directory / "=left").rename(image_directory / "test")
    with pytest.raises(DsnError, match="splits, not classes"):
        load_dataset(image_directory)


def test_image_directory_is_predicted_and_scored(image_directory, train_run, capsys):
    run = train_run(
        "data=images", f"data.path={image_directory}", "model=cnn", "model.channels=[4]"
    )
    assert main(["predict", str(run.path), str(image_directory)]) == 0
    stdout, stderr = capsys.readouterr()
    result = pd.read_csv(io.StringIO(stdout))
    assert result.prediction.tolist() == ["'=left"] * 20 + ["right"] * 20
    assert result.file[[0, 39]].tolist() == ["'=left/00.png", "right/19.png"]
    assert "accuracy 100.00% on 40 rows" in stderr
    assert main(["predict", str(run.path), str(run.path / "metrics.csv")]) == 2
    assert "takes images" in capsys.readouterr().err


def test_image_is_scaled_to_digits_white_level(train_run, tmp_path, capsys):
    run = train_run("train.epochs=1")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    assert main(["predict", str(run.path), str(save_image(tmp_path / "one.png", pixels))]) == 0
    expected = run.load_network()(torch.tensor(pixels / 255 * 16)[None]).softmax(1).detach()
    result = pd.read_csv(io.StringIO(capsys.readouterr().out))
    np.testing.assert_allclose(result.iloc[:, 2:], expected, atol=1e-6)


@pytest.fixture
def low_contrast_directory(tmp_path):
    """16-bit stripes whose values all round to the same 8-bit level."""
    generator = np.random.default_rng(0)
    for index in range(60):
        pixels = generator.integers(150, 230, (6, 6), np.uint16)
        pixels[::2] += 120
        name, pixels = ("rows", pixels) if index % 2 else ("columns", pixels.T)
        save_image(tmp_path / "low_contrast" / name / f"{index}.png", pixels)
    return tmp_path / "low_contrast"


def test_low_contrast_16_bit_images_are_classified(low_contrast_directory, train_run, capsys):
    run = train_run(
        "data=images", f"data.path={low_contrast_directory}", "model=cnn", "model.channels=[4]"
    )
    assert run.read_summary()["metrics"]["accuracy/test"] == 1
    assert main(["predict", str(run.path), str(low_contrast_directory)]) == 0
    stdout, stderr = capsys.readouterr()
    assert "accuracy 100.00% on 60 rows" in stderr
    row = pd.read_csv(io.StringIO(stdout)).iloc[0]
    pixels = torch.tensor(np.asarray(Image.open(low_contrast_directory / row.file)) / 65535)
    expected = run.load_network()(pixels[None]).softmax(1)[0].detach()
    np.testing.assert_allclose(row.iloc[2:].astype(float), expected, rtol=1e-3)


def test_rules_version_2_rounds_to_8_bits(low_contrast_directory, train_run, capsys):
    raw = images.load_images(DataConfig(name="images", path=str(low_contrast_directory), rules=2))
    assert raw.inputs.dtype == np.uint8 and (raw.inputs == 1).all()
    run = train_run("data=images", f"data.path={low_contrast_directory}", "train.epochs=1")
    run.write_config(run.read_config().replace_values({"data.rules": 2}))
    assert main(["predict", str(run.path), str(low_contrast_directory)]) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).probability_rows.nunique() == 1


def test_all_pixel_types_keep_their_precision(tmp_path):
    pixels = np.arange(300, 306, dtype=np.uint16).reshape(2, 3)
    (tmp_path / "color.png").write_bytes(imagecodecs.png_encode(np.dstack([pixels] * 3)))
    tifffile.imwrite(tmp_path / "float.tif", pixels / 65535)
    tifffile.imwrite(tmp_path / "signed.tif", pixels.astype(np.int16))
    tifffile.imwrite(tmp_path / "inverted.tif", ~pixels, photometric="miniswhite")
    for channel_count in (1, 3):
        actual, _ = images.read_images(list(tmp_path.iterdir()), (channel_count, 2, 3), rules=3)
        np.testing.assert_allclose(actual, np.broadcast_to(pixels / 257, actual.shape), rtol=1e-6)
    resized, _ = images.read_images([tmp_path / "color.png"], (3, 4, 6), rules=3)
    assert resized.mean() == pytest.approx(pixels.mean() / 257, rel=1e-4)
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([pixels] * 2), photometric="minisblack")
    with pytest.raises(DsnError, match="2 frames"):
        images.read_images([tmp_path / "stack.tif"], (1, 2, 3), rules=3)


@pytest.mark.slow
def test_directory_names_match_mnist_and_fashion_mnist_classes(tmp_path):
    from torchvision.datasets import MNIST, FashionMNIST

    for name in ("0", "7", "other"):
        save_image(tmp_path / name / "image.png", np.zeros((2, 2), np.uint8))
    for classes in (MNIST.classes, FashionMNIST.classes):
        samples = images.read_image_samples(tmp_path, (1, 2, 2), classes, rules=3)
        assert (samples.targets.tolist(), samples.unknown_classes) == ([0, 7, -1], ["other"])
    names = ("T-shirt_top", "t-shirt", "Shirt", "ankle_boot")
    assert [find_class_index(name, FashionMNIST.classes) for name in names] == [0, 0, 6, 9]
    assert find_class_index("0", ["cat", "dog"]) is None


@pytest.mark.parametrize("photometric", ["rgb", "minisblack", "miniswhite"])
def test_premultiplied_and_straight_alpha_give_the_same_image(tmp_path, photometric):
    channel_count = 3 if photometric == "rgb" else 1
    stored = np.full((2, 2, channel_count), 0.25)
    opacity = np.array([[0, 0.2], [0.6, 1]])[..., None]
    brightness = 1 - stored if photometric == "miniswhite" else stored
    expected = 255 * np.moveaxis(brightness * opacity + 1 - opacity, 2, 0)
    for alpha_type, values in {"unassalpha": stored, "assocalpha": stored * opacity}.items():
        samples = (65535 * np.dstack([values, opacity])).round().astype("u2")
        path = tmp_path / f"{alpha_type}.tif"
        tifffile.imwrite(path, samples, photometric=photometric, extrasamples=[alpha_type])
        (result,), _ = images.read_images([path], expected.shape, DataConfig().rules)
        np.testing.assert_allclose(result, expected, atol=0.01)
