"""A digest of everything that decides what a build produces."""

import hashlib
import json
import os
import time
from dataclasses import fields
from pathlib import Path

from infctx.options.data import DataOptions
from infctx.tokenizer import Tokenizer

# Raise it with any change that makes other rows from the same files and settings, so that saved data is built again.
_PIPELINE_VERSION = 1

# Some file systems keep times in steps of two seconds, so an edit that soon after the last may leave no trace.
_SETTLED_AFTER_NS = 3 * 10**9

# Every other key counts, so that a new one cannot be forgotten.
_PREFIXES_LEFT_OUT = ("streaming", "dataloader_")
_KEYS_LEFT_OUT = {
    # These do not change the rows.
    "data_path",
    "data_path_storage_options",
    "cache_dir",
    "skip_datapath_setup",
    "datapack_config_path",
    "processing_max_batch_size",
    # These count by their effect: the files' content, the tokenizer's identity, the chunk size, packing and sorting.
    "source_data_dir",
    "validation_data_dir",
    "tokenizer",
    "world_add_endoftext_token",
    "text_rechunk_size",
    "text_rechunk_auto",
    "text_rechunk_force",
    "packing_enable",
    "sort_by_length",
}
_CREDENTIALS = ("token", "use_auth_token", "storage_options")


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


def fingerprint(source_marks: list[str], tokenizer: Tokenizer, options: DataOptions) -> str:
    """`source_marks` stand for the source: its files' hashes, and whatever else decides its rows."""
    settings = [(key, _setting(options, key)) for key in sorted(_keys_that_count(options))]
    return digest(
        [
            _PIPELINE_VERSION,
            source_marks,
            tokenizer.identity,
            options.chunk_size,
            options.packs,
            options.keeps_order,
            settings,
        ]
    )


def digest(inputs: object) -> str:
    """The order within a mapping counts, as it does in the maps that lay out a conversation."""
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()


def _setting(options: DataOptions, key: str) -> object:
    value = getattr(options, key)
    if key == "source_dataset_params" and value:
        return {name: item for name, item in value.items() if name not in _CREDENTIALS} or None
    return value


def _keys_that_count(options: DataOptions) -> set[str]:
    prefixes = _PREFIXES_LEFT_OUT if options.packs else (*_PREFIXES_LEFT_OUT, "packing_")
    keys = {field.name for field in fields(options) if not field.name.startswith(prefixes)} - _KEYS_LEFT_OUT
    if not options.keeps_order:
        keys.remove("sort_asc")
    source = str(options.source)
    if "/" in source and any(os.path.exists(os.path.expanduser(source + ending)) for ending in ("", ".idx")):
        keys.remove("source")  # A path, whose files are hashed.
    return keys


def _hash_file(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as content:
        while block := content.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
