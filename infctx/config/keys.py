"""Which keys a config may have, and where; and the `data:` keys as options, with their text as it was typed."""

import copy
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, get_args

import yaml

from infctx.config.data import DataOptions
from infctx.config.model import ModelOptions
from infctx.config.top_level import RUN_KEYS
from infctx.config.yaml_text import set_up_jsonargparse
from infctx.errors import UserError, did_you_mean

_SECTION_KEYS = {
    section: {option.name: option.type for option in fields(options)}
    for section, options in (("model", ModelOptions), ("data", DataOptions))
}
SECTIONS = ("trainer", *_SECTION_KEYS)
_COMMON_TRAINER_KEYS = (
    "target_batch_size",
    "microbatch_size",
    "max_epochs",
    "max_steps",
    "precision",
    "gradient_clip_val",
)


def check_top_level(key: str) -> None:
    """The parser refuses other unknown keys, but `prepare` passes over them, and would miss a misspelt inherit."""
    if key in ("optimizer", "lr_scheduler"):
        raise UserError(
            f"`{key}` is not a top-level key here. Choose the optimizer with model.optimizer, and the schedule with "
            "model.lr_init, model.lr_final, model.lr_type and the other model.lr_* keys."
        )
    if key != "inherit" and (suggestion := did_you_mean(key, ["inherit"])):
        raise UserError(f"{key} is not a key.{suggestion}")


def checked_keys(section: str, keys: dict[str, Any]) -> dict[str, Any]:
    # Where the default is no text, null means the same.
    keys = {
        key: value for key, value in keys.items() if value is not None or getattr(DataOptions, str(key), None) != ""
    }
    for key, value in keys.items():
        check_key(section, str(key).rstrip("+"), value)
    return keys


def check_key(section: str, key: str, value: Any) -> None:
    """Refuse a key that is misspelt, misplaced or empty."""
    for other, keys in (*_SECTION_KEYS.items(), ("trainer", _COMMON_TRAINER_KEYS)):
        if key in keys and section != other and section in SECTIONS:
            raise UserError(f"{section}.{key} is not a key. It belongs under `{other}:`.")
    if key in (*RUN_KEYS, "inherit") and section in SECTIONS:
        raise UserError(f"{section}.{key} is not a key. It belongs at the top level, without indentation.")
    if section not in _SECTION_KEYS or not key:
        return
    if key in _SECTION_KEYS[section]:
        if value is None and type(None) not in get_args(_SECTION_KEYS[section][key]):
            raise UserError(f"{section}.{key} is empty or null. Give it a value, or remove it to get the default.")
        return
    if (section, key) == ("data", "multi_column_masking"):
        raise UserError(
            "data.multi_column_masking is not a key. Use multi_column_train_mask, in which true marks a column "
            "that is trained: the opposite of what you have."
        )
    suggestion = did_you_mean(key, _SECTION_KEYS[section]) or " `infctx fit --help` lists the keys."
    raise UserError(f"{section}.{key} is not a key.{suggestion}")


def restore_text(data: Any, expanded: list[str]) -> None:
    """Undo jsonargparse's second reading of the text under `data:`, which turns "#" into null and "007" into 7."""
    for argument in expanded:
        if argument.startswith("--config="):
            _restore_text(data, yaml.safe_load(argument.removeprefix("--config=")).get("data", {}), expanded)


def _restore_text(data: Any, typed: dict[str, Any], flags: Sequence[str] = ()) -> None:
    overridden = {match[1] for flag in flags if (match := re.match(r"--data\.(\w+)", flag))}
    for key in typed.keys() - overridden:
        if _SECTION_KEYS["data"][key] in (str | None, dict[str, Any] | None) and isinstance(
            typed[key], str | dict | None
        ):
            data[key] = typed[key]


def data_options(keys: dict[str, Any]) -> DataOptions:
    """Options from keys that do not come through the command line's parser, such as a datapack entry's."""
    from jsonargparse import ArgumentError, ArgumentParser

    set_up_jsonargparse()
    keys = checked_keys("data", keys)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(DataOptions, "data")
    try:
        data = parser.parse_object({"data": copy.deepcopy(keys)}).data
        _restore_text(data, keys)
        return DataOptions(**data.as_dict())
    except ArgumentError as error:
        key = match[1] if (match := re.search(r'"data\.(\w+)"', str(error))) else "?"
        value = "" if "options" in key or "params" in key else f" is {keys.get(key)!r}, which"  # It may be a secret.
        raise UserError(f"{key}{value} has the wrong type. `infctx prepare --help` gives the right one.") from None
