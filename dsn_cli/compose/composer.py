"""Hydra config composition from the built-in group options and the user's files."""

import copy
import itertools
import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path

import yaml
from hydra import initialize_config_module
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from dsn_cli.compose.composition import Composition
from dsn_cli.compose.overrides import (
    count_override_values,
    expand_override,
    get_python_value,
    quote_string,
    to_absolute_path,
)
from dsn_cli.compose.usage import CHOICES, list_presets
from dsn_cli.compose.yaml_files import CheckedFileSource, load_experiment
from dsn_cli.errors import DsnError

CONFIG_NAME = "config"
GROUPS = (*CHOICES, "experiment")
_EXPERIMENT_KEY = "experiment@_global_"  # makes `# @package _global_` optional in the files
_USER_FILE_PREFIX = "_file_"


@contextmanager
def create_composer(config_dirs: Sequence[str] = ()) -> Iterator[Composer]:
    """Initialize Hydra for the duration of the context, and yield a `Composer`.

    Args:
        config_dirs: Additional directories of group options, or `pkg://` locations.

    Raises:
        DsnError: With a shortened message, for any Hydra, OmegaConf or YAML error in the context.
    """
    token, now = secrets.token_hex(3), datetime.now()
    resolvers = {
        "unique": lambda: token,  # distinguishes runs that start in the same second
        "now": now.strftime,  # one timestamp for all jobs
        # Hydra's resolver reads `HydraConfig`, which is set only when Hydra runs the job.
        "hydra": lambda key, *, _root_: OmegaConf.select(_root_.hydra, key, throw_on_missing=True),
    }
    try:
        with initialize_config_module("dsn_cli.conf", version_base="1.3"):
            for name, resolver in resolvers.items():
                OmegaConf.register_new_resolver(name, resolver, replace=True)  # type: ignore[arg-type]
            _register_choices()
            hydra = GlobalHydra.instance().hydra
            assert hydra is not None
            yield Composer(hydra, config_dirs)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        cause = str(error) or str(error.__cause__)
        for detail_marker in ("Config search path", "full_key", "To append to your config"):
            cause = cause.partition(detail_marker)[0]
        raise DsnError(f"{' '.join(cause.split())}\nSee `dsn train --help`.") from None


