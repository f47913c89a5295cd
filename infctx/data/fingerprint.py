"""A digest of everything that decides what a build produces."""

import hashlib
import json
import time
from dataclasses import asdict
from pathlib import Path

from infctx.options.data import DataOptions
from infctx.tokenizer import Tokenizer

# Some file systems keep times in steps of two seconds, so an edit that soon after the last may leave no trace.
_SETTLED_AFTER_NS = 3 * 10**9

# Every other key counts, so that a new one cannot be forgotten.
_KEYS_LEFT_OUT = {
    # These do not change the rows.
    "data_path",
    "skip_datapath_setup",
    "dataloader_shuffle_training",
    # These count by their effect: the files' content, the tokenizer's identity and the chunk size.
    "source_data_dir",
    "tokenizer",
    "world_add_endoftext_token",
    "text_rechunk_size",
    "text_rechunk_auto",
    "text_rechunk_force",
}


def hash_files(files: list[Path], known: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Each file's content hash, and what to pass as `known` next time so that unchanged files are not read again."""
    hashes, settled = [], {}
    for file in files:
        now, status = time.time_ns(), file.stat()
        stamp = f"{file.resolve()}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"
        hashes.append(known.get(stamp) or _hash_file(file))
        if now - status.st_mtime_ns > _SETTLED_AFTER_NS:
            settled[stamp] = hashes[-1]
    return hashes, settled


def fingerprint(file_hashes: list[str], tokenizer: Tokenizer, options: DataOptions) -> str:
    settings = {key: value for key, value in asdict(options).items() if key not in _KEYS_LEFT_OUT}
    inputs = [file_hashes, tokenizer.identity, options.chunk_size, settings]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def _hash_file(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as content:
        while block := content.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
