"""Split a source's documents into training and test rows that have no content in common.

`test_split` counts each distinct row once, and every copy of a test row is kept out of training.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.checks import changed_keys
from infctx.data.overlap import HashSet, copied_passages, found_in
from infctx.data.preference import prompt_hashes
from infctx.data.stats import DatasetStats
from infctx.data.store.spool import Spool, spooling
from infctx.data.transform import shape, shaped_documents, training_rows
from infctx.data.types import Tokenized
from infctx.errors import UserError

log = logging.getLogger(__name__)


COPIES = "copies of what is held out for validation"
_OVERLAP = "validation rows that are also training data"

# With this seed the test rows are the ones that RWKV-infctx-trainer picks from as many rows.
_SPLIT_SEED = 42
_BLOCK = 1 << 20
# A document below this many tokens that recurs far more often than the others is a stock phrase, such as a heading.
_PHRASE_TOKENS = 32


class Documents(NamedTuple):
    """The training or the validation part of a source."""

    pieces: Iterable[Tokenized]
    stats: DatasetStats


class Sides(NamedTuple):
    """Rows, by their numbers in a spool."""

    train: np.ndarray
    test: np.ndarray
    has_own_test: bool = False
    """Whether the test rows are the source's validation data, rather than what test_split held out."""


class _Copies:
    """Counts how often each hash occurs. It stores only the repeated ones."""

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


class _HeldOutDocuments(NamedTuple):
    test: np.ndarray
    """Their numbers, with one copy of each."""
    is_held_out: np.ndarray
    """For every document: whether it is one of those, or a copy of one."""
    cut: np.ndarray
    """The numbers of all copies of one long document, of which only the end is held out."""
    cut_tokens: int = 0
    """The length of that end."""


def split_whole(spool: Spool, train: Documents, test: Documents | None, end_token: int, options: DataOptions) -> Sides:
    """Fill the spool with a row for each document, or for each chunk if documents are cut one by one."""
    hashes = partial(prompt_hashes, spool) if options.preference_rows else spool.hashes
    overlap = "validation rows whose prompt is also in the training data" if options.preference_rows else _OVERLAP

    def rows(part: Documents) -> np.ndarray:
        return spool.extend_with(shape(part.pieces, end_token, options, part.stats))

    train_rows = _required(rows(train), train.stats, options)
    if test and len(test_rows := rows(test)):
        is_trained = found_in(hashes(test_rows), [hashes(train_rows)])
        if options.chunk_size:
            is_trained |= copied_passages(map(spool.row, test_rows), [spool.text(train_rows)])
        return _with_own_test(train_rows, _without(test_rows, is_trained, overlap, test.stats), test.stats, options)
    _warn_of_empty(test)
    if options.preference_rows:  # The other rows with a held-out prompt are no copies, so they validate too.
        trained = train_rows[split_rows(hashes(train_rows), options)[0]]
        return _held_out(trained, np.setdiff1d(train_rows, trained), train.stats)
    return _split_by_rows(spool, train_rows, train.stats, options)


def split_rechunked(
    spool: Spool, scratch: Path, train: Documents, test: Documents | None, end_token: int, options: DataOptions
) -> Sides:
    """Fill the spool with chunks. Copies of a document are cut at other places, so documents are compared first."""
    separator = options.separator(end_token)
    with spooling(scratch / "documents") as documents:
        numbers = documents.extend_with(shaped_documents(train.pieces, end_token, options, train.stats), separator)
        hashes = documents.hashes(_required(numbers, train.stats, options))
        if test:
            others = documents.extend_with(shaped_documents(test.pieces, end_token, options, test.stats), separator)
            is_trained = found_in(documents.hashes(others), [hashes])
            test.stats.dropped += Counter({"validation documents that are also training data": int(is_trained.sum())})
            test_rows = _chunks(spool, documents.runs(others[~is_trained]), test.stats, options)
            if len(test_rows) or is_trained.any():
                train_rows = _chunks(spool, documents.runs(numbers), train.stats, options)
                _required(train_rows, train.stats, options)
                is_trained = found_in(spool.hashes(test_rows), [spool.hashes(train_rows)])
                is_trained |= copied_passages(map(spool.row, test_rows), [documents.text(numbers)])
                test_rows = _without(test_rows, is_trained, _OVERLAP, test.stats)
                return _with_own_test(train_rows, test_rows, test.stats, options)
        _warn_of_empty(test)
        if (copies := _Copies(hashes)).distinct < len(hashes):
            return _split_by_documents(spool, documents, hashes, copies, train.stats, options)
        rows = _chunks(spool, documents.runs(numbers), train.stats, options)
    return _split_by_rows(spool, _required(rows, train.stats, options), train.stats, options)


