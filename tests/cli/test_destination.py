"""Tests that `--out` replaces neither a run's data nor a file that the user did not name."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dsn_cli.cli.main import main


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for seed, name in enumerate(("train.csv", "test.csv", "new.csv")):
        values = np.random.default_rng(seed).normal(size=(40, 2))
        pd.DataFrame(values, columns=["x", "y"]).to_csv(directory / name, index=False)
    return directory


def train_on_csv(train_run, directory):
    paths = f"data.path={directory / 'train.csv'}", f"data.test_path={directory / 'test.csv'}"
    overrides = "data.target=y", "recipe=plain", "model.hidden=[2]", "train.epochs=1"
    return train_run("data=csv", *paths, *overrides)


@pytest.fixture(scope="module")
def run(train_run, data_directory):
    return train_on_csv(train_run, data_directory)


@pytest.mark.parametrize("name", ["train.csv", "test.csv", "new.csv"])
@pytest.mark.parametrize("is_link", [False, True])
def test_predictions_never_replace_data(run, data_directory, tmp_path, capsys, name, is_link):
    output = path = data_directory / name
    content = path.read_bytes()
    if is_link:
        (output := tmp_path / "link.csv").symlink_to(path)
    arguments = [str(run.path), str(data_directory / "new.csv"), "--out", str(output), "--force"]
    assert main(["predict", *arguments]) == 2
    assert "Choose another name" in capsys.readouterr().err and path.read_bytes() == content


def test_predictions_never_replace_moved_data(train_run, data_directory, tmp_path):
    run = train_on_csv(
        train_run, original := shutil.copytree(data_directory, tmp_path / "original")
    )
    moved = original.rename(tmp_path / "moved")
    content = (moved / "test.csv").read_bytes()
    arguments = ["predict", str(run.path), str(moved / "new.csv"), "--out"]
    assert main([*arguments, str(moved / "test.csv")]) == 2
    assert (moved / "test.csv").read_bytes() == content
    assert main([*arguments, str(moved / "predictions.csv")]) == 0


@pytest.mark.parametrize(("command", "name"), [("report", "runs.csv"), ("inspect", "layers.csv")])
def test_output_directory_preserves_user_files(run, tmp_path, capsys, command, name):
    arguments = [command, str(run.path), "--out", str(tmp_path)]
    (user_file := Path(tmp_path, name)).write_text("the user's")
    assert main(arguments) == 2
    assert "--force" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [user_file] and user_file.read_text() == "the user's"
    assert main([*arguments, "--force"]) == 0
    assert len(pd.read_csv(user_file)) > 0


@pytest.mark.slow
def test_report_replaces_only_unedited_outputs(run, train_run, data_directory, tmp_path):
    other_run = train_on_csv(train_run, data_directory)
    arguments = ["report", "--out", str(tmp_path), str(run.path)]
    assert main(arguments) == main([*arguments, str(other_run.path)]) == 0
    assert len(pd.read_csv(tmp_path / "runs.csv")) == 2
    (tmp_path / "table.tex").write_text("edited")
    assert main(arguments) == 2
    assert (tmp_path / "table.tex").read_text() == "edited"
