"""Open a Hugging Face dataset, on the hub or in a local repository, as a source.

The `datasets` library only says which files make up each split. They are then read like any other file, because its
own readers retype cells (007 becomes 7, NA becomes nothing) and keep a second copy of the data. That listing is cached,
and is used for as long as the commit is the same or the hub cannot be reached.
"""

import glob
import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, fields, replace
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from infctx import network
from infctx.config.data import DataOptions
from infctx.data.sources.files import SYSTEM_PREFIXES, extension, kind_of, listed
from infctx.data.sources.readers import PARAMETERS, Reader
from infctx.data.sources.repository import HUB_FILE, Repository, digest, is_offline_mode
from infctx.data.sources.row import Source
from infctx.data.sources.splits import TRAIN, group_by_split
from infctx.errors import UserError
from infctx.files import atomic_file

if TYPE_CHECKING:
    from datasets import BuilderConfig

log = logging.getLogger(__name__)

_OWN_KEYS = {"split": "source_dataset_split", "streaming": "streaming", "path": "source"}
# Arguments of load_dataset that have no bearing on the rows.
_IGNORED_ARGUMENTS = ("num_proc", "keep_in_memory", "verification_mode", "save_infos", "trust_remote_code")
_NOT_READING_SETTINGS = {"name", "version", "data_dir", "data_files", "description", "chunksize", "batch_size"}
_NOT_DATA = re.compile(
    r"(dataset_(infos?|dict)|config|state|croissant|(dataset.)?metadata|stats|statistics)\.json"
    r"|(readme|licen[cs]e|notice|changelog|citation|requirements)\b.*|.*\.md",
    re.IGNORECASE,
)
_MAX_NAMES_IN_ADVICE = 6
_MAX_ARCHIVES_TO_OPEN = 4

_Entry = tuple[str, str | None]
"""A file's path or URL, and the member if only that part of a zip archive is meant."""


@dataclass(frozen=True)
class _Listing:
    commit: str
    """Empty for a local repository, and for the library's own cache."""
    kind: str
    is_plain: bool
    """Whether our own readers can read the files. Otherwise the library does."""
    settings: dict[str, Any]
    splits: dict[str, list[_Entry]]
    content_ids: dict[str, str]
    version_1_identities: dict[str, str]


def hub_splits(
    options: DataOptions, parameters: dict[str, Any], known: frozenset[str], streaming: bool, wait: bool
) -> dict[str, Source]:
    repository = Repository(os.path.expanduser(str(options.source)), _arguments(options, parameters), streaming)
    with repository.user_errors():
        listing = _ask_library(repository, "") if repository.is_local else _current_listing(repository, wait)
    kind, settings = listing.kind, listing.settings
    if not listing.is_plain and kind in ("csv", "json"):
        log.warning(
            f"{repository.name} is read by the datasets library, because of {list(settings) or 'its URLs'}. "
            "It may retype cells, so that 007 becomes 7 and NA is empty. Check the rows with `infctx preview`."
        )

    def source(split: str, entries: list[_Entry]) -> Source:
        if listing.is_plain:
            rows = Reader(kind, settings, known).source([repository.file(*entry) for entry in entries])
        else:
            rows = Source([], partial(repository.library_rows, listing.commit, split))
        # The fingerprint hashes local files itself. For a URL outside the hub, only the address is known.
        contents = [(listing.content_ids.get(url, url) if "://" in url else "", member) for url, member in entries]
        return replace(
            rows,
            files=list(dict.fromkeys(Path(url) for url, _ in entries if "://" not in url)),
            identity=digest(kind, settings, contents),
            is_text=kind == "text",
            version_1_identity=listing.version_1_identities.get(split),
        )

    return {split: source(split, entries) for split, entries in listing.splits.items()}


def _arguments(options: DataOptions, parameters: dict[str, Any]) -> dict[str, Any]:
    for key, own in _OWN_KEYS.items():
        if key in parameters:
            raise UserError(f"data.source_dataset_params has {key!r}. Remove it, and set data.{own} instead.")
    if ignored := [key for key in parameters if key in _IGNORED_ARGUMENTS]:
        log.warning(f"These entries of data.source_dataset_params have no effect: {', '.join(ignored)}.")
    arguments = {key: value for key, value in parameters.items() if key not in ignored}
    for key, own in (("data_dir", "source_data_dir"), ("cache_dir", "cache_dir")):
        if value := getattr(options, own):
            if arguments.setdefault(key, value) != value:
                raise UserError(f"data.{own} and data.source_dataset_params.{key} differ. Remove one.")
            arguments[key] = os.path.expanduser(value)
    return arguments


def _current_listing(repository: Repository, wait: bool) -> _Listing:
    """Without `wait`, raise Unreachable as soon as the hub fails to answer."""
    file, cached = repository.listing_file(), None
    with suppress(OSError, ValueError, TypeError):
        cached = _Listing(**json.loads(file.read_bytes()))
    if wait and not cached:
        if is_offline_mode():
            return _from_library_cache(repository)
        commit = network.retrying(repository.title, partial(repository.current_commit, 30), is_first_request=True)
    else:
        try:
            commit = repository.current_commit(network.PROBE_SECONDS)
        except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
            fact = f"{repository.title} cannot be asked for changes ({type(error).__name__})."
            if not (wait and cached):
                raise network.Unreachable(fact) from None
            log.warning(f"{fact} It is read as it was at commit {cached.commit[:7]}.")
            return cached
    if cached and cached.commit == commit:
        return cached
    listing = network.retrying(repository.title, partial(_ask_library, repository, commit))
    if all(HUB_FILE.match(url) for entries in listing.splits.values() for url, _ in entries):
        with suppress(OSError), atomic_file(file) as temporary:  # Without the cache, the hub is asked again.
            temporary.write_text(json.dumps(asdict(listing)))
    return listing


