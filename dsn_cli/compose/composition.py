"""A config tree that Hydra composed, completed with the schema's defaults."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from dsn_cli.config import INTERNAL_KEYS, KEYS, format_unknown_key_message, get_defaults
from dsn_cli.errors import DsnError


class Composition:
    """The config tree of one combination of group options, reused for successive jobs.

    The defaults are written into the tree, so that interpolations can refer to them.
    """

    def __init__(self, tree: DictConfig) -> None:
        self.tree = tree
        self._explicit_keys = set(_list_keys(tree))
        self._defaults: dict[str, Any] = {}
        for key in sorted(self._explicit_keys.intersection(INTERNAL_KEYS)):
            self._remove_internal_key(key)

    def _remove_internal_key(self, key: str) -> None:
        """Remove the internal `key`, so that a run's `config.yaml` is a valid experiment.

        Raises:
            DsnError: If its value differs from that of a new run.
        """
        section, _, name = key.partition(".")
        if self.tree[section][name] != get_defaults(
            partial(self._get_explicit_value, self._explicit_keys)
        ).get(key):
            raise DsnError(
                f"{key} selects the behavior of an earlier release, which only stored runs keep. "
                "Delete it from the file."
            )
        with open_dict(self.tree):
            del self.tree[section][name]
        self._explicit_keys.remove(key)

    def apply_overrides(self, overrides: Sequence[Override]) -> None:
        """Set the values of `overrides` in `tree`, and update the defaults that depend on them.

        Raises:
            DsnError: If a key is unknown or does not apply to the selected options.
        """
        for override in overrides:
            key = override.key_or_group
            if key not in KEYS and not self._is_custom_model_argument(key):
                raise DsnError(format_unknown_key_message(key))
        declared_keys = set(self._explicit_keys)
        for override in overrides:
            OmegaConf.update(self.tree, override.key_or_group, override.value(), force_add=True)
            self._defaults.pop(override.key_or_group, None)
        explicit_keys = declared_keys | {override.key_or_group for override in overrides}
        # Two passes, because a key that selects the defaults may itself interpolate a default.
        for _ in range(2):
            declared_keys |= self._write_defaults(explicit_keys)
        for override in overrides:
            self._check_key_applies(override, declared_keys)

    def _get_explicit_value(self, explicit_keys: set[str], key: str) -> Any:
        if key not in explicit_keys:
            return None
        return OmegaConf.select(self.tree, key, throw_on_resolution_failure=False)

    def is_default(self, key: str) -> bool:
        """Return whether neither a file nor one of the last applied overrides sets `key`."""
        return key in self._defaults

    def _write_defaults(self, explicit_keys: set[str]) -> set[str]:
        """Write the defaults of the non-explicit keys. Return all keys that have a default."""
        get_value = partial(self._get_explicit_value, explicit_keys)
        defaults = {
            key: value for key, value in get_defaults(get_value).items() if key not in INTERNAL_KEYS
        }
        implicit_values = {
            key: value for key, value in defaults.items() if key not in explicit_keys
        }
        with open_dict(self.tree):
            for key in self._defaults.keys() - implicit_values.keys():
                section, _, name = key.partition(".")
                del self.tree[section][name]
            for key, value in implicit_values.items():
                if key not in self._defaults or self._defaults[key] != value:
                    OmegaConf.update(self.tree, key, value, merge=False)
        self._defaults = implicit_values
        return set(defaults)

    def _is_custom_model_argument(self, key: str) -> bool:
        """Return whether `key` is an argument of the build function of `model=custom`."""
        return key.startswith("model.") and OmegaConf.select(self.tree, "model.name") == "custom"

    def _check_key_applies(self, override: Override, declared_keys: set[str]) -> None:
        """Reject a key that the selected options do not declare, even with a `+` prefix."""
        key = override.key_or_group
        if ".".join(key.split(".")[:2]) in declared_keys:
            return
        if not self._is_custom_model_argument(key):
            group = key.partition(".")[0]
            raise DsnError(
                f"{key} does not apply to {group}={self.tree[group].name}. "
                f"Remove it, or choose another {group}."
            )
        if not (override.is_add() or override.is_force_add()):
            raise DsnError(f"model=custom does not define {key}. Add it as +{override.input_line}.")


def _list_keys(tree: DictConfig) -> list[str]:
    """Return the flat keys outside `hydra`, to a depth of two."""
    keys = []
    for name, value in tree.items_ex(resolve=False):
        if name == "hydra":
            continue
        if isinstance(value, DictConfig):
            keys += [f"{name!s}.{key!s}" for key in value]
        elif name in KEYS:
            keys.append(str(name))
        elif any(key.startswith(f"{name!s}.") for key in KEYS):
            raise DsnError(
                f"{name!s} is a section and must be a mapping, got {value}. Set its keys, or "
                f"select an option with `defaults: [{{override /{name!s}: NAME}}]`."
            )
        else:
            raise DsnError(format_unknown_key_message(str(name)))
    return keys
