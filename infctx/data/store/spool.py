"""Temporary rows on disk, which can be read back in any order. Memory holds one number per row, and no tokens."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infctx.data.overlap import hash_ranges, sorted_distinct
from infctx.data.store.dataset import STARTS_DOCUMENT, TRAINED, FlatRows
from infctx.data.types import Tokenized, batches

_BLOCK_TOKENS = 1 << 20
_BLOCK_ROWS = 10_000


class RowOrder(NamedTuple):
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
    def __init__(self, directory: Path) -> None:
        self._files = (directory / "tokens", directory / "flags", directory / "offsets")
        self._tokens, self._flags = np.zeros(0, np.int32), np.zeros(0, np.int8)
        self._offsets = np.zeros(1, np.int64)
        self._offsets.tofile(self._files[2])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def extend(self, blocks: Iterable[FlatRows]) -> np.ndarray:
        """Return the numbers of the new rows. Tokens beyond a block's `lengths` begin a row that a later block ends."""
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

    def extend_with(self, pieces: Iterable[Tokenized], separator: int | None = None) -> np.ndarray:
        """Add a row for each document. The token `separator` ends one too."""
        return self.extend(_flat(batch, separator) for batch in batches(pieces, lambda piece: len(piece.tokens)))

    def row(self, number: int) -> np.ndarray:
        return self._tokens[self._offsets[number] : self._offsets[number + 1]]

    def read(self, number: int) -> Tokenized:
        flags = self._flags[self._offsets[number] : self._offsets[number + 1]]
        starts = np.flatnonzero(flags == STARTS_DOCUMENT).tolist()
        return Tokenized(self.row(number), flags == TRAINED, starts=tuple(starts))

    def text(self, rows: np.ndarray) -> np.ndarray:
        """Return the tokens of consecutive rows, end to end."""
        return self._tokens[self._offsets[rows[0]] : self._offsets[rows[-1] + 1]]

    def runs(self, rows: np.ndarray, without_last: int = 0) -> Iterator[Tokenized]:
        """Yield unpacked rows, with consecutive ones as one piece and `without_last` tokens cut off the very end."""
        for start, end in zip(*self._runs(rows), strict=True):
            stop = end - without_last if end == self._offsets[rows[-1] + 1] else end
            yield Tokenized(self._tokens[start:stop], self._flags[start:stop].view(bool))

    def hashes(self, rows: np.ndarray) -> np.ndarray:
        """Hash each of some consecutive rows."""
        return self.hashes_between(self.bounds(rows))

    def hashes_between(self, bounds: np.ndarray) -> np.ndarray:
        return hash_ranges(self._tokens, bounds[:-1], bounds[1:])

    def bounds(self, rows: np.ndarray) -> np.ndarray:
        """Return the start of each of some consecutive rows, and the end of the last."""
        return self._offsets[rows[0] : rows[-1] + 2] if len(rows) else self._offsets[:1]

    def document_bounds(self, rows: np.ndarray, separator: int | None, across_rows: bool) -> np.ndarray:
        """Return `bounds`, plus each flagged document start and the position after each `separator`."""
        bounds, inner = self.bounds(rows), []
        for first in range(bounds[0], bounds[-1], _BLOCK_TOKENS):
            part = slice(first, min(first + _BLOCK_TOKENS, bounds[-1]))
            inner.append(first + np.flatnonzero(self._flags[part] == STARTS_DOCUMENT))
            if separator is not None:
                inner.append(first + 1 + np.flatnonzero(self._tokens[part] == separator))
        if across_rows or any(map(len, inner)):
            return _merged([bounds[[0, -1]] if across_rows else bounds, *inner])
        return bounds

    def row_at(self, positions: np.ndarray) -> FlatRows:
        """Return a row made of the tokens at these positions."""
        flags = self._flags[positions]
        flags[0] &= TRAINED
        return FlatRows(self._tokens[positions], flags, np.array([len(positions)]))

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._offsets[1:][rows] - self._offsets[rows]

    def targets(self, rows: np.ndarray) -> int:
        """Count the trained tokens of these rows. A row's first token never is one."""
        trained = (
            np.count_nonzero(self._flags[start:end] == TRAINED)
            for first, last in zip(*self._runs(rows), strict=True)
            for start, end in pairwise([*range(first, last, _BLOCK_TOKENS), last])
        )
        return int(sum(trained) - np.count_nonzero(self._flags[self._offsets[rows]] == TRAINED))

    def last_tokens(self, rows: np.ndarray) -> np.ndarray:
        return self._tokens[self._offsets[1:][rows] - 1]

    def blocks(self, ordering: RowOrder, max_rows: int) -> Iterator[FlatRows]:
        """Yield the rows of `ordering`, about a million tokens at a time."""
        done = 0
        while done < ordering.rows:
            end = min(done + min(max_rows, _BLOCK_ROWS), ordering.rows)
            bounds = np.arange(done, end + 1) if ordering.bounds is None else ordering.bounds[done : end + 1]
            bounds = bounds[: max(2, int(np.searchsorted(bounds, bounds[0] + _BLOCK_ROWS, side="right")))]
            parts, bounds = ordering.order[bounds[0] : bounds[-1]], bounds - bounds[0]
            edges = np.concatenate([[0], np.cumsum(self.lengths(parts))])
            bounds = bounds[: int(np.searchsorted(edges[bounds], _BLOCK_TOKENS)) + 1]
            tokens, flags = self._gather(parts[: bounds[-1]])
            if ordering.mark_starts:
                flags[np.delete(edges[: bounds[-1]], bounds[:-1])] = STARTS_DOCUMENT
            yield FlatRows(tokens, flags, np.diff(edges[bounds]))
            done += len(bounds) - 1

    def close(self) -> None:
        """Unmap the files, since some file systems cannot delete a mapped one."""
        del self._tokens, self._flags, self._offsets

    def _gather(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Concatenate rows. Consecutive ones are copied as one piece, so keeping the order is cheap."""
        starts, ends = self._runs(rows)
        runs = list(map(slice, starts.tolist(), ends.tolist()))
        return np.concatenate([self._tokens[run] for run in runs]), np.concatenate([self._flags[run] for run in runs])

    def _runs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and end of each run of consecutive rows."""
        if not len(rows):
            return rows, rows
        breaks = np.diff(rows) != 1
        return self._offsets[rows[np.append(True, breaks)]], self._offsets[rows[np.append(breaks, True)] + 1]


def _flat(pieces: list[Tokenized], separator: int | None) -> FlatRows:
    block = FlatRows.of(pieces)
    ends = np.cumsum(block.lengths)[[not piece.continues for piece in pieces]]
    if separator is not None:
        ends = _merged([ends, np.flatnonzero(block.tokens == separator) + 1])
    return block._replace(lengths=np.diff(ends, prepend=0))


def _merged(positions: list[np.ndarray]) -> np.ndarray:
    return sorted_distinct(np.concatenate(positions))


@contextmanager
def spooling(directory: Path) -> Iterator[Spool]:
    """Create an empty spool in a new directory, and delete it afterward."""
    directory.mkdir()
    spool = Spool(directory)
    try:
        yield spool
    finally:
        spool.close()
        shutil.rmtree(directory)


def _mapped(file: Path, dtype: type) -> np.ndarray:
    # A plain array over the map, because slicing a memmap is several times slower.
    return np.asarray(np.memmap(file, dtype, mode="r"))
