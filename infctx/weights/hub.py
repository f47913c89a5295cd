"""Models on the Hugging Face hub, named as hf://owner/repository/file.pth."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from infctx.errors import UserError
from infctx.network import HubRepository
from infctx.weights.pretrained import shard_names
from infctx.weights.targets import CONFIG, INDEX, WEIGHT_FILES

_ADDRESS = re.compile(r"hf://?(?P<repository>[^/@]+/[^/@]+)(@(?P<early>[^/]+))?(/(?P<name>[^@]*))?(@(?P<late>.+))?")
_FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".st")
_USAGE = "infctx.json"  # The record of the tokenizer and template, which `metadata.py` looks for beside the model.


@cache  # One process sees one version, even if the branch moves, and asks the hub once.
def download(address: str) -> Path:
    """The file or folder in the hub client's cache, which serves without a connection once it is filled."""
    parts = _ADDRESS.fullmatch(address)
    if not parts or (parts["early"] and parts["late"]) or ".." in PurePosixPath(parts["name"] or "").parts:
        raise UserError(
            f"{address!r} is no address on the hub. Write hf://owner/repository/file.pth, or hf://owner/repository "
            "for a folder with a config.json. Either may end in @revision."
        )
    name, revision = PurePosixPath(parts["name"] or ""), unquote(parts["early"] or parts["late"] or "main")
    if name.suffix == ".gguf":
        raise UserError(f"{address!r} is a GGUF file, which infctx does not read. Name the model it was made from.")
    is_file = name.suffix in _FILE_SUFFIXES
    folder = _Folder(address, parts["repository"], name.parent if is_file else name, revision)
    if is_file:
        file = folder.get(name.name)
        if name.name in WEIGHT_FILES:
            folder.find(CONFIG)
            folder.find(_USAGE)
        folder.find(f"{name.name}.{_USAGE}")
        return file
    weights = next(filter(None, map(folder.find, WEIGHT_FILES)), None) if folder.find(CONFIG) else None
    if weights is None:
        raise folder.failure(f"no {CONFIG} with weights was found there")
    for shard in shard_names(weights) if weights.name.endswith(INDEX) else ():
        folder.get(shard)
    folder.find(_USAGE)
    return weights.parent


class _Folder:
    def __init__(self, address: str, repository: str, path: PurePosixPath, revision: str) -> None:
        self._address, self._repository = address, HubRepository(repository, revision, str(path))

    def get(self, name: str) -> Path:
        with self._explaining():
            return self._repository.get(name)

    def find(self, name: str) -> Path | None:
        with self._explaining():
            return self._repository.find(name)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
            # The client words a refusal as a miss in its cache.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            raise self.failure(_brief(cause or error)) from error

    def failure(self, cause: str) -> UserError:
        return UserError(
            f"Cannot download {self._address!r}: {cause}\n"
            "Check the connection and the address, as in hf://owner/repository/file.pth. "
            "A private or gated model needs `hf auth login`."
        )


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
