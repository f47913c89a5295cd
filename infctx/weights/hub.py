"""The files of a Hugging Face model directory, and downloads from the hub. Nothing here needs torch."""

import json
import re
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from infctx.errors import UserError
from infctx.network import HubRepository

CONFIG, _INDEX = "config.json", ".index.json"
WEIGHT_FILES = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX))
"""The files that may hold the weights of a `save_pretrained` directory, in the order in which `transformers` looks."""
METADATA_FILE = "infctx.json"
"""The name of the tokenizer metadata in a model's directory, and its suffix beside a model's file."""

_ADDRESS = re.compile(r"hf://?(?P<repository>[^/@]+/[^/@]+)(@(?P<early>[^/]+))?(/(?P<name>[^@]*))?(@(?P<late>.+))?")
_FILE_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".safetensors", ".st")


def weights_file(directory: Path) -> Path | None:
    """Return the weights file or index that `transformers` would open, or None if this is no model directory."""
    files = (directory / name for name in WEIGHT_FILES if (directory / CONFIG).is_file())
    return next(filter(Path.is_file, files), None)


def shards_of(file: Path) -> list[Path]:
    """List the files that an index names. Any other weights file is its own only shard."""
    if not file.name.endswith(_INDEX):
        return [file]
    names = read_json(file).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
        raise UserError(f"{str(file)!r} has no weight_map that names files beside it. Download or copy it again.")
    return [file.parent / name for name in sorted(set(names.values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {str(path)!r} ({error}). Download or copy it again.") from error


def is_on_hub(path: str | Path) -> bool:
    return str(path).startswith("hf:/")  # A Path keeps only one of the two slashes.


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
        repository.find(METADATA_FILE)
    repository.find(f"{name}.{METADATA_FILE}")
    return file


def _download_directory(repository: HubRepository) -> Path:
    weights = next(filter(None, map(repository.find, WEIGHT_FILES)), None) if repository.find(CONFIG) else None
    if weights is None:
        raise FileNotFoundError(f"no {CONFIG} with weights was found there")
    for shard in shards_of(weights):
        repository.get(shard.name)
    repository.find(METADATA_FILE)
    return weights.parent
