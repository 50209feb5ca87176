"""Tests of shaped arrays, and of new data for an existing network."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from dsn_cli import load
from dsn_cli.cli.main import main
from dsn_cli.errors import DsnError
from dsn_cli.runs.stored_data import load_run_dataset

CNN_OVERRIDES = ("model=cnn", "model.channels=[4]", "train.epochs=2")


@pytest.fixture(scope="module")
def signals():
    """NPZ arrays of signals with two channels in different units, and their labels."""
    x = np.random.default_rng(0).normal(size=(60, 2, 16)) * [[1], [1000]] + [[0], [5000]]
    return {"X": x, "y": np.arange(60) % 3}


@pytest.fixture(scope="module")
def write_npz(tmp_path_factory):
    def write_arrays(**arrays):
        np.savez(path := tmp_path_factory.mktemp("arrays") / "data.npz", **arrays)
        return path

    return write_arrays


@pytest.fixture(scope="module")
def signal_run(train_run, write_npz, signals):
    return train_run("data=npz", f"data.path={write_npz(**signals)}", *CNN_OVERRIDES)


def test_shaped_arrays_are_scaled_by_channel(signal_run, signals, make_job, write_npz):
    data = load_run_dataset(signal_run)
    train = signals["X"][data.rows["train"]]
    expected = (train - train.mean((0, 2), keepdims=True)) / train.std((0, 2), keepdims=True)
    np.testing.assert_allclose(data.splits["train"].inputs, expected, atol=1e-5)
    flattened = make_job("data=npz", f"data.path={write_npz(**signals)}").dataset
    assert flattened.interface.input_shape == (32,)


@pytest.mark.slow
def test_signals_are_predicted_certified_and_exported(signal_run, signals, write_npz, capsys):
    x, network = signals["X"][:5].copy(), signal_run.load_network()
    x[0, 1, 3] = np.nan
    assert main(["predict", str(signal_run.path), str(write_npz(other=x))]) == 0
    x[0, 1, 3] = network.input_scaling.offset[1]
    expected = network(torch.tensor(x)).softmax(1).detach()
    result = pd.read_csv(io.StringIO(capsys.readouterr().out))
    np.testing.assert_allclose(result.iloc[:, 1:], expected, atol=1e-6)
    assert main(["predict", str(signal_run.path), str(write_npz(**signals))]) == 0
    assert "on 60 rows" in capsys.readouterr().err
    assert main(["predict", str(signal_run.path), str(write_npz(X=x.transpose(0, 2, 1)))]) == 2
    assert "takes an array of shape (rows, 2, 16)" in capsys.readouterr().err
    assert main(["certify", str(signal_run.path), "--quick"]) == 0
    assert main(["export", str(signal_run.path), "--format", "pt2"]) == 0


@pytest.mark.slow
def test_image_array_is_exempt_from_table_limits(make_job, write_npz):
    x = np.random.default_rng(0).integers(256, size=(10, 1, 150, 150), dtype=np.uint8)
    y = np.r_[np.nan, np.linspace(0, 1, 9)]
    data = make_job("data=npz", f"data.path={write_npz(X=x, y=y, age=y)}", *CNN_OVERRIDES).dataset
    restored = data.input_scaling.denormalize(data.splits["train"].inputs)
    np.testing.assert_allclose(restored, x[1:][data.rows["train"]], atol=1e-3)
    assert "takes only 'X': 'age'" in "".join(data.notes)
    with pytest.raises(DsnError, match="several arrays"):
        make_job("data=npz", f"data.path={write_npz(X=x, Z=x, y=y)}", *CNN_OVERRIDES)
    make_job("data=npz", f"data.path={write_npz(X=x, Z=x, y=y)}", "data.exclude=Z", *CNN_OVERRIDES)


def test_fine_tuning_signals_inherit_scaling_and_classes(signal_run, signals, make_job, write_npz):
    path = write_npz(X=2 * signals["X"], y=np.full(60, 2))
    data = make_job("data=npz", f"data.path={path}", f"train.start_from={signal_run.path}").dataset
    restored = signal_run.load_network().input_scaling.denormalize(data.splits["train"].inputs)
    np.testing.assert_allclose(restored, 2 * signals["X"][data.rows["train"]], atol=1e-2)
    assert (data.splits["train"].targets == 2).all()


@pytest.mark.slow
def test_fine_tuning_table_inherits_encoding(train_run, make_job, tmp_path):
    x = np.random.default_rng(0).normal(size=60)
    frame = pd.DataFrame({"x": x, "c": list("uvw") * 20, "y": list("abcabcabca") * 6})
    frame.to_csv(path := tmp_path / "first.csv", index=False)
    parent_run = train_run("data=csv", f"data.path={path}", "data.target=y", "train.epochs=1")

    def write_new_table(table, *overrides):
        table.to_csv(path := tmp_path / "new.csv", index=False)
        return "data=csv", f"data.path={path}", f"train.start_from={parent_run.path}", *overrides

    new_frame = frame[(frame.c != "u") & (frame.y != "a")].assign(x=lambda f: f.x + 5, extra=1)
    data = load_run_dataset(train_run(*write_new_table(new_frame.iloc[:, ::-1], "train.epochs=1")))
    rows, train = new_frame.iloc[data.rows["train"]], data.splits["train"]
    expected = np.c_[rows.x, rows.c == "u", rows.c == "v", rows.c == "w"]
    restored = parent_run.load_network().input_scaling.denormalize(train.inputs)
    np.testing.assert_allclose(restored, expected, atol=1e-5)
    assert ["abc"[code] for code in train.targets] == rows.y.tolist()
    for arguments, message in [
        ((new_frame.assign(y="d"),), "class that the network lacks: 'd'"),
        ((new_frame.drop(columns="x"),), "is missing 'x'"),
        ((new_frame, "data.target=c"), "for the classification of 'y'"),
    ]:
        with pytest.raises(DsnError, match=message):
            make_job(*write_new_table(*arguments))
    with pytest.raises(DsnError, match="data=iris differ"):
        make_job("data=iris", f"train.start_from={parent_run.path}")


def test_fine_tuning_released_run_preserves_interface(make_job):
    directory = Path(__file__).parents[1] / "released" / "da70bc6"
    parent = load(directory / "table").interface
    start_override = f"train.start_from={directory / 'table'}"
    data = make_job("data=csv", f"data.path={directory / 'houses.csv'}", start_override).dataset
    assert (data.interface, parent.encoding["format"]) == (parent, 2)
    assert data.splits["train"].inputs.shape[1:] == parent.input_shape


def test_fine_tuning_and_test_images_inherit_shape_and_classes(train_run, make_job, tmp_path):
    generator = np.random.default_rng(0)
    for directory, size in {"1/a": 6, "1/b": 6, "2/b": 9, "3/c": 6}.items():
        (tmp_path / directory).mkdir(parents=True)
        for index in range(5):
            pixels = generator.integers(256, size=(size, size), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / directory / f"{index}.png")
    run = train_run(
        "data=images", f"data.path={tmp_path}/1", f"data.test_path={tmp_path}/2", *CNN_OVERRIDES
    )
    held_out = pd.read_csv(run.path / "held_out.csv").query("split == 'test'")
    assert held_out.file.tolist() == [f"b/{index}.png" for index in range(5)]
    start_overrides = ("data=images", f"train.start_from={run.path}")
    train = make_job(*start_overrides, f"data.path={tmp_path}/2").dataset.splits["train"]
    assert train.inputs.shape[1:] == (1, 6, 6)
    assert 0.5 < train.inputs.max() <= 1
    assert (train.targets == 1).all()
    with pytest.raises(DsnError, match="class that the network lacks: 'c'"):
        make_job(*start_overrides, f"data.path={tmp_path}/3")
