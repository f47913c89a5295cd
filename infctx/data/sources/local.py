"""Find the local files of a source, and group them into splits."""

import logging
import os
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from infctx.data.sources.binidx import binidx_files, read_binidx
from infctx.data.sources.files import EXTENSIONS, SYSTEM_PREFIXES, File, extension, is_of_kind, kind_of, listed
from infctx.data.sources.readers import bad_parameter, cut_files, read_files, reader_for
from infctx.data.sources.row import Row, Source
from infctx.data.sources.splits import TRAIN, group_by_split, names_held_out_data
from infctx.errors import UserError

log = logging.getLogger(__name__)


def local_source(kind: str, key: str, location: str, parameters: dict[str, Any], known: frozenset[str]) -> Source:
    """Return all the files at `location` as one source. Messages call the location `data.KEY`."""
    return _source(kind, _find(kind, key, location, parameters, []), parameters, known)


def local_splits(
    kind: str, key: str, location: str, parameters: dict[str, Any], known: frozenset[str], held_out: list[Path]
) -> dict[str, Source]:
    """Return the files at `location`, except those in `held_out`, grouped by the split in their names."""
    root = Path(location).expanduser()
    reader_for(kind, parameters, known)  # A bad parameter is named before any complaint about the files.
    files = _find(kind, key, location, parameters, held_out)
    whole = {TRAIN: _source(kind, files, parameters, known)}
    if _chooses_files(parameters.get("data_files")):
        return whole
    parts = [part for file in files for part in (file.members(kind) if _is_archive(file) else [file])]
    paths = [PurePath(Path(part.name).relative_to(root), part.member or "") for part in parts]
    splits = group_by_split(parts, paths, kind)
    if set(splits) == {TRAIN}:
        return whole
    training = set(splits.get(TRAIN, ()))
    not_trained = [path for path, part in zip(paths, parts, strict=True) if part not in training]
    log.info(
        f"Test or validation data by name: {listed(not_trained)}. "
        "To train on such a file, list it with the others in data.source_dataset_params: {data_files: [...]}."
    )
    return {split: _source(kind, files, parameters, known) for split, files in splits.items()}


def _find(kind: str, key: str, location: str, parameters: dict[str, Any], held_out: list[Path]) -> list[File]:
    root = Path(location).expanduser()
    if kind == "binidx" and (not root.is_dir() or Path(f"{root}.idx").is_file()):
        return [File.at(root)]
    # Every other reader fails on a file of the wrong kind. This one would train on its brackets and commas.
    if kind == "text" and root.is_file() and kind_of(root) in ("json", "csv") and "sample_by" not in parameters:
        raise UserError(
            f"data.source is 'text', but {root.name} is named as {kind_of(root)}. Set `source: {kind_of(root)}`.\n"
            "To train on its characters as they are, set data.source_dataset_params: {sample_by: document}."
        )
    if not root.exists():
        raise UserError(
            f"data.{key} is {location!r}, which does not exist. Paths are relative to {Path.cwd()}.\n"
            "To use data that is already built without its source, set data.skip_datapath_setup: true."
        )
    if not (root.is_dir() or root.is_file()):
        raise UserError(f"data.{key} is {location!r}, which is not a regular file. Save it as one.")
    excluded = {file.resolve() for file in held_out}
    paths = _in_directory(kind, key, root, parameters.get("data_files"), excluded) if root.is_dir() else [root]
    return [File.at(path, parameters.get("encoding")) for path in paths]


def _source(kind: str, files: list[File], parameters: dict[str, Any], known: frozenset[str]) -> Source:
    paths = list(dict.fromkeys(Path(file.name) for file in files))
    if kind == "binidx":
        pairs = list(dict.fromkeys(tuple(binidx_files(path)) for path in paths))
        return Source([file for pair in pairs for file in pair], partial(_binidx_rows, pairs))
    members = "|".join(file.member for file in files if file.member)
    read = partial(read_files, files, kind, reader_for(kind, parameters, known))
    return Source(paths, read, members, cut=partial(cut_files, files, kind, parameters, known))


def _binidx_rows(pairs: list[tuple[Path, ...]]) -> Iterator[Row]:
    for index, data in pairs:
        yield from read_binidx(index, data)


def _is_archive(file: File) -> bool:
    return file.name.lower().endswith(".zip")


def _chooses_files(data_files: object) -> bool:
    """Return whether data_files asks for held-out files on purpose, which a pattern such as *.jsonl does not."""
    patterns = [str(pattern) for pattern in (data_files if isinstance(data_files, list) else [data_files])]
    return data_files is not None and any(map(names_held_out_data, patterns))


