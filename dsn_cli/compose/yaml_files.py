"""Loading of the user's YAML files, with limits that bound OmegaConf's recursion and copying."""

from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from dsn_cli.compose.overrides import MAX_NESTING, check_nesting
from dsn_cli.errors import DsnError

MAX_FILE_BYTES = 2**20
MAX_NODES = 50_000


class CheckedFileSource(FileConfigSource):
    """A Hydra config source for a directory, which checks each file's limits before loading it."""

    @staticmethod
    def scheme() -> str:
        return "directory"

    def load_config(self, config_path: str) -> ConfigResult:
        read_yaml_text(Path(self.path, self._normalize_file_name(config_path)))
        return super().load_config(config_path)


def load_experiment(path: Path) -> DictConfig:
    """Load an experiment file, which must be a non-empty mapping."""
    try:
        node = OmegaConf.create(read_yaml_text(path))
    except (OSError, ValueError, AssertionError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise DsnError(f"Cannot read the experiment {path} ({cause}). Check the file.") from None
    if not isinstance(node, DictConfig) or not node:
        raise DsnError(f"{path} must be a non-empty mapping, such as `reg: {{lambda: 0.001}}`.")
    return node


def read_yaml_text(path: Path) -> str:
    """Return the file's text after checking its size, depth and node count, with aliases expanded.

    Raises:
        DsnError: If it exceeds `MAX_FILE_BYTES`, `MAX_NESTING` or `MAX_NODES`.
    """
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DsnError(f"{path} exceeds the limit of {MAX_FILE_BYTES:,} bytes. Shorten it.")
    loader = yaml.SafeLoader(text := path.read_text("utf-8-sig"))
    loader.name = str(path)  # for the position in a syntax error
    node_count = 0
    ancestors: list[tuple[str | None, int]] = []  # (anchor, node_count at the node's start)
    child_heights = [0]  # the maximum child height of the root and of each ancestor
    anchors: dict[str | None, tuple[int, int]] = {}  # node count and height
    while (event := loader.get_event()) is not None:
        size, height = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            ancestors.append((event.anchor, node_count))
            child_heights.append(0)
            anchors[event.anchor], size = (0, MAX_NESTING), 1  # rejects a recursive alias
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start_count), height = ancestors.pop(), child_heights.pop() + 1
            anchors[anchor] = node_count - start_count, height
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1
            if "${" in event.value:
                check_nesting(event.value, f"An interpolation in {path}")
        node_count, child_heights[-1] = node_count + size, max(child_heights[-1], height)
        if len(ancestors) + height > MAX_NESTING or node_count > MAX_NODES:
            raise DsnError(
                f"{path} exceeds the limit of {MAX_NESTING} nested levels or {MAX_NODES:,} values, "
                "with its aliases expanded. Simplify it."
            )
    return text
