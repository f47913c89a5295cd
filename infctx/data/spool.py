"""Rows parked on disk, to be read back in any order. Memory holds one number for each row, and no tokens."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infctx.data.split import STARTS_DOCUMENT, FlatRows

_BLOCK_TOKENS = 1 << 20
_BLOCK_ROWS = 10_000


class Layout(NamedTuple):
    """The rows of a split, by their numbers in a spool."""

    order: np.ndarray
    bounds: np.ndarray | None = None
    """If rows are joined: row i of the split is made of order[bounds[i] : bounds[i + 1]]."""
    mark_starts: bool = False
    """Whether each joint is flagged as the start of a document."""

    @property
    def rows(self) -> int:
        return len(self.order) if self.bounds is None else len(self.bounds) - 1


class Spool:
    def __init__(self, folder: Path) -> None:
        self._files = (folder / "tokens", folder / "flags", folder / "offsets")
        self._tokens, self._flags = np.zeros(0, np.int32), np.zeros(0, np.int8)
        self._offsets = np.zeros(1, np.int64)
        self._offsets.tofile(self._files[2])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def extend(self, blocks: Iterable[FlatRows]) -> np.ndarray:
        """Returns the numbers of the new rows."""
        first, end = len(self), int(self._offsets[-1])
        tokens_file, flags_file, offsets_file = self._files
        with tokens_file.open("ab") as tokens, flags_file.open("ab") as flags, offsets_file.open("ab") as offsets:
            for block in blocks:
                tokens.write(block.tokens.data)
                flags.write(block.flags.data)
                offsets.write((end + np.cumsum(block.lengths, dtype=np.int64)).data)
                end += len(block.tokens)
        if end:  # An empty file cannot be mapped.
            self._tokens, self._flags = _mapped(tokens_file, np.int32), _mapped(flags_file, np.int8)
            self._offsets = _mapped(offsets_file, np.int64)
        return np.arange(first, len(self))

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._offsets[1:][rows] - self._offsets[rows]

    def last_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self._tokens[self._offsets[1:][rows] - 1]

    def blocks(self, layout: Layout, max_rows: int) -> Iterator[FlatRows]:
        """The rows of `layout`, about a million tokens at a time."""
        done = 0
        while done < layout.rows:
            end = min(done + min(max_rows, _BLOCK_ROWS), layout.rows)
            bounds = np.arange(done, end + 1) if layout.bounds is None else layout.bounds[done : end + 1]
            bounds = bounds[: max(2, int(np.searchsorted(bounds, bounds[0] + _BLOCK_ROWS, side="right")))]
            parts, bounds = layout.order[bounds[0] : bounds[-1]], bounds - bounds[0]
            edges = np.concatenate([[0], np.cumsum(self.lengths(parts))])
            bounds = bounds[: int(np.searchsorted(edges[bounds], _BLOCK_TOKENS)) + 1]
            tokens, flags = self._gather(parts[: bounds[-1]])
            if layout.mark_starts:
                flags[np.delete(edges[: bounds[-1]], bounds[:-1])] = STARTS_DOCUMENT
            yield FlatRows(tokens, flags, np.diff(edges[bounds]))
            done += len(bounds) - 1

    def close(self) -> None:
        """Some file systems cannot delete a file that is still mapped."""
        del self._tokens, self._flags, self._offsets

    def _gather(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Neighbours are copied as one piece, so rows that keep their order cost next to nothing."""
        breaks = np.diff(rows) != 1
        firsts, lasts = rows[np.append(True, breaks)], rows[np.append(breaks, True)]
        runs = list(map(slice, self._offsets[firsts].tolist(), self._offsets[lasts + 1].tolist()))
        return np.concatenate([self._tokens[run] for run in runs]), np.concatenate([self._flags[run] for run in runs])


@contextmanager
def spooling(parent: Path) -> Iterator[Spool]:
    """An empty spool in `parent`, of which nothing remains afterwards."""
    folder = parent / "spool"
    folder.mkdir()
    spool = Spool(folder)
    try:
        yield spool
    finally:
        spool.close()
        shutil.rmtree(folder)


def _mapped(file: Path, dtype: type) -> np.ndarray:
    # A plain array over the map, because slicing a memmap is several times slower.
    return np.asarray(np.memmap(file, dtype, mode="r"))
