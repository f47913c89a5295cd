"""Hugging Face tokenizers: their files, the `data.autoTokenizer` settings, and the `tokenizers` backend."""

import copy
import hashlib
import json
import logging
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from infctx.errors import UserError, did_you_mean, first_line
from infctx.network import HubRepository
from infctx.tokenizer.base import END_OF_TEXT, REPLACEMENT, Tokenizer, int32_array
from infctx.tokenizer.world import holds_stock_vocabulary, is_world_file

log = logging.getLogger(__name__)

_BUILT_IN = ("neox", "world", "bytes")
_NEOX = ("EleutherAI/pythia-70m", "a39f36b100fe8a5377810d56c3f4789b9c53ac42")
_DOWNLOAD = {"revision": str, "subfolder": str, "cache_dir": str, "local_files_only": bool}
_SUPPORTED = {**_DOWNLOAD, "eos_token": str, "add_prefix_space": bool}
# None of these changes the ids of a text that is neither padded nor cut.
_HARMLESS = {
    *("pad_token", "pad_token_id", "padding_side", "truncation_side", "model_max_length"),
    *("use_fast", "trust_remote_code", "clean_up_tokenization_spaces", "chat_template"),
}

_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
BYTE_LETTERS = {byte: chr(0x100 + index) for index, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}
"""Byte-level tokenizers write each byte as a letter: a visible one as itself, and these from U+0100 on."""

_LETTER_BYTES = {ord(letter): byte for byte, letter in BYTE_LETTERS.items()}
_SINGLE_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_USUAL_UNKNOWN_TOKENS = ("<unk>", "[UNK]")

Settings = dict[str, Any]
"""The entries of `data.autoTokenizer`, whether they stand under kwargs or under props."""


def given_settings(auto_tokenizer: Mapping[str, Settings | None] | None) -> Settings:
    given = {key: value for part in (auto_tokenizer or {}).values() for key, value in (part or {}).items()}
    return {key: value for key, value in given.items() if value is not None}


def applied_settings(given: Settings, name: str, ignored: Container[str]) -> Settings:
    """Warn of the settings that the tokenizer `name` ignores, and return the others if they are supported."""
    if names := [str(key) for key in given if key in ignored]:
        log.warning(f"In data.autoTokenizer, these have no effect with the tokenizer {name!r}: {', '.join(names)}.")
    applied = {key: value for key, value in given.items() if key not in ignored}
    for key, value in applied.items():
        if key not in _SUPPORTED:  # The value is not quoted, since it may be an access token.
            raise UserError(
                f"data.autoTokenizer sets {key}, but only {', '.join(_SUPPORTED)} can be set.\n"
                "Make the change in Python, save the tokenizer with save_pretrained, and name that directory in "
                "data.tokenizer. For a private repository, set HF_TOKEN in the environment."
            )
        if not isinstance(value, _SUPPORTED[key]):
            wanted = "true or false" if _SUPPORTED[key] is bool else "text, in quotes"
            raise UserError(f"data.autoTokenizer sets {key} to {value!r}, but it must be {wanted}.")
    return applied


def load_hugging_face(name: str, given: Settings) -> "HuggingFaceTokenizer":
    """Load neox, a tokenizer.json, a directory that holds one, or a repository on the hub."""
    path = Path(name).expanduser()
    if name == "neox":
        settings = applied_settings(given, name, {*_HARMLESS, *_DOWNLOAD})
        return HuggingFaceTokenizer(name, *_download(name, HubRepository(*_NEOX)), settings)
    if path.exists():
        unused = _DOWNLOAD.keys() - {"subfolder"} if path.is_dir() else _DOWNLOAD.keys()
        settings = applied_settings(given, name, {*_HARMLESS, *unused})
        file = path / settings.get("subfolder", "") / "tokenizer.json" if path.is_dir() else path
        if not file.exists() and (found := next(filter(is_world_file, sorted(file.parent.glob("*.txt"))), None)):
            raise UserError(f"The tokenizer {name!r} has no tokenizer.json. Name its vocabulary instead: {found}")
        return HuggingFaceTokenizer(name, file, file.with_name("tokenizer_config.json"), settings)
    if name.startswith((".", "/", "~")) or name.endswith((".json", ".txt")):
        raise UserError(f"The tokenizer {name!r} does not exist. Paths are relative to {Path.cwd()}.")
    if name.lower() in _BUILT_IN:
        raise UserError(f"There is no tokenizer {name!r}. Write it as {name.lower()!r}.")
    settings = applied_settings(given, name, _HARMLESS)
    repository = HubRepository(name, **{key: value for key, value in settings.items() if key in _DOWNLOAD})
    return HuggingFaceTokenizer(name, *_download(name, repository), settings)


