"""Loads a run's data, and checks it against the hash in the run's record."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dsn_cli.config import Config
from dsn_cli.data.raw import RawData
from dsn_cli.errors import DsnError
from dsn_cli.runs.directory import RunDirectory, load
from dsn_cli.runs.start_rows import ROWS_FILE, START_ROWS_FILE, RowHistory
from dsn_cli.tasks import load_raw_data, prepare_dataset

if TYPE_CHECKING:
    from dsn_cli.data.splits import Dataset


def get_start_model_path(config: Config, run: RunDirectory | None) -> Path | None:
    """Return the model file of `train.start_from`, or None if that key is unset.

    The copy in `run` takes precedence, since the original may have been moved or resumed.
    """
    if config.train.start_from is None:
        return None
    if run is not None and (copy_path := run.path / "start.pt").exists():
        return copy_path
    return RunDirectory.open(config.train.start_from).get_model_path()


def load_run_raw_data(config: Config, run: RunDirectory | None = None) -> RawData:
    """Load a job's data, in the encoding of the network of `train.start_from` if there is one."""
    start_model_path = get_start_model_path(config, run)
    return load_raw_data(config, load(start_model_path).interface if start_model_path else None)


def prepare_run_dataset(
    raw: RawData, config: Config, run: RunDirectory | None, start_rows: RowHistory | None = None
) -> Dataset:
    """Split and scale `raw` for the network of `train.start_from`, if there is one.

    `start_rows` is the result of `load_start_rows`, if the caller has it already.
    """
    start_model_path = get_start_model_path(config, run)
    if start_rows := start_rows or load_start_rows(config, run, raw):
        raw = start_rows.mark_rows(raw)
    return prepare_dataset(raw, config, load(start_model_path) if start_model_path else None)


def load_start_rows(config: Config, run: RunDirectory | None, raw: RawData) -> RowHistory | None:
    """Return the rows that `train.start_from` and its ancestors used, if they affect the splits."""
    if config.train.start_from is None or config.data.rules < 3:
        return None
    if run is not None and (copy_path := run.path / START_ROWS_FILE).exists():
        return RowHistory.load(copy_path)
    return _load_history(RunDirectory.open(config.train.start_from), raw)


def _load_history(
    run: RunDirectory, raw: RawData, descendants: tuple[Path, ...] = ()
) -> RowHistory:
    """Return the rows that `run` and its ancestors used. `raw` is the data of a descendant."""
    path, parent_path = run.path / ROWS_FILE, run.read_config().train.start_from
    history = RowHistory.load(path) if path.exists() else _reconstruct_history(run, raw)
    if parent_path is None:
        return history
    if (path := run.path / START_ROWS_FILE).exists():
        return history.merge(RowHistory.load(path))
    if (Path(parent_path) / RunDirectory.RECORD).exists() and Path(parent_path) not in descendants:
        return history.merge(
            _load_history(RunDirectory.open(parent_path), raw, (*descendants, Path(parent_path)))
        )
    return replace(history, is_complete=False)


def _reconstruct_history(run: RunDirectory, raw: RawData) -> RowHistory:
    """Repeat the split of a run that stores no row keys: of built-in data, or an earlier release's.

    If its file has moved or grown, the first rows of `raw` may still be its data.
    """
    with suppress(DsnError):
        dataset = load_run_dataset(run)
        return RowHistory.from_splits(dataset.raw, dataset.rows)
    with suppress(DsnError):
        first_rows = raw.select_rows(slice(sum(run.read_record()["rows"].values())))
        first_rows = replace(first_rows, weights=None, groups=None, times=None)
        dataset = prepare_run_dataset(first_rows, run.read_config(), run)
        check_same_data(run, dataset)
        return RowHistory.from_splits(dataset.raw, dataset.rows)
    return RowHistory(is_complete=False)


def load_run_dataset(run: RunDirectory, config: Config | None = None) -> Dataset:
    """Return the splits that `run` used, after checking the data hash.

    `config` overrides the stored config.
    """
    config = config or run.read_config()
    dataset = prepare_run_dataset(load_run_raw_data(config, run), config, run)
    check_same_data(run, dataset)
    return dataset


def check_same_data(run: RunDirectory, dataset: Dataset) -> None:
    """Raise `DsnError` if `run` has recorded a data hash other than that of `dataset`."""
    if run.read_record().get("data_hash", dataset.fingerprint) != dataset.fingerprint:
        raise DsnError(
            f"The data has changed since {run.path} was trained on it. "
            "Restore the original data, or train a new run."
        )
