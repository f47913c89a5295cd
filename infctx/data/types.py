"""The forms of a tokenized row, and the batches in which rows pass between stages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

Item = TypeVar("Item")

# Enough to keep a tokenizer's threads busy and Arrow's overhead small, and little enough to bound memory.
_BATCH_SIZE = 1 << 20
_BATCH_ITEMS = 10_000


class Tokenized(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray
    continues: bool = False
    """Whether the next piece belongs to the same document: a very long one comes in several."""
    starts: tuple[int, ...] = ()
    """In a packed row, where each document after the first begins."""

    @classmethod
    def packed(cls, documents: Iterable["Tokenized"]) -> "Tokenized":
        tokens, masks, *_ = zip(*documents, strict=True)
        return cls(np.concatenate(tokens), np.concatenate(masks), starts=tuple(accumulate(map(len, tokens[:-1]))))

    def documents(self) -> Iterator["Tokenized"]:
        tokens, mask, _, starts = self
        return (Tokenized(tokens[start:end], mask[start:end]) for start, end in pairwise([0, *starts, len(tokens)]))


@dataclass(frozen=True)
class Sample:
    row: int
    """The row's number in the saved split, from 0."""
    tokens: np.ndarray
    """int64, [T]."""
    mask: np.ndarray
    """bool, [T]: whether token t is a trained target. Nothing predicts the first token, so mask[0] never counts."""
    starts: tuple[int, ...] = ()
    """In a packed row, where each document after the first begins. The state resets there, and the mask is false."""


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Group items into lists of about a million characters or tokens, as `size_of` counts them."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= _BATCH_SIZE or len(batch) >= _BATCH_ITEMS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
