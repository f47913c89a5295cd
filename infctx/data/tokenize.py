"""Turn documents into token ids and a loss mask. A long text is encoded in pieces, with the same result."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.formats.detect import RowReader
from infctx.data.formats.rendering import ReplyEndCounter
from infctx.data.formats.types import Document, Ids, Span, Spans
from infctx.data.sources.row import LongText, Row
from infctx.data.stats import DatasetStats
from infctx.data.types import Tokenized, batches
from infctx.tokenizer import Tokenizer, default_tokenizer, load_tokenizer

# A tokenizer gives each text to one thread, so a longer one is cut up to keep all of them busy.
_LONG = 1 << 18
_AFTER_END = 16  # The most tokens of white space that are looked for after a document's own end token.
_PIECE = 1 << 17
_CONTEXT = 512  # Several times the longest token of the usual vocabularies.
_TRIES = 32

_Part = tuple[np.ndarray, bool]
"""Tokens, and whether they are trained."""


def configured_tokenizer(options: DataOptions, vocab_size: int | None) -> Tokenizer:
    """Load `data.tokenizer`, or else the default tokenizer for a model with this vocabulary size."""
    name = options.tokenizer or default_tokenizer(vocab_size)
    return load_tokenizer(
        name, world_add_endoftext_token=options.world_add_endoftext_token, auto_tokenizer=options.autoTokenizer
    )


def tokenized_documents(
    rows: Iterable[Row], reader: RowReader, tokenizer: Tokenizer, stats: DatasetStats
) -> Iterator[Tokenized]:
    """Tokenize each row that has something to train, in order, and count the others in `stats`."""
    reply_ends = ReplyEndCounter(reader.style, tokenizer, stats.reply_ends)
    return tokenize(reader.documents(rows, stats), tokenizer, reader.options.add_end_token, reply_ends)


def tokenize(
    documents: Iterable[Document], tokenizer: Tokenizer, add_end_token: bool, reply_ends: ReplyEndCounter | None = None
) -> Iterator[Tokenized]:
    """Encode the documents in batches, and end each in one end token if asked to."""
    for batch in batches(documents, _size):
        texts = [document for document in batch if isinstance(document, Spans)]
        encoded = _encode([document.spans for document in texts], tokenizer)
        rows = _assembled(encoded, [document.train_end for document in texts], tokenizer, add_end_token)
        for document in batch:
            if isinstance(document, Spans):
                row = next(rows)
                if reply_ends and len(document.spans) != 1:  # Plain text has no answers.
                    reply_ends.add(document, row.tokens, row.mask)
                yield row
            elif isinstance(document, Ids):
                yield Tokenized(document.tokens, document.mask)
            else:
                pieces = encode_long(document.pieces(), tokenizer)
                held = next(pieces)
                for piece in pieces:
                    yield Tokenized(held, np.ones(len(held), bool), continues=True)
                    held = piece
                yield from _assembled([[(held, True)]], [True], tokenizer, add_end_token)


def _size(document: Document) -> int:
    if isinstance(document, Spans):
        spans = document.spans
        return len(spans[0].text) if len(spans) == 1 else sum([len(span.text) for span in spans])
    return _LONG if isinstance(document, LongText) else len(document.tokens)


def _assembled(
    documents: list[list[_Part]], train_ends: list[bool], tokenizer: Tokenizer, add_end_token: bool
) -> Iterator[Tokenized]:
    """Join each document's parts and its end token. Joining all documents at once is much quicker for short ones."""
    end = np.array([tokenizer.end_token] * add_end_token, np.int32)
    parts: list[_Part] = []
    last_parts = []
    for own, train_end in zip(documents, train_ends, strict=True):
        parts += own
        last_parts.append(len(parts))
        parts.append((end, train_end))
    arrays, trained = zip(*parts, strict=True)
    lengths = np.fromiter(map(len, arrays), np.int64)
    tokens, mask = np.concatenate(arrays), np.repeat(np.array(trained, bool), lengths)
    has_own_ends = add_end_token and np.count_nonzero(tokens == tokenizer.end_token) > len(documents)
    for start, stop in pairwise([0, *lengths.cumsum()[last_parts].tolist()]):
        row = Tokenized(tokens[start:stop], mask[start:stop])
        yield _ended_once(row, tokenizer) if has_own_ends else row


