"""RWKV's World tokenizer: the longest piece that matches, again and again."""

import ast
import importlib.util
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from infctx.errors import UserError
from infctx.ops.build import BuildError
from infctx.tokenizer.base import END_OF_TEXT, Tokenizer, decode_utf8, int32_array
from infctx.tokenizer.trie import Trie

log = logging.getLogger(__name__)
_BACKSLASH = ord("\\")


class WorldTokenizer(Tokenizer):
    name = "world"
    vocab_size = 65530

    def __init__(self, read_end_of_text: bool) -> None:
        self.identity = f"world, {read_end_of_text=}"
        self._read_end_of_text = read_end_of_text
        # Either package holds the vocabulary. The first encodes faster but has no wheel for every Python.
        package = importlib.util.find_spec("pyrwkv_tokenizer") or importlib.util.find_spec("rwkv")
        if package is None or package.origin is None:
            raise UserError("The world tokenizer needs a package that is missing. Run `pip install rwkv`.")
        self._package = package.name
        self._vocabulary_file = Path(package.origin).with_name("rwkv_vocab_v20230424.txt")

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_arrays(texts)]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not texts:
            return []
        if not (self._read_end_of_text and any(END_OF_TEXT in text for text in texts)):
            return self._encode(texts)
        parts_by_text = [text.split(END_OF_TEXT) for text in texts]
        encoded = iter(self._encode([part for parts in parts_by_text for part in parts]))
        end = int32_array([self.end_token])
        return [np.concatenate([ids for _ in parts for ids in (end, next(encoded))][1:]) for parts in parts_by_text]

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(ids, self._sizes[ids].cumsum() - self._sizes[ids]) for ids in self.encode_arrays(texts)]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return decode_utf8(tokens, self._bytes_by_token)

    @cached_property
    def _encode(self) -> Callable[[Sequence[str]], list[np.ndarray]]:
        """All three encoders give the same ids."""
        try:
            trie = Trie(self._pieces)
        except BuildError as error:
            _warn_of_slower_encoder(self._package, str(error))
        else:
            return lambda texts: trie.encode([text.encode() for text in texts])
        if self._package == "pyrwkv_tokenizer":
            from pyrwkv_tokenizer import RWKVTokenizer

            in_rust = RWKVTokenizer()
            return lambda texts: [int32_array(ids) for ids in in_rust.encode_batch(list(texts))]
        from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

        in_python = TRIE_TOKENIZER(self._vocabulary_file)
        return lambda texts: [int32_array(in_python.encode(text)) for text in texts]

    @cached_property
    def _pieces(self) -> list[bytes]:
        """From id 1 on. A line of the file holds the id, a Python literal, and its length in bytes."""
        lines = self._vocabulary_file.read_bytes().splitlines()
        literals = [line.partition(b" ")[2].rpartition(b" ")[0] for line in lines]
        # Few literals have an escape, and evaluating them all takes much longer.
        return [
            _evaluated(literal) if _BACKSLASH in literal else literal.removeprefix(b"b")[1:-1] for literal in literals
        ]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([len(END_OF_TEXT), *map(len, self._pieces)])

    @cached_property
    def _bytes_by_token(self) -> dict[int, bytes]:
        return dict(enumerate([END_OF_TEXT.encode(), *self._pieces]))


@cache
def _warn_of_slower_encoder(package: str, reason: str) -> None:
    log.warning(f"The world tokenizer uses the slower encoder of {package}, with the same result, because {reason}.")


def _evaluated(literal: bytes) -> bytes:
    piece = ast.literal_eval(literal.decode())
    return piece if isinstance(piece, bytes) else piece.encode()
