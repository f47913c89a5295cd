"""Read JSON and JSON Lines as rows.

`json.JSONDecoder.raw_decode` parses one row at a time, so a large array need not fit in memory and every row has a line
number. Only the brackets and commas between rows are handled here. ijson would give neither the line nor numbers as
they were typed, and it rejects the NaN that pandas writes.
"""

import codecs
import io
import json
import re
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from infctx.data.sources import blocks
from infctx.data.sources.files import PIECE_SIZE, File
from infctx.data.sources.row import (
    AS_TYPED,
    MAX_NESTING,
    MAX_ROW_SIZE,
    TOO_DEEP,
    Block,
    Number,
    Place,
    Row,
    error_at,
    plain,
    repeated,
    too_long,
)
from infctx.errors import UserError, did_you_mean

_SPACE = re.compile("[ \t\n\ufeff]*")  # Concatenating files leaves their byte-order marks between the rows.
_END = "\0"  # Ends the buffer. It is invalid anywhere in JSON, so a row that is cut off fails right there.
_LONGEST_TOKEN = len(r"\ud83d\ude00")  # A word, number or escape that is cut off fails at its start.
# No JSON value holds this: a string has no raw line break, and two objects within a value have a comma between them.
_BETWEEN_ROWS = re.compile(rb"\}[ \t\r\n]*\n(?=\{)")
_CONTAINERS = frozenset((dict, list))
_FIELD_REMEDY = "name its key, as in data.source_dataset_params: {{field: {}}}."
_LENGTH_REMEDY = f"Divide it. If it holds the list of all rows, {_FIELD_REMEDY.format('data')}"
_CAUSES = {
    "\n": "a quote is not closed; a line break within a text must be written \\n",
    _END: "the file ends before the row does",
}


class _TooLong(UserError):
    """A row is above the size limit."""


def read_json(file: File, known: frozenset[str] = frozenset(), field: str | None = None) -> Iterator[Row]:
    """Yield the objects of a JSON Lines file, of an array, or of the array under the key `field`."""
    scanner = _Scanner(file)
    is_first = True
    while character := scanner.peek():
        if field is not None:
            yield from scanner.field_rows(field)
        elif character == "[":
            yield from scanner.array_rows()
        else:
            row = scanner.row()
            scanner.take(",")
            if is_first and not scanner.peek():
                _refuse_wrapper(row, known)
            yield row
            yield from scanner.plain_rows()
        is_first = False


def is_json_lines(file: File) -> bool:
    """Return whether the file is in UTF-8, and starts with two objects on lines of their own."""
    with file.open() as stream:
        lines = io.BufferedReader(stream)  # type: ignore[type-var]
        start = lines.readline(MAX_ROW_SIZE).removeprefix(codecs.BOM_UTF8) + lines.read(16)
    is_utf8 = codecs.lookup(file.encoding or "utf-8").name == "utf-8"
    return is_utf8 and start.startswith(b"{") and bool(_BETWEEN_ROWS.search(start))


def json_lines_blocks(file: File, start: Place) -> Iterator[Block]:
    """Cut the bytes between two rows, without decoding or parsing them."""

    def block(content: bytes) -> Block:
        part = File(str(file), partial(io.BytesIO, content), first_line=start.row + 1)
        return Block(start, len(content), partial(read_json, part))

    with file.open() as stream:
        if stream.seekable():
            stream.seek(start.byte)
        else:
            for done in range(0, start.byte, blocks.BLOCK_SIZE):
                stream.read(min(blocks.BLOCK_SIZE, start.byte - done))
        rest = b""
        while more := stream.read(max(2 * blocks.BLOCK_SIZE, len(rest))):
            rest += more
            while found := _BETWEEN_ROWS.search(rest, blocks.BLOCK_SIZE):
                part, rest = rest[: found.end()], rest[found.end() :]
                yield block(part)
                start = start._replace(row=start.row + part.count(b"\n"), byte=start.byte + len(part))
            if len(rest) > MAX_ROW_SIZE:
                _refuse_long_row(block(rest))
        yield block(rest)


def _refuse_long_row(unfinished: Block) -> None:
    """Raise before all of a row that is too long is in memory. Many rows with no place to cut them may pass."""
    try:
        deque(unfinished.rows(), maxlen=0)
    except _TooLong:
        raise
    except UserError:  # Its end is cut off. Any other fault shows again when the whole block is parsed.
        pass


def _refuse_wrapper(row: Row, known: frozenset[str]) -> None:
    """Raise if the only row of a file looks like {"data": [rows]}."""
    if known.isdisjoint(map(plain, row.cells)):
        for key, cell in row.cells.items():
            first = cell[0] if isinstance(cell, list) and cell else None
            if isinstance(first, dict) and not known.isdisjoint(map(plain, first)):
                raise row.error(f"the file is one object around a list. To read its rows, {_FIELD_REMEDY.format(key)}")


