"""Tests of `dsn inspect` on tables: the additive form, and input splines by name."""

import re

import numpy as np
import pandas as pd
import pytest

from dsn_cli.cli.main import main
from tests.support.tables import write_table

FIXED_OVERRIDES = (
    "reg.lambda=1e-4",
    "train.weight_decay=0",
    "train.epochs=3",
    "model.dropout=0",
    "train.batch_size=50",
)


def create_frame(seed, spread=1):
    generator, row_count = np.random.default_rng(seed), 200
    frame = pd.DataFrame(
        {
            "age": (40 + spread * generator.integers(-20, 20, row_count)) / 10,
            "=income": generator.normal(3e6, spread * 1e5, row_count).round(2),
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(spread * generator.integers(-300, 300, row_count), "D"),
            "city": generator.choice(["Oslo", "New York", "Rome"], row_count),
        }
    )
    frame["y"] = 1000 * (np.sin(frame.age) + (frame.city == "Rome") + 3)
    for offset, name in enumerate(["=income", "day", "city"]):
        frame.loc[offset::7, name] = None
    return frame


@pytest.fixture(autouse=True)
def omit_activation_plots(monkeypatch):
    monkeypatch.setattr("dsn_cli.reporting.activation_plot.select_layers", lambda layers: [])


def parse_printed_terms(output):
    """Return the intercept (outputs,), and each term's values (outputs,) by name and label."""
    _, intercept_block, *blocks, _ = output.strip().split("\n\n")
    terms = {}
    for title, _, *lines in map(str.splitlines, blocks):
        rows = [re.split(r" {2,}", line.strip()) for line in lines]
        terms[title.split(":")[0]] = {label: np.array(values, float) for label, *values in rows}
    return np.array(intercept_block.split("intercept")[1].split(), float), terms


def evaluate_terms(intercept, terms, frame):
    """Return (rows, outputs) by the rules that `dsn inspect` prints."""
    frame = frame.assign(
        **{"day (weekday)": frame.day.dt.day_of_week, "day (month)": frame.day.dt.month}
    )
    total = np.tile(intercept, (len(frame), 1))
    for name, entries in terms.items():
        cells, empty_value = frame[name], entries.pop("(empty)", 0)
        if name == "city":
            values = np.array([entries.get(cell, 0 * intercept) for cell in cells])
        else:
            x, knots = (
                np.array(data, "datetime64[ms]" if name == "day" else float).astype(float)
                for data in (cells, list(entries))
            )
            values = np.array([np.interp(x, knots, y) for y in np.array([*entries.values()]).T]).T
        total += np.where(cells.isna().to_numpy()[:, None], empty_value, values)
    return total


@pytest.mark.parametrize("kind", ["regression", "poisson", "two classes", "three classes"])
@pytest.mark.slow
def test_additive_terms_reproduce_predictions(train_run, tmp_path, capsys, kind):
    frame, new_frame = create_frame(0), create_frame(1, spread=2).drop(columns="y")
    new_frame.loc[3::7, ["city", "age"]] = "unknown", None
    if "classes" in kind:
        frame["y"] = pd.qcut(frame.y, 2 if kind == "two classes" else 3, labels=False).map(
            "abc".__getitem__
        )
    overrides = ["model.hidden=[]"]
    overrides += ["train.loss=poisson"] if kind == "poisson" else []
    run = train_run(*write_table(frame, tmp_path / "train.csv", *FIXED_OVERRIDES, *overrides))
    new_frame.to_csv(tmp_path / "new.csv", index=False)
    assert (
        main(
            [
                "predict",
                str(run.path),
                str(tmp_path / "new.csv"),
                "--out",
                str(tmp_path / "out.csv"),
            ]
        )
        == 0
    )
    capsys.readouterr()
    assert main(["inspect", str(run.path)]) == 0
    intercept, terms = parse_printed_terms(capsys.readouterr().out)
    assert list(terms) == ["age", "=income", "day", "day (weekday)", "day (month)", "city"]
    assert all(re.fullmatch(r"\d(\.\d)?", knot) for knot in terms["age"])
    stored = pd.read_csv(run.path / "inspect/additive.csv", keep_default_na=False)
    stored = stored[stored.output == stored.output[0]]
    assert "'=income" in set(stored.column)
    printed = [intercept[0], *(values[0] for term in terms.values() for values in term.values())]
    assert stored.value.tolist() == pytest.approx(
        printed, abs=1e-3 if kind == "regression" else 1e-6
    )
    total, predictions = (
        evaluate_terms(intercept, terms, new_frame),
        pd.read_csv(tmp_path / "out.csv"),
    )
    if "classes" in kind:
        odds = np.exp(np.hstack([0 * total, total]) if kind == "two classes" else total)
        actual, expected = odds / odds.sum(1, keepdims=True), predictions.filter(like="probability")
    else:
        actual, expected = (
            np.exp(total) if kind == "poisson" else total,
            predictions[["prediction"]],
        )
    assert np.ptp(actual) > 0.01 * actual.max()
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_ensemble_is_summarized_by_input_name(train_run, tmp_path, capsys):
    overrides = ("model.hidden=[20]", "model.members=2", *FIXED_OVERRIDES)
    run = train_run(*write_table(create_frame(0), tmp_path / "train.csv", *overrides))
    capsys.readouterr()
    assert main(["inspect", str(run.path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 25 and any(line.startswith("city=New York ") for line in lines)
    neurons = pd.read_csv(run.path / "inspect/neurons.csv")
    (age_line,) = (line for line in lines if line.startswith("age "))
    age_neurons = neurons[neurons.input == "age"]
    assert int(age_line.split()[5]) == age_neurons.knots.sum()
    assert age_neurons.member.tolist() == sorted([0, 1] * (len(age_neurons) // 2))
    assert neurons[neurons.layer > 1].input.isna().all() and "'=income" in set(neurons.input)
    assert not (run.path / "inspect/additive.csv").exists()