def walk(directory: Path, visited: set[Path] | None = None) -> Iterator[Path]:
    """Yield the visible files below `directory`, in the same order on any locale and file system."""
    visited = set() if visited is None else visited
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    for name in sorted(os.listdir(directory)):
        path = directory / name
        if name.startswith(SYSTEM_PREFIXES) or (path / "dataset_dict.json").is_file():
            continue
        if path.is_dir():
            yield from walk(path, visited)
        elif path.is_file() or not path.exists():  # A broken link must fail later, not vanish.
            yield path


def _in_directory(kind: str, key: str, root: Path, pattern: object, excluded: set[Path]) -> list[Path]:
    present = [file for file in walk(root) if not excluded or file.resolve() not in excluded]
    # The pattern is meant for the training files. Validation files use it only if none has an extension of the kind.
    if key == "validation_data_dir" and any(_has_kind(file, kind) for file in present):
        pattern = None
    if pattern is None:
        wanted = f"files that end in {', '.join(EXTENSIONS[kind])}"
        chosen = {file for file in present if _has_kind(file, kind)}
        _refuse_copies(chosen)
    else:
        wanted = f"files that match {pattern!r}"
        chosen = _matches(root, pattern, must_each_match=key != "validation_data_dir")
    files = [file for file in present if file in chosen]
    others = listed([file.relative_to(root) for file in present if file not in chosen])
    if not files:
        raise UserError(
            f"data.{key} ({root}) has no {wanted}{', validation_data_dir aside' if excluded else ''}; "
            f"it holds {others or 'no visible file'}.\n"
            "Check data.source, name one file, or give a pattern: source_dataset_params: {data_files: '**/*.py'}."
        )
    if others and pattern is None:
        log.warning(f"Not read from {root}: {others}. The source is the {wanted}, README.md aside.")
    return files


def _has_kind(file: Path, kind: str) -> bool:
    """Return whether the file has an extension of the kind, or is an archive such as data.zip that holds one."""
    if file.suffix.lower() != ".zip" or kind_of(file) or kind == "binidx":
        return is_of_kind(file, kind)
    try:
        with zipfile.ZipFile(file) as archive:
            return any(is_of_kind(name, kind) for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return True  # Reading it will report the error.


def _refuse_copies(files: set[Path]) -> None:
    """Raise if a file is there twice: compressed, in a zip archive, or through a link."""
    by_name: dict[Path, Path] = {}
    by_target: dict[Path, Path] = {}
    for file in sorted(files):
        unpacked = file.with_suffix("") if file.suffix.lower() != extension(file) else file
        for other in (by_name.setdefault(unpacked, file), by_target.setdefault(file.resolve(), file)):
            if other != file:
                raise _trained_twice(file, other)
    for archive in sorted(file for file in files if file.suffix.lower() == ".zip"):
        for member in _members(archive):
            name = Path(member.filename)
            # Some programs unpack in place, and others into a directory named after the archive.
            for place in (archive.parent / name, archive.with_suffix("") / name, archive.parent / name.name):
                loose = by_name.get(place)
                if loose is None or loose == archive or not loose.is_file():
                    continue
                if loose != place or loose.stat().st_size == member.file_size:
                    raise _trained_twice(archive, loose)


def _members(file: Path) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.infolist()
    except (OSError, zipfile.BadZipFile):
        return []  # Reading it will report the error.


def _trained_twice(file: Path, other: Path) -> UserError:
    return UserError(
        f"{file} lies beside {os.path.relpath(other, file.parent)}, so its rows would probably be trained twice. "
        "Move one of them away, or pick the files with data.source_dataset_params: {data_files: PATTERN}."
    )


def _matches(root: Path, pattern: object, must_each_match: bool) -> set[Path]:
    found: set[Path] = set()
    for each in pattern if isinstance(pattern, list) else [pattern]:
        if not isinstance(each, str) or not each or Path(each).is_absolute() or ".." in Path(each).parts:
            raise bad_parameter(
                "data_files",
                pattern,
                "a pattern within data.source_data_dir, such as '**/*.py', or a list of them. "
                "Test files go in data.validation_data_dir",
            )
        try:
            matches = set(root.glob(each))
        except ValueError as error:
            raise bad_parameter("data_files", pattern, f"a valid pattern ({error})") from error
        if must_each_match and isinstance(pattern, list) and not any(match.is_file() for match in matches):
            raise UserError(
                f"No file in {root} matches {each!r} of data.source_dataset_params.data_files. Correct or remove it."
            )
        found |= matches
    return found
