"""Choose the reader for a kind of file and its `source_dataset_params`, and read plain text."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from infctx.data.sources.arrow import parquet_blocks, read_parquet
from infctx.data.sources.blocks import parsed_blocks
from infctx.data.sources.csv import CsvSettings, read_csv
from infctx.data.sources.files import File
from infctx.data.sources.json import is_json_lines, json_lines_blocks, read_json
from infctx.data.sources.row import MAX_ROW_SIZE, Block, LongText, Place, Row, line_error, too_long
from infctx.data.types import Item
from infctx.errors import UserError, did_you_mean

Reader = Callable[[File], Iterator[Row]]

_TABLE = ("data_files", "encoding", "delimiter", "sep", "quoting", "column_names", "skipinitialspace")
PARAMETERS = {
    "text": ("data_files", "encoding", "sample_by"),
    "json": ("data_files", "encoding", "field"),
    "csv": _TABLE,
    "tsv": _TABLE,
    "parquet": ("data_files",),
    "binidx": ("data_files",),
}
_QUOTING = {"minimal": True, "0": True, "none": False, "3": False}  # The numbers are those that pandas takes.


_MAX_TEXT_IN_MEMORY = 1 << 20


def check_parameters(kind: str, parameters: dict[str, Any]) -> None:
    for key in parameters:
        if key not in PARAMETERS[kind]:
            raise UserError(
                f"data.source_dataset_params has {key!r}, but source: {kind} takes only "
                f"{', '.join(PARAMETERS[kind])}.{did_you_mean(str(key), PARAMETERS[kind]) or ' Remove it.'}"
            )
    encoding = parameters.get("encoding", "utf-8")
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError) as error:
        raise bad_parameter("encoding", encoding, "the name of an encoding, such as cp1252 or gb18030") from error


def reader_for(kind: str, parameters: dict[str, Any], known: frozenset[str]) -> Reader:
    """Return the reader for this kind. `known` holds the column names that the row formats use."""
    if kind == "parquet":
        return read_parquet
    if kind == "json":
        field = parameters.get("field")
        return partial(read_json, known=known, field=None if field is None else str(field))
    if kind in ("csv", "tsv"):
        return partial(read_csv, settings=_csv_settings(kind, parameters, known))
    unit = str(parameters.get("sample_by", "document"))
    by_unit = {"document": _read_document, "line": _read_lines, "paragraph": _read_paragraphs}
    if unit not in by_unit:
        raise bad_parameter("sample_by", unit, " or ".join(by_unit))
    return by_unit[unit]


def read_files(files: Iterable[File], kind: str, read: Reader) -> Iterator[Row]:
    for file in files:
        for member in file.members(kind):
            yield from _warning_if_empty(read(member), member)


def cut_files(
    files: list[File], kind: str, parameters: dict[str, Any], known: frozenset[str], start: Place
) -> Iterator[Block]:
    """Yield the rows of `read_files` from `start` on, as blocks. The files before it are not opened."""
    read = reader_for(kind, parameters, known)
    for number, file in enumerate(files[start.file :], start.file):
        for index, member in enumerate(file.members(kind)):
            if (number, index) < (start.file, start.member):
                continue
            place = max(start, Place(number, index))
            if kind == "parquet":
                blocks = parquet_blocks(member, place)
            elif kind == "json" and parameters.get("field") is None and is_json_lines(member):
                blocks = json_lines_blocks(member, place)
            else:
                blocks = parsed_blocks(read(member), place)
            yield from _warning_if_empty(blocks, member)


def _warning_if_empty(items: Iterator[Item], file: File) -> Iterator[Item]:
    if (first := next(items, None)) is None:
        file.warn(f"{file} holds no rows.")
    else:
        yield first
        yield from items


def bad_parameter(key: str, value: object, expected: str) -> UserError:
    return UserError(f"data.source_dataset_params.{key} is {value!r}. It must be {expected}.")


def _csv_settings(kind: str, parameters: dict[str, Any], known: frozenset[str]) -> CsvSettings:
    key = "delimiter" if "delimiter" in parameters else "sep"
    delimiter = "\t" if parameters.get(key) in ("\\t", "tab") else parameters.get(key)
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n\0'):
        raise bad_parameter(key, delimiter, 'one character, such as ";" or "\\t"')
    quoting = parameters.get("quoting")
    if quoting is not None and str(quoting).lower() not in _QUOTING:
        raise bad_parameter("quoting", quoting, "minimal (quotes enclose cells) or none (quotes are plain text)")
    names = parameters.get("column_names")
    if names is not None and not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise bad_parameter("column_names", names, "a list of names, such as [prompt, completion]")
    skip_spaces = parameters.get("skipinitialspace")
    if not isinstance(skip_spaces, bool | None):
        raise bad_parameter("skipinitialspace", skip_spaces, "true or false")
    return CsvSettings(
        known=known,
        delimiter=delimiter,
        quoted=None if quoting is None else _QUOTING[str(quoting).lower()],
        column_names=tuple(names) if names else None,
        skip_spaces=skip_spaces,
        prefer_tabs=kind == "tsv",
    )


def _read_document(file: File) -> Iterator[Row]:
    # The size on disk says nothing about a compressed file, so the text itself is measured.
    text = ""
    for block in file.blocks():
        text += block
        if len(text) > _MAX_TEXT_IN_MEMORY:
            break
    yield Row({"text": LongText(file.blocks) if len(text) > _MAX_TEXT_IN_MEMORY else text}, str(file), 1)


def _read_lines(file: File) -> Iterator[Row]:
    name = str(file)
    for number, line in enumerate(file.lines(), start=1):
        yield Row({"text": line.removesuffix("\n")}, name, number)


def _read_paragraphs(file: File) -> Iterator[Row]:
    paragraph: list[str] = []
    first = size = 0
    for number, line in enumerate(chain(file.lines(), ["\n"]), start=1):  # The blank line ends the last paragraph.
        if not line.isspace():
            if not paragraph:
                first, size = number, 0
            paragraph.append(line)
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise line_error(file, first, f"{too_long()} Divide it with blank lines, or leave out sample_by.")
        elif paragraph:
            yield Row({"text": "".join(paragraph).removesuffix("\n")}, str(file), first)
            paragraph = []
