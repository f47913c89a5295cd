"""Cut a source into blocks of rows, which can be parsed in any process and found again without those before them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import numpy as np

from infctx.data.sources.row import Block, LongText, Place, Row

BLOCK_SIZE = 1 << 19
"""About the bytes or characters in a block. It changes no sample, and a saved `Place` holds under any other size."""
_ROW_OVERHEAD = 50


def parsed_blocks(rows: Iterable[Row], start: Place) -> Iterator[Block]:
    """Cut rows that can only be found by parsing those before them."""
    held: list[Row] = []
    size = 0
    for row in islice(rows, start.row, None):
        is_long = isinstance(row.cells.get("text"), LongText)
        if held and (is_long or size >= BLOCK_SIZE):
            yield Block(start, size, held.copy)
            start, held, size = start._replace(row=start.row + len(held)), [], 0
        if is_long:
            yield Block(start, BLOCK_SIZE, [row].copy, is_long)
            start = start._replace(row=start.row + 1)
        else:
            held.append(row)
            size += _ROW_OVERHEAD + cell_size(row.cells)
    if held:
        yield Block(start, size, held.copy)


def merged(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join small blocks, such as those of small files, until they reach BLOCK_SIZE."""
    held: list[Block] = []
    size = 0

    def joined() -> Block:
        return Block(held[0].place, size, partial(_all_rows, [block.rows for block in held]), held[0].is_long)

    for block in blocks:
        if held and block.is_long:
            yield joined()
            held, size = [], 0
        held.append(block)
        if (size := size + block.size) >= BLOCK_SIZE:
            yield joined()
            held, size = [], 0
    if held:
        yield joined()


def _all_rows(parts: list[Callable[[], Iterable[Row]]]) -> Iterator[Row]:
    return chain.from_iterable(rows() for rows in parts)


def cell_size(cell: object) -> int:
    """Count the characters and token ids in a cell, at any depth."""
    if isinstance(cell, str | np.ndarray):
        return len(cell)
    if isinstance(cell, dict | list | tuple):
        return sum(map(cell_size, cell.values() if isinstance(cell, dict) else cell))
    return 0
