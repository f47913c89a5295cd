"""Which tokenizer and template a model uses. Training, `generate`, `evaluate` and every export ask here.

Training records both in each checkpoint, and `export` writes that record to a small file beside the model.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from infctx.console import without_warnings
from infctx.data.metadata import METADATA_VERSION, TokenizerMetadata
from infctx.errors import UserError
from infctx.files import atomic_file, writing
from infctx.mismatch import Mismatch, report_mismatch
from infctx.tokenizer import MODEL_VOCAB_SIZES, Tokenizer, load_tokenizer, portable_name, tokenizer_of_size
from infctx.tokenizer.base import VocabularyHash
from infctx.weights.adapters import adapter_directory, tensor_file_of
from infctx.weights.pretrained import shard_names
from infctx.weights.read import CHECKPOINT_KEY, find_file, read_file, read_weights
from infctx.weights.sharded import is_sharded_checkpoint
from infctx.weights.targets import INDEX, WEIGHT_FILES

log = logging.getLogger(__name__)

FILE_SUFFIX, NAME_IN_FOLDER = ".infctx.json", "infctx.json"
_BLOCKS, _BLOCK_BYTES = 64, 1 << 16

FLAG = "--tokenizer={}"
"""How the user of a command names a tokenizer, for a remedy."""

Settings = dict[str, Any]
"""Further arguments of `load_tokenizer`."""


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's files record about its tokenizer and template."""

    vocab_size: int
    recorded: TokenizerMetadata = field(default_factory=TokenizerMetadata)
    template_origin: str = ""
    """The file whose record has the template."""
    file: Path | None = None
    bundled: str | None = None
    """The model's directory, if it has no record but holds a tokenizer that its size does not point to."""

    @classmethod
    def read(cls, vocab_size: int, *paths: str | Path | None) -> "ModelMetadata":
        """Read `paths`: any checkpoint, state or adapter, and last the model. The first one with a value wins."""
        files = {str(path): _weights_at(path) for path in paths if path}
        records = {origin: record for origin, file in files.items() if (record := read_metadata(file))}
        named = (_relocated(record, files[origin]) for origin, record in records.items() if record.tokenizer)
        recorded = next(named, TokenizerMetadata())
        origin = next((origin for origin, record in records.items() if record.template), "")
        if origin:
            recorded = replace(recorded, template=records[origin].template)
        *_, model = files.values()
        return cls(vocab_size, recorded, origin, model, None if recorded.tokenizer else _bundled(model, vocab_size))

    @property
    def tokenizer_name(self) -> str | None:
        """The recorded tokenizer, else the one in the model's directory, else the usual one for its size."""
        return self.recorded.tokenizer or self.bundled or tokenizer_of_size(self.vocab_size)

    def settings_for(self, name: str) -> Settings:
        """Return the recorded settings that apply to `name`. Hub settings do not apply to a built-in tokenizer."""
        kinds = {one if one in MODEL_VOCAB_SIZES else None for one in (name, self.recorded.tokenizer)}
        settings = self.recorded.tokenizer_settings
        return {key: value for key, value in settings.items() if len(kinds) == 1 or key != "auto_tokenizer"}


class Candidate(NamedTuple):
    """A tokenizer to compare with a model's. It may be unavailable, as when data was prepared on another machine."""

    name: str
    size: int
    identity: str
    load: Callable[[], Tokenizer | None]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Candidate":
        return cls(tokenizer.name, tokenizer.vocab_size, tokenizer.identity, lambda: tokenizer)


