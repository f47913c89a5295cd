"""Open the source that the `data:` options name: local files, a saved dataset, or a Hugging Face dataset.

`source_keys` goes the other way, from a path to the options that name it.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path

from infctx.config.data import DataOptions
from infctx.data.formats.tokens import text_columns
from infctx.data.sources.binidx import is_stem
from infctx.data.sources.files import EXTENSIONS, extension, kind_of
from infctx.data.sources.hub import hub_splits
from infctx.data.sources.local import is_saved, local_splits, saved_splits, validation_source, walk
from infctx.data.sources.readers import Reader
from infctx.data.sources.row import Source
from infctx.data.sources.splits import choose_splits
from infctx.data.store.directory import MANIFEST_FILE, is_remote
from infctx.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_MISSPELLED_KINDS = {"jsonl": "json", "ndjson": "json", "txt": "text", "pq": "parquet"}


def open_source(options: DataOptions, streaming: bool = False, wait: bool = True) -> Source:
    """Find the files and splits of the source. Its rows are read only when it is iterated.

    With `streaming`, a dataset on the hub is read over the network instead of being downloaded.
    Without `wait`, this raises network.Unreachable if the hub does not serve the dataset at the first request.
    """
    if options.validation_data_dir and options.source_validation_split:
        raise UserError("data.validation_data_dir and data.source_validation_split are both set. Remove one.")
    # A row function may take any columns, but those of a table are still needed to find its header.
    known = frozenset() if options.row_function and options.source not in ("csv", "tsv") else text_columns(options)
    try:
        return _open(options, known, streaming, wait)
    except OSError as error:
        raise UserError(f"The files of data.source ({options.source}) cannot be read: {error}") from error


def effective_options(options: DataOptions, source: Source) -> DataOptions:
    """Return the options to apply to `source`, so that text files give the same samples on the hub as on disk."""
    return replace(options, source="text") if source.is_text else options


def validation_files(options: DataOptions) -> list[Path]:
    """Return the local files that validation_data_dir names beside a dataset on the hub."""
    test = _validation_of_any_kind(options.validation_data_dir, frozenset())
    return test.files if test else []


def _open(options: DataOptions, known: frozenset[str], streaming: bool, wait: bool) -> Source:
    name, held_out = str(options.source), options.validation_data_dir
    path = Path(name).expanduser()
    parameters = {key: value for key, value in (options.source_dataset_params or {}).items() if value is not None}
    if name in EXTENSIONS:
        if not options.source_data_dir:
            raise UserError(
                f"data.source is {name!r}, but data.source_data_dir is not set. Name a file or directory there."
            )
        return _open_files(Reader(name, parameters, known), "source_data_dir", options)
    if is_saved(path):
        if path.resolve() == Path(str(options.data_path)).expanduser().resolve():
            raise UserError(
                "data.source and data.data_path are the same directory. Set source: null, or a new data_path."
            )
        _warn_of_ignored_keys(options, "a saved dataset", "source_data_dir", "source_dataset_params", "cache_dir")
        splits = saved_splits(path)
    elif options.tokenizer == "binidx":
        _warn_of_ignored_keys(options, "binidx files that data.source names", "source_data_dir")
        return _open_files(Reader("binidx", parameters, known), "source", options)
    else:
        if not path.is_dir():
            _check_hub_name(name, path)
        splits = hub_splits(options, parameters, known, streaming, wait)
    return choose_splits(splits, _validation_of_any_kind(held_out, known), options, name)


def _open_files(reader: Reader, key: str, options: DataOptions) -> Source:
    _warn_of_ignored_keys(options, "local files", "cache_dir")
    test = validation_source(reader, options.validation_data_dir) if options.validation_data_dir else None
    return choose_splits(local_splits(reader, key, options, test), test, options, getattr(options, key))


def _validation_of_any_kind(location: str | None, known: frozenset[str]) -> Source | None:
    """Open validation data beside a Hugging Face dataset. The extensions of the files tell their kind."""
    if not location:
        return None
    root = Path(location).expanduser()
    if is_saved(root):
        if len(splits := saved_splits(root)) != 1:
            raise UserError(
                f"data.validation_data_dir ({location}) has the splits {list(splits)}. Name the subdirectory of one."
            )
        return splits.popitem()[1]
    kinds = {kind for file in (walk(root) if root.is_dir() else [root]) if (kind := kind_of(file))}
    if len(kinds) != 1:
        raise UserError(
            f"data.validation_data_dir is {location!r}. It must be a saved dataset, or a local file or directory of "
            f"one kind that its extension tells: {', '.join(EXTENSIONS)}."
        )
    return validation_source(Reader(kinds.pop(), {}, known), location)


def _check_hub_name(name: str, path: Path) -> None:
    """Raise if `name` is clearly a mistyped path or kind, before any request goes to the hub."""
    if is_stem(path) or path.suffix in EXTENSIONS["binidx"]:
        raise UserError(f"data.source is {name!r}, which is binidx data. Set `tokenizer: binidx` as well.")
    if path.is_file():
        raise UserError(
            f"data.source is {name!r}, which is a file. Name it in data.source_data_dir, and set data.source to its "
            f"kind: {kind_of(path) or ', '.join(EXTENSIONS)}."
        )
    meant = _MISSPELLED_KINDS.get(name.lower(), name.lower())
    suggestion = "" if "/" in name else did_you_mean(meant, EXTENSIONS)
    # A few old datasets have no owner in their name, and wikitext is not a typo for text.
    is_typo = bool(suggestion) and len(meant) <= max(len(kind) + 1 for kind in EXTENSIONS if kind in suggestion)
    if is_typo or not _HUB_NAME.fullmatch(name) or ("/" not in name and kind_of(name)):
        raise UserError(
            f"data.source is {name!r}, which is not a kind of file ({', '.join(EXTENSIONS)}), a directory or a "
            f"Hugging Face name such as owner/name.{suggestion} Paths are relative to {Path.cwd()}."
        )


def _warn_of_ignored_keys(options: DataOptions, what: str, *keys: str) -> None:
    has_mirror = is_remote(options.data_path) and not options.streaming  # The mirror of S3 data goes in cache_dir.
    for key in keys:
        if getattr(options, key) and not (key == "cache_dir" and has_mirror):
            log.warning(f"data.{key} has no effect on {what}.")


def source_keys(location: str, kind: str | None = None) -> dict[str, str]:
    """Return the `data:` keys that name this file or directory. For a prepared dataset that is only data_path."""
    path = Path(location).expanduser()
    if not (path.exists() or is_stem(path)):
        neighbors = map(str, path.parent.glob("*"))
        hint = did_you_mean(location, neighbors) or " For a Hugging Face dataset, use --data.source=NAME."
        raise UserError(f"The data {location!r} does not exist.{hint}")
    if (path / MANIFEST_FILE).is_file():
        return {"data_path": location}
    if is_saved(path):
        return {"source": str(path.absolute())}
    return {"source": kind or ("binidx" if is_stem(path) else _kind(path)), "source_data_dir": location}


def _kind(path: Path) -> str:
    try:
        files = list(walk(path)) if path.is_dir() else [path]
    except OSError as error:
        raise UserError(f"The directory {str(path)!r} cannot be read: {error}") from error
    kinds = {"tsv" if extension(file) == ".tsv" else kind for file in files if (kind := kind_of(file))}
    if len(kinds) > 1:
        raise UserError(
            f"{str(path)!r} holds files of several kinds: {', '.join(sorted(kinds))}. "
            f"Choose one, as in --data.source={min(kinds)}."
        )
    return kinds.pop() if kinds else "text"
