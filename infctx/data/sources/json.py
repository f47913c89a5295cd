"""JSON and JSON Lines to rows, parsed one at a time so that a large array need not fit in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from infctx.data.sources import decoding
from infctx.data.sources import row as readers
from infctx.data.sources.files import File
from infctx.data.sources.row import AS_TYPED, MAX_NESTING, Row, column_key, line_error, repeated, too_deep, too_long
from infctx.errors import UserError, did_you_mean

# Joining files leaves their byte-order marks between the rows.
_SPACE = " \t\n\ufeff"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
_FIELD_REMEDY = "name its key, as in data.source_dataset_params: {{field: {}}}."


def read_json(file: File, known: frozenset[str] = frozenset(), field: str | None = None) -> Iterator[Row]:
    """Reads objects that follow one another or stand in an array, or in the array under the key `field`."""
    scanner = _Scanner(file)
    is_first = True
    while scanner.peek():
        if field is not None:
            yield from _field_rows(scanner, field)
        elif scanner.peek() == "[":
            yield from _array_rows(scanner)
        else:
            row = scanner.row()
            scanner.take(",")
            if is_first and not scanner.peek():
                _refuse_wrapper(row, known)
            yield row
        is_first = False


def _array_rows(scanner: "_Scanner") -> Iterator[Row]:
    scanner.expect("[", "a list of rows")
    while not scanner.take("]"):
        yield scanner.row()
        if scanner.peek() != "]":
            scanner.expect(",", "a comma or the closing ]")


def _field_rows(scanner: "_Scanner", field: str) -> Iterator[Row]:
    scanner.expect("{", f"an object with the key {field!r}, which data.source_dataset_params.field names")
    keys = []
    while not scanner.take("}"):
        if scanner.peek() != '"':
            raise scanner.unexpected("a key")
        keys.append(scanner.value())
        scanner.expect(":", "a colon")
        if keys[-1] == field:
            yield from _array_rows(scanner)
        else:
            scanner.value()
        if scanner.peek() != "}":
            scanner.expect(",", "a comma or the closing }")
    if field not in keys:
        raise scanner.error(
            f"data.source_dataset_params.field is {field!r}, but the keys are {keys}.{did_you_mean(field, keys)}"
        )


def _refuse_wrapper(row: Row, known: frozenset[str]) -> None:
    if known.isdisjoint(map(column_key, row.cells)):
        for key, cell in row.cells.items():
            first = cell[0] if isinstance(cell, list) and cell else None
            if isinstance(first, dict) and not known.isdisjoint(map(column_key, first)):
                raise row.error(f"the file is one object around a list. To read its rows, {_FIELD_REMEDY.format(key)}")


class _Scanner:
    def __init__(self, file: File) -> None:
        self._name, self._blocks = str(file), decoding.blocks(file)
        self._text, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object, **AS_TYPED)

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        if (character := self._text[self._position : self._position + 1]) not in _SPACE:  # Nor is it empty, then.
            return character
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        if found.start() > self._position:
            self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._position += 1
        return found

    def expect(self, character: str, description: str) -> None:
        if not self.take(character):
            raise self.unexpected(description)

    def row(self) -> Row:
        if self.peek() != "{":
            raise self.unexpected('a row such as {"text": "..."}')
        line = self._line
        return Row(self.value(), self._name, line)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # The parser reports a cut string at its start, and a cut word or escape a few characters early.
                maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (maybe_cut and self._read_more()):
                    raise self._invalid(error) from error
            except RecursionError as error:
                raise self.error(too_deep()) from error
            else:
                # A bare number parses even when the block ends in the middle of it.
                if isinstance(value, str) and end > len(self._text) - 3 and self._read_more():
                    continue
                self._check_limits(value, end)
                self._advance(end)
                return value

    def error(self, message: str) -> UserError:
        return line_error(self._name, self._line, message)

    def unexpected(self, expected: str) -> UserError:
        found = self._text[self._position : self._position + 40].partition("\n")[0]
        return self.error(
            f"expected {expected}, but found {repr(found) if self.peek() else 'the end of the file'}.\n"
            "With source: json, a file holds one array of objects, or one object on each line."
        )

    def _check_limits(self, value: Any, end: int) -> None:
        if end - self._position > readers.MAX_ROW_SIZE:
            raise self._too_long()
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_NESTING):
            level = [
                inner
                for outer in level
                for inner in (outer.values() if type(outer) is dict else outer)
                if type(inner) is dict or type(inner) is list
            ]
            if not level:
                return
        raise self.error(too_deep())

    def _too_long(self) -> UserError:
        return self.error(f"{too_long()} Divide it. If it holds the list of all rows, {_FIELD_REMEDY.format('data')}")

    def _invalid(self, error: json.JSONDecodeError) -> UserError:
        line = self._line + self._text.count("\n", self._position, error.pos)
        if self._text.startswith("\n", error.pos) and error.msg.startswith("Invalid control"):
            cause = "a quote is not closed; a line break within a text must be written \\n"
        else:
            cause = re.sub(r"( starting)? at$", "", error.msg)
        where = "" if line == self._line else f" The fault shows on line {line}."
        return self.error(f"the row is not valid JSON ({cause}).{where} Mend or remove it.")

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise self.error(f"the key {repeated(key for key, _ in pairs)!r} appears twice. Remove one.")
        return members

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        unread = len(self._text) - self._position
        if unread > readers.MAX_ROW_SIZE:
            raise self._too_long()
        # Doubling what is unread keeps the repeated attempts at one long row linear in all.
        wanted, more = min(unread, readers.MAX_ROW_SIZE - unread), []
        for block in self._blocks:
            more.append(block)
            if (wanted := wanted - len(block)) < 0:
                break
        if more:
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)
