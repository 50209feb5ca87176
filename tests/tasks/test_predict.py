"""`dsn predict` against `load(run)` and independently computed scores."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets

from dsn_cli.cli.main import main
from dsn_cli.runs.stored_data import load_run_dataset

LABELS = ["=1+1", "@SUM(A1)", "a;=b, c"]
QUICK_OVERRIDES = ("train.epochs=15", "model.hidden=[16]", "train.lr=0.02", "recipe=plain")


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    u, color = rng.normal(size=240), rng.choice(["red", "grün"], 240)
    labels = np.where(color == "red", LABELS[0], np.where(u > 0, LABELS[1], LABELS[2]))
    cells = {"far u": 1e6 + u, "color": color, "kind": labels, "price": 5e4 + 1e3 * u, "v": u**2}
    return pd.DataFrame(cells)


@pytest.fixture(scope="module")
def train_on_table(frame, train_run, tmp_path_factory):
    frame.to_csv(path := tmp_path_factory.mktemp("data") / "train.csv", index=False)
    return lambda *overrides: train_run(
        "data=csv", f"data.path={path}", *QUICK_OVERRIDES, *overrides
    )


@pytest.fixture(scope="module")
def classifier(train_on_table):
    return train_on_table("data.target=kind", "data.exclude=[price,v]")


@pytest.fixture
def predict_table(tmp_path, capsys):
    def run_command(run, table, *flags, exit_code=0, **csv_options):
        table.to_csv(path := tmp_path / "new.csv", **{"index": False, **csv_options})
        assert main(["predict", str(run.path), str(path), *map(str, flags)]) == exit_code
        stdout, stderr = capsys.readouterr()
        return (
            pd.read_csv(io.StringIO(stdout)) if stdout and "--out" not in flags else stdout
        ), stderr

    return run_command


def encode_inputs(frame):
    return torch.tensor(np.c_[frame["far u"], frame.color == "grün", frame.color == "red"])


def test_predictions_match_network_and_labels_are_escaped(classifier, frame, predict_table):
    result, messages = predict_table(classifier, frame)
    probabilities = classifier.load_network()(encode_inputs(frame)).softmax(1).detach().numpy()
    assert list(result) == ["prediction", *(f"probability_{label}" for label in LABELS)]
    np.testing.assert_allclose(result.iloc[:, 1:], probabilities, atol=1e-6)
    escaped_labels = np.array(["'=1+1", "'@SUM(A1)", "a;=b, c"])
    assert result.prediction.tolist() == escaped_labels[probabilities.argmax(1)].tolist()
    accuracy = (np.array(LABELS)[probabilities.argmax(1)] == frame.kind).mean()
    assert accuracy > 0.9
    assert f"accuracy {accuracy:.2%} on 240 rows" in messages


def test_columns_match_by_name_across_csv_dialects(classifier, frame, predict_table):
    expected, _ = predict_table(classifier, frame)
    reformatted = frame[["color", "v", "far u"]].rename(columns={"far u": " FAR_U"})
    csv_options = {"sep": ";", "decimal": ",", "index": True, "encoding": "cp1252"}
    result, messages = predict_table(classifier, reformatted, "--encoding", "cp1252", **csv_options)
    assert result.equals(expected)
    assert (
        messages == "Outside the training range, where the model extrapolates: 1 row in 'far u'.\n"
    )
    assert (
        "--encoding cp1252" in predict_table(classifier, reformatted, exit_code=2, **csv_options)[1]
    )


def test_empty_cells_in_single_row_are_imputed(classifier, frame, predict_table):
    result, messages = predict_table(classifier, frame[:1].assign(color="", **{"far u": np.nan}))
    mean = encode_inputs(frame)[load_run_dataset(classifier).rows["train"]].mean(0, keepdim=True)
    expected = classifier.load_network()(mean).softmax(1).detach()
    np.testing.assert_allclose(result.iloc[:, 1:], expected, atol=1e-5)
    assert "typical value: 1 row" in messages


def test_empty_rows_are_skipped_and_counted(classifier, frame, predict_table):
    result, messages = predict_table(classifier, frame.reindex([0, -1, 1]))
    assert len(result) == 2
    assert "Skipped 1 empty row." in messages


def test_invalid_input_reports_cause_and_preserves_output(
    classifier, frame, predict_table, tmp_path
):
    (output_path := tmp_path / "out.csv").write_text("earlier")
    for table, message in [
        (frame.drop(columns="color"), "is missing 'color'"),
        (frame[:2].assign(**{"far u": [1, "x"]}), "row 2 (line 3), column 'far u': 'x' is not"),
        (frame[:2].assign(**{"far u": [1, 1e90]}), "Row 2 overflows the network"),
        (frame[:0], "no rows"),
        (frame[:3].set_axis([0, 1, "Total"]).reset_index(), "line 4: 'Total' looks like a row of"),
    ]:
        assert message in predict_table(classifier, table, "--out", output_path, exit_code=2)[1]
    assert output_path.read_text() == "earlier"


def test_out_never_overwrites_input_or_run_files(classifier, frame, predict_table, tmp_path):
    (tmp_path / "link").symlink_to(classifier.path)
    copied_run = shutil.copytree(classifier.path, tmp_path / "other")
    data_path = classifier.read_config().data.path
    run_files = [path for path in classifier.path.iterdir() if path.name[0] != "."]
    for output_path in (
        tmp_path / "new.csv",
        tmp_path / "link/metrics.csv",
        copied_run / "knots.csv",
        data_path,
        *run_files,
    ):
        assert "--out" in predict_table(classifier, frame, "--out", output_path, exit_code=2)[1]
    stdout, _ = predict_table(
        classifier, frame, "--out", output_path := classifier.path / "new" / "mine.csv"
    )
    assert "accuracy" in stdout
    assert len(pd.read_csv(output_path)) == len(frame)


def test_unknown_and_empty_targets_do_not_stop_prediction(classifier, frame, predict_table):
    table = frame[frame.color == "red"][:3].assign(kind=[LABELS[0], "other", ""])
    result, messages = predict_table(classifier, table)
    assert len(result) == 3
    assert "accuracy 50.00% on 2 rows with a target" in messages


@pytest.mark.parametrize("targets", [["price"], ["price", "v"]])
def test_regression_uses_target_units_and_matches_logged_rmse(
    train_on_table, frame, predict_table, targets
):
    excluded = "[kind]" if "v" in targets else "[kind,v]"
    run = train_on_table(
        f"data.target=[{','.join(targets)}]", f"data.exclude={excluded}", "data.keep=far u"
    )
    test_frame = frame.iloc[load_run_dataset(run).rows["test"]]
    result, messages = predict_table(run, test_frame)
    assert list(result) == (
        ["prediction_price", "prediction_v"] if "v" in targets else ["prediction"]
    )
    rmse = np.sqrt(np.mean((result.to_numpy() - test_frame[targets].to_numpy()) ** 2))
    assert rmse < 200
    assert rmse == pytest.approx(run.read_summary()["metrics"]["error/rmse_test"], rel=1e-4)
    assert f"RMSE {rmse:.6g} on 48 rows" in messages
    assert "No score" in predict_table(run, test_frame.assign(price="text"))[1]


@pytest.mark.parametrize("name", ["digits", "iris"])
def test_bundled_dataset_runs_accept_scikit_learn_frames(train_run, predict_table, name):
    run = train_run(f"data={name}", *QUICK_OVERRIDES)
    table = getattr(datasets, f"load_{name}")(as_frame=True).frame
    result, messages = predict_table(run, table.iloc[load_run_dataset(run).rows["test"], ::-1])
    assert f"accuracy {run.read_summary()['metrics']['accuracy/test']:.2%}" in messages
    assert set(result.prediction.astype(str)) == set(run.load_network().interface.classes)


def test_parquet_matches_csv_for_categorical_inputs(
    train_on_table, frame, predict_table, tmp_path, capsys
):
    run = train_on_table("data.target=kind", "data.exclude=[price,v,far_u]")
    expected, _ = predict_table(run, frame)
    frame.to_parquet(path := tmp_path / "new.parquet")
    assert main(["predict", str(run.path), str(path)]) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).equals(expected)


def test_keep_copies_text_unchanged_and_escapes_formulas(
    classifier, frame, predict_table, tmp_path
):
    table = frame[:4].assign(
        code=["007", "1.50", "", "=1+1"], **{"@note": ['a,"b"', "NA", "-3", " x"]}
    )
    predict_table(
        classifier,
        table,
        "--keep",
        "code",
        "--keep",
        "@note",
        "--out",
        output_path := tmp_path / "o.csv",
    )
    result = pd.read_csv(output_path, dtype=str, keep_default_na=False)
    assert list(result)[:3] == ["code", "'@note", "prediction"]
    assert result.code.tolist() == ["007", "1.50", "", "'=1+1"]
    assert result["'@note"].tolist() == table["@note"].tolist()
    assert (
        "Did you mean 'code'?" in predict_table(classifier, table, "--keep", "cod", exit_code=2)[1]
    )
    conflicting_table = table.assign(prediction=1)
    assert (
        "has a column of that name"
        in predict_table(classifier, conflicting_table, "--keep", "prediction", exit_code=2)[1]
    )


def test_rows_outside_the_training_range_are_counted(classifier, frame, predict_table):
    training_frame = frame.iloc[load_run_dataset(classifier).rows["train"]].copy()
    assert "Outside" not in predict_table(classifier, training_frame)[1]
    training_frame.iloc[:4, 0] = [0, 2e6, 3e6, np.nan]
    assert (
        "the model extrapolates: 3 rows in 'far u'." in predict_table(classifier, training_frame)[1]
    )


@pytest.mark.parametrize("flags", [("--sigma", 0.1), ("--clean", "images")])
def test_options_of_other_tasks_are_rejected(classifier, frame, predict_table, flags):
    assert f"{flags[0]} does not apply" in predict_table(classifier, frame, *flags, exit_code=2)[1]
