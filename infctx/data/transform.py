"""Turn a source's documents into training rows: offset and length, the prefix mask, size limits and rechunking."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.checks import check_columns, warn_of_ignored_building_keys
from infctx.data.formats.detect import RowReader
from infctx.data.preference import preference_rows
from infctx.data.sources.open import effective_options, open_source
from infctx.data.sources.row import Row, Source
from infctx.data.stats import DatasetStats
from infctx.data.tokenize import configured_tokenizer, tokenized_documents
from infctx.data.types import Tokenized
from infctx.tokenizer import Tokenizer


@dataclass(frozen=True)
class SourceRows:
    """The stages that handle one row at a time, on an open source. Building, previewing and streaming share them."""

    source: Source
    options: DataOptions
    """Adjusted to the source by `effective_options`."""
    tokenizer: Tokenizer

    @classmethod
    def open(cls, options: DataOptions, vocab_size: int | None) -> "SourceRows":
        """Open the source as a stream, and check the options against its first rows. Nothing is written."""
        rows = cls.of(open_source(options, streaming=True), options, vocab_size)
        check_columns(rows.source, rows.options)
        return rows

    @classmethod
    def of(cls, source: Source, options: DataOptions, vocab_size: int | None) -> "SourceRows":
        """Load the tokenizer for an open source, and warn of keys that have no effect on it."""
        options = effective_options(options, source)
        tokenizer = configured_tokenizer(options, vocab_size)
        warn_of_ignored_building_keys(options, tokenizer)
        return cls(source, options, tokenizer)

    def train(self, stats: DatasetStats) -> Iterator[Tokenized]:
        """Yield the training rows in the source's order, reading the source only as far as needed."""
        return shape(self.documents(stats, is_train=True), self.tokenizer.end_token, self.options, stats)

    def test(self, stats: DatasetStats) -> Iterator[Tokenized]:
        """Yield the rows of the source's own validation data, if it has any."""
        return shape(self.documents(stats, is_train=False), self.tokenizer.end_token, self.options, stats)

    def documents(self, stats: DatasetStats, *, is_train: bool) -> Iterator[Tokenized]:
        """Yield the tokenized documents, before size limits and rechunking. A long one comes in pieces."""
        reader = RowReader(self.options, self.source.warn)

        def rows() -> Iterator[Row]:
            yield from selected(self.source, self.options, stats) if is_train else self.source.test or ()
            reader.require_custom_column(stats)

        return tokenized_documents(rows(), reader, self.tokenizer, stats)


def selected(rows: Iterable[Row], options: DataOptions, stats: DatasetStats) -> Iterator[Row]:
    """Yield the rows that dataset_offset and dataset_length choose. A fraction costs a pass that counts them."""
    wanted = (options.dataset_offset, options.dataset_length)
    count = sum(1 for _ in rows) if any(0 < value < 1 for value in wanted) else 0
    offset, length = (math.floor(Fraction(str(value)) * count) if 0 < value < 1 else int(value) for value in wanted)
    remaining = iter(rows)
    if options.dataset_offset > 0:
        skipped = sum(1 for _ in islice(remaining, offset))
        stats.selection.append(f"skipped the first {skipped:,} rows (data.dataset_offset is {wanted[0]})")
    if options.dataset_length > 0:
        stats.selection.append(f"looked at no more than {length:,} rows (data.dataset_length is {wanted[1]})")
        remaining = islice(remaining, length)
    yield from remaining


def shape(
    pieces: Iterable[Tokenized], end_token: int, options: DataOptions, stats: DatasetStats
) -> Iterator[Tokenized]:
    """Apply the prefix mask, the size limits and rechunking to documents that may come in pieces."""
    if options.preference_rows:
        return preference_rows(pieces, options, stats)
    return training_rows(shaped_documents(pieces, end_token, options, stats), options, stats)


def shaped_documents(
    pieces: Iterable[Tokenized], end_token: int, options: DataOptions, stats: DatasetStats
) -> Iterable[Tokenized]:
    """Mask the start of each document, drop those outside the size limits, and cut those that are not to be joined."""
    if options.data_prefix_skip_mask > 0:
        pieces = _prefix_masked(pieces, options.data_prefix_skip_mask)
    if not _limits_chunks(options):
        pieces = _within_limits(pieces, options, stats, "rows")
    if options.chunk_size and not options.joins_documents:
        pieces = _cut(pieces, options.chunk_size, stats, options.separator(end_token))
    return pieces


