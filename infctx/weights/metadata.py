"""How training turned text into tokens: kept in each checkpoint, and in a small file beside an exported model."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from infctx.errors import UserError
from infctx.weights.folders import is_checkpoint_folder
from infctx.weights.pretrained import shard_names
from infctx.weights.read import CHECKPOINT_KEY, find_file, read_file
from infctx.weights.targets import INDEX, WEIGHT_FILES
from infctx.weights.write import staged_file, writing

log = logging.getLogger(__name__)

METADATA_VERSION = 1
FILE_SUFFIX, NAME_IN_FOLDER = ".infctx.json", "infctx.json"
_BLOCKS, _BLOCK_BYTES = 64, 1 << 16


@dataclass(frozen=True)
class TokenizerMetadata:
    tokenizer: str | None = None
    """A name for `load_tokenizer`. None if the data came as tokens of unknown origin."""
    tokenizer_settings: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `load_tokenizer`."""
    tokenizer_identity: str = ""
    """Tells whether the name still stands for the same tokenizer. Empty if unknown."""
    template: dict[str, Any] | None = None
    """The fields of a `data.template.Template`. None for plain text, and if unknown."""

    def to_json(self) -> dict[str, Any]:
        return {"format_version": METADATA_VERSION, **asdict(self)}


def read_metadata(path: str | Path) -> TokenizerMetadata | None:
    """What is recorded in a checkpoint, beside a model file or in a model's folder."""
    local = Path(path).expanduser()
    model = local if (local / NAME_IN_FOLDER).is_file() else find_file(path)
    if is_checkpoint_folder(model) or _is_torch_file(model):
        run = read_file(model, tensors=False).get(CHECKPOINT_KEY)
        if isinstance(run, dict):
            return _from_json(run["usage"], model) if run.get("usage") else None
    file = next((place for place in map(metadata_path, (model, model.resolve())) if place.is_file()), None)
    if file is None:
        return None
    try:
        saved = json.loads(file.read_bytes())
        usage = _from_json(saved, file)
        belongs = set(_stamps(model)) <= set(saved["belongs_to"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(file, repr(error)) from error
    if not belongs:
        log.warning(f"{str(file)!r} was written for another model of that name, so it is not used. Delete it.")
    return usage if belongs else None


def write_metadata(usage: TokenizerMetadata | None, model_path: str | Path) -> None:
    """Call it once the model's file or folder is in place. None removes the record of an earlier model."""
    model = Path(model_path).expanduser()
    file = metadata_path(model)
    if usage is None:
        with writing(file):
            file.unlink(missing_ok=True)
        return
    with staged_file(file) as staged:
        content = usage.to_json() | {"belongs_to": _stamps(model)}
        staged.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def metadata_path(model: Path) -> Path:
    return model / NAME_IN_FOLDER if model.is_dir() else model.with_name(model.name + FILE_SUFFIX)


def _from_json(saved: dict[str, Any], file: Path) -> TokenizerMetadata:
    if saved["format_version"] > METADATA_VERSION:
        raise UserError(
            f"{str(file)!r} records the tokenizer and template in format {saved['format_version']}, and this infctx "
            f"reads formats up to {METADATA_VERSION}. Upgrade infctx."
        )
    usage = TokenizerMetadata(**{key.name: saved[key.name] for key in fields(TokenizerMetadata)})
    kinds = {"tokenizer": str | None, "tokenizer_settings": dict, "tokenizer_identity": str, "template": dict | None}
    for name, kind in kinds.items():
        if not isinstance(saved[name], kind):
            raise _damaged(file, f"{name} is {saved[name]!r}")
    if unknown := usage.tokenizer_settings.keys() - {"world_add_endoftext_token", "auto_tokenizer"}:
        raise _damaged(file, f"it has the setting {min(unknown)!r}")
    return usage


def _damaged(file: Path, cause: str) -> UserError:
    return UserError(f"{str(file)!r} is damaged ({cause}). Export the model again, or delete that file.")


def _is_torch_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PK\3\4"
    except OSError:  # A folder; or a file that cannot be read, which loading the model reports.
        return False


def _stamps(model: Path) -> list[str]:
    """Other files in a model's folder, such as another export, do not count."""
    files = (model / name for name in WEIGHT_FILES) if model.is_dir() else [model]
    file = next(filter(Path.is_file, files), None)
    if file and file.name.endswith(INDEX):
        return sorted(_stamp(file.with_name(name)) for name in shard_names(file))
    return [_stamp(file)] if file else []


def _stamp(path: Path) -> str:
    """A hash of evenly spaced blocks, which is quick for a file of any size and survives copying."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for block in range(_BLOCKS):
            file.seek(max(0, size - _BLOCK_BYTES) * block // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return f"{size}-{digest.hexdigest()[:16]}"
