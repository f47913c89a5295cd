"""The rows that every reader yields, the `Source` that groups them, and the limits on one row."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from infctx.errors import UserError

log = logging.getLogger(__name__)

MAX_ROW_SIZE = 32_000_000
"""In characters, or in tokens for a row that is already tokenized."""
MAX_NESTING = 100
TOO_DEEP = f"the row is nested too deeply; the limit is {MAX_NESTING} levels. Flatten it."


class Number(str):
    """A number, kept as the text that was typed. Unlike other strings, it gets no quotes when rendered as JSON."""

    __slots__ = ()


def _constant(word: str) -> Number | None:
    return None if word == "NaN" else Number(word)  # pandas and Python write NaN for a missing cell.


AS_TYPED: dict[str, Any] = {"parse_int": Number, "parse_float": Number, "parse_constant": _constant}
"""Arguments that make a JSON decoder return each number as a `Number`."""


@dataclass(frozen=True)
class LongText:
    """A cell whose text may be too long to hold in memory."""

    pieces: Callable[[], Iterator[str]]
    """Reads the text from its start, in pieces that may end anywhere."""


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


class Place(NamedTuple):
    """Where a block starts."""

    file: int = 0
    member: int = 0
    """The number of the file within a zip archive."""
    row: int = 0
    """The rows of the file before it, or the lines in JSON Lines."""
    byte: int = 0
    """The offset in JSON Lines, after decompression."""


START = Place()


class Block(NamedTuple):
    """Rows that any process can parse, and that can be found again without reading those before them."""

    place: Place
    size: float
    rows: Callable[[], Iterable[Row]]

    @property
    def is_long(self) -> bool:
        """Whether it is a single row with a `LongText`, which cannot be sent to another process."""
        return self.size == math.inf


class WarningOnce:
    """Logs each warning once, although a source is read several times: to probe it, to count it, and in each epoch."""

    def __init__(self, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self.given: dict[str, str] = {}
        """The first message on each topic. A quiet instance only collects them, for another process to log."""

    def __call__(self, message: str, topic: str = "") -> None:
        if (topic := topic or message) not in self.given:
            self.given[topic] = message
            if not self._is_quiet:
                log.warning(message)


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
    """What `identity` was in version 1 of the pipeline, if the training rows are still the same."""
    version_1_files: list[Path] | None = None
    cut: Callable[[Place], Iterator[Block]] | None = None
    """Yields the rows from a place on as blocks, if the source can go there without reading all rows before it."""
    warn: WarningOnce = field(default_factory=WarningOnce, compare=False, repr=False)

    def __iter__(self) -> Iterator[Row]:
        return self.read()


def all_rows(parts: Iterable[Callable[[], Iterable[Row]]]) -> Iterator[Row]:
    for read in parts:
        yield from read()


def error_at(file: object, line: int, message: str, unit: str = "line") -> UserError:
    return Row({}, str(file), line, unit).error(message)


def too_long(remedy: str = "Divide it.", unit: str = "characters") -> str:
    return f"the row is longer than the limit of {MAX_ROW_SIZE:,} {unit}. {remedy}"


def plain(name: object) -> str:
    """Normalize a name for comparison. YAML turns some names into numbers or booleans."""
    return str(name).strip().casefold()


def repeated(names: Iterable[str]) -> str | None:
    """Return the first name that occurs more than once."""
    return next((name for name, count in Counter(names).items() if count > 1), None)
