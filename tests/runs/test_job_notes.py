"""The notes that a run prints before training."""

import pytest

from tests.support.tables import create_normal_table, write_table

OVERRIDES = ("model.hidden=[4]", "reg.lambda=1e-3", "train.epochs=1")


@pytest.mark.parametrize(
    ("row_count", "override", "is_out_of_fold"),
    [
        (40, "model.members=2", True),
        (40, "model.members=1", False),
        (40, "data.val_fraction=0.2", False),
        (12, "model.members=2", False),
    ],
)
def test_out_of_fold_scores_are_announced(row_count, override, is_out_of_fold, train_run, tmp_path):
    frame = create_normal_table(row_count)
    run = train_run(*write_table(frame, tmp_path / "table.csv", *OVERRIDES, override))
    assert any("out of fold" in note for note in run.read_record()["notes"]) == is_out_of_fold
