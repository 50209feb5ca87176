"""Validation of the `hydra` config section: each key is either supported or rejected."""

from collections.abc import Collection, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from dsn_cli.compose.composer import Composer
from dsn_cli.compose.launchers import LauncherSettings, get_launcher_name
from dsn_cli.compose.overrides import parse_override
from dsn_cli.errors import DsnError

_SUPPORTED_KEYS = (
    "mode", "searchpath", "run.dir", "sweep.dir", "sweep.subdir", "sweeper.params",
    "job.name", "job.config.override_dirname",
    "runtime", "overrides", "job.num", "job.id", "job.override_dirname",  # set for each job
)  # fmt: skip
# Accepted values, because they describe what dsn always does.
_FIXED_VALUES = {"job.chdir": False, "output_subdir": None}
_LOGGING_OFF_OPTIONS = ("none", "disabled")
_ERROR_HINTS = {
    "callbacks": "Read the run directory after the command ends",
    "job.chdir": "Jobs run in the working directory; hydra.run.dir sets the output directory",
    "job.env_": "Set the variable in the shell, from which all jobs inherit it",
    "output_subdir": "A run's settings are in its config.yaml",
    "sweeper": "For a search with Optuna, use search.trials=N",
    "launcher.submitit_folder": "The logs are written to .submitit in the sweep directory",
    "launcher": "Of joblib's settings, only n_jobs applies",
}


def check_hydra_settings(composer: Composer, tree: DictConfig) -> None:
    """Raise a DsnError for an unsupported `hydra` key whose value differs from Hydra's default."""
    are_overrides_supported = all(
        text.startswith(_SUPPORTED_KEYS, len("hydra.")) for text in tree.hydra.overrides.hydra
    )
    if are_overrides_supported and not composer.has_user_files():
        return  # composing the defaults would add about 0.1 s to every command
    launcher_name = get_launcher_name(get_launcher_settings(tree))
    values = dict(_iterate_leaves(_get_unresolved_settings(tree)))
    default_tree = composer.compose([parse_override(f"hydra/launcher={launcher_name}")])
    defaults = dict(_iterate_leaves(_get_unresolved_settings(default_tree)))
    group_choices = tree.hydra.runtime.choices
    disabled_loggers = [
        group
        for group in ("job_logging", "hydra_logging")
        if group_choices.get(f"hydra/{group}") in _LOGGING_OFF_OPTIONS
    ]
    supported_prefixes = tuple(f"{key}." for key in (*_SUPPORTED_KEYS, *disabled_loggers))
    for key, value in values.items():
        is_default = value in (defaults.get(key, ...), _FIXED_VALUES.get(key, ...))
        is_supported = f"{key}.".startswith(supported_prefixes)
        if not (is_default or is_supported or is_supported_launcher_key(launcher_name, key)):
            raise create_unsupported_key_error(key)


def is_supported_launcher_key(launcher_name: str, key: str) -> bool:
    """Return whether the launcher supports `hydra.KEY`, for a `key` such as `launcher.n_jobs`."""
    if launcher_name.startswith("submitit"):
        return key.startswith("launcher.") and key != "launcher.submitit_folder"
    return key == "launcher.n_jobs" and launcher_name == "joblib"


def create_unsupported_key_error(key: str) -> DsnError:
    """Return the error for the unsupported setting `hydra.KEY`, with a remedy."""
    remedy = next(
        (text for prefix, text in _ERROR_HINTS.items() if key.startswith(prefix)), "Remove it"
    )
    return DsnError(f"dsn does not support hydra.{key}. {remedy}.")


def check_mode(override_keys: Collection[str], launcher: LauncherSettings, is_sweep: bool) -> None:
    """Raise a DsnError if a single run is given a sweep's settings, or the reverse."""
    if is_sweep and "hydra.run.dir" in override_keys and "hydra.sweep.dir" not in override_keys:
        raise DsnError(
            "hydra.run.dir applies only to a single run. For a sweep, set hydra.sweep.dir."
        )
    if not is_sweep and "hydra.sweep.dir" in override_keys and "hydra.run.dir" not in override_keys:
        raise DsnError("hydra.sweep.dir applies only to a sweep. Add -m, or use hydra.run.dir.")
    if (
        not is_sweep
        and "hydra/launcher" in override_keys
        and get_launcher_name(launcher).startswith("submitit")
    ):
        raise DsnError("A submitit launcher requires a sweep, even for one job. Add -m.")


def get_launcher_settings(tree: DictConfig) -> LauncherSettings:
    """Return `hydra.launcher` as a dict, with interpolations resolved."""
    return OmegaConf.to_container(tree.hydra.launcher, resolve=True)  # type: ignore[return-value]


def _get_unresolved_settings(tree: DictConfig) -> Any:
    return OmegaConf.to_container(tree.hydra)


def _iterate_leaves(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if value and isinstance(value, dict):
            yield from _iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
