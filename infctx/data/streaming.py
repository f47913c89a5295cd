"""Samples straight from the source, for a corpus too large to prepare."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np

from infctx.config.data import DataOptions
from infctx.console import without_warnings
from infctx.data import checks, version_1
from infctx.data.formats.key_checks import check_columns
from infctx.data.formats.notices import Notices
from infctx.data.holdout.overlap import Passages, hash_tokens
from infctx.data.holdout.splitting import COPIES, other_validation_remedy
from infctx.data.pipeline import source_documents, tokenizer_for
from infctx.data.resumed import ResumedRun
from infctx.data.sources.open import Source, effective_options, open_source
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import Sample, from_rows
from infctx.data.store.fingerprint import fingerprint
from infctx.data.tokenize import Tokenized
from infctx.data.transform import shape, shaped_documents, training_rows
from infctx.data.version_1_rows import RowWatch
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NEED_ALL_ROWS = (
    "packing_enable",
    "sort_by_length",
    "reverse_train_dataset_before_save",
    "dataloader_swap_train_test_split",
)
_GLANCE_BYTES = 1 << 16
_FEWEST_TOKENS = 6
_IDLE_KEYS = ("data_path", "test_split", "test_split_shuffle", "skip_datapath_setup")


class StreamedData:
    """Sample n depends on the seed, the source and n alone. Every rank reads them all, and trains on its share."""

    is_sorted = False

    def __init__(self, options: DataOptions, vocab_size: int | None, resumed: ResumedRun | None = None) -> None:
        _check_options(options)
        self._source = open_source(options, streaming=True)
        options = effective_options(options, self._source)
        self._options, self._vocab_size = options, vocab_size
        self._tokenizer = tokenizer_for(options, vocab_size)
        self.tokenizer: str | None = self._tokenizer.name
        check_columns(self._source, options)
        self._validation = _Validation(self._source.test, self._tokenizer, options)
        self.test = self._validation.split
        checks.check_token_ids(self.test, vocab_size, self.tokenizer)
        self.fingerprint: str | None = self._fingerprint(fingerprint, self._source.files, self._source.identity)
        self._skips_validation_data = True
        if resumed and resumed.trains and resumed.fingerprint != self.fingerprint:
            self._resume_version_1(resumed)
        self.account = DatasetStats()
        """Of the pass over the source that is under way."""

    def samples(self, seed: int | None, skip: int) -> Iterator[Sample]:
        """Endless, from sample number `skip` on, and in the source's order without a `seed`."""
        if skip:
            log.info(f"Reading past the {skip:,} samples that are already trained.")
        return islice(self._passes(seed), skip, None)

    def _fingerprint(
        self, digest: Callable[[list[str], Tokenizer, DataOptions], str], files: list[Path], identity: str
    ) -> str:
        options = self._options
        order = f"{options.streaming_shuffle_rows} {options.dataloader_shuffle_training}"
        settings = digest([*map(_glance, files), identity], self._tokenizer, options)
        return hashlib.sha256((settings + order).encode()).hexdigest()

    def _resume_version_1(self, resumed: ResumedRun) -> None:
        """Go on with exactly the samples of version 1, if that is what the run had and they can still be made."""
        source = self._source
        if resumed.fingerprint != self._fingerprint(version_1.fingerprint, *version_1.files_and_identity(source)):
            return
        if self._options.source in ("csv", "tsv"):  # Version 1 kept the space after a separator.
            parameters = {"skipinitialspace": False, **(self._options.source_dataset_params or {})}
            with without_warnings():
                source = open_source(replace(self._options, source_dataset_params=parameters), streaming=True)
        watch = RowWatch(source, self._options, resumed)
        if watch.first_rows_are_unchanged():
            self.fingerprint, self._source = resumed.fingerprint, replace(source, read=watch.rows)
            self._skips_validation_data = False

    def _rows(self, notices: Notices) -> Iterator[Tokenized]:
        options, account = self._options, self.account
        pieces = source_documents(self._source, self._tokenizer, options, account, is_train=True, notices=notices)
        if not (self._skips_validation_data and self.test):
            return shape(pieces, options, account)
        return self._validation.other_rows(shaped_documents(pieces, options, account), account)

    def _passes(self, seed: int | None) -> Iterator[Sample]:
        notices = Notices()
        for number in count():
            self.account = DatasetStats()
            samples: Iterator[Sample] = (self._checked(index, row) for index, row in enumerate(self._rows(notices)))
            if seed is not None:
                samples = _shuffled(
                    samples, self._options.streaming_shuffle_rows, np.random.default_rng([seed, number])
                )
            if (first := next(samples, None)) is None:
                is_overlap = COPIES in self.account.dropped
                remedy = other_validation_remedy(self._options) if is_overlap else "Change the setting named."
                raise UserError(f"Nothing is left to train on: {self.account.summary()}. {remedy}")
            yield first
            yield from samples
            log.warning(f"The stream has ended ({self.account.summary()}), so pass {number + 2} over it begins.")

    def _checked(self, index: int, row: Tokenized) -> Sample:
        if self._vocab_size is not None and not 0 <= row.tokens.min() <= row.tokens.max() < self._vocab_size:
            checks.check_token_ids(from_rows([row], f"the stream's sample {index:,}"), self._vocab_size, self.tokenizer)
        return Sample(index, row.tokens.astype(np.int64), row.mask.astype(bool))