def _ended_once(row: Tokenized, tokenizer: Tokenizer) -> Tokenized:
    """Remove the added end token if the document has its own, with only whitespace and end tokens after it."""
    end, train_end = tokenizer.end_token, row.mask[-1]
    stop = len(row.tokens)
    while end in (tail := row.tokens[max(0, stop - _AFTER_END) : stop - 1].tolist()):
        gap = tail[::-1].index(end)
        if "".join(tokenizer.stream(tail[len(tail) - gap :])).strip():
            break
        stop -= gap + 1
        row.mask[stop - 1] |= train_end
    return row if stop == len(row.tokens) else Tokenized(row.tokens[:stop], row.mask[:stop])


def _encode(documents: list[list[Span]], tokenizer: Tokenizer) -> list[list[_Part]]:
    """Return the tokens of each document, in parts that are trained or masked."""
    encoded, end = _encode_spans(documents, tokenizer), tokenizer.end_text
    for number, spans in enumerate(documents):
        for span in spans:
            if span.quoted and end in span.text and tokenizer.reads_end_text:
                encoded[number] = _encode_quoting(spans, tokenizer)
                break
    return encoded


def _encode_quoting(spans: list[Span], tokenizer: Tokenizer) -> list[_Part]:
    """Encode the end token's text as text in quoted spans, and as the token in others, such as a suffix."""
    runs: list[list[Span]] = [[]]
    ends: list[_Part] = []
    for span in spans:
        first, *others = [span.text] if span.quoted else span.text.split(tokenizer.end_text)
        runs[-1].append(span._replace(text=first))
        runs += [[span._replace(text=text)] for text in others]
        ends += [(np.array([tokenizer.end_token], np.int32), span.train)] * len(others)
    parts, *later = _encode_spans(runs, tokenizer.end_as_text)
    for end, run in zip(ends, later, strict=True):
        parts += [end, *run]
    return parts


def _encode_spans(documents: list[list[Span]], tokenizer: Tokenizer) -> list[list[_Part]]:
    if all(len(spans) == 1 and 0 < len(spans[0].text) < _LONG for spans in documents):  # Plain text has no groups.
        arrays = tokenizer.encode_arrays([span.text for (span,) in documents])
        return [[(tokens, span.train)] for (span,), tokens in zip(documents, arrays, strict=True)]
    groups_by_document = [_groups(spans) for spans in documents]
    groups = [group for groups in groups_by_document for group in groups]
    # Prefixes and separators come again in every row, and are encoded once.
    texts = list({group[0].text: None for group in groups if len(group) == 1 and len(group[0].text) < _LONG})
    alone = dict(zip(texts, tokenizer.encode_arrays(texts), strict=True))
    together = iter(_encode_together([group for group in groups if len(group) > 1], tokenizer))
    results = []
    for groups in groups_by_document:
        parts: list[_Part] = []
        for group in groups:
            text, train = group[0].text, group[0].train
            if len(group) > 1:
                parts += next(together)
            elif len(text) < _LONG:
                parts.append((alone[text], train))
            else:
                parts += [(tokens, train) for tokens in encode_long([text], tokenizer)]
        results.append(parts)
    return results


def _groups(spans: list[Span]) -> list[list[Span]]:
    """Group the spans that are encoded as one text, merging neighbors that need no border between them."""
    groups: list[list[Span]] = []
    for span in spans:
        if not span.text:
            continue
        if not (span.joined and groups):
            groups.append([span])
        elif (last := groups[-1][-1]).train == span.train and not span.starts_reply:
            groups[-1][-1] = Span(last.text + span.text, span.train, True, last.starts_reply)
        else:
            groups[-1].append(span)
    return groups


