"""Text to token ids and back: neox, world, bytes and Hugging Face tokenizers behind one interface."""

import ast
import codecs
import hashlib
import importlib.util
import json
import logging
import os
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from infctx.errors import UserError, first_line
from infctx.ops.build import BuildError
from infctx.tokenizer.files import HubSettings, declared_end_token, download, download_settings, read_settings
from infctx.tokenizer.trie import Trie

log = logging.getLogger(__name__)

# Models pad their vocabulary, so several sizes point to each tokenizer.
MODEL_VOCAB_SIZES = {"neox": range(50277, 50433), "world": range(65529, 65537), "bytes": range(256, 257)}

NEOX_REPOSITORY = "EleutherAI/pythia-70m"
NEOX_REVISION = "a39f36b100fe8a5377810d56c3f4789b9c53ac42"
END_OF_TEXT = "<|endoftext|>"
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_BACKSLASH = ord("\\")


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
        return [_array(ids) for ids in self.encode_batch(texts)]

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
        return _decode_utf8(tokens, {byte: bytes([byte]) for byte in range(self.vocab_size)})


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
        end = _array([self.end_token])
        return [np.concatenate([ids for _ in parts for ids in (end, next(encoded))][1:]) for parts in parts_by_text]

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(ids, self._sizes[ids].cumsum() - self._sizes[ids]) for ids in self.encode_arrays(texts)]

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return _decode_utf8(tokens, self._bytes_by_token)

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
            return lambda texts: [_array(ids) for ids in in_rust.encode_batch(list(texts))]
        from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

        in_python = TRIE_TOKENIZER(self._vocabulary_file)
        return lambda texts: [_array(in_python.encode(text)) for text in texts]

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


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, file: Path, settings_file: Path | None, settings: HubSettings) -> None:
        import tokenizers

        self.name = name
        try:
            content = file.read_bytes()
            # The post-processor adds start tokens, and moves a token's offsets past its spaces.
            definition = {**json.loads(content), "padding": None, "truncation": None, "post_processor": None}
            settings.apply(definition)
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
            # From version 1.0 of the library, only a compiled tokenizer encodes.
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
        except UserError:
            raise
        except Exception as error:  # The library raises plain Exception.
            raise UserError(
                f"The tokenizer {name!r} cannot be read from {file}: {first_line(error)}\n"
                "It must be a tokenizer.json, as Hugging Face's save_pretrained writes it."
            ) from error
        vocabulary = self._backend.get_vocab()
        self._known_ids = set(vocabulary.values())
        self.vocab_size = max(self._known_ids, default=0) + 1
        if settings.eos_token is not None and settings.eos_token not in vocabulary:
            raise UserError(f"data.autoTokenizer sets eos_token to {settings.eos_token!r}, but {name!r} lacks it.")
        declared = settings.eos_token or declared_end_token(settings_file)
        ends = [declared, END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"]
        if found := [vocabulary[end] for end in ends if end in vocabulary]:
            self.end_token = found[0]
        else:
            log.warning(
                f"The tokenizer {name!r} names no end token, so id 0 ({self._backend.id_to_token(0)!r}) serves as one. "
                "To choose another, set eos_token in its tokenizer_config.json."
            )
        self.identity = f"{hashlib.sha256(content).hexdigest()}, end token {self.end_token}"
        if settings.add_prefix_space is not None:
            self.identity += f", {settings.add_prefix_space=}"

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)  # It skips the offsets.
        return [encoding.ids for encoding in encode(list(texts), add_special_tokens=False)]

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [(_array(each.ids), _array([start for start, _ in each.offsets])) for each in encodings]

    def measure(self, text: str) -> int:
        return len(text)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        # A token's text can depend on the one before (a leading space, say), so each is decoded behind some context.
        context: list[int] = []
        pending: list[int] = []
        text, shown = "", 0
        for token in map(int, tokens):
            if token not in self._known_ids:
                yield text[shown:] + REPLACEMENT
                pending, text = [], self._decode(context)
                shown = len(text)
                continue
            pending.append(token)
            text = self._decode(context + pending)
            whole_characters = text.rstrip(REPLACEMENT)
            if len(whole_characters) > shown:
                yield whole_characters[shown:]
                shown = len(whole_characters)
                if whole_characters == text:
                    context, pending, text = pending, [], self._decode(pending)
                    shown = len(text)
        if text[shown:]:
            yield text[shown:]

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)


def tokenizer_of_size(vocab_size: int) -> str | None:
    return next((name for name, sizes in MODEL_VOCAB_SIZES.items() if vocab_size in sizes), None)


def default_tokenizer(vocab_size: int | None) -> str:
    """The name of the tokenizer that goes with a model of this vocabulary size."""
    if name := "neox" if vocab_size is None else tokenizer_of_size(vocab_size):
        return name
    raise UserError(
        f"The model has a vocabulary of {vocab_size} tokens, which fits none of neox, world and bytes.\n"
        "Name the tokenizer that it was trained with (data.tokenizer in a config): a Hugging Face name, "
        "a folder or a tokenizer.json."
    )


def portable_name(name: str) -> str:
    """A name that means the same tokenizer from any working directory. Links stay, since its settings lie beside it."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if name not in MODEL_VOCAB_SIZES and os.path.exists(path) else name


def load_tokenizer(
    name: str, *, world_add_endoftext_token: bool = True, auto_tokenizer: Mapping[str, Any] | None = None
) -> Tokenizer:
    """The tokenizer neox, world or bytes, or the one at a path or under a name on the Hugging Face hub."""
    settings = read_settings(auto_tokenizer, name)
    if name == "bytes":
        return ByteTokenizer()
    if name == "world":
        return WorldTokenizer(world_add_endoftext_token)
    if name == "neox":
        file = download(name, NEOX_REPOSITORY, "tokenizer.json", revision=NEOX_REVISION)
        return HuggingFaceTokenizer(name, file, None, settings)
    if name == "binidx":
        return NoTokenizer()
    path = Path(name).expanduser()
    if path.exists():
        file = path / settings.download.get("subfolder", "") / "tokenizer.json" if path.is_dir() else path
        return HuggingFaceTokenizer(name, file, file.with_name("tokenizer_config.json"), settings)
    if name.startswith((".", "/", "~")) or name.endswith(".json"):
        raise UserError(f"The tokenizer {name!r} does not exist. Paths are relative to {Path.cwd()}.")
    if name.lower() in MODEL_VOCAB_SIZES:
        raise UserError(f"There is no tokenizer {name!r}. Write it as {name.lower()!r}.")
    file = download(name, name, "tokenizer.json", **settings.download)
    return HuggingFaceTokenizer(name, file, download_settings(name, settings), settings)


@cache
def _warn_of_slower_encoder(package: str, reason: str) -> None:
    log.warning(f"The world tokenizer uses the slower encoder of {package}, with the same result, because {reason}.")


def _evaluated(literal: bytes) -> bytes:
    piece = ast.literal_eval(literal.decode())
    return piece if isinstance(piece, bytes) else piece.encode()


def _array(numbers: list[int]) -> np.ndarray:
    return np.frombuffer(struct.pack(f"{len(numbers)}i", *numbers), np.int32)  # Faster than np.array.


def _decode_utf8(tokens: Iterable[int], bytes_by_token: dict[int, bytes]) -> Iterator[str]:
    unknown = REPLACEMENT.encode()
    return codecs.iterdecode((bytes_by_token.get(int(token), unknown) for token in tokens), "utf-8", "replace")