def tokenizer_for(model: ModelMetadata, name: str | None = None, settings: Settings | None = None) -> Tokenizer:
    """Load the model's tokenizer, or the named one if the model can read its ids. `settings` replace training's."""
    chosen = name or model.tokenizer_name
    if chosen is None:
        raise UserError(
            f"The model has a vocabulary of {model.vocab_size:,} tokens, which fits none of neox, world and bytes, and "
            "no tokenizer is recorded for it.\nName it with --tokenizer (data.tokenizer in a config). After "
            "`infctx resize`, it is the one with the added tokens."
        )
    try:
        tokenizer = load_tokenizer(chosen, **(model.settings_for(chosen) if settings is None else settings))
    except UserError as error:
        if name:
            raise
        cause = str(error).partition("\n")[0]
        raise UserError(f"{cause}\nIt is the model's tokenizer. Say where it is with --tokenizer.") from error
    candidate, known = Candidate.of(tokenizer), model.recorded.vocabulary
    if fact := find_mismatch(model, candidate):
        report_mismatch(Mismatch.TOKENIZER, fact, remedy(model, candidate, FLAG))
    elif known and known.end_token != tokenizer.end_token and settings is None:
        report_mismatch(
            Mismatch.TOKENIZER,
            f"The tokenizer {chosen!r} ends a text with id {tokenizer.end_token}, but the model was trained to end "
            f"with id {known.end_token}.",
            "Put the tokenizer_config.json that training used beside the tokenizer.json.",
        )
    return tokenizer


def metadata_for(model: ModelMetadata, name: str | None) -> TokenizerMetadata | None:
    """Return the record for a copy of the model, whose tokenizer is now at `name` if that is given."""
    if name:
        tokenizer = tokenizer_for(model, name)
        return replace(describe(tokenizer, model.settings_for(name)), template=model.recorded.template)
    recorded = replace(model.recorded, tokenizer=model.recorded.tokenizer or model.bundled)
    return None if recorded == TokenizerMetadata() else recorded


def describe(tokenizer: Tokenizer, settings: Settings) -> TokenizerMetadata:
    vocabulary = None if tokenizer.name in MODEL_VOCAB_SIZES else tokenizer.vocabulary_hash()
    return TokenizerMetadata(portable_name(tokenizer.name), settings, tokenizer.identity, vocabulary=vocabulary)


def find_mismatch(model: ModelMetadata, given: Candidate) -> str | None:
    """Say why the model cannot read the tokenizer's ids, if that is known. Added tokens and padding are fine."""
    recorded = model.recorded
    if given.name == "binidx" or (given.identity and given.identity == recorded.tokenizer_identity):
        return None
    keeps_ids = _keeps_ids(recorded, given)
    if keeps_ids is False:
        if portable_name(given.name) == recorded.tokenizer:
            return f"The tokenizer {given.name!r} has changed since the model was trained with it."
        return (
            f"The model was trained with the tokenizer {recorded.tokenizer!r}, and {given.name!r} has other tokens "
            "or ids. The model would read them as nonsense."
        )
    if model.vocab_size in MODEL_VOCAB_SIZES.get(given.name, ()):
        return None
    sizes = f"The tokenizer {given.name!r} has {given.size:,} tokens, and the model"
    # A model with fewer than 256 tokens can still read ASCII as bytes.
    if given.size > model.vocab_size and given.name != "bytes":
        return f"{sizes} only {model.vocab_size:,}."
    if keeps_ids or _may_be_padding(given.size, model.vocab_size) or is_untrained(model.file):
        return None
    return f"{sizes} {model.vocab_size:,}. A trained model reads another tokenizer's ids as nonsense."


def remedy(model: ModelMetadata, given: Candidate, how: str) -> str:
    """Advise on a mismatch. `how` says where a tokenizer is named, with {} for the name."""
    own = model.tokenizer_name
    if own is None or own == portable_name(given.name) or (Path(own).is_absolute() and not Path(own).exists()):
        advice = f"Name the one that the model was trained with: {how.format('NAME_OR_PATH')}"
    else:
        advice = f"Use the model's own: {how.format(own)}"
    if given.size > model.vocab_size and given.name not in MODEL_VOCAB_SIZES:
        resize = f"infctx resize {model.file or 'MODEL'} grown.pth --tokenizer={given.name}"
        advice += f"\nIf {given.name!r} only adds tokens to it, make room for them: {resize}"
    return advice


