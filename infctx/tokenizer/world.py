"""RWKV's World tokenizer, which always takes the longest piece that matches."""

import importlib.util
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from infctx.errors import UserError
from infctx.native_build import BuildError
from infctx.tokenizer.base import END_OF_TEXT, Tokenizer, int32_array
from infctx.tokenizer.trie import Trie
from infctx.tokenizer.world_file import read_world_file

log = logging.getLogger(__name__)

_STOCK_SIZE = 65530


class WorldTokenizer(Tokenizer):
    """With RWKV's stock vocabulary, or with `pieces` from a file in its format."""

    def __init__(self, name: str, reads_end_text: bool, pieces: Mapping[int, bytes] | None = None) -> None:
        self.name, self.reads_end_text, self._own_pieces = name, reads_end_text, pieces
        self.vocab_size, self.identity = _STOCK_SIZE, f"world, read_end_of_text={reads_end_text}"
        if pieces is not None:
            self.vocab_size, self.end_text = max(pieces) + 1, self.pieces[0].decode()
            if not (self.vocab_size == _STOCK_SIZE and self.is_world and self.end_text == END_OF_TEXT):
                self.identity += f", {self.vocabulary_hash().digest}, {self.end_text}"

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_arrays(texts)]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not texts:
            return []
        if not (self.reads_end_text and any(self.end_text in text for text in texts)):
            return self._encode(texts)
        parts_by_text = [text.split(self.end_text) for text in texts]
        encoded = iter(self._encode([part for parts in parts_by_text for part in parts]))
        end = int32_array([self.end_token])
        return [np.concatenate([ids for _ in parts for ids in (end, next(encoded))][1:]) for parts in parts_by_text]

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(ids, self._sizes[ids].cumsum() - self._sizes[ids]) for ids in self.encode_arrays(texts)]

    @cached_property
    def pieces(self) -> Mapping[int, bytes]:
        pieces, end = self._own_pieces or _stock_pieces(_stock_file()), END_OF_TEXT.encode()
        # A file may have given that text to a token of its own.
        return {0: b"<|rwkv_tokenizer_end_of_text|>" if end in pieces.values() else end, **pieces}

    @cached_property
    def end_as_text(self) -> Tokenizer:
        return WorldTokenizer(self.name, False, self._own_pieces) if self.reads_end_text else self

    @cached_property
    def is_world(self) -> bool:
        return self._own_pieces is None or holds_stock_vocabulary(self._own_pieces)

    @cached_property
    def _encode(self) -> Callable[[Sequence[str]], list[np.ndarray]]:
        """All three encoders give the same ids."""
        try:
            trie = Trie([self.pieces.get(token, b"") for token in range(1, self.vocab_size)])
        except BuildError as error:
            _warn_of_slower_encoder(str(error))
        else:
            return lambda texts: trie.encode([text.encode() for text in texts])
        if self._own_pieces is None and importlib.util.find_spec("pyrwkv_tokenizer"):
            from pyrwkv_tokenizer import RWKVTokenizer

            in_rust = RWKVTokenizer()
            return lambda texts: [int32_array(ids) for ids in in_rust.encode_batch(list(texts))]
        ids = {piece[:size]: 0 for token, piece in self.pieces.items() if token for size in range(1, len(piece))}
        ids |= {piece: token for token, piece in self.pieces.items() if token}
        return lambda texts: [int32_array(_longest_matches(text.encode(), ids)) for text in texts]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([len(self.pieces.get(token, b"")) for token in range(self.vocab_size)])


def holds_stock_vocabulary(pieces: Mapping[int, bytes]) -> bool:
    return _STOCK_SIZE - 1 in pieces and _stock_pieces(_stock_file()).items() <= pieces.items()


def _longest_matches(text: bytes, ids: Mapping[bytes, int]) -> list[int]:
    """`ids` also has the beginnings of all pieces, with 0 for those that are no piece themselves."""
    tokens, start = [], 0
    while start < len(text):
        stop = start + 1
        token, end = ids[text[start:stop]], stop
        while stop < len(text) and (found := ids.get(text[start : (stop := stop + 1)])) is not None:
            if found:
                token, end = found, stop
        tokens.append(token)
        start = end
    return tokens


def _stock_file() -> Path:
    # Either package holds the vocabulary. The first encodes faster but has no wheel for every Python.
    package = importlib.util.find_spec("pyrwkv_tokenizer") or importlib.util.find_spec("rwkv")
    if package is None or package.origin is None:
        raise UserError("The world tokenizer needs a package that is missing. Run `pip install rwkv`.")
    return Path(package.origin).with_name("rwkv_vocab_v20230424.txt")


_stock_pieces = cache(read_world_file)


@cache
def _warn_of_slower_encoder(reason: str) -> None:
    log.warning(f"The world tokenizer uses a slower encoder, with the same result, because {reason}.")
