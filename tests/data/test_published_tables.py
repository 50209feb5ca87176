"""Tests of the formats, headers, empty cells, dates and codes that published tables have."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.sources.files import load_files, read_samples
from dsn_cli.errors import DsnError

TREES_CSV = "girth,depth,tree\n5.1,2.9,oak\n8.6,2.2,oak\n2.2,1.6,elm\n3.5,0.5,elm\n"
EXPECTED_INPUTS = [[5.1, 2.9], [8.6, 2.2], [2.2, 1.6], [3.5, 0.5]]
HEADERLESS_CSV = TREES_CSV.partition("\n")[2]
FRAME = pd.read_csv(io.StringIO(TREES_CSV))


@pytest.fixture
def write_table(tmp_path):
    def write_file(content, name="table.csv"):
        path = tmp_path / name
        if isinstance(content, dict):
            content = pd.DataFrame(content).to_csv(index=False)
        content(path) if callable(content) else path.write_text(content, "utf-8")
        return path

    return write_file


def create_options(**settings):
    return ReadOptions(**{"name": "csv", "rules": 3, "header": None} | settings)


@pytest.fixture
def load_table(write_table):
    def load_content(content, target="tree", name="table.csv", **settings):
        return load_files(
            create_options(path=str(write_table(content, name)), target=target, **settings)
        )

    return load_content


@pytest.fixture
def load_samples(write_table):
    """Return a function that reads rows as `dsn predict` does for a network trained on `raw`."""
    return lambda raw, content, **settings: read_samples(
        write_table(content, "new.csv"),
        create_options(as_flags=True, **settings),
        raw.create_interface(),
    )


def join_notes(result):
    return "\n".join(result.notes)


def write_workbook(path):
    with pd.ExcelWriter(path) as workbook:
        FRAME.to_excel(workbook, sheet_name="first", startrow=2, startcol=1, index=False)
        workbook.sheets["first"]["A1"] = "Trees, measured"
        FRAME[:1].to_excel(workbook, sheet_name="second")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv.gz", lambda path: path.write_bytes(gzip.compress(TREES_CSV.encode()))),
        ("t.xlsx", write_workbook),
        (
            "t.data",
            'girth\tdepth tree\n 5.1   2.9\toak \n8.6\t\t2.2 "oak"\n2.2 1.6 elm\n3.5 .5\telm',
        ),
        ("t.data", TREES_CSV.replace(",", "\t").replace("\t2.2", "\t\t2.2")),
        (
            "t.tsv",
            TREES_CSV.replace(",", "\t").replace("girth", "girth in m").replace("oak", "an oak"),
        ),
    ],
)
def test_all_formats_give_same_data(load_table, name, content):
    raw = load_table(content, name=name)
    assert raw.inputs.tolist() == EXPECTED_INPUTS
    assert [raw.classes[code][-3:] for code in raw.targets] == FRAME.tree.tolist()


def test_parquet_directory_adds_partition_columns(load_table, tmp_path):
    raw = load_table(lambda path: FRAME.to_parquet(path, partition_cols=["tree"]), name="parts")
    assert (raw.inputs.tolist(), raw.targets.tolist()) == (
        EXPECTED_INPUTS[2:] + EXPECTED_INPUTS[:2],
        [0, 0, 1, 1],
    )
    samples = read_samples(tmp_path / "parts", create_options(), raw.create_interface())
    assert samples.inputs.tolist() == raw.inputs.tolist()
    with pytest.raises(DsnError, match="no rows"):
        load_table(lambda path: path.mkdir(), name="empty")


def test_truncated_gzip_file_raises(load_table):
    with pytest.raises(DsnError, match="Cannot read"):
        load_table(
            lambda path: path.write_bytes(gzip.compress(TREES_CSV.encode())[:-12]), name="t.gz"
        )


@pytest.mark.parametrize(
    ("content", "target"),
    [
        (HEADERLESS_CSV, "oak"),
        (HEADERLESS_CSV, "3"),
        (HEADERLESS_CSV, "tree"),
        ("5,2,3\n1,7,4\n2,2,9\n", "3"),
        ("a,b\nc,d", "2"),
    ],
)
def test_missing_header_raises_with_remedy(load_table, content, target):
    with pytest.raises(DsnError, match=r"data\.header=false"):
        load_table(content, target)


@pytest.mark.parametrize("header", ["400,410,tree", "2020,2019,tree", "0,1,2"])
def test_numeric_column_names_are_accepted(load_table, header):
    assert (
        load_table(f"{header}\n{HEADERLESS_CSV}", header.split(",")[-1]).inputs.tolist()
        == EXPECTED_INPUTS
    )


@pytest.mark.parametrize(
    "content",
    [
        HEADERLESS_CSV,
        HEADERLESS_CSV.replace(",", ", "),
        HEADERLESS_CSV.replace(",", ";").replace(".", ","),
        HEADERLESS_CSV.replace(",", " \t "),
        f"\n|a title\n{HEADERLESS_CSV}",
    ],
)
def test_headerless_file_keeps_all_rows_and_numbers_columns(load_table, content):
    raw = load_table(content, "3", header=False)
    assert (raw.features, raw.inputs.tolist()) == (["1", "2"], EXPECTED_INPUTS)


def test_headerless_samples_may_omit_target(load_table, load_samples):
    raw = load_table(FRAME.iloc[:, [2, 0, 1]].to_csv(header=False, index=False), "1", header=False)
    assert load_samples(raw, "oak,1,2\n").targets.tolist() == [1]
    assert load_samples(raw, "1,2\n3,4\n").inputs.tolist() == [[1, 2], [3, 4]]
    with pytest.raises(DsnError, match="has 4 columns"):
        load_samples(raw, "oak,1,2,3\n")


def test_question_mark_is_empty_only_in_numeric_columns(load_table):
    raw = load_table({"x": [1, "?", 3, 4, 5], "c": list("a?aba"), "tree": [0, 1, 1, 0, "?"]})
    assert (raw.features, raw.classes) == (["x", "x (empty)", "c=?", "c=a", "c=b"], ["0", "1"])
    np.testing.assert_array_equal(raw.inputs[:, 0], [1, np.nan, 3, 4])


def test_custom_missing_markers_apply_at_prediction(load_table, load_samples):
    cells = {"x": ["-999.0", "lost", 3, 4], "c": ["u", "lost", "v", "u"], "tree": list("abab")}
    with pytest.raises(DsnError, match=r"data\.missing=lost"):
        load_table(cells)
    raw = load_table(cells, missing=[-999, "lost"])
    np.testing.assert_array_equal(
        raw.inputs[:2], [[np.nan, 1, 1, 0, 0], [np.nan, 1, np.nan, np.nan, 1]]
    )
    samples = load_samples(raw, "x,c\n-999,lost\n-,lost", missing="-")
    np.testing.assert_array_equal(samples.inputs, raw.inputs[[1, 1]])


def test_alphanumeric_codes_are_identifiers_but_words_among_numbers_raise(load_table):
    codes = [f"{'KX/' * (i % 4 == 0)}{40000 + 137 * i}" for i in range(24)]
    cells = {"code": codes, "x": np.sin(range(24)), "tree": list("ab") * 12}
    raw = load_table(cells)
    assert raw.features == ["x"]
    assert "identifiers, with a new value in all or most rows: 'code'" in join_notes(raw)
    with pytest.raises(DsnError, match="'about 40000' is not a number"):
        load_table(cells | {"code": [code.replace("KX/", "about ") for code in codes]})


def test_categorical_labels_are_not_normalized(load_table):
    cells = {"x": np.sin(range(6)), "tree": ["1", "1.0", "1.00"] * 2}
    raw = load_table(cells, categorical="tree")
    assert (raw.classes, raw.targets.tolist()) == (["1", "1.0", "1.00"], [0, 1, 2] * 2)


def test_rare_and_unseen_categories_are_imputed_and_counted(load_table, load_samples):
    stops = [f"s{i}" for i in range(25)] * 3 + ["rare"]
    raw = load_table({"stop": stops, "tree": list("ab") * 38})
    assert len(raw.features) == 25
    assert np.isnan(raw.inputs).any(1).tolist() == [False] * 75 + [True]
    samples = load_samples(raw, "stop\nS1\nnew\nrare\nnew\n")
    assert np.isnan(samples.inputs).all(1).tolist() == [False, True, True, True]
    assert "'stop' that was unseen or rare in training: 3 rows, with 'new', 'rare'" in join_notes(
        samples
    )


DATES = pd.to_datetime(["2024-01-02", "2024-02-01", "2024-03-25", "2023-12-31"])
DAYS_SINCE_1970 = [19724, 19754, 19807, 19722]


def create_date_columns(cells):
    return {"day": cells, "tree": list("abab")}


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y-%m-%dT00:00:00Z", "%Y-%m-%d 02:00+02:00", "%d.%m.%Y"),
        *("%m/%d/%Y", "%d/%m/%y", "%m/%d/%Y 12:00 AM", "%d-%b-%y", "%B %d, %Y", "%d %b %Y"),
    ],
)
def test_dates_are_days_since_1970(load_table, date_format):
    raw = load_table(create_date_columns(DATES.strftime(date_format)))
    assert raw.features == ["day", "day (weekday)", "day (month)"]
    assert raw.inputs.tolist() == np.c_[DAYS_SINCE_1970, DATES.day_of_week, DATES.month].tolist()


def test_ambiguous_date_order_raises_unless_specified(load_table, load_samples):
    ambiguous_columns = create_date_columns(["02/01/2024", "01/02/2024", "", "02/01/2024 12:00"])
    with pytest.raises(DsnError, match=r"line 2.*ambiguous order.*data\.date_order=dmy"):
        load_table(ambiguous_columns)
    raw = load_table(ambiguous_columns, date_order="dmy")
    np.testing.assert_array_equal(raw.inputs[:, 0], [19724, 19754, np.nan, 19724.5])
    assert load_samples(raw, "day\n02/01/2024").inputs[0, 0] == 19724
    assert load_samples(raw, "day\n02/01/2024", date_order="mdy").inputs[0, 0] == 19754
    with pytest.raises(DsnError, match="--date-order dmy"):
        load_samples(load_table(create_date_columns(DATES)), "day\n02/01/2024")
    for invalid_date in ("01/25/2024", "31/02/2024", "soon"):
        with pytest.raises(DsnError, match=f"line 5.*'{invalid_date}' is not a date"):
            load_table(
                create_date_columns(["25/01/2024", "26/01/2024", "27/01/2024", invalid_date])
            )


@pytest.mark.parametrize("categorical", [[], ["day"]])
def test_equal_dates_match_across_formats(load_table, load_samples, categorical):
    frame = pd.DataFrame(create_date_columns(DATES))
    raw = load_table(frame.to_parquet, name="t.parquet", categorical=categorical)
    assert load_samples(raw, frame.to_csv()).inputs.tolist() == raw.inputs.tolist()
    if not categorical:
        assert load_table(frame.to_excel, name="t.xlsx").inputs[:, 0].tolist() == DAYS_SINCE_1970


def test_rules_version_1_keeps_original_parsing(load_table):
    cells = {
        "day": ["2024-01-01", "2024-01-02"] * 22,
        "stop": [f"s{i // 2}" for i in range(42)] + ["s0", "rare"],
        "order": range(44),
        "tree": ["1"] * 11 + ["1.0"] * 11 + ["2"] * 22,
    }
    raw = load_table(cells, categorical="tree", rules=1)
    assert raw.classes == ["1", "2"]
    assert {"day=2024-01-01", "stop=rare", "order"} <= set(raw.features)
