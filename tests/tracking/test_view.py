"""Tests of the expected MLflow state, without a store."""

import pytest

from dsn_cli.config import Config
from dsn_cli.tracking.view import select_logged_neurons


@pytest.mark.parametrize(
    ("member_count", "expected"),
    [
        (1, ["layer1/000", "layer1/001", "layer1/002", "layer1/003"]),
        (2, ["layer1/000", "layer1/001", "layer2/000", "layer1/002"]),
    ],
)
def test_neurons_are_selected_member_by_member(member_count, expected):
    names = [*(f"layer1/00{index}" for index in range(4)), "layer2/000", "layer2/001"]
    config = Config(model={"members": member_count}, tracking={"max_neurons": 4})
    assert select_logged_neurons(names, config) == expected
