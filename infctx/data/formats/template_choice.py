"""Which template and tokenizer settings a data set was written with."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from infctx.config.data import DataOptions
from infctx.data.formats import reply_ends
from infctx.data.formats.template import CHAT, KEY_GROUPS, Template
from infctx.data.stats import DatasetStats
from infctx.data.store.manifest import Manifest

# The other settings leave the ids as they are, or belong to one machine, or may be credentials.
_SETTINGS_THAT_CHANGE_IDS = ("revision", "subfolder", "eos_token", "add_prefix_space")
_SETTINGS_OF_THE_MACHINE = ("cache_dir", "local_files_only")


def text_fields(options: DataOptions, accounts: Iterable[DatasetStats]) -> dict[str, Any]:
    """The tokenizer settings and the template, for the manifest of data that these options built."""
    template = template_of(options, list(accounts))
    values = {"tokenizer_settings": tokenizer_settings(options), "template": template and template.to_json()}
    return json.loads(json.dumps(values))


def template_of(options: DataOptions, accounts: list[DatasetStats]) -> Template | None:
    """The chat template if there are chats, and otherwise that of the most frequent format with answers."""
    counts = _answered_rows(accounts)
    del counts[str(options.custom_text_key)]  # Whatever its name, that column is plain text.
    if not counts:
        return None
    template = Template.of(CHAT if CHAT in counts else counts.most_common(1)[0][0], options)
    return template and _with_reply_ends(template, accounts)


def mixed_text_fields(parts: Iterable[tuple[Manifest | None, float]]) -> dict[str, Any]:
    """The same for a datapack, from its entries and their weights. Chats come first, and then the most rows."""
    known = [(manifest, weight) for manifest, weight in parts if manifest and manifest.tokenizer != "binidx"]
    entries = [(Template.from_json(each.template), each, weight) for each, weight in known if each.template]

    def rank(chosen: Template) -> tuple[bool, float]:
        alike = [(manifest, weight) for other, manifest, weight in entries if _writes_alike(other, chosen)]
        rows = sum(weight * _answered_rows(manifest.accounts.values())[chosen.format] for manifest, weight in alike)
        return chosen.format == CHAT, rows

    template = max((template for template, _, _ in entries), key=rank, default=None)
    if template:
        # Chats with another turn ending say nothing about this one.
        ending = template.turn_ending
        counted = [(other, each) for other, each, _ in entries if other.format != CHAT or other.turn_ending == ending]
        template = _with_reply_ends(template, [account for _, each in counted for account in each.accounts.values()])
        if any(other.version == 1 for other, _ in counted):  # Nothing was counted in those.
            template = template.ending_at_labels()
    return {
        "tokenizer_settings": known[0][0].tokenizer_settings if known else None,
        "template": template and template.to_json(),
    }


def _writes_alike(one: Template, other: Template) -> bool:
    if one.format == other.format == CHAT:
        return one.style == other.style
    return (one.format, one.keys) == (other.format, other.keys)


def _with_reply_ends(template: Template, accounts: list[DatasetStats]) -> Template:
    if template.format != CHAT:
        return template
    counts = sum((account.reply_ends for account in accounts), Counter[str]())
    return replace(
        template,
        separator_ends_reply=reply_ends.separator_ends_reply(counts),
        reply_end_token=reply_ends.reply_end_token(counts),
        next_roles=reply_ends.next_roles(counts),
    )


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


def _answered_rows(accounts: Iterable[DatasetStats]) -> Counter[str]:
    counts = sum((account.rows_by_format for account in accounts), Counter[str]())
    return Counter({name: count for name, count in counts.items() if name in KEY_GROUPS})
