"""Tests that empty cells, units, codes and times have the same meaning in every file format."""

import json
from datetime import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dsn_cli.config.data import ReadOptions
from dsn_cli.data.sources.files import load_files, read_samples
from dsn_cli.data.tables import named_columns
from dsn_cli.data.tables.encoding import apply_schema_options, encode_samples
from dsn_cli.data.tables.formats import MemoryTable
from dsn_cli.data.tables.source import TrainingTable
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface
from dsn_cli.networks.table_schema import TableSchema

NAN = np.nan
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "npz": lambda frame, path: np.savez(
        path, **{name: convert_to_array(frame[name]) for name in frame}
    ),
}


def create_options(**settings):
    return ReadOptions(**{"name": "csv", "rules": 3} | settings)


def convert_to_array(series):
    return series.to_numpy(str if series.dtype.kind == "O" else None)


def create_frame(values):
    """Return the input column `x` and an unrelated regression target `y`."""
    return pd.DataFrame({"x": values, "y": np.sin(np.arange(len(values)) * 2.5)})


@pytest.fixture
def write_table(tmp_path):
    def write_file(values, file_format):
        frame = values if isinstance(values, pd.DataFrame) else create_frame(values)
        WRITERS[file_format](frame, path := tmp_path / f"table.{file_format}")
        return path

    return write_file


def load_path(path, **settings):
    return load_files(create_options(path=str(path), target="y", **settings))


@pytest.fixture
def load_table(write_table):
    return lambda values, file_format="csv", **settings: load_path(
        write_table(values, file_format), **settings
    )


@pytest.fixture
def load_samples(write_table):
    return lambda raw, values, file_format="csv": read_samples(
        write_table(values, file_format), create_options(as_flags=True), raw.create_interface()
    )


@pytest.mark.parametrize("file_format", ["csv", "parquet", "xlsx", "npz"])
def test_numeric_column_with_empty_cells_gets_indicator(load_table, file_format):
    raw = load_table([1.5, NAN, 2.5], file_format)
    assert (raw.features, raw.create_interface().get_numeric_mask()) == (
        ["x", "x (empty)"],
        [True, False],
    )
    np.testing.assert_array_equal(raw.inputs, [[1.5, 0], [NAN, 1], [2.5, 0]])


def test_indicator_marks_empty_cells_but_not_unknown_categories(load_table, load_samples):
    raw = load_table(["yes", None, "yes", None])
    assert raw.features == ["x=yes", "x (empty)"]
    samples = load_samples(raw, ["yes", None, "maybe"])
    np.testing.assert_array_equal(samples.inputs, [[1, 0], [NAN, 1], [NAN, NAN]])


@pytest.mark.parametrize("values", [[1.5, 2.5], ["a", "b"], ["1:30", "2:30"], ["$1", "$2"]])
def test_complete_column_has_no_indicator_and_accepts_empty_cells(load_table, load_samples, values):
    raw = load_table(values * 2)
    assert not raw.create_interface().get_columns()[0].has_indicator
    samples = load_samples(raw, [None, values[0]])
    assert np.isnan(samples.inputs[0]).all()
    assert samples.inputs[1].tolist() == raw.inputs[0].tolist()


def test_sparse_identifier_keeps_only_indicator(load_table, load_samples):
    raw = load_table([f"cabin {index}" if index % 2 else None for index in range(60)])
    assert (raw.features, raw.inputs[:, 0].tolist()) == (["x (empty)"], [1, 0] * 30)
    samples = load_samples(raw, ["another cabin", None])
    assert (samples.inputs.tolist(), samples.notes) == ([[0], [1]], [])


def test_empty_cells_in_rows_without_target_add_no_indicator(load_table):
    assert load_table(pd.DataFrame({"x": [1, 2, NAN], "y": [0.5, 1, NAN], "z": 1})).features == [
        "x",
        "z",
    ]


BOOLEAN_FORMS = [
    ([False, True], "csv"),
    ([False, True], "parquet"),
    ([False, True], "xlsx"),
    ([False, True], "npz"),
    (["FALSE", "TRUE"], "csv"),
    ([0, 1], "parquet"),
    ([0.0, 1.0], "csv"),
]


