"""A Hugging Face data set, on the hub or in a local repository, as a source.

The `datasets` library only says which files make up each split. They are then read like any other file, because its
own readers retype cells (007 becomes 7, NA becomes nothing) and keep a second copy of the data.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from infctx.data.inputs.arrow_reader import table_rows
from infctx.data.inputs.files import File, kind_of, listed
from infctx.data.inputs.parameters import PARAMETERS, Reader, check_parameters, read_files, reader_for
from infctx.data.inputs.search import walk
from infctx.data.readers import Row, Source
from infctx.errors import UserError
from infctx.options.data import DataOptions

log = logging.getLogger(__name__)

_OWN_KEYS = {"split": "source_dataset_split", "streaming": "streaming", "path": "source"}
# Arguments of load_dataset that have no bearing on the rows.
_IDLE_ARGUMENTS = ("num_proc", "keep_in_memory", "verification_mode", "save_infos", "trust_remote_code")
_NOT_ABOUT_READING = {"name", "version", "data_dir", "data_files", "description", "chunksize", "batch_size"}
_HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<revision>[^/]+)/(?P<name>.+)")


@dataclass(frozen=True)
class _Access:
    name: str
    streaming: bool
    cache_dir: str | None
    token: Any

    def __repr__(self) -> str:  # Keeps the token out of tracebacks and logs.
        return f"_Access({self.name!r})"


def hub_splits(
    options: DataOptions, parameters: dict[str, Any], known: frozenset[str], streaming: bool
) -> dict[str, Source]:
    import datasets  # Slow to import, and no other source needs it.

    name = os.path.expanduser(str(options.source))
    arguments = _arguments(options, parameters)
    access = _Access(name, streaming, arguments.get("cache_dir"), arguments.get("token"))
    with _explaining(access):
        builder = datasets.load_dataset_builder(name, **arguments)
        files = {str(split): list(map(str, urls)) for split, urls in (builder.config.data_files or {}).items()}
    if Path(name).is_dir() and len(builder.builder_configs) < 2 and "data_files" not in arguments:
        _warn_of_files_in_no_split(Path(name, arguments.get("data_dir", "")), files)

    kind, settings = builder.info.builder_name, _reading_settings(builder.config)
    is_plain = kind in PARAMETERS and set(settings) <= set(PARAMETERS[kind])
    if is_plain and files and all(_is_local(url) or _HUB_FILE.match(url) for urls in files.values() for url in urls):
        check_parameters(kind, settings)
        read = reader_for(kind, {"sample_by": "line", **settings}, known)
        return {split: _own_split(urls, kind, read, settings, access) for split, urls in files.items()}
    if kind in ("csv", "json"):
        log.warning(
            f"{name} is read by the datasets library{f', because of {list(settings)}' if settings else ''}. "
            "It may retype cells, so that 007 becomes 7 and NA is empty. Check the rows with `infctx preview`."
        )
    return _library_splits(builder, files, settings, access)


def _arguments(options: DataOptions, parameters: dict[str, Any]) -> dict[str, Any]:
    for key, own in _OWN_KEYS.items():
        if key in parameters:
            raise UserError(f"data.source_dataset_params has {key!r}. Remove it, and set data.{own} instead.")
    if idle := [key for key in parameters if key in _IDLE_ARGUMENTS]:
        log.warning(f"These entries of data.source_dataset_params have no effect: {', '.join(idle)}.")
    arguments = {key: value for key, value in parameters.items() if key not in idle}
    for key, own in (("data_dir", "source_data_dir"), ("cache_dir", "cache_dir")):
        if value := getattr(options, own):
            if arguments.setdefault(key, value) != value:
                raise UserError(f"data.{own} and data.source_dataset_params.{key} differ. Remove one.")
            arguments[key] = os.path.expanduser(value)
    return arguments


def _reading_settings(config: Any) -> dict[str, Any]:
    """How the user or the data set's card departs from the library's usual way of reading."""
    values = {field.name: (getattr(config, field.name), field.default) for field in fields(config)}
    return {
        key: value
        for key, (value, default) in values.items()
        if key not in _NOT_ABOUT_READING and default is not MISSING and value is not default and value != default
        if not (key == "names" and value == config.column_names)
    }


def _own_split(urls: list[str], kind: str, read: Reader, settings: dict[str, Any], access: _Access) -> Source:
    encoding = settings.get("encoding")
    files = [
        File.at(Path(url), encoding)
        if _is_local(url)
        else File(url, partial(_open_remote, url, access), None, encoding)
        for url in urls
    ]
    # The address of a file on the hub holds the commit, so it changes whenever the content may have.
    remote = [url for url in urls if not _is_local(url)]
    rows = partial(_explained, partial(read_files, files, kind, read), access)
    return Source(_local_files(urls), rows, _digest(kind, settings, remote))


def _open_remote(url: str, access: _Access) -> IO[bytes]:
    import huggingface_hub

    if access.streaming:
        return huggingface_hub.HfFileSystem(token=access.token).open(url, "rb")
    parts = _HUB_FILE.match(url)
    assert parts
    # The library would put these downloads in its default folder, whatever cache_dir says.
    path = huggingface_hub.hf_hub_download(
        parts["repository"],
        parts["name"],
        repo_type="dataset",
        revision=unquote(parts["revision"]),
        cache_dir=access.cache_dir,
        token=access.token,
    )
    return open(path, "rb")


def _library_splits(
    builder: Any, files: dict[str, list[str]], settings: dict[str, Any], access: _Access
) -> dict[str, Source]:
    """For the formats and settings that only the library knows."""
    with _explaining(access):
        if access.streaming:
            loaded = builder.as_streaming_dataset()
        else:
            builder.download_and_prepare()
            loaded = builder.as_dataset()
    splits = {}
    for split, data in loaded.items():
        urls = files.get(str(split), [])
        # Without a connection the library falls back on its cache, and then lists no files.
        identity = _digest(settings, [url for url in urls if not _is_local(url)], "" if urls else builder.cache_dir)
        rows = partial(_library_rows, data, f"{access.name}, split {split}")
        splits[str(split)] = Source(_local_files(urls), partial(_explained, rows, access), identity)
    return splits


def _library_rows(data: Any, name: str) -> Iterator[Row]:
    return table_rows(data.with_format("arrow").iter(batch_size=256), name)


def _warn_of_files_in_no_split(folder: Path, files: dict[str, list[str]]) -> None:
    """The library sorts files into splits by their names, and passes over the rest without a word."""
    used = {file.resolve() for urls in files.values() for file in _local_files(urls)}
    unused = [
        file.relative_to(folder)
        for file in (walk(folder) if folder.is_dir() else ())
        if kind_of(file) and file.resolve() not in used and not file.name.startswith("dataset_info")
    ]
    if unused:
        log.warning(
            f"Not read from {folder}, because they belong to none of its splits: {listed(unused)}. To read every "
            "file, set data.source to their kind, such as json, and name the folder in data.source_data_dir."
        )


def _is_local(url: str) -> bool:
    return "://" not in url


def _local_files(urls: list[str]) -> list[Path]:
    return [Path(url) for url in urls if _is_local(url)]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _explained(read: Callable[[], Iterator[Row]], access: _Access) -> Iterator[Row]:
    with _explaining(access):
        yield from read()


@contextmanager
def _explaining(access: _Access) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The library, its HTTP client and its parsers share no narrower base.
        cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" and error.__cause__ else error
        text = " ".join(str(cause).split()) or type(cause).__name__
        if isinstance(access.token, str) and access.token:
            text = text.replace(access.token, "***")
        remedy = (
            "Check the folder, data.source_data_dir and data.source_dataset_params."
            if Path(access.name).is_dir()
            else "Check the name, data.source_dataset_params and the connection; a private data set needs "
            "`hf auth login`. To use data that is already built, set data.skip_datapath_setup: true."
        )
        raise UserError(
            f"data.source is {access.name!r}, which cannot be loaded as a Hugging Face data set: {text[:400]}\n{remedy}"
        ) from error
