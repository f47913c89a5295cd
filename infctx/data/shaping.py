"""Tokenized documents to training rows: size limits, rechunking and the test split."""

import logging
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np

from infctx.data.account import Account
from infctx.data.tokens import Tokenized
from infctx.errors import UserError
from infctx.options.data import DataOptions

log = logging.getLogger(__name__)

# With this seed the test rows are the ones that RWKV-infctx-trainer picks from as many rows.
_SPLIT_SEED = 42


def shape(rows: Iterable[Tokenized], options: DataOptions, account: Account) -> Iterator[Tokenized]:
    size = options.chunk_size
    unit = "chunks" if size else "rows"
    limit_chunks = options.source == "text"
    if not limit_chunks:
        rows = _within_limits(rows, options, account, "rows")
    if size:
        rows = rechunk(rows, size, account)
    if limit_chunks:
        rows = _within_limits(rows, options, account, unit)
    without_end = "" if options.add_end_token else " (data.add_end_token is false)"
    for row in rows:
        if row.mask[1:].any():
            yield row
        else:
            account.dropped[f"{unit} with no trained token after the first{without_end}"] += 1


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


def _within_limits(rows: Iterable[Tokenized], options: DataOptions, account: Account, unit: str) -> Iterator[Tokenized]:
    cut = f" at data.text_rechunk_size {options.chunk_size}" if unit == "chunks" else ""
    for row in rows:
        if len(row.tokens) < options.min_token_size:
            account.dropped[f"{unit}{cut} shorter than data.min_token_size ({options.min_token_size})"] += 1
        elif 0 < options.max_token_size < len(row.tokens):
            account.dropped[f"{unit}{cut} longer than data.max_token_size ({options.max_token_size})"] += 1
        else:
            yield row


def _joined(pieces: list[Tokenized]) -> Tokenized:
    return Tokenized(
        np.concatenate([piece.tokens for piece in pieces]), np.concatenate([piece.mask for piece in pieces])
    )
