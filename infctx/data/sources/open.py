"""Open the source that the `data:` options name: local files, a saved dataset, or a Hugging Face dataset."""

import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from infctx.config.data import DataOptions
from infctx.data.formats import chat
from infctx.data.sources.files import EXTENSIONS, kind_of
from infctx.data.sources.hub import hub_splits, is_saved, saved_splits
from infctx.data.sources.local import local_source, local_splits, walk
from infctx.data.sources.pretokenized import with_token_arrays
from infctx.data.sources.readers import bad_parameter, check_parameters
from infctx.data.sources.row import Source, column_key
from infctx.data.sources.splits import TRAIN, choose_splits, with_test
from infctx.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

_USUAL_COLUMNS = ("text", "prompt", "completion", "instruction", "input", "output", *chat.USUAL_COLUMNS)
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_MISSPELLED_KINDS = {"jsonl": "json", "ndjson": "json", "txt": "text", "pq": "parquet"}


def open_source(options: DataOptions, streaming: bool = False, wait: bool = True) -> Source:
    """Find the files and splits of the source. Its rows are read only when it is iterated.

    With `streaming`, a dataset on the hub is read over the network instead of being downloaded.
    Without `wait`, this raises network.Unreachable if the hub does not serve the dataset at the first request.
    """
    parameters = {key: value for key, value in (options.source_dataset_params or {}).items() if value is not None}
    known = _known_columns(options)
    if options.validation_data_dir and options.source_validation_split:
        raise UserError("data.validation_data_dir and data.source_validation_split are both set. Remove one.")
    try:
        source = _open(options, parameters, known, streaming, wait)
    except OSError as error:
        raise UserError(f"The files of data.source ({options.source}) cannot be read: {error}") from error
    ignored = frozenset(column_key(str(name)) for name in options.ignore_fields or ())
    return source if options.row_function else _with_token_arrays(source, known, ignored)


def effective_options(options: DataOptions, source: Source) -> DataOptions:
    """Return the options to apply to `source`, so that text files give the same samples on the hub as on disk."""
    return replace(options, source="text") if source.is_text else options


def validation_files(options: DataOptions) -> list[Path]:
    """Return the local files that validation_data_dir names beside a dataset on the hub."""
    location = options.validation_data_dir
    return _validation_of_any_kind(location, frozenset()).files if location else []


def _open(
    options: DataOptions, parameters: dict[str, Any], known: frozenset[str], streaming: bool, wait: bool
) -> Source:
    name = str(options.source)
    path = Path(name).expanduser()
    if name in EXTENSIONS:
        if not options.source_data_dir:
            raise UserError(
                f"data.source is {name!r}, but data.source_data_dir is not set. Name a file or directory there."
            )
        return _open_files(name, "source_data_dir", options, parameters, known)
    if is_saved(path):
        if path.resolve() == Path(str(options.data_path)).expanduser().resolve():
            raise UserError(
                "data.source and data.data_path are the same directory. Set source: null, or a new data_path."
            )
        _warn_of_ignored_keys(options, "a saved dataset", "source_data_dir", "source_dataset_params", "cache_dir")
        splits = saved_splits(path)
    elif options.tokenizer == "binidx":
        _warn_of_ignored_keys(options, "binidx files that data.source names", "source_data_dir")
        return _open_files("binidx", "source", options, parameters, known)
    else:
        if not path.is_dir():
            _check_hub_name(name, path)
        splits = hub_splits(options, parameters, known, streaming, wait)
    source = choose_splits(splits, options, name)
    if options.validation_data_dir:
        return with_test(source, _validation_of_any_kind(options.validation_data_dir, known))
    return source


def _open_files(kind: str, key: str, options: DataOptions, parameters: dict[str, Any], known: frozenset[str]) -> Source:
    check_parameters(kind, parameters)
    _warn_of_ignored_keys(options, "local files", "cache_dir")
    location = getattr(options, key)
    if "data_files" in parameters and Path(location).expanduser().is_file():
        raise bad_parameter("data_files", parameters["data_files"], f"left out when data.{key} is a single file")
    held_out = options.validation_data_dir
    test = local_source(kind, "validation_data_dir", held_out, parameters, known) if held_out else None
    splits = local_splits(kind, key, location, parameters, known, test.files if test else [])
    if len(splits) == 1 and (options.source_dataset_split != TRAIN or options.source_validation_split):
        split_key = "source_validation_split" if options.source_validation_split else "source_dataset_split"
        raise UserError(
            f"data.{split_key} is {getattr(options, split_key)!r}, but these {kind} files have no splits. Remove it, "
            "and name the files in data.source_data_dir and data.validation_data_dir."
        )
    train = choose_splits(splits, options, location)
    if test and not {file.resolve() for file in test.files}.isdisjoint(file.resolve() for file in train.files):
        raise UserError(
            f"data.validation_data_dir ({options.validation_data_dir}) holds the file that is trained on. "
            "Name another, or remove the key so that data.test_split holds out some rows."
        )
    return with_test(train, test)


def _validation_of_any_kind(location: str, known: frozenset[str]) -> Source:
    """Open validation data beside a Hugging Face dataset. The extensions of the files tell their kind."""
    root = Path(location).expanduser()
    if is_saved(root):
        splits = saved_splits(root)
        if len(splits) != 1:
            raise UserError(
                f"data.validation_data_dir ({location}) has the splits {list(splits)}. Name the subdirectory of one."
            )
        return next(iter(splits.values()))
    kinds = {kind for file in (walk(root) if root.is_dir() else [root]) if (kind := kind_of(file))}
    if len(kinds) != 1:
        raise UserError(
            f"data.validation_data_dir is {location!r}. It must be a saved dataset, or a local file or directory of "
            f"one kind that its extension tells: {', '.join(EXTENSIONS)}."
        )
    return local_source(kinds.pop(), "validation_data_dir", location, {}, known)


def _check_hub_name(name: str, path: Path) -> None:
    """Raise if `name` is clearly a mistyped path or kind, before any request goes to the hub."""
    if Path(f"{path}.idx").is_file() or path.suffix in EXTENSIONS["binidx"]:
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


def _known_columns(options: DataOptions) -> frozenset[str]:
    """Return the column names that the row formats use. Readers recognize headers and wrapper objects by them."""
    if options.row_function and options.source not in ("csv", "tsv"):  # These need them to find the header.
        return frozenset()
    chosen = [getattr(options, key, None) for key in ("custom_text_key", "conversation_key", "chat_key")]
    names = [*_USUAL_COLUMNS, *chosen, *(getattr(options, "multi_column_keys", None) or ())]
    return frozenset(column_key(str(name)) for name in names if name)


def _with_token_arrays(source: Source, known: frozenset[str], ignored: frozenset[str]) -> Source:
    test = _with_token_arrays(source.test, known, ignored) if source.test else None
    convert = partial(with_token_arrays, known=known, ignored=ignored)
    return replace(source, read=partial(convert, source, source.warn), convert=convert, test=test)


def _warn_of_ignored_keys(options: DataOptions, what: str, *keys: str) -> None:
    has_mirror = "://" in str(options.data_path) and not options.streaming  # The mirror of S3 data goes in cache_dir.
    for key in keys:
        if getattr(options, key) and not (key == "cache_dir" and has_mirror):
            log.warning(f"data.{key} has no effect on {what}.")
