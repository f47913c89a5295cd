"""Share a step's examples out to the ranks, lay them on lanes, and cut the lanes into segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from infctx.bptt.examples import Example
from infctx.bptt.segment import Segment


def shard_examples(examples: Sequence[Example], ranks: int) -> list[list[Example]]:
    """Longest first, each to the rank with the fewest tokens, so none exceeds the mean by more than one example."""
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    tokens = np.zeros(ranks, dtype=np.int64)
    for example in sorted(examples, key=len, reverse=True):
        rank = int(tokens.argmin())
        shares[rank].append(example)
        tokens[rank] += len(example)
    return shares


def lay_out(examples: Sequence[Example], width: int, lanes: int, truncate: bool = False) -> Sequence[Segment]:
    """Segments of at most `lanes` x `width` positions that hold every example once.

    An example that fits in `width` is never split. A longer one starts on a segment boundary or, if it has a lead-in,
    so that the lead-in ends on one. Without examples there is one empty segment, as every rank must run a pass.
    """
    waves: list[_Wave] = []
    open_cells: list[_Cell] = []
    cell_room, wave_room = _FirstFit(len(examples)), _FirstFit(len(examples))
    # Longest first, with the ones that need segments of their own ahead of those that fill the gaps.
    for example in sorted(examples, key=lambda example: (example.burn_in > 0, len(example)), reverse=True):
        if example.burn_in == 0 and (index := cell_room.find(len(example))) is not None:
            open_cells[index].pieces.append(_Piece(example, 0, len(example), open_cells[index].end))
        else:
            cells = _cut(example, width)
            if (wave := wave_room.find(len(cells))) is None:
                wave = len(waves)
                waves.append(_Wave([[] for _ in range(min(lanes, len(examples)))]))
            waves[wave].shortest_lane().extend(cells)
            wave_room.set(wave, waves[wave].room())
            index = len(open_cells)
            open_cells.append(cells[-1])
        cell_room.set(index, width - open_cells[index].end)
    columns = [column for wave in waves for column in wave.columns()]
    return _Segments(columns, truncate) if columns else [Segment.dummy()]


class _FirstFit:
    """Finds the first bin with enough room in logarithmic time: a binary tree of the most room below each node."""

    def __init__(self, bins: int) -> None:
        self._first_leaf = 1 << bins.bit_length()
        self._most = [0] * (2 * self._first_leaf)

    def set(self, index: int, room: int) -> None:
        node, most = self._first_leaf + index, self._most
        most[node] = room
        while node := node // 2:
            most[node] = max(most[2 * node], most[2 * node + 1])

    def find(self, size: int) -> int | None:
        if self._most[node := 1] < size:
            return None
        while node < self._first_leaf:
            node = 2 * node + (self._most[2 * node] < size)
        return node - self._first_leaf


class _Piece(NamedTuple):
    """Positions `start` to `stop` of an example, placed `offset` positions into a cell."""

    example: Example
    start: int
    stop: int
    offset: int


@dataclass
class _Cell:
    """One lane of one segment."""

    pieces: list[_Piece]

    @property
    def end(self) -> int:
        return self.pieces[-1].offset + self.pieces[-1].stop - self.pieces[-1].start


@dataclass
class _Wave:
    """Lanes that start together and are no longer than the first, which holds one example.

    Were the lanes free to overlap, a step would be one chain, and the sweep would hold the states of all its segments.
    """

    lanes: list[list[_Cell]]

    def shortest_lane(self) -> list[_Cell]:
        return min(self.lanes, key=len)

    def room(self) -> int:
        """How many cells an example may have to fit in."""
        return len(self.lanes[0]) - len(self.shortest_lane())

    def columns(self) -> list[list[_Cell]]:
        lanes = sorted(self.lanes, key=len, reverse=True)
        return [[lane[index] for lane in lanes if index < len(lane)] for index in range(len(lanes[0]))]


class _Segments(Sequence[Segment]):
    """Each is made when it is asked for. All of them would take 33 bytes for each token of the step."""

    def __init__(self, columns: list[list[_Cell]], truncate: bool) -> None:
        self._indices = range(len(columns))
        self._make = lru_cache(32)(lambda index: _segment(columns[index], truncate))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)


def _cut(example: Example, width: int) -> list[_Cell]:
    padding = -example.burn_in % width
    return [
        _Cell([_Piece(example, max(0, start), min(start + width, len(example)), max(0, -start))])
        for start in range(-padding, len(example), width)
    ]


def _segment(cells: list[_Cell], truncate: bool) -> Segment:
    shape = (len(cells), max(cell.end for cell in cells))
    tokens, targets, weights = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape)
    resets, trained = np.zeros(shape, bool), np.zeros(shape, bool)
    runs_on, gradient_rows = False, np.zeros(len(cells), bool)
    for lane, cell in enumerate(cells):
        for example, start, stop, offset in cell.pieces:
            place = (lane, slice(offset, offset + stop - start))
            tokens[place], targets[place] = example.inputs[start:stop], example.targets[start:stop]
            trained[place], weights[place] = example.trained[start:stop], example.weights[start:stop]
            if start == 0:
                resets[lane, offset] = True
            else:
                runs_on = True
                gradient_rows[lane] = not truncate and start > example.burn_in
    return Segment(
        tokens=torch.from_numpy(tokens),
        resets=torch.from_numpy(resets),
        positions=torch.from_numpy(np.flatnonzero(trained)),
        targets=torch.from_numpy(targets[trained]),
        weights=torch.from_numpy(weights[trained]),
        needs_state=runs_on,
        gradient_rows=torch.from_numpy(gradient_rows),
    )
