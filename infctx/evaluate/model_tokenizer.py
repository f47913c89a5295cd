"""The tokenizer that goes with a model: the one that training recorded, or else the one of its vocabulary's size."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from infctx.errors import UserError
from infctx.evaluate.token_bytes import token_bytes
from infctx.generate import tokenizer_in
from infctx.options.data import DataOptions
from infctx.tokenizer import Tokenizer, load_tokenizer, tokenizer_of_size
from infctx.weights.metadata import TokenizerMetadata, read_metadata
from infctx.weights.recorded_tokenizer import with_recorded_tokenizer

log = logging.getLogger(__name__)


class ModelTokenizer:
    def __init__(self, files: Sequence[str], vocab_size: int) -> None:
        """Of the `files`, a state and its model, the first that has a record counts."""
        self._usage, self._vocab_size = next(filter(None, map(read_metadata, files)), TokenizerMetadata()), vocab_size
        self._by_size = tokenizer_of_size(vocab_size)

    def fill_in(self, options: DataOptions) -> DataOptions:
        if options.tokenizer is None and options.source == "binidx" and self._by_size is None:
            return replace(options, tokenizer="binidx")
        return with_recorded_tokenizer(options, self._usage, self._vocab_size)

    def warn_of_other_format(self, options: DataOptions) -> None:
        """For a file named by itself, which nothing but a config would write out as training did."""
        template = {} if options.source in ("text", "binidx") else (self._usage.template or {}).get("keys", {})
        trained = template | self._usage.tokenizer_settings
        if other := [key for key, value in trained.items() if getattr(options, key, value) != value]:
            log.warning(
                f"The model was trained with other values of these data keys: {', '.join(other)}. "
                "To write the rows out as in training, add -c and that run's config."
            )

    def load(self, name: str | None, settings: dict[str, Any] | None) -> Tokenizer:
        """The named one, or without a name the model's."""
        chosen = name or self._usage.tokenizer or self._by_size
        if chosen is None:
            raise UserError(
                f"The model's vocabulary of {self._vocab_size} tokens fits none of neox, world and bytes. "
                "Name its tokenizer with --tokenizer."
            )
        trained = self._usage.tokenizer
        if chosen == trained and not settings:
            return tokenizer_in(self._usage, self._vocab_size)
        tokenizer = load_tokenizer(chosen, auto_tokenizer=settings)
        if trained not in (None, chosen) and tokenizer.identity != self._usage.tokenizer_identity:
            log.warning(
                f"The model was trained with the tokenizer {trained!r}, but is measured with {chosen!r}. "
                "It probably reads the tokens as nonsense."
            )
        return tokenizer

    def byte_counts(self, name: str | None, settings: dict[str, Any] | None) -> tuple[str | None, np.ndarray | None]:
        """For data that the named tokenizer made, or an unknown one: a tokenizer's name, and the bytes of each id."""
        try:
            tokenizer = self.load(None if name == "binidx" else name, settings)
        except UserError as error:
            log.warning(f"Bits per byte is left out, since it needs the data's tokenizer. {error}")
            return None, None
        if name in (None, "binidx"):
            log.warning(f"Nothing says which tokenizer made the data. Its bytes are counted with {tokenizer.name!r}.")
        return tokenizer.name, token_bytes(tokenizer, self._vocab_size)
