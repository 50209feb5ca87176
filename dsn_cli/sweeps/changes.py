"""Application and validation of `dsn resume` overrides, before any file is written."""

from itertools import takewhile
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from dsn_cli import trust
from dsn_cli.compose.composer import create_composer
from dsn_cli.compose.hydra_settings import (
    check_hydra_settings,
    create_unsupported_key_error,
    get_launcher_settings,
    is_supported_launcher_key,
)
from dsn_cli.compose.overrides import PATH_KEYS, expand_override, get_python_value, to_absolute_path
from dsn_cli.config import Config
from dsn_cli.data.sources.registry import create_read_options
from dsn_cli.errors import DsnError
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.sweeps.launch.settings import (
    LauncherSettings,
    check_shell_code,
    get_launcher_name,
    validate_launcher_settings,
)

# Changing any other key would make the stored config inconsistent with the completed epochs.
MUTABLE_KEYS = ("train.epochs", "train.checkpoint_seconds", "device", "threads", *PATH_KEYS)
ConfigsByRun = dict[RunDirectory, Config]


def needs_training(run: RunDirectory, config: Config) -> bool:
    """Return whether `run` is unfinished, lacks its model, or `config` changes its epochs."""
    is_complete = run.read_status() == "finished" and (run.path / "model.pt").exists()
    return not is_complete or config.train.epochs != run.read_config().train.epochs


def apply_config_overrides(runs: list[RunDirectory], overrides: list[Override]) -> ConfigsByRun:
    """Return the new config of each run, without writing it.

    A run that needs no training receives only the new data paths.

    Raises:
        DsnError: If a key is not in `MUTABLE_KEYS`, or its value is invalid or ambiguous.
    """
    stored_configs = {run: run.read_config() for run in runs}
    value_changes: dict[str, Any] = {}
    path_changes: dict[RunDirectory, dict[str, str]] = {run: {} for run in runs}
    for override in overrides:
        if (key := override.key_or_group) in PATH_KEYS:
            for run, path in _match_moved_paths(stored_configs, override).items():
                path_changes[run][key] = path
        elif key in MUTABLE_KEYS and not override.is_sweep_override():
            value_changes[key] = get_python_value(override)
        else:
            raise DsnError(
                f"{override.input_line} cannot change in a resumed run. The mutable keys, with one "
                f"value each, are {', '.join(MUTABLE_KEYS)}. Start a new run with `dsn train`."
            )
    relocated_configs = {
        run: config.replace_values(path_changes[run]) for run, config in stored_configs.items()
    }
    if value_changes.get("train.epochs") == "auto":
        raise DsnError("train.epochs=auto is invalid in a resumed run. Set it to a number.")
    new_configs = {
        run: config.replace_values(value_changes) for run, config in relocated_configs.items()
    }
    return {
        run: new_config if needs_training(run, new_config) else relocated_configs[run]
        for run, new_config in new_configs.items()
    }


def _match_moved_paths(stored_configs: ConfigsByRun, override: Override) -> dict[RunDirectory, str]:
    """Return the new path by run. Each replaces the stored path with the longest common suffix."""
    key = override.key_or_group
    paths = [to_absolute_path(get_python_value(option)) for option in expand_override(override)]
    old_paths = {run: config.as_flat_dict().get(key) for run, config in stored_configs.items()}
    if key == "data.root" and len(paths) == 1 and len(set(old_paths.values())) == 1:
        return dict.fromkeys(stored_configs, paths[0])
    if not (files := sorted(set(filter(None, old_paths.values())))):
        raise DsnError(f"{key} is not set in the stored config. Remove the override.")
    replacements: dict[str, str] = {}
    for path in paths:
        suffix_lengths = {file: _count_common_suffix(file, path) for file in files}
        best_matches = [
            file for file in files if suffix_lengths[file] == max(suffix_lengths.values())
        ]
        if len(best_matches) > 1 or best_matches[0] in replacements:
            raise DsnError(
                f"It is not clear which of {', '.join(files)} has moved to {path}. Specify each "
                "file once with its original name, or resume the jobs individually."
            )
        replacements[best_matches[0]] = path
    return {run: replacements[file] for run, file in old_paths.items() if file in replacements}


def _count_common_suffix(first_path: str, second_path: str) -> int:
    """Return the number of trailing components that two paths have in common."""
    pairs = zip(Path(first_path).parts[::-1], Path(second_path).parts[::-1], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def check_configs(configs: ConfigsByRun, is_local: bool) -> None:
    """Raise a DsnError if a run could not resume, or load its data, with its new config.

    Args:
        configs: The new config of each run.
        is_local: Whether the jobs run on this machine, so that a new device can be checked.
    """
    from dsn_cli.runs.checkpoint import check_epochs
    from dsn_cli.runs.stored_data import load_run_dataset, load_run_raw_data
    from dsn_cli.training.setup import choose_device

    checked_data_keys = set()
    for run, config in configs.items():
        stored_config, will_train = run.read_config(), needs_training(run, config)
        if not will_train and config == stored_config:
            continue
        if will_train and config.model.is_user_code:
            trust.get_trusted_directory(config.as_dict()["model"])
        if config.train.epochs != stored_config.train.epochs:
            check_epochs(run, config)
        if is_local and config.device != stored_config.device:
            choose_device(config.device)
        data_hash = run.read_record().get("data_hash")
        data_key = create_read_options(config).model_dump_json(), data_hash
        if data_key in checked_data_keys:
            continue
        checked_data_keys.add(data_key)
        if data_hash:
            load_run_dataset(run, config)
        else:  # the job never started
            load_run_raw_data(config, run)


def apply_launcher_overrides(
    stored_settings: LauncherSettings, overrides: list[Override]
) -> LauncherSettings:
    """Return the stored launcher settings with `overrides`, or those of a new `hydra/launcher`.

    Raises:
        DsnError: If a setting is invalid or unsupported, or stored shell code is not trusted.
    """
    if any(override.key_or_group == "hydra/launcher" for override in overrides):
        with create_composer() as composer:
            tree = composer.compose(overrides)
            check_hydra_settings(composer, tree)
            return validate_launcher_settings(get_launcher_settings(tree))
    changes = {
        override.key_or_group.removeprefix("hydra.launcher."): get_python_value(override)
        for override in overrides
    }
    check_shell_code({key: value for key, value in stored_settings.items() if key not in changes})
    launcher = validate_launcher_settings(stored_settings | changes)
    for key in (f"launcher.{name}" for name in changes):
        if not is_supported_launcher_key(get_launcher_name(launcher), key):
            raise create_unsupported_key_error(key)
    return launcher