def check_growth(model: ModelMetadata, tokenizer: Tokenizer) -> None:
    """Report a mismatch if the tokenizer that a model is resized for changes the ids that it has learned."""
    own = replace(model.recorded, tokenizer=model.tokenizer_name)
    if _keeps_ids(own, Candidate.of(tokenizer)) is False and not is_untrained(model.file):
        report_mismatch(
            Mismatch.TOKENIZER,
            f"The tokenizer {tokenizer.name!r} does not keep the ids of the model's, {own.tokenizer!r}.",
            "Give the new tokens ids after the old ones, and leave those as they are.",
        )


def try_load_tokenizer(name: str, settings: Settings, identity: str = "") -> Tokenizer | None:
    """Load a tokenizer. Return None if that fails, or if it no longer has this identity."""
    with suppress(UserError), without_warnings():
        tokenizer = load_tokenizer(name, **settings)
        return tokenizer if identity in ("", tokenizer.identity) else None
    return None


def is_untrained(file: Path | None) -> bool:
    """Tell whether the model is as `infctx init` writes it, with an output matrix of zeros."""
    with suppress(UserError, KeyError):
        return file is not None and not read_weights(file)["blocks.0.att.output.weight"].any()
    return False


def read_metadata(path: str | Path) -> TokenizerMetadata | None:
    """Read the record in a checkpoint, beside a model file or in a model's directory."""
    local = Path(path).expanduser()
    model = local if (local / NAME_IN_FOLDER).is_file() else find_file(path)
    if is_sharded_checkpoint(model) or _is_torch_file(model):
        run = read_file(model, tensors=False).get(CHECKPOINT_KEY)
        if isinstance(run, dict):
            return _from_json(run["usage"], model) if run.get("usage") else None
    file = next((place for place in map(metadata_path, (model, model.resolve())) if place.is_file()), None)
    if file is None:
        return None
    try:
        saved = json.loads(file.read_bytes())
        metadata = _from_json(saved, file)
        belongs = set(_partial_hashes(model)) <= set(saved["belongs_to"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(file, repr(error)) from error
    if not belongs:
        log.warning(f"{str(file)!r} was written for another model of that name, so it is not used. Delete it.")
    return metadata if belongs else None


def write_metadata(metadata: TokenizerMetadata | None, model_path: str | Path) -> None:
    """Write the record for a model that is already in place. None removes the record of an earlier model."""
    model = Path(model_path).expanduser()
    file = metadata_path(model)
    if metadata is None:
        with writing(file):
            file.unlink(missing_ok=True)
        return
    with writing(file), atomic_file(file) as staged:
        content = metadata.to_json() | {"belongs_to": _partial_hashes(model)}
        staged.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def metadata_path(model: Path) -> Path:
    return model / NAME_IN_FOLDER if model.is_dir() else model.with_name(model.name + FILE_SUFFIX)


def _keeps_ids(recorded: TokenizerMetadata, given: Candidate) -> bool | None:
    """Tell whether each id of the recorded tokenizer means the same in the given one. None if nothing tells."""
    if recorded.tokenizer is None:
        return None
    if {recorded.tokenizer, given.name} <= MODEL_VOCAB_SIZES.keys():
        return recorded.tokenizer == given.name
    known = _vocabulary(recorded)
    if known and given.size < known.size:
        return False
    if known and (tokenizer := given.load()):
        return tokenizer.extends(known)
    # One of them is unavailable. Two different files are all that is known, unless the given one has more tokens.
    has_more = known is not None and given.size > known.size
    return False if given.identity and recorded.tokenizer_identity and not has_more else None


def _vocabulary(recorded: TokenizerMetadata) -> VocabularyHash | None:
    if recorded.vocabulary or recorded.tokenizer is None:
        return recorded.vocabulary
    tokenizer = try_load_tokenizer(recorded.tokenizer, recorded.tokenizer_settings, recorded.tokenizer_identity)
    return tokenizer.vocabulary_hash() if tokenizer else None


def _may_be_padding(tokenizer_size: int, vocab_size: int) -> bool:
    """Tell whether the model's extra rows may be padding. The limit is tighter for a built-in tokenizer's size."""
    if vocab_size == MODEL_VOCAB_SIZES["neox"].start:  # Nobody pads to that.
        return tokenizer_size == vocab_size
    return vocab_size <= tokenizer_size * (1.01 if tokenizer_of_size(vocab_size) else 1.25) + 256


def _weights_at(path: str | Path) -> Path:
    adapter = tensor_file_of(adapter_directory(path))
    return adapter if adapter.is_file() else find_file(path)


def _relocated(record: TokenizerMetadata, file: Path) -> TokenizerMetadata:
    """If the recorded tokenizer's path is gone, look for the same tokenizer beside or in the model."""
    old = Path(str(record.tokenizer))
    if not old.is_absolute() or old.exists():
        return record
    for place in filter(Path.exists, (file / "tokenizer.json", file.parent / old.name)):
        tokenizer = try_load_tokenizer(str(place), record.tokenizer_settings)
        if tokenizer and (
            tokenizer.identity == record.tokenizer_identity or tokenizer.vocabulary_hash() == record.vocabulary
        ):
            return describe(tokenizer, record.tokenizer_settings)
    return record


def _bundled(model: Path, vocab_size: int) -> str | None:
    tokenizer = try_load_tokenizer(str(model), {}) if (model / "tokenizer.json").is_file() else None
    usual_sizes = MODEL_VOCAB_SIZES.get(tokenizer_of_size(vocab_size) or "", ())
    if tokenizer is None or tokenizer.vocab_size in usual_sizes or tokenizer.vocab_size > vocab_size:
        return None
    return portable_name(str(model)) if _may_be_padding(tokenizer.vocab_size, vocab_size) else None


def _from_json(saved: dict[str, Any], file: Path) -> TokenizerMetadata:
    if saved["format_version"] > METADATA_VERSION:
        raise UserError(
            f"{str(file)!r} records the tokenizer and template in format {saved['format_version']}, and this infctx "
            f"reads formats up to {METADATA_VERSION}. Upgrade infctx."
        )
    vocabulary = saved["vocabulary"] if saved["format_version"] >= 2 else None
    if vocabulary and [type(vocabulary[name]) for name in VocabularyHash._fields] != [int, str, int]:
        raise _damaged(file, f"vocabulary is {vocabulary!r}")
    saved = saved | {"vocabulary": VocabularyHash(**vocabulary) if vocabulary else None}
    metadata = TokenizerMetadata(**{key.name: saved[key.name] for key in fields(TokenizerMetadata)})
    kinds = {"tokenizer": str | None, "tokenizer_settings": dict, "tokenizer_identity": str, "template": dict | None}
    for name, kind in kinds.items():
        if not isinstance(saved[name], kind):
            raise _damaged(file, f"{name} is {saved[name]!r}")
    if unknown := metadata.tokenizer_settings.keys() - {"world_add_endoftext_token", "auto_tokenizer"}:
        raise _damaged(file, f"it has the setting {min(unknown)!r}")
    return metadata


def _damaged(file: Path, cause: str) -> UserError:
    return UserError(f"{str(file)!r} is damaged ({cause}). Export the model again, or delete that file.")


def _is_torch_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PK\3\4"
    except OSError:  # A directory; or a file that cannot be read, which loading the model reports.
        return False


def _partial_hashes(model: Path) -> list[str]:
    """Return a partial hash of each of the model's weights files. Other files in its directory do not count."""
    files = (model / name for name in WEIGHT_FILES) if model.is_dir() else [model]
    file = next(filter(Path.is_file, files), None)
    if file and file.name.endswith(INDEX):
        return sorted(_partial_hash(file.with_name(name)) for name in shard_names(file))
    return [_partial_hash(file)] if file else []


def _partial_hash(path: Path) -> str:
    """Hash evenly spaced blocks, which is quick for a file of any size and survives copying."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for block in range(_BLOCKS):
            file.seek(max(0, size - _BLOCK_BYTES) * block // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return f"{size}-{digest.hexdigest()[:16]}"
