"""A cell's text that may be too long to hold in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class LongText:
    pieces: Callable[[], Iterator[str]]
    """Reads the text from its start, in pieces that may end anywhere."""
