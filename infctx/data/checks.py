"""Whether the data suits the model, and whether every key that is set has an effect."""

import logging
from collections.abc import Iterable
from dataclasses import fields

from infctx.config.data import DataOptions
from infctx.config.data_shaping import PackingOptions
from infctx.data.store.dataset import Split
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer
from infctx.tokenizer.world import WorldTokenizer

log = logging.getLogger(__name__)

_KEYS_THAT_NEED_NO_BUILD = ("data_path", "skip_datapath_setup", "datapack_", "cache_dir", "dataloader_", "streaming")


def check_token_ids(split: Split, vocab_size: int | None, tokenizer: str | None) -> None:
    if outside := split.first_id_outside(vocab_size):
        row, token = outside
        where = f"Row {row} of {split.name} holds the token id {token}"
        if token < 0:
            raise UserError(
                f"{where}. Ids cannot be negative: to leave a token untrained, set its attention_mask to 0."
            )
        origin = f"the tokenizer {tokenizer!r}" if tokenizer not in (None, "binidx") else "another tokenizer"
        raise UserError(
            f"{where}, but the model's vocabulary has only {vocab_size} tokens.\nThe data was made with {origin}. "
            "Build it with the model's own (data.tokenizer), or load a model that was made for this one."
        )


def keys_for_building(options: DataOptions) -> list[str]:
    """The keys that are set and that act only when the data is built."""
    keys = {field.name for field in fields(options) if not field.name.startswith(_KEYS_THAT_NEED_NO_BUILD)}
    return _changed(options, keys - {"source"})


def warn_of_idle_keys(options: DataOptions, tokenizer: Tokenizer) -> None:
    """For a build: keys that are set, but that this source or tokenizer gives nothing to do."""
    idle = {}
    if options.text_rechunk_size <= 0:
        idle["text_rechunk_force"] = f"text_rechunk_size is {options.text_rechunk_size}"
    elif options.chunk_size is None:
        idle["text_rechunk_size"] = "nothing is rechunked unless text_rechunk_force is true"
    if options.source == "text":
        idle["disable_prompt_completion_mask"] = "a text file has no prompts"
    if not isinstance(tokenizer, WorldTokenizer):
        idle["world_add_endoftext_token"] = f"the tokenizer is {tokenizer.name!r}"
    if not options.packing_enable:
        idle |= {field.name: "packing_enable is false" for field in fields(PackingOptions)}
    elif not options.packs:
        idle["packing_enable"] = "rechunked rows are full already"
    if not options.sort_by_length:
        idle["sort_asc"] = "sort_by_length is false"
    elif not options.keeps_order:
        idle["sort_by_length"] = "packing shuffles the rows unless packing_in_sequence is true"
    if options.dataloader_shuffle_training and not options.keeps_order:
        idle["reverse_train_dataset_before_save"] = "dataloader_shuffle_training shuffles the saved rows"
    for key in _changed(options, idle):
        log.warning(f"data.{key} has no effect: {idle[key]}.")


def _changed(options: DataOptions, keys: Iterable[str]) -> list[str]:
    return sorted(key for key in keys if getattr(options, key) != getattr(DataOptions, key))
