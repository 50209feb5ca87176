"""Conversion of command-line arguments to overrides, and of a composed tree to a job's `Config`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from dsn_cli.compose.overrides import PATH_KEYS, get_python_value, parse_override, to_absolute_path
from dsn_cli.config import Config, get_defaults, validate_config
from dsn_cli.errors import DsnError


def read_arguments(
    arguments: list[str], config_dirs: Sequence[str]
) -> tuple[dict[str, Override], list[str]]:
    """Parse the command-line overrides.

    Returns:
        The overrides by key, without `hydra.searchpath`, and `config_dirs` extended by its entries.

    Raises:
        DsnError: If an override is invalid or sweeps a key under `hydra`.
    """
    overrides = {override.key_or_group: override for override in map(parse_override, arguments)}
    for key, override in overrides.items():
        if override.is_hydra_override() and override.is_sweep_override():
            raise DsnError(f"Keys under hydra cannot be swept. Set {key} to one value.")
    search_path = overrides.pop("hydra.searchpath", None)
    paths = [] if search_path is None else get_python_value(search_path)
    paths = paths if isinstance(paths, list) else [paths]
    return overrides, [*config_dirs, *(str(path).removeprefix("file://") for path in paths)]


def set_job_identity(tree: DictConfig, overrides: Sequence[Override], index: int) -> list[str]:
    """Set the job's `num`, `id`, `override_dirname` and overrides for `${hydra:…}` interpolations.

    Returns:
        The job's overrides outside `hydra`, as strings.
    """
    job = tree.hydra.job
    task_overrides = [override for override in overrides if not override.is_hydra_override()]
    dirname_format = job.config.override_dirname
    excluded_keys = set(dirname_format.exclude_keys)
    dirname_items = [
        str(override.input_line)
        for override in task_overrides
        if override.key_or_group not in excluded_keys
    ]
    dirname = dirname_format.item_sep.join(sorted(dirname_items))
    dirname = dirname.replace("=", dirname_format.kv_sep)
    job.num, job.id, job.override_dirname = index, str(index), dirname.replace("${", r"\${")
    override_strings = [str(override.input_line) for override in task_overrides]
    tree.hydra.overrides.task = override_strings
    return override_strings


def set_output_directory(tree: DictConfig, sweep_path: Path | None) -> Path:
    """Set `hydra.runtime.output_dir` and return it, relative to `sweep_path` in a sweep."""
    hydra = tree.hydra
    directory = Path(str(hydra.sweep.subdir if sweep_path else hydra.run.dir)).expanduser()
    hydra.runtime.output_dir = to_absolute_path((sweep_path or Path()) / directory)
    return directory


def resolve_config(tree: DictConfig) -> Config:
    """Resolve and validate the tree, and make its data paths absolute."""
    config = validate_config(
        {key: _resolve_node(value) for key, value in tree.items() if key != "hydra"}
    )
    paths = {key: path for key, path in config.as_flat_dict().items() if key in PATH_KEYS and path}
    return config.replace_values({key: to_absolute_path(path) for key, path in paths.items()})


def check_activation_keys(configs: Sequence[Config], command_line_keys: Sequence[str]) -> None:
    """Raise a DsnError if an `activation` key is set although the user's code builds every model.

    A key counts as set if it is on the command line, or if a file changed it from its default.
    """
    if not all(config.model.is_user_code for config in configs):
        return
    values = configs[0].as_flat_dict()
    defaults, is_inherited = get_defaults(values.get), configs[0].train.start_from is not None
    for key in (key for key in values if key.startswith("activation.")):
        if key in command_line_keys or (not is_inherited and values[key] != defaults.get(key)):
            raise DsnError(
                f"{key} has no effect with model=custom, whose function creates the activations. "
                "Remove it, or pass the value to the function as +model.NAME=VALUE."
            )


def _resolve_node(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
