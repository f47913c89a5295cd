"""Find the local files of a source, or those of a dataset that `save_to_disk` wrote, and group them into splits."""

import logging
import os
import zipfile
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.data.sources.arrow import read_arrow
from infctx.data.sources.binidx import is_stem
from infctx.data.sources.files import EXTENSIONS, SYSTEM_PREFIXES, File, extension, is_of_kind, kind_of, listed
from infctx.data.sources.readers import Reader, bad_parameter
from infctx.data.sources.row import Source, all_rows
from infctx.data.sources.splits import ALL, TRAIN, group_by_split, names_held_out_data
from infctx.data.store.dataset import STATE_FILE, holds_dataset, split_files, split_names
from infctx.errors import UserError

log = logging.getLogger(__name__)

_VALIDATION_KEY = "validation_data_dir"


def validation_source(reader: Reader, location: str) -> Source:
    return reader.source(_find(reader, _VALIDATION_KEY, location))


def local_splits(reader: Reader, key: str, options: DataOptions, test: Source | None) -> dict[str, Source]:
    """Return the files that `data.KEY` names, except those of `test`, grouped by the split in their names."""
    location, data_files = getattr(options, key), reader.parameters.get("data_files")
    root, held_out = Path(location).expanduser(), {file.resolve() for file in test.files} if test else set()
    if data_files is not None and root.is_file():
        raise bad_parameter("data_files", data_files, f"left out when data.{key} is a single file")
    files = _find(reader, key, location, held_out)
    whole = reader.source(files)
    if held_out and not held_out.isdisjoint(map(Path.resolve, whole.files)):
        raise UserError(
            f"data.validation_data_dir ({options.validation_data_dir}) holds the file that is trained on. "
            "Name another, or remove the key so that data.test_split holds out some rows."
        )
    if options.source_dataset_split == ALL:
        return {ALL: whole}
    # data_files may ask for held-out files on purpose, which a pattern such as *.jsonl does not.
    if not names_held_out_data(str(data_files)) and len(splits := group_by_split(files, str(root), reader.kind)) > 1:
        not_trained = [os.path.relpath(str(file), root) for name in splits if name != TRAIN for file in splits[name]]
        log.info(
            f"Test or validation data by name: {listed(not_trained)}. "
            "To train on such a file, list it with the others in data.source_dataset_params: {data_files: [...]}."
        )
        return {split: reader.source(files) for split, files in splits.items()}
    if options.source_dataset_split != TRAIN or options.source_validation_split:
        key = "source_validation_split" if options.source_validation_split else "source_dataset_split"
        raise UserError(
            f"data.{key} is {getattr(options, key)!r}, but these {reader.kind} files have no splits. Remove it, "
            "and name the files in data.source_data_dir and data.validation_data_dir."
        )
    return {TRAIN: whole}


def _find(reader: Reader, key: str, location: str, excluded: Collection[Path] = ()) -> list[File]:
    root, kind, pattern = Path(location).expanduser(), reader.kind, reader.parameters.get("data_files")
    # Every other reader fails on a file of the wrong kind. This one would train on its brackets and commas.
    if kind == "text" and root.is_file() and kind_of(root) in ("json", "csv") and "sample_by" not in reader.parameters:
        raise UserError(
            f"data.source is 'text', but {root.name} is named as {kind_of(root)}. Set `source: {kind_of(root)}`.\n"
            "To train on its characters as they are, set data.source_dataset_params: {sample_by: document}."
        )
    if root.is_file() or (kind == "binidx" and (is_stem(root) or not root.is_dir())):
        return [File.at(root)]
    if not root.exists():
        raise UserError(
            f"data.{key} is {location!r}, which does not exist. Paths are relative to {Path.cwd()}.\n"
            "To use data that is already built without its source, set data.skip_datapath_setup: true."
        )
    if not root.is_dir():
        raise UserError(f"data.{key} is {location!r}, which is not a regular file. Save it as one.")

    present = [file for file in walk(root) if not excluded or file.resolve() not in excluded]
    # The pattern is meant for the training files. Validation files use it only if none has an extension of the kind.
    by_extension = pattern is None or (key == _VALIDATION_KEY and any(_has_kind(file, kind) for file in present))
    if by_extension:
        wanted = f"files that end in {', '.join(EXTENSIONS[kind])}"
        chosen = {file for file in present if _has_kind(file, kind)}
        _refuse_copies(sorted(chosen))
    else:
        wanted = f"files that match {pattern!r}"
        chosen = _matches(root, pattern, must_each_match=key != _VALIDATION_KEY)
    others = listed([file.relative_to(root) for file in present if file not in chosen])
    if chosen.isdisjoint(present):
        raise UserError(
            f"data.{key} ({root}) has no {wanted}{' outside validation_data_dir' if excluded else ''}; "
            f"it holds {others or 'no visible file'}.\n"
            "Check data.source, name one file, or give a pattern: source_dataset_params: {data_files: '**/*.py'}."
        )
    if others and by_extension:
        log.warning(f"Not read from {root}: {others}. The source is the {wanted}, except README.md.")
    return [File.at(file) for file in present if file in chosen]


