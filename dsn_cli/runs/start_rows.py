"""The rows that a run and its ancestors used, so that fine-tuning holds out no trained row.

`rows.npz` has the keys of the run's rows, and `start_rows.npz` those of all its ancestors.
"""

import zipfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dsn_cli.data.raw import RawData, RowUsage
from dsn_cli.data.row_keys import compute_identities
from dsn_cli.errors import DsnError
from dsn_cli.files import check_format, replace_atomically

FORMAT = 1
ROWS_FILE, START_ROWS_FILE = "rows.npz", "start_rows.npz"
_create_empty_keys = partial(np.empty, 0, np.int64)


@dataclass(frozen=True)
class RowHistory:
    """The keys (see `compute_identities`) of rows that were trained on, and of held-out rows.

    Attributes:
        is_complete: False if some run's rows could not be determined.
    """

    trained: NDArray = field(default_factory=_create_empty_keys)
    held_out: NDArray = field(default_factory=_create_empty_keys)
    is_complete: bool = True

    @classmethod
    def from_splits(cls, raw: RawData, rows: dict[str, NDArray]) -> Self:
        """Return the history of a run whose splits have these `rows` of `raw`."""
        usage = np.zeros(len(raw.inputs), np.int8)
        for name, indices in rows.items():
            usage[indices] = RowUsage.TRAINED if name == "train" else RowUsage.HELD_OUT
        identities = compute_identities(raw)
        trained, held_out = (
            np.concatenate([keys[usage[indices] == row_usage] for indices, keys in identities])
            for row_usage in (RowUsage.TRAINED, RowUsage.HELD_OUT)
        )
        return cls(trained, held_out)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a history from the NPZ file `path`. Raise `DsnError` if it is damaged."""
        try:
            with path.open("rb") as file, np.load(file) as archive:
                check_format({"format": int(archive["format"])}, FORMAT, path)
                return cls(archive["trained"], archive["held_out"], bool(archive["is_complete"]))
        except DsnError:  # a newer format; it is a ValueError too
            raise
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise DsnError(f"{path} is damaged. Restore it from a copy.") from error

    def save(self, path: Path) -> None:
        """Write the history atomically to the NPZ file `path`."""
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, format=FORMAT, **vars(self))

    def merge(self, other: RowHistory) -> RowHistory:
        """Return the union of both histories."""
        return RowHistory(
            np.union1d(self.trained, other.trained),
            np.union1d(self.held_out, other.held_out),
            self.is_complete and other.is_complete,
        )

    def mark_rows(self, raw: RawData) -> RawData:
        """Return a copy of `raw` with `parent_usage` set, and a warning note if incomplete."""
        usage, identities = np.zeros(len(raw.inputs), np.int8), compute_identities(raw)
        for row_usage, used_keys in (
            (RowUsage.HELD_OUT, self.held_out),
            (RowUsage.TRAINED, self.trained),
        ):
            for indices, keys in identities:
                usage[indices[np.isin(keys, used_keys)]] = row_usage
        warning = (
            "Warning: the data of train.start_from, or of a run that it started from, is missing "
            "or changed. If these data contain its training rows, the scores are optimistic."
        )
        notes = raw.notes if self.is_complete else [*raw.notes, warning]
        return replace(raw, parent_usage=usage, notes=notes)