def _all_validation_is_trained(stats: DatasetStats, options: DataOptions) -> UserError:
    return UserError(
        f"All of the validation data is also training data ({stats.summary()}), so it would measure nothing.\n"
        + other_validation_remedy(options)
    )


def other_validation_remedy(options: DataOptions) -> str:
    if options.validation_data_dir:
        return "Name other rows in data.validation_data_dir, or remove that key."
    if options.source_validation_split:
        return "Name another split in data.source_validation_split, or remove that key."
    return (
        "Name other rows in data.validation_data_dir, or read the training files alone, "
        "as in data.source_dataset_params: {data_files: 'train*'}."
    )


def _split_by_rows(spool: Spool, rows: np.ndarray, stats: DatasetStats, options: DataOptions) -> Sides:
    train, test = split_rows(spool.hashes(rows), options)
    _count_dropped(len(rows) - len(train) - len(test), COPIES, stats)
    return _held_out(rows[train], rows[test], stats)


def _split_by_documents(
    spool: Spool, documents: Spool, hashes: np.ndarray, copies: _Copies, stats: DatasetStats, options: DataOptions
) -> Sides:
    numbers = np.arange(len(hashes))
    held = _split_documents(hashes, documents.lengths(numbers), copies, options.text_rechunk_size, options)
    stats.dropped += Counter({COPIES: int(held.is_held_out.sum()) - len(held.test)})
    stats.dropped += Counter({"copies of the end of a document that is held out for validation": len(held.cut[1:])})

    # A chunk ends where a document's end was cut off, since what follows there does not continue it.
    trained, parts = np.flatnonzero(~held.is_held_out), []
    for index, part in enumerate(np.split(trained, np.searchsorted(trained, held.cut, side="right"))):
        runs = documents.runs(part, held.cut_tokens if index < len(held.cut) else 0)
        parts.append(_chunks(spool, runs, stats, options))
    train = _required(np.concatenate(parts), stats, options)
    ends = (
        Tokenized(whole.tokens[-held.cut_tokens :], whole.mask[-held.cut_tokens :])
        for whole in documents.runs(held.cut[-1:])
    )
    test = _chunks(spool, chain(ends, documents.runs(held.test)), stats, options)

    is_copy = HashSet(spool.hashes(test)).contains(spool.hashes(train))
    if is_copy.all():  # The text only repeats itself.
        train, test = np.concatenate([train, test]), test[:0]
    else:
        train = _without(train, is_copy, COPIES, stats)
    return _held_out(train[_split_order(len(train), options)], test, stats)


def _chunks(spool: Spool, runs: Iterator[Tokenized], stats: DatasetStats, options: DataOptions) -> np.ndarray:
    return spool.extend_with(training_rows(runs, options, stats))


def _held_out(train: np.ndarray, test: np.ndarray, stats: DatasetStats) -> Sides:
    stats.arrangement.append(f"held out {len(test):,} of them for validation (data.test_split)")
    return Sides(train, test)


def _with_own_test(train: np.ndarray, test: np.ndarray, stats: DatasetStats, options: DataOptions) -> Sides:
    if not len(test):
        raise _all_validation_is_trained(stats, options)
    for key in changed_keys(options, ("test_split", "test_split_shuffle")):
        log.warning(f"data.{key} has no effect: the source has validation data of its own.")
    return Sides(train, test, has_own_test=True)


