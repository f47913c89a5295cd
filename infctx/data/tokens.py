"""Spans of text to token ids with a mask."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from infctx.data.batching import batches
from infctx.data.formats import Span
from infctx.tokenizer import Tokenizer


class Tokenized(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray
    continues: bool = False
    """Whether the next piece belongs to the same document: a very long one comes in several."""
    starts: tuple[int, ...] = ()
    """In a packed row, where each document after the first begins."""


def tokenize(documents: Iterable[list[Span]], tokenizer: Tokenizer, add_end_token: bool) -> Iterator[Tokenized]:
    """Each span is encoded by itself, so that no token is part trained and part masked."""
    for batch in batches(documents, lambda spans: sum(len(span.text) for span in spans)):
        encoded = iter(tokenizer.encode_batch([span.text for spans in batch for span in spans]))
        for spans in batch:
            tokens: list[int] = []
            mask = bytearray()
            for span in spans:
                ids = next(encoded)
                tokens += ids
                mask += bytes([span.train]) * len(ids)
            already_ended = tokens and tokens[-1] == tokenizer.end_token and mask[-1]
            if add_end_token and not already_ended:
                tokens.append(tokenizer.end_token)
                mask.append(True)
            yield Tokenized(np.array(tokens, np.int32), np.frombuffer(mask, bool))
