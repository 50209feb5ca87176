"""Validation and trust checks of the `hydra.launcher` settings that a sweep stores."""

import shutil
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from dsn_cli import trust
from dsn_cli.compose.launchers import LAUNCHER_SCHEMAS, LauncherSettings, get_launcher_name
from dsn_cli.errors import DsnError


def validate_launcher_settings(settings: LauncherSettings) -> LauncherSettings:
    """Return `settings` converted to the types of the launcher's schema.

    Raises:
        DsnError: If a key is unknown, a value is invalid, or Slurm is required but not installed.
    """
    if (launcher_name := get_launcher_name(settings)) == "basic":
        return settings
    try:
        validated_settings = asdict(
            TypeAdapter(LAUNCHER_SCHEMAS[launcher_name]).validate_python(settings)
        )
    except ValidationError as error:
        detail = error.errors()[0]
        raise DsnError(f"hydra.launcher.{detail['loc'][0]}: {detail['msg']}.") from None
    if unknown_keys := settings.keys() - validated_settings.keys():
        raise DsnError(
            f"The launcher has no setting {min(unknown_keys)}. "
            f"Its settings are {', '.join(validated_settings)}."
        )
    if validated_settings.get("nodes", 1) * validated_settings.get("tasks_per_node", 1) != 1:
        raise DsnError("A job is a single process. Remove hydra.launcher.nodes and tasks_per_node.")
    if launcher_name == "submitit_slurm" and not shutil.which("srun"):
        raise DsnError("Slurm's srun was not found. Use a login node, or hydra/launcher=joblib.")
    return validated_settings


def allow_shell_code(settings: LauncherSettings) -> None:
    """Record the shell code in `settings`, which the user has just supplied, as trusted."""
    for key, value in _select_shell_code(settings).items():
        trust.allow_call({"_target_": f"sbatch {key}", "value": value})


def check_shell_code(stored_settings: LauncherSettings) -> None:
    """Raise a DsnError if the stored settings contain shell code that is not trusted."""
    for key, value in _select_shell_code(stored_settings).items():
        try:
            trust.get_trusted_directory({"_target_": f"sbatch {key}", "value": value})
        except DsnError:
            raise DsnError(
                f"This sweep's hydra.launcher.{key}={value!r} can run arbitrary commands. Add "
                "--trust if you trust it, or override hydra/launcher."
            ) from None


def _select_shell_code(settings: LauncherSettings) -> LauncherSettings:
    """Return the settings that can add commands to a batch script.

    These are lists (`setup`), dicts (`additional_parameters`) and unprintable strings (newlines).
    """
    return {
        key: value
        for key, value in settings.items()
        if value and (isinstance(value, list | dict) or not str(value).isprintable())
    }