def _without(rows: np.ndarray, is_dropped: np.ndarray, reason: str, stats: DatasetStats) -> np.ndarray:
    _count_dropped(int(is_dropped.sum()), reason, stats)
    return rows[~is_dropped]


def _count_dropped(count: int, reason: str, stats: DatasetStats) -> None:
    stats.dropped += Counter({reason: count})  # Adding to a Counter leaves out a count of zero.
    stats.kept -= count


def _warn_of_empty(test: Documents | None) -> None:
    if test:
        log.warning(
            f"Nothing is left of the source's validation data ({test.stats.summary()}), "
            "so data.test_split holds out training rows instead."
        )


def _required(rows: np.ndarray, stats: DatasetStats, options: DataOptions) -> np.ndarray:
    if not len(rows):
        key = "source_data_dir" if options.source_data_dir else "source"
        raise UserError(
            f"Nothing is left to train on from data.{key} ({getattr(options, key)}): {stats.summary()}.\n"
            "Check its files, and change any setting that is named here."
        )
    return rows


def split_rows(hashes: np.ndarray, options: DataOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the training rows and of the test rows. If all rows are equal, all are trained."""
    distinct = _Copies(hashes).distinct
    wanted, order = _rows_wanted(distinct, len(hashes), options), _split_order(len(hashes), options)
    if distinct == 1:
        return order, order[:0]
    test = _first_distinct(order if options.test_split_shuffle else order[::-1], hashes, np.ones_like, wanted)
    is_held_out = HashSet(hashes[test]).contains(hashes)
    return order[~is_held_out[order]], test if options.test_split_shuffle else test[::-1]


def _split_documents(
    hashes: np.ndarray, lengths: np.ndarray, copies: _Copies, size: int, options: DataOptions
) -> _HeldOutDocuments:
    """Choose about as many tokens as `split_rows` would, among documents that are yet to be cut into chunks."""
    usual, distinct_tokens, is_phrase = copies.median, 0.0, np.zeros(len(hashes), bool)
    for first in range(0, len(hashes), _BLOCK):
        part = slice(first, first + _BLOCK)
        counts = copies.counts(hashes[part])
        distinct_tokens += float((lengths[part] / counts).sum())
        is_phrase[part] = (lengths[part] < _PHRASE_TOKENS) & (counts > 2 * usual)
    tokens = round(distinct_tokens)
    wanted = _tokens_wanted(tokens, int(lengths.sum()), size, options)
    order = _split_order(len(hashes), options)[:: 1 if options.test_split_shuffle else -1]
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
    return _HeldOutDocuments(np.sort(test), HashSet(hashes[test]).contains(hashes), cut, cut_tokens)


def _split_order(count: int, options: DataOptions) -> np.ndarray:
    return np.random.default_rng(_SPLIT_SEED).permutation(count) if options.test_split_shuffle else np.arange(count)


def _first_distinct(
    candidates: np.ndarray, hashes: np.ndarray, sizes: Callable[[np.ndarray], np.ndarray], total: int
) -> np.ndarray:
    """Return the first distinct candidates whose sizes add up to `total`, without scanning them all."""
    count = 1024
    while True:
        firsts = candidates[np.sort(np.unique(hashes[candidates[:count]], return_index=True)[1])]
        reached = np.cumsum(sizes(firsts))
        if reached[-1] >= total or count >= len(candidates):
            return firsts[: np.searchsorted(reached, total) + 1]
        count *= 2


def _rows_wanted(distinct: int, total: int, options: DataOptions) -> int:
    """Count the test rows, at least one. If there are too few distinct rows, scale the count down with them."""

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
    """Count the test tokens: whole chunks, unless rounding up would take much of a small text."""
    chunks = _rows_wanted(max(1, math.ceil(distinct / size)), max(1, math.ceil(total / size)), options)
    least = (chunks - 1) * size if isinstance(options.test_split, int) else math.ceil(options.test_split * distinct)
    return min(chunks * size, max(least + 1, distinct // 10))
