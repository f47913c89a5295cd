"""Train straight from the source, for a corpus that is too large to prepare."""

import json
import logging
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np

from infctx.config.data import DataOptions
from infctx.data import format_1
from infctx.data.checks import warn_of_no_effect
from infctx.data.holdout import COPIES, other_validation_remedy
from infctx.data.overlap import Passages, hash_tokens
from infctx.data.parallel import Ranks, shared_documents
from infctx.data.sources.row import START, Place
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import check_token_ids, from_rows
from infctx.data.store.fingerprint import ResumedRun, digest, fingerprint, partial_hash, stream_fingerprint
from infctx.data.transform import SourceRows, shaped_documents, training_rows
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError

log = logging.getLogger(__name__)

_NEED_ALL_ROWS = (
    "packing_enable",
    "sort_by_length",
    "reverse_train_dataset_before_save",
    "dataloader_swap_train_test_split",
)
_FEWEST_TOKENS = 6
_DRAWS_AT_ONCE = 1 << 20
_IGNORED_KEYS = ("data_path", "test_split", "test_split_shuffle", "skip_datapath_setup")


class Position(NamedTuple):
    """Where a sample starts in the source. A resumed run refills its shuffle buffer from the oldest one in it."""

    stream: str
    """Identifies the stream in which it holds."""
    passes: int = 0
    """The number of earlier passes over the source."""
    earlier: int = 0
    """The number of samples in those."""
    sample: int = 0
    """The sample's number in its pass, before shuffling."""
    place: Place = START
    tokens: int = 0
    """The tokens between `place` and the sample, apart from those of dropped documents."""

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> "Position":
        saved = json.loads(text)
        return cls(**saved | {"place": Place(*saved["place"])})


class StreamedData:
    """An endless stream in which sample n depends only on the seed, the source and n. Every rank gets all of it."""

    is_sorted = False

    def __init__(self, options: DataOptions, vocab_size: int | None, resumed: ResumedRun | None = None) -> None:
        _check_options(options)
        self._input = rows = SourceRows.open(options, vocab_size)
        self._options, self._vocab_size = rows.options, vocab_size
        self.tokenizer: str | None = rows.tokenizer.name
        validation = _Validation(rows)
        self._unread: set[str] = set()
        self._log_unread(validation.stats)
        self.test = validation.split
        self._validation = validation if self.test else None
        check_token_ids(self.test, vocab_size, self.tokenizer)
        marks = [*map(partial_hash, rows.source.files), rows.source.identity]
        self.fingerprint: str | None = stream_fingerprint(fingerprint(marks, rows.tokenizer, rows.options), options)
        differs = resumed and resumed.trains and resumed.fingerprint != self.fingerprint
        if resumed and differs and (source := format_1.resumed_stream(rows, resumed)):
            self.fingerprint, self._input = resumed.fingerprint, replace(rows, source=source)
            self._validation = None  # Format 1 trained on copies of the validation rows.
        self.stats = DatasetStats()
        """The statistics of the current pass over the source."""
        self.position: Position | None = None
        """A position from which `samples` can reach the sample that it yielded last, and any later one."""

    def samples(
        self, seed: int | None, skip: int, position: Position | None = None, ranks: Ranks | None = None
    ) -> Iterator[Sample]:
        """Yield samples without end from number `skip` on, in the source's order if there is no `seed`.

        `position` and `ranks` only save work. All of the ranks must take the same samples at the same point.
        """
        # These decide what the numbers in a position mean. allow_mismatch lets a run resume after they have changed.
        stream = digest([self.fingerprint, seed, self._options.streaming_validation_rows])
        if position is None or position.stream != stream:
            position = Position(stream)
            if skip:
                log.info(f"Reading past the {skip:,} samples that are already trained.")
        else:
            log.info(f"The stream continues after the {skip:,} samples that are already trained.")
        return self._passes(seed, skip, position, ranks or Ranks())

    def _passes(self, seed: int | None, skip: int, start: Position, ranks: Ranks) -> Iterator[Sample]:
        while True:
            self.stats = DatasetStats(selection=["since the run resumed"] if start.sample else [])
            unused: OrderedDict[int, Position] = OrderedDict()
            samples: Iterator[Sample | None] = self._in_source_order(start, ranks, unused)
            number = start.earlier + start.sample
            if seed is not None:
                size, rng = self._options.streaming_shuffle_rows, np.random.default_rng([seed, start.passes])
                samples, number = _shuffled(samples, size, rng, start.sample), number - min(size, start.sample)
            for sample in samples:
                if number >= skip:
                    assert sample is not None, "The stream's position lies after a sample that is not trained yet."
                    self.position = next(iter(unused.values()))
                    yield sample
                if sample is not None:
                    del unused[sample.row]
                number += 1
            if number == start.earlier:
                is_overlap = COPIES in self.stats.dropped
                remedy = other_validation_remedy(self._options) if is_overlap else "Change the setting named."
                raise UserError(f"Nothing is left to train on: {self.stats.summary()}. {remedy}")
            start = Position(start.stream, start.passes + 1, number)
            log.warning(f"The stream has ended ({self.stats.summary()}), so pass {start.passes + 1} over it begins.")

    def _in_source_order(self, start: Position, ranks: Ranks, positions: dict[int, Position]) -> Iterator[Sample]:
        """Yield the rest of a pass, and note the position of each sample under its index."""
        options, stats, validation = self._options, self.stats, self._validation
        # Tokens are counted from `start.place` on, in the documents that reach `training_rows`.
        blocks: deque[tuple[int, Place]] = deque()
        tokens = 0

        def documents() -> Iterator[Tokenized]:
            nonlocal tokens
            for place, pieces in shared_documents(self._input, stats, ranks, start.place):
                blocks.append((tokens, place))
                self._log_unread(stats)
                pieces = shaped_documents(pieces, self._input.tokenizer.end_token, options, stats)
                for piece in validation.other_documents(pieces, stats) if validation and options.chunk_size else pieces:
                    used, tokens = start.tokens - tokens, tokens + len(piece.tokens)
                    if used <= 0:
                        yield piece
                    elif used < len(piece.tokens):
                        yield piece._replace(tokens=piece.tokens[used:], mask=piece.mask[used:])

        rows = training_rows(documents(), options, stats)
        for index, row in enumerate(validation.other_rows(rows, stats) if validation else rows, start.sample):
            if options.joins_documents:
                first = start.tokens + (stats.chunks - 1) * options.text_rechunk_size
            else:
                first = tokens - len(row.tokens)
            while len(blocks) > 1 and blocks[1][0] <= first:
                blocks.popleft()
            before, place = blocks[0]
            positions[index] = Position(start.stream, start.passes, start.earlier, index, place, first - before)
            yield self._checked(index, row)

    def _log_unread(self, stats: DatasetStats) -> None:
        """Name the unread fields as they appear, since a stream's statistics may never be printed."""
        if new := [name for name in stats.unread if name not in self._unread]:
            self._unread.update(new)
            log.info(f"Left unread: {', '.join(new)}.")

    def _checked(self, index: int, row: Tokenized) -> Sample:
        if self._vocab_size is not None and not 0 <= row.tokens.min() <= row.tokens.max() < self._vocab_size:
            check_token_ids(from_rows([row], f"the stream's sample {index:,}"), self._vocab_size, self.tokenizer)
        return Sample(index, row.tokens.astype(np.int64), row.mask.astype(bool))


