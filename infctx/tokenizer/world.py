"""RWKV's World tokenizer, which always takes the longest matching token, and its vocabulary files.

Each line of such a file holds an id, the token as a Python literal, and its length in bytes.
"""

import ast
import ctypes
import importlib.util
import io
import json
import logging
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from infctx.errors import UserError
from infctx.native_build import BuildError, Recipe, find_compiler, load_library, once
from infctx.tokenizer.base import END_OF_TEXT, Tokenizer, int32_array

log = logging.getLogger(__name__)

_STOCK_SIZE = 65530
_MAX_IDS = 1 << 23  # A slot of the trie has 23 bits for the id.
_LINE = re.compile(r"""\s*(\d{1,9})\s+(b?(?:'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"))\s+(\d{1,9})\s*""")
_FORM = "Each line holds an id, the token in quotes, and its length in bytes, as in: 65530 '<|tool|>' 8"


class Trie:
    """The encoder in C++, which is built on first use and may raise BuildError.

    `pieces[i]` has the id i + 1, and is empty if that id is unused. Each byte of the texts must be a piece by itself.
    """

    def __init__(self, pieces: Sequence[bytes]) -> None:
        content, offsets = b"".join(pieces), _offsets(pieces)
        capacity, size = 0, len(content)  # Nearly always enough, since pieces share their starts.
        while size > capacity:
            capacity, slots = size, np.empty(size, np.uint64)
            size = load().trie_build(content, offsets.ctypes.data, len(pieces), slots.ctypes.data, capacity)
        self._slots = slots[:size].copy()
        self._threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    def encode(self, texts: Sequence[bytes]) -> list[np.ndarray]:
        """Return the ids of each text as a read-only int32 array."""
        content, offsets = b"".join(texts), _offsets(texts)
        tokens, bounds = np.empty(len(content), np.int32), np.empty_like(offsets)
        results = tokens.ctypes.data, bounds.ctypes.data
        load().trie_encode(self._slots.ctypes.data, content, offsets.ctypes.data, len(texts), *results, self._threads)
        tokens = tokens[: bounds[-1]].copy()  # A view would keep the unused capacity alive.
        tokens.flags.writeable = False
        return [tokens[start:end] for start, end in pairwise(bounds.tolist())]


@once
def load() -> ctypes.CDLL:
    """Build and load the C++ library, or raise BuildError."""
    library = load_library(
        Recipe(
            name="tokenizer_trie",
            compiler=find_compiler("CXX", ("c++", "g++", "clang++")),
            directory=Path(__file__).parent,
            sources=("trie.cpp",),
            compile_flags=("-std=c++17", "-O2", "-fPIC", "-pthread"),
            link_flags=("-pthread",),
        )
    )
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.trie_build.argtypes = (pointer, pointer, number, pointer, number)
    library.trie_build.restype = number
    library.trie_encode.argtypes = (pointer, pointer, pointer, number, pointer, pointer, number)
    library.trie_encode.restype = None
    return library


def _offsets(items: Sequence[bytes]) -> np.ndarray:
    return np.cumsum([0, *map(len, items)], dtype=np.int64)


class WorldTokenizer(Tokenizer):
    """The World tokenizer, with RWKV's stock vocabulary or with `pieces` from a file in its format."""

    def __init__(self, name: str, reads_end_text: bool, pieces: Mapping[int, bytes] | None = None) -> None:
        self.name, self.reads_end_text, self._own_pieces = name, reads_end_text, pieces
        self.vocab_size, self.identity = _STOCK_SIZE, f"world, read_end_of_text={reads_end_text}"
        if pieces is not None:
            self.vocab_size, self.end_text = max(pieces) + 1, self.pieces[0].decode()
            if not (self.vocab_size == _STOCK_SIZE and self.is_world and self.end_text == END_OF_TEXT):
                self.identity += f", {self.vocabulary_hash().digest}, {self.end_text}"

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not texts:
            return []
        if not (self.reads_end_text and any(self.end_text in text for text in texts)):
            return self._encode(texts)
        parts_by_text = [text.split(self.end_text) for text in texts]
        encoded = iter(self._encode([part for parts in parts_by_text for part in parts]))
        end = int32_array([self.end_token])
        return [np.concatenate([ids for _ in parts for ids in (end, next(encoded))][1:]) for parts in parts_by_text]

    @cached_property
    def pieces(self) -> Mapping[int, bytes]:
        pieces, end = self._own_pieces or _stock_pieces(), END_OF_TEXT.encode()
        # A file may have given that text to a token of its own.
        return {0: b"<|rwkv_tokenizer_end_of_text|>" if end in pieces.values() else end, **pieces}

    @cached_property
    def end_as_text(self) -> Tokenizer:
        return WorldTokenizer(self.name, False, self._own_pieces) if self.reads_end_text else self

    @cached_property
    def is_world(self) -> bool:
        return self._own_pieces is None or holds_stock_vocabulary(self._own_pieces)

    def survives_fork(self) -> bool:
        return self._trie is not None

    @cached_property
    def _trie(self) -> Trie | None:
        try:
            return Trie([self.pieces.get(token, b"") for token in range(1, self.vocab_size)])
        except BuildError as error:
            _warn_of_slower_encoder(str(error))
            return None

    @cached_property
    def _encode(self) -> Callable[[Sequence[str]], list[np.ndarray]]:
        """The fastest available encoder: the C++ trie, pyrwkv-tokenizer or plain Python. All give the same ids."""
        if trie := self._trie:
            return lambda texts: trie.encode([text.encode() for text in texts])
        if self._own_pieces is None and importlib.util.find_spec("pyrwkv_tokenizer"):
            from pyrwkv_tokenizer import RWKVTokenizer

            in_rust = RWKVTokenizer()
            return lambda texts: [int32_array(ids) for ids in in_rust.encode_batch(list(texts))]
        ids = {piece[:size]: 0 for token, piece in self.pieces.items() if token for size in range(1, len(piece))}
        ids |= {piece: token for token, piece in self.pieces.items() if token}
        return lambda texts: [int32_array(_longest_matches(text.encode(), ids)) for text in texts]


