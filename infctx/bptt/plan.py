"""Plans a step: shards its examples over the ranks, packs them into batch rows, and cuts the rows into segments."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from infctx.bptt.examples import Example
from infctx.bptt.segment import Segment
from infctx.config.model import ModelOptions


@dataclass(frozen=True)
class Counts:
    rows: int
    tokens: int
    """The tokens that the model reads."""
    trained: int
    state_only: int = 0
    """The burn-in tokens, which only build the state."""

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Counts":
        trained = sum(int(example.trained.sum()) for example in examples)
        return cls(len(examples), sum(map(len, examples)), trained, sum(example.burn_in for example in examples))


@dataclass(frozen=True)
class Topology:
    """A rank's place among the data-parallel groups, which have different samples, and within its own group."""

    data_rank: int = 0
    data_size: int = 1
    sequence_rank: int = 0
    sequence_size: int = 1
    """How many ranks share each sample."""

    @property
    def world_size(self) -> int:
        """The number of all ranks, over which gradients are reduced and weights are sharded."""
        return self.data_size * self.sequence_size

    def split(self, size: int) -> "Topology":
        """Return the topology in which `size` neighboring ranks, which are best connected, share each sample."""
        data_rank, sequence_rank = divmod(self.data_rank * self.sequence_size + self.sequence_rank, size)
        return Topology(data_rank, self.world_size // size, sequence_rank, size)


@dataclass(frozen=True)
class StepPlan:
    """One optimizer step on one rank. Every rank plans the whole step, so planning needs no communication."""

    segments: Sequence[Segment]
    own: Counts
    """The counts of this rank, together with those that share its samples."""
    total: Counts
    """The counts over all ranks."""
    loss_factor: float
    """Turns this rank's summed loss into its part of the step's mean, given that ranks average their gradients."""
    examples: Sequence[Example] = ()
    """The examples of all ranks. Each one's id is its index here."""
    topology: Topology = field(default_factory=Topology)


def plan_step(
    examples: Sequence[Example], options: ModelOptions, batch_rows: int = 1, topology: Topology = Topology()
) -> StepPlan:
    examples = [replace(example, id=index) for index, example in enumerate(examples)]
    own = shard_examples(examples, topology.data_size)[topology.data_rank]
    width = options.segment_length * topology.sequence_size
    if options.bptt_learning:
        segments = lay_out(own, width, batch_rows, options.bptt_truncated_learning)
    else:
        segments = lay_out(own, max([width, *map(len, own)]), batch_rows)
    total = Counts.of(examples)
    return StepPlan(segments, Counts.of(own), total, topology.world_size / max(1, total.trained), examples, topology)


def shard_examples(examples: Sequence[Example], ranks: int) -> list[list[Example]]:
    """Give each example, longest first, to the rank that has the fewest tokens so far."""
    shards: list[list[Example]] = [[] for _ in range(ranks)]
    tokens = np.zeros(ranks, dtype=np.int64)
    for example in sorted(examples, key=len, reverse=True):
        rank = int(tokens.argmin())
        shards[rank].append(example)
        tokens[rank] += len(example)
    return shards


def lay_out(examples: Sequence[Example], width: int, rows: int, truncate: bool = False) -> Sequence[Segment]:
    """Pack the examples into segments of at most `rows` x `width` positions.

    An example that fits in `width` is never split. A longer one starts on a segment boundary or, if it has a burn-in,
    so that the burn-in ends on one. Without examples there is one dummy segment, as every rank must run a pass.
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
                waves.append(_Wave([[] for _ in range(min(rows, len(examples)))]))
            waves[wave].shortest_row().extend(cells)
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
    """One batch row of one segment."""

    pieces: list[_Piece]

    @property
    def end(self) -> int:
        return self.pieces[-1].offset + self.pieces[-1].stop - self.pieces[-1].start


@dataclass
class _Wave:
    """Batch rows that start together and are no longer than the first, which holds one example.

    If waves could overlap, a step would be one chain, and the sweep would hold the states of all its segments.
    """

    rows: list[list[_Cell]]

    def shortest_row(self) -> list[_Cell]:
        return min(self.rows, key=len)

    def room(self) -> int:
        """Return the length, in cells, of the longest example that still fits."""
        return len(self.rows[0]) - len(self.shortest_row())

    def columns(self) -> list[list[_Cell]]:
        rows = sorted(self.rows, key=len, reverse=True)
        return [[row[index] for row in rows if index < len(row)] for index in range(len(rows[0]))]


class _Segments(Sequence[Segment]):
    """Builds each segment on demand, since all of them together would take 49 bytes for each token of the step."""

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
    example_ids, target_indices = np.zeros((2, *shape), np.int64)
    needs_state, gradient_rows = False, np.zeros(len(cells), bool)
    for row, cell in enumerate(cells):
        for example, start, stop, offset in cell.pieces:
            place = (row, slice(offset, offset + stop - start))
            tokens[place], targets[place] = example.inputs[start:stop], example.targets[start:stop]
            trained[place], weights[place] = example.trained[start:stop], example.weights[start:stop]
            example_ids[place], target_indices[place] = example.id, example.start + np.arange(start, stop) + 1
            if start == 0:
                resets[row, offset] = True
            else:
                needs_state = True
                gradient_rows[row] = not truncate and start > example.burn_in
    return Segment(
        tokens=torch.from_numpy(tokens),
        resets=torch.from_numpy(resets),
        positions=torch.from_numpy(np.flatnonzero(trained)),
        targets=torch.from_numpy(targets[trained]),
        weights=torch.from_numpy(weights[trained]),
        needs_state=needs_state,
        gradient_rows=torch.from_numpy(gradient_rows),
        example_ids=torch.from_numpy(example_ids[trained]),
        target_indices=torch.from_numpy(target_indices[trained]),
    )
