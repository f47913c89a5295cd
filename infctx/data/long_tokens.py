"""Encoding a long text in pieces, with exactly the tokens that encoding it whole gives.

Each piece is encoded behind the end of the text before it, its context, whose tokens are then taken off. A cut holds
if the context encodes alike with and without the piece after it, and ends in the same tokens as the text before
really does. Where a cut does not hold, the two pieces are joined.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from infctx.data.batching import batches
from infctx.tokenizer import Tokenizer

_PIECE = 1 << 17
_CONTEXT = 512  # Several times the longest token of the usual vocabularies.
_TRIES = 32


class _Piece(NamedTuple):
    text: str
    context: str = ""
    context_tokens: np.ndarray = np.empty(0, np.int32)


def encode_long(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """The tokens of the texts laid end to end, in at least one array."""
    pieces = _encoded(_pieces(texts, tokenizer), tokenizer)
    held, tokens = next(pieces)
    unjoined: list[str] = []
    for piece, piece_tokens in pieces:
        # Waiting until the text has doubled keeps the time linear when cut after cut fails.
        if unjoined and sum(map(len, unjoined)) >= len(held.text):
            held, tokens = _joined(held, unjoined, tokenizer)
            unjoined = []
        if not unjoined and _cut_holds(tokens, piece.context_tokens, piece_tokens):
            yield tokens[len(held.context_tokens) :]
            held, tokens = piece, piece_tokens
        else:
            unjoined.append(piece.text)
    if unjoined:
        held, tokens = _joined(held, unjoined, tokenizer)
    yield tokens[len(held.context_tokens) :]


def _encoded(pieces: Iterable[_Piece], tokenizer: Tokenizer) -> Iterator[tuple[_Piece, np.ndarray]]:
    for batch in batches(pieces, lambda piece: len(piece.text)):
        yield from zip(batch, tokenizer.encode_arrays([piece.context + piece.text for piece in batch]), strict=True)


def _joined(piece: _Piece, texts: list[str], tokenizer: Tokenizer) -> tuple[_Piece, np.ndarray]:
    return next(_encoded([piece._replace(text="".join([piece.text, *texts]))], tokenizer))


def _cut_holds(before: np.ndarray, context: np.ndarray, after: np.ndarray) -> bool:
    settled = context[len(context) // 2 :]  # The first tokens may be off, as the context starts anywhere.
    return len(context) > 0 and np.array_equal(before[-len(settled) :], settled) and _starts_with(after, context)


def _starts_with(tokens: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(start)], start)


def _pieces(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[_Piece]:
    rest, piece = "", _Piece("")
    for text in texts:
        rest, start = rest + text, 0
        while len(rest) - start >= _PIECE + _CONTEXT + 2 * _TRIES:
            cut, context_tokens = _likely_cut(rest, start + _PIECE, tokenizer)
            yield piece._replace(text=rest[start:cut])
            piece, start = _Piece("", rest[cut - _CONTEXT : cut], context_tokens), cut
        rest = rest[start:]
    yield piece._replace(text=rest)


def _likely_cut(text: str, near: int, tokenizer: Tokenizer) -> tuple[int, np.ndarray]:
    first = max(near, text.find(" ", near, near + _TRIES))
    for cut in range(first, first + _TRIES):
        (context,) = tokenizer.encode_arrays([text[cut - _CONTEXT : cut]])
        (around,) = tokenizer.encode_arrays([text[cut - _CONTEXT : cut + _CONTEXT // 4]])
        if _starts_with(around, context):
            break
    return cut, context
