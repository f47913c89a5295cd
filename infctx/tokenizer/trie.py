"""A greedy longest-match encoder in C++, built on first use. It returns arrays and releases the GIL."""

import ctypes
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from infctx.native_build import Recipe, find_compiler, load_library, once


class Trie:
    """An encoder in which `pieces[i]` has the id i + 1, and is empty if that id is unused. Raises BuildError.

    Each byte of the texts must be a piece by itself.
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
            folder=Path(__file__).parent,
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
