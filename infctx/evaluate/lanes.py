"""Passages laid end to end on a few lanes, and cut into calls of the model as they are needed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from infctx.evaluate.passages import Passage


class Scored(NamedTuple):
    """The predictions of one call that count. Each array has an entry for each."""

    targets: np.ndarray
    documents: np.ndarray
    positions: np.ndarray
    """How many tokens of its document come before the target."""


class Call(NamedTuple):
    tokens: np.ndarray
    """[lanes, width]"""
    resets: np.ndarray
    """[lanes, width]: where a passage starts."""
    places: np.ndarray
    """Where the scored predictions are made, as indices into the flattened tokens."""
    scored: Scored
    lanes: np.ndarray
    """Which lanes of the call before go on in this one. The others have run out of passages."""
    read: int
    """The number of tokens that are not padding."""
    unfinished: list[int]
    """Of the documents met so far, only these can come again."""


def calls_for(passages: Iterable[Passage], width: int, lanes: int) -> Iterator[Call]:
    waiting, newest = iter(passages), -1
    unread: list[Passage | None] = [None] * lanes
    while True:
        tokens, targets, documents, positions = np.zeros((4, len(unread), width), np.int64)
        resets, scored = np.zeros((2, len(unread), width), bool)
        filled = np.zeros(len(unread), np.int64)
        for lane, passage in enumerate(unread):
            at = 0
            while at < width:
                if passage is None:
                    if (passage := next(waiting, None)) is None:
                        break
                    resets[lane, at], newest = True, passage.document
                count = min(width - at, passage.predictions)
                place, predicted = (lane, slice(at, at + count)), slice(1, count + 1)
                tokens[place], targets[place] = passage.tokens[:count], passage.tokens[predicted]
                scored[place], documents[place] = passage.scored[predicted], passage.document
                positions[place] = passage.start + np.arange(1, count + 1)
                passage, at = passage.after(count) if count < passage.predictions else None, at + count
            unread[lane], filled[lane] = passage, at
        if not filled.any():
            return
        going_on = np.flatnonzero(filled)
        unread, used = [unread[lane] for lane in going_on], (going_on, slice(int(filled.max())))
        yield Call(
            tokens[used],
            resets[used],
            np.flatnonzero(scored[used]),
            Scored(targets[scored], documents[scored], positions[scored]),
            going_on,
            int(filled.sum()),
            [newest, *(passage.document for passage in unread if passage is not None)],
        )
