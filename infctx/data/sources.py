"""Which files a source consists of, and how each is read."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from infctx.data.readers import Row, read_csv, read_json, read_lines, read_whole
from infctx.data.storage import holds_dataset
from infctx.errors import UserError, did_you_mean
from infctx.options.data import DataOptions

log = logging.getLogger(__name__)

Reader = Callable[[Path], Iterator[Row]]

_EXTENSIONS = {"text": (".txt", ".text", ".md"), "json": (".json", ".jsonl", ".ndjson"), "csv": (".csv",)}
_PARAMETERS = {"text": ("data_files", "sample_by"), "json": ("data_files",), "csv": ("data_files", "delimiter")}
_TEXT_READERS = {"document": read_whole, "line": read_lines}
_SYSTEM_PREFIXES = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|testing|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    files: list[Path]
    """The local files whose content decides the rows, those of `test` included."""
    read: Callable[[], Iterator[Row]]
    identity: str = ""
    """Whatever else decides the rows."""
    test: "Source | None" = None

    def __iter__(self) -> Iterator[Row]:
        return self.read()


def _rows(files: list[Path], read: Reader) -> Iterator[Row]:
    for file in files:
        yield from read(file)


def open_source(options: DataOptions, streaming: bool = False) -> Source:
    kind = str(options.source)
    if kind not in _EXTENSIONS:
        raise UserError(
            f"data.source is {kind!r}, which is not supported yet.{did_you_mean(kind.lower(), _EXTENSIONS)}\n"
            "Set it to text, json or csv, and name your file or folder in data.source_data_dir."
        )
    parameters = {key: value for key, value in (options.source_dataset_params or {}).items() if value is not None}
    for key in parameters:
        if key not in _PARAMETERS[kind]:
            raise UserError(
                f"data.source_dataset_params has {key!r}, but source: {kind} takes only "
                f"{' and '.join(_PARAMETERS[kind])}.{did_you_mean(str(key), _PARAMETERS[kind]) or ' Remove it.'}"
            )
    read = _reader(kind, parameters)
    files = _files(kind, options.source_data_dir, parameters.get("data_files"))
    if not options.validation_data_dir:
        return Source(files, partial(_rows, files, read))
    held_out = _files(kind, options.validation_data_dir, None)
    return Source(files + held_out, partial(_rows, files, read), test=Source(held_out, partial(_rows, held_out, read)))


def _reader(kind: str, parameters: dict[str, Any]) -> Reader:
    if kind == "json":
        return read_json
    if kind == "csv":
        delimiter = parameters.get("delimiter", ",")
        if not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n':
            raise _bad_parameter("delimiter", delimiter, 'one character, such as ";", or "\\t" in double quotes')
        return partial(read_csv, delimiter=delimiter)
    unit = str(parameters.get("sample_by", "document"))
    if unit not in _TEXT_READERS:
        raise _bad_parameter("sample_by", unit, " or ".join(_TEXT_READERS))
    return _TEXT_READERS[unit]


def _files(kind: str, source_data_dir: str | None, pattern: object) -> list[Path]:
    if not source_data_dir:
        raise UserError(f"data.source is {kind!r}, but data.source_data_dir is not set. Name a file or folder there.")
    root = Path(source_data_dir).expanduser()
    if not root.exists():
        raise UserError(
            f"data.source_data_dir is {source_data_dir!r}, which does not exist. Paths are relative to {Path.cwd()}.\n"
            "To use data that is already built without its source, set data.skip_datapath_setup: true."
        )
    if not root.is_dir():
        if not root.is_file():
            raise UserError(f"data.source_data_dir is {source_data_dir!r}, which is no plain file. Save it as one.")
        if pattern is not None:
            raise _bad_parameter("data_files", pattern, "left out when data.source_data_dir is a single file")
        for other, extensions in _EXTENSIONS.items():
            if other != kind and root.suffix.lower() in extensions:
                log.warning(f"{root.name} is read as {kind}, as data.source says. Its name suggests `source: {other}`.")
        return [root]

    present = list(_walk(root, visited=set()))
    if pattern is None:
        wanted = f"files that end in {', '.join(_EXTENSIONS[kind])}"
        chosen = {file for file in present if file.suffix.lower() in _EXTENSIONS[kind] and file.name != "README.md"}
    else:
        wanted = f"files that match {pattern!r}"
        chosen = _matches(root, pattern)
    files = [file for file in present if file in chosen]
    others = [file for file in present if file not in chosen]
    if not files:
        raise UserError(
            f"data.source_data_dir ({root}) has no {wanted}; it holds {_listed(others, root) or 'no visible file'}.\n"
            "Check data.source, name one file, or give a pattern: source_dataset_params: {data_files: '**/*.py'}."
        )
    if others and pattern is None:
        log.warning(f"Not read from {root}: {_listed(others, root)}. The source is the {wanted}, README.md aside.")
    held_out = [file for file in files if _HELD_OUT_NAME.search(str(file.relative_to(root)))]
    if held_out and len(files) > 1:
        log.warning(
            f"Trained on like every other file: {_listed(held_out, root)}. A file's name does not make it test data; "
            f"move it out of {root} to keep it out of training."
        )
    return files


def _matches(root: Path, pattern: object) -> set[Path]:
    if not isinstance(pattern, str) or not pattern or Path(pattern).is_absolute():
        raise _bad_parameter("data_files", pattern, "one pattern within data.source_data_dir, such as '**/*.py'")
    try:
        return set(root.glob(pattern))
    except ValueError as error:
        raise _bad_parameter("data_files", pattern, f"a valid pattern ({error})") from error


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """The visible files below `folder`, in an order that no locale or file system changes."""
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith(_SYSTEM_PREFIXES) or holds_dataset(path):
            continue
        if path.is_dir():
            yield from _walk(path, visited)
        elif path.is_file() or not path.exists():  # A broken link must fail later, not vanish.
            yield path


def _listed(files: list[Path], root: Path, limit: int = 5) -> str:
    more = f" and {len(files) - limit:,} more" if len(files) > limit else ""
    return ", ".join(str(file.relative_to(root)) for file in files[:limit]) + more


def _bad_parameter(key: str, value: object, expected: str) -> UserError:
    return UserError(f"data.source_dataset_params.{key} is {value!r}. It must be {expected}.")
