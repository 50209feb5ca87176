"""Tests of the built-in sources, splitting, scaling and augmentation."""

import dataclasses
import http.server
import pickle
import struct
import threading

import numpy as np
import pytest
import torch

from dsn_cli.config.data import DataConfig
from dsn_cli.data.augment import augment_images
from dsn_cli.data.partition import partition_rows
from dsn_cli.data.raw import RawData
from dsn_cli.data.sources import bundled
from dsn_cli.data.sources.registry import load_source_data
from dsn_cli.errors import DsnError
from dsn_cli.sweeps.plan import make_plan
from dsn_cli.tasks import prepare_dataset


def compose_config(*overrides):
    return make_plan(list(overrides), False).jobs[0].config


def load_dataset(*overrides):
    return prepare_dataset(load_source_data(config := compose_config(*overrides)), config)


def create_idx_files(train_count=60, test_count=20):
    """Return the contents of MNIST's four IDX files by name, with random pixels."""
    generator, files = np.random.default_rng(0), {}
    for prefix, count in (("train", train_count), ("t10k", test_count)):
        pixels = generator.integers(256, size=count * 784, dtype=np.uint8).tobytes()
        labels = bytes(i % 10 for i in range(count))
        files[f"{prefix}-images-idx3-ubyte"] = struct.pack(">4I", 2051, count, 28, 28) + pixels
        files[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2I", 2049, count) + labels
    return files


@pytest.mark.parametrize("name", bundled.NAMES)
def test_bundled_dataset_splits_are_disjoint(name):
    data = load_dataset(f"data={name}")
    rows = np.concatenate(list(data.rows.values()))
    assert sorted(rows) == list(range(len(rows)))
    assert all(split.inputs.isfinite().all() for split in data.splits.values())


@pytest.mark.parametrize(
    ("name", "is_inside"),
    [
        ("circle", lambda x, y: x * x + y * y < 2 / np.pi),
        ("s_shape", lambda x, y: (abs(x - 0.4 * np.sin(-5 * y)) < 0.3) & (abs(y) < 0.8)),
    ],
)
def test_area_labels_match_region_definitions(name, is_inside):
    data = load_dataset(f"data={name}")
    assert [len(split) for split in data.splits.values()] == [1500, 1500, 40_000]
    for split in data.splits.values():
        points = data.input_scaling.denormalize(split.inputs).numpy()
        assert abs(points).max() <= 1 + 1e-6
        assert (is_inside(*points.T) != split.targets.numpy()).mean() < 1e-4


@pytest.mark.parametrize("seed", range(5))
def test_splits_are_seeded_and_stratified_with_rare_class_in_training(seed):
    labels = np.repeat([0, 1, 2], [700, 299, 1])
    raw = RawData(np.zeros((1000, 1)), labels, ["a", "b", "c"], task="classification")
    rows, same_seed_rows, next_seed_rows = (
        partition_rows(raw, DataConfig(name="any"), split_seed)[0]
        for split_seed in (seed, seed, seed + 1)
    )
    for name, fraction in {"train": 0.7, "val": 0.1, "test": 0.2}.items():
        counts = np.bincount(labels[rows[name]], minlength=3)
        np.testing.assert_allclose(counts, fraction * np.array([700, 299, 1]), atol=2)
        assert (rows[name] == same_seed_rows[name]).all()
        assert set(rows[name]) != set(next_seed_rows[name])
    assert 999 in rows["train"]


def test_scaling_is_independent_of_held_out_rows():
    data = prepare_dataset(
        raw := load_source_data(config := compose_config("data=diabetes")), config
    )
    inputs, targets = raw.inputs.copy(), raw.targets.copy()
    for name in ("val", "test"):
        inputs[data.rows[name]], targets[data.rows[name]] = 1e9, -1e9
    perturbed = prepare_dataset(dataclasses.replace(raw, inputs=inputs, targets=targets), config)
    assert torch.equal(perturbed.splits["train"].inputs, data.splits["train"].inputs)
    assert torch.equal(perturbed.splits["train"].targets, data.splits["train"].targets)
    np.testing.assert_allclose(data.input_scaling.scale, raw.inputs[data.rows["train"]].std(0))


def test_zero_fractions_give_only_training_split():
    assert list(load_dataset("data.val_fraction=0", "data.test_fraction=0").splits) == ["train"]


@pytest.fixture
def served_files(monkeypatch):
    """Point torchvision's MNIST at a local HTTP server, and yield its files by name."""
    from torchvision.datasets import MNIST

    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path[1:] in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path[1:], b""))

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(MNIST, "resources", [(name, None) for name, _ in MNIST.resources])
        yield files
        server.shutdown()


@pytest.mark.slow
def test_mnist_is_cached_and_scaled_to_unit_interval(served_files, tmp_path):
    import gzip

    served_files.update(
        {f"{name}.gz": gzip.compress(content) for name, content in create_idx_files().items()}
    )
    downloaded = load_dataset("data=mnist", f"data.root={tmp_path}")
    served_files.clear()
    assert load_dataset("data=mnist", f"data.root={tmp_path}").fingerprint == downloaded.fingerprint
    pixels = np.frombuffer(create_idx_files()["t10k-images-idx3-ubyte"][16:], np.uint8)
    np.testing.assert_allclose(downloaded.splits["test"].inputs.flatten(), pixels / 255, rtol=1e-6)


def test_download_error_names_remedy(served_files, tmp_path):
    with pytest.raises(DsnError, match=r"Cannot download.*404.*data\.root"):
        load_dataset("data=mnist", f"data.root={tmp_path}")


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_cifar_preserves_channel_layout(name, tmp_path, monkeypatch):
    from torchvision import datasets

    dataset_class = getattr(datasets, name)
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    pixels = np.random.default_rng(0).integers(256, size=(10, 3072), dtype=np.uint8)
    (directory := tmp_path / dataset_class.base_folder).mkdir()
    for file, _ in dataset_class.train_list + dataset_class.test_list:
        (directory / file).write_bytes(pickle.dumps({"data": pixels, "labels": [0, 1] * 5}))
    (directory / dataset_class.meta["filename"]).write_bytes(
        pickle.dumps({dataset_class.meta["key"]: ["a", "b"]})
    )
    test = load_dataset(f"data={name.lower()}", f"data.root={tmp_path}").splits["test"]
    np.testing.assert_allclose(test.inputs, pixels.reshape(10, 3, 32, 32) / 255, rtol=1e-6)


def test_augmentation_yields_exactly_all_shifts_and_flips():
    image = torch.arange(1.0, 41).view(2, 4, 5)
    padded = torch.nn.functional.pad(image, [1] * 4)
    crops = [padded[:, i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
    expected = torch.stack([*crops, *(crop.flip(2) for crop in crops)])
    batch = augment_images(image.expand(500, 2, 4, 5), 1, True, torch.Generator().manual_seed(0))
    assert torch.equal(batch.unique(dim=0), expected.unique(dim=0))
