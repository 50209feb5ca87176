"""The launchers that `hydra/launcher` can select, and their schemas."""

from typing import Any

from hydra_plugins.hydra_joblib_launcher.config import JobLibLauncherConf
from hydra_plugins.hydra_submitit_launcher.config import LocalQueueConf, SlurmQueueConf

from dsn_cli.errors import DsnError

LauncherSettings = dict[str, Any]
LAUNCHER_SCHEMAS = {
    "joblib": JobLibLauncherConf,
    "submitit_local": LocalQueueConf,
    "submitit_slurm": SlurmQueueConf,
}
_NAMES_BY_TARGET = {schema._target_: name for name, schema in LAUNCHER_SCHEMAS.items()}


def get_launcher_name(settings: LauncherSettings) -> str:
    """Return `basic` or a key of `LAUNCHER_SCHEMAS`. `_target_` is looked up, never imported.

    Raises:
        DsnError: If `_target_` is not a supported launcher.
    """
    target = str(settings.get("_target_"))
    if target.endswith(".BasicLauncher"):
        return "basic"
    if target not in _NAMES_BY_TARGET:
        raise DsnError(
            f"dsn has no launcher {target}. "
            f"Choose hydra/launcher=basic, {', '.join(LAUNCHER_SCHEMAS)}."
        )
    return _NAMES_BY_TARGET[target]
