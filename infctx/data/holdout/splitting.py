"""From a source's documents to training rows and test rows that have no content in common."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.checks import changed_keys
from infctx.data.holdout.overlap import HashSet, copied_passages, found_in
from infctx.data.holdout.selection import Copies, split_documents, split_order, split_rows
from infctx.data.stats import DatasetStats
from infctx.data.store.spool import Spool, spooling
from infctx.data.transform import shaped_documents, training_rows
from infctx.data.types import Tokenized
from infctx.errors import UserError

log = logging.getLogger(__name__)

COPIES = "copies of what is held out for validation"
OVERLAP = "validation rows that are also training data"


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


def split_whole(spool: Spool, train: Documents, test: Documents | None, options: DataOptions) -> Sides:
    """Fill the spool with a row for each document."""

    def rows(part: Documents) -> np.ndarray:
        documents = shaped_documents(part.pieces, options, part.stats)
        return spool.extend_with(training_rows(documents, options, part.stats))

    train_rows = _required(rows(train), train.stats, options)
    if test and len(test_rows := rows(test)):
        is_trained = found_in(spool.hashes(test_rows), [spool.hashes(train_rows)])
        return _with_own_test(train_rows, _without(test_rows, is_trained, OVERLAP, test.stats), test.stats, options)
    _warn_of_empty(test)
    return _split_by_rows(spool, train_rows, train.stats, options)


def split_rechunked(
    spool: Spool, scratch: Path, train: Documents, test: Documents | None, end_token: int, options: DataOptions
) -> Sides:
    """Fill the spool with chunks. Copies of a document are cut at other places, so documents are compared first."""
    # A text file may hold many documents, with the end token between them.
    separator = end_token if options.source == "text" else None
    with spooling(scratch / "documents") as documents:
        numbers = documents.extend_with(shaped_documents(train.pieces, options, train.stats), separator)
        hashes = documents.hashes(_required(numbers, train.stats, options))
        if test:
            others = documents.extend_with(shaped_documents(test.pieces, options, test.stats), separator)
            is_trained = found_in(documents.hashes(others), [hashes])
            test.stats.dropped += Counter({"validation documents that are also training data": int(is_trained.sum())})
            test_rows = _chunks(spool, documents.runs(others[~is_trained]), test.stats, options)
            if len(test_rows) or is_trained.any():
                train_rows = _chunks(spool, documents.runs(numbers), train.stats, options)
                _required(train_rows, train.stats, options)
                is_trained = found_in(spool.hashes(test_rows), [spool.hashes(train_rows)])
                is_trained |= copied_passages(map(spool.row, test_rows), [documents.text(numbers)])
                test_rows = _without(test_rows, is_trained, OVERLAP, test.stats)
                return _with_own_test(train_rows, test_rows, test.stats, options)
        _warn_of_empty(test)
        if (copies := Copies(hashes)).distinct < len(hashes):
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
    spool: Spool, documents: Spool, hashes: np.ndarray, copies: Copies, stats: DatasetStats, options: DataOptions
) -> Sides:
    numbers = np.arange(len(hashes))
    held = split_documents(hashes, documents.lengths(numbers), copies, options.text_rechunk_size, options)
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
    return _held_out(train[split_order(len(train), options)], test, stats)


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
