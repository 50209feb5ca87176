"""The output and reference file of each image to denoise, checked before anything is written."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dsn_cli.data.messages import format_count
from dsn_cli.data.sources.frames import get_lossless_name
from dsn_cli.data.sources.images import SUFFIXES, list_images
from dsn_cli.errors import DsnError
from dsn_cli.tasks.task import PredictionRequest


class FileJob(NamedTuple):
    """The paths for denoising one image file. `clean` is its reference for `--clean`."""

    name: Path  # relative to the input directory
    source: Path
    destination: Path
    clean: Path | None


def plan_files(request: PredictionRequest) -> list[FileJob]:
    """Return a job for each input image.

    Raises:
        DsnError: if there is no input, or an output would replace an input, the run's data,
            another output or, without `force`, any existing file.
    """
    source, directory = request.source, request.destination
    if directory is None:
        raise DsnError("A denoiser writes images. Add --out DIRECTORY.")
    root, files = list_images(source)
    if source.resolve() in directory.resolve().parents:  # earlier outputs are not inputs
        files = [file for file in files if not file.resolve().is_relative_to(directory.resolve())]
    if not files:
        raise DsnError(f"{source} contains no images. Check the path.")
    if directory.is_file() or directory.suffix.lower() in SUFFIXES:
        raise DsnError(f"{directory} names a file. Set --out to a directory for the output images.")
    if directory.resolve() == root.resolve():
        raise DsnError(f"{directory} contains the input. Choose another directory for --out.")
    names = [file.relative_to(root) for file in files]
    references = _match_references(names, request.clean) if request.clean else {}
    jobs = [
        FileJob(name, root / name, directory / get_lossless_name(name), references.get(name))
        for name in names
    ]
    _check_destinations([job.destination for job in jobs], [*files, *references.values()], request)
    return jobs


def _match_references(names: list[Path], clean: Path) -> dict[Path, Path]:
    """Return each name's reference: the file `clean`, or the same name in that directory."""
    if clean.is_file():
        return dict.fromkeys(names, clean)
    files_by_stem = defaultdict(list)
    for file in list_images(clean)[1]:
        files_by_stem[file.relative_to(clean).with_suffix("")].append(file)
    references = {}
    for name in names:
        matches = (
            [clean / name] if (clean / name).is_file() else files_by_stem[name.with_suffix("")]
        )
        if len(matches) != 1:
            raise DsnError(
                f"--clean requires one image named {name.with_suffix('')} in {clean}, but found "
                f"{len(matches)}. Check the path."
            )
        references[name] = matches[0]
    return references


def _check_destinations(
    destinations: list[Path], inputs: list[Path], request: PredictionRequest
) -> None:
    name, count = Counter(str(path).casefold() for path in destinations).most_common(1)[0]
    if count > 1:
        raise DsnError(f"{count} images would all be written as {name}. Rename all but one.")
    existing = [path for path in destinations if os.path.lexists(path)]
    data_paths = [path.resolve() for path in request.run_data_paths]
    # A data directory may contain links to files elsewhere.
    data_files = [file for path in data_paths for file in list_images(path)[1]] if existing else []
    input_ids, data_ids = _get_file_ids(inputs), _get_file_ids(data_files)
    for path in destinations:
        file_ids = _get_file_ids([path])
        if file_ids & data_ids or any(map(path.resolve().is_relative_to, data_paths)):
            raise DsnError(f"{path} is in the run's data. Choose another directory for --out.")
        if file_ids & input_ids:
            raise DsnError(f"{path} is an input. Choose another directory for --out.")
        if path.is_dir():
            raise DsnError(f"{path} is a directory. Choose another directory for --out.")
    if existing and not request.force:
        raise DsnError(
            f"This would replace {format_count(len(existing), 'existing file')}, such as "
            f"{existing[0]}. Choose another directory for --out, or add --force."
        )


def _get_file_ids(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Return the device and inode of each existing file, which all its names share."""
    return {(status.st_dev, status.st_ino) for status in map(Path.stat, filter(Path.exists, paths))}
