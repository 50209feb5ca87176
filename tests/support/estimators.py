"""A table with every kind of column, and equivalent settings of estimators and of `dsn train`."""

import numpy as np
import pandas as pd

from dsn_cli import DeepSplineClassifier, DeepSplineRegressor

QUICK_PARAMETERS = {"hidden": [6], "members": 2, "epochs": 2, "reg_lambda": 1e-3, "device": "cpu"}
QUICK_KEYS = {"train.weight_decay": 0.1, "train.batch_size": 32, "knots.rounds": 0}
QUICK_TABLE_OVERRIDES = (
    "model.hidden=[6]", "model.members=2", "train.epochs=2", "reg.lambda=1e-3",
    *(f"{key}={value}" for key, value in QUICK_KEYS.items()),
)  # fmt: skip


def create_regressor(overrides=None, **parameters):
    parameters = QUICK_PARAMETERS | parameters
    return DeepSplineRegressor(overrides=QUICK_KEYS | (overrides or {}), **parameters)


def create_classifier(overrides=None, **parameters):
    parameters = QUICK_PARAMETERS | parameters
    return DeepSplineClassifier(overrides=QUICK_KEYS | (overrides or {}), **parameters)


def create_mixed_table(row_count=80, seed=0):
    """Return features with text, dates, units and empty cells, and a numeric target `y`."""
    generator = np.random.default_rng(seed)
    minutes = pd.to_timedelta(generator.integers(0, 90 * 1440, row_count), "min")
    frame = pd.DataFrame(
        {
            "size": generator.normal(50, 10, row_count).round(2),
            "rooms": pd.array(generator.integers(1, 6, row_count), "Int64"),
            "city": generator.choice(["Oslo", "Rome", "São Paulo"], row_count),
            "garden": generator.random(row_count) < 0.4,
            "sold": pd.Timestamp("2024-01-01") + minutes,
            "fee": [f"${amount}" for amount in generator.integers(10, 99, row_count)],
        }
    )
    targets = frame["size"] + 9 * frame["garden"] + generator.normal(0, 3, row_count)
    for name in ("rooms", "city", "sold"):
        frame[name] = frame[name].mask(generator.random(row_count) < 0.15)
    return frame, targets.round(3).rename("y")
