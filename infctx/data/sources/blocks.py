"""Group rows into blocks, and small blocks into larger ones."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from infctx.data.sources.row import Block, LongText, Place, Row, all_rows
from infctx.data.types import Item

BLOCK_SIZE = 1 << 19
"""About the bytes or characters in a block. It changes no sample, and a saved `Place` holds under any other size."""
_ROW_OVERHEAD = 50


def parsed_blocks(rows: Iterable[Row], start: Place) -> Iterator[Block]:
    """Group rows that can only be found by parsing those before them."""
    for group, size in _groups(islice(rows, start.row, None), lambda row: _ROW_OVERHEAD + cell_size(row.cells)):
        yield Block(start, size, group.copy)
        start = start._replace(row=start.row + len(group))


def merged(blocks: Iterable[Block]) -> Iterator[Block]:
    for group, size in _groups(blocks, lambda block: block.size):
        yield Block(group[0].place, size, partial(all_rows, [block.rows for block in group]))


def _groups(items: Iterable[Item], size_of: Callable[[Item], float]) -> Iterator[tuple[list[Item], float]]:
    """Yield lists that reach BLOCK_SIZE, with their sizes. An item of infinite size is alone in its list."""
    group: list[Item] = []
    total = 0.0
    for item in items:
        if (size := size_of(item)) == math.inf and group:
            yield group, total
            group = []
        group.append(item)
        if (total := total + size) >= BLOCK_SIZE:
            yield group, total
            group, total = [], 0
    if group:
        yield group, total


def cell_size(cell: object) -> float:
    """Count the characters and token ids in a cell, at any depth."""
    if isinstance(cell, str | np.ndarray):
        return len(cell)
    if isinstance(cell, dict | list | tuple):
        return sum(map(cell_size, cell.values() if isinstance(cell, dict) else cell))
    return math.inf if isinstance(cell, LongText) else 0
