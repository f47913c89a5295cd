"""Which weights, tokenizer and template `infctx generate` uses."""

import argparse
import logging
from typing import Any, NamedTuple

from infctx.data.survey import survey_config
from infctx.data.template import Template, Turn
from infctx.errors import UserError
from infctx.generate import tokenizer_in
from infctx.model.adapters import add_initial_state
from infctx.model.building import from_weights
from infctx.model.rwkv import RWKV
from infctx.options.config_file import data_options, read_config
from infctx.tokenizer import MODEL_VOCAB_SIZES, Tokenizer, load_tokenizer
from infctx.weights.adapters import STATE
from infctx.weights.load import interpret_file, read_state
from infctx.weights.read import CHECKPOINT_KEY, find_file, read_file, weights_in
from infctx.weights.usage import Usage, read_usage

log = logging.getLogger(__name__)


class Record(NamedTuple):
    origin: str
    usage: Usage


def find_records(args: argparse.Namespace) -> list[Record]:
    """The first that names a tokenizer or a template decides it. A state is tuned after its model, so it is ahead."""
    records = [Record(", ".join(args.config), _usage_in_configs(args.config))] if args.config else []
    if records and args.chat and not records[0].usage.template:
        log.warning(f"Neither the keys nor the data of {records[0].origin} tell of a template.")
    for path in filter(None, (args.state, args.model)):
        if usage := read_usage(path):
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
    example = template.prompt_text([*[Turn("system", "SYSTEM")] * bool(system), Turn("user", "MESSAGE")])
    ending = f" As in its data, {template.turn_ending!r} ends a reply." if template.separator_ends_reply else ""
    log.info(f"Using the {template.format} template of {origin}: {example!r}.{ending}")
    return template


def choose_tokenizer(records: list[Record], name: str | None, vocab_size: int) -> Tokenizer:
    origin, usage = next((record for record in records if record.usage.tokenizer), Record("", Usage()))
    if name and name != usage.tokenizer:
        tokenizer = load_tokenizer(name)
        if usage.tokenizer and tokenizer.identity != usage.tokenizer_identity:
            log.warning(f"--tokenizer is {name!r}, but the one of {origin} is another: {usage.tokenizer!r}.")
        return tokenizer
    if not usage.tokenizer and not any(vocab_size in sizes for sizes in MODEL_VOCAB_SIZES.values()):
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


def open_model(path: str, base: str | None, state: str | None) -> RWKV:
    if base and not read_file(find_file(path), tensors=False).get(CHECKPOINT_KEY, {}).get("tuning"):
        log.warning(f"--base has no effect: {path!r} is a whole model, not a checkpoint of LoRA or state tuning.")
    if state:
        _require_state_alone(state)
    model = interpret_file(path, from_weights, base)
    if state:
        if model.spec.has_initial_state:
            log.warning(f"The state {state!r} takes the place of the tuned one that {path!r} has.")
        tensors = read_state(state, model.spec)
        add_initial_state(model)
        model.load_state_dict(tensors, strict=False)
    return model.eval()


def _require_state_alone(path: str) -> None:
    content = read_file(find_file(path))
    are_states = [name.endswith(STATE) for name in weights_in(content, path).stored]
    if all(are_states):
        return
    if not any(are_states):
        raise UserError(f"--state {path!r} holds no tuned state. To use its weights, give it as the model instead.")
    raise UserError(
        f"--state {path!r} holds other weights too, such as LoRA's, and its state suits only those. "
        "Give it as the model, without --state: that uses both."
    )


def _usage_in_configs(paths: list[str]) -> Usage:
    keys: dict[str, Any] = {}
    for path in paths:
        config = read_config(path)
        keys |= {"datapack_config_path": path} if config.keys() & {"datapack", "dataset"} else config.get("data", {})
    # A config may hold just the template's keys.
    return Usage(**survey_config(data_options(keys | {"data_path": keys.get("data_path") or "no data"})))
