"""Tests of groups, times and copies of test rows in the splits and the folds."""

import itertools

import numpy as np
import pandas as pd
import pytest

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.partition import partition_rows
from dsn_cli.data.row_keys import hash_rows
from dsn_cli.data.sources.files import load_files
from dsn_cli.errors import DsnError
from tests.support.tables import create_normal_table, create_patient_table


@pytest.fixture
def partition_frame(tmp_path):
    """Return a function that gives each split as a DataFrame, the input names and the notes."""

    def partition_table(frame, test_frame=None, seed=0, **settings):
        frame.to_csv(path := tmp_path / "table.csv", index=False)
        if test_frame is not None:
            settings["test_path"] = str(tmp_path / "test.csv")
            test_frame.to_csv(settings["test_path"], index=False)
        settings = {"name": "csv", "rules": 3, "group": "auto", "target": "y"} | settings
        options = ReadOptions(**settings, path=str(path))
        rows, notes = partition_rows(raw := load_files(options), options, seed)
        all_rows = pd.concat([frame, test_frame])
        splits = {name: all_rows.iloc[indices] for name, indices in rows.items()}
        return splits, raw.features, "\n".join(raw.notes + notes)

    return partition_table


def assert_disjoint(splits, column):
    for first, second in itertools.combinations(splits.values(), 2):
        assert not set(first[column].dropna()) & set(second[column].dropna())


def get_sizes(splits):
    return [len(split) for split in splits.values()]


@pytest.mark.parametrize("name", ["patient_id", "CustomerID", "subject", "userid", "ID"])
@pytest.mark.parametrize("is_numeric", [False, True])
def test_repeating_identifier_groups_rows(partition_frame, name, is_numeric):
    frame = create_patient_table()
    frame[name] = frame.pop("patient_id").map(lambda text: int(text[1:]) if is_numeric else text)
    for excluded in ([], [name]):
        splits, features, notes = partition_frame(frame, exclude=excluded)
        assert_disjoint(splits, name)
        assert get_sizes(splits) == [252, 36, 72]
        assert features == ["a", "b", "c"]
        assert f"data.categorical={name}" in notes


def test_non_identifier_columns_do_not_group_rows(partition_frame):
    frame = create_patient_table()
    for settings in ({"categorical": "patient_id"}, {"group": None}):
        splits, features, _ = partition_frame(frame, **settings)
        assert len(features) == 63
        assert splits["train"].patient_id.nunique() == 60
    frame = create_normal_table(300).assign(
        store_id=np.arange(300) % 5, id=range(300), paid=np.arange(300) % 40
    )
    assert partition_frame(frame)[1] == ["a", "b", "c", "store_id", "paid"]


def test_nested_identifiers_group_by_outer_column(partition_frame):
    index = np.arange(600)
    frame = create_normal_table(600).assign(
        order_id=index // 2, customer_id=index // 10, product_id=index % 25
    )
    splits, features, _ = partition_frame(frame)
    assert_disjoint(splits, "customer_id")
    assert "product_id" in features


@pytest.mark.parametrize("name", ["MRN", "USUBJID", "medical_record_number", "PolicyHolder"])
def test_clinical_and_insurance_identifiers_group_rows(partition_frame, name):
    frame = create_patient_table().rename(columns={"patient_id": name})
    assert_disjoint(partition_frame(frame)[0], name)


