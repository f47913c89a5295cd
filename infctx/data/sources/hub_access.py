"""Reaching a Hugging Face dataset, on the hub or in a local repository."""

import glob
import io
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from infctx import network
from infctx.data.sources.files import File
from infctx.errors import UserError

if TYPE_CHECKING:
    from datasets import DatasetBuilder
    from huggingface_hub import HfFileSystem

HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[0-9a-f]+)/(?P<name>.+)")
# The `datasets` library reads these in a path as a pattern, or as a chain of URLs.
_SPECIAL = re.compile(r"[*?[]|::")


@dataclass(frozen=True)
class Repository:
    name: str
    """owner/name, or the path of a directory."""
    arguments: dict[str, Any] = field(repr=False)
    """For load_dataset. They may hold a token."""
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
        """The library's builder, and the real path of each local file that it knows by another."""
        import datasets  # Slow to import, and no other source needs it.

        arguments = self.arguments | ({"revision": commit} if commit else {})
        if "data_dir" in arguments:
            arguments["data_dir"] = glob.escape(_without_chain(str(arguments["data_dir"])))
        with self._plain_name() as (name, real_paths):
            yield datasets.load_dataset_builder(name, **arguments), real_paths

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The library, its HTTP client and its parsers share no narrower base.
            cause = error.__cause__ if type(error).__name__ == "DatasetGenerationError" and error.__cause__ else error
            text = " ".join(str(cause).split()) or type(cause).__name__
            if isinstance(token := self.arguments.get("token"), str) and token:
                text = text.replace(token, "***")
            remedy = (
                "Check the folder, data.source_data_dir and data.source_dataset_params."
                if self.is_local
                else "Check the name and data.source_dataset_params; a private dataset needs `hf auth login`. "
                "To use data that is already built, set data.skip_datapath_setup: true."
            )
            raise UserError(
                f"data.source is {self.name!r}, which cannot be loaded as a Hugging Face data set: {text[:400]}\n"
                + remedy
            ) from error

    def _open(self, url: str) -> IO[bytes]:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        parts = HUB_FILE.match(url)
        assert parts
        names = parts["repository"], parts["name"]
        # The library would put its downloads in its default folder, whatever cache_dir says.
        cache = self.arguments.get("cache_dir")
        place: dict[str, Any] = {"repo_type": "dataset", "revision": parts["commit"], "cache_dir": cache}
        if isinstance(cached := try_to_load_from_cache(*names, **place), str):
            return open(cached, "rb")
        with self.explaining():
            if not self.streaming:
                download = partial(hf_hub_download, *names, **place, token=self.arguments.get("token"))
                return open(network.retrying(self.title, download), "rb")
            stream = io.BufferedReader(network.RetryingFile(self.title, partial(self.file_system().open, url, "rb")))
            stream.peek()  # A refusal shows here, where it is not taken for a damaged file.
            return stream

    @contextmanager
    def _plain_name(self) -> Iterator[tuple[str, dict[str, str]]]:
        """The name itself, or for a directory such as data[1], a temporary one with links to its files."""
        root = Path(self.name).resolve()
        files = list(files_below(root)) if self.is_local else []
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


def files_below(root: Path) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = sorted(set(subdirectories) - {".git"})
        yield from (Path(directory, name) for name in sorted(names))


def _without_chain(path: str) -> str:
    return path.replace("::", "-:-")
