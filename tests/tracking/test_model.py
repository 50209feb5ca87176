"""A deployed model takes the table as it is: in MLflow, from `load`, and from exported metadata."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from dsn_cli import DsnWarning, load
from dsn_cli.cli.main import main
from dsn_cli.data.tables.frames import decode_labels, read_model_inputs
from dsn_cli.errors import DsnError
from dsn_cli.networks.table_schema import Column, TableSchema
from tests.support.estimators import QUICK_TABLE_OVERRIDES, create_mixed_table
from tests.support.tables import write_table

# Serves each request through the handler of `mlflow models serve`, with dsn and torch blocked.
SERVING_SCRIPT = """
import json, sys
sys.modules["dsn_cli"] = sys.modules["torch"] = None
import mlflow
from mlflow.pyfunc.scoring_server import invocations
model = mlflow.pyfunc.load_model(sys.argv[1])
responses = [invocations(*request, model, None).response for request in json.load(sys.stdin)]
json.dump([json.loads(response)["predictions"] for response in responses], sys.stdout)
"""
# A logged model has its own copy of DsnWarning, which pytest-xdist could not unpickle.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def run(train_run, tmp_path_factory):
    features, targets = create_mixed_table()
    frame, path = features.assign(y=np.digitize(targets, [48, 57])), tmp_path_factory.mktemp("data")
    return train_run(*write_table(frame, path / "train.csv", *QUICK_TABLE_OVERRIDES))


@pytest.fixture(scope="module")
def new_rows(run, tmp_path_factory):
    """New rows as pandas reads them, with an unseen category, and the output of `dsn predict`."""
    directory, frame = tmp_path_factory.mktemp("new"), create_mixed_table(30, seed=1)[0]
    frame.loc[0, "city"], frame.loc[1, "size"] = "Paris", np.nan
    frame.iloc[:, ::-1].assign(extra="x").to_csv(path := directory / "new.csv", index=False)
    assert main(["predict", str(run.path), str(path), "--out", str(directory / "out.csv")]) == 0
    return pd.read_csv(path), pd.read_csv(directory / "out.csv")


def encode_from_metadata(metadata, frame):
    """Build the inputs as docs/export.md describes, without any code of dsn."""
    inputs = np.full((len(frame), len(metadata["features"])), np.nan)
    for column in metadata["encoding"]["columns"]:
        cells, is_empty = frame[column["name"]], frame[column["name"]].isna()
        if column["kind"] == "category":
            block = [cells.astype(str) == name for name in column["categories"]]
            block = [np.where(np.any(block, 0), values, np.nan) for values in block]
        elif column["kind"] == "date":
            times = pd.to_datetime(cells, utc=True)
            block = [(times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)]
            block += [
                getattr(times.dt, part.replace("weekday", "day_of_week"))
                for part in column.get("date_parts", [])
            ]
        else:
            block = [cells.str.strip(column["unit"]).astype(float) if "unit" in column else cells]
        if column.get("has_indicator"):
            block.append(np.where(is_empty, 1, np.where(np.isnan(block[0]), np.nan, 0)))
        inputs[:, column["first_input"] :][:, : len(block)] = np.transpose(block)
    return np.where(np.isnan(inputs), metadata["fill_values"], inputs)


def export_metadata(run, format_name):
    assert main(["export", str(run.path), "--format", format_name]) == 0
    path = run.path / "export" / f"model.{format_name}"
    if format_name == "json":
        return json.loads(path.read_text("utf-8"))
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/dsn.json"))
        return json.loads(archive.read(name))


@pytest.mark.parametrize("format_name", ["json", pytest.param("pt2", marks=pytest.mark.slow)])
def test_metadata_suffice_to_rebuild_the_inputs(run, new_rows, format_name):
    frame, expected = new_rows
    inputs = encode_from_metadata(export_metadata(run, format_name), frame)
    probabilities = load(run.path)(torch.from_numpy(inputs)).softmax(1).detach()
    np.testing.assert_allclose(probabilities, expected.iloc[:, 1:], atol=1e-6)


def test_loaded_network_takes_a_table(run, new_rows):
    (frame, expected), network = new_rows, load(run.path)
    with pytest.warns(DsnWarning, match="'Paris'"):
        logits = network(frame)
    np.testing.assert_allclose(logits.softmax(1), expected.iloc[:, 1:], atol=1e-6)
    ordered = frame[[column.name for column in network.interface.get_columns()]]
    for data in (frame.to_dict("records"), frame.to_dict("list"), ordered.to_numpy()):
        torch.testing.assert_close(network(data), logits, rtol=0, atol=0)
    torch.testing.assert_close(network(frame.iloc[3].to_dict()), logits[3:4], rtol=0, atol=1e-5)
    with pytest.raises(DsnError, match="is missing 'fee'"):
        network(frame.drop(columns="fee"))
    with pytest.raises(DsnError, match=r"rows of 6 columns.*got shape \(2, 3\)"):
        network(np.zeros((2, 3)))


def test_loaded_network_can_be_certified(run):
    assert main(["certify", str(run.path), "--quick"]) == 0


@pytest.mark.parametrize(
    ("column", "data", "expected", "is_source_table"),
    [
        (Column("a"), {"a": [2]}, [2], True),
        (Column("a"), [[2]], [2], False),
        (Column("1"), pd.DataFrame([[2]]), [2], False),
        (Column("a", has_indicator=True), {"a": [None]}, [np.nan, 1], True),
        (Column("a", has_indicator=True), {"a (empty)": [1], "a": [3.5]}, [3.5, 1], False),
        (Column("a", "duration"), {"a": ["2 min"]}, [120], True),
        (Column("a", "duration"), {"a": [np.nan]}, [np.nan], True),
        (Column("a", "duration"), {"a": [120]}, [120], False),
        (Column("a", "category", categories=["1", "2"]), {"a": [2.0]}, [0, 1], True),
    ],
)
def test_source_columns_are_told_from_encoded_inputs(column, data, expected, is_source_table):
    inputs, is_source = read_model_inputs(TableSchema([column]), data)
    np.testing.assert_array_equal(inputs, [expected])
    assert is_source == is_source_table


@pytest.mark.parametrize(
    "expected", [[False, True], [-1, 0, 10], [0.5, 2.0], ["007", "7"], ["1", "1.0"], ["1", "a"]]
)
def test_class_names_are_decoded_only_if_they_stay_distinct(expected):
    names = [f"{label:g}" if isinstance(label, float) else str(label) for label in expected]
    assert repr(decode_labels(names).tolist()) == repr(expected)


@pytest.mark.slow
def test_mlflow_model_returns_the_columns_of_predict(
    run, new_rows, mlflow_client, monkeypatch, capsys
):
    import mlflow

    pytest.importorskip("onnxruntime")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_client.tracking_uri)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["export", str(run.path), "--format", "mlflow"]) == 0
    (frame, expected), uri = new_rows, capsys.readouterr().out.split()[-1]
    model = mlflow.pyfunc.load_model(uri)

    def assert_same_predictions(actual, rows=slice(None)):
        pd.testing.assert_frame_equal(actual, expected[rows], check_dtype=False, atol=1e-5)

    assert_same_predictions(model.predict(frame))
    typed_frame = frame.astype({"rooms": "Int64", "city": "category", "sold": "datetime64[s]"})
    assert_same_predictions(model.predict(typed_frame[5:]), slice(5, None))
    with pytest.raises(mlflow.MlflowException, match="is missing 'fee'"):
        model.predict(frame.drop(columns="fee"))

    metadata = json.loads(model.get_raw_model().get_modelmeta().custom_metadata_map["dsn.json"])
    inputs = encode_from_metadata(metadata, frame)
    logits = load(run.path)(torch.from_numpy(inputs)).detach()
    for data in (inputs, pd.DataFrame(inputs, columns=metadata["features"]).iloc[:, ::-1]):
        np.testing.assert_allclose(model.predict(data), logits, atol=1e-5)

    records = json.loads(frame.to_json(orient="records"))
    payloads = [
        {"dataframe_split": json.loads(frame.to_json(orient="split"))},
        *({key: records} for key in ("dataframe_records", "instances", "inputs")),
    ]
    requests = [(json.dumps(payload), "application/json") for payload in payloads]
    requests.append((frame.to_csv(index=False), "text/csv"))
    directory = Path(mlflow.artifacts.download_artifacts(uri))
    command = [sys.executable, "-c", SERVING_SCRIPT, directory]
    result = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    responses = json.loads(result.stdout)
    assert len(responses) == 5
    for response in responses:
        assert_same_predictions(pd.DataFrame(response))

    imported_packages = {
        line.split()[1].partition(".")[0]
        for path in directory.glob("code/**/*.py")
        for line in path.read_text("utf-8").splitlines()
        if line.startswith(("import ", "from "))
    }
    requirements = (directory / "requirements.txt").read_text().split()
    third_party = (
        imported_packages - sys.stdlib_module_names - {next(directory.glob("code/*")).name}
    )
    assert third_party == {line.partition("==")[0] for line in requirements}
