"""Validation of `--out` files, so that no command overwrites a run's record or its data."""

from pathlib import Path
from typing import TYPE_CHECKING

from dsn_cli.errors import DsnError
from dsn_cli.files import can_write
from dsn_cli.runs.contents import Role, list_entry_names

if TYPE_CHECKING:
    from dsn_cli.runs.directory import RunDirectory

_RECORD_FILES = ("run.json", "sweep.json")
_OUTPUT_SUFFIXES = (".csv", ".json", ".onnx", ".pt2")
_KNOWN_SUFFIXES = (*_OUTPUT_SUFFIXES, ".parquet", ".npz", ".xlsx", ".tsv", ".db")


def check_destination(
    output_path: Path, run: RunDirectory, suffix: str, input_path: Path | None = None
) -> None:
    """Raise `DsnError` unless a command on `run` may write the file `output_path`.

    It must be writable, and must not replace a record file of any run or the data of `run`.

    Args:
        suffix: the suffix of the output format. The suffix of another known format is rejected.
        input_path: the command's input file or directory, which must not be replaced either.
    """
    from dsn_cli.data.sources.images import SUFFIXES

    resolved_path = output_path.resolve()
    if resolved_path.is_dir() or (output_path.exists() and not output_path.is_file()):
        raise DsnError(
            f"{output_path} is not a regular file. Give --out the name of a {suffix} file."
        )
    is_record_name = resolved_path.name.lower() in list_entry_names(Role.RECORD)
    if is_record_name and any((resolved_path.parent / name).exists() for name in _RECORD_FILES):
        raise DsnError(f"{output_path} is part of a run's record. Choose another name for --out.")
    if input_path is not None and _would_replace(output_path, input_path):
        raise DsnError(f"{output_path} is the input. Choose another name for --out.")
    if any(_would_replace(output_path, path) for path in get_data_paths(run)):
        raise DsnError(
            f"{output_path} is the run's training data or test data. Choose another name for --out."
        )
    if output_path.suffix.lower() in {*_KNOWN_SUFFIXES, *SUFFIXES} - {suffix}:
        raise DsnError(f"The output is a {suffix} file, not {output_path.suffix}. Change --out.")
    if not can_write(output_path.parent):
        raise DsnError(f"Cannot write in {output_path.parent}. Choose another directory for --out.")


def get_data_paths(run: RunDirectory) -> list[Path]:
    """Return the files and directories that the run reads its training and test data from."""
    data_config = run.read_config().data
    return [Path(path) for path in (data_config.path, data_config.test_path) if path]


def _would_replace(output_path: Path, data_path: Path) -> bool:
    """Return whether writing `output_path` would replace data at or below `data_path`."""
    if data_path.is_dir():  # its data files never have the suffix of an output
        is_inside = output_path.resolve().is_relative_to(data_path.resolve())
        return (
            is_inside
            and output_path.exists()
            and output_path.suffix.lower() not in _OUTPUT_SUFFIXES
        )
    if data_path.exists():
        return output_path.exists() and output_path.samefile(data_path)
    # The data has moved since training, so only its name identifies it.
    return output_path.name == data_path.name
