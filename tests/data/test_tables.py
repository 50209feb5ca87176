"""Tests of table parsing: the accepted variants, the errors and the inferred task."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.sources.files import load_files
from dsn_cli.data.tables import delimited, table
from dsn_cli.errors import DsnError

CLEAN_CSV = """\
length,city,mass,kind
1.5,Zürich,3750,a
-2.25,São Paulo,1200000,b
0.125,Zürich,980,a
4,São Paulo,4100,b
"""
EXPECTED_INPUTS = [[1.5, 0, 1, 3750], [-2.25, 1, 0, 1200000], [0.125, 0, 1, 980], [4, 1, 0, 4100]]
LINES = CLEAN_CSV.splitlines()


@pytest.fixture
def load_table(tmp_path):
    def load_content(content, target="kind", suffix=".csv", **settings):
        path = tmp_path / f"table{suffix}"
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        settings = {"rules": 3, "header": None} | settings
        return load_files(ReadOptions(name="csv", path=str(path), target=target, **settings))

    return load_content


def format_csv(**cells):
    return pd.DataFrame(cells).to_csv(index=False)


def join_notes(raw):
    return "\n".join(raw.notes)


EUROPEAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "semicolons and decimal commas": EUROPEAN_CSV,
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "tabs and decimal commas": EUROPEAN_CSV.replace(";", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "spaces": CLEAN_CSV.replace("São Paulo", '"São Paulo"').replace(",", "  "),
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "no last newline": CLEAN_CSV.rstrip(),
    "decomposed accents": CLEAN_CSV.replace("ü", "u\u0308", 1),
    "padded cells": CLEAN_CSV.replace(",", " , "),
    "quotes after spaces": "\n".join('"' + line.replace(",", '", "') + '"' for line in LINES),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', EUROPEAN_CSV).replace(";", ","),
    "another case": CLEAN_CSV.replace("kind", " KIND "),
    "empty rows": "\n" + CLEAN_CSV.replace("a\n", "a\n\n,,,\n  \n"),
    "rows of commas": CLEAN_CSV + ",,,\n,,,\n",
    "title": "Sizes by kind, 2024\n\n" + CLEAN_CSV,
    "padded title": "kind,,,\n,,,\n" + CLEAN_CSV,
    "Excel's hint": "sep=;\n" + EUROPEAN_CSV,
    "saved index": "\n".join(f"{i or ''},{line}" for i, line in enumerate(LINES)),
    "index saved twice": "\n".join(f"{i or 'Unnamed: 0'},{line}" for i, line in enumerate(LINES)),
    "trailing commas": CLEAN_CSV.replace("\n", ",\n"),
    "trailing commas below the header": "\n".join([LINES[0], *(f"{r}," for r in LINES[1:])]),
    "grouped thousands": CLEAN_CSV.replace("3750", '"3,750"').replace("1200000", '"1,200,000"'),
    "European thousands": EUROPEAN_CSV.replace("3750", "3.750").replace("1200000", "1.200.000"),
    "typeset numbers": CLEAN_CSV.replace("1200000", "1\u202f200\u202f000").replace("-2", "−2"),
}  # fmt: skip


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_same_data(load_table, variant):
    raw = load_table(CSV_VARIANTS[variant])
    assert raw.features == ["length", "city=São Paulo", "city=Zürich", "mass"]
    assert raw.inputs.tolist() == EXPECTED_INPUTS
    assert (raw.classes, raw.targets.tolist()) == (["a", "b"], [0, 1, 0, 1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("980", "heavy"), r"row 3 \(line 4\), column 'mass': 'heavy' is not a"),
        ("Title\n\n" + CLEAN_CSV.replace("\n4,", "\n\nx,"), r"row 4 \(line 8\), column 'length'"),
        (CLEAN_CSV.replace("980", "inf"), r"row 3 .*'mass': inf is too large"),
        (CLEAN_CSV.replace("3750", '"3,750"'), r"row 1 .*ambiguous.*data.decimal=,"),
        ("x;kind\n1.234;a\n2.500;b\n", r"ambiguous.*data.decimal=\."),
        (CLEAN_CSV.replace("\n4,", '\n"4,0",'), r"row 4 .*'4,0'.*data.decimal=,"),
        (CLEAN_CSV.encode("cp1252"), "data.encoding=cp1252"),
        (CLEAN_CSV.encode("utf-16"), "data.encoding=utf-16"),
        (CLEAN_CSV.replace("1.5", "1,5"), "line 2 has 5 cells"),
        ("kind,x,y\na,1,2\nb,1,5,\n", "line 3 has 4 cells"),
        (CLEAN_CSV.replace(",980", ""), "line 4 has 3 cells"),
        (CLEAN_CSV.replace("3750,a", '3750,"a'), "line 2: a quote is not closed"),
        (CLEAN_CSV.replace(",", ":"), "data.separator="),
        (CLEAN_CSV + "3,Total,1208830,\n", "row of totals"),
        (CLEAN_CSV + LINES[0], "'length' is not a number"),
        (CLEAN_CSV.replace("mass", "length"), "2 columns named 'length'"),
        (CLEAN_CSV.replace("kind", "kinds"), "Did you mean 'kinds'"),
        (CLEAN_CSV.replace(",b", ",a"), "always 'a'"),
        (
            format_csv(x=["1 kg", "2 kg", "3 kg", "4 kg"], kind=list("abab")),
            "'1 kg' is not a number",
        ),
        (format_csv(x=["$1", "€2", "$3", "$4"], kind=list("abab")), r"'\$1' is not a number"),
        (format_csv(x=range(6), kind=[0, 1, 0, 1, "oops", 1]), "row 5 .*'oops'.*data.task"),
        (format_csv(kind=list("abab")), "no input column"),
        (LINES[0], "no rows"),
        ("", "is empty"),
    ],
)
def test_invalid_or_ambiguous_file_raises_with_cause(load_table, content, message):
    with pytest.raises(DsnError, match=message):
        load_table(content)


def test_explicit_options_resolve_ambiguous_files(load_table):
    assert load_table(CLEAN_CSV.encode("cp1252"), encoding="cp1252").features[2] == "city=Zürich"
    assert load_table(CLEAN_CSV.replace(",", ":"), separator=":").inputs.tolist() == EXPECTED_INPUTS
    ambiguous_csv = "x;kind\n1.234;a\n2.500;b\n3;a\n4;b\n"
    assert load_table(ambiguous_csv, decimal=",").inputs[:2, 0].tolist() == [1234, 2500]
    assert load_table(ambiguous_csv, decimal=".").inputs[:2, 0].tolist() == [1.234, 2.5]
    raw = load_table(CLEAN_CSV, exclude=["City", "length"], categorical="mass")
    assert raw.features == ["mass=980", "mass=3750", "mass=4100", "mass=1200000"]


@pytest.mark.parametrize("seed", range(5))
def test_random_tables_round_trip_with_small_blocks(load_table, monkeypatch, seed):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 64)
    generator, words = np.random.default_rng(seed), ["a,b", 'say "hi"', "c;d", "two\nlines"]
    numbers = generator.normal(size=(900, 2)) * 10.0 ** generator.integers(-9, 9, (900, 2))
    numbers[generator.random(900) < 0.1, 0] = np.nan
    labels = generator.choice(words[: 4 - seed % 2], 900)
    frame = pd.DataFrame({"u": numbers[:, 0], "kind": labels, "v": numbers[:, 1]})
    separator, decimal = [",.", ";,", "\t.", ",,", "|,"][seed]
    raw = load_table(frame.to_csv(sep=separator, decimal=decimal))
    np.testing.assert_array_equal(
        raw.inputs, np.insert(numbers, 1, np.isnan(numbers[:, 0]), axis=1)
    )
    assert np.array(raw.classes)[raw.targets].tolist() == labels.tolist()


def test_non_numeric_cell_in_later_block_reports_line(load_table):
    rows = [f"{i}.5,{i % 2}" for i in range(300_000)]
    rows[290_000] = "broken,1"
    with pytest.raises(DsnError, match=r"row 290001 \(line 290002\), column 'x'"):
        load_table("\n".join(["x,kind", *rows]))


@pytest.mark.parametrize(
    ("target", "task", "classes"),
    [
        ([10, 2, 10, 2, 2, 10], "auto", ["2", "10"]),
        (["1.0", "0", "1", "0.0", "1.000000e+00", "0"], "auto", ["0", "1"]),
        ([10, 2, 10, 2, 2, 10], "regression", None),
        ([1, 2, 3, 4, 5, 6], "auto", None),
        ([0.5, 1.5] * 3, "auto", None),
        ([0.5, 1.5] * 3, "classification", ["0.5", "1.5"]),
        (["1", "2", "3+"] * 2, "classification", ["1", "2", "3+"]),
        (["EU", "NA", "AS"] * 2, "auto", ["AS", "EU", "NA"]),
        (["None", "mild", "NA"] * 2, "auto", ["None", "mild"]),
    ],
)
def test_task_is_inferred_described_and_overridable(load_table, target, task, classes):
    raw = load_table(format_csv(x=[3, 1, 4, 1, 5, 9], kind=target), task=task)
    assert raw.classes == classes
    assert raw.task_description.startswith("classification" if classes else "regression")
    assert ("inferred" in raw.task_description) == (task == "auto")


def test_multiple_targets_imply_regression(load_table):
    raw = load_table(CLEAN_CSV, ["mass", "length"])
    assert raw.target_names == ["mass", "length"]
    assert raw.targets.tolist() == [[row[3], row[0]] for row in EXPECTED_INPUTS]
    with pytest.raises(DsnError, match="'kind': 'a' is not a number"):
        load_table(CLEAN_CSV, ["mass", "kind"])


def test_empty_cells_get_indicators_and_rows_without_target_are_excluded(load_table):
    raw = load_table("x,c,unused,kind\n1,u,,a\nNA,,,b\n3,v,,\n4,,,a\n7,u,,b\n9,v,,b\n")
    nan = np.nan
    expected = [
        [1, 0, 1, 0, 0],
        [nan, 1, nan, nan, 1],
        [4, 0, nan, nan, 1],
        [7, 0, 1, 0, 0],
        [9, 0, 0, 1, 0],
    ]
    np.testing.assert_array_equal(raw.inputs, expected)
    for note in (
        "for empty cells: 'x', 'c'",
        "empty target: 1 row.",
        "Excluded as empty: 'unused'",
    ):
        assert note in join_notes(raw)


def test_identifiers_are_reported_and_excluded(load_table):
    rows = range(40)
    names, labels = [f"P-{i}" for i in rows], ["a", "b"] * 20
    raw = load_table(
        format_csv(name=names, patientId=rows, year=[1980 + i for i in rows], kind=labels)
    )
    assert raw.features == ["year"]
    assert re.search("identifiers.*'name', 'patientId'", join_notes(raw))
    assert re.search("Row counters.*'year'", join_notes(raw))


def test_near_duplicate_categories_are_reported(load_table):
    raw = load_table(format_csv(x=["male", "Male", "female"] * 2, kind=list("ababab")))
    assert "separate categories: 'Male', 'male'" in join_notes(raw)


def test_parquet_and_npz_match_csv(load_table):
    frame = pd.DataFrame([line.split(",") for line in LINES[1:]], [9, 3, 4, 1], LINES[0].split(","))
    frame = frame.astype({"length": "float32", "city": "category", "mass": int})
    arrays = {name: np.array(frame[name].tolist()) for name in frame}
    for raw in (
        load_table(frame.to_parquet, suffix=".parquet"),
        load_table(lambda path: np.savez(path, **arrays), suffix=".npz"),
    ):
        assert raw.inputs.tolist() == EXPECTED_INPUTS
        assert (raw.classes, raw.targets.tolist()) == (["a", "b"], [0, 1, 0, 1])


def test_npz_matrices_are_groups_of_columns(load_table):
    x, y = np.arange(15.0).reshape(5, 3), np.linspace(0, 1, 10).reshape(5, 2)
    raw = load_table(lambda path: np.savez(path, X=x, y=y, names=list("abc")), "y", ".npz")
    assert (raw.features, raw.target_names) == (["X_0", "X_1", "X_2"], ["y_0", "y_1"])
    assert (raw.inputs.tolist(), raw.targets.tolist()) == (x.tolist(), y.tolist())
    with pytest.raises(DsnError, match=r"y is \(4, 2\)"):
        load_table(lambda path: np.savez(path, X=x, y=y[:4]), "y", ".npz")
    with pytest.raises(DsnError, match="allow_pickle"):
        load_table(lambda path: np.savez(path, X=x.astype(object), y=y), "y", ".npz")


@pytest.mark.parametrize("suffix", [".parquet", ".npz", ".xlsx", ".gz", ".ods"])
def test_content_that_mismatches_suffix_raises(load_table, suffix):
    with pytest.raises(DsnError, match="Cannot read"):
        load_table(CLEAN_CSV, suffix=suffix)


def test_size_limits_apply_before_and_after_encoding(load_table, monkeypatch):
    with pytest.raises(DsnError, match="limit for categories is 1,000"):
        load_table(format_csv(x=[f"c{i % 1001}" for i in range(3003)], kind=["a", "b", "c"] * 1001))
    monkeypatch.setattr(table, "MAX_CELLS", 100)
    with pytest.raises(DsnError, match=r"limit is 100 cells\. Remove columns"):
        load_table(format_csv(x=list("abcdefghij") * 2, kind=["a", "b"] * 10))
    with pytest.raises(DsnError, match="at least 60 rows"):
        load_table("x,kind\n" + "never,parsed,as,a,row\n" * 60)
    monkeypatch.setattr(table, "MAX_BYTES", 10)
    with pytest.raises(DsnError, match="GB"):
        load_table(CLEAN_CSV)


@pytest.mark.parametrize("recipe", ["plain", "table"])
def test_scaling_and_imputation_use_only_training_rows(make_job, tmp_path, recipe):
    x = np.random.default_rng(0).normal(5, 2, 100)
    x[::7] = np.nan
    (path := tmp_path / "t.csv").write_text(format_csv(x=x, y=np.linspace(0, 1, 100)))
    data = make_job("data=csv", f"data.path={path}", "data.target=y", f"recipe={recipe}").dataset
    center, scale = np.nanmean(x[data.rows["train"]]), np.nanstd(x[data.rows["train"]])
    if recipe == "table":
        low, center, high = np.nanpercentile(x[data.rows["train"]], [16, 50, 84])
        scale = (high - low) / 2
    for name, rows in data.rows.items():
        expected = torch.tensor(np.nan_to_num((x[rows] - center) / scale)).float()
        torch.testing.assert_close(data.splits[name].inputs[:, 0], expected)


FIXED_HYPERPARAMETERS = (
    "model.hidden=[16]",
    "reg.lambda=1e-4",
    "train.epochs=30",
    "train.weight_decay=0.5",
)


def test_ill_conditioned_table_trains_accurately(train_run, tmp_path):
    """The table has a constant column, a one-row class, sorted labels and an offset of 1e6."""
    x = np.sort(np.random.default_rng(0).uniform(-1, 1, 400))
    labels = [*np.where(x[:-1] > 0, "high", "low"), "rare"]
    (path := tmp_path / "t.csv").write_text(format_csv(x=1e6 + x / 100, one=1e6, kind=labels))
    run = train_run("data=csv", f"data.path={path}", "data.target=kind", *FIXED_HYPERPARAMETERS)
    assert run.read_summary()["metrics"]["accuracy/test"] > 0.95
    assert run.load_network().interface.classes == ["high", "low", "rare"]


@pytest.mark.slow
def test_empty_cells_are_learned_and_ranked_with_their_column(train_run, tmp_path):
    """The inputs are a yes-or-empty column, and a number with empty cells and outliers."""
    generator = np.random.default_rng(0)
    x, (is_checked, is_empty) = generator.normal(size=400), generator.random((2, 400)) < 0.3
    y = 10 * is_checked + np.where(is_empty, 5, x)
    x[is_empty], x[:3] = np.nan, -999999
    (path := tmp_path / "t.csv").write_text(
        format_csv(pool=np.where(is_checked, "yes", ""), x=x, y=y)
    )
    run = train_run(
        "data=csv",
        f"data.path={path}",
        "data.target=y",
        *FIXED_HYPERPARAMETERS,
        "tracking.plots=true",
    )
    network = run.load_network()
    assert network.interface.features == ["pool=yes", "pool (empty)", "x", "x (empty)"]
    inputs = torch.tensor([[1, 0, 1, 0], [1, 1, 1, 0], [1, 1, -1, 0], [1, 1, np.nan, 1]]).double()
    inputs = torch.where(inputs.isnan(), network.input_scaling.offset, inputs)
    assert network(inputs).flatten().tolist() == pytest.approx([11, 1, -1, 5], abs=0.5)
    assert pd.read_csv(run.path / "plots" / "columns.csv").column.tolist() == ["pool", "x"]


@pytest.mark.slow
def test_registry_import_loads_no_heavy_dependencies():
    code = "import sys, dsn_cli.data.sources.registry; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "pandas", "pyarrow", "PIL"} & set(loaded)
