"""Implementation of `--cfg`, `--info` and shell completion.

Hydra's functions are called directly, because its argument parser fails on Python 3.14 and later.
"""

import copy
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.completion_plugin import CompletionPlugin
from omegaconf import OmegaConf

from dsn_cli.compose.composer import CONFIG_NAME, GROUPS, create_composer
from dsn_cli.compose.jobs import read_arguments, set_job_identity, set_output_directory
from dsn_cli.compose.overrides import parse_override
from dsn_cli.config import INTERNAL_KEYS, Config
from dsn_cli.errors import DsnError

_SHELLS = ("bash", "zsh", "fish")
_COMPLETED_GROUPS = (*GROUPS, "hydra/launcher")
_CONFIG_DIR_FLAGS = ("--config-dir", "-cd")


def print_configs(configs: Sequence[Config], package: str | None) -> None:
    """Print each config as a YAML document that is valid as an experiment file.

    If `package` is given, print only the subtree under that dotted key.
    """
    documents = [config.as_dict() for config in configs]
    for section, name in (key.split(".") for key in INTERNAL_KEYS):
        for document in documents:
            document[section].pop(name, None)
    _print_documents(documents, package)


def print_tree(
    config_type: str,
    package: str | None,
    resolve: bool,
    arguments: list[str],
    config_dirs: Sequence[str],
    sweep_path: Path | None,
) -> None:
    """Print the composed tree of one job as YAML.

    Args:
        config_type: `hydra` for Hydra's settings only, or `all` to include the job's.
        package: Dotted key of the subtree to print, or None for the entire tree.
        resolve: Whether to resolve interpolations.
        arguments: The job's overrides.
        config_dirs: Additional directories of group options.
        sweep_path: The sweep directory, or None for a single run.
    """
    overrides, config_dirs = read_arguments(arguments, config_dirs)
    with create_composer(config_dirs) as composer:
        tree = copy.deepcopy(composer.compose(list(overrides.values())))
        if resolve:
            set_job_identity(tree, list(overrides.values()), 0)
            set_output_directory(tree, sweep_path)
            OmegaConf.resolve(tree)
        tree = composer.hydra.get_sanitized_cfg(tree, config_type)
    _print_documents([OmegaConf.to_container(tree, enum_to_str=True)], package)


def print_info(topic: str, arguments: list[str], config_dirs: Sequence[str]) -> None:
    """Print Hydra's `--info TOPIC` for one job's `arguments`."""
    overrides, config_dirs = read_arguments(arguments, config_dirs)
    with create_composer(config_dirs) as composer:
        composer.hydra.show_info(
            topic, CONFIG_NAME, composer.format_overrides(list(overrides.values()))
        )


def _print_documents(documents: list[Any], package: str | None) -> None:
    for name in package.split(".") if package and package != "_global_" else ():
        if not all(isinstance(document, dict) and name in document for document in documents):
            raise DsnError(f"The config has no key {package}. Omit --package to print all keys.")
        documents = [document[name] for document in documents]
    print(yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True), end="")


def run_shell_completion(request: str, commands: Collection[str]) -> None:
    """Print a shell's completion script, or the completions of `$COMP_LINE`.

    Args:
        request: `install=SHELL`, `uninstall=SHELL`, or `query=SHELL`, which the shell sends.
        commands: The names of the `dsn` subcommands.
    """
    action, _, shell = request.partition("=")
    if action not in ("install", "uninstall", "query") or shell not in _SHELLS:
        raise DsnError(
            f"-sc must be install=SHELL or uninstall=SHELL, got {request!r}. "
            f"Supported shells: {', '.join(_SHELLS)}."
        )
    if action != "query":
        _print_shell_script(request)
        return
    line = os.environ.get("COMP_LINE", "dsn ")
    line = line[: int(os.environ.get("COMP_POINT", len(line)))]
    words = line.split()[1:]
    prefix = words.pop() if words and not line.endswith(" ") else ""
    candidates: Collection[str] = () if words else commands
    if words[:1] == ["train"] and not prefix.startswith("-") and words[-1] not in _CONFIG_DIR_FLAGS:
        with suppress(DsnError):  # an incomplete command may be invalid
            candidates = _list_overrides(words, prefix)
    print(*sorted({text for text in candidates if text.startswith(prefix)}), sep="\n")


def _print_shell_script(request: str) -> None:
    argv, sys.argv = sys.argv, ["dsn"]  # Hydra reads the command name from sys.argv
    try:
        with create_composer() as composer:
            composer.hydra.shell_completion(CONFIG_NAME, [request])
    finally:
        sys.argv = argv


def _list_overrides(words: list[str], prefix: str) -> list[str]:
    """Return candidates for the incomplete override `prefix`, after the preceding `words`."""
    key, equals, value = prefix.partition("=")
    if value.startswith((".", "/")):
        return [f"{key}={path}" for path in CompletionPlugin.complete_files(value)]
    words = [token for word in words for token in word.replace("-dir=", "-dir ").split()]
    directories = [name for flag, name in pairwise(words) if flag in _CONFIG_DIR_FLAGS]
    with create_composer(directories) as composer:
        if equals and (group := key.lstrip("+~")) in _COMPLETED_GROUPS:
            return [f"{key}={option}" for option in composer.list_options(group)]
        group_overrides = [
            parse_override(word) for word in words if word.partition("=")[0] in _COMPLETED_GROUPS
        ]
        tree = composer.compose(
            [composer.expand_sweep(override)[0] for override in group_overrides]
        )
        groups = [f"{group}=" for group in _COMPLETED_GROUPS]
        return groups + CompletionPlugin._get_matches(tree, prefix)
