"""Documents to training rows: offset and length, the prefix mask, size limits, rechunking and the test split."""

import logging
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice
from typing import TypeVar

import numpy as np

from infctx.data.account import Account
from infctx.data.tokens import Tokenized
from infctx.errors import UserError
from infctx.options.data import DataOptions

log = logging.getLogger(__name__)

Row = TypeVar("Row")

# With this seed the test rows are the ones that RWKV-infctx-trainer picks from as many rows.
_SPLIT_SEED = 42


def selected(rows: Iterable[Row], options: DataOptions, account: Account) -> Iterator[Row]:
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


def shape(pieces: Iterable[Tokenized], options: DataOptions, account: Account) -> Iterator[Tokenized]:
    """Whole rows, from documents that may come in pieces."""
    size, prefix = options.chunk_size, options.data_prefix_skip_mask
    rows = _prefix_masked(pieces, prefix) if prefix > 0 else pieces
    limited = options.min_token_size > 0 or options.max_token_size > 0
    limit_chunks = size is not None and options.source == "text"
    if limited and not limit_chunks:
        rows = _within_limits(rows, options, account, "rows")
    if size:
        rows = rechunk(rows, size, account)
        rows = _prefix_masked(rows, prefix) if prefix > 0 else rows
    else:
        rows = _whole_documents(rows)
    if limited and limit_chunks:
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


def rechunk(rows: Iterable[Tokenized], size: int, account: Account) -> Iterator[Tokenized]:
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


def split_rows(count: int, options: DataOptions) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the training rows and of the test rows, out of `count` rows."""
    wanted = options.test_split
    # As a decimal fraction, because 0.07 * 100 in floating point would round up to 8.
    held_out = max(1, wanted if isinstance(wanted, int) else math.ceil(Fraction(str(wanted)) * count))
    rows = np.arange(count)
    if count == held_out == 1:
        remedy = "Add data" + (" or lower data.text_rechunk_size." if options.chunk_size else ".")
        log.warning(
            "The data makes a single row, which serves for both training and validation, so the validation loss "
            f"says nothing about unseen text. {remedy}"
        )
        return rows, rows
    if held_out >= count:
        raise UserError(
            f"data.test_split is {wanted!r}, which holds out {held_out:,} of {count:,} rows and leaves none to train. "
            "Lower it: 0.01 holds out one row in a hundred, and 1 a single row."
        )
    if options.test_split_shuffle:
        rows = np.random.default_rng(_SPLIT_SEED).permutation(count)
        return rows[held_out:], rows[:held_out]
    return rows[:-held_out], rows[-held_out:]


def _prefix_masked(pieces: Iterable[Tokenized], count: int) -> Iterator[Tokenized]:
    left = count
    for piece in pieces:
        if left > 0:
            piece = piece._replace(mask=piece.mask.copy())
            piece.mask[:left] = False
        left = left - len(piece.mask) if piece.continues else count
        yield piece


def _within_limits(
    pieces: Iterable[Tokenized], options: DataOptions, account: Account, unit: str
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
