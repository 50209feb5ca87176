"""Registry of the entries of a run or sweep directory. `docs/runs.md` describes them."""

from enum import Flag, auto


class Role(Flag):
    """Flags that determine how a file or subdirectory is treated."""

    RECORD = auto()  # written by dsn only; `--out` must not replace it
    MARKS_IN_USE = auto()  # no new run can be created in a directory that contains it
    UPLOADED = auto()  # uploaded to MLflow as an artifact
    DERIVED = auto()  # depends on the trained model; removed when training resumes
    PRESERVED = auto()  # if it exists on resuming, derived files are archived instead of deleted


_PRIMARY = Role.RECORD | Role.MARKS_IN_USE | Role.UPLOADED
_RESULT = Role.DERIVED | Role.PRESERVED
ARCHIVE_DIRECTORY = "earlier"
ENTRY_ROLES = {
    "run.json": _PRIMARY,
    "sweep.json": _PRIMARY,
    "config.yaml": _PRIMARY,
    "summary.json": _PRIMARY,
    "metrics.csv": _PRIMARY,
    "model.pt": _PRIMARY | _RESULT,
    "earlier_model.pt": Role.RECORD | _RESULT,  # written only by an earlier release
    "start.pt": Role.RECORD,
    "rows.npz": Role.RECORD,
    "start_rows.npz": Role.RECORD,
    "trials.csv": Role.RECORD | Role.UPLOADED,
    "splits.csv": Role.RECORD,
    "held_out.csv": Role.RECORD | Role.DERIVED,
    "knots.csv": Role.RECORD | Role.UPLOADED,
    "checkpoint.pt": Role.RECORD,
    "mlflow.json": Role.RECORD,
    "neurons.npz": Role.RECORD | Role.DERIVED,
    "error.txt": Role.RECORD | Role.UPLOADED | Role.DERIVED,
    "plots": Role.UPLOADED | Role.DERIVED,
    "certificates": Role.UPLOADED | _RESULT,
    "report": Role.UPLOADED | Role.DERIVED,
    "export": _RESULT,
    "inspect": _RESULT,
}


def list_entry_names(role: Role) -> list[str]:
    """Return the names of the files and subdirectories that have `role`."""
    return [name for name, roles in ENTRY_ROLES.items() if role in roles]