@pytest.mark.parametrize(("values", "file_format"), BOOLEAN_FORMS)
def test_booleans_match_0_and_1_as_inputs_and_labels(load_table, load_samples, values, file_format):
    raw = load_table(pd.DataFrame({"x": values * 2, "y": values[::-1] * 2}), file_format)
    assert raw.inputs[0].tolist() != raw.inputs[1].tolist()
    for new_values, new_format in BOOLEAN_FORMS:
        samples = load_samples(raw, pd.DataFrame({"x": new_values, "y": new_values}), new_format)
        assert (samples.inputs.tolist(), samples.targets.tolist()) == (
            raw.inputs[:2].tolist(),
            [0, 1],
        )


def test_boolean_spellings_merge_into_one_category(load_table, load_samples):
    values = ["True", "1", "0", "False", "true"] * 2
    raw = load_table(pd.DataFrame({"x": values, "y": values}))
    assert raw.inputs[:, 1].tolist() == raw.targets.tolist() == [1, 1, 0, 0, 1] * 2
    assert len(raw.features) == len(raw.classes) == 2
    assert np.isnan(load_samples(load_table([1, 2, 3], categorical="x"), [True]).inputs).all()


SECONDS = [8400, 90_060, -3600, 0]
DURATIONS = pd.to_timedelta(SECONDS, unit="s")
DURATION_FORMS = [
    *((DURATIONS.as_unit(unit), "parquet") for unit in ("s", "ms", "us", "ns")),
    (DURATIONS, "csv"),
    (DURATIONS, "npz"),
    ([str(duration) for duration in DURATIONS.to_pytimedelta()], "csv"),
    (["2:20:00", "25:01:00", "-1:00:00", "0:00:00"], "csv"),
    (["2h 20m", "1d 1h 1min", "-60 mins", "0m"], "csv"),
    (["140 Minutes", "P1DT1H1M", "-1 hr", "PT0S"], "csv"),
]


@pytest.mark.parametrize(("values", "file_format"), DURATION_FORMS)
def test_durations_are_seconds_in_any_unit(load_table, load_samples, values, file_format):
    assert load_table(values, file_format).inputs[:, 0].tolist() == SECONDS
    raw = load_table(DURATIONS, "parquet")
    assert load_samples(raw, values, file_format).inputs[:, 0].tolist() == SECONDS


def test_numpy_units_above_seconds_are_converted(tmp_path):
    hours = np.array([1, 30], "m8[h]")
    np.savez(path := tmp_path / "t.npz", x=hours, z=np.datetime64(0, "h") + hours, y=[0.5, 1])
    assert load_path(path).inputs[:, :2].tolist() == [[3600, 1 / 24], [108_000, 1.25]]


TIMES = [time(0, 20), time(12, 5), time(17, 0)]


@pytest.mark.parametrize(
    ("values", "file_format"),
    [
        (TIMES, "parquet"),
        (TIMES, "xlsx"),
        (["00:20", "12:05", "17:00"], "csv"),
        (["12:20 AM", "12:05:00 p.m.", "5PM"], "csv"),
    ],
)
def test_times_of_day_are_seconds_since_midnight(load_table, load_samples, values, file_format):
    expected = [1200, 43_500, 61_200]
    assert load_table(values, file_format).inputs[:, 0].tolist() == expected
    raw = load_table(["01:00", "02:00"])
    assert load_samples(raw, values, file_format).inputs[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("values", "unit", "expected"),
    [
        (["$788.31", "$1,438.94", "-$5", "($2.50)", "0"], "$", [788.31, 1438.94, -5, -2.5, 0]),
        (["$52,000", "$950"], "$", [52_000, 950]),
        (["1.438,94 €", "5\u00a0€", "-0,5€"], "€", [1438.94, 5, -0.5]),
        (["R$ 3", "R$ -4"], "R$", [3, -4]),
        (["29.4%", "-1 %", "0"], "%", [29.4, -1, 0]),
    ],
)
def test_numbers_with_common_unit_sign_are_numeric(
    load_table, load_samples, values, unit, expected
):
    frame = pd.DataFrame({"x": values, "y": range(len(values))})
    raw = load_table(frame)
    assert (raw.inputs[:, 0].tolist(), raw.create_interface().get_columns()[0].unit) == (
        expected,
        unit,
    )
    assert load_samples(raw, frame, "parquet").inputs[:, 0].tolist() == expected