def _encode_together(groups: list[list[Span]], tokenizer: Tokenizer) -> Iterator[list[_Part]]:
    """Encode each group whole, since a token can depend on the text after it, and find the spans by position.

    A token that lies across a border is masked, unless its masked part is only the white space before a word.
    """
    located = tokenizer.encode_located(["".join([span.text for span in group]) for group in groups])
    for group, (tokens, starts) in zip(groups, located, strict=True):
        borders = list(accumulate(tokenizer.measure(span.text) for span in group[:-1]))
        cuts, crossed_prompts = starts.searchsorted(borders).tolist(), []
        for number, (cut, border) in enumerate(zip(cuts, borders, strict=True)):
            if cut < len(starts) and starts[cut] == border:
                continue
            before, after = group[number : number + 2]
            spaces = before.text[len(before.text.rstrip()) :]
            if after.starts_reply:
                crossed_prompts.append(number + 1)
            elif cut and (before.train or border - starts[cut - 1] <= tokenizer.measure(spaces)):
                cuts[number] -= 1
        if crossed_prompts:  # The model gets the prompt alone, so the text on either side is encoded apart.
            smaller = [group[start:stop] for start, stop in pairwise([0, *crossed_prompts, len(group)])]
            yield [part for parts in _encode_together(smaller, tokenizer) for part in parts]
        else:
            places = pairwise([0, *accumulate(cuts, max), len(tokens)])
            yield [(tokens[start:stop], span.train) for span, (start, stop) in zip(group, places, strict=True)]


class _Piece(NamedTuple):
    text: str
    context: str = ""
    context_tokens: np.ndarray = np.empty(0, np.int32)


def encode_long(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Encode the concatenated texts piece by piece, with exactly the tokens that encoding them at once would give.

    Each piece is encoded after the last characters of the text before it, its context, whose tokens are then removed.
    A cut is valid if the context encodes the same with and without the piece, and ends in the same tokens as the
    preceding text. At an invalid cut, the two pieces are joined. At least one array is yielded.
    """
    pieces = _encode_pieces(_pieces(texts, tokenizer), tokenizer)
    held, tokens = next(pieces)
    unjoined: list[str] = []
    for piece, piece_tokens in pieces:
        # Waiting until the text has doubled keeps the time linear when cut after cut fails.
        if unjoined and sum(map(len, unjoined)) >= len(held.text):
            held, tokens = _encode_joined(held, unjoined, tokenizer)
            unjoined = []
        if not unjoined and _cut_holds(tokens, piece.context_tokens, piece_tokens):
            yield tokens[len(held.context_tokens) :]
            held, tokens = piece, piece_tokens
        else:
            unjoined.append(piece.text)
    if unjoined:
        held, tokens = _encode_joined(held, unjoined, tokenizer)
    yield tokens[len(held.context_tokens) :]


def _encode_pieces(pieces: Iterable[_Piece], tokenizer: Tokenizer) -> Iterator[tuple[_Piece, np.ndarray]]:
    for batch in batches(pieces, lambda piece: len(piece.text)):
        yield from zip(batch, tokenizer.encode_arrays([piece.context + piece.text for piece in batch]), strict=True)


def _encode_joined(piece: _Piece, texts: list[str], tokenizer: Tokenizer) -> tuple[_Piece, np.ndarray]:
    return next(_encode_pieces([piece._replace(text="".join([piece.text, *texts]))], tokenizer))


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
            first = max(start + _PIECE, rest.find(" ", start + _PIECE, start + _PIECE + _TRIES))
            for cut in range(first, first + _TRIES):  # Look for a cut that is likely to hold.
                (context_tokens,) = tokenizer.encode_arrays([rest[cut - _CONTEXT : cut]])
                (around,) = tokenizer.encode_arrays([rest[cut - _CONTEXT : cut + _CONTEXT // 4]])
                if _starts_with(around, context_tokens):
                    break
            yield piece._replace(text=rest[start:cut])
            piece, start = _Piece("", rest[cut - _CONTEXT : cut], context_tokens), cut
        rest = rest[start:]
    yield piece._replace(text=rest)
