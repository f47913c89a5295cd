"""Temporary rows on disk, which can be read back in any order. Memory holds one number per row, and no tokens."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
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
    """Rows in a new subdirectory of `parent`, until `close`. Its methods take and return arrays of row numbers."""

    def __init__(self, parent: Path) -> None:
        self.directory = Path(tempfile.mkdtemp(dir=parent))
        self._tokens, self._flags, self._offsets = np.zeros(0, np.int32), np.zeros(0, np.int8), np.zeros(1, np.int64)
        self._offsets.tofile(self.directory / "offsets")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def close(self) -> None:
        del self._tokens, self._flags, self._offsets  # Some file systems cannot delete a mapped file.
        shutil.rmtree(self.directory)

    def extend(self, blocks: Iterable[FlatRows]) -> np.ndarray:
        """Return the numbers of the new rows. Tokens beyond a block's `lengths` begin a row that a later block ends."""
        first, end = len(self), int(self._offsets[-1])
        files = [self.directory / name for name in ("tokens", "flags", "offsets")]
        with files[0].open("ab") as tokens, files[1].open("ab") as flags, files[2].open("ab") as offsets:
            for block in blocks:
                tokens.write(block.tokens.data)
                flags.write(block.flags.data)
                offsets.write((end + np.cumsum(block.lengths, dtype=np.int64)).data)
                end += len(block.tokens)
        if end:  # An empty file cannot be mapped.
            self._tokens, self._flags, self._offsets = map(_mapped, files, (np.int32, np.int8, np.int64))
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

    def row_at(self, positions: np.ndarray) -> FlatRows:
        """Return a row made of the tokens at these positions."""
        flags = self._flags[positions]
        flags[0] &= TRAINED
        return FlatRows(self._tokens[positions], flags, np.array([len(positions)]))

    def texts(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the tokens of each run of consecutive rows."""
        return (self._tokens[run] for run in self._runs(rows))

    def pieces(self, rows: np.ndarray, without_last: int = 0) -> Iterator[Tokenized]:
        """Yield unpacked rows, with consecutive ones as one piece and `without_last` tokens cut off the very end."""
        for run in self._runs(rows):
            stop = run.stop - without_last if run.stop == self._offsets[rows[-1] + 1] else run.stop
            yield Tokenized(self._tokens[run.start : stop], self._flags[run.start : stop].view(bool))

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
        for part in _in_blocks(slice(bounds[0], bounds[-1])):
            inner.append(part.start + np.flatnonzero(self._flags[part] == STARTS_DOCUMENT))
            if separator is not None:
                inner.append(part.start + 1 + np.flatnonzero(self._tokens[part] == separator))
        return sorted_distinct(np.concatenate([bounds[[0, -1]] if across_rows else bounds, *inner]))

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._offsets[1:][rows] - self._offsets[rows]

    def targets(self, rows: np.ndarray) -> int:
        """Count the trained tokens of these rows. A row's first token never is one."""
        parts = (part for run in self._runs(rows) for part in _in_blocks(run))
        trained = sum(np.count_nonzero(self._flags[part] == TRAINED) for part in parts)
        return int(trained - np.count_nonzero(self._flags[self._offsets[rows]] == TRAINED))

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
            runs = list(self._runs(parts[: bounds[-1]]))
            tokens, flags = (np.concatenate([values[run] for run in runs]) for values in (self._tokens, self._flags))
            if ordering.mark_starts:
                flags[np.delete(edges[: bounds[-1]], bounds[:-1])] = STARTS_DOCUMENT
            yield FlatRows(tokens, flags, np.diff(edges[bounds]))
            done += len(bounds) - 1

    def _runs(self, rows: np.ndarray) -> Iterator[slice]:
        """Return the positions of each run of consecutive rows. Copying whole runs makes keeping the order cheap."""
        firsts, lasts = rows[np.diff(rows, prepend=-2) != 1], rows[np.diff(rows, append=-2) != 1]
        return map(slice, self._offsets[firsts].data, self._offsets[lasts + 1].data)


def _in_blocks(run: slice) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise([*range(run.start, run.stop, _BLOCK_TOKENS), run.stop]))


def _flat(pieces: list[Tokenized], separator: int | None) -> FlatRows:
    block = FlatRows.of(pieces)
    ends = np.cumsum(block.lengths)[[not piece.continues for piece in pieces]]
    if separator is not None:
        ends = sorted_distinct(np.concatenate([ends, np.flatnonzero(block.tokens == separator) + 1]))
    return block._replace(lengths=np.diff(ends, prepend=0))


def _mapped(file: Path, dtype: type) -> np.ndarray:
    # A plain array over the map, because slicing a memmap is several times slower.
    return np.asarray(np.memmap(file, dtype, mode="r"))
