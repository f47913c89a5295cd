"""Tokenize a source into training and validation rows that have no content in common.

`test_split` counts each distinct row once, and every copy of a validation row is kept out of training.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from fractions import Fraction
from itertools import chain

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.checks import warn_of_no_effect
from infctx.data.overlap import HashSet, copied_passages, found_in, sorted_distinct
from infctx.data.parallel import training_documents
from infctx.data.preference import prompt_hashes
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import token_progress
from infctx.data.store.spool import Spool
from infctx.data.transform import SourceRows, shape, shaped_documents, training_rows
from infctx.data.types import Tokenized
from infctx.errors import UserError

log = logging.getLogger(__name__)

COPIES = "copies of what is held out for validation"

# With this seed the validation rows are the ones that RWKV-infctx-trainer picks from as many rows.
_SPLIT_SEED = 42
# A document below this many tokens that recurs far more often than the others is a stock phrase, such as a heading.
_PHRASE_TOKENS = 32
_TOKENS_PER_UPDATE = 1 << 18

Sides = tuple[np.ndarray, np.ndarray]
"""The numbers of the training rows and of the validation rows."""


class Holdout:
    """Fills a spool from a source and splits its rows. `test_stats` is for the source's own validation data."""

    def __init__(self, spool: Spool, source_rows: SourceRows) -> None:
        self._spool, self._source_rows, self._options = spool, source_rows, source_rows.options
        self.stats, self.test_stats = DatasetStats(), DatasetStats()
        self.has_own_test = False

    def split(self) -> Sides:
        if self._options.joins_documents:
            with closing(Spool(self._spool.directory)) as documents:
                return self._split_rechunked(documents)
        train, test = self._tokenize_into(self._spool)
        return self._with_own_test(train, test, self._spool.texts(train)) if len(test) else self._split_by_rows(train)

    def _split_rechunked(self, documents: Spool) -> Sides:
        """Copies of a document are cut at other places, so the documents are compared before they are cut."""
        own, others = self._tokenize_into(documents)
        hashes = documents.hashes(own)
        is_trained = found_in(documents.hashes(others), [hashes])
        self.test_stats.drop(is_trained.sum(), "validation documents that are also training data")
        test = self._chunks(documents.pieces(others[~is_trained]), self.test_stats)
        has_own_test = len(test) > 0 or is_trained.any()
        if not has_own_test and len(sorted_distinct(hashes)) < len(hashes):
            return self._split_by_documents(documents, hashes)
        train = self._required(self._chunks(documents.pieces(own), self.stats))
        return self._with_own_test(train, test, documents.texts(own)) if has_own_test else self._split_by_rows(train)

    def _with_own_test(self, train: np.ndarray, test: np.ndarray, training_text: Iterable[np.ndarray]) -> Sides:
        options = self._options
        is_trained = found_in(self._hashes(test), [self._hashes(train)])
        if options.chunk_size:
            is_trained |= copied_passages(map(self._spool.row, test), training_text)
        overlap = "whose prompt is also in the" if options.preference_rows else "that are also"
        _drop_kept(self.test_stats, is_trained.sum(), f"validation rows {overlap} training data")
        if is_trained.all():
            raise UserError(
                f"All of the validation data is also training data ({self.test_stats.summary()}), so it would measure "
                f"nothing.\n{other_validation_remedy(options)}"
            )
        warn_of_no_effect(options, ["test_split", "test_split_shuffle"], "the source has validation data of its own")
        self.has_own_test = True
        return train, test[~is_trained]

    def _split_by_rows(self, rows: np.ndarray) -> Sides:
        train, test = (rows[side] for side in split_rows(self._hashes(rows), self._options))
        if self._options.preference_rows:  # The other rows with a held-out prompt are no copies, so they validate too.
            test = np.setdiff1d(rows, train)
        _drop_kept(self.stats, len(rows) - len(train) - len(test), COPIES)
        return self._held_out(train, test)

    def _split_by_documents(self, documents: Spool, hashes: np.ndarray) -> Sides:
        chosen, cut, cut_tokens = _choose_documents(hashes, documents.lengths(np.arange(len(hashes))), self._options)
        trained = np.flatnonzero(~HashSet(hashes[chosen]).contains(hashes))
        self.stats.drop(len(hashes) - len(trained) - len(chosen), COPIES)
        self.stats.drop(len(cut[1:]), "copies of the end of a document that is held out for validation")

        # A chunk ends where a document's end was cut off, since what follows there does not continue it.
        *shortened, rest = np.split(trained, np.searchsorted(trained, cut, side="right"))
        parts = [*(documents.pieces(part, without_last=cut_tokens) for part in shortened), documents.pieces(rest)]
        train = self._required(np.concatenate([self._chunks(part, self.stats) for part in parts]))
        end = (Tokenized(each.tokens[-cut_tokens:], each.mask[-cut_tokens:]) for each in documents.pieces(cut[-1:]))
        test = self._chunks(chain(end, documents.pieces(chosen)), self.stats)

        is_copy = HashSet(self._spool.hashes(test)).contains(self._spool.hashes(train))
        if is_copy.all():  # The text only repeats itself.
            train, test = np.concatenate([train, test]), test[:0]
        else:
            _drop_kept(self.stats, is_copy.sum(), COPIES)
            train = train[~is_copy]
        return self._held_out(train[_split_order(len(train), self._options)], test)

    def _held_out(self, train: np.ndarray, test: np.ndarray) -> Sides:
        if self._source_rows.source.test:
            log.warning(
                f"Nothing is left of the source's validation data ({self.test_stats.summary()}), "
                "so data.test_split holds out training rows instead."
            )
        self.stats.arrangement.append(f"held out {len(test):,} of them for validation (data.test_split)")
        return train, test

    def _tokenize_into(self, spool: Spool) -> Sides:
        """Spool the source and its own validation data: as rows, or as documents if those are yet to be joined."""
        rows, options, end_token = self._source_rows, self._options, self._source_rows.tokenizer.end_token

        def spooled(documents: Iterable[Tokenized], title: str, stats: DatasetStats) -> np.ndarray:
            pieces = _with_progress(documents, title, stats)
            if not options.joins_documents:
                return spool.extend_with(shape(pieces, end_token, options, stats))
            return spool.extend_with(shaped_documents(pieces, end_token, options, stats), options.separator(end_token))

        train = self._required(spooled(training_documents(rows, self.stats), "Tokenizing", self.stats))
        if not rows.source.test:
            return train, train[:0]
        test = rows.documents(self.test_stats, is_train=False)
        return train, spooled(test, "Tokenizing the validation data", self.test_stats)

    def _chunks(self, pieces: Iterable[Tokenized], stats: DatasetStats) -> np.ndarray:
        return self._spool.extend_with(training_rows(pieces, self._options, stats))

    def _hashes(self, rows: np.ndarray) -> np.ndarray:
        return prompt_hashes(self._spool, rows) if self._options.preference_rows else self._spool.hashes(rows)

    def _required(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            key = "source_data_dir" if self._options.source_data_dir else "source"
            raise UserError(
                f"Nothing is left to train on from data.{key} ({getattr(self._options, key)}): "
                f"{self.stats.summary()}.\nCheck its files, and change any setting that is named here."
            )
        return rows


def other_validation_remedy(options: DataOptions) -> str:
    if options.validation_data_dir:
        return "Name other rows in data.validation_data_dir, or remove that key."
    if options.source_validation_split:
        return "Name another split in data.source_validation_split, or remove that key."
    return (
        "Name other rows in data.validation_data_dir, or read the training files alone, "
        "as in data.source_dataset_params: {data_files: 'train*'}."
    )


def _with_progress(pieces: Iterable[Tokenized], title: str, stats: DatasetStats) -> Iterator[Tokenized]:
    with token_progress(title) as bar:
        tokens = 0
        for piece in pieces:
            if (tokens := tokens + len(piece.tokens)) >= _TOKENS_PER_UPDATE:
                bar.set_postfix_str(f"{stats.rows_read:,} rows read", refresh=False)
                bar.update(tokens)
                tokens = 0
            yield piece


def _drop_kept(stats: DatasetStats, count: int, reason: str) -> None:
    stats.drop(count, reason)
    stats.kept -= int(count)


def split_rows(hashes: np.ndarray, options: DataOptions) -> Sides:
    """Split rows by their hashes, and return their indices. If all rows are equal, all are trained."""
    distinct = len(sorted_distinct(hashes))
    wanted, order = _rows_wanted(distinct, len(hashes), options), _split_order(len(hashes), options)
    if distinct == 1:
        return order, order[:0]
    test = _first_distinct(order if options.test_split_shuffle else order[::-1], hashes, np.ones_like, wanted)
    is_held_out = HashSet(hashes[test]).contains(hashes)
    return order[~is_held_out[order]], test if options.test_split_shuffle else test[::-1]


def _choose_documents(
    hashes: np.ndarray, lengths: np.ndarray, options: DataOptions
) -> tuple[np.ndarray, np.ndarray, int]:
    """Choose about as many tokens as `split_rows` would, among documents that are yet to be cut into chunks.

    Return one copy of each document that is held out whole, all copies of one long document of which only the end is
    held out, and the length of that end.
    """
    firsts, copies = np.unique(hashes, return_index=True, return_counts=True)[1:]
    tokens, size = int(lengths[firsts].sum()), options.text_rechunk_size
    chunks = _rows_wanted(max(1, math.ceil(tokens / size)), max(1, math.ceil(lengths.sum() / size)), options)
    # Whole chunks, unless rounding up would take much of a small text.
    least = (chunks - 1) * size if isinstance(options.test_split, int) else math.ceil(options.test_split * tokens)
    wanted = min(chunks * size, max(least + 1, tokens // 10))

    # Holding out a stock phrase would take it out of the whole training text.
    phrases = firsts[(lengths[firsts] < _PHRASE_TOKENS) & (copies > 2 * np.quantile(copies, 0.5, method="lower"))]
    is_phrase = HashSet(hashes[phrases]).contains(hashes)
    order = _split_order(len(hashes), options)[:: 1 if options.test_split_shuffle else -1]
    test = _first_distinct(order[~is_phrase[order]], hashes, lengths.__getitem__, wanted)

    last, takes_all = test[-1], len(test) == len(firsts)
    copies_of_last, missing = np.flatnonzero(hashes == hashes[last]), wanted - int(lengths[test[:-1]].sum())
    stays_whole = len(copies_of_last) > 1 and lengths[last] <= tokens / 10 and not takes_all
    if lengths[last] > max(size, missing) and not stays_whole:
        return np.sort(test[:-1]), copies_of_last, missing
    return np.sort(test[:-1] if takes_all else test), test[:0], 0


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
    """Count the validation rows, at least one. If there are too few distinct rows, scale the count down with them."""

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
