"""A tokenizer in the forms that other programs take: Hugging Face's files, and the tables of a GGUF file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import eq, itemgetter
from typing import Any

from infctx.errors import UserError
from infctx.tokenizer.base import END_OF_TEXT, Tokenizer
from infctx.tokenizer.huggingface import HuggingFaceTokenizer
from infctx.tokenizer.world import WorldTokenizer

# Byte-level tokenizers write each byte as a letter: a visible one as itself, and the others from U+0100 on.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_LETTERS = {byte: chr(0x100 + index) for index, byte in enumerate(sorted(set(range(256)) - _VISIBLE))}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# llama.cpp reads \xNN in RWKV's tokens.
_ESCAPES = {byte: f"\\x{byte:02x}" for byte in range(256) if not 0x20 <= byte < 0x7F or byte == ord("\\")}


@dataclass(frozen=True)
class GgufVocabulary:
    model: str
    tokens: list[tuple[str, str]]
    """For each row of the embedding, its text and the name of its `gguf.TokenType`."""
    merges: list[str]
    end_token: int


@dataclass(frozen=True)
class ChatForm:
    jinja: str
    reply_end: int | None
    """A token that ends a reply, as the end token does."""


def tokenizer_files(tokenizer: Tokenizer, vocab_size: int, chat: ChatForm | None) -> dict[str, str]:
    """What `AutoTokenizer` and `generate` need in a model's folder, by file name."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        definition, end = _definition(tokenizer), tokenizer._backend.id_to_token(tokenizer.end_token)
    else:
        definition, end = _longest_match_definition(_pieces(tokenizer)[:vocab_size])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), end),
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": _reads_end_as_text(tokenizer),
        "model_input_names": ["input_ids", "attention_mask"],
        **({"chat_template": chat.jinja} if chat else {}),
    }
    files = {"tokenizer.json": json.dumps(definition), "tokenizer_config.json": json.dumps(settings, indent=2)}
    if chat and chat.reply_end is not None:
        ends = dict.fromkeys(("bos_token_id", "pad_token_id"), tokenizer.end_token)
        files["generation_config.json"] = json.dumps(ends | {"eos_token_id": [tokenizer.end_token, chat.reply_end]})
    return files


def gguf_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> GgufVocabulary:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return _gguf_bpe(tokenizer, vocab_size)
    tokens = [(piece.decode("latin-1").translate(_ESCAPES), "NORMAL") for piece in _pieces(tokenizer)[:vocab_size]]
    # llama.cpp matches every token against the text, whatever its type. No UTF-8 text holds the byte ff.
    if isinstance(tokenizer, WorldTokenizer):
        tokens[0] = ("\\xff" * _reads_end_as_text(tokenizer) + END_OF_TEXT, "CONTROL")
    tokens += [(f"\\xff[unused {token}]", "UNUSED") for token in range(len(tokens), vocab_size)]
    return GgufVocabulary("rwkv", tokens, [], tokenizer.end_token)


def _gguf_bpe(tokenizer: HuggingFaceTokenizer, vocab_size: int) -> GgufVocabulary:
    definition = _definition(tokenizer)
    model, splitter = definition["model"], definition["pre_tokenizer"] or {}
    variants = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges")
    if (
        (model["type"], splitter.get("type"), splitter.get("use_regex", True)) != ("BPE", "ByteLevel", True)
        or splitter["add_prefix_space"]
        or any(map(model.get, variants))
        or definition["normalizer"] not in (None, {"type": "NFC"})
        or any(added[key] for added in definition["added_tokens"] for key in ("lstrip", "rstrip", "single_word"))
    ):
        raise UserError(
            f"The tokenizer {tokenizer.name!r} cannot go into a GGUF file: llama.cpp might split texts otherwise. "
            "world, bytes, neox and byte-level BPE as in GPT-2 can. Name one with --tokenizer, or use another --format."
        )
    known = {token: (text, "NORMAL") for text, token in model["vocab"].items()}
    for added in definition["added_tokens"]:
        known[added["id"]] = (added["content"], "CONTROL" if added["special"] else "USER_DEFINED")
    tokens = [known.get(token, (f"[unused {token}]", "UNUSED")) for token in range(vocab_size)]
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    return GgufVocabulary("gpt2", tokens, merges, tokenizer.end_token)


def _definition(tokenizer: HuggingFaceTokenizer) -> dict[str, Any]:
    """As training used it: it adds no start token, and neither pads nor cuts."""
    return json.loads(tokenizer._backend.to_str())


def _pieces(tokenizer: Tokenizer) -> list[bytes]:
    if isinstance(tokenizer, WorldTokenizer):
        return list(tokenizer._bytes_by_token.values())
    return [bytes([byte]) for byte in range(256)]


def _reads_end_as_text(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, WorldTokenizer) and not tokenizer._read_end_of_text


def _longest_match_definition(pieces: Sequence[bytes]) -> tuple[dict[str, Any], str]:
    """A tokenizer.json that always takes the longest piece, and the text of its end token, which is piece 0.

    None of the library's models does that in linear time, so a pattern cuts the text and the model only looks up.
    """
    end, words = pieces[0].decode(), [piece.decode("latin-1").translate(_LETTERS) for piece in pieces[1:]]
    pattern = "|".join(_branches(sorted(words)))
    cutter = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {word: token for token, word in enumerate([end, *words])}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": end, "special": True, **flags}],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_BYTE_LEVEL, cutter]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": end},
        "decoder": _BYTE_LEVEL,
    }, end


def _branches(words: list[str]) -> list[str]:
    """Patterns, each with its own first letter, that match the longest of these sorted words."""
    branches = []
    for _, group in groupby(words, itemgetter(0)):
        alike = list(group)
        stem = "".join(a for a, _ in takewhile(lambda pair: eq(*pair), zip(alike[0], alike[-1], strict=False)))
        branch = "".join(f"\\{letter}" if letter in r"\^$.|?*+()[]{}" else letter for letter in stem)
        if rests := [word[len(stem) :] for word in alike if word != stem]:
            branch += f"(?:{'|'.join(_branches(rests))}){'?' * (alike[0] == stem)}"
        branches.append(branch)
    return branches
