"""Tell models apart by their values, whatever file format or dtype holds them."""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from infctx.files import cache_directory, locked
from infctx.weights.lazy import LazyTensor, Weights
from infctx.weights.tensor_files import file_stamp

_ENTRIES_AT_ONCE = 1 << 20
_MAX_THREADS = 8


class Fingerprint(NamedTuple):
    full: str
    """A hash of each tensor's name and of all its values. This is the one to store."""
    sampled: str
    """What files of format 1 store: a hash of the first and the last 1,024 values of each tensor."""

    def matches(self, stored: str) -> bool:
        return stored in self


def fingerprint(weights: Weights, files: Sequence[Path] = ()) -> Fingerprint:
    """Hash the weights. If they depend on `files` alone, the result is cached until one of those changes."""
    stamps = [file_stamp(file) for file in files]
    if not stamps or None in stamps:
        return Fingerprint(_full_hash(weights), _sampled_hash(weights))
    entry = cache_directory() / "fingerprints" / hashlib.sha256(os.fsencode(files[0].resolve())).hexdigest()[:32]
    key = json.dumps(stamps)
    with ExitStack() as lock:
        with suppress(OSError, NotImplementedError):  # The cache may be read-only, or have no locks.
            entry.parent.mkdir(parents=True, exist_ok=True)
            lock.enter_context(locked(entry.with_suffix(".lock")))  # One rank computes, and the others wait for it.
        with suppress(OSError, ValueError, KeyError, TypeError):
            return Fingerprint(*json.loads(entry.read_bytes())[key])
        result = Fingerprint(_full_hash(weights), _sampled_hash(weights))
        with suppress(OSError):
            entry.write_text(json.dumps({key: result}), encoding="utf-8")
        return result


def _full_hash(weights: Weights) -> str:
    names = sorted(weights)
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
        hashes = list(threads.map(_tensor_hash, (weights.stored[name] for name in names)))
    return "sha256:" + hashlib.sha256(json.dumps([names, hashes]).encode()).hexdigest()[:32]


def _tensor_hash(stored: LazyTensor) -> str:
    digest = hashlib.sha256()
    for piece in stored.cut(0, stored.shape).pieces:
        for chunk in piece.split(_ENTRIES_AT_ONCE):
            digest.update(_fp32_bytes(chunk))
    return digest.hexdigest()


def _sampled_hash(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, stored in sorted(weights.stored.items()):
        size = math.prod(stored.shape)
        digest.update(f"{name}{size}".encode())
        for start in (0, max(0, size - 1024)):
            digest.update(_fp32_bytes(stored.cut(start, [min(1024, size)]).read()))
    return digest.hexdigest()[:16]


def _fp32_bytes(values: Tensor) -> memoryview:
    return values.detach().float().contiguous().numpy().data
