"""Loads runs and sweeps as pandas data frames. Only their directories are read."""

import itertools
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from dsn_cli.errors import DsnError
from dsn_cli.reporting.sweep_table import read_run
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.extra_metrics import read_extra_metrics
from dsn_cli.runs.sweep_directory import SweepDirectory, open_run_or_sweep

type Paths = str | Path | Iterable[str | Path]


def load_results(path: Paths, *other_paths: Paths) -> pd.DataFrame:
    """Load the settings and the final metrics of runs and sweeps.

    Args:
        path, other_paths: runs, sweeps, or directories that contain them at any depth. Each
            may also be an iterable of paths, such as a result's `run` column.

    Returns:
        A row for each run or job. The columns are `run` and `sweep` (the directories), `status`,
        `error`, each config key such as `reg.lambda`, and each metric such as `accuracy/val`. A
        tuned key has its chosen value, and a list is a tuple, so that rows can be grouped by it.
        Only finished runs have metrics.

    Raises:
        DsnError: if a path contains no run.
    """
    rows = [_build_result_row(*job) for job in _list_jobs([path, *other_paths])]
    columns = dict.fromkeys(key for row in rows for key in row)
    return pd.DataFrame(rows, columns=sorted(columns, key=lambda key: "/" in key))


def load_curves(path: Paths, *other_paths: Paths) -> pd.DataFrame:
    """Load the metrics by epoch, of the same paths as `load_results`.

    Returns:
        A row for each logged epoch of each run, with the columns `run`, `epoch`, `time` (Unix time
        in seconds) and each metric. Final metrics are NaN before the last epoch.
    """
    frames = list(_read_tables([path, *other_paths], "metrics.csv"))
    return _concatenate_frames(frames, ["run", "epoch", "time"])


def load_knot_counts(path: Paths, *other_paths: Paths) -> pd.DataFrame:
    """Load each neuron's number of active knots by epoch, of the same paths as `load_results`.

    Returns:
        A row for each neuron in each logged epoch of each run, with the columns `run`, `epoch`,
        `layer` (from 1), `neuron` (from 0) and `knots`.
    """
    columns, frames = ["run", "epoch", "layer", "neuron", "knots"], []
    for table in _read_tables([path, *other_paths], "knots.csv"):
        counts = table.set_index(["run", "epoch"])
        if not counts.columns.empty:
            indices = counts.columns.str.extract(r"layer(?P<layer>\d+)/(?P<neuron>\d+)")
            counts.columns = pd.MultiIndex.from_frame(indices.astype(int))
            frames.append(counts.stack(["layer", "neuron"]).reset_index(name="knots"))
    return _concatenate_frames(frames, columns)


def _concatenate_frames(frames: list[pd.DataFrame], empty_columns: list[str]) -> pd.DataFrame:
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=empty_columns)


def _read_tables(paths: list[Paths], file_name: str) -> Iterator[pd.DataFrame]:
    """Yield the CSV file `file_name` of each run that has it, with `run` as the first column."""
    for run, _, _ in _list_jobs(paths):
        if (run.path / file_name).exists():
            table = pd.read_csv(run.path / file_name)
            yield pd.concat([pd.Series(str(run.path), table.index, name="run"), table], axis=1)


def _list_jobs(paths: list[Paths]) -> list[tuple[RunDirectory, str | None, dict[str, Any]]]:
    """Return each distinct run in `paths`, with its sweep's path and its swept values."""
    jobs: dict[Path, tuple[RunDirectory, str | None, dict[str, Any]]] = {}
    groups = ([group] if isinstance(group, str | PathLike) else group for group in paths)
    for path in itertools.chain.from_iterable(groups):
        if not (directories := list(_find_directories(Path(path).expanduser()))):
            raise DsnError(f"{path} contains no run. Pass a directory that `dsn train` printed.")
        for directory in directories:
            if isinstance(directory, SweepDirectory):
                for name, swept_values in directory.read_record()["jobs"].items():
                    run = directory.get_job(name)
                    jobs[run.path.resolve()] = run, str(directory.path), swept_values
            else:
                jobs.setdefault(directory.path.resolve(), (directory, None, {}))
    return list(jobs.values())


def _find_directories(root: Path) -> Iterator[RunDirectory | SweepDirectory]:
    """Yield the runs and sweeps at or below `root`, without those that they contain."""
    for directory, subdirectory_names, file_names in root.walk():
        subdirectory_names.sort()
        if {RunDirectory.RECORD, SweepDirectory.RECORD} & set(file_names):
            subdirectory_names.clear()
            yield open_run_or_sweep(directory)
        # MLflow's artifacts include copies of the records.
        subdirectory_names[:] = [name for name in subdirectory_names if name != "mlartifacts"]


def _build_result_row(
    run: RunDirectory, sweep_path: str | None, swept_values: dict[str, Any]
) -> dict[str, Any]:
    result = read_run(run, str(run.path), swept_values)
    row = {"run": result.name, "sweep": sweep_path, "status": result.status, "error": result.error}
    values, metrics = dict[str, Any](), {}
    try:
        if result.status != "missing":
            record = run.read_record()
            if "trial" not in record or record.get("is_drawn"):  # else it has placeholder values
                values = run.read_config().as_flat_dict()
        if result.status == "finished":
            metrics = result.metrics | read_extra_metrics(run, run.read_summary() or {})
    except (DsnError, OSError) as error:
        row |= {"status": "damaged", "error": str(error)}
    values = swept_values | values
    return row | {key: _convert_lists(value) for key, value in values.items()} | metrics


def _convert_lists(value: Any) -> Any:
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value
