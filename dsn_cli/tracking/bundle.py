"""Copies a module and the modules that it imports into a package that runs without dsn."""

import ast
import hashlib
from pathlib import Path

_PACKAGE = "dsn_cli"
_ROOT = Path(__file__).parents[1]


def write_bundle(module: str, directory: Path) -> Path:
    """Write `module` and its imports from this package, and return the new package's directory.

    The package is named after a hash of its code, so it conflicts neither with an installed dsn
    nor with the bundle of another release in the same process.

    Args:
        module: The module's name within this package, such as "tracking.model_loader".
        directory: The parent directory of the new package.
    """
    sources: dict[Path, str] = {}
    _collect_sources(module, sources)
    digest = hashlib.sha256("".join(sources.values()).encode()).hexdigest()
    package_directory = directory / f"spline_network_{digest[:12]}"
    for path, source in sources.items():
        (package_directory / path).parent.mkdir(parents=True, exist_ok=True)
        for parent in path.parents:
            (package_directory / parent / "__init__.py").touch()
        source = source.replace(f"from {_PACKAGE}.", f"from {package_directory.name}.")
        (package_directory / path).write_text(source, "utf-8")
    return package_directory


def _collect_sources(module: str, sources: dict[Path, str]) -> None:
    """Add `module` to `sources`, by relative path, and the modules of its top-level imports."""
    stem = Path(*module.split("."))
    for path in (stem.with_suffix(".py"), stem / "__init__.py"):
        if path in sources or not (_ROOT / path).is_file():
            continue
        sources[path] = (_ROOT / path).read_text("utf-8")
        for node in ast.parse(sources[path]).body:
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{_PACKAGE}."):
                _collect_sources(str(node.module).removeprefix(f"{_PACKAGE}."), sources)
