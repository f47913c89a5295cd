"""Which tokenizer and template a model uses. Training, `generate`, `evaluate` and every export ask here.

Training records both in each checkpoint, and `export` writes that record to a small file beside the model.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from infctx.console import without_warnings
from infctx.data.metadata import METADATA_VERSION, TokenizerMetadata
from infctx.errors import Mismatch, UserError, report_mismatch
from infctx.files import atomic_file, writing
from infctx.tokenizer import MODEL_VOCAB_SIZES, Tokenizer, load_tokenizer, portable_name, tokenizer_of_size
from infctx.tokenizer.base import VocabularyHash
from infctx.weights.adapters import adapter_file
from infctx.weights.hub import METADATA_FILE, WEIGHT_FILES, shards_of
from infctx.weights.lazy import Weights
from infctx.weights.read import find_model, read_weights, run_record
from infctx.weights.sharded import is_sharded_checkpoint
from infctx.weights.tensor_files import check_version, is_zip

log = logging.getLogger(__name__)

_BLOCKS, _BLOCK_BYTES = 64, 1 << 16
_FIELD_TYPES = {"tokenizer": str | None, "tokenizer_settings": dict, "tokenizer_identity": str, "template": dict | None}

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
        files = {str(path): adapter_file(path) for path in paths if path}
        files = {path: file if file.is_file() else find_model(path) for path, file in files.items()}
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
        fact = f"The tokenizer {chosen!r} ends a text with id {tokenizer.end_token}, but the model was trained to end "
        fact += f"with id {known.end_token}."
        report_mismatch(Mismatch.TOKENIZER, fact, "Put training's tokenizer_config.json beside the tokenizer.json.")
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
        fact = f"The tokenizer {tokenizer.name!r} does not keep the ids of the model's, {own.tokenizer!r}."
        report_mismatch(Mismatch.TOKENIZER, fact, "Give the new tokens ids after the old ones, which stay as they are.")


def try_load_tokenizer(name: str, settings: Settings, identity: str = "") -> Tokenizer | None:
    """Load a tokenizer. Return None if that fails, or if it no longer has this identity."""
    with suppress(UserError), without_warnings():
        tokenizer = load_tokenizer(name, **settings)
        return tokenizer if identity in ("", tokenizer.identity) else None
    return None


def is_untrained(file: Path | None) -> bool:
    """Tell whether the model is as `infctx init` writes it, with zeros in every output matrix."""
    with suppress(UserError):
        weights = read_weights(file) if file else Weights({})
        # A run may have frozen some of them, and a merge may have filled only some.
        outputs = [name for name in weights if name.endswith(("att.output.weight", "ffn.value.weight"))]
        return bool(outputs) and not any(weights[name].any() for name in outputs)
    return False


def read_metadata(path: str | Path) -> TokenizerMetadata | None:
    """Read the record in a checkpoint, beside a model file or in a model's directory."""
    local = Path(path).expanduser()
    model = local if (local / METADATA_FILE).is_file() else find_model(path)
    run = run_record(model) if is_sharded_checkpoint(model) or is_zip(model) else {}
    file = model if run else next(filter(Path.is_file, map(metadata_path, (model, model.resolve()))), None)
    if file is None or (run and not run.get("usage")):
        return None
    try:
        saved = run["usage"] if run else json.loads(file.read_bytes())
        check_version(file, saved["format_version"], METADATA_VERSION)
        metadata = _from_json(saved)
        if run or _partial_hashes(model) <= set(saved["belongs_to"]):
            return metadata
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{str(file)!r} is damaged ({error!r}). Export the model again, or delete it.") from error
    log.warning(f"{str(file)!r} was written for another model of that name, so it is not used. Delete it.")
    return None


def write_metadata(metadata: TokenizerMetadata | None, model_path: str | Path) -> None:
    """Write the record for a model that is already in place. None removes the record of an earlier model."""
    model = Path(model_path).expanduser()
    with writing(file := metadata_path(model)):
        if metadata is None:
            file.unlink(missing_ok=True)
            return
        content = metadata.to_json() | {"belongs_to": sorted(_partial_hashes(model))}
        with atomic_file(file) as staged:
            staged.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def metadata_path(model: Path) -> Path:
    return model / METADATA_FILE if model.is_dir() else model.with_name(f"{model.name}.{METADATA_FILE}")


