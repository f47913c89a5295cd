"""A Hugging Face dataset repository, on the hub or on disk: every call to the hub's client and to `datasets`."""

import glob
import hashlib
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any

from infctx import network
from infctx.data.sources.arrow import dataset_rows
from infctx.data.sources.files import File
from infctx.data.sources.row import Row
from infctx.data.types import Item
from infctx.errors import UserError
from infctx.files import cache_directory

if TYPE_CHECKING:
    from datasets import DatasetBuilder
    from huggingface_hub import HfFileSystem

HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[0-9a-f]+)/(?P<name>.+)")
# The `datasets` library reads these in a path as a pattern, or as a chain of URLs.
_SPECIAL = re.compile(r"[*?[]|::")
_NOT_CONTENT_ARGUMENTS = ("token", "storage_options", "cache_dir")


@dataclass(frozen=True)
class Repository:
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

    def listing_file(self) -> Path:
        """Return where the list of its files is cached."""
        from huggingface_hub import constants

        request = {key: value for key, value in self.arguments.items() if key not in _NOT_CONTENT_ARGUMENTS}
        return cache_directory() / "hub-listings" / f"{digest(constants.ENDPOINT, self.name, request)[:32]}.json"

    def current_commit(self, timeout: float) -> str:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import OfflineModeIsEnabled

        if is_offline_mode():
            raise OfflineModeIsEnabled
        revision, api = self.arguments.get("revision"), HfApi(token=self.arguments.get("token"))
        return str(api.dataset_info(self.name, revision=revision and str(revision), timeout=timeout).sha)

    def directory(self, commit: str, data_dir: str) -> tuple[str, list[str]]:
        """Return the path or URL of a subdirectory with a final slash, and those of all files below it."""
        if self.is_local:
            root = Path(self.name, data_dir).resolve()
            return f"{root.as_posix()}/", [file.as_posix() for file in _files_below(root)]
        base = f"hf://{PurePosixPath(f'datasets/{self.name}@{commit}', data_dir)}/"
        return base, [f"hf://{path}" for path in self._file_system().find(base)]

    def content_id(self, url: str) -> str:
        """Return a text that changes only with the name or content of a file on the hub."""
        info = self._file_system().info(url)
        return f"{url.partition('@')[2].partition('/')[2]} {info['size']} {info['blob_id']}"

    def card_entry(self, commit: str, subset: str) -> dict[str, Any]:
        """Return the dataset card's settings for this subset. The builder mixes them with its defaults."""
        import yaml
        from huggingface_hub import metadata_load
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        card: dict[str, Any] = {}
        for name in ("README.md", ".huggingface.yaml"):
            try:
                file = Path(self.name, name) if self.is_local else self._download(self.name, name, commit)
            except LocalEntryNotFoundError:  # The client reports an outage as a cache miss.
                raise
            except EntryNotFoundError:
                continue
            if file.is_file():
                card |= (metadata_load(file) if name == "README.md" else yaml.safe_load(file.read_bytes())) or {}
        entries = [entry for entry in card.get("configs") or () if str(entry.get("config_name")) == subset]
        return {key: value for entry in entries[:1] for key, value in entry.items() if value is not None}

    def file(self, url: str, member: str | None = None) -> File:
        return File(url, partial(self._open, url), member)

    @contextmanager
    def builder(self, commit: str) -> Iterator[tuple["DatasetBuilder", dict[str, str]]]:
        """Yield the library's builder, and a map from any temporary links that it uses to the real paths."""
        import datasets  # Slow to import, and no other source needs it.

        arguments = self.arguments | ({"revision": commit} if commit else {})
        if "data_dir" in arguments:
            arguments["data_dir"] = glob.escape(str(arguments["data_dir"]).replace("::", "-:-"))
        root = Path(self.name).resolve()
        files = list(_files_below(root)) if self.is_local else []
        if not any(_SPECIAL.search(str(root)) or "::" in str(file) for file in files):
            yield datasets.load_dataset_builder(str(root) if self.is_local else self.name, **arguments), {}
            return
        # The library would take a name such as data[1] for a pattern, so it gets a directory of links.
        with tempfile.TemporaryDirectory() as temporary:
            links = Path(temporary, "dataset").resolve()
            real_paths = {}
            for file in files:
                link = links / str(file.relative_to(root)).replace("::", "-:-")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
                real_paths[link.as_posix()] = str(file)
            yield datasets.load_dataset_builder(str(links), **arguments), real_paths

    def library_rows(self, commit: str, split: str) -> Iterator[Row]:
        """Read a split with `datasets`. After an outage, start again and skip the rows that were already yielded."""
        rows: Iterator[Row] | None = None
        done = 0

        def read() -> Iterator[Row]:
            with self.builder(commit) as (builder, _):
                if not self.streaming:
                    builder.download_and_prepare()
                data = builder.as_streaming_dataset(split) if self.streaming else builder.as_dataset(split)
                yield from dataset_rows(data, f"{self.name}, split {split}")

        def next_row() -> Row | None:
            nonlocal rows
            attempt, rows = rows or islice(read(), done, None), None  # One that fails is not used again.
            row, rows = next(attempt, None), attempt
            return row

        with self.user_errors():
            while row := network.retrying(self.title, next_row):
                done += 1
                yield row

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

    def _request(self, request: Callable[[], Item]) -> Item:
        with self.user_errors():  # Otherwise a refusal would be taken for a damaged file.
            return network.retrying(self.title, request)

    def _open(self, url: str) -> IO[bytes]:
        if not (parts := HUB_FILE.match(url)):
            return open(url, "rb")

        from huggingface_hub import try_to_load_from_cache

        # The library would put its downloads in its default directory, whatever cache_dir says.
        cache = self.arguments.get("cache_dir")
        repository, commit, name = parts.groups()
        if isinstance(cached := try_to_load_from_cache(repository, name, cache, commit, "dataset"), str):
            return open(cached, "rb")
        if self.streaming:
            return io.BufferedReader(network.RetryingFile(self._request, partial(self._file_system().open, url, "rb")))
        return self._request(partial(self._download, repository, name, commit, cache)).open("rb")

    def _download(self, repository: str, name: str, commit: str, cache: str | None = None) -> Path:
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, repo_type="dataset", token=self.arguments.get("token"))
        return Path(download(repository, name, revision=commit, cache_dir=cache))

    def _file_system(self) -> "HfFileSystem":
        from huggingface_hub import HfFileSystem, constants

        return HfFileSystem(endpoint=constants.ENDPOINT, token=self.arguments.get("token"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def is_offline_mode() -> bool:
    from huggingface_hub import constants

    datasets_switch = os.environ.get("HF_DATASETS_OFFLINE", "").upper()
    return constants.HF_HUB_OFFLINE or datasets_switch in constants.ENV_VARS_TRUE_VALUES


def _files_below(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = sorted(set(subdirectories) - {".git"})
        yield from (Path(directory, name) for name in sorted(names))
