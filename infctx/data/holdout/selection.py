"""What test_split holds out. It counts each distinct row once, and keeps every copy of a test row out of training."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.holdout.overlap import HashSet
from infctx.errors import UserError

# With this seed the test rows are the ones that RWKV-infctx-trainer picks from as many rows.
_SPLIT_SEED = 42
_BLOCK = 1 << 20
# A document below this many tokens that recurs far more often than the others is a stock phrase, such as a heading.
_PHRASE_TOKENS = 32


class Copies:
    """How often each of some hashes occurs. It holds only those that are repeated."""

    def __init__(self, hashes: np.ndarray) -> None:
        ordered = np.sort(hashes)
        later = ordered[1:][ordered[1:] == ordered[:-1]]
        del ordered
        self.distinct = len(hashes) - len(later)
        repeated, self._further = np.unique(later, return_counts=True)
        self._repeated = HashSet(repeated)

    @property
    def median(self) -> int:
        place = (self.distinct - 1) // 2 - (self.distinct - len(self._further))
        return 1 if place < 0 else 1 + int(np.partition(self._further, place)[place])

    def counts(self, hashes: np.ndarray) -> np.ndarray:
        counts, is_repeated = np.ones(len(hashes), np.int64), self._repeated.contains(hashes)
        counts[is_repeated] += self._further[self._repeated.places(hashes[is_repeated])]
        return counts


class HeldOutDocuments(NamedTuple):
    test: np.ndarray
    """Their numbers, with one copy of each."""
    is_held_out: np.ndarray
    """For every document: whether it is one of those, or a copy of one."""
    cut: np.ndarray
    """The numbers of all copies of one long document, of which only the end is held out."""
    cut_tokens: int = 0
    """The length of that end."""


def split_rows(hashes: np.ndarray, options: DataOptions) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the training rows and of the test rows. Copies of a single row are all trained."""
    distinct = Copies(hashes).distinct
    wanted, order = _rows_wanted(distinct, len(hashes), options), split_order(len(hashes), options)
    if distinct == 1:
        return order, order[:0]
    test = _first_distinct(order if options.test_split_shuffle else order[::-1], hashes, np.ones_like, wanted)
    is_held_out = HashSet(hashes[test]).contains(hashes)
    return order[~is_held_out[order]], test if options.test_split_shuffle else test[::-1]


def split_documents(
    hashes: np.ndarray, lengths: np.ndarray, copies: Copies, size: int, options: DataOptions
) -> HeldOutDocuments:
    """Choose about as many tokens as `split_rows` would, among documents that are yet to be cut into chunks."""
    usual, share, is_phrase = copies.median, 0.0, np.zeros(len(hashes), bool)
    for first in range(0, len(hashes), _BLOCK):
        part = slice(first, first + _BLOCK)
        counts = copies.counts(hashes[part])
        share += float((lengths[part] / counts).sum())
        is_phrase[part] = (lengths[part] < _PHRASE_TOKENS) & (counts > 2 * usual)
    tokens = round(share)
    wanted = _tokens_wanted(tokens, int(lengths.sum()), size, options)
    order = split_order(len(hashes), options)[:: 1 if options.test_split_shuffle else -1]
    # Holding out a stock phrase would take it out of the whole training text.
    test = _first_distinct(order[~is_phrase[order]], hashes, lengths.__getitem__, wanted)

    last, cut, cut_tokens = test[-1], test[:0], 0
    takes_all = len(test) == copies.distinct
    stays_whole = copies.counts(hashes[[last]])[0] > 1 and lengths[last] <= tokens / 10 and not takes_all
    missing = wanted - int(lengths[test[:-1]].sum())
    if lengths[last] > max(size, missing) and not stays_whole:
        test, cut, cut_tokens = test[:-1], np.flatnonzero(hashes == hashes[last]), missing
    elif takes_all:
        test = test[:-1]
    return HeldOutDocuments(np.sort(test), HashSet(hashes[test]).contains(hashes), cut, cut_tokens)


def split_order(count: int, options: DataOptions) -> np.ndarray:
    return np.random.default_rng(_SPLIT_SEED).permutation(count) if options.test_split_shuffle else np.arange(count)


def _first_distinct(
    candidates: np.ndarray, hashes: np.ndarray, sizes: Callable[[np.ndarray], np.ndarray], total: int
) -> np.ndarray:
    """The first candidates, without copies, whose sizes add up to `total`. It looks at few more than it needs."""
    count = 1024
    while True:
        firsts = candidates[np.sort(np.unique(hashes[candidates[:count]], return_index=True)[1])]
        reached = np.cumsum(sizes(firsts))
        if reached[-1] >= total or count >= len(candidates):
            return firsts[: np.searchsorted(reached, total) + 1]
        count *= 2


def _rows_wanted(distinct: int, total: int, options: DataOptions) -> int:
    """At least one. A number of rows that only the copies could fill is taken as a share of the distinct rows."""

    def out_of(count: int) -> int:
        # As a decimal fraction, because 0.07 * 100 in floating point would round up to 8.
        return max(1, setting if isinstance(setting, int) else math.ceil(Fraction(str(setting)) * count))

    setting = options.test_split
    if out_of(total) >= max(2, total):
        raise UserError(
            f"data.test_split is {setting!r}, which holds out {out_of(total):,} of {total:,} rows and leaves none to "
            "train. Lower it: 0.01 holds out one row in a hundred, and 1 a single row."
        )
    return out_of(distinct) if out_of(distinct) < distinct else max(1, out_of(total) * distinct // total)


def _tokens_wanted(distinct: int, total: int, size: int, options: DataOptions) -> int:
    """Whole chunks, unless rounding up to those would take much of a small text."""
    chunks = _rows_wanted(max(1, math.ceil(distinct / size)), max(1, math.ceil(total / size)), options)
    least = (chunks - 1) * size if isinstance(options.test_split, int) else math.ceil(options.test_split * distinct)
    return min(chunks * size, max(least + 1, distinct // 10))
