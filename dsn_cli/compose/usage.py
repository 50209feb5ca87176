"""The choices and keys that `dsn train --help` lists, generated from the schema without Hydra."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsn_cli import experiments
from dsn_cli.config import DEFAULT_CHOICES, get_defaults, get_fields
from dsn_cli.config.models import ACTIVATIONS, MODELS
from dsn_cli.config.sources import SOURCES

# For each group, the description of each built-in choice.
CHOICES = {
    "data": {name: source.description for name, source in SOURCES.items()},
    "model": {name: model.description for name, model in MODELS.items()},
    "activation": ACTIVATIONS,
}
_LINE_WIDTH, _KEY_WIDTH = 100, 29


def list_presets() -> list[Path]:
    """Return the paths of the built-in experiment files, sorted by name."""
    return sorted(Path(experiments.__file__).parent.glob("*.yaml"))


def format_settings_help(arguments: Sequence[str]) -> str:
    """Return the help text with the keys and defaults for the choices and recipe in `arguments`."""
    values = dict(text.lstrip("+").partition("=")[::2] for text in arguments)
    names = {
        group: values[group] if values.get(group) in CHOICES[group] else default
        for group, default in DEFAULT_CHOICES.items()
    }
    context = {f"{group}.name": name for group, name in names.items()}
    defaults = get_defaults((context | {"recipe": values.get("recipe")}).get)
    options = {group: sorted(choices) for group, choices in CHOICES.items()}
    options["experiment"] = [*(path.stem for path in list_presets()), "or the path of a .yaml file"]
    lines = ["choices:"]
    lines += [
        _format_row(f"{group}=", ", ".join(option_names), 12)
        for group, option_names in options.items()
    ]
    lines.append("\nkeys and defaults of these choices (for others, add a choice before --help):")
    lines += [_format_row(f"{group}={name}", CHOICES[group][name]) for group, name in names.items()]
    lines.append("")
    lines += [
        _format_row(f"{key}={_format_value(defaults[key])}", field.description)
        for key, field in get_fields(**names).items()
        if field.description and key not in context
    ]
    lines.append(
        _format_row("hydra.run.dir=DIRECTORY", "output directory; for a sweep, use hydra.sweep.dir")
    )
    return "\n".join(lines)


def _format_row(label: str, text: str, label_width: int = _KEY_WIDTH) -> str:
    row = f"  {label + ' ':{label_width}}{text}"
    return textwrap.fill(row, _LINE_WIDTH, subsequent_indent=" " * (label_width + 2))


def _format_value(value: Any) -> str:
    """Format a default in the syntax of an override."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