def _from_library_cache(repository: Repository) -> _Listing:
    """List the dataset that an earlier call of load_dataset has cached on this machine."""
    with repository.builder("") as (builder, _):
        kind, splits = builder.info.builder_name, list(map(str, builder.info.splits or ()))
    if kind == "text":
        raise UserError(
            f"The datasets library has cached {repository.name} as lines, and not as its text files. "
            "Run `infctx prepare` once with a connection."
        )
    version_1 = dict.fromkeys(splits, digest(_changed_settings(builder.config), [], builder.cache_dir))
    return _Listing("", kind, False, {"offline mode": builder.cache_dir}, {name: [] for name in splits}, {}, version_1)


def _ask_library(repository: Repository, commit: str) -> _Listing:
    with repository.builder(commit) as (builder, real_paths):
        kind, config = builder.info.builder_name, builder.config
    if not config.data_files:  # After any failure the library falls back on its own cache, which lists no files.
        raise ConnectionError("The hub did not list the files.")
    files = {str(split): [real_paths.get(url, str(url)) for url in urls] for split, urls in config.data_files.items()}
    remote = {split: [url for url in urls if "://" in url] for split, urls in files.items()}
    content_ids = {url: repository.content_id(url) for url in chain(*remote.values()) if HUB_FILE.match(url)}
    changed = _changed_settings(config)
    is_plain = kind in PARAMETERS and set(changed) <= set(PARAMETERS[kind])
    is_plain &= all(map(HUB_FILE.match, chain(*remote.values())))
    stated = repository.card_entry(commit, config.name)
    if "data_dir" in repository.arguments:  # The library then ignores the card's files.
        stated.pop("data_files", None)
    stated |= repository.arguments

    as_listed: dict[str, list[_Entry]] = {split: [(url, None) for url in urls] for split, urls in files.items()}
    splits = as_listed
    if "data_files" not in stated:
        base, present = repository.directory(commit, str(stated.get("data_dir", "")))
        _refuse_files_in_no_split(repository.name, base, present, files, kind)
        if is_plain:  # A file that fits two of the library's patterns is listed twice.
            splits = {split: list(dict.fromkeys(entries)) for split, entries in splits.items()}
            splits = _by_name(repository, base, splits[TRAIN], kind) if list(splits) == [TRAIN] else splits

    if is_plain:
        # Only what someone asked for: the library's own defaults differ from those for files on disk.
        settings = {key: stated[key] for key in PARAMETERS[kind] if key in stated and key != "data_files"}
    else:
        settings = {key: repr(value) for key, value in changed.items()}
    version_1 = {
        split: digest(kind, changed, urls) if is_plain else digest(changed, urls, "")
        for split, urls in remote.items()
        if splits.get(split) == as_listed[split] and kind != "text"
    }
    return _Listing(commit, kind, is_plain, settings, splits, content_ids, version_1)


def _changed_settings(config: "BuilderConfig") -> dict[str, Any]:
    """Return the reading settings that the user or the dataset card changed from the library's defaults."""
    values = {field.name: (getattr(config, field.name), field.default) for field in fields(config)}
    return {
        key: value
        for key, (value, default) in values.items()
        if key not in _NOT_READING_SETTINGS and default is not MISSING and value is not default and value != default
        if not (key == "names" and value == getattr(config, "column_names", None))
    }


def _refuse_files_in_no_split(
    dataset: str, base: str, present: list[str], files: dict[str, list[str]], kind: str
) -> None:
    """Raise if a data file is in no split. The library assigns splits by file name and silently skips the rest."""
    splits = {split: [url.removeprefix(base) for url in urls] for split, urls in files.items()}
    used = set(chain(*splits.values()))
    extensions = set(map(extension, used))
    left_out = [name for url in present if (name := url.removeprefix(base)) not in used and _is_data(name, extensions)]
    if not left_out:
        return
    readable = [name for name in left_out if extension(name) in extensions or kind_of(name) == kind]
    splits[TRAIN] = splits.get(TRAIN, []) + readable
    example = "{train: [PATTERN, ...], validation: [PATTERN, ...]}"
    if sum(map(len, splits.values())) <= _MAX_NAMES_IN_ADVICE:
        patterns = {split: list(map(glob.escape, names)) for split, names in splits.items() if names}
        example = json.dumps(patterns, ensure_ascii=False)
    raise UserError(
        f"These files of {dataset} belong to none of its splits, so their rows would be left out: "
        f"{listed(left_out)}.\nName the files to read, as in data.source_dataset_params: {{data_files: {example}}}"
    )


def _is_data(name: str, extensions_in_use: set[str]) -> bool:
    path = PurePosixPath(name)
    if any(part.startswith((*SYSTEM_PREFIXES, "__")) for part in path.parts) or _NOT_DATA.fullmatch(path.name):
        return False
    # Beside tables, a text file is a note and a .bin file a model.
    return extension(name) in extensions_in_use or kind_of(name) not in (None, "text", "binidx")


def _by_name(repository: Repository, base: str, entries: list[_Entry], kind: str) -> dict[str, list[_Entry]]:
    """Split the files as local ones are, which also recognizes Train.csv, testset.json and members of archives."""
    files = [replace(repository, streaming=True).file(url) for url, _ in entries]
    groups = group_by_split(files, base, kind, _MAX_ARCHIVES_TO_OPEN)
    return {split: [(file.name, file.member) for file in group] for split, group in sorted(groups.items())}
