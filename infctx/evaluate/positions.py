"""The loss by position in the document, in bins that double in width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from infctx.evaluate.lanes import Scored

ENOUGH_DOCUMENTS, ENOUGH_TOKENS = 10, 100

_BINS = 64


@dataclass(frozen=True)
class PositionBin:
    """A token's position is the number of tokens before it in its document."""

    first: int
    last: int
    tokens: int
    documents: int
    loss: float
    standard_error: float | None
    """From the spread between documents, as the tokens of one are not independent. None with too few of them."""

    @property
    def is_thin(self) -> bool:
        return self.documents < ENOUGH_DOCUMENTS or self.tokens < ENOUGH_TOKENS


class PositionTally:
    """Keeps sums for each bin, and for each document only until it is finished."""

    def __init__(self) -> None:
        self._sums = np.zeros((6, _BINS))
        self._open_cells: np.ndarray = np.zeros(0, np.int64)
        self._open_losses: np.ndarray = np.zeros(0)
        self._open_counts: np.ndarray = np.zeros(0)
        self._furthest = 0
        self.documents = 0

    def add(self, scored: Scored, losses: np.ndarray, unfinished: Sequence[int]) -> None:
        self._furthest = int(scored.positions.max(initial=self._furthest))
        new_cells = scored.documents * _BINS + np.frexp(scored.positions)[1] - 1
        cells, cell_of = np.unique(np.concatenate([self._open_cells, new_cells]), return_inverse=True)
        loss = np.bincount(cell_of, np.concatenate([self._open_losses, losses]))
        count = np.bincount(cell_of, np.concatenate([self._open_counts, np.ones(len(losses))]))
        is_open = np.isin(cells // _BINS, unfinished)
        self._open_cells, self._open_losses, self._open_counts = cells[is_open], loss[is_open], count[is_open]

        cells, loss, count = cells[~is_open], loss[~is_open], count[~is_open]
        self.documents += len(np.unique(cells // _BINS))
        terms = (np.ones(len(cells)), loss, count, loss * loss, loss * count, count * count)
        self._sums += [np.bincount(cells % _BINS, term, _BINS) for term in terms]

    def finish(self) -> list[PositionBin]:
        """The bins that hold a token."""
        nothing = np.zeros(0, np.int64)
        self.add(Scored(nothing, nothing, nothing), np.zeros(0), [])
        return [self._bin(int(power)) for power in np.flatnonzero(self._sums[0])]

    def _bin(self, power: int) -> PositionBin:
        documents, loss, count, loss_loss, loss_count, count_count = self._sums[:, power].tolist()
        mean, error = loss / count, None
        if documents >= ENOUGH_DOCUMENTS:
            # The sum over the documents of (loss - mean x count)^2.
            spread = max(0.0, loss_loss - 2 * mean * loss_count + mean**2 * count_count)
            error = math.sqrt(spread * documents / (documents - 1)) / count
        return PositionBin(2**power, min(2 ** (power + 1) - 1, self._furthest), int(count), int(documents), mean, error)
