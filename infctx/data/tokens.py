"""Rows to token ids with a mask."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from infctx.data.account import Account
from infctx.data.batching import batches
from infctx.data.formats.detect import documents
from infctx.data.formats.notices import Notices
from infctx.data.formats.spans import Document, Ids, Span, Spans
from infctx.data.long_text import LongText
from infctx.data.long_tokens import encode_long
from infctx.data.readers import Row
from infctx.options.data import DataOptions
from infctx.tokenizer import Tokenizer

# A tokenizer gives each text to one thread, so a longer one is cut up to keep all of them busy.
_LONG = 1 << 18

_Part = tuple[np.ndarray, bool]
"""Tokens, and whether they are trained."""


class Tokenized(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray
    continues: bool = False
    """Whether the next piece belongs to the same document: a very long one comes in several."""
    starts: tuple[int, ...] = ()
    """In a packed row, where each document after the first begins."""


def tokenized_documents(
    rows: Iterable[Row], tokenizer: Tokenizer, options: DataOptions, account: Account, notices: Notices | None = None
) -> Iterator[Tokenized]:
    """Each row that has something to train, in order. The others are counted in `account`."""
    return tokenize(documents(rows, options, account, notices), tokenizer, options.add_end_token)


def tokenize(documents: Iterable[Document], tokenizer: Tokenizer, add_end_token: bool) -> Iterator[Tokenized]:
    """No token is ever part trained and part masked."""
    end = np.array([tokenizer.end_token], np.int32) if add_end_token else None
    for batch in batches(documents, _size):
        encoded = iter(_encode([document.spans for document in batch if isinstance(document, Spans)], tokenizer))
        for document in batch:
            if isinstance(document, Spans):
                yield _assembled(next(encoded), end, document.train_end)
            elif isinstance(document, Ids):
                yield Tokenized(document.tokens, document.mask)
            else:
                pieces = encode_long(document.pieces(), tokenizer)
                held = next(pieces)
                for piece in pieces:
                    yield Tokenized(held, np.ones(len(held), bool), continues=True)
                    held = piece
                yield _assembled([(held, True)], end, True)


def _size(document: Document) -> int:
    if isinstance(document, Spans):
        return sum([len(span.text) for span in document.spans])
    return _LONG if isinstance(document, LongText) else len(document.tokens)


def _assembled(parts: list[_Part], end: np.ndarray | None, train_end: bool) -> Tokenized:
    if end is not None:
        last, is_trained = parts[-1] if parts else (end[:0], False)
        already_ended = len(last) and last[-1] == end[0] and (is_trained or not train_end)
        if not already_ended:
            parts.append((end, train_end))
    tokens = np.concatenate([tokens for tokens, _ in parts]) if parts else np.empty(0, np.int32)
    mask = bytearray().join([(b"\1" if train else b"\0") * len(tokens) for tokens, train in parts])
    return Tokenized(tokens, np.frombuffer(mask, bool))


def _encode(documents: list[list[Span]], tokenizer: Tokenizer) -> list[list[_Part]]:
    """A part for each span that has text."""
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
            text, train, _ = group[0]
            if len(group) > 1:
                parts += next(together)
            elif len(text) < _LONG:
                parts.append((alone[text], train))
            else:
                parts += [(tokens, train) for tokens in encode_long([text], tokenizer)]
        results.append(parts)
    return results


def _groups(spans: list[Span]) -> list[list[Span]]:
    """The spans that are encoded as one text, with trained and masked ones alternating."""
    groups: list[list[Span]] = []
    for span in spans:
        if not span.text:
            continue
        if not (span.joined and groups):
            groups.append([span])
        elif (last := groups[-1][-1]).train == span.train:
            groups[-1][-1] = Span(last.text + span.text, span.train)
        else:
            groups[-1].append(span)
    return groups


def _encode_together(groups: list[list[Span]], tokenizer: Tokenizer) -> Iterator[list[_Part]]:
    """Encodes each group whole, since a token can depend on the text after it, and finds the spans by position."""
    located = tokenizer.encode_located(["".join([span.text for span in group]) for group in groups])
    for group, (tokens, starts) in zip(groups, located, strict=True):
        borders = list(accumulate(tokenizer.measure(span.text) for span in group[:-1]))
        cuts = starts.searchsorted(borders).tolist()
        crossed = [
            number
            for number, (cut, border) in enumerate(zip(cuts, borders, strict=True), start=1)
            if cut == len(starts) or starts[cut] != border
        ]
        if crossed:  # A token lies across these borders, so the text on either side is encoded apart.
            smaller = [group[start:stop] for start, stop in pairwise([0, *crossed, len(group)])]
            yield [part for parts in _encode_together(smaller, tokenizer) for part in parts]
        else:
            places = pairwise([0, *cuts, len(tokens)])
            yield [(tokens[start:stop], span.train) for span, (start, stop) in zip(group, places, strict=True)]
