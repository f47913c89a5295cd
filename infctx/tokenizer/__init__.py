"""Text to token ids and back: neox, world, bytes and Hugging Face tokenizers behind one interface."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infctx.errors import UserError
from infctx.network import HubRepository
from infctx.tokenizer.base import ByteTokenizer, NoTokenizer, Tokenizer
from infctx.tokenizer.huggingface import HuggingFaceTokenizer, download, read_settings
from infctx.tokenizer.world import WorldTokenizer, is_world_file, read_world_file

__all__ = [
    "MODEL_VOCAB_SIZES",
    "Tokenizer",
    "default_tokenizer",
    "load_tokenizer",
    "portable_name",
    "tokenizer_of_size",
]

# Models pad their vocabulary, so several sizes point to each tokenizer.
MODEL_VOCAB_SIZES = {"neox": range(50277, 50433), "world": range(65529, 65537), "bytes": range(256, 257)}

NEOX_REPOSITORY = "EleutherAI/pythia-70m"
NEOX_REVISION = "a39f36b100fe8a5377810d56c3f4789b9c53ac42"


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
    name: str, *, world_add_endoftext_token: bool = True, auto_tokenizer: Mapping[str, Any] | None = None
) -> Tokenizer:
    """Load neox, world, bytes, a vocabulary file in RWKV's format, or a Hugging Face tokenizer by path or name."""
    path = Path(name).expanduser()
    is_file = name not in (*MODEL_VOCAB_SIZES, "binidx") and is_world_file(path)
    is_hugging_face = not is_file and name not in ("world", "bytes", "binidx")
    settings = read_settings(auto_tokenizer, name, is_hugging_face)
    if name == "bytes":
        return ByteTokenizer()
    if name == "world" or is_file:
        return WorldTokenizer(name, world_add_endoftext_token, read_world_file(path) if is_file else None)
    if name == "neox":
        files = download(name, HubRepository(NEOX_REPOSITORY, NEOX_REVISION), with_settings=False)
        return HuggingFaceTokenizer(name, *files, settings)
    if name == "binidx":
        return NoTokenizer()
    if path.exists():
        file = path / settings.download.get("subfolder", "") / "tokenizer.json" if path.is_dir() else path
        if not file.exists() and (found := next(filter(is_world_file, sorted(file.parent.glob("*.txt"))), None)):
            raise UserError(f"The tokenizer {name!r} has no tokenizer.json. Name its vocabulary instead: {found}")
        return HuggingFaceTokenizer(name, file, file.with_name("tokenizer_config.json"), settings)
    if name.startswith((".", "/", "~")) or name.endswith((".json", ".txt")):
        raise UserError(f"The tokenizer {name!r} does not exist. Paths are relative to {Path.cwd()}.")
    if name.lower() in MODEL_VOCAB_SIZES:
        raise UserError(f"There is no tokenizer {name!r}. Write it as {name.lower()!r}.")
    return HuggingFaceTokenizer(name, *download(name, HubRepository(name, **settings.download)), settings)
