"""Text to token ids and back: neox, world, bytes and Hugging Face tokenizers behind one interface."""

import os
from collections.abc import Mapping
from pathlib import Path

from infctx.errors import UserError
from infctx.tokenizer.base import ByteTokenizer, NoTokenizer, Tokenizer
from infctx.tokenizer.huggingface import Settings, applied_settings, given_settings, load_hugging_face
from infctx.tokenizer.world import WorldTokenizer, is_world_file, read_world_file

# Models pad their vocabulary, so several sizes point to each tokenizer.
MODEL_VOCAB_SIZES = {"neox": range(50277, 50433), "world": range(65529, 65537), "bytes": range(256, 257)}


def tokenizer_of_size(vocab_size: int) -> str | None:
    return next((name for name, sizes in MODEL_VOCAB_SIZES.items() if vocab_size in sizes), None)


def default_tokenizer(vocab_size: int | None) -> str:
    """Return the name of the tokenizer that goes with a model of this vocabulary size."""
    if name := "neox" if vocab_size is None else tokenizer_of_size(vocab_size):
        return name
    raise UserError(
        f"The model has a vocabulary of {vocab_size} tokens, which fits none of neox, world and bytes.\n"
        "Name the tokenizer that it was trained with (data.tokenizer in a config): a Hugging Face name, "
        "a directory, a tokenizer.json or an RWKV vocabulary file."
    )


def portable_name(name: str) -> str:
    """Make a tokenizer path absolute. Links are not resolved, because its settings file is beside the link."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if name not in MODEL_VOCAB_SIZES and os.path.exists(path) else name


def load_tokenizer(
    name: str, *, world_add_endoftext_token: bool = True, auto_tokenizer: Mapping[str, Settings | None] | None = None
) -> Tokenizer:
    """Load neox, world, bytes, a vocabulary file in RWKV's format, or a Hugging Face tokenizer by path or name."""
    path, settings = Path(name).expanduser(), given_settings(auto_tokenizer)
    is_file = name not in (*MODEL_VOCAB_SIZES, "binidx") and is_world_file(path)
    if not is_file and name not in ("world", "bytes", "binidx"):
        return load_hugging_face(name, settings)
    applied_settings(settings, name, ignored=settings)
    if is_file or name == "world":
        return WorldTokenizer(name, world_add_endoftext_token, read_world_file(path) if is_file else None)
    return ByteTokenizer() if name == "bytes" else NoTokenizer()