class _Validation:
    """A stream's validation rows. The stream cannot be searched ahead, so their copies are skipped as they come."""

    def __init__(self, source_rows: SourceRows) -> None:
        options, self._warn = source_rows.options, source_rows.source.warn
        self._hashes: set[int] = set()
        self.stats = stats = DatasetStats()
        rows: list[Tokenized] = []
        if source_rows.source.test is None:
            log.warning("There is no validation: a stream needs data.validation_data_dir or a test split for that.")
        else:
            pieces = source_rows.documents(stats, is_train=False)
            documents = shaped_documents(pieces, source_rows.tokenizer.end_token, options, stats)
            documents = self._noting(documents) if options.chunk_size else documents
            rows = list(islice(training_rows(documents, options, stats), options.streaming_validation_rows))
            if not rows:
                log.warning(f"There is no validation: nothing is left of its data ({stats.summary()}).")
        self.split = from_rows(rows, "the validation data")
        self._hashes.update(hash_tokens(row.tokens) for row in rows)
        self._text = Passages(np.concatenate([row.tokens for row in rows])) if rows and options.chunk_size else None

    def other_rows(self, rows: Iterable[Tokenized], stats: DatasetStats) -> Iterator[Tokenized]:
        """Yield the training rows that are not copies of the validation data."""
        for row in rows:
            if hash_tokens(row.tokens) in self._hashes or (self._text is not None and row.tokens in self._text):
                stats.kept -= 1
                self._count(stats)
            else:
                yield row

    def _noting(self, documents: Iterable[Tokenized]) -> Iterator[Tokenized]:
        for piece, key in _with_document_hashes(documents):
            if key is not None:
                self._hashes.add(key)
            yield piece

    def other_documents(self, documents: Iterable[Tokenized], stats: DatasetStats) -> Iterator[Tokenized]:
        for piece, key in _with_document_hashes(documents):
            if key in self._hashes:
                self._count(stats)
            else:
                yield piece

    def _count(self, stats: DatasetStats) -> None:
        stats.dropped[COPIES] += 1
        self._warn("The stream holds copies of validation rows. They are not trained, and each pass counts them.")


def _with_document_hashes(pieces: Iterable[Tokenized]) -> Iterator[tuple[Tokenized, int | None]]:
    """Pair each piece with its hash, or None for part of a long document or for a very short one."""
    is_first = True
    for piece in pieces:
        is_whole = is_first and not piece.continues and len(piece.tokens) >= _FEWEST_TOKENS
        yield piece, hash_tokens(piece.tokens) if is_whole else None
        is_first = not piece.continues


def _shuffled(
    samples: Iterator[Sample | None], size: int, rng: np.random.Generator, missing: int
) -> Iterator[Sample | None]:
    """Shuffle in a buffer. `samples` lacks the first `missing` of its pass, and None stands for the last of those."""
    for done in range(size, missing, _DRAWS_AT_ONCE):
        rng.integers(size, size=min(_DRAWS_AT_ONCE, missing - done))  # The same as that many single draws.
    waiting = list(islice(chain(repeat(None, min(size, missing)), samples), size))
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
    warn_of_no_effect(options, _IGNORED_KEYS, "streaming is true")