def training_rows(pieces: Iterable[Tokenized], options: DataOptions, stats: DatasetStats) -> Iterator[Tokenized]:
    """Rechunk the documents or join their pieces, and drop the rows that have nothing to train."""
    size, prefix = options.chunk_size, options.data_prefix_skip_mask
    if options.joins_documents:
        pieces = _cut(pieces, options.text_rechunk_size, stats, joins=True)
    rows: Iterable[Tokenized] = _joined(pieces)
    if size and prefix > 0:
        rows = _prefix_masked(rows, prefix)
    if _limits_chunks(options):
        rows = _within_limits(rows, options, stats, f"chunks at data.text_rechunk_size {size}")

    untrained = f"{'chunks' if size else 'rows'} with no trained token after the first"
    untrained += f" {prefix} (data.data_prefix_skip_mask)" if prefix > 0 else ""
    untrained += "" if options.add_end_token else " (data.add_end_token is false)"
    for row in rows:
        # The last token is nearly always trained, and looking at it alone is much quicker.
        if len(row.mask) > 1 and (row.mask[-1] or row.mask[1:].any()):
            stats.kept += 1
            yield row
        else:
            stats.dropped[untrained] += 1


def _cut(
    pieces: Iterable[Tokenized], size: int, stats: DatasetStats, separator: int | None = None, joins: bool = False
) -> Iterator[Tokenized]:
    """Cut every `size` tokens and after each `separator`, and yield each chunk as a document of its own.

    With `joins`, a chunk runs on into the next document.
    """
    room = size
    for tokens, mask, continues, _ in pieces:
        continues = continues or joins
        while len(tokens) or (room < size and not continues):
            separators = tokens[:0] if separator is None else np.flatnonzero(tokens[:room] == separator)
            taken = int(separators[0]) + 1 if len(separators) else min(room, len(tokens))
            ends = len(separators) > 0 or taken == room or not continues
            stats.chunks += ends
            yield Tokenized(tokens[:taken], mask[:taken], not ends)
            tokens, mask, room = tokens[taken:], mask[taken:], size if ends else room - taken
    if room < size:
        stats.chunks += 1
        yield Tokenized(tokens, mask)  # It is empty, and ends the last chunk.


def _limits_chunks(options: DataOptions) -> bool:
    return options.chunk_size is not None and options.source == "text"


def _prefix_masked(pieces: Iterable[Tokenized], count: int) -> Iterator[Tokenized]:
    left = count
    for piece in pieces:
        if left > 0:
            piece = piece._replace(mask=piece.mask.copy())
            piece.mask[:left] = False
        left = left - len(piece.mask) if piece.continues else count
        yield piece


def _within_limits(
    pieces: Iterable[Tokenized], options: DataOptions, stats: DatasetStats, unit: str
) -> Iterator[Tokenized]:
    """Drop documents outside the size limits, buffering their pieces only until that is decided."""
    least, most = options.min_token_size, options.max_token_size
    if least <= 0 and most <= 0:
        yield from pieces
        return
    held: list[Tokenized] = []
    length = 0
    for piece in pieces:
        held.append(piece)
        length += len(piece.tokens)
        if 0 < most < length:
            held = []
        elif length >= least and (most <= 0 or not piece.continues):
            yield from held
            held = []
        if not piece.continues:
            if length < least:
                stats.dropped[f"{unit} shorter than data.min_token_size ({least})"] += 1
            elif 0 < most < length:
                stats.dropped[f"{unit} longer than data.max_token_size ({most})"] += 1
            held, length = [], 0


def _joined(pieces: Iterable[Tokenized]) -> Iterator[Tokenized]:
    held: list[Tokenized] = []
    for piece in pieces:
        if piece.continues:
            held.append(piece)
        elif held:
            whole, held = Tokenized.packed([*held, piece])._replace(starts=()), []
            yield whole
        else:
            yield piece