@pytest.mark.parametrize("number_format", ["0.0%", '0.0"%"', "General"])
def test_only_percent_format_disambiguates_workbook_numbers(load_table, tmp_path, number_format):
    with pd.ExcelWriter(path := tmp_path / "new.xlsx") as writer:
        create_frame([0.25]).to_excel(writer, index=False, startcol=1)
        writer.book.active["B2"].number_format = number_format
    arguments = path, create_options(), load_table(["5%", "6%"]).create_interface()
    if number_format == "0.0%":
        assert read_samples(*arguments).inputs.item() == 25
    else:
        with pytest.raises(DsnError, match="percentage or a fraction"):
            read_samples(*arguments)


def test_currency_sign_is_optional_at_prediction(load_table, load_samples):
    assert load_samples(load_table(["$1", "$2"]), [7.5], "parquet").inputs.item() == 7.5
    assert load_samples(load_table([1, 2]), ["$7.50"]).inputs.item() == 7.5


@pytest.mark.parametrize(("pattern", "factor"), [("${}", 1), ("{}%", 1), ("{} min", 60)])
def test_target_with_unit_implies_regression(load_table, load_samples, pattern, factor):
    frame = pd.DataFrame({"x": np.sin(range(30)), "y": [pattern.format(i) for i in range(30)]})
    raw = load_table(frame)
    assert (raw.task, raw.targets[:, 0].tolist()) == ("regression", [factor * i for i in range(30)])
    assert load_samples(raw, frame[3:4]).targets.item() == 3 * factor


MANY_PRICES = [f"${index}" for index in range(40)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["59:30", "1:02:11"], "'59:30' can be hours and minutes, or minutes and seconds.*h:mm:ss"),
        ([*MANY_PRICES, "€5"], r"'€5' is not in \$.*Convert"),
        ([*MANY_PRICES, "free"], "'free' is not a number.*data.missing=free"),
        (["€1,459", "€2,100"], "'1,459' is ambiguous.*data.decimal"),
        (["5m", "6m", "7m"], "'5m' is not a number"),
        (["5%", "0.05"], "'0.05' can be a percentage or a fraction"),
        ([f"{index} min" for index in range(40)] + ["long"], "'long' is not a duration"),
        (
            [f"01/13/{year:02}" for year in range(100)],
            "'01/13/00' has a two-digit year.*four-digit",
        ),
        ([21, 26, 31] * 5 + ["2l"], "'2l' is not a number.*data.categorical=x"),
    ],
)
def test_ambiguous_training_column_raises(load_table, values, message):
    with pytest.raises(DsnError, match=f"column 'x': {message}"):
        load_table(values)


@pytest.mark.parametrize(
    ("values", "new_value", "message"),
    [
        (["5%", "6%"], "0.05", "percentage or a fraction"),
        ([0.05, 0.06], "5%", "has a percent sign"),
        (["$5", "$6"], "£5", r"is not in \$"),
        ([5, 6], "5 min", "is not a number"),
        (DURATIONS, "90", "is not a duration.*90 min"),
        (DURATIONS, "0.259", "is a number without a unit.*cell format"),
        (DURATIONS, "1:30", "hours and minutes, or minutes and seconds"),
        (["45:30", "12:10"], "0:45:30", "does not have two fields"),
        (["01/13/20", "01/13/25"], "01/13/1922", "another century.*2020 to 2025"),
        (["1900-01-13", "2020-01-13"], "01/13/10", "two-digit year"),
        (["2024-01-01 10:00+01:00", "2024-01-01 11:00+01:00"], "2024-01-01 10:00", "no time zone"),
        (["2024-01-01 10:00", "2024-01-01 11:00"], "2024-01-01 10:00+01:00", "has a time zone"),
    ],
)
def test_ambiguous_prediction_value_raises(load_table, load_samples, values, new_value, message):
    with pytest.raises(DsnError, match=f"column 'x': '.*' .*{message}"):
        load_samples(load_table(values), [new_value])