class _Scanner:
    """A position in a file's text. The buffer holds the current row and the rest of the last piece that was read."""

    def __init__(self, file: File) -> None:
        self._name, self._pieces = str(file), file.pieces()
        self._text, self._position, self._line = _END, 0, file.first_line
        self._decode = json.JSONDecoder(object_pairs_hook=self._object, **AS_TYPED).raw_decode

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while (character := self._text[self._position]) in " \t\n\ufeff\0":
            if character != _END:
                self._advance(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            elif not self._read_more():
                return ""
        return character

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._position += 1
        return found

    def row(self) -> Row:
        self._expect("{", 'a row such as {"text": "..."}')
        line = self._line
        return Row(self._value(), self._name, line)

    def plain_rows(self) -> Iterator[Row]:
        """Yield rows more quickly than `row` does, while each is valid and the next starts on the line after it."""
        text = self._text
        while text[start := self._position] == "{":
            try:
                cells, end = self._decode(text, start)
            except (json.JSONDecodeError, RecursionError):
                return
            if end - start > MAX_ROW_SIZE or text.find("\n", start) != end or text[end + 1] != "{":
                return
            if not _CONTAINERS.isdisjoint(map(type, cells.values())) and _is_too_deep(cells):
                return
            yield Row(cells, self._name, self._line)
            self._position, self._line = end + 1, self._line + 1

    def array_rows(self) -> Iterator[Row]:
        return (self.row() for _ in self._items("[", "]", "a list of rows"))

    def field_rows(self, field: str) -> Iterator[Row]:
        keys = []
        wrapper = f"an object with the key {field!r}, which data.source_dataset_params.field names"
        for _ in self._items("{", "}", wrapper):
            self._expect('"', "a key")
            keys.append(self._value())
            self._expect(":", "a colon")
            self.take(":")
            if keys[-1] == field:
                yield from self.array_rows()
            else:
                self._value()
        if field not in keys:
            raise self._error(
                f"data.source_dataset_params.field is {field!r}, but the keys are {keys}.{did_you_mean(field, keys)}"
            )

    def _items(self, opening: str, closing: str, description: str) -> Iterator[None]:
        """Pass the brackets and commas of an array or an object, and pause for the caller to read each item."""
        self._expect(opening, description)
        self.take(opening)
        while not self.take(closing):
            yield
            if not self.take(","):
                self._expect(closing, f"a comma or the closing {closing}")

    def _expect(self, character: str, description: str) -> None:
        if self.peek() != character:
            found = self._text[self._position : self._position + 40].removesuffix(_END).partition("\n")[0]
            raise self._error(
                f"expected {description}, but found {repr(found) if found else 'the end of the file'}.\n"
                "With source: json, a file holds one array of objects, or one object on each line."
            )

    def _value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if not self._read_more_near(error.pos):
                    raise self._invalid(error) from error
            except RecursionError as error:
                raise self._error(TOO_DEEP) from error
            else:
                if not (isinstance(value, Number) and self._read_more_near(end)):  # Half of a number also parses.
                    break
        self._check_size(end - self._position)
        if _is_too_deep(value):
            raise self._error(TOO_DEEP)
        self._advance(end)
        return value

    def _error(self, message: str) -> UserError:
        return error_at(self._name, self._line, message)

    def _check_size(self, size: int) -> None:
        if size > MAX_ROW_SIZE:
            raise _TooLong(*self._error(too_long(_LENGTH_REMEDY)).args)

    def _invalid(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._text.count("\n", self._position, error.pos)
        cause = _CAUSES.get(self._text[error.pos], error.msg.removesuffix(" at"))
        where = "" if line == self._line else f" The fault shows on line {line}."
        return self._error(f"the row is not valid JSON ({cause}).{where} Fix or remove it.")

    def _object(self, pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(members := dict(pairs)) < len(pairs):
            raise self._error(f"the key {repeated(key for key, _ in pairs)!r} appears twice. Remove one.")
        return members

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more_near(self, position: int) -> bool:
        return len(self._text) - position <= _LONGEST_TOKEN + 1 and self._read_more()

    def _read_more(self) -> bool:
        """Extend the buffer, and return False at the end of the file."""
        unread = self._text[self._position : -1]
        self._check_size(len(unread))
        # Doubling the buffer keeps the repeated attempts at one long row linear in total.
        wanted = min(len(unread), MAX_ROW_SIZE - len(unread))
        if more := "".join(islice(self._pieces, 1 + wanted // PIECE_SIZE)):
            self._text, self._position = unread + more + _END, 0
        return bool(more)


def _is_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
        if not level:
            return False
    return True
