"""Tests that splits do not leak: duplicate rows, target leakage, test files and folds."""

import numpy as np
import pandas as pd
import pytest

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.partition import partition_rows
from dsn_cli.data.sources.files import load_files
from dsn_cli.errors import DsnError


@pytest.fixture
def partition_frame(tmp_path):
    """Return a function that gives the raw data, each split's rows and all notes of a frame."""

    def partition_table(frame, test_frame=None, seed=0, **settings):
        frame.to_csv(path := tmp_path / "table.csv", index=False)
        if test_frame is not None:
            settings["test_path"] = str(tmp_path / "test.csv")
            test_frame.to_csv(settings["test_path"], index=False)
        options = ReadOptions(**{"name": "csv", "rules": 3} | settings, path=str(path), target="y")
        rows, notes = partition_rows(raw := load_files(options), options, seed)
        assert sorted(np.concatenate(list(rows.values()))) == list(range(len(raw.inputs)))
        return raw, rows, "\n".join(raw.notes + notes)

    return partition_table


def create_random_frame(row_count, column_count=3, has_labels=True):
    generator = np.random.default_rng(row_count)
    frame = pd.DataFrame(generator.normal(size=(row_count, column_count))).add_prefix("x")
    return frame.assign(
        y=generator.choice(["a", "b"], row_count)
        if has_labels
        else generator.normal(size=row_count)
    )


def count_splits_per_row(frame, rows):
    names = pd.concat(pd.Series(name, indices) for name, indices in rows.items())
    return frame.reset_index(drop=True).assign(split=names).groupby("x0").split.nunique()


@pytest.mark.parametrize(("column_count", "has_labels"), [(3, True), (3, False), (1, False)])
def test_duplicate_rows_share_split_and_preserve_split_sizes(
    partition_frame, column_count, has_labels
):
    frame = create_random_frame(200, column_count, has_labels).sample(
        600, replace=True, random_state=0
    )
    frame.insert(0, "id", range(600))
    _, rows, notes = partition_frame(frame)
    assert count_splits_per_row(frame, rows).max() == 1
    assert [len(indices) for indices in rows.values()] == pytest.approx([420, 60, 120], abs=8)
    assert f"same split as their original: {frame.duplicated('x0').sum()} rows" in notes
    assert count_splits_per_row(frame, partition_frame(frame, rules=1)[1]).max() == 3


def test_duplicate_inputs_share_split_regardless_of_targets(partition_frame):
    frame = pd.concat([create_random_frame(100)] * 3).assign(
        y=create_random_frame(300).y.to_numpy()
    )
    assert count_splits_per_row(frame, partition_frame(frame)[1]).max() == 1


def test_frequent_duplicate_row_goes_to_training(partition_frame):
    frame = pd.concat([create_random_frame(140, 8), *[create_random_frame(1, 8)] * 60])
    for seed in range(5):
        assert set(range(140, 200)) <= set(partition_frame(frame, seed=seed)[1]["train"])


def test_chance_duplicates_do_not_change_splits(partition_frame):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.choice(list("uvw"), (900, 3))).assign(
        y=create_random_frame(900).y
    )
    for table in (frame, create_random_frame(900)):
        rows, version_1_rows = partition_frame(table)[1], partition_frame(table, rules=1)[1]
        assert all((rows[name] == version_1_rows[name]).all() for name in version_1_rows)


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize("step", [1, 137, -2])
def test_counter_of_rows_sorted_by_target_is_excluded(partition_frame, has_labels, step):
    frame = (
        create_random_frame(100, has_labels=has_labels)
        .sort_values("y")
        .assign(order_no=np.arange(100) * step)
    )
    raw, _, notes = partition_frame(frame if step != 1 else frame.sample(frac=1, random_state=0))
    assert raw.features == ["x0", "x1", "x2"]
    assert "sorted by the target (data.keep keeps them): 'order_no'" in notes
    assert "order_no" in partition_frame(frame, keep="order_no")[0].features
    assert partition_frame(frame[["order_no", "y"]])[0].features == ["order_no"]