def _keeps_ids(recorded: TokenizerMetadata, given: Candidate) -> bool | None:
    """Tell whether each id of the recorded tokenizer means the same in the given one. None if nothing tells."""
    if recorded.tokenizer is None:
        return None
    if {recorded.tokenizer, given.name} <= MODEL_VOCAB_SIZES.keys():
        return recorded.tokenizer == given.name
    known, identity = recorded.vocabulary, recorded.tokenizer_identity
    if not known and (own := try_load_tokenizer(recorded.tokenizer, recorded.tokenizer_settings, identity)):
        known = own.vocabulary_hash()
    if known and given.size < known.size:
        return False
    if known and (tokenizer := given.load()):
        return tokenizer.extends(known)
    # One of them is unavailable. Two different files are all that is known, unless the given one has more tokens.
    has_more = known is not None and given.size > known.size
    return False if given.identity and identity and not has_more else None


def _may_be_padding(tokenizer_size: int, vocab_size: int) -> bool:
    """Tell whether the model's extra rows may be padding. The limit is tighter for a built-in tokenizer's size."""
    if vocab_size == MODEL_VOCAB_SIZES["neox"].start:  # Nobody pads to that.
        return tokenizer_size == vocab_size
    return vocab_size <= tokenizer_size * (1.01 if tokenizer_of_size(vocab_size) else 1.25) + 256


def _relocated(record: TokenizerMetadata, file: Path) -> TokenizerMetadata:
    """If the recorded tokenizer's path is gone, look for the same tokenizer beside or in the model."""
    old = Path(str(record.tokenizer))
    if not old.is_absolute() or old.exists():
        return record
    for place in filter(Path.exists, (file / "tokenizer.json", file.parent / old.name)):
        found = try_load_tokenizer(str(place), record.tokenizer_settings)
        if found and (found.identity == record.tokenizer_identity or found.vocabulary_hash() == record.vocabulary):
            return describe(found, record.tokenizer_settings)
    return record


def _bundled(model: Path, vocab_size: int) -> str | None:
    tokenizer = try_load_tokenizer(str(model), {}) if (model / "tokenizer.json").is_file() else None
    usual_sizes = MODEL_VOCAB_SIZES.get(tokenizer_of_size(vocab_size) or "", ())
    if tokenizer is None or tokenizer.vocab_size in usual_sizes or tokenizer.vocab_size > vocab_size:
        return None
    return portable_name(str(model)) if _may_be_padding(tokenizer.vocab_size, vocab_size) else None


def _from_json(saved: dict[str, Any]) -> TokenizerMetadata:
    for name, kind in _FIELD_TYPES.items():
        if not isinstance(saved[name], kind):
            raise TypeError(f"{name} is {saved[name]!r}")
    if unknown := saved["tokenizer_settings"].keys() - {"world_add_endoftext_token", "auto_tokenizer"}:
        raise ValueError(f"it has the setting {min(unknown)!r}")
    vocabulary = VocabularyHash(**saved["vocabulary"]) if saved["format_version"] >= 2 and saved["vocabulary"] else None
    if vocabulary and list(map(type, vocabulary)) != [int, str, int]:
        raise TypeError(f"vocabulary is {vocabulary!r}")
    return TokenizerMetadata(**{name: saved[name] for name in _FIELD_TYPES}, vocabulary=vocabulary)


def _partial_hashes(model: Path) -> set[str]:
    """Return a partial hash of each of the model's weights files. Other files in its directory do not count."""
    files = (model / name for name in WEIGHT_FILES) if model.is_dir() else [model]
    file = next(filter(Path.is_file, files), None)
    return set(map(_partial_hash, shards_of(file))) if file else set()


def _partial_hash(path: Path) -> str:
    """Hash evenly spaced blocks, which is quick for a file of any size and survives copying."""
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for block in range(_BLOCKS):
            file.seek(max(0, size - _BLOCK_BYTES) * block // (_BLOCKS - 1))
            digest.update(file.read(_BLOCK_BYTES))
    return f"{size}-{digest.hexdigest()[:16]}"
