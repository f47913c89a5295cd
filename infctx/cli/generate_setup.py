"""Which tokenizer and template `infctx generate` uses."""

import argparse
import logging
from typing import Any, NamedTuple

from infctx.data.formats.template import Template
from infctx.data.formats.turns import Turn
from infctx.data.survey import survey_config
from infctx.errors import UserError
from infctx.generate import tokenizer_in
from infctx.options.config_file import data_options, is_datapack, read_config
from infctx.tokenizer import Tokenizer, load_tokenizer, tokenizer_of_size
from infctx.weights.metadata import TokenizerMetadata, read_metadata

log = logging.getLogger(__name__)


class Record(NamedTuple):
    origin: str
    usage: TokenizerMetadata


def find_records(args: argparse.Namespace) -> list[Record]:
    """The first that names a tokenizer or a template decides it. A state is tuned after its model, so it is ahead."""
    records = [Record(", ".join(args.config), _usage_in_configs(args.config))] if args.config else []
    if records and args.chat and not records[0].usage.template:
        log.warning(f"Neither the keys nor the data of {records[0].origin} tell of a template.")
    for path in filter(None, (args.state, args.model)):
        if usage := read_metadata(path):
            records.append(Record(path, usage))
    return records


def choose_template(records: list[Record], system: str | None) -> Template:
    origin, saved = next(((origin, usage.template) for origin, usage in records if usage.template), ("", None))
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


def choose_tokenizer(records: list[Record], name: str | None, vocab_size: int) -> Tokenizer:
    origin, usage = next((record for record in records if record.usage.tokenizer), Record("", TokenizerMetadata()))
    if name and name != usage.tokenizer:
        tokenizer = load_tokenizer(name)
        if usage.tokenizer and tokenizer.identity != usage.tokenizer_identity:
            log.warning(f"--tokenizer is {name!r}, but the one of {origin} is another: {usage.tokenizer!r}.")
        return tokenizer
    if not usage.tokenizer and not tokenizer_of_size(vocab_size):
        raise UserError(
            f"The model has a vocabulary of {vocab_size} tokens, which fits none of neox, world and bytes, and no "
            "tokenizer is recorded for it.\nName it with --tokenizer: a Hugging Face name, a folder or a "
            "tokenizer.json. After `infctx resize`, that is the one that has the added tokens."
        )
    try:
        return tokenizer_in(usage, vocab_size)
    except UserError as error:
        cause = str(error).partition("\n")[0]
        whose = f"It is the one of {origin}. " if origin else ""
        raise UserError(f"{cause}\n{whose}Say where it is with --tokenizer.") from error


def _usage_in_configs(paths: list[str]) -> TokenizerMetadata:
    keys: dict[str, Any] = {}
    for path in paths:
        config = read_config(path)
        keys |= {"datapack_config_path": path} if is_datapack(config) else config.get("data", {})
    # A config may hold just the template's keys.
    return TokenizerMetadata(**survey_config(data_options(keys | {"data_path": keys.get("data_path") or "no data"})))