def test_recoded_target_raises_but_strong_predictor_does_not(partition_frame):
    frame = create_random_frame(200).assign(y=lambda f: np.where(f.x0 > 0, "a", "b"))
    recoded = frame.assign(word=frame.y + "!", number=(frame.y == "a") * 5)
    with pytest.raises(DsnError, match=r"recoded: 'word', 'number'.*data.keep=\[word,number\]"):
        partition_frame(recoded)
    assert partition_frame(recoded, exclude=["word", "number"])[0].features == ["x0", "x1", "x2"]
    for settings in ({"keep": ["word", "number"]}, {"rules": 2}):
        notes = partition_frame(recoded, **settings)[2]
        assert "determine the target (data.exclude removes them): 'word', 'number'." in notes
    with pytest.raises(DsnError, match="recoded: 'refund'"):
        partition_frame(frame.assign(refund=frame.x1.where(frame.y == "a")))
    assert (
        "flag"
        in partition_frame(frame.assign(flag=((frame.y == "a") ^ (frame.index < 2)) * 1))[
            0
        ].features
    )
    frame = create_random_frame(200).assign(y=lambda f: f.x0 + f.x1 / 10)
    recoded = frame.assign(cents=(100 * frame.y).round(1), log=-np.log(frame.y + 9))
    with pytest.raises(DsnError, match=r"recoded: 'cents', 'log'\."):
        partition_frame(recoded)
    born = pd.Timestamp("1980-01-01") - (1000 * frame.y).round() * pd.Timedelta("1D")
    assert "born" in partition_frame(frame.assign(born=born))[0].features
    assert "sensor" in partition_frame(frame.assign(sensor=frame.y + frame.x2 / 200))[0].features


@pytest.mark.parametrize("has_labels", [True, False])
def test_folds_test_each_row_once(partition_frame, has_labels):
    frame = pd.concat(
        [
            create_random_frame(100, has_labels=has_labels),
            create_random_frame(100, has_labels=has_labels)[:20],
        ]
    )
    folds = [partition_frame(frame, folds=5, fold=fold)[1] for fold in range(5)]
    assert sorted(np.concatenate([rows["test"] for rows in folds])) == list(range(120))
    for rows in folds:
        assert [len(indices) for indices in rows.values()] == pytest.approx([84, 12, 24], abs=2)
        assert count_splits_per_row(frame, rows).max() == 1
        assert abs((frame.y.iloc[rows["test"]] == "a").sum() - (frame.y == "a").sum() / 5) <= 2
    with pytest.raises(DsnError, match="too few for 9 folds"):
        partition_frame(frame[:8], folds=9)
    with pytest.raises(ValueError, match=r"below data\.folds"):
        partition_frame(frame, folds=5, fold=5)


def test_separate_test_file_uses_training_encoding(partition_frame):
    frame = create_random_frame(50, 1).assign(c=["u", "v"] * 25)
    test_frame = pd.DataFrame({"y": ["b", "", "b"], "C": ["v", "u", "w"], "x0": [7, 8, 9]})
    raw, rows, notes = partition_frame(frame, test_frame)
    assert [len(indices) for indices in rows.values()] == [45, 5, 2]
    np.testing.assert_array_equal(raw.inputs[rows["test"]], [[7, 0, 1], [9, np.nan, np.nan]])
    assert raw.targets[rows["test"]].tolist() == [1, 1]
    assert raw.get_sample_ids()[rows["test"]].tolist() == [1, 3]
    assert "unseen or rare in training: 1 row" in notes
    assert [
        len(indices) for indices in partition_frame(frame, test_frame, folds=5)[1].values()
    ] == [40, 10, 2]
    with pytest.raises(DsnError, match="class that the network lacks: 'z'"):
        partition_frame(frame, test_frame.assign(y="z"))
    with pytest.raises(DsnError, match="missing the target"):
        partition_frame(frame, test_frame.drop(columns="y"))


def test_run_directory_records_source_row_numbers(train_run, tmp_path):
    frame = create_random_frame(60, has_labels=False)
    frame.loc[[0, 7], "y"] = np.nan
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    run = train_run("data=csv", f"data.path={path}", "data.target=y", "train.epochs=1")
    splits, held_out = (pd.read_csv(run.path / name) for name in ("splits.csv", "held_out.csv"))
    assert splits.row.tolist() == (frame.dropna().index + 1).tolist()
    assert held_out.row.tolist() == splits.row[splits.split != "train"].tolist()
    np.testing.assert_allclose(held_out.truth, frame.y[held_out.row - 1])
