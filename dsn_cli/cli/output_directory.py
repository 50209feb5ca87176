"""Writes a command's files into an output directory without replacing the user's files."""

import argparse
import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsn_cli.data.messages import format_names
from dsn_cli.errors import DsnError
from dsn_cli.files import read_json, replace_atomically, write_json

_MANIFEST = ".dsn-outputs.json"


def add_force_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--force`, the flag for `stage_outputs`, to `parser`."""
    parser.add_argument(
        "--force", action="store_true", help="replace files in DIR that dsn did not write"
    )


@contextmanager
def stage_outputs(directory: Path, force: bool) -> Iterator[Path]:
    """Yield a temporary directory, and copy its files into `directory` when the block ends.

    A manifest in `directory` records the digest of each copied file, so that repeating a command
    replaces its earlier, unedited output. Any other existing file is replaced only with `force`;
    otherwise `DsnError` is raised, and nothing is written.
    """
    with tempfile.TemporaryDirectory() as staging_name:
        staging_directory = Path(staging_name)
        yield staging_directory
        manifest_path = directory / _MANIFEST
        recorded_digests = read_json(manifest_path) if manifest_path.exists() else {}
        new_digests = {path.name: _hash_file(path) for path in sorted(staging_directory.iterdir())}
        conflicts = [
            name
            for name, digest in new_digests.items()
            if (directory / name).exists()
            and _hash_file(directory / name) not in (digest, recorded_digests.get(name))
        ]
        if conflicts and not force:
            raise DsnError(
                f"{directory} already has {format_names(conflicts)}, edited or not written by dsn. "
                "Choose another directory with --out, or add --force to replace them."
            )
        for name in new_digests:
            with replace_atomically(directory / name) as temporary_path:
                shutil.copyfile(staging_directory / name, temporary_path)
        write_json(manifest_path, recorded_digests | new_digests)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
