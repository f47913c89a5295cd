"""One file to rows, with each cell as it was typed and each fault traced to its line."""

import codecs
import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infctx.errors import UserError

_BLOCK_CHARACTERS = 1 << 20
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_NOT_JSON_SPACE = re.compile(r"[^ \t\n]")


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    """By column, named as typed. Numbers stay the text that they were written as."""
    file: Path | str
    line: int
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def error(self, message: str) -> UserError:
        return UserError(f"{self.place}: {message}")


def read_whole(file: Path) -> Iterator[Row]:
    yield Row({"text": "".join(_blocks(file))}, file, 1)


def read_lines(file: Path) -> Iterator[Row]:
    for number, line in enumerate(_lines(file), start=1):
        yield Row({"text": line.removesuffix("\n")}, file, number)


def read_csv(file: Path, delimiter: str) -> Iterator[Row]:
    records = _csv_records(file, delimiter)
    line, header = next(records, (1, []))
    if repeated := _repeated([name for name in header if name]):
        raise _error(file, line, f"the column {repeated!r} appears twice. Rename or remove one.")
    for line, cells in records:
        if len(cells) != len(header):
            raise _error(
                file,
                line,
                f"the row has {len(cells)} cell(s), but the first line names {len(header)}: {header}.\n"
                f"That line must name the columns, and a cell with {delimiter!r} or a line break needs double quotes. "
                'For another separator, set data.source_dataset_params: {delimiter: ";"}.',
            )
        yield Row(dict(zip(header, cells, strict=True)), file, line)


def read_json(file: Path) -> Iterator[Row]:
    """Reads objects that follow one another, as in JSON Lines, or that stand in an array."""
    scanner = _JsonScanner(file)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.row()
        elif not scanner.take("]"):
            yield scanner.row()
            while scanner.take(","):
                yield scanner.row()
            if not scanner.take("]"):
                raise scanner.unexpected("a comma or the closing ]")


class _JsonScanner:
    """Parses one row at a time, so that a large array need not fit in memory."""

    def __init__(self, file: Path) -> None:
        self._file, self._blocks = file, _blocks(file)
        self._text, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(
            parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=self._object
        )

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while not (found := _NOT_JSON_SPACE.search(self._text, self._position)):
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._position += 1
        return found

    def row(self) -> Row:
        if self.peek() != "{":
            raise self.unexpected('a row such as {"text": "..."}')
        while True:
            try:
                cells, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # The parser reports a cut string at its start, and a cut word or escape a few characters early.
                maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (maybe_cut and self._read_more()):
                    raise self._invalid(error) from error
            except RecursionError as error:
                raise _error(self._file, self._line, "the row is nested too deeply. Flatten it.") from error
            else:
                row = Row(cells, self._file, self._line)
                self._advance(end)
                return row

    def unexpected(self, expected: str) -> UserError:
        found = self._text[self._position : self._position + 40].partition("\n")[0]
        return _error(
            self._file,
            self._line,
            f"expected {expected}, but found {repr(found) if self.peek() else 'the end of the file'}.\n"
            "With source: json, a file holds one array of objects, or one object on each line.",
        )

    def _invalid(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._text.count("\n", self._position, error.pos)
        if self._text.startswith("\n", error.pos) and error.msg.startswith("Invalid control"):
            cause = "a quote is not closed; a line break within a text must be written \\n"
        else:
            cause = re.sub(r"( starting)? at$", "", error.msg)
        where = "" if line == self._line else f" The fault shows on line {line}."
        return _error(self._file, self._line, f"the row is not valid JSON ({cause}).{where} Mend or remove it.")

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            key = _repeated([key for key, _ in pairs])
            raise _error(self._file, self._line, f"the key {key!r} appears twice. Remove one.")
        return members

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling what is unread keeps the repeated attempts at one long row linear in all.
        unread = self._text[self._position :]
        more = "".join(next(self._blocks, "") for _ in range(1 + len(unread) // _BLOCK_CHARACTERS))
        if more:
            self._text, self._position = unread + more, 0
        return bool(more)


def _csv_records(file: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record that is not blank, with the line on which it starts."""
    csv.field_size_limit(2**31 - 1)  # The default, 128 KiB, is less than one long document.
    reader = csv.reader(_lines(file), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _error(
            file,
            line,
            f"a quote in this row is not closed, or text follows its closing quote ({error}).\n"
            'Close it, and write a quote within a cell as "". If the cells are not separated by '
            f'{delimiter!r}, set data.source_dataset_params: {{delimiter: ";"}}.',
        ) from error


def _lines(file: Path) -> Iterator[str]:
    """Unlike str.splitlines, this breaks at line feeds alone."""
    unfinished: list[str] = []
    for block in _blocks(file):
        *ends, rest = block.split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def _blocks(file: Path) -> Iterator[str]:
    """The file's text, without a byte-order mark and with each line break as a line feed."""
    with file.open("rb") as raw:
        encoding = "utf-16" if raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    remedy = "Save the file as plain text in UTF-8; unpack it first if it is compressed."
    line = 1
    # Bad bytes are let through as surrogates, so that their line can be named.
    with file.open(encoding=encoding, errors="surrogateescape") as text:
        try:
            while block := text.read(_BLOCK_CHARACTERS):
                undecodable = None if block.isascii() else _UNDECODABLE.search(block)
                if (position := undecodable.start() if undecodable else block.find("\0")) >= 0:
                    fault = f"the byte 0x{ord(block[position]) & 0xFF:02x} is not UTF-8 text"
                    raise _error(file, line + block.count("\n", 0, position), f"{fault}. {remedy}")
                line += block.count("\n")
                yield block
        except UnicodeError as error:
            raise UserError(f"{file} starts as UTF-16 but does not go on that way. {remedy}") from error


def _repeated(names: list[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)


def _error(file: Path, line: int, message: str) -> UserError:
    return UserError(f"{file}, line {line}: {message}")
