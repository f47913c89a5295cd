"""List and open the files of a Hugging Face dataset, on the hub or in a local repository.

The `datasets` library lists the files of each split. That listing is cached, and is used for as long as the commit is
the same or the hub cannot be reached.
"""

import glob
import hashlib
import io
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, asdict, dataclass, field, fields
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any

from infctx import network
from infctx.data.sources.files import SYSTEM_PREFIXES, File, extension, kind_of, listed
from infctx.data.sources.readers import PARAMETERS
from infctx.data.sources.splits import TRAIN, group_by_split
from infctx.errors import UserError
from infctx.files import atomic_file, cache_directory

if TYPE_CHECKING:
    from datasets import BuilderConfig, DatasetBuilder
    from huggingface_hub import HfFileSystem

log = logging.getLogger(__name__)

_HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[0-9a-f]+)/(?P<name>.+)")
# The `datasets` library reads these in a path as a pattern, or as a chain of URLs.
_SPECIAL = re.compile(r"[*?[]|::")
_NOT_READING_SETTINGS = {"name", "version", "data_dir", "data_files", "description", "chunksize", "batch_size"}
_NOT_CONTENT_ARGUMENTS = ("token", "storage_options", "cache_dir")
_NOT_DATA = re.compile(
    r"(dataset_(infos?|dict)|config|state|croissant|(dataset.)?metadata|stats|statistics)\.json"
    r"|(readme|licen[cs]e|notice|changelog|citation|requirements)\b.*|.*\.md",
    re.IGNORECASE,
)
_MAX_NAMES_IN_ADVICE = 6
_MAX_ARCHIVES_TO_OPEN = 4

Entry = tuple[str, str | None]
"""A file's path or URL, and the member if only that part of a zip archive is meant."""


@dataclass(frozen=True)
class Repository:
    """A dataset repository, and the arguments with which the user would load it."""

    name: str
    """owner/name, or the path of a directory."""
    arguments: dict[str, Any] = field(repr=False)
    """The arguments of load_dataset. They may hold an access token."""
    streaming: bool

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name)

    @property
    def title(self) -> str:
        return f"The dataset {self.name} on the Hugging Face hub"

    def file_system(self) -> "HfFileSystem":
        from huggingface_hub import HfFileSystem, constants

        return HfFileSystem(endpoint=constants.ENDPOINT, token=self.arguments.get("token"))

    def file(self, url: str, member: str | None = None, encoding: str | None = None) -> File:
        if is_local(url):
            return File.at(Path(url), encoding, member)
        return File(url, partial(self._open, url), member, encoding)

    @contextmanager
    def builder(self, commit: str) -> Iterator[tuple["DatasetBuilder", dict[str, str]]]:
        """Yield the library's builder, and a map from any temporary links that it uses to the real paths."""
        import datasets  # Slow to import, and no other source needs it.

        arguments = self.arguments | ({"revision": commit} if commit else {})
        if "data_dir" in arguments:
            arguments["data_dir"] = glob.escape(_without_chain(str(arguments["data_dir"])))
        with self._literal_name() as (name, real_paths):
            yield datasets.load_dataset_builder(name, **arguments), real_paths

    @contextmanager
    def user_errors(self) -> Iterator[None]:
        """Turn any error of the library into a UserError, without the access token."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The library, its HTTP client and its parsers share no narrower base.
            from datasets.exceptions import DatasetGenerationError

            cause = error.__cause__ if type(error) is DatasetGenerationError and error.__cause__ else error
            text = " ".join(str(cause).split()) or type(cause).__name__
            if isinstance(token := self.arguments.get("token"), str) and token:
                text = text.replace(token, "***")
            remedy = (
                "Check the directory, data.source_data_dir and data.source_dataset_params."
                if self.is_local
                else "Check the name and data.source_dataset_params; a private dataset needs `hf auth login`. "
                "To use data that is already built, set data.skip_datapath_setup: true."
            )
            raise UserError(
                f"data.source is {self.name!r}, which cannot be loaded as a Hugging Face dataset: {text[:400]}\n"
                + remedy
            ) from error

    def _open(self, url: str) -> IO[bytes]:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        parts = _HUB_FILE.match(url)
        assert parts
        names = parts["repository"], parts["name"]
        # The library would put its downloads in its default directory, whatever cache_dir says.
        cache = self.arguments.get("cache_dir")
        place: dict[str, Any] = {"repo_type": "dataset", "revision": parts["commit"], "cache_dir": cache}
        if isinstance(cached := try_to_load_from_cache(*names, **place), str):
            return open(cached, "rb")
        with self.user_errors():
            if not self.streaming:
                download = partial(hf_hub_download, *names, **place, token=self.arguments.get("token"))
                return open(network.retrying(self.title, download), "rb")
            stream = io.BufferedReader(network.RetryingFile(self.title, partial(self.file_system().open, url, "rb")))
            stream.peek()  # A refusal shows here, where it is not taken for a damaged file.
            return stream

    @contextmanager
    def _literal_name(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield a name that the library cannot take for a pattern. For data[1], a temporary directory of links."""
        root = Path(self.name).resolve()
        files = list(_files_below(root)) if self.is_local else []
        if not files or not (_SPECIAL.search(str(root)) or any("::" in str(file) for file in files)):
            yield str(root) if self.is_local else self.name, {}
            return
        with tempfile.TemporaryDirectory() as temporary:
            links = Path(temporary, "dataset").resolve()
            real_paths = {links / _without_chain(str(file.relative_to(root))): file for file in files}
            for link, file in real_paths.items():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
            yield str(links), {link.as_posix(): str(file) for link, file in real_paths.items()}


