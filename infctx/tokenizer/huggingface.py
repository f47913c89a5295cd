"""A Hugging Face tokenizer.json, run by the tokenizers library."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from infctx.errors import UserError, first_line
from infctx.tokenizer.base import END_OF_TEXT, REPLACEMENT, Tokenizer, int32_array
from infctx.tokenizer.files import HubSettings, declared_end_token

log = logging.getLogger(__name__)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, file: Path, settings_file: Path | None, settings: HubSettings) -> None:
        import tokenizers

        self.name = name
        try:
            content = file.read_bytes()
            # The post-processor adds start tokens, and moves a token's offsets past its spaces.
            definition = {**json.loads(content), "padding": None, "truncation": None, "post_processor": None}
            settings.apply(definition)
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
            # From version 1.0 of the library, only a compiled tokenizer encodes.
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
        except UserError:
            raise
        except Exception as error:  # The library raises plain Exception.
            raise UserError(
                f"The tokenizer {name!r} cannot be read from {file}: {first_line(error)}\n"
                "It must be a tokenizer.json, as Hugging Face's save_pretrained writes it."
            ) from error
        vocabulary = self._backend.get_vocab()
        self._known_ids = set(vocabulary.values())
        self.vocab_size = max(self._known_ids, default=0) + 1
        if settings.eos_token is not None and settings.eos_token not in vocabulary:
            raise UserError(f"data.autoTokenizer sets eos_token to {settings.eos_token!r}, but {name!r} lacks it.")
        declared = settings.eos_token or declared_end_token(settings_file)
        ends = [declared, END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"]
        if found := [vocabulary[end] for end in ends if end in vocabulary]:
            self.end_token = found[0]
        else:
            log.warning(
                f"The tokenizer {name!r} names no end token, so id 0 ({self._backend.id_to_token(0)!r}) serves as one. "
                "To choose another, set eos_token in its tokenizer_config.json."
            )
        self.identity = f"{hashlib.sha256(content).hexdigest()}, end token {self.end_token}"
        if settings.add_prefix_space is not None:
            self.identity += f", {settings.add_prefix_space=}"

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)  # It skips the offsets.
        return [encoding.ids for encoding in encode(list(texts), add_special_tokens=False)]

    def encode_located(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [(int32_array(each.ids), int32_array([start for start, _ in each.offsets])) for each in encodings]

    def measure(self, text: str) -> int:
        return len(text)

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        # A token's text can depend on the one before (a leading space, say), so each is decoded behind some context.
        context: list[int] = []
        pending: list[int] = []
        text, shown = "", 0
        for token in map(int, tokens):
            if token not in self._known_ids:
                yield text[shown:] + REPLACEMENT
                pending, text = [], self._decode(context)
                shown = len(text)
                continue
            pending.append(token)
            text = self._decode(context + pending)
            whole_characters = text.rstrip(REPLACEMENT)
            if len(whole_characters) > shown:
                yield whole_characters[shown:]
                shown = len(whole_characters)
                if whole_characters == text:
                    context, pending, text = pending, [], self._decode(pending)
                    shown = len(text)
        if text[shown:]:
            yield text[shown:]

    def _decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)
