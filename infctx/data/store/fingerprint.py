"""Hash everything that decides which rows a build produces, so that builds and resumed runs notice a change."""

import hashlib
import json
import os
import time
from collections.abc import Container
from dataclasses import dataclass, fields
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.data.formats.row_function import row_function_digest
from infctx.data.sources.files import EXTENSIONS
from infctx.errors import Mismatch, report_mismatch
from infctx.tokenizer import Tokenizer

# Raise it with any change that makes other rows from the same files and config, a new default included.
_PIPELINE_VERSION = 2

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
_PARTIAL_BYTES = 1 << 16
_CREDENTIALS = ("token", "use_auth_token", "storage_options")


def hash_files(files: list[Path], known: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Hash each file. Also return what to pass as `known` next time, so that unchanged files are not read again."""
    hashes, settled = [], {}
    for file in files:
        now, status = time.time_ns(), file.stat()
        stamp = f"{file.resolve()}|{status.st_size}|{status.st_mtime_ns}|{status.st_ctime_ns}"
        hashes.append(known.get(stamp) or _hash_file(file))
        if now - status.st_mtime_ns > _SETTLED_AFTER_NS:
            settled[stamp] = hashes[-1]
    return hashes, settled


def partial_hash(file: Path) -> str:
    """Hash the size and both ends of a streamed file, which is too large to read before the run."""
    size = file.stat().st_size
    with file.open("rb") as content:
        start = content.read(_PARTIAL_BYTES)
        content.seek(max(0, size - _PARTIAL_BYTES))
        return f"{size} {hashlib.sha256(start + content.read()).hexdigest()}"


def stream_fingerprint(rows_fingerprint: str, options: DataOptions) -> str:
    """Add the keys that decide a stream's order to the fingerprint of its rows."""
    order = f"{options.streaming_shuffle_rows} {options.dataloader_shuffle_training}"
    return hashlib.sha256((rows_fingerprint + order).encode()).hexdigest()


def fingerprint(
    marks: list[str],
    tokenizer: Tokenizer,
    options: DataOptions,
    version: int = _PIPELINE_VERSION,
    always: Container[str] = (),
) -> str:
    """Fingerprint a build. `marks` are the hashes of the source's files, and whatever else decides their rows.

    A key at its default counts only if it is in `always`, so that a release that adds a key rebuilds nothing.
    """
    settings = _settings_that_count(options).items()
    changed = sorted((key, value) for key, value in settings if key in always or value != getattr(DataOptions, key))
    effects = [tokenizer.identity, options.chunk_size, options.packs, options.keeps_order]
    return digest([version, marks, *effects, changed])


def digest(inputs: object) -> str:
    """Hash a JSON value. The order of a mapping counts, as it does in the maps that lay out a conversation."""
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()


def is_local(options: DataOptions) -> bool:
    """Return whether the source is on this machine, and not on the hub."""
    return options.source in EXTENSIONS or options.tokenizer == "binidx" or _is_path(str(options.source))


def _is_path(source: str) -> bool:
    return any(os.path.exists(os.path.expanduser(source + ending)) for ending in ("", ".idx"))


def _settings_that_count(options: DataOptions) -> dict[str, object]:
    prefixes = _PREFIXES_LEFT_OUT if options.packs else (*_PREFIXES_LEFT_OUT, "packing_")
    keys = {field.name for field in fields(options) if not field.name.startswith(prefixes)} - _KEYS_LEFT_OUT
    settings = {key: getattr(options, key) for key in keys}
    if not options.keeps_order:
        del settings["sort_asc"]
    if "/" in str(options.source) and _is_path(str(options.source)):
        del settings["source"]  # Its files are hashed.
    if function := options.row_function:
        settings["row_function"] = [function, row_function_digest(function)]
    if parameters := options.source_dataset_params:
        settings["source_dataset_params"] = {k: v for k, v in parameters.items() if k not in _CREDENTIALS} or None
    return settings


def _hash_file(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@dataclass(frozen=True)
class ResumedRun:
    fingerprint: str | None
    """The fingerprint of the run's data. None if another program saved that data."""
    trains: bool = True
    """False if the checkpoint is only validated, which works on any data."""

    def had(self, saved: str | None) -> bool:
        """Return whether the run used the dataset that was saved with this fingerprint."""
        return self.had_all_of(saved) or self.had_all_of(without_overlap_fingerprint(saved))

    def had_all_of(self, saved: str | None) -> bool:
        """Return whether the run used that dataset with every one of its validation rows."""
        return self.fingerprint in (saved, swapped_fingerprint(saved))

    def report_change(self, cause: str, remedy: str) -> None:
        if self.trains:
            fact = f"The data has changed since the checkpoint was saved: {cause}."
            report_mismatch(Mismatch.RESUME_DATA, fact, remedy)


def swapped_fingerprint(saved: str | None) -> str | None:
    return saved and digest([saved, "swapped"])


def without_overlap_fingerprint(saved: str | None) -> str:
    """Return the fingerprint of a saved dataset without the validation rows that are also training rows."""
    return digest([saved, "without overlap"])
