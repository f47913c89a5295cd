"""The interface of all tokenizers, and the two that need no vocabulary."""

import codecs
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from infctx.errors import UserError

END_OF_TEXT = "<|endoftext|>"
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(ABC):
    name: str
    vocab_size: int
    """The ids run from 0 to vocab_size - 1."""
    end_token: int = 0
    identity: str
    """Differs between any two tokenizers that may encode a text differently."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with nothing added and nothing cut."""

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        """As `encode_batch`, in arrays of int32 that must not be changed."""
        return [int32_array(ids) for ids in self.encode_batch(texts)]

    @abstractmethod
    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The ids of each text, and where each token begins in it, in the unit of `measure`."""

    def measure(self, text: str) -> int:
        return len(text.encode())

    @abstractmethod
    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Decodes ids as they arrive, in whole characters. Invalid bytes and unknown ids become U+FFFD."""


class NoTokenizer(Tokenizer):
    """Stands in when the source holds tokens already. Nothing says what they mean, so they are shown as numbers."""

    name = identity = "binidx"
    vocab_size = 0

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        if texts:
            raise UserError(
                "The tokenizer 'binidx' is for a source that holds tokens already, and cannot encode text.\n"
                "Name the model's tokenizer instead (data.tokenizer in a config), such as world or neox."
            )
        return []

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(ids, ids) for ids in self.encode_arrays(texts)]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return (f"<{token}>" for token in tokens)


class ByteTokenizer(Tokenizer):
    name = identity = "bytes"
    vocab_size = 256

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(ids, np.arange(len(ids))) for ids in self.encode_arrays(texts)]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return decode_utf8(tokens, {byte: bytes([byte]) for byte in range(self.vocab_size)})


def int32_array(numbers: list[int]) -> np.ndarray:
    return np.frombuffer(struct.pack(f"{len(numbers)}i", *numbers), np.int32)  # Faster than np.array.


def decode_utf8(tokens: Iterable[int], bytes_by_token: dict[int, bytes]) -> Iterator[str]:
    unknown = REPLACEMENT.encode()
    return codecs.iterdecode((bytes_by_token.get(int(token), unknown) for token in tokens), "utf-8", "replace")