class _Validation:
    """A stream's test rows. The stream cannot be searched ahead, so their copies are skipped as they come."""

    def __init__(self, source: Source | None, tokenizer: Tokenizer, options: DataOptions) -> None:
        self._options = options
        self._hashes: set[int] = set()
        self._has_warned = False
        rows: list[Tokenized] = []
        if source is None:
            log.warning("There is no validation: a stream needs data.validation_data_dir or a test split for that.")
        else:
            account = DatasetStats()
            pieces = source_documents(source, tokenizer, options, account, is_train=False)
            documents = self._noting(shaped_documents(pieces, options, account))
            rows = list(islice(training_rows(documents, options, account), options.streaming_validation_rows))
            if not rows:
                log.warning(f"There is no validation: nothing is left of its data ({account.summary()}).")
        self.split = from_rows(rows, "the validation data")
        self._hashes.update(hash_tokens(row.tokens) for row in rows)
        self._text = Passages(np.concatenate([row.tokens for row in rows])) if rows and options.chunk_size else None

    def other_rows(self, documents: Iterable[Tokenized], account: DatasetStats) -> Iterator[Tokenized]:
        """The training rows of these documents, without copies of the validation data."""
        if self._options.chunk_size:
            documents = self._other_documents(documents, account)
        for row in training_rows(documents, self._options, account):
            if hash_tokens(row.tokens) in self._hashes or (self._text is not None and row.tokens in self._text):
                account.kept -= 1
                self._count(account)
            else:
                yield row

    def _noting(self, documents: Iterable[Tokenized]) -> Iterator[Tokenized]:
        for piece, key in _with_document_hashes(documents):
            if key is not None and self._options.chunk_size:
                self._hashes.add(key)
            yield piece

    def _other_documents(self, documents: Iterable[Tokenized], account: DatasetStats) -> Iterator[Tokenized]:
        for piece, key in _with_document_hashes(documents):
            if key in self._hashes:
                self._count(account)
            else:
                yield piece

    def _count(self, account: DatasetStats) -> None:
        account.dropped[COPIES] += 1
        if not self._has_warned:
            self._has_warned = True
            log.warning("The stream holds copies of validation rows. They are not trained, and each pass counts them.")


def _with_document_hashes(pieces: Iterable[Tokenized]) -> Iterator[tuple[Tokenized, int | None]]:
    """There is no hash for the pieces of a long document, or for a few tokens that any text may hold."""
    is_first = True
    for piece in pieces:
        is_whole = is_first and not piece.continues and len(piece.tokens) >= _FEWEST_TOKENS
        yield piece, hash_tokens(piece.tokens) if is_whole else None
        is_first = not piece.continues


def _glance(file: Path) -> str:
    """The size and both ends stand in for the content, which is too much to read ahead of the run."""
    size = file.stat().st_size
    with file.open("rb") as content:
        start = content.read(_GLANCE_BYTES)
        content.seek(max(0, size - _GLANCE_BYTES))
        return f"{size} {hashlib.sha256(start + content.read()).hexdigest()}"


def _shuffled(samples: Iterator[Sample], size: int, rng: np.random.Generator) -> Iterator[Sample]:
    waiting = list(islice(samples, size))
    for sample in samples:
        index = rng.integers(size)
        drawn, waiting[index] = waiting[index], sample
        yield drawn
    yield from (waiting[index] for index in rng.permutation(len(waiting)))


def require_streamable_source(options: DataOptions) -> None:
    if options.source is None or options.datapack_config_path:
        raise UserError("data.streaming needs a data.source, and does not work with a datapack.")


def _check_options(options: DataOptions) -> None:
    require_streamable_source(options)
    for key in _NEED_ALL_ROWS:
        if getattr(options, key):
            raise UserError(f"data.{key} needs all rows at once, so it does not work with data.streaming. Remove one.")
    for key in ("dataset_offset", "dataset_length"):
        if 0 < getattr(options, key) < 1:
            raise UserError(f"data.{key} is a fraction, but a stream's length is unknown. Give a number of rows.")
    if idle := [key for key in _IDLE_KEYS if getattr(options, key) != getattr(DataOptions, key)]:
        log.warning(f"With data.streaming, these keys have no effect: {', '.join(idle)}.")
