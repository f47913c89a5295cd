"""Documents to training rows: offset and length, the prefix mask, size limits and rechunking."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice
from typing import TypeVar

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.stats import DatasetStats
from infctx.data.tokenize import Tokenized

Row = TypeVar("Row")


def selected(rows: Iterable[Row], options: DataOptions, account: DatasetStats) -> Iterator[Row]:
    """The rows that dataset_offset and dataset_length choose. A fraction costs a pass that counts `rows`."""
    wanted = (options.dataset_offset, options.dataset_length)
    count = sum(1 for _ in rows) if any(0 < value < 1 for value in wanted) else 0
    offset, length = (math.floor(Fraction(str(value)) * count) if 0 < value < 1 else int(value) for value in wanted)
    remaining = iter(rows)
    if options.dataset_offset > 0:
        skipped = sum(1 for _ in islice(remaining, offset))
        account.selection.append(f"skipped the first {skipped:,} rows (data.dataset_offset is {wanted[0]})")
    if options.dataset_length > 0:
        account.selection.append(f"looked at no more than {length:,} rows (data.dataset_length is {wanted[1]})")
        remaining = islice(remaining, length)
    yield from remaining


def shape(pieces: Iterable[Tokenized], options: DataOptions, account: DatasetStats) -> Iterator[Tokenized]:
    """Whole rows, from documents that may come in pieces."""
    return training_rows(shaped_documents(pieces, options, account), options, account)


def shaped_documents(pieces: Iterable[Tokenized], options: DataOptions, account: DatasetStats) -> Iterable[Tokenized]:
    """Mask the start of each document, and drop those outside the size limits."""
    if options.data_prefix_skip_mask > 0:
        pieces = _prefix_masked(pieces, options.data_prefix_skip_mask)
    if _has_limits(options) and not _limits_chunks(options):
        pieces = _within_limits(pieces, options, account, "rows")
    return pieces


def training_rows(pieces: Iterable[Tokenized], options: DataOptions, account: DatasetStats) -> Iterator[Tokenized]:
    """Rechunk the documents or join their pieces, and drop the rows that have nothing to train."""
    size, prefix = options.chunk_size, options.data_prefix_skip_mask
    if size:
        rows = rechunk(pieces, size, account)
        rows = _prefix_masked(rows, prefix) if prefix > 0 else rows
    else:
        rows = _whole_documents(pieces)
    if _has_limits(options) and _limits_chunks(options):
        rows = _within_limits(rows, options, account, f"chunks at data.text_rechunk_size {size}")

    untrained = f"{'chunks' if size else 'rows'} with no trained token after the first"
    untrained += f" {prefix} (data.data_prefix_skip_mask)" if prefix > 0 else ""
    untrained += "" if options.add_end_token else " (data.add_end_token is false)"
    for row in rows:
        # The last token is nearly always trained, and looking at it alone is much quicker.
        if len(row.mask) > 1 and (row.mask[-1] or row.mask[1:].any()):
            account.kept += 1
            yield row
        else:
            account.dropped[untrained] += 1


def rechunk(rows: Iterable[Tokenized], size: int, account: DatasetStats) -> Iterator[Tokenized]:
    """Lays the rows end to end and cuts them every `size` tokens. The last chunk holds what is left."""
    pieces: list[Tokenized] = []
    room = size
    for tokens, mask, *_ in rows:
        while len(tokens):
            pieces.append(Tokenized(tokens[:room], mask[:room]))
            tokens, mask, room = tokens[room:], mask[room:], max(0, room - len(tokens))
            if not room:
                account.chunks += 1
                yield _joined(pieces)
                pieces, room = [], size
    if pieces:
        account.chunks += 1
        yield _joined(pieces)


def _has_limits(options: DataOptions) -> bool:
    return options.min_token_size > 0 or options.max_token_size > 0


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
    pieces: Iterable[Tokenized], options: DataOptions, account: DatasetStats, unit: str
) -> Iterator[Tokenized]:
    """Holds a document's pieces back only until its fate is known."""
    least, most = options.min_token_size, options.max_token_size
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
                account.dropped[f"{unit} shorter than data.min_token_size ({least})"] += 1
            elif 0 < most < length:
                account.dropped[f"{unit} longer than data.max_token_size ({most})"] += 1
            held, length = [], 0


def _whole_documents(pieces: Iterable[Tokenized]) -> Iterator[Tokenized]:
    held: list[Tokenized] = []
    for piece in pieces:
        if piece.continues:
            held.append(piece)
        elif held:
            whole, held = _joined([*held, piece]), []
            yield whole
        else:
            yield piece


def _joined(pieces: list[Tokenized]) -> Tokenized:
    return Tokenized(
        np.concatenate([piece.tokens for piece in pieces]), np.concatenate([piece.mask for piece in pieces])
    )