def _download(name: str, repository: HubRepository) -> tuple[Path, Path | None]:
    try:
        return repository.get("tokenizer.json"), None if name == "neox" else repository.find("tokenizer_config.json")
    except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
        hint = "" if name == "neox" else did_you_mean(name, _BUILT_IN)
        raise UserError(
            f"The tokenizer {name!r} could not be loaded: downloading its tokenizer.json from the Hugging Face hub "
            f"failed ({first_line(error)}){hint}\n"
            "Check the name and the connection, or copy that file here and give its path as the tokenizer."
        ) from error


def _declared_end_token(settings_file: Path | None) -> str | None:
    if settings_file is None or not settings_file.exists():
        return None
    try:
        token = json.loads(settings_file.read_bytes()).get("eos_token")
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{settings_file} cannot be read: {first_line(error)}. Fix or remove it.") from error
    return token.get("content") if isinstance(token, dict) else token


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, file: Path, settings_file: Path | None, settings: Settings) -> None:
        self.name, eos_token, prefix_space = name, settings.get("eos_token"), settings.get("add_prefix_space")
        try:
            content = file.read_bytes()
            # The post-processor adds start tokens, and moves a token's offsets past its spaces.
            definition = {**json.loads(content), "padding": None, "truncation": None, "post_processor": None}
            splitter = definition.get("pre_tokenizer") or {}
            steps = [step for step in splitter.get("pretokenizers", [splitter]) if step.get("type") == "ByteLevel"]
            if prefix_space is not None:
                for step in steps:
                    step["add_prefix_space"] = prefix_space
            self._backend = _load_backend(definition)
        except Exception as error:  # The library raises plain Exception.
            raise UserError(
                f"The tokenizer {name!r} cannot be read from {file}: {first_line(error)}\n"
                "It must be a tokenizer.json, as Hugging Face's save_pretrained writes it, or a vocabulary in RWKV's "
                "format, such as rwkv_vocab_v20230424.txt."
            ) from error
        if prefix_space is not None and not steps:
            raise UserError("data.autoTokenizer sets add_prefix_space, which this tokenizer does not have. Remove it.")
        vocabulary = self._backend.get_vocab()
        self._known_ids = set(vocabulary.values())
        self.vocab_size = max(self._known_ids, default=0) + 1
        if eos_token is not None and eos_token not in vocabulary:
            raise UserError(f"data.autoTokenizer sets eos_token to {eos_token!r}, but {name!r} lacks it.")
        declared = eos_token or _declared_end_token(settings_file)
        if found := [vocabulary[end] for end in (declared, *_USUAL_END_TOKENS) if end in vocabulary]:
            self.end_token = found[0]
        else:
            log.warning(
                f"The tokenizer {name!r} names no end token, so id 0 ({self._backend.id_to_token(0)!r}) serves as one. "
                "To choose another, set eos_token in its tokenizer_config.json."
            )
        self.end_text = self._backend.id_to_token(self.end_token) or END_OF_TEXT
        self.identity = f"{hashlib.sha256(content).hexdigest()}, end token {self.end_token}"
        if prefix_space is not None:
            self.identity += f", settings.add_prefix_space={prefix_space}"

    def definition(self) -> dict[str, Any]:
        """Return its tokenizer.json as training uses it: without a start token, padding or truncation."""
        return json.loads(self._backend.to_str())

    @cached_property
    def pieces(self) -> Mapping[int, bytes]:
        definition = self.definition()
        is_byte_level = (definition.get("decoder") or {}).get("type") == "ByteLevel"
        spell = _spelled_bytes if is_byte_level else str.encode
        added = {entry["id"]: entry["content"].encode() for entry in definition["added_tokens"]}
        return {token: spell(piece) for piece, token in self._backend.get_vocab().items()} | added

    @cached_property
    def end_as_text(self) -> Tokenizer:
        # The library can only leave all special tokens as text, so no other is marked as special.
        definition = self.definition()
        for entry in definition["added_tokens"]:
            entry["special"] = entry["id"] == self.end_token
        other = copy.copy(self)
        other._backend, other.reads_end_text = _load_backend(definition, special_as_text=True), False
        other.identity += ", end as text"
        return other

    @cached_property
    def is_world(self) -> bool:
        return self.end_token == 0 and holds_stock_vocabulary(self.pieces)

    def text_sizes(self) -> Mapping[int, int]:
        backend = self._backend
        unknown = (getattr(getattr(backend, "model", None), "unk_token", None), *_USUAL_UNKNOWN_TOKENS)
        # Each token is decoded after another, because decoders drop a space at the start of a text.
        before = self.encode("a")
        skipped = len(backend.decode(before, skip_special_tokens=True))
        sizes = {}
        for piece, token in backend.get_vocab().items():
            text = backend.decode([*before, token], skip_special_tokens=True)[skipped:]
            if piece in unknown:
                continue
            if _SINGLE_BYTE.fullmatch(piece) and text != piece:
                sizes[token] = 1
            elif REPLACEMENT in text and REPLACEMENT not in piece:
                sizes[token] = len(piece)  # A byte-level vocabulary spells each byte as one character.
            else:
                sizes[token] = len(text.encode())
        return sizes | {self.end_token: 0}

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)  # It skips the offsets.
        return [encoding.ids for encoding in encode(list(texts), add_special_tokens=False)]

    def encode_arrays(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [int32_array(ids) for ids in self.encode_batch(texts)]

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [(int32_array(each.ids), int32_array([start for start, _ in each.offsets])) for each in encodings]

    def measure(self, text: str) -> int:
        return len(text)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        step = self._decode_stream([])
        held: list[int] = []  # The tokens that have not given text yet, such as the first bytes of a character.
        for token in map(int, tokens):
            if token in self._known_ids:
                try:
                    text = step(token)
                except Exception:  # The library raises plain Exception if an invalid byte changes earlier text.
                    text, step = self._decode([*held, token]), self._decode_stream([*held, token])
            else:
                text = self._decode(held) + REPLACEMENT
                if held:  # Some context is needed, or the next token would lose its leading space.
                    step = self._decode_stream(self.encode("a"))
            if text:
                held = []
                yield text
            else:
                held.append(token)
        if text := self._decode(held):
            yield text

    def _decode_stream(self, context: list[int]) -> Callable[[int], str | None]:
        """Return the `step` function of a new DecodeStream, which continues after the tokens in `context`."""
        from tokenizers.decoders import DecodeStream

        if hasattr(self._backend, "decode_stream"):  # From version 1.0 of the library.
            return self._backend.decode_stream(ids=context, skip_special_tokens=False).step
        return partial(DecodeStream(ids=context, skip_special_tokens=False).step, self._backend)

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)


def _load_backend(definition: dict[str, Any], special_as_text: bool = False) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if special_as_text:
        loaded.encode_special_tokens = True
    # From version 1.0 of the library, only a compiled tokenizer encodes.
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def _spelled_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_LETTER_BYTES).encode("latin-1")
    except UnicodeEncodeError:  # The library's decoder also takes such a piece as it is.
        return piece.encode()