@pytest.mark.parametrize(
    ("name", "other_name"), [("patient_id", "user_id"), ("customer_id", "product_id")]
)
def test_person_identifier_precedes_crossed_identifier(partition_frame, name, other_name):
    index = np.arange(600)
    frame = create_normal_table(600).assign(**{name: index // 10, other_name: index % 150})
    assert_disjoint(partition_frame(frame)[0], name)


def test_few_unequal_groups_fill_every_split_and_fold(partition_frame):
    frame = create_normal_table(200).assign(site=np.repeat(list("uvwx"), [120, 40, 30, 10]))
    for seed in range(5):
        splits = partition_frame(frame, group="site", seed=seed)[0]
        assert list(splits) == ["train", "val", "test"]
        assert_disjoint(splits, "site")
    folds = [partition_frame(frame, group="site", folds=4, fold=fold)[0] for fold in range(4)]
    assert sorted(set(fold["test"].site).pop() for fold in folds) == list("uvwx")
    with pytest.raises(DsnError, match="in 4 groups are too few for 5 folds"):
        partition_frame(frame, group="site", folds=5)
    with pytest.raises(DsnError, match="in 1 group cannot be split"):
        partition_frame(frame.assign(site="u"), group="site")
    with pytest.raises(DsnError, match="names the target"):
        partition_frame(frame, group="y")


def test_groups_stay_disjoint_with_copies_and_empty_cells(partition_frame):
    frame = create_patient_table()
    frame = pd.concat([frame, frame[:20].assign(patient_id=[f"Q{i}" for i in range(20)])])
    frame = pd.concat([frame, create_normal_table(100, 1).assign(y="ill")], ignore_index=True)
    folds = [partition_frame(frame, folds=3, fold=fold)[0] for fold in range(3)]
    assert sorted(pd.concat(fold["test"] for fold in folds).index) == list(frame.index)
    for splits in folds:
        assert_disjoint(splits, "patient_id")
        assert_disjoint(splits, "a")
        assert 10 < splits["test"].patient_id.isna().sum() < 60


def test_groups_of_test_file_are_excluded_from_training(partition_frame):
    frame = create_patient_table()
    splits, _, notes = partition_frame(frame[10:], frame[:10])
    assert_disjoint(splits, "patient_id")
    assert sum(get_sizes(splits)) == 10 + (~frame.patient_id.isin(frame.patient_id[:10])).sum()
    assert "group that is also in data.test_path" in notes
    is_first = ~frame.duplicated("patient_id")
    with pytest.raises(DsnError, match=r"data\.group=null"):
        partition_frame(frame[~is_first], frame[is_first])


@pytest.fixture
def dated_frame():
    days = np.random.default_rng(0).permutation(np.arange(420) // 7)
    return create_normal_table(420).assign(
        day=pd.Timestamp("2020-12-01") + days * pd.Timedelta("1D")
    )


def assert_ordered(splits):
    for earlier, later in itertools.pairwise(splits.values()):
        assert earlier.day.max() < later.day.min()


def test_latest_rows_are_held_out(partition_frame, dated_frame):
    splits, features, _ = partition_frame(dated_frame, time="day", exclude="day", val_fraction=0.11)
    assert_ordered(splits)
    assert get_sizes(splits) == [287, 49, 84]
    assert features == ["a", "b", "c"]
    three_period_frame = dated_frame.assign(day=np.arange(420) % 3)
    assert get_sizes(partition_frame(three_period_frame, time="day")[0]) == [140, 140, 140]
    with pytest.raises(DsnError, match="1 distinct time cannot be split"):
        partition_frame(three_period_frame.assign(day=1), time="day")
    with pytest.raises(DsnError, match="needs a time in each row, and lacks one in 140 rows"):
        partition_frame(
            three_period_frame.assign(day=three_period_frame.day.replace(1, np.nan)), time="day"
        )


def test_time_folds_train_on_earlier_rows(partition_frame, dated_frame):
    for fold in range(3):
        splits = partition_frame(dated_frame, time="day", folds=3, fold=fold)[0]
        assert_ordered(splits)
        assert len(splits["test"]) == 105
        assert sum(get_sizes(splits)) == 105 * (fold + 2)


def test_explicit_groups_stay_disjoint_in_time_splits(partition_frame):
    index = np.arange(400)
    frame = create_normal_table(400).assign(patient_id=index // 4, day=index // 4 + index % 4 * 3)
    splits = partition_frame(frame, time="day", group="patient_id")[0]
    assert_ordered(splits)
    assert_disjoint(splits, "patient_id")
    assert get_sizes(splits) == [262, 22, 80]
    splits, _, notes = partition_frame(frame, time="day")
    assert sum(get_sizes(splits)) == 400
    assert "To test on new values only, set data.group=patient_id" in notes


def test_copies_of_test_rows_are_excluded_from_training(partition_frame):
    frame = create_normal_table(200).assign(color=["red", "blue", None, "red"] * 50)
    frame.loc[::3, "b"] = np.nan
    splits, _, notes = partition_frame(frame, frame[:30])
    assert sorted([*splits["train"].index, *splits["val"].index]) == list(range(30, 200))
    assert "copies of rows in data.test_path: 30 rows" in notes
    assert sum(get_sizes(partition_frame(frame, frame[:30], rules=2)[0])) == 230
    with pytest.raises(DsnError, match=r"No row of data\.path remains"):
        partition_frame(frame, frame)


@pytest.mark.parametrize(("level_count", "repeats"), [(3, 1), (3, 4), (8, 1)])
def test_chance_matches_of_test_rows_are_not_excluded(partition_frame, level_count, repeats):
    codes = np.random.default_rng(0).integers(level_count, size=(1500, 4))
    frame = pd.DataFrame(codes[:, :3].repeat(repeats, 1)).assign(y=codes[:, 3] % 2)
    assert sum(get_sizes(partition_frame(frame[:1200], frame[1200:])[0])) == 1500


def test_copied_discrete_test_rows_each_remove_one_row(partition_frame):
    codes = np.random.default_rng(0).integers(10, size=(1200, 4))
    frame = pd.DataFrame(codes[:, :3]).assign(y=codes[:, 3] % 2)
    assert sum(get_sizes(partition_frame(frame, frame[:300])[0])) == 1200


def test_row_keys_are_stable():
    values = np.array([[0.1, np.nan, 0.0], [np.nextafter(0.1, 1), -np.nan, -0.0], [0.1, 0, 0]])
    assert hash_rows(values).tolist() == [
        2960055092316456768,
        2960055092316456768,
        1121546001866686041,
    ]
