"""Local files of one kind as a source."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from infctx.data.sources import binidx as binidx_reader
from infctx.data.sources.files import File, kind_of, listed
from infctx.data.sources.parameters import read_files, reader_for
from infctx.data.sources.row import Row, Source
from infctx.data.sources.search import find_files
from infctx.data.sources.split_names import TRAIN, names_held_out_data, splits_by_name
from infctx.errors import UserError

log = logging.getLogger(__name__)


def local_source(kind: str, key: str, location: str, parameters: dict[str, Any], known: frozenset[str]) -> Source:
    """All the files at `location`, which the option `key` names."""
    return _source(kind, _find(kind, key, location, parameters, []), parameters, known)


def local_splits(
    kind: str, key: str, location: str, parameters: dict[str, Any], known: frozenset[str], held_out: list[Path]
) -> dict[str, Source]:
    """The files at `location` without those in `held_out`, by the split that their names give."""
    root = Path(location).expanduser()
    reader_for(kind, parameters, known)  # A bad parameter is named before any complaint about the files.
    files = _find(kind, key, location, parameters, held_out)
    whole = {TRAIN: _source(kind, files, parameters, known)}
    if _chooses_files(parameters.get("data_files")):
        return whole
    parts = [part for file in files for part in (file.members(kind) if _is_archive(file) else [file])]
    paths = [PurePath(Path(part.name).relative_to(root), part.member or "") for part in parts]
    names = splits_by_name(paths, kind)
    if set(names) == {TRAIN}:
        return whole
    log.info(
        f"Test or validation data by name: {listed([p for p, n in zip(paths, names, strict=True) if n != TRAIN])}. "
        "To train on such a file, list it with the others in data.source_dataset_params: {data_files: [...]}."
    )
    splits = {split: [part for part, name in zip(parts, names, strict=True) if name == split] for split in names}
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
    paths = find_files(kind, key, location, parameters.get("data_files"), held_out)
    return [File.at(path, parameters.get("encoding")) for path in paths]


def _source(kind: str, files: list[File], parameters: dict[str, Any], known: frozenset[str]) -> Source:
    paths = list(dict.fromkeys(Path(file.name) for file in files))
    if kind == "binidx":
        pairs = list(dict.fromkeys(tuple(binidx_reader.pair(path)) for path in paths))
        return Source([file for pair in pairs for file in pair], partial(_binidx_rows, pairs))
    members = "|".join(file.member for file in files if file.member)
    return Source(paths, partial(read_files, files, kind, reader_for(kind, parameters, known)), members)


def _binidx_rows(pairs: list[tuple[Path, ...]]) -> Iterator[Row]:
    for index, data in pairs:
        yield from binidx_reader.read_binidx(index, data)


def _is_archive(file: File) -> bool:
    return file.name.lower().endswith(".zip")


def _chooses_files(data_files: object) -> bool:
    """Whether data_files asks for held-out files on purpose, which a pattern such as *.jsonl does not."""
    patterns = [str(pattern) for pattern in (data_files if isinstance(data_files, list) else [data_files])]
    return data_files is not None and any(map(names_held_out_data, patterns))
