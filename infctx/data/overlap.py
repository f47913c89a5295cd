"""Find tokens that occur on both sides of a split, through 64-bit hashes.

Only the validation side is held in memory. The training side is read in blocks.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

_BLOCK = 1 << 16
# A passage is compared in windows of 2 ** len(_MULTIPLIERS) tokens. Any large odd numbers would do.
_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93, 0xA0761D6478BD642F, 0xE7037ED1A0B428DB], np.uint64
)
WINDOW = 2 ** len(_MULTIPLIERS)
# Not all of a passage's windows, since those at the edge of a copied excerpt reach beyond it.
_COPIED_FRACTION = 0.9


class HashSet:
    """The hashes in any number of arrays, with vectorized lookup."""

    def __init__(self, *arrays: np.ndarray) -> None:
        self._sorted = sorted_distinct(np.concatenate([np.zeros(0, np.uint64), *arrays]))
        # A sparse table of the top bits rules out nearly every other hash without a search.
        bits = min(27, len(self._sorted).bit_length() + 6)
        self._shift = np.uint64(64 - bits)
        self._table = np.zeros(1 << bits, bool)
        self._table[self._slots(self._sorted)] = True

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        found = np.zeros(len(hashes), bool)
        for first in range(0, len(hashes), _BLOCK):
            likely = first + np.flatnonzero(self._table[self._slots(hashes[first : first + _BLOCK])])
            places = np.searchsorted(self._sorted, hashes[likely]).clip(max=len(self._sorted) - 1)
            found[likely] = self._sorted[places] == hashes[likely]
        return found

    def among(self, hashes: np.ndarray) -> np.ndarray:
        """Return the members that occur in `hashes`."""
        return sorted_distinct(hashes[self.contains(hashes)])

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> self._shift).view(np.int64)


def sorted_distinct(values: np.ndarray) -> np.ndarray:
    """Do what `np.unique` does. Since NumPy 2.3 that uses a hash table, which is far slower for these arrays."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def hash_tokens(tokens: np.ndarray) -> int:
    """Hash a row's tokens without its mask, since a model has seen the text whichever part was trained."""
    return xxh3_64_intdigest(np.ascontiguousarray(tokens, np.int32).data)


def hash_ranges(tokens: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Compute `hash_tokens` of each tokens[start:end]."""
    view, hashes = np.ascontiguousarray(tokens, np.int32).data, np.empty(len(starts), np.uint64)
    for first in range(0, len(starts), _BLOCK):
        part = slice(first, first + _BLOCK)
        ranges = zip(starts[part].tolist(), ends[part].tolist(), strict=True)
        hashes[part] = np.fromiter((xxh3_64_intdigest(view[start:end]) for start, end in ranges), np.uint64)
    return hashes


def found_in(hashes: np.ndarray, others: Iterable[np.ndarray]) -> np.ndarray:
    """Return whether each of `hashes` is in any of the arrays `others`, which may be large."""
    return HashSet(*map(HashSet(hashes).among, others if len(hashes) else ())).contains(hashes)


def copied_passages(passages: Iterable[np.ndarray], texts: Iterable[np.ndarray]) -> np.ndarray:
    """Return whether each passage occurs in any of the token arrays `texts`. A very short one never counts."""
    windows = [_adjacent_windows(passage) for passage in passages]
    if not windows:
        return np.zeros(0, bool)
    found = found_in(np.concatenate(windows), (block for text in texts for block in _all_windows(text)))
    return np.array([_is_copied(part) for part in np.split(found, np.cumsum([len(each) for each in windows])[:-1])])


class Passages:
    """A text that is small enough to hold, in which passages are looked up one at a time."""

    def __init__(self, text: np.ndarray) -> None:
        self._windows = HashSet(*_all_windows(text))

    def __contains__(self, passage: np.ndarray) -> bool:
        return _is_copied(self._windows.contains(_adjacent_windows(passage)))


def _is_copied(windows_found: np.ndarray) -> bool:
    return len(windows_found) > 0 and bool(windows_found.mean() >= _COPIED_FRACTION)


def _all_windows(tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Hash the window at every position. Each round joins two windows into one of twice the size."""
    for first in range(0, len(tokens) - WINDOW + 1, _BLOCK):
        hashes = tokens[first : first + _BLOCK + WINDOW - 1].astype(np.uint64) * _MULTIPLIERS[-1]
        for level, multiplier in enumerate(_MULTIPLIERS):
            hashes = hashes[: -(2**level)] * multiplier + hashes[2**level :]
        yield hashes


def _adjacent_windows(tokens: np.ndarray) -> np.ndarray:
    """Return the hashes of `_all_windows` at positions 0, WINDOW, 2 * WINDOW and so on."""
    hashes = tokens[: len(tokens) - len(tokens) % WINDOW].astype(np.uint64) * _MULTIPLIERS[-1]
    for multiplier in _MULTIPLIERS:
        hashes = hashes[::2] * multiplier + hashes[1::2]
    return hashes
