"""The rows that every reader yields, the `Source` that groups them, and the limits on one row."""

import logging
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
    """A number, kept as the text that was typed. Unlike other strings, it gets no quotes when rendered as JSON."""

    __slots__ = ()


def _constant(word: str) -> Number | None:
    return None if word == "NaN" else Number(word)  # pandas and Python write NaN for a missing cell.


AS_TYPED: dict[str, Any] = {"parse_int": Number, "parse_float": Number, "parse_constant": _constant}
"""Arguments that make a JSON decoder return each number as a `Number`."""


@dataclass(slots=True)  # Not frozen, which would make reading short rows much slower.
class Row:
    cells: dict[str, Any]
    """The value of each column, under its name as typed. Numbers are `Number` strings."""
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
    """Rows that can be read any number of times, and what a fingerprint needs to tell whether they have changed."""

    files: list[Path]
    """The local files whose content decides the rows, those of `test` included."""
    read: Callable[[], Iterator[Row]]
    identity: str = ""
    """Everything else that decides the rows, such as the zip members or the file hashes on the hub."""
    test: "Source | None" = None
    """The validation rows, if the source has its own."""
    is_text: bool = False
    """Whether the rows are the text files of a Hugging Face dataset, to be rechunked like those of `source: text`."""
    version_1_identity: str | None = None
    """What `identity` was in version 1 of the pipeline, if it has changed although the training rows have not."""
    version_1_files: list[Path] | None = None
    """What `files` was in version 1, under the same condition."""

    def __iter__(self) -> Iterator[Row]:
        return self.read()


def line_error(file: object, line: int, message: str) -> UserError:
    return Row({}, str(file), line).error(message)


def too_long(unit: str = "characters") -> str:
    return f"the row is longer than the limit of {MAX_ROW_SIZE:,} {unit}."


def too_deep() -> str:
    return f"the row is nested too deeply; the limit is {MAX_NESTING} levels. Flatten it."


def column_key(name: str) -> str:
    """Normalize a column name for comparison."""
    return name.strip().casefold()


def repeated(names: Iterable[str]) -> str | None:
    """Return the first name that occurs more than once."""
    return next((name for name, count in Counter(names).items() if count > 1), None)


@dataclass(frozen=True)
class LongText:
    """A cell whose text may be too long to hold in memory."""

    pieces: Callable[[], Iterator[str]]
    """Reads the text from its start, in pieces that may end anywhere."""


log = logging.getLogger(__name__)


class WarningOnce:
    """Logs each warning once, although a source is read several times: to probe it, to count it, and in each epoch."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            log.warning(message)
