"""What every reader yields, and the limits on one row. The readers themselves are in `inputs`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infctx.errors import UserError

MAX_ROW_SIZE = 32_000_000
"""In characters, or in tokens for a row that is already tokenized."""
MAX_NESTING = 100


class Number(str):
    """A number as it was written, which differs from a text of digits only where it is written as JSON again."""

    __slots__ = ()


def _constant(word: str) -> Number | None:
    return None if word == "NaN" else Number(word)  # pandas and Python write NaN for a missing cell.


AS_TYPED: dict[str, Any] = {"parse_int": Number, "parse_float": Number, "parse_constant": _constant}
"""Arguments for a JSON decoder."""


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


@dataclass(frozen=True)
class Source:
    files: list[Path]
    """The local files whose content decides the rows, those of `test` included."""
    read: Callable[[], Iterator[Row]]
    identity: str = ""
    """Whatever else decides the rows."""
    test: "Source | None" = None
    is_text: bool = False
    """Whether the rows are the text files of a Hugging Face dataset, to be shaped like those of `source: text`."""
    version_1_identity: str | None = None
    """What `identity` was in version 1 of the pipeline, if it has changed although the training rows have not."""
    version_1_files: list[Path] | None = None
    """The same for `files`."""

    def __iter__(self) -> Iterator[Row]:
        return self.read()


def line_error(file: object, line: int, message: str) -> UserError:
    return Row({}, str(file), line).error(message)


def too_long(unit: str = "characters") -> str:
    return f"the row is longer than the limit of {MAX_ROW_SIZE:,} {unit}."


def too_deep() -> str:
    return f"the row is nested too deeply; the limit is {MAX_NESTING} levels. Flatten it."


def column_key(name: str) -> str:
    """The form in which column names are compared."""
    return name.strip().casefold()


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
