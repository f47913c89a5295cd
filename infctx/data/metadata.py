"""Find the tokenizer and the template that some data was written with, so that a model can be prompted the same way."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from infctx.config.data import DataOptions
from infctx.config.load import data_options, is_datapack, read_config
from infctx.console import without_warnings
from infctx.data import format_1
from infctx.data.checks import may_build
from infctx.data.datapack.config import read_datapack
from infctx.data.formats.detect import RowReader
from infctx.data.formats.rendering import reply_ends
from infctx.data.formats.template import KEY_GROUPS, Template
from infctx.data.formats.types import CHAT
from infctx.data.sources.open import open_source
from infctx.data.stats import DatasetStats
from infctx.data.store.dataset import Split, open_dataset
from infctx.data.store.directory import Manifest, read_manifest
from infctx.data.store.prepared import PreparedData
from infctx.data.tokenize import tokenized_documents
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer, load_tokenizer, portable_name
from infctx.tokenizer.base import VocabularyHash
from infctx.tokenizer.huggingface import given_settings

log = logging.getLogger(__name__)

METADATA_VERSION = 2

# How much of the data is read to find its template.
_ROWS, _TOKENS = 500, 200_000
_Row = TypeVar("_Row", Sample, Tokenized)

# The other settings leave the ids as they are, or belong to one machine, or may be credentials.
_SETTINGS_THAT_CHANGE_IDS = ("revision", "subfolder", "eos_token", "add_prefix_space")
_SETTINGS_OF_THE_MACHINE = ("cache_dir", "local_files_only")


@dataclass(frozen=True)
class TokenizerMetadata:
    """The tokenizer and the template of some data, or of a model trained on it. Checkpoints and exports store it."""

    tokenizer: str | None = None
    """A name for `load_tokenizer`. None if the data came as tokens of unknown origin."""
    tokenizer_settings: dict[str, Any] = field(default_factory=dict)
    """Further arguments of `load_tokenizer`."""
    tokenizer_identity: str = ""
    """Tells whether the name still refers to the same tokenizer. Empty if unknown."""
    template: dict[str, Any] | None = None
    """A `Template` as JSON, so that an unreadable one stops only what needs it. None for plain text or if unknown."""
    vocabulary: VocabularyHash | None = None
    """Recognizes the tokenizer in another file, or with added tokens. None if its name is enough, or if unknown."""

    def to_json(self) -> dict[str, Any]:
        vocabulary = self.vocabulary and self.vocabulary._asdict()
        return {"format_version": METADATA_VERSION, **asdict(self), "vocabulary": vocabulary}


def metadata_of_prepared(options: DataOptions, data: PreparedData) -> TokenizerMetadata:
    """Take the metadata from the dataset's manifest. The options count only for ids that came ready-made."""
    manifest = data.manifest
    if manifest is None or manifest.tokenizer == "binidx":
        return _named_tokenizer(options.tokenizer, tokenizer_settings(options))
    return _from_manifest(manifest, data.train, options)


def metadata_of_stream(options: DataOptions, tokenizer_name: str | None) -> TokenizerMetadata:
    """Find the metadata from the first rows of the source."""
    found = _named_tokenizer(tokenizer_name, tokenizer_settings(options))
    if found.tokenizer and options.source != "text":
        with suppress(UserError), without_warnings():  # Training reports a bad row when it gets there.
            tokenizer = _load(found, options)
            template = _in_source(options, tokenizer)
            return replace(found, tokenizer_identity=tokenizer.identity, template=stored_template(template))
    return found


def metadata_of_config(options: DataOptions) -> TokenizerMetadata:
    """Find the metadata without building anything. If the data cannot be read, the keys that are set decide."""
    with without_warnings():
        sources, directory = [options], options.data_path
        if options.datapack_config_path:
            datapack = read_datapack(read_config(options.datapack_config_path))
            sources, directory = [entry.options for entry in datapack.entries], datapack.options.data_path
        if directory and (options.datapack_config_path or not may_build(options)):
            manifest = read_manifest(path := Path(directory).expanduser())
            if manifest and manifest.template:
                return _from_manifest(manifest, open_dataset(path)[0], options)
    name = next((source.tokenizer for source in sources if source.tokenizer), None)
    templates = list(filter(None, map(_in_source_or_keys, sources)))
    template = max(templates, key=lambda template: template.format == CHAT, default=None)
    if template and len(sources) > 1:  # One entry cannot tell what ends the replies of the others.
        template = template.ending_at_labels()
    return replace(_named_tokenizer(name, tokenizer_settings(sources[0])), template=stored_template(template))


def metadata_of_config_files(paths: list[str]) -> TokenizerMetadata:
    """Find the metadata from training configs or datapack files. A config may hold only the template's keys."""
    keys: dict[str, Any] = {}
    for path in paths:
        config = read_config(path)
        keys |= {"datapack_config_path": path} if is_datapack(config) else config.get("data", {})
    return metadata_of_config(data_options(keys | {"data_path": keys.get("data_path") or "no data"}))


def stored_template(template: Template | None) -> dict[str, Any] | None:
    """Return a template as it reads back from a JSON file."""
    return json.loads(json.dumps(template.to_json())) if template else None


def _named_tokenizer(name: str | None, settings: dict[str, Any]) -> TokenizerMetadata:
    return TokenizerMetadata() if name is None or name == "binidx" else TokenizerMetadata(portable_name(name), settings)


def _load(found: TokenizerMetadata, options: DataOptions) -> Tokenizer:
    return load_tokenizer(str(found.tokenizer), **on_this_machine(found.tokenizer_settings, options))


