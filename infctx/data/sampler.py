"""Choose the rows of each step, as a function of the seed, the rows' lengths and the step alone."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from infctx.data.types import Sample

_SHUFFLES_TO_TRY = 16
_REFERENCE_SHUFFLES = 3


def epoch_steps(rows: int, samples_per_step: int, epoch: int = 0, seed: int | None = None) -> Iterator[np.ndarray]:
    """Yield the row indices of each step of an epoch, in saved order without a `seed`. The last may be short."""
    order = np.arange(rows) if seed is None else np.random.default_rng([seed, epoch]).permutation(rows)
    for start in range(0, rows, samples_per_step):
        yield order[start : start + samples_per_step]


@dataclass(frozen=True, eq=False)
class TokenBatches:
    """Steps that take rows up to a number of tokens. A longer row is a step by itself.

    Every epoch has the same number of steps under any seed, although some orders need fewer than others. So an epoch
    takes a shuffle that needs no more than that number, and halves its fullest steps until it has exactly that many.
    """

    lengths: np.ndarray
    budget: int
    shuffles: bool

    def __len__(self) -> int:
        return len(self._reference)

    def epoch_steps(self, epoch: int, seed: int) -> list[np.ndarray]:
        """Return the row indices of each step of an epoch."""
        if not self.shuffles:
            return self._reference
        generator = np.random.default_rng([seed, epoch])
        for _ in range(_SHUFFLES_TO_TRY):
            if len(steps := self._filled(generator.permutation(len(self.lengths)))) <= len(self):
                return self._halved(steps)
        return [self._reference[index] for index in generator.permutation(len(self))]

    @cached_property
    def _reference(self) -> list[np.ndarray]:
        if not self.shuffles:
            return self._filled(np.arange(len(self.lengths)))
        orders = (np.random.default_rng(seed).permutation(len(self.lengths)) for seed in range(_REFERENCE_SHUFFLES))
        return max(map(self._filled, orders), key=len)

    def _filled(self, order: np.ndarray) -> list[np.ndarray]:
        before, cuts = np.concatenate([[0], np.cumsum(self.lengths[order], dtype=np.int64)]), [0]
        while (start := cuts[-1]) < len(order):
            cuts.append(max(start + 1, int(before.searchsorted(before[start] + self.budget, "right")) - 1))
        return [order[start:stop] for start, stop in pairwise(cuts)]

    def _halved(self, steps: list[np.ndarray]) -> list[np.ndarray]:
        """Halve the steps with the most rows. Each keeps its place, which is the number of rows before it."""
        places = np.cumsum([0, *map(len, steps[:-1])]).tolist()
        heap = sorted((-len(rows), place, rows) for place, rows in zip(places, steps, strict=True))
        while len(heap) < len(self):
            _, place, rows = heapq.heappop(heap)
            half = len(rows) // 2
            heapq.heappush(heap, (-half, place, rows[:half]))
            heapq.heappush(heap, (half - len(rows), place + half, rows[half:]))
        return [rows for _, _, rows in sorted(heap, key=lambda entry: entry[1])]


def streamed_steps(samples: Iterator[Sample], budget: int) -> Iterator[list[Sample]]:
    """Group an endless stream into steps of up to `budget` tokens. A longer sample is a step by itself."""
    step: list[Sample] = []
    tokens = 0
    for sample in samples:
        if step and tokens + len(sample.tokens) > budget:
            yield step
            step, tokens = [], 0
        step.append(sample)
        tokens += len(sample.tokens)
