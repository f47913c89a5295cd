"""How many bytes of UTF-8 text each token stands for."""

import numpy as np

from infctx.tokenizer import Tokenizer

UNKNOWN = -1
"""For a token that stands for some text, of which nothing tells the length."""


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """By id. A part of a character counts the bytes that it has. The end token and other special ones have none."""
    known = tokenizer.text_sizes()
    return np.array([known.get(token, UNKNOWN) for token in range(max(vocab_size, tokenizer.vocab_size))])
