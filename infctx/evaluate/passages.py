"""What the model reads from one reset of its state to the next: a whole document, or a window of one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


class Row(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...
    @property
    def mask(self) -> np.ndarray: ...
    @property
    def starts(self) -> tuple[int, ...]: ...


class Passage(NamedTuple):
    tokens: np.ndarray
    """At least two. The last is only predicted, never read."""
    scored: np.ndarray
    """Whether each token's prediction counts. Nothing predicts the first, so its entry means nothing."""
    document: int
    start: int = 0
    """The first token's position in its document."""

    @property
    def predictions(self) -> int:
        return len(self.tokens) - 1

    def after(self, count: int) -> "Passage":
        """What is left when `count` tokens are read."""
        return Passage(self.tokens[count:], self.scored[count:], self.document, self.start + count)


@dataclass(frozen=True)
class Window:
    size: int
    """The most tokens that a prediction can depend on."""
    stride: int
    """From one window's start to the next one's. At most `size`."""


def passages_of(rows: Iterable[Row], window: Window | None = None) -> Iterator[Passage]:
    """Each token that the rows' masks mark, but for a document's first, is scored in exactly one of them."""
    documents = (
        document
        for row in rows
        for document in zip(np.split(row.tokens, row.starts), np.split(row.mask, row.starts), strict=True)
    )
    for number, (tokens, mask) in enumerate(documents):
        whole = Passage(tokens, mask, number)
        for passage in _windows(whole, window) if window else [whole]:
            if passage.scored[1:].any():
                end = len(passage.scored) - int(passage.scored[::-1].argmax())  # Nothing depends on a masked tail.
                yield passage._replace(tokens=passage.tokens[:end], scored=passage.scored[:end])


def _windows(whole: Passage, window: Window) -> Iterator[Passage]:
    start, unscored = 0, 1
    while unscored < len(whole.tokens):
        stop = start + window.size + 1
        scored = whole.scored[start:stop].copy()
        scored[: unscored - start] = False
        yield Passage(whole.tokens[start:stop], scored, whole.document, start)
        start, unscored = start + window.stride, stop
