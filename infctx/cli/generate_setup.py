"""What the flags of `infctx generate` change about the model's tokenizer and template."""

import argparse
import logging
from dataclasses import replace

from infctx.data.formats.template import Template
from infctx.data.formats.turns import Turn
from infctx.data.metadata import survey_config_files
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer
from infctx.weights.metadata import ModelMetadata, TokenizerMetadata, tokenizer_for

log = logging.getLogger(__name__)


def tokenizer_and_template(args: argparse.Namespace, vocab_size: int) -> tuple[Tokenizer, Template | None]:
    """The flags come first, then the configs, then the records. There is a template only for a chat."""
    model = ModelMetadata.read(vocab_size, args.state, args.model)
    configured = TokenizerMetadata(**survey_config_files(args.config)) if args.config else TokenizerMetadata()
    configs = ", ".join(args.config)
    if configured.template:
        model = replace(model, recorded=replace(model.recorded, template=configured.template), template_origin=configs)
    elif configs and args.chat:
        log.warning(f"Neither the keys nor the data of {configs} tell of a template.")
    template = _template(model, args.system) if args.chat else None
    if configured.tokenizer and args.tokenizer in (None, configured.tokenizer):
        return tokenizer_for(model, configured.tokenizer, configured.tokenizer_settings), template
    return tokenizer_for(model, args.tokenizer), template


def _template(model: ModelMetadata, system: str | None) -> Template:
    origin, saved = model.template_origin, model.recorded.template
    if saved is None:
        log.warning(
            "No template is recorded for this model, so RWKV's standard one is used (User: ... Assistant: ...). "
            "If it was trained with another, name that config with -c."
        )
        return Template()
    template = Template.from_json(saved)
    if system and not template.takes_system:
        raise UserError(f"The {template.format} template of {origin} has no place for --system. Put it in the message.")
    example = template.prompt_text([*[Turn.of("system", "SYSTEM")] * bool(system), Turn.of("user", "MESSAGE")])
    ending = f" As in its data, {template.turn_ending!r} ends a reply." if template.separator_ends_reply else ""
    log.info(f"Using the {template.format} template of {origin}: {example!r}.{ending}")
    return template
