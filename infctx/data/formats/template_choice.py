"""Which template and tokenizer settings a data set was written with."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from infctx.data.account import Account
from infctx.data.formats.template import KEY_GROUPS, Template
from infctx.data.manifest import Manifest
from infctx.options.data import DataOptions

# The other settings leave the ids as they are, or belong to one machine, or may be credentials.
_SETTINGS_THAT_CHANGE_IDS = ("revision", "subfolder", "eos_token", "add_prefix_space")
_SETTINGS_OF_THE_MACHINE = ("cache_dir", "local_files_only")


def text_fields(options: DataOptions, accounts: Iterable[Account]) -> dict[str, Any]:
    """For the manifest of data that these options built. Of several formats, the commonest with answers counts."""
    counts = _answered_rows(accounts)
    del counts[str(options.custom_text_key)]  # Whatever its name, that column is plain text.
    template = Template.of(counts.most_common(1)[0][0], options) if counts else None
    values = {"tokenizer_settings": tokenizer_settings(options), "template": template and asdict(template)}
    return json.loads(json.dumps(values))


def mixed_text_fields(parts: Iterable[tuple[Manifest | None, float]]) -> dict[str, Any]:
    """For a datapack, from its entries and their weights: the template in which it has the most rows."""
    known = [(manifest, weight) for manifest, weight in parts if manifest and manifest.tokenizer != "binidx"]
    rows: dict[str, float] = {}
    for manifest, weight in known:
        if manifest.template:
            template, count = json.dumps(manifest.template), _answered_rows(manifest.accounts.values())
            rows[template] = rows.get(template, 0) + weight * count[manifest.template["format"]]
    return {
        "tokenizer_settings": known[0][0].tokenizer_settings if known else None,
        "template": json.loads(max(rows, key=rows.__getitem__)) if rows else None,
    }


def tokenizer_settings(options: DataOptions) -> dict[str, Any]:
    """The arguments of `load_tokenizer` that differ from its defaults."""
    settings: dict[str, Any] = {} if options.world_add_endoftext_token else {"world_add_endoftext_token": False}
    if kept := _among(options, _SETTINGS_THAT_CHANGE_IDS):
        settings["auto_tokenizer"] = {"kwargs": kept}
    return settings


def on_this_machine(settings: dict[str, Any], options: DataOptions) -> dict[str, Any]:
    """Recorded `tokenizer_settings`, with those of the options that say where downloaded files are."""
    local = _among(options, _SETTINGS_OF_THE_MACHINE)
    return settings | {"auto_tokenizer": settings.get("auto_tokenizer", {}) | {"props": local}}


def _among(options: DataOptions, keys: Iterable[str]) -> dict[str, Any]:
    given = {key: value for part in (options.autoTokenizer or {}).values() for key, value in (part or {}).items()}
    return {key: given[key] for key in keys if given.get(key) is not None}


def _answered_rows(accounts: Iterable[Account]) -> Counter[str]:
    counts = sum((account.rows_by_format for account in accounts), Counter[str]())
    return Counter({name: count for name, count in counts.items() if name in KEY_GROUPS})
