"""Download models from the Hugging Face hub, named as hf://owner/repository/file.pth."""

import re
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from infctx.errors import UserError
from infctx.network import HubRepository
from infctx.weights.pretrained import shard_names
from infctx.weights.targets import CONFIG, INDEX, WEIGHT_FILES

_ADDRESS = re.compile(r"hf://?(?P<repository>[^/@]+/[^/@]+)(@(?P<early>[^/]+))?(/(?P<name>[^@]*))?(@(?P<late>.+))?")
_FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".st")
_METADATA = "infctx.json"  # The tokenizer metadata, which `metadata.py` looks for beside the model.


@cache  # One process sees one version, even if the branch moves, and asks the hub once.
def download(address: str) -> Path:
    """Return the file or directory in the hub client's cache. Once it is there, no connection is needed."""
    parts = _ADDRESS.fullmatch(address)
    if not parts or (parts["early"] and parts["late"]) or ".." in PurePosixPath(parts["name"] or "").parts:
        raise UserError(
            f"{address!r} is no address on the hub. Write hf://owner/repository/file.pth, or hf://owner/repository "
            "for a directory with a config.json. Either may end in @revision."
        )
    name, revision = PurePosixPath(parts["name"] or ""), unquote(parts["early"] or parts["late"] or "main")
    if name.suffix == ".gguf":
        raise UserError(f"{address!r} is a GGUF file, which infctx does not read. Name the model it was made from.")
    is_file = name.suffix in _FILE_SUFFIXES
    repository = HubRepository(parts["repository"], revision, subfolder=str(name.parent if is_file else name))
    try:
        return _download_file(repository, name.name) if is_file else _download_directory(repository)
    except UserError:
        raise
    except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
        # The client reports a refusal as a cache miss.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        raise UserError(
            f"Cannot download {address!r}: {' '.join(str(cause).split())[:300] or type(cause).__name__}\n"
            "Check the connection and the address, as in hf://owner/repository/file.pth. "
            "A private or gated model needs `hf auth login`."
        ) from error


def _download_file(repository: HubRepository, name: str) -> Path:
    file = repository.get(name)
    if name in WEIGHT_FILES:
        repository.find(CONFIG)
        repository.find(_METADATA)
    repository.find(f"{name}.{_METADATA}")
    return file


def _download_directory(repository: HubRepository) -> Path:
    weights = next(filter(None, map(repository.find, WEIGHT_FILES)), None) if repository.find(CONFIG) else None
    if weights is None:
        raise FileNotFoundError(f"no {CONFIG} with weights was found there")
    for shard in shard_names(weights) if weights.name.endswith(INDEX) else ():
        repository.get(shard)
    repository.find(_METADATA)
    return weights.parent