class Composer:
    """Composes the config tree of each job from its overrides.

    Hydra composes once for each combination of group options, and each job's values are then set
    in the cached tree. This is about 100 times faster than composing each job.
    """

    def __init__(self, hydra: Hydra, config_dirs: Sequence[str]) -> None:
        self.hydra, self._loader = hydra, hydra.config_loader
        self._compositions: dict[tuple[str, ...], Composition] = {}
        self._file_options: dict[str, str] = {}  # option name by experiment file
        self._options: dict[str, list[str]] = {}
        self._directories = [
            Path(to_absolute_path(name)) for name in config_dirs if not name.startswith("pkg://")
        ]
        if missing_directories := [
            directory for directory in self._directories if not directory.is_dir()
        ]:
            raise DsnError(f"{missing_directories[0]} is not a directory. Check --config-dir.")
        sources = [f"{CheckedFileSource.scheme()}://{directory}" for directory in self._directories]
        sources += [name for name in config_dirs if name.startswith("pkg://")]
        self._search_path = f"hydra.searchpath=[{','.join(map(quote_string, sources))}]"
        if config_dirs:  # the user's options may extend a preset
            _register_presets()

    def has_user_files(self) -> bool:
        """Return whether an experiment file or a config directory of the user is in use."""
        return bool(self._file_options) or not self._search_path.endswith("[]")

    def list_options(self, group: str) -> list[str]:
        """Return the option names of a config group, without the user's experiment files."""
        if group == "experiment":
            _register_presets()
        if group not in self._options:
            names = self._loader.get_group_options(group, overrides=[self._search_path])
            self._options[group] = [
                name for name in names if not name.startswith(_USER_FILE_PREFIX)
            ]
        return self._options[group]

    def expand_sweep(self, override: Override) -> list[Override]:
        """Return one override for each swept value. `glob()` matches the group's options."""
        return expand_override(override, self._get_glob_options(override))

    def count_jobs(self, overrides: Iterable[Override]) -> int:
        """Return the size of the grid of `overrides`, without expanding it."""
        return math.prod(
            count_override_values(override, self._get_glob_options(override))
            for override in overrides
        )

    def _get_glob_options(self, override: Override) -> Sequence[str]:
        return self.list_options(key) if (key := override.key_or_group) in GROUPS else ()

    def format_overrides(self, overrides: Sequence[Override]) -> list[str]:
        """Return `overrides` as arguments for Hydra, preceded by the search path."""
        return [self._search_path, *map(self._format_override, overrides)]

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        """Return the config tree for single-valued `overrides`, with the defaults filled in.

        The tree is cached and modified in place, so it is valid only until the next call.
        """
        return self.create_composition(overrides).tree

    def create_composition(self, overrides: Sequence[Override]) -> Composition:
        """Return the `Composition` with the tree of `compose`. It has the same lifetime."""
        hydra_arguments = self.format_overrides(list(filter(_requires_composition, overrides)))
        if (cache_key := tuple(hydra_arguments)) not in self._compositions:
            tree = self._loader.load_configuration(CONFIG_NAME, hydra_arguments, RunMode.RUN)
            with open_dict(group_choices := tree.hydra.runtime.choices):
                name = group_choices.pop(_EXPERIMENT_KEY, None)
                stems = (
                    Path(file).stem for file, option in self._file_options.items() if option == name
                )
                group_choices.experiment = next(stems, name)
            self._compositions[cache_key] = Composition(tree)
        composition = self._compositions[cache_key]
        value_overrides = list(itertools.filterfalse(_requires_composition, overrides))
        if any(isinstance(override.value(), dict) for override in value_overrides):
            composition = copy.deepcopy(composition)  # a merged dict would leak into later jobs
        composition.apply_overrides(value_overrides)
        return composition

    def _format_override(self, override: Override) -> str:
        group, line = override.key_or_group, str(override.input_line)
        if group not in GROUPS:
            return line if _requires_composition(override) else "++" + line.lstrip("+")
        key = _EXPERIMENT_KEY if group == "experiment" else group
        if override.is_delete():
            return line.replace(group, key, 1)
        value = get_python_value(override)
        if isinstance(value, list):
            return f"{key}=[{','.join(self._resolve_option(group, str(name)) for name in value)}]"
        return f"{key}={self._resolve_option(group, str(value))}"

    def _resolve_option(self, group: str, name: str) -> str:
        """Validate the option `name` and return its name in Hydra, registering a YAML file."""
        if group == "experiment" and name.lower().endswith((".yaml", ".yml")):
            if name not in self._file_options:
                self._file_options[name] = f"{_USER_FILE_PREFIX}{len(self._file_options)}"
                _register_presets()  # the file may extend a preset
                experiment = load_experiment(Path(name).expanduser())
                _register_experiment(self._file_options[name], experiment)
            return self._file_options[name]
        parent, _, leaf = f"{group}/{name}".rpartition("/")
        if leaf not in self.list_options(parent):
            path_hint = ", or give the path of a .yaml file" if group == "experiment" else ""
            option_names = ", ".join(self.list_options(group))
            raise DsnError(f"Unknown {group} {name!r}. Choose from {option_names}{path_hint}.")
        for path in (directory / group / f"{name}.yaml" for directory in self._directories):
            if path.exists() and name in self._loader.get_group_options(group):
                raise DsnError(f"{group}={name} conflicts with a built-in option. Rename {path}.")
        return quote_string(name)


def _requires_composition(override: Override) -> bool:
    return override.key_or_group in GROUPS or override.is_hydra_override() or override.is_delete()


@cache
def _register_choices() -> None:
    """Register the built-in options. Each sets only its name, which selects the defaults."""
    SourcesRegistry.instance().register(CheckedFileSource)
    for group, names in CHOICES.items():
        for name in names:
            ConfigStore.instance().store(name, {"name": name}, group, package=group)


@cache
def _register_presets() -> None:
    """Register the presets on demand, because parsing them takes about 0.1 s."""
    for path in list_presets():
        _register_experiment(path.stem, OmegaConf.load(path))


def _register_experiment(name: str, node: object) -> None:
    ConfigStore.instance().store(name, node, "experiment", package="_global_")
