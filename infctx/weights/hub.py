"""Models on the Hugging Face hub, named as hf://owner/repository/file.pth."""

import re
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from infctx.errors import UserError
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
    config = folder.find(CONFIG)
    weights = next(filter(None, map(folder.find, WEIGHT_FILES)), None) if config else None
    if weights is None:
        raise folder.failure(f"no {CONFIG} with weights was found there ({folder.first_miss})")
    for shard in shard_names(weights) if weights.name.endswith(INDEX) else ():
        folder.get(shard)
    folder.find(_USAGE)
    return weights.parent


class _Folder:
    def __init__(self, address: str, repository: str, path: PurePosixPath, revision: str) -> None:
        self._address, self._repository, self._path, self._revision = address, repository, path, revision
        self.first_miss = ""

    def get(self, name: str) -> Path:
        self.first_miss = ""
        if file := self.find(name):
            return file
        raise self.failure(self.first_miss)

    def find(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            file = Path(hf_hub_download(self._repository, str(self._path / name), revision=self._revision))
        except EntryNotFoundError as error:
            # The client words a refusal or a failed connection as a miss in its cache.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            self.first_miss = self.first_miss or _brief(cause or error)
            return None
        except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
            raise self.failure(_brief(error)) from error
        # The cache's folder is named after the commit, from which the other files must come too.
        self._revision = file.parents[len(self._path.parts)].name
        return file

    def failure(self, cause: str) -> UserError:
        return UserError(
            f"Cannot download {self._address!r}: {cause}\n"
            "Check the connection and the address, as in hf://owner/repository/file.pth. "
            "A private or gated model needs `hf auth login`."
        )


def _brief(error: BaseException) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
