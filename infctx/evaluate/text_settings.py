"""How the data's text becomes tokens, and how many bytes those stand for."""

import logging
from dataclasses import fields
from typing import Any

import numpy as np

from infctx.config.data import DataOptions
from infctx.data.formats.template import Template
from infctx.errors import UserError
from infctx.evaluate.token_bytes import token_bytes
from infctx.tokenizer import load_tokenizer
from infctx.weights.metadata import ModelMetadata

log = logging.getLogger(__name__)


def as_in_training(keys: dict[str, Any], model: ModelMetadata) -> dict[str, Any]:
    """The keys of a file that is named without a config, with the model's own for those that no flag has set."""
    if keys.get("source") in (None, "binidx"):
        return keys
    settings = model.settings_for(keys.get("tokenizer") or model.tokenizer_name or "")
    trained = {"autoTokenizer" if key == "auto_tokenizer" else key: value for key, value in settings.items()}
    if model.recorded.template and keys["source"] != "text":
        known = {field.name for field in fields(DataOptions)}
        template = Template.from_json(model.recorded.template).keys
        trained |= {key: value for key, value in template.items() if key in known}
    if used := [key for key, value in trained.items() if key not in keys and value != getattr(DataOptions, key)]:
        log.info(f"These data keys are as the model was trained with them: {', '.join(used)}.")
    return {key: trained[key] for key in used} | keys


def byte_counts(
    model: ModelMetadata, name: str | None, auto_tokenizer: dict[str, Any] | None
) -> tuple[str | None, np.ndarray | None]:
    """For data that the named tokenizer made, or an unknown one: a tokenizer's name, and the bytes of each id."""
    is_known = name not in (None, "binidx")
    chosen = name if is_known else model.tokenizer_name
    try:
        if chosen is None:
            raise UserError("Name it with --tokenizer.")
        auto_tokenizer = auto_tokenizer or model.settings_for(chosen).get("auto_tokenizer")
        tokenizer = load_tokenizer(chosen, auto_tokenizer=auto_tokenizer)
    except UserError as error:
        log.warning(f"Bits per byte is left out, since it needs the data's tokenizer. {error}")
        return None, None
    if not is_known:
        log.warning(f"Nothing says which tokenizer made the data. Its bytes are counted with the model's, {chosen!r}.")
    return chosen, token_bytes(tokenizer, model.vocab_size)
