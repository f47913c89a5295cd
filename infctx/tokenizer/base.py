"""The interface of all tokenizers, and the two that need no vocabulary."""

import codecs
import hashlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from infctx.errors import UserError

END_OF_TEXT = "<|endoftext|>"
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class VocabularyHash(NamedTuple):
    """Identifies what the ids below `size` stand for, whatever kind of file holds the tokenizer."""

    size: int
    digest: str
    end_token: int


class Tokenizer(ABC):
    name: str
    vocab_size: int
    """The ids run from 0 to vocab_size - 1."""
    end_token: int = 0
    end_text: str = END_OF_TEXT
    reads_end_text: bool = True
    """Whether `end_text` within a text becomes the end token."""
    identity: str
    """Differs between any two tokenizers that may encode a text differently."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_arrays(texts)]

    @abstractmethod
    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Return the ids of each text as a read-only int32 array, without special tokens or truncation."""

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the ids of each text and the offset of each token, in the unit of `measure`."""
        return [(ids, (sizes := self._sizes[ids]).cumsum() - sizes) for ids in self.encode_arrays(texts)]

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.array([len(self.pieces.get(token, b"")) for token in range(self.vocab_size)])

    def survives_fork(self) -> bool:
        """Return whether a forked process can encode, which a library's pool of threads rules out."""
        return False

    def measure(self, text: str) -> int:
        """Return the length of a text in the unit of token offsets: bytes or characters."""
        return len(text.encode())

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Decode ids as they arrive, in whole characters. Invalid bytes and unknown ids become U+FFFD."""
        pieces, unknown = self.pieces, REPLACEMENT.encode()
        return codecs.iterdecode((pieces.get(int(token), unknown) for token in tokens), "utf-8", "replace")

    @cached_property
    def pieces(self) -> Mapping[int, bytes]:
        """The bytes of each token in the vocabulary, by id. By default, an id is a byte."""
        return {byte: bytes([byte]) for byte in range(self.vocab_size)}

    @cached_property
    def is_world(self) -> bool:
        """Whether this is RWKV's World tokenizer, with or without added tokens."""
        return False

    @cached_property
    def end_as_text(self) -> "Tokenizer":
        """This tokenizer, except that `end_text` within a text is encoded as ordinary text."""
        return self

    def text_sizes(self) -> Mapping[int, int]:
        """Return how many bytes of text each id stands for: 0 for a special token, and no entry if unknown."""
        return {token: len(piece) for token, piece in self.pieces.items()} | {self.end_token: 0}

    def vocabulary_hash(self) -> VocabularyHash:
        return VocabularyHash(self.vocab_size, self._digest(self.vocab_size), self.end_token)

    def extends(self, other: VocabularyHash) -> bool:
        """Return whether each id of the other vocabulary stands for the same text here. This one may have more."""
        return self._digest(other.size) == other.digest

    def _digest(self, size: int) -> str:
        # Id 0 is left out, since RWKV's files have many names for their end token.
        pieces = [self.pieces.get(token, b"") for token in range(1, size)]
        return hashlib.sha256(b"".join([b"%d %b" % (len(piece), piece) for piece in pieces])).hexdigest()[:32]


class NoTokenizer(Tokenizer):
    """The placeholder for a source that is already tokenized. Its vocabulary is unknown, so ids decode to numbers."""

    name = identity = "binidx"
    vocab_size = 0

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if texts:
            raise UserError(
                "The tokenizer 'binidx' is for a source that holds tokens already, and cannot encode text.\n"
                "Name the model's tokenizer instead (data.tokenizer in a config), such as world or neox."
            )
        return []

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return (f"<{token}>" for token in tokens)


class ByteTokenizer(Tokenizer):
    name = identity = "bytes"
    vocab_size = 256
    end_text = "\0"

    def survives_fork(self) -> bool:
        return True

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]


def int32_array(numbers: list[int]) -> np.ndarray:
    return np.frombuffer(struct.pack(f"{len(numbers)}i", *numbers), np.int32)  # Faster than np.array.