def _from_manifest(manifest: Manifest, train: Split, options: DataOptions) -> TokenizerMetadata:
    found = _named_tokenizer(manifest.tokenizer, manifest.tokenizer_settings or {})
    template = Template.from_json(manifest.template) if manifest.template else None
    if found.tokenizer and template and template.format == CHAT and template.version == 1:
        with suppress(UserError), without_warnings():  # Saved data can be trained on without its tokenizer.
            # A random order covers the whole split, however early the token limit is reached.
            chosen = np.random.default_rng(0).choice(len(train), min(_ROWS, len(train)), replace=False)
            rows = _until_enough(train[int(row)] for row in chosen)
            template = format_1.with_reply_end(template, rows, _load(found, options))
    return replace(found, tokenizer_identity=manifest.tokenizer_identity, template=stored_template(template))


def _in_source(options: DataOptions, tokenizer: Tokenizer) -> Template | None:
    """Find the template from the first rows. If there are more rows, assume that a reply may have paragraphs."""
    stats, rows = DatasetStats(), iter(open_source(options, streaming=True))
    documents = _until_enough(tokenized_documents(islice(rows, _ROWS), RowReader(options), tokenizer, stats))
    is_whole = sum(len(row.tokens) for row in documents) < _TOKENS and next(rows, None) is None
    template = template_of(options, [stats])
    return template.ending_at_labels() if template and not is_whole else template


def _in_source_or_keys(options: DataOptions) -> Template | None:
    if options.source in ("text", "binidx") or options.tokenizer == "binidx":
        return None
    if options.source:
        try:
            with without_warnings():
                template = _in_source(options, load_tokenizer("bytes"))  # Any tokenizer shows the same text.
            return template and replace(template, reply_end_token=None)
        except UserError as error:
            cause = str(error).partition("\n")[0]
            log.warning(f"The config's data cannot be read, so its keys alone tell the template. {cause}")
    for name, group in KEY_GROUPS.items():
        is_set = group and any(getattr(options, key.name) != key.default for key in fields(group))
        if is_set and options.conversation_format in (None, name):
            return Template.of(name, options)
    return None


def _until_enough(rows: Iterable[_Row]) -> Iterator[_Row]:
    tokens = 0
    for row in rows:
        yield row
        if (tokens := tokens + len(row.tokens)) >= _TOKENS:
            return


def template_of(options: DataOptions, all_stats: list[DatasetStats]) -> Template | None:
    """Choose the chat template if there are chats, and otherwise that of the most frequent format with answers."""
    counts = _answered_rows(all_stats)
    del counts[str(options.custom_text_key)]  # Whatever its name, that column is plain text.
    if not counts:
        return None
    template = Template.of(CHAT if CHAT in counts else counts.most_common(1)[0][0], options)
    return template and _with_reply_ends(template, all_stats)


def mixed_template(parts: Iterable[tuple[Manifest | None, float]]) -> Template | None:
    """Choose a datapack's template from its entries and their weights: a chat's, and then that with the most rows."""
    known = [(manifest, weight) for manifest, weight in parts if manifest and manifest.tokenizer != "binidx"]
    entries = [(Template.from_json(each.template), each, weight) for each, weight in known if each.template]

    def form(template: Template) -> object:
        return template.style if template.format == CHAT else (template.format, template.keys)

    def rank(chosen: Template) -> tuple[bool, float]:
        alike = [(manifest, weight) for other, manifest, weight in entries if form(other) == form(chosen)]
        rows = sum(weight * _answered_rows(manifest.accounts.values())[chosen.format] for manifest, weight in alike)
        return chosen.format == CHAT, rows

    if not entries:
        return None
    template = max((template for template, _, _ in entries), key=rank)
    ending = template.turn_ending  # Chats with another turn ending say nothing about this one.
    counted = [(other, each) for other, each, _ in entries if other.format != CHAT or other.turn_ending == ending]
    template = _with_reply_ends(template, [stats for _, each in counted for stats in each.accounts.values()])
    # Nothing was counted in version 1.
    return template.ending_at_labels() if any(other.version == 1 for other, _ in counted) else template


def _with_reply_ends(template: Template, all_stats: list[DatasetStats]) -> Template:
    if template.format != CHAT:
        return template
    ends_reply, token, roles = reply_ends(sum((stats.reply_ends for stats in all_stats), Counter[str]()))
    return replace(template, separator_ends_reply=ends_reply, reply_end_token=token, next_roles=roles)


def tokenizer_settings(options: DataOptions) -> dict[str, Any]:
    """Return the arguments of `load_tokenizer` that differ from its defaults."""
    settings: dict[str, Any] = {} if options.world_add_endoftext_token else {"world_add_endoftext_token": False}
    if kept := _among(options, _SETTINGS_THAT_CHANGE_IDS):
        settings["auto_tokenizer"] = {"kwargs": kept}
    return settings


def on_this_machine(settings: dict[str, Any], options: DataOptions) -> dict[str, Any]:
    """Add to recorded `tokenizer_settings` the options that say where downloaded files are."""
    local = _among(options, _SETTINGS_OF_THE_MACHINE)
    return settings | {"auto_tokenizer": settings.get("auto_tokenizer", {}) | {"props": local}}


def _among(options: DataOptions, keys: Iterable[str]) -> dict[str, Any]:
    given = given_settings(options.autoTokenizer)
    return {key: given[key] for key in keys if key in given}


def _answered_rows(all_stats: Iterable[DatasetStats]) -> Counter[str]:
    counts = sum((stats.rows_by_format for stats in all_stats), Counter[str]())
    return Counter({name: count for name, count in counts.items() if name in KEY_GROUPS})
