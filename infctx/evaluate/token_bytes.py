"""How many bytes of UTF-8 text each token stands for."""

import re

import numpy as np

from infctx.tokenizer.base import REPLACEMENT, ByteTokenizer, Tokenizer
from infctx.tokenizer.huggingface import HuggingFaceTokenizer
from infctx.tokenizer.world import WorldTokenizer

UNKNOWN = -1
"""For a token that stands for some text, of which nothing tells the length."""

_SINGLE_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_USUAL_UNKNOWN_TOKENS = ("<unk>", "[UNK]")


def token_bytes(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """By id. A part of a character counts the bytes that it has. The end token and other special ones have none."""
    if isinstance(tokenizer, ByteTokenizer):
        known = np.ones(tokenizer.vocab_size, np.int64)
    elif isinstance(tokenizer, WorldTokenizer):
        known = tokenizer._sizes
    elif isinstance(tokenizer, HuggingFaceTokenizer):
        known = _decoded_sizes(tokenizer)
    else:
        return np.full(vocab_size, UNKNOWN)
    sizes = np.full(max(vocab_size, len(known)), UNKNOWN)
    sizes[: len(known)] = known
    sizes[tokenizer.end_token] = 0
    return sizes


def _decoded_sizes(tokenizer: HuggingFaceTokenizer) -> np.ndarray:
    backend = tokenizer._backend
    unknown = (getattr(getattr(backend, "model", None), "unk_token", None), *_USUAL_UNKNOWN_TOKENS)
    # Behind another token, since decoders drop the space that opens a text.
    before = tokenizer.encode("a")
    skipped = len(backend.decode(before, skip_special_tokens=True))
    sizes = np.full(tokenizer.vocab_size, UNKNOWN)
    for piece, token in backend.get_vocab().items():
        text = backend.decode([*before, token], skip_special_tokens=True)[skipped:]
        if piece in unknown:
            continue
        if _SINGLE_BYTE.fullmatch(piece) and text != piece:
            sizes[token] = 1
        elif REPLACEMENT in text and REPLACEMENT not in piece:
            sizes[token] = len(piece)  # A byte-level vocabulary spells each byte as one character.
        else:
            sizes[token] = len(text.encode())
    return sizes
