"""The files of a Hugging Face tokenizer, and what `data.autoTokenizer` changes about them."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infctx.errors import UserError, did_you_mean, first_line
from infctx.hub_files import HubRepository

log = logging.getLogger(__name__)

_BUILT_IN = ("neox", "world", "bytes")
_DOWNLOAD = {"revision": str, "subfolder": str, "cache_dir": str, "local_files_only": bool}
_ACTING = {**_DOWNLOAD, "eos_token": str, "add_prefix_space": bool}
# None of these changes the ids of a text that is neither padded nor cut.
_HARMLESS = {
    *("pad_token", "pad_token_id", "padding_side", "truncation_side", "model_max_length"),
    *("use_fast", "trust_remote_code", "clean_up_tokenization_spaces", "chat_template"),
}


@dataclass(frozen=True)
class HubSettings:
    download: dict[str, Any] = field(default_factory=dict)
    """Arguments for `HubRepository`."""
    eos_token: str | None = None
    add_prefix_space: bool | None = None

    def apply(self, definition: dict[str, Any]) -> None:
        """Changes the content of a tokenizer.json in place."""
        if self.add_prefix_space is None:
            return
        step = definition.get("pre_tokenizer") or {}
        steps = [step for step in step.get("pretokenizers", [step]) if step.get("type") == "ByteLevel"]
        if not steps:
            raise UserError("data.autoTokenizer sets add_prefix_space, which this tokenizer does not have. Remove it.")
        for step in steps:
            step["add_prefix_space"] = self.add_prefix_space


def read_settings(auto_tokenizer: Mapping[str, Any] | None, name: str, acts: bool) -> HubSettings:
    """The settings that act on the tokenizer `name`, if any `acts`. Each of the others gets a warning or an error."""
    given = {key: value for part in (auto_tokenizer or {}).values() for key, value in (part or {}).items()}
    given = {key: value for key, value in given.items() if value is not None}
    if not acts:
        idle = set(given)
    else:
        idle = set(_HARMLESS)
        if name == "neox" or (path := Path(name).expanduser()).is_file():
            idle |= set(_DOWNLOAD)
        elif path.is_dir():
            idle |= set(_DOWNLOAD) - {"subfolder"}
    if names := [str(key) for key in given if key in idle]:
        log.warning(f"In data.autoTokenizer, these have no effect with the tokenizer {name!r}: {', '.join(names)}.")
    acting = {key: value for key, value in given.items() if key not in idle}
    for key, value in acting.items():
        if key not in _ACTING:  # The value is not quoted, since it may be an access token.
            raise UserError(
                f"data.autoTokenizer sets {key}, but only {', '.join(_ACTING)} can be set.\n"
                "Make the change in Python, save the tokenizer with save_pretrained, and name that folder in "
                "data.tokenizer. For a private repository, set HF_TOKEN in the environment."
            )
        if not isinstance(value, _ACTING[key]):
            wanted = "true or false" if _ACTING[key] is bool else "text, in quotes"
            raise UserError(f"data.autoTokenizer sets {key} to {value!r}, but it must be {wanted}.")
    download = {key: value for key, value in acting.items() if key in _DOWNLOAD}
    return HubSettings(download, acting.get("eos_token"), acting.get("add_prefix_space"))


def download(name: str, repository: HubRepository, with_settings: bool = True) -> tuple[Path, Path | None]:
    """Return its tokenizer.json, and its tokenizer_config.json if it has one."""
    try:
        return repository.get("tokenizer.json"), repository.find("tokenizer_config.json") if with_settings else None
    except Exception as error:  # What a failed connection raises depends on the hub's HTTP client.
        hint = "" if name in _BUILT_IN else did_you_mean(name, _BUILT_IN)
        raise UserError(
            f"The tokenizer {name!r} could not be loaded: downloading its tokenizer.json from the Hugging Face hub "
            f"failed ({first_line(error)}){hint}\n"
            "Check the name and the connection, or copy that file here and give its path as the tokenizer."
        ) from error


def declared_end_token(settings_file: Path | None) -> str | None:
    if settings_file is None or not settings_file.exists():
        return None
    try:
        token = json.loads(settings_file.read_bytes()).get("eos_token")
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{settings_file} cannot be read: {first_line(error)}. Mend or remove it.") from error
    return token.get("content") if isinstance(token, dict) else token