@pytest.mark.parametrize("date_format", ["%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%m/%d/%y 00:00"])
@pytest.mark.parametrize("years", [range(1945, 2000), range(1925, 2006), [1970, 2024]])
def test_two_digit_years_equal_four_digit_years(load_table, load_samples, date_format, years):
    dates = pd.to_datetime([f"{year}-03-25" for year in years])
    short_year_data, full_year_data = load_table(dates.strftime(date_format)), load_table(dates)
    assert short_year_data.inputs.tolist() == full_year_data.inputs.tolist()
    assert (
        load_samples(short_year_data, dates, "parquet").inputs.tolist()
        == full_year_data.inputs.tolist()
    )
    for raw in (short_year_data, full_year_data):
        samples = load_samples(raw, dates[:1].strftime(date_format))
        assert samples.inputs.tolist() == full_year_data.inputs[:1].tolist()


@pytest.mark.parametrize("file_format", WRITERS)
def test_timestamp_adds_hour_weekday_and_month_inputs(load_table, file_format):
    times = pd.to_datetime(["2024-01-02 07:00", "1969-12-28 23:59", None, "2024-03-25 00:00"])
    raw = load_table(times, file_format)
    assert raw.features == ["x", "x (hour)", "x (weekday)", "x (month)", "x (empty)"]
    expected = [[7, 1, 1, 0], [23, 6, 12, 0], [NAN, NAN, NAN, 1], [0, 0, 3, 0]]
    np.testing.assert_array_equal(raw.inputs[:, 1:], expected)


def test_codes_with_leading_zeros_are_categories(load_table, load_samples):
    values = ["01270", "54580", "00501"] * 2
    raw = load_table(values)
    assert raw.features == ["x=00501", "x=01270", "x=54580"]
    for new_values in ([1270, 54580, 501], [1270.0, 54580.0, 501.0]):
        assert load_samples(raw, new_values, "parquet").inputs.tolist() == raw.inputs[:3].tolist()
    assert load_table(values, keep="x").inputs[:3, 0].tolist() == [1270, 54580, 501]
    for numbers in (["0", "10"] * 2, ["01.5", "02"] * 2, ["007", "120", "045"]):
        assert load_table(numbers).features == ["x"]


def test_low_cardinality_mixed_column_is_categorical(load_table, load_samples):
    raw = load_table([21, 26, 31, "50plus"] * 3)
    assert raw.features == ["x=21", "x=26", "x=31", "x=50plus"]
    assert load_samples(raw, [26], "parquet").inputs.tolist() == [[0, 1, 0, 0]]


def test_pandas_categories_in_parquet_are_categories(load_table, load_samples):
    values = pd.Categorical([75, 135, 9] * 2)
    raw = load_table(values, "parquet")
    assert raw.features == ["x=9", "x=75", "x=135"]
    assert load_samples(raw, [75.0]).inputs.tolist() == [[0, 1, 0]]
    assert load_table(values, "parquet", keep="x").features == ["x"]


@pytest.fixture
def write_parts(tmp_path):
    def write_directory(*parts):
        for index, part in enumerate(parts):
            pq.write_table(pa.table(part), tmp_path / f"part-{index}.parquet")
        return tmp_path

    return write_directory


def test_column_missing_from_first_parquet_part_is_input(write_parts):
    directory = write_parts({"x": [1.5], "y": [0.5]}, {"z": [3.5], "x": [2.5], "y": [1.5]})
    raw = load_path(directory)
    assert raw.features == ["x", "z", "z (empty)"]
    np.testing.assert_array_equal(raw.inputs, [[1.5, NAN, 1], [2.5, 3.5, 0]])
    assert load_path(directory, rules=2).features == ["x"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([1], [2.5], [1, 2.5]),
        ([1], ["2.5"], [1, 2.5]),
        (pa.array([2], pa.duration("s")), pa.array([500], pa.duration("ms")), [2, 0.5]),
    ],
)
def test_parquet_part_types_are_unified(write_parts, first, second, expected):
    directory = write_parts({"x": first, "y": [0.5]}, {"x": second, "y": [1.5]})
    assert load_path(directory).inputs[:, 0].tolist() == expected


