"""Long documents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class LongText:
    """A cell whose text may be too long to hold in memory."""

    pieces: Callable[[], Iterator[str]]
    """Reads the text from its start, in pieces that may end anywhere."""
