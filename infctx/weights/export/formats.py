"""The formats of a whole model: what each can hold, and what goes into it besides the weights."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from infctx.errors import UserError
from infctx.mismatch import Mismatch, report_mismatch
from infctx.model.spec import ModelSpec
from infctx.tokenizer import Tokenizer, tokenizer_of_size
from infctx.tokenizer.convert import gguf_vocabulary, tokenizer_files
from infctx.weights.export.chat_template import chat_form
from infctx.weights.export.gguf import check_gguf, write_gguf
from infctx.weights.export_record import ExportRecord
from infctx.weights.fla_layout import check_fla, fla_config, to_fla
from infctx.weights.hf_layout import check_hf, hf_config, to_hf
from infctx.weights.metadata import ModelMetadata, TokenizerMetadata, tokenizer_for
from infctx.weights.targets import CONFIG, SUFFIXES, Inputs, check_file_target, check_folder_target
from infctx.weights.write import save_pretrained, save_pth, save_safetensors

log = logging.getLogger(__name__)

_GENERATIONS = {"hf": ("v4",), "fla": ("v6", "v7"), "gguf": ("v6", "v7")}
_FOLDERS = {"hf": (check_hf, hf_config, to_hf), "fla": (check_fla, fla_config, to_fla)}

Write = Callable[[dict[str, Tensor], ExportRecord], None]


def writer(
    format: str,
    spec: ModelSpec,
    dtype: torch.dtype,
    usage: TokenizerMetadata | None,
    target: Path,
    inputs: Inputs,
    force: bool,
) -> Write:
    """What writes such a model's weights to `target`. Whatever would be refused is refused here, before the work."""
    if format in SUFFIXES:
        check_file_target(target, inputs, SUFFIXES[format], force=force)
    if format not in _GENERATIONS:
        save = save_pth if format == "pth" else save_safetensors
        return lambda weights, record: save(weights, target, record)
    _check_kind(format, spec)
    usage = usage or TokenizerMetadata()
    if format == "gguf":
        check_gguf(spec)
        if (tokenizer := _tokenizer(usage, spec)) is None:
            raise UserError(
                f"A GGUF file needs the tokenizer, and a vocabulary of {spec.vocab_size:,} tokens does not tell which "
                "it is. Name it with --tokenizer."
            )
        chat = chat_form(usage, tokenizer, follow_converter=usage.tokenizer is None)
        vocabulary = gguf_vocabulary(tokenizer, spec.vocab_size, chat)
        return lambda weights, record: write_gguf(weights, spec, vocabulary, chat, target)
    check, config_of, convert = _FOLDERS[format]
    check(spec)
    tokenizer = _tokenizer_if_at_hand(usage, spec)
    config = config_of(spec) | {
        **dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.end_token if tokenizer else 0),
        **dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch.")),  # Its new name, and its old one.
        "tie_word_embeddings": False,
    }
    texts = {CONFIG: json.dumps(config, indent=2)}
    if tokenizer:
        texts |= tokenizer_files(tokenizer, spec.vocab_size, chat_form(usage, tokenizer))
    check_folder_target(target, inputs, texts, force)
    return lambda weights, record: save_pretrained(convert(weights, spec), texts, target, record)


def _check_kind(format: str, spec: ModelSpec) -> None:
    if spec.arch not in _GENERATIONS[format]:
        others = [name for name, held in _GENERATIONS.items() if spec.arch in held]
        raise UserError(
            f"--format {format} holds RWKV-{' and '.join(arch[1:] for arch in _GENERATIONS[format])}, and this model "
            f"is RWKV-{spec.arch[1:]}. Use --format {', '.join([*others, 'pth'])} or safetensors."
        )
    if spec.has_initial_state:
        raise UserError(
            f"This model has a tuned state, which --format {format} cannot hold, and without which it would answer "
            "otherwise. Use --format state, and --format pth for weights that the run also changed."
        )


def _tokenizer(usage: TokenizerMetadata, spec: ModelSpec) -> Tokenizer | None:
    model = ModelMetadata(spec.vocab_size, usage)
    if (name := model.tokenizer_name) is None:
        return None
    tokenizer = tokenizer_for(model)
    if tokenizer.vocab_size > spec.vocab_size and name != tokenizer_of_size(spec.vocab_size):
        report_mismatch(
            Mismatch.TOKENIZER,
            f"The tokenizer {name!r} has {tokenizer.vocab_size:,} tokens, and the model only {spec.vocab_size:,}.",
            "Name the one that it was trained with in --tokenizer.",
        )
    log.info(f"The export includes the tokenizer {name!r}.")
    return tokenizer


def _tokenizer_if_at_hand(usage: TokenizerMetadata, spec: ModelSpec) -> Tokenizer | None:
    """A folder is of use without one, so only one that was named must load."""
    try:
        tokenizer, cause = _tokenizer(usage, spec), "The vocabulary's size does not tell which; add --tokenizer."
    except UserError as error:
        if usage.tokenizer:
            raise
        tokenizer, cause = None, str(error)
    if tokenizer is None:
        log.warning(f"The folder gets NO tokenizer. {cause}")
    return tokenizer