def test_parquet_parts_mixing_duration_and_number_raise(write_parts):
    directory = write_parts({"x": [1], "y": [0.5]}, {"x": pa.array([2], pa.duration("s"))})
    with pytest.raises(DsnError, match=r"column 'x' has the types 'duration\[s\]', 'int64'"):
        load_path(directory)


MIXED_FRAME = pd.DataFrame(
    {
        "size": [1.5, NAN, 2.5, 4.0],
        "shop": pd.Categorical([7, 3, 7, 3]),
        "city": ["Oslo", None, "Rome", "Oslo"],
        "duration": DURATIONS,
        "day": pd.date_range("2024-01-30", periods=4),
        "price": ["$1", "$2", "$3", "$5"],
        "y": [True, False, False, True],
    }
)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, lambda f: f.astype({"city": object})])
def test_memory_table_encoding_matches_parquet(load_table, convert):
    expected, options = load_table(MIXED_FRAME, "parquet"), create_options(target="y")
    raw = TrainingTable(MemoryTable(convert(MIXED_FRAME), options)).read()
    assert raw.create_interface() == expected.create_interface()
    schema = TableSchema.from_dict(json.loads(json.dumps(raw.encoding)))
    assert schema.to_dict() == raw.encoding
    table = MemoryTable(convert(MIXED_FRAME.iloc[:, ::-1]), apply_schema_options(schema, options))
    for inputs in (raw.inputs, encode_samples(schema, table, ["y"], raw.classes).inputs):
        np.testing.assert_array_equal(inputs, expected.inputs)
    for column in schema.columns:
        assert raw.features[column.inputs] == column.get_input_names()


def test_sparse_column_is_read_and_complex_column_raises():
    frame, options = create_frame(pd.arrays.SparseArray([0, 2.5, 0])), create_options(target="y")
    assert TrainingTable(MemoryTable(frame, options)).read().inputs[:, 0].tolist() == [0, 2.5, 0]
    with pytest.raises(DsnError, match="'x' has the type complex128"):
        MemoryTable(create_frame([1j, 2j]), options)


def test_any_column_can_be_read_by_name():
    frame = pd.DataFrame({"key": ["007", "7.0", None, "7"]}).join(MIXED_FRAME)
    table = MemoryTable(frame, create_options())
    assert named_columns.read_raw_column(table, "key", "--keep").to_pylist() == [
        "007",
        "7.0",
        "",
        "7",
    ]
    codes, labels = named_columns.read_group_column(table, "KEY", "data.group")
    assert (codes.tolist(), labels) == ([0, 1, -1, 1], ["007", "7"])
    for name, expected in {"day": [19752, 19753, 19754, 19755], "price": [1, 2, 3, 5]}.items():
        assert named_columns.read_numeric_column(table, name, "key", True).tolist() == expected
    with pytest.raises(DsnError, match=r"'2024-01-30.*' is not a number"):
        named_columns.read_numeric_column(table, "day", "data.weight", False)


def test_rules_version_2_derives_no_inputs_and_detects_no_codes(load_table):
    raw = load_table(
        MIXED_FRAME.drop(columns="price").assign(zip=["01", "02"] * 2), "parquet", rules=2
    )
    assert raw.features == ["size", "shop", "city=Oslo", "city=Rome", "duration", "day", "zip"]
    assert raw.inputs[:, 4].tolist() == DURATIONS.asi8.tolist()


@pytest.mark.parametrize("version", [{}, {"format": 2, "times": {"day": "dmy"}}])
def test_encodings_of_formats_1_and_2_keep_their_parsing(write_table, version):
    encoding = {"columns": {"flag": ["False", "True"], "duration": None, "day": None}} | version
    features = ["flag=False", "flag=True", "duration", "day"]
    interface = Interface((4,), 1, features=features, targets=["y"], encoding=encoding)
    day = "02/01/1970" if version else 1
    frame = pd.DataFrame(
        {"flag": ["true", "1"], "duration": DURATIONS[:2].as_unit("ms"), "day": day}
    )
    samples = read_samples(write_table(frame, "parquet"), create_options(), interface)
    np.testing.assert_array_equal(samples.inputs, [[0, 1, 8400e3, 1], [NAN, NAN, 90_060e3, 1]])
    assert interface.get_numeric_mask() == [False, False, True, True]