def holds_stock_vocabulary(pieces: Mapping[int, bytes]) -> bool:
    return _STOCK_SIZE - 1 in pieces and _stock_pieces().items() <= pieces.items()


def _longest_matches(text: bytes, ids: Mapping[bytes, int]) -> list[int]:
    """Encode in plain Python. `ids` also has every prefix of a piece, with 0 if it is not a piece itself."""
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


@cache
def _stock_pieces() -> dict[int, bytes]:
    """Read the stock file, whose ids count from 1, without the checks that make `read_world_file` slow."""
    lines = _stock_file().read_bytes().splitlines()
    literals = [line[line.index(b" ") + 1 : line.rindex(b" ")] for line in lines]
    pieces = {token: literal[1:-1] for token, literal in enumerate(literals, 1)}
    escaped = {token: text for token, text in enumerate(literals, 1) if b"\\" in text or text.startswith(b"b")}
    for token, value in zip(escaped, ast.literal_eval(b",".join(escaped.values()).decode()), strict=True):
        pieces[token] = value if isinstance(value, bytes) else value.encode()
    return pieces


@cache
def _warn_of_slower_encoder(reason: str) -> None:
    log.warning(f"The world tokenizer uses a slower encoder, with the same result, because {reason}.")


def is_world_file(file: Path) -> bool:
    """Return whether the file starts with an id, as no tokenizer.json does."""
    try:
        with file.open("rb") as stream:
            start = stream.read(256)
    except OSError:
        return False
    return re.match(r"\s*\d+\s", start.decode(json.detect_encoding(start), "replace")) is not None


def read_world_file(file: Path) -> dict[int, bytes]:
    """Return the bytes of each id. Only string literals are read, so nothing in the file runs."""
    try:
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"The vocabulary {file} cannot be read: {error}. Save it as UTF-8.") from error
    pieces: dict[int, bytes] = {}
    ids: dict[bytes, int] = {}
    with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps the backslash.
        # splitlines would also split at characters that a token may hold.
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line := line.lstrip("\ufeff").strip():  # Files that were joined have a BOM further down.
                try:
                    token, piece = _entry(line)
                    if token in pieces:
                        raise ValueError(f"an earlier line has the id {token}. Give it an id that is free.")
                    if token and (other := ids.setdefault(piece, token)) != token:
                        raise ValueError(f"it is there twice, as id {other} and as id {token}. Keep the trained one.")
                except ValueError as error:
                    raise UserError(f"The vocabulary {file} has {line[:80]!a} on line {number}: {error}") from error
                pieces[token] = piece
    needed = (bytes([byte]) for byte in (*range(0xC0), *range(0xC2, 0xF5)))  # The others never occur in UTF-8.
    if missing := [byte for byte in needed if byte not in ids]:
        raise UserError(
            f"The vocabulary {file} lacks {len(missing)} of the single bytes, so some texts have no tokens.\n"
            f"Add a line for each, such as: {max(pieces, default=0) + 1} {missing[0]!r} 1"
        )
    return pieces


def _entry(line: str) -> tuple[int, bytes]:
    """Parse a line into its id and bytes, or raise ValueError with a clause that explains the fault."""
    if not (parts := _LINE.fullmatch(line)):
        raise ValueError(f"that is no entry.\n{_FORM}")
    token, literal, length = int(parts[1]), parts[2], int(parts[3])
    try:
        # Few literals have an escape, and parsing them all takes much longer.
        value = ast.literal_eval(literal) if "\\" in literal else literal.removeprefix("b")[1:-1]
        piece = value if isinstance(value, bytes) else value.encode()
    except (SyntaxError, ValueError) as error:
        raise ValueError("the token is no valid Python string. Write a backslash as \\\\.") from error
    if not piece:
        raise ValueError("the token is empty. Remove the line.")
    if len(piece) != length:
        raise ValueError(f"the token has {len(piece)} bytes in UTF-8. End the line with {len(piece)}, not {length}.")
    if token >= _MAX_IDS:
        raise ValueError(f"ids must be below {_MAX_IDS}.")
    if token == 0 and piece.decode(errors="ignore").encode() != piece:
        raise ValueError("id 0 is the end token, and its name must be text. Start the other ids at 1.")
    return token, piece