def walk(directory: Path, visited: set[Path] | None = None) -> Iterator[Path]:
    """Yield the visible files below `directory`, in the same order on any locale and file system."""
    visited = set() if visited is None else visited
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    for name in sorted(os.listdir(directory)):
        path = directory / name
        if name.startswith(SYSTEM_PREFIXES) or holds_dataset(path):
            continue
        if path.is_dir():
            yield from walk(path, visited)
        elif path.is_file() or not path.exists():  # A broken link must fail later, not vanish.
            yield path


def _has_kind(file: Path, kind: str) -> bool:
    """Return whether the file has an extension of the kind, or is an archive such as data.zip that holds one."""
    if kind_of(file) or kind == "binidx" or file.suffix.lower() != ".zip":
        return is_of_kind(file, kind)
    members = _members(file)
    return members is None or any(is_of_kind(member.filename, kind) for member in members)


def _members(file: Path) -> list[zipfile.ZipInfo] | None:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.infolist()
    except (OSError, zipfile.BadZipFile):
        return None  # Reading it will report the error.


def _refuse_copies(files: list[Path]) -> None:
    for file, other in _same_content(files):
        if file != other:
            raise UserError(
                f"{file} lies beside {os.path.relpath(other, file.parent)}, so its rows would probably be trained "
                "twice. Move one of them away, or pick the files with "
                "data.source_dataset_params: {data_files: PATTERN}."
            )


def _same_content(files: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Pair each file with itself, or with one that it repeats: compressed, in a zip archive, or through a link."""
    by_name: dict[Path, Path] = {}
    by_target: dict[Path, Path] = {}
    for file in files:
        yield file, by_name.setdefault(file.with_suffix("") if file.suffix.lower() != extension(file) else file, file)
        yield file, by_target.setdefault(file.resolve(), file)
    for archive in (file for file in files if file.suffix.lower() == ".zip"):
        for member in _members(archive) or ():
            name = Path(member.filename)
            # Some programs unpack in place, and others into a directory named after the archive.
            for place in (archive.parent / name, archive.with_suffix("") / name, archive.parent / name.name):
                loose = by_name.get(place)
                if loose and loose.is_file() and (loose != place or loose.stat().st_size == member.file_size):
                    yield archive, loose


def _matches(root: Path, pattern: object, must_each_match: bool) -> set[Path]:
    found: set[Path] = set()
    for each in pattern if isinstance(pattern, list) else [pattern]:
        try:
            matches = set(root.glob(each)) if isinstance(each, str) and ".." not in Path(each).parts else None
        except (ValueError, NotImplementedError):  # It is empty, malformed or absolute.
            matches = None
        if matches is None:
            expected = "a pattern within data.source_data_dir, such as '**/*.py', or a list of them"
            raise bad_parameter("data_files", pattern, f"{expected}. Test files go in data.validation_data_dir")
        if must_each_match and isinstance(pattern, list) and not any(map(Path.is_file, matches)):
            raise UserError(
                f"No file in {root} matches {each!r} of data.source_dataset_params.data_files. Correct or remove it."
            )
        found |= matches
    return found


def is_saved(directory: Path) -> bool:
    is_single = (directory / STATE_FILE).is_file() and (directory / "dataset_info.json").is_file()
    return is_single or holds_dataset(directory)


def saved_splits(directory: Path) -> dict[str, Source]:
    """Return the splits of a `save_to_disk` directory. A single Dataset counts as the split `train`."""
    try:
        if not holds_dataset(directory):
            return {TRAIN: _saved_split(directory)}
        return {name: _saved_split(directory / name) for name in split_names(directory)}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"The dataset saved in {directory} is damaged: {error}\nCopy or save it again.") from error


def _saved_split(directory: Path) -> Source:
    files = split_files(directory)
    return Source(files, partial(all_rows, [partial(read_arrow, File.at(file)) for file in files]))
