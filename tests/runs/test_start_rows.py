"""Tests that rows that `train.start_from` or its ancestors were trained on are never held out."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dsn_cli.runs.stored_data import load_run_dataset
from dsn_cli.training.folds import assign_row_folds
from tests.support.runs import assert_same_run, resume_run, stop_after_steps
from tests.support.tables import create_normal_table, create_patient_table, write_table

QUICK_OVERRIDES = ("train.epochs=2", "reg.lambda=1e-4", "train.weight_decay=0", "model.hidden=[4]")


def get_rows(frame, dataset, *names):
    """Return the index labels of `frame` in the splits `names`."""
    return set(frame.index[np.concatenate([dataset.rows[name] for name in names])])


@pytest.fixture
def train_on_frame(train_run, tmp_path):
    def write_and_train(frame, name, *overrides, **options):
        return train_run(
            *write_table(frame, tmp_path / name, *QUICK_OVERRIDES, *overrides), **options
        )

    return write_and_train


def test_trained_rows_are_tracked_across_reordered_files_and_ancestors(train_on_frame):
    frame = create_normal_table(300)
    frame.loc[::7, "a"] = np.nan
    parent = train_on_frame(frame[:100], "first.csv", "data.val_fraction=0.1")
    trained_rows = get_rows(frame, load_run_dataset(parent), "train")
    child = train_on_frame(frame[100:200], "second.csv", f"train.start_from={parent.path}")
    trained_rows |= get_rows(frame[100:200], load_run_dataset(child), "train")
    assert len(trained_rows) == 140
    shutil.rmtree(parent.path)
    frame = frame.sample(frac=1, random_state=0).round(14)
    frame.loc[:20, "y"] += 1
    run = train_on_frame(frame, "third.csv", f"train.start_from={child.path}", "seed=5")
    dataset = load_run_dataset(run)
    assert not trained_rows & get_rows(frame, dataset, "val", "test")
    assert [len(rows) for rows in dataset.rows.values()] == [210, 30, 60]
    assert len(get_rows(frame, dataset, "train") & set(range(200, 300))) == 70
    folds = assign_row_folds(run.read_config(), dataset, 4).numpy()
    assert set(folds) == {-1, 0, 1, 2, 3}
    held_out_values = dataset.raw.inputs[dataset.rows["train"][folds >= 0], 2]
    assert not frame.b[list(trained_rows)].isin(held_out_values).any()


@pytest.mark.parametrize("data", ["iris", "digits"])
def test_built_in_data_keeps_parent_training_rows(train_run, make_job, data):
    parent = train_run(f"data={data}", *QUICK_OVERRIDES)
    rows = make_job(
        f"data={data}", *QUICK_OVERRIDES, f"train.start_from={parent.path}", "seed=1"
    ).dataset.rows
    parent_rows = load_run_dataset(parent).rows
    assert set(rows["train"]) == set(parent_rows["train"])
    assert len(rows["test"]) == len(parent_rows["test"])


def test_duplicate_rows_are_matched_by_count(train_on_frame):
    frame = create_normal_table(300).clip(-1, 1).round()
    parent = train_on_frame(frame, "first.csv")
    child = train_on_frame(frame, "second.csv", f"train.start_from={parent.path}", "seed=1")
    assert set(load_run_dataset(child).rows["train"]) == set(load_run_dataset(parent).rows["train"])


def test_trained_groups_and_rows_are_excluded_from_test_split(train_on_frame, tmp_path):
    frame = create_patient_table()
    parent = train_on_frame(frame[:180], "first.csv")
    trained_rows = frame.loc[list(get_rows(frame, load_run_dataset(parent), "train"))]
    start_overrides = f"train.start_from={parent.path}", "seed=1"
    held_out_rows = get_rows(
        frame[180:],
        load_run_dataset(train_on_frame(frame[180:], "b.csv", *start_overrides)),
        "test",
    )
    assert held_out_rows
    assert not frame.patient_id[list(held_out_rows)].isin(trained_rows.patient_id).any()
    unrelated_frame = create_normal_table(50, 1).assign(y=["ill", "well"] * 25)
    child = train_on_frame(
        unrelated_frame, "c.csv", *start_overrides, f"data.test_path={tmp_path / 'first.csv'}"
    )
    assert len(load_run_dataset(child).rows["test"]) == 180 - len(trained_rows)


@pytest.mark.slow
def test_missing_parent_row_keys_are_reconstructed_or_reported(train_on_frame):
    frame = create_normal_table(150)
    parent = train_on_frame(frame[:100], "table.csv")
    trained_rows = get_rows(frame, load_run_dataset(parent), "train")
    (parent.path / "rows.npz").unlink()
    start_overrides = f"train.start_from={parent.path}", "seed=1"
    for table, name in ((frame[::-1], "reversed.csv"), (frame, "table.csv")):
        assert not trained_rows & get_rows(
            table, load_run_dataset(train_on_frame(table, name, *start_overrides)), "test"
        )
    child = train_on_frame(frame[::-1], "table.csv", *start_overrides)
    assert any("is missing or changed" in note for note in child.read_record()["notes"])


def test_child_resumes_after_its_parent_is_deleted(train_on_frame):
    frame = create_normal_table(100)
    parent = train_on_frame(frame, "table.csv")
    start_overrides = f"train.start_from={parent.path}", "seed=1"
    uninterrupted_run = train_on_frame(frame, "table.csv", *start_overrides)
    interrupted_run = train_on_frame(
        frame, "table.csv", *start_overrides, should_stop=stop_after_steps(3)
    )
    shutil.rmtree(parent.path)
    resume_run(interrupted_run)
    assert_same_run(interrupted_run, uninterrupted_run)
    splits = (pd.read_csv(run.path / "splits.csv") for run in (interrupted_run, uninterrupted_run))
    pd.testing.assert_frame_equal(*splits)


def test_rows_of_released_parent_are_reconstructed(make_job, tmp_path):
    release_directory = Path(__file__).parents[1] / "released" / "da70bc6"
    parent = shutil.copytree(release_directory / "table", tmp_path / "parent")
    overrides = (
        f"data.path={release_directory / 'houses.csv'}",
        f"train.start_from={parent}",
        "seed=3",
    )
    dataset = make_job("data=csv", *overrides, *QUICK_OVERRIDES[:3]).dataset
    trained_rows = pd.read_csv(parent / "splits.csv").query("split == 'train'").row
    customers = pd.read_csv(release_directory / "houses.csv").customer_id
    expected = customers.index[customers.isin(customers[trained_rows - 1])]
    assert set(dataset.rows["train"]) == set(expected)
    assert list(dataset.rows) == ["train", "val", "test"]