def is_local(url: str) -> bool:
    return "://" not in url


def _files_below(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = sorted(set(subdirectories) - {".git"})
        yield from (Path(directory, name) for name in sorted(names))


def _without_chain(path: str) -> str:
    return path.replace("::", "-:-")


@dataclass(frozen=True)
class Listing:
    """The files of each split, and how to read them."""

    commit: str
    """Empty for a local repository, and for the library's own cache."""
    kind: str
    is_plain: bool
    """Whether our own readers can read the files. Otherwise the library does."""
    settings: dict[str, Any]
    splits: dict[str, list[Entry]]
    content_ids: dict[str, str]
    """For each file on the hub, a text that changes only with its name or content."""
    version_1_identities: dict[str, str]
    """The identity that version 1 of the pipeline gave each split whose rows are still the same."""


def list_dataset(repository: Repository, wait: bool) -> Listing:
    """Return the current listing. Without `wait`, raise Unreachable as soon as the hub fails to answer."""
    if repository.is_local:
        return _ask_library(repository, "")
    file = _cache_file(repository)
    cached = _read_listing(file)
    if wait and not cached and _is_offline_mode():
        return _from_library_cache(repository)
    if wait and not cached:
        commit = network.retrying(repository.title, partial(_current_commit, repository, 30), is_first_request=True)
    else:
        try:
            commit = _current_commit(repository, network.PROBE_SECONDS)
        except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
            fact = f"{repository.title} cannot be asked for changes ({type(error).__name__})."
            if not (wait and cached):
                raise network.Unreachable(fact) from None
            log.warning(f"{fact} It is read as it was at commit {cached.commit[:7]}.")
            return cached
    if cached and cached.commit == commit:
        return cached
    listing = network.retrying(repository.title, partial(_ask_library, repository, commit))
    if all(_HUB_FILE.match(url) for entries in listing.splits.values() for url, _ in entries):
        with suppress(OSError), atomic_file(file) as temporary:  # Without the cache, the hub is asked again.
            temporary.write_text(json.dumps(asdict(listing)))
    return listing


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _is_offline_mode() -> bool:
    from huggingface_hub import constants

    datasets_switch = os.environ.get("HF_DATASETS_OFFLINE", "").upper()
    return constants.HF_HUB_OFFLINE or datasets_switch in constants.ENV_VARS_TRUE_VALUES


def _from_library_cache(repository: Repository) -> Listing:
    """List the dataset that an earlier call of load_dataset has cached on this machine."""
    with repository.builder("") as (builder, _):
        kind, splits = builder.info.builder_name, list(map(str, builder.info.splits or ()))
    if kind == "text":
        raise UserError(
            f"The datasets library has cached {repository.name} as lines, and not as its text files. "
            "Run `infctx prepare` once with a connection."
        )
    version_1 = dict.fromkeys(splits, digest(_changed_settings(builder.config), [], builder.cache_dir))
    return Listing("", kind, False, {"offline mode": builder.cache_dir}, {split: [] for split in splits}, {}, version_1)


def _current_commit(repository: Repository, timeout: float) -> str:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import OfflineModeIsEnabled

    if _is_offline_mode():
        raise OfflineModeIsEnabled
    revision, token = repository.arguments.get("revision"), repository.arguments.get("token")
    info = HfApi(token=token).dataset_info(repository.name, revision=revision and str(revision), timeout=timeout)
    return str(info.sha)


def _ask_library(repository: Repository, commit: str) -> Listing:
    with repository.builder(commit) as (builder, real_paths):
        kind, config = builder.info.builder_name, builder.config
    if not config.data_files:  # After any failure the library falls back on its own cache, which lists no files.
        raise ConnectionError("The hub did not list the files.")
    files = {str(split): [real_paths.get(url, str(url)) for url in urls] for split, urls in config.data_files.items()}
    urls = [url for each in files.values() for url in each]
    stated = _card_entry(repository, commit, config.name)
    if "data_dir" in repository.arguments:  # The library then ignores the card's files.
        stated.pop("data_files", None)
    stated |= repository.arguments
    changed = _changed_settings(config)
    is_plain = kind in PARAMETERS and set(changed) <= set(PARAMETERS[kind])
    is_plain = is_plain and all(is_local(url) or _HUB_FILE.match(url) for url in urls)

    as_listed: dict[str, list[Entry]] = {split: [(url, None) for url in each] for split, each in files.items()}
    splits = as_listed
    if "data_files" not in stated:
        base = _base(repository, commit, str(stated.get("data_dir", "")))
        _refuse_files_in_no_split(repository, base, files, kind)
        if is_plain:  # A file that fits two of the library's patterns is listed twice.
            splits = {split: list(dict.fromkeys(entries)) for split, entries in splits.items()}
            splits = _by_name(repository, base, splits[TRAIN], kind) if list(splits) == [TRAIN] else splits

    if is_plain:
        # Only what someone asked for: the library's own defaults differ from those for files on disk.
        settings = {key: stated[key] for key in PARAMETERS[kind] if key in stated and key != "data_files"}
    else:
        settings = {key: repr(value) for key, value in changed.items()}
    remote = {split: [url for url in each if not is_local(url)] for split, each in files.items()}
    version_1 = {
        split: digest(kind, changed, each) if is_plain else digest(changed, each, "")
        for split, each in remote.items()
        if splits.get(split) == as_listed[split] and kind != "text"
    }
    content_ids = {url: _content_id(repository, url) for url in urls if _HUB_FILE.match(url)}
    return Listing(commit, kind, is_plain, settings, splits, content_ids, version_1)


def _changed_settings(config: "BuilderConfig") -> dict[str, Any]:
    """Return the reading settings that the user or the dataset card changed from the library's defaults."""
    values = {field.name: (getattr(config, field.name), field.default) for field in fields(config)}
    return {
        key: value
        for key, (value, default) in values.items()
        if key not in _NOT_READING_SETTINGS and default is not MISSING and value is not default and value != default
        if not (key == "names" and value == getattr(config, "column_names", None))
    }


def _card_entry(repository: Repository, commit: str, subset: str) -> dict[str, Any]:
    """Return the dataset card's settings for this subset. The builder mixes them with its defaults."""
    import yaml
    from huggingface_hub import hf_hub_download, metadata_load
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    card: dict[str, Any] = {}
    for name in ("README.md", ".huggingface.yaml"):
        file = Path(repository.name, name)
        if not repository.is_local:
            try:
                token = repository.arguments.get("token")
                file = Path(hf_hub_download(repository.name, name, repo_type="dataset", revision=commit, token=token))
            except LocalEntryNotFoundError:  # The client reports an outage as a cache miss.
                raise
            except EntryNotFoundError:
                continue
        if file.is_file():
            card |= (metadata_load(file) if name == "README.md" else yaml.safe_load(file.read_bytes())) or {}
    entries = [entry for entry in card.get("configs") or () if str(entry.get("config_name")) == subset]
    return {key: value for entry in entries[:1] for key, value in entry.items() if value is not None}


def _base(repository: Repository, commit: str, data_dir: str) -> str:
    """Return the common prefix of the paths or URLs in `data_dir`."""
    if repository.is_local:
        return f"{Path(repository.name, data_dir).resolve().as_posix()}/"
    return f"hf://{PurePosixPath(f'datasets/{repository.name}@{commit}', data_dir)}/"


def _refuse_files_in_no_split(repository: Repository, base: str, files: dict[str, list[str]], kind: str) -> None:
    """Raise if a data file is in no split. The library assigns splits by file name and silently skips the rest."""
    if repository.is_local:
        present = [file.as_posix() for file in _files_below(Path(base))]
    else:
        present = [f"hf://{path}" for path in repository.file_system().find(base)]
    splits = {split: [url.removeprefix(base) for url in urls] for split, urls in files.items()}
    used = {name for names in splits.values() for name in names}
    extensions = set(map(extension, used))
    left_out = [name for url in present if (name := url.removeprefix(base)) not in used and _is_data(name, extensions)]
    if not left_out:
        return
    readable = [name for name in left_out if extension(name) in extensions or kind_of(name) == kind]
    splits[TRAIN] = splits.get(TRAIN, []) + readable
    if sum(map(len, splits.values())) > _MAX_NAMES_IN_ADVICE:
        example = "{train: [PATTERN, ...], validation: [PATTERN, ...]}"
    else:
        patterns = {split: [glob.escape(name) for name in names] for split, names in splits.items() if names}
        example = json.dumps(patterns, ensure_ascii=False)
    raise UserError(
        f"These files of {repository.name} belong to none of its splits, so their rows would be left out: "
        f"{listed(left_out)}.\nName the files to read, as in data.source_dataset_params: {{data_files: {example}}}"
    )


def _is_data(name: str, extensions_in_use: set[str]) -> bool:
    path = PurePosixPath(name)
    if any(part.startswith((*SYSTEM_PREFIXES, "__")) for part in path.parts) or _NOT_DATA.fullmatch(path.name):
        return False
    # Beside tables, a text file is a note and a .bin file a model.
    return extension(name) in extensions_in_use or kind_of(name) not in (None, "text", "binidx")


def _by_name(repository: Repository, base: str, entries: list[Entry], kind: str) -> dict[str, list[Entry]]:
    """Split the files as local ones are, which also recognizes Train.csv, testset.json and members of archives."""
    archives = [url for url, _ in entries if url.lower().endswith(".zip")]
    peek = Repository(repository.name, repository.arguments, streaming=True)
    members = {url: peek.file(url).members(kind) for url in archives if len(archives) <= _MAX_ARCHIVES_TO_OPEN}
    parts: list[Entry] = []
    for url, _ in entries:
        parts += [(url, file.member) for file in members[url]] if url in members else [(url, None)]
    splits = group_by_split(parts, [PurePosixPath(url.removeprefix(base), member or "") for url, member in parts], kind)
    return {TRAIN: entries} if set(splits) == {TRAIN} else dict(sorted(splits.items()))


def _content_id(repository: Repository, url: str) -> str:
    info = repository.file_system().info(url)
    return f"{url.partition('@')[2].partition('/')[2]} {info['size']} {info['blob_id']}"


def _cache_file(repository: Repository) -> Path:
    from huggingface_hub import constants

    request = {key: value for key, value in repository.arguments.items() if key not in _NOT_CONTENT_ARGUMENTS}
    return cache_directory() / "hub-listings" / f"{digest(constants.ENDPOINT, repository.name, request)[:32]}.json"


def _read_listing(file: Path) -> Listing | None:
    try:
        return Listing(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
