"""What a format's writer is given: the tensors, the tokenizer and the chat template. Also the two simplest writers."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from infctx.data.formats.rendering import jinja_template
from infctx.data.formats.template import Template
from infctx.data.formats.types import CHAT, MULTI_COLUMN, PAIR, Turn
from infctx.data.metadata import TokenizerMetadata, metadata_of_config_files
from infctx.errors import Mismatch, UserError, report_mismatch
from infctx.files import atomic_file, writing
from infctx.model.spec import ModelSpec
from infctx.tokenizer import Tokenizer, tokenizer_of_size
from infctx.tokenizer.convert import ChatForm
from infctx.weights.metadata import ModelMetadata, tokenizer_for
from infctx.weights.write import ExportRecord, Inputs, rounded, save_pth, save_safetensors

log = logging.getLogger(__name__)

# llama.cpp's converter declares this token, a blank line, the end of a turn for every World model.
_WORLD_BLANK_LINE = 261
_FORMATS = {"chat": CHAT, "alpaca": MULTI_COLUMN, "completion": PAIR}


@dataclass(frozen=True)
class Export:
    """Where and how a model, an adapter or a state is written."""

    path: Path
    format: str
    dtype: torch.dtype
    is_quantized: bool
    """Whether the large matrices are to be in Q8_0."""
    metadata: TokenizerMetadata | None
    record: ExportRecord
    inputs: Inputs
    force: bool


@dataclass(frozen=True)
class ModelExport(Export):
    """A whole model to be written. A writer first calls `refuse` for what it cannot hold, and then `tensors`.

    A file's `path` has been checked already. The writer of a directory calls `check_directory_target`.
    """

    spec: ModelSpec
    weights: Mapping[str, Tensor]
    shapes: Mapping[str, torch.Size]
    """The official names and shapes of the tensors to write."""

    @property
    def recorded(self) -> TokenizerMetadata:
        return self.metadata or TokenizerMetadata()

    def refuse(self, program: str, feature: str, instead: str = "pth or safetensors") -> UserError:
        return UserError(f"{program} cannot run an RWKV-{self.spec.arch[1:]} with {feature}. Use --format {instead}.")

    def require_equal_widths(self, program: str) -> None:
        if self.spec.dim_att != self.spec.n_embd:
            raise self.refuse(program, f"the attention width {self.spec.dim_att} at the width {self.spec.n_embd}")

    def tensors(self) -> dict[str, Tensor]:
        return {name: self.tensor(name, self.dtype) for name in self.shapes}

    def tensor(self, name: str, dtype: torch.dtype) -> Tensor:
        """Read a weight, with any adapter merged in, and round it to `dtype`."""
        return rounded(self.weights[name].reshape(self.shapes[name]), dtype)

    def tokenizer(self) -> Tokenizer | None:
        """Load the model's tokenizer to include it in the export. Return None if nothing tells which one it is."""
        vocab_size = self.spec.vocab_size
        model = ModelMetadata(vocab_size, self.recorded)
        if (name := model.tokenizer_name) is None:
            return None
        tokenizer = tokenizer_for(model)
        if tokenizer.vocab_size > vocab_size and name != tokenizer_of_size(vocab_size):
            fact = f"The tokenizer {name!r} has {tokenizer.vocab_size:,} tokens, and the model only {vocab_size:,}."
            report_mismatch(Mismatch.TOKENIZER, fact, "Name the one that it was trained with in --tokenizer.")
        log.info(f"The export includes the tokenizer {name!r}.")
        return tokenizer


def write_pth(export: ModelExport) -> None:
    save_pth(export.tensors(), export.path, export.record)


def write_safetensors(export: ModelExport) -> None:
    with writing(export.path), atomic_file(export.path) as staged:
        save_safetensors(export.tensors(), staged, export.record.as_metadata())


def with_template(metadata: TokenizerMetadata | None, choice: str) -> TokenizerMetadata:
    """Return the record with another template: a format's, or that of a config file."""
    metadata = metadata or TokenizerMetadata()
    if choice in _FORMATS:
        if metadata.template and Template.from_json(metadata.template).format == _FORMATS[choice]:
            return metadata
        template = Template(_FORMATS[choice])
    elif not os.path.isfile(os.path.expanduser(choice)):
        raise UserError(f"--template is {choice!r}, but must be {', '.join(_FORMATS)} or a config file.")
    elif saved := metadata_of_config_files([choice]).template:
        template = Template.from_json(saved)
    else:
        raise UserError(
            f"Neither the keys nor the data of {choice} tell of a template. Name one: {', '.join(_FORMATS)}."
        )
    log.info(
        f"The export records the {template.format} template {template.prompt_text([Turn.of('user', 'MESSAGE')])!r}."
    )
    return replace(metadata, template=template.to_json())


def exported_template(metadata: TokenizerMetadata, tokenizer: Tokenizer) -> Template | None:
    """Return the recorded template. A World model without one gets RWKV's standard one."""
    if metadata.template:
        return Template.from_json(metadata.template)
    return Template() if tokenizer.is_world else None


def chat_form(metadata: TokenizerMetadata, tokenizer: Tokenizer, follow_converter: bool = False) -> ChatForm | None:
    """Return the chat template and log the stop texts."""
    if (template := exported_template(metadata, tokenizer)) is None:
        return None
    if metadata.template:
        token, reason = _reply_end_token(template, tokenizer), "as it ended the replies in training"
        if template.version == 1:
            reason = "though the model's older record does not tell whether every reply ended in it"
    else:
        token = _WORLD_BLANK_LINE if follow_converter else None
        reason = "as llama.cpp's converter does, since nothing is recorded of this model's training"
    stops = " or ".join(map(repr, template.trained_stops()))
    if template.format != CHAT:
        log.warning(
            f"The export gets no chat template, as the model's template is {template.format}. Do not use a chat mode: "
            f"have the program continue {template.prompt_text([Turn.of('user', 'MESSAGE')])!r}"
            + (f" and stop at {stops}." if stops else ".")
        )
        return None
    end_text = "" if token is None else "".join(tokenizer.stream([token]))
    if end_text:
        log.info(f"The export declares {end_text!r} (token {token}) an end token, {reason}.")
    if stops:
        log.info(f"In a chat, have the program stop at {stops}, or a reply may run on into the next turn.")
    jinja = jinja_template(template.style, template.adds_end_token, end_text)
    # Other programs cannot tell a quoted end token from one that the template writes.
    quotes_end = bool(metadata.template) and template.version > 1 and tokenizer.end_text not in jinja
    return ChatForm(jinja, token, quotes_end)


def _reply_end_token(template: Template, tokenizer: Tokenizer) -> int | None:
    """Return the token that ended replies in training, if this tokenizer agrees and it is not the end token."""
    if template.format != CHAT:
        return None
    if template.version == 1:  # Only the text is recorded. The printed stop covers replies that ended in other tokens.
        endings = [tokenizer.encode(stop) for stop in template.bounds().stops]
    else:
        encoded = map(tokenizer.encode, (template.style.suffix, template.turn_ending))
        endings = [tokens for tokens in encoded if tokens == [template.reply_end_token]]
        # A special token needs no count, as it never joins the text before it. Programs hide it from their stop texts.
        if len(suffix := tokenizer.encode(template.style.suffix)) == 1 and tokenizer.text_sizes().get(suffix[0]) == 0:
            endings.append(suffix)
    return next((tokens[0] for tokens in endings if len(tokens) == 1 and tokens[0] != tokenizer.end_token), None)
