"""Convert a tokenizer for export, to Hugging Face's files or to the vocabulary tables of a GGUF file."""

import json
from collections.abc import Mapping
from itertools import groupby, takewhile
from operator import eq, itemgetter
from typing import Any, NamedTuple

from infctx.errors import UserError
from infctx.tokenizer.base import ByteTokenizer, Tokenizer
from infctx.tokenizer.huggingface import BYTE_LETTERS, HuggingFaceTokenizer

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
# llama.cpp reads \xNN in RWKV's tokens.
_ESCAPES = {byte: f"\\x{byte:02x}" for byte in range(256) if not 0x20 <= byte < 0x7F or byte == ord("\\")}


class GgufVocabulary(NamedTuple):
    model: str
    tokens: list[tuple[str, str]]
    """For each row of the embedding, its text and the name of its `gguf.TokenType`."""
    merges: list[str]
    end_token: int


class ChatForm(NamedTuple):
    """The chat template of an exported model, and its stop token."""

    jinja: str
    reply_end: int | None
    """A token that ends a reply, as the end token does."""
    quotes_end: bool = False
    """Whether the end token's text in a message should stay text, as it did in training."""

    def tokenizer_from(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer to export. Only World can leave its end token as text and keep other added tokens."""
        return tokenizer.end_as_text if self.quotes_end and tokenizer.is_world else tokenizer


def tokenizer_files(tokenizer: Tokenizer, vocab_size: int, chat: ChatForm | None) -> dict[str, str]:
    """Return the files that `AutoTokenizer` and `generate` need in a model directory, by name."""
    tokenizer = chat.tokenizer_from(tokenizer) if chat else tokenizer
    if isinstance(tokenizer, HuggingFaceTokenizer):
        definition = tokenizer.definition()
    else:
        definition = _longest_match_definition(_pieces(tokenizer, vocab_size))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), tokenizer.end_text),
        "padding_side": "left",
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": not tokenizer.reads_end_text,
        "model_input_names": ["input_ids", "attention_mask"],
        **({"chat_template": chat.jinja} if chat else {}),
    }
    files = {"tokenizer.json": json.dumps(definition), "tokenizer_config.json": json.dumps(settings, indent=2)}
    if chat and chat.reply_end is not None:
        ends = dict.fromkeys(("bos_token_id", "pad_token_id"), tokenizer.end_token)
        files["generation_config.json"] = json.dumps(ends | {"eos_token_id": [tokenizer.end_token, chat.reply_end]})
    return files


def gguf_vocabulary(tokenizer: Tokenizer, vocab_size: int, chat: ChatForm | None = None) -> GgufVocabulary:
    tokenizer = chat.tokenizer_from(tokenizer) if chat else tokenizer
    if isinstance(tokenizer, HuggingFaceTokenizer) and not _matches_longest(tokenizer):
        return _gguf_bpe(tokenizer, vocab_size)
    known = {
        token: (piece.decode("latin-1").translate(_ESCAPES), "NORMAL")
        for token, piece in _pieces(tokenizer, vocab_size).items()
    }
    # llama.cpp matches every token against the text, whatever its type. No UTF-8 text holds the byte ff.
    if tokenizer.end_text != ByteTokenizer.end_text:
        known[0] = (known[0][0] if tokenizer.reads_end_text else f"\\xff{known[0][0]}", "CONTROL")
    tokens = [known.get(token, (f"\\xff[unused {token}]", "UNUSED")) for token in range(vocab_size)]
    return GgufVocabulary("rwkv", tokens, [], tokenizer.end_token)


def _gguf_bpe(tokenizer: HuggingFaceTokenizer, vocab_size: int) -> GgufVocabulary:
    definition = tokenizer.definition()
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
            "RWKV's vocabularies, bytes, neox and byte-level BPE as in GPT-2 can. Use another --format."
        )
    known = {token: (text, "NORMAL") for text, token in model["vocab"].items()}
    for added in definition["added_tokens"]:
        known[added["id"]] = (added["content"], "CONTROL" if added["special"] else "USER_DEFINED")
    tokens = [known.get(token, (f"[unused {token}]", "UNUSED")) for token in range(vocab_size)]
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    return GgufVocabulary("gpt2", tokens, merges, tokenizer.end_token)


def _pieces(tokenizer: Tokenizer, vocab_size: int) -> dict[int, bytes]:
    return {token: piece for token, piece in tokenizer.pieces.items() if token < vocab_size}


def _matches_longest(tokenizer: HuggingFaceTokenizer) -> bool:
    """Return whether this is an RWKV vocabulary that `tokenizer_files` has converted."""
    definition = tokenizer.definition()
    if definition["model"]["type"] != "WordLevel" or tokenizer.end_token or 0 not in tokenizer.pieces:
        return False
    return definition["pre_tokenizer"] == _longest_match_definition(tokenizer.pieces)["pre_tokenizer"]


def _longest_match_definition(pieces: Mapping[int, bytes]) -> dict[str, Any]:
    """Build a tokenizer.json that always takes the longest piece. Piece 0 is its end token.

    None of the library's models does that in linear time, so a regex splits the text and the model only looks up ids.
    """
    end = pieces[0].decode()
    words = {piece.decode("latin-1").translate(BYTE_LETTERS): token for token, piece in pieces.items() if token}
    pattern = "|".join(_branches(sorted(words)))
    splitter = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": end, "special": True, **flags}],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_BYTE_LEVEL, splitter]},
        "model": {"type": "WordLevel", "vocab": {end: 0, **words}, "unk_token": end},
        "decoder": _BYTE_LEVEL,
    }


def _branches(words: list[str]) -> list[str]:
    """Return regex alternatives, one per first letter, that match the longest of these sorted words."""
    branches = []
    for _, group in groupby(words, itemgetter(0)):
        alike = list(group)
        stem = "".join(a for a, _ in takewhile(lambda pair: eq(*pair), zip(alike[0], alike[-1], strict=False)))
        branch = "".join(f"\\{letter}" if letter in r"\^$.|?*+()[]{}" else letter for letter in stem)
        if rests := [word[len(stem) :] for word in alike if word != stem]:
            branch += f"(?:{'|'.join(_branches(rests))}){'?' if alike[0] == stem else ''}"
        branches.append(branch)
    return branches
