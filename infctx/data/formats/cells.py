"""Reading the cells of a row, or the fields of a turn, by a name in any letter case."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from infctx.data.readers import AS_TYPED, Row
from infctx.errors import UserError

Value = TypeVar("Value")


def plain(name: object) -> str:
    """The form in which names are compared. YAML makes a number or a bool of some of them."""
    return str(name).strip().casefold()


def by_plain_name(key: str, mapping: Mapping[str, Value] | None) -> dict[str, Value]:
    """The option `key`, for looking up plain names."""
    result: dict[str, Value] = {}
    for name, value in (mapping or {}).items():
        if result.setdefault(plain(name), value) != value:
            raise UserError(f"data.{key} has {name!r} twice, since letter case and spaces do not count. Keep one.")
    return result


@lru_cache(maxsize=256)
def _spellings(names: tuple[str, ...]) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(plain(name), []).append(name)
    return spellings


class Cells:
    """Every method takes plain names."""

    def __init__(self, row: Row, values: Mapping[str, Any] | None = None, place: str = "") -> None:
        self._row, self._place = row, place
        self.values = row.cells if values is None else values
        self.names = _spellings(tuple(self.values))

    def error(self, message: str) -> UserError:
        return self._row.error(f"in {self._place}, {message}" if self._place else message)

    def get(self, name: str) -> Any:
        spellings = self.names.get(name)
        if spellings is None:
            return None
        if len(spellings) > 1:
            raise self.error(
                f"{spellings[0]!r} and {spellings[1]!r} differ only in letter case or spaces, so either could be "
                "meant. Rename or remove one."
            )
        return self.values[spellings[0]]

    def first(self, names: Iterable[str]) -> str | None:
        """The first of these that is filled."""
        for name in names:
            if name in self.names and not is_empty(self.get(name)):
                return name
        return None

    def text(self, name: str) -> str:
        cell = self.get(name)
        if cell is None:
            return ""
        if isinstance(cell, bool | int | float):
            return json.dumps(cell)
        if not isinstance(cell, str):
            kind = "an object" if isinstance(cell, dict) else "a list"
            raise self.error(
                f"{self._called(name)} holds {kind}, but only plain text can be trained. Write it as a string."
            )
        return self.checked(name, str(cell))

    def checked(self, name: str, text: str) -> str:
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise self.error(
                    f"{self._called(name)} holds {text[error.start]!a}, which is half of a character "
                    "(a cut emoji, perhaps). Remove it."
                ) from error
        return text

    def objects(self, name: str, noun: str) -> list["Cells"]:
        """The objects in a list, which a table holds as JSON text. `noun` is what messages call one of them."""
        items = self.get(name)
        if isinstance(items, str) and items.strip():
            try:
                items = json.loads(items, strict=False, **AS_TYPED)
            except (ValueError, RecursionError) as error:
                raise self.error(
                    f"{self._called(name)} must hold a list of {noun}s in JSON, with double quotes, "
                    f"but holds {items[:60]!r} ({error})."
                ) from error
        if is_empty(items):
            return []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise self.error(
                f"{self._called(name)} must hold a list of {noun}s, each an object in braces, "
                f"but holds {str(items)[:60]!r}."
            )
        within = self._place or repr(self.names[name][0])
        return [Cells(self._row, item, f"{noun} {number} of {within}") for number, item in enumerate(items, start=1)]

    def _called(self, name: str) -> str:
        return f"the {'field' if self._place else 'column'} {self.names[name][0]!r}"


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, list | dict) and not cell)
