"""Read files of one kind as `source_dataset_params` says, and read plain text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from infctx.data.sources.arrow import parquet_blocks
from infctx.data.sources.binidx import binidx_source
from infctx.data.sources.blocks import parsed_blocks
from infctx.data.sources.csv import IS_QUOTED, TAB_NAMES, read_csv
from infctx.data.sources.files import File
from infctx.data.sources.json import is_json_lines, json_lines_blocks, read_json
from infctx.data.sources.row import (
    MAX_ROW_SIZE,
    START,
    Block,
    LongText,
    Place,
    Row,
    Source,
    all_rows,
    error_at,
    too_long,
)
from infctx.data.types import Item
from infctx.errors import UserError, did_you_mean

_MAX_TEXT_IN_MEMORY = 1 << 20


def _read_document(file: File) -> Iterator[Row]:
    # The size on disk says nothing about a compressed file, so the text itself is measured.
    text = ""
    for piece in file.pieces():
        if len(text := text + piece) > _MAX_TEXT_IN_MEMORY:
            break
    yield Row({"text": LongText(file.pieces) if len(text) > _MAX_TEXT_IN_MEMORY else text}, str(file), 1)


def _read_lines(file: File) -> Iterator[Row]:
    name = str(file)
    for number, line in enumerate(file.lines(), start=1):
        yield Row({"text": line.removesuffix("\n")}, name, number)


def _read_paragraphs(file: File) -> Iterator[Row]:
    paragraph: list[str] = []
    size = 0
    for number, line in enumerate(chain(file.lines(), ["\n"]), start=1):  # The blank line ends the last paragraph.
        first = number - len(paragraph)
        if not line.isspace():
            paragraph.append(line)
            if (size := size + len(line)) > MAX_ROW_SIZE:
                raise error_at(file, first, too_long("Divide it with blank lines, or leave out sample_by."))
        elif paragraph:
            yield Row({"text": "".join(paragraph).removesuffix("\n")}, str(file), first)
            paragraph, size = [], 0


def _is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(name))
    except (LookupError, TypeError, ValueError):
        return False


def _is_delimiter(value: object) -> bool:
    return value in TAB_NAMES or (isinstance(value, str) and len(value) == 1 and value not in '"\r\n\0')


_TEXT_READERS = {"document": _read_document, "line": _read_lines, "paragraph": _read_paragraphs}
_TABLE = ("data_files", "encoding", "delimiter", "sep", "quoting", "column_names", "skipinitialspace")
PARAMETERS = {
    "text": ("data_files", "encoding", "sample_by"),
    "json": ("data_files", "encoding", "field"),
    "csv": _TABLE,
    "tsv": _TABLE,
    "parquet": ("data_files",),
    "binidx": ("data_files",),
}
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "encoding": ("the name of an encoding, such as cp1252 or gb18030", _is_encoding),
    "sample_by": (" or ".join(_TEXT_READERS), lambda unit: str(unit) in _TEXT_READERS),
    **dict.fromkeys(("delimiter", "sep"), ('one character, such as ";" or "\\t"', _is_delimiter)),
    "quoting": (
        "minimal (quotes enclose cells) or none (quotes are plain text)",
        lambda quoting: str(quoting).lower() in IS_QUOTED,
    ),
    "column_names": (
        "a list of names, such as [prompt, completion]",
        lambda names: isinstance(names, list) and set(map(type, names)) == {str},
    ),
    "skipinitialspace": ("true or false", lambda value: isinstance(value, bool)),
}


def bad_parameter(key: str, value: object, expected: str) -> UserError:
    return UserError(f"data.source_dataset_params.{key} is {value!r}. It must be {expected}.")


@dataclass(frozen=True)
class Reader:
    kind: str
    parameters: dict[str, Any]
    known: frozenset[str]
    """The column names that the row formats use, by which a header or a wrapper object is recognized."""

    def __post_init__(self) -> None:
        keys = PARAMETERS[self.kind]
        for key, value in self.parameters.items():
            if key not in keys:
                raise UserError(
                    f"data.source_dataset_params has {key!r}, but source: {self.kind} takes only "
                    f"{', '.join(keys)}.{did_you_mean(str(key), keys) or ' Remove it.'}"
                )
            if key in _EXPECTED and not _EXPECTED[key][1](value):
                raise bad_parameter(key, value, _EXPECTED[key][0])

    def source(self, files: list[File]) -> Source:
        paths = list(dict.fromkeys(Path(file.name) for file in files))
        if self.kind == "binidx":
            return binidx_source(paths)
        files = [replace(file, encoding=self.parameters.get("encoding")) for file in files]
        members = "|".join(file.member for file in files if file.member)
        return Source(paths, partial(self._read, files), members, cut=partial(self._cut, files))

    def _read(self, files: list[File]) -> Iterator[Row]:
        for file in files:
            for member in file.members(self.kind):
                yield from _warning_if_empty(self._rows(member), member)

    def _cut(self, files: list[File], start: Place) -> Iterator[Block]:
        for number, file in enumerate(files[start.file :], start.file):
            for index, member in enumerate(file.members(self.kind)):
                if (number, index) >= (start.file, start.member):
                    yield from _warning_if_empty(self._blocks(member, max(start, Place(number, index))), member)

    def _rows(self, file: File) -> Iterator[Row]:
        if self.kind == "parquet":
            return all_rows(block.rows for block in parquet_blocks(file, START))
        if self.kind == "json":
            field = self.parameters.get("field")
            return read_json(file, self.known, None if field is None else str(field))
        if self.kind == "text":
            return _TEXT_READERS[self.parameters.get("sample_by", "document")](file)
        return read_csv(file, self.known, self.parameters, prefer_tabs=self.kind == "tsv")

    def _blocks(self, file: File, start: Place) -> Iterator[Block]:
        if self.kind == "parquet":
            return parquet_blocks(file, start)
        if self.kind == "json" and "field" not in self.parameters and is_json_lines(file):
            return json_lines_blocks(file, start)
        return parsed_blocks(self._rows(file), start)


def _warning_if_empty(items: Iterator[Item], file: File) -> Iterator[Item]:
    if (first := next(items, None)) is None:
        file.warn(f"{file} holds no rows.")
    else:
        yield first
        yield from items
