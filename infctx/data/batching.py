"""Grouping a stream into lists of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# Enough to keep a tokenizer's threads busy and Arrow's overhead small, and little enough to bound memory.
_BATCH_SIZE = 1 << 20
_BATCH_ITEMS = 10_000


def batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists of about a million characters or tokens, as `size_of` counts them."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= _BATCH_SIZE or len(batch) >= _BATCH_ITEMS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
