"""What is needed to prompt a model as its data did, found from the data or from a config alone.

It reads the data without its notices, which are given where it is trained.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from infctx.config.data import DataOptions
from infctx.config.load import data_options, is_datapack, read_config
from infctx.console import without_warnings
from infctx.data.datapack.build import read_datapack
from infctx.data.formats.template import CHAT, KEY_GROUPS, Template
from infctx.data.formats.template_choice import on_this_machine, template_of, tokenizer_settings
from infctx.data.prepare import PreparedData
from infctx.data.sources.open import open_source
from infctx.data.stats import DatasetStats
from infctx.data.store.arrow_files import open_dataset
from infctx.data.store.dataset import Sample, Split
from infctx.data.store.manifest import Manifest, read_manifest
from infctx.data.tokenize import Tokenized, tokenized_documents
from infctx.errors import UserError
from infctx.tokenizer import Tokenizer, load_tokenizer, portable_name

log = logging.getLogger(__name__)

_ROWS, _TOKENS = 500, 200_000
_Row = TypeVar("_Row", Sample, Tokenized)

MetadataFields = dict[str, Any]
"""The fields of a `weights.metadata.TokenizerMetadata`."""


def survey_saved(options: DataOptions, data: PreparedData) -> MetadataFields:
    """Where saved data is used as it is, its manifest counts: the config may say anything."""
    manifest = data.manifest
    if manifest is None or manifest.tokenizer == "binidx":
        return _named_tokenizer(options.tokenizer, tokenizer_settings(options))
    return _from_manifest(manifest, data.train, options)


def survey_stream(options: DataOptions, tokenizer_name: str | None) -> MetadataFields:
    found = _named_tokenizer(tokenizer_name, tokenizer_settings(options))
    if found and options.source != "text":
        with suppress(UserError), without_warnings():  # Training reports a bad row when it gets there.
            tokenizer = _load(found, options)
            template = _in_source(options, tokenizer)
            found |= {"tokenizer_identity": tokenizer.identity, "template": template and template.to_json()}
    return found


def survey_config(options: DataOptions) -> MetadataFields:
    """Nothing is built or copied. Where the data is out of reach, the keys that are set tell its format."""
    with without_warnings():
        sources, folder = [options], options.data_path
        if options.datapack_config_path:
            datapack = read_datapack(read_config(options.datapack_config_path), data_options)
            sources, folder = [entry.options for entry in datapack.entries], datapack.options.data_path
        builds = options.source and not (options.skip_datapath_setup or options.datapack_config_path)
        if folder and not builds:
            manifest = read_manifest(path := Path(folder).expanduser())
            if manifest and manifest.template:
                return _from_manifest(manifest, open_dataset(path)[0], options)
    name = next((source.tokenizer for source in sources if source.tokenizer), None)
    templates = list(filter(None, map(_in_source_or_keys, sources)))
    template = max(templates, key=lambda template: template.format == CHAT, default=None)
    if template and len(sources) > 1:  # One entry cannot tell what ends the replies of the others.
        template = template.ending_at_labels()
    return _named_tokenizer(name, tokenizer_settings(sources[0])) | {"template": template and template.to_json()}


def survey_config_files(paths: list[str]) -> MetadataFields:
    """Each is a training config or a datapack file. A config may hold just the template's keys."""
    keys: dict[str, Any] = {}
    for path in paths:
        config = read_config(path)
        keys |= {"datapack_config_path": path} if is_datapack(config) else config.get("data", {})
    return survey_config(data_options(keys | {"data_path": keys.get("data_path") or "no data"}))


def _named_tokenizer(name: str | None, settings: dict[str, Any]) -> MetadataFields:
    if name is None or name == "binidx":
        return {}
    return {"tokenizer": portable_name(name), "tokenizer_settings": settings}


def _load(found: MetadataFields, options: DataOptions) -> Tokenizer:
    return load_tokenizer(found["tokenizer"], **on_this_machine(found["tokenizer_settings"], options))


def _from_manifest(manifest: Manifest, train: Split, options: DataOptions) -> MetadataFields:
    found = _named_tokenizer(manifest.tokenizer, manifest.tokenizer_settings or {})
    template = Template.from_json(manifest.template) if manifest.template else None
    if found and template and template.format == CHAT and template.version == 1:
        with suppress(UserError), without_warnings():  # Saved data can be trained where its tokenizer cannot be had.
            # In an order that spreads over the whole split, however early the survey has seen enough.
            rows = np.random.default_rng(0).choice(len(train), min(_ROWS, len(train)), replace=False)
            template = _with_reply_end(template, (train[int(row)] for row in rows), _load(found, options))
    return found | {"tokenizer_identity": manifest.tokenizer_identity, "template": template and template.to_json()}


def _in_source(options: DataOptions, tokenizer: Tokenizer) -> Template | None:
    """The template of the first rows. Unless those are all, a later reply may have paragraphs."""
    account, rows = DatasetStats(), iter(open_source(options, streaming=True))
    documents = _until_enough(tokenized_documents(islice(rows, _ROWS), tokenizer, options, account))
    is_whole = sum(len(row.tokens) for row in documents) < _TOKENS and next(rows, None) is None
    template = template_of(options, [account])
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


def _with_reply_end(template: Template, rows: Iterable[Sample], tokenizer: Tokenizer) -> Template:
    """Find out from saved rows whether a blank line ends a reply. Version 1 did not record that in the dataset."""
    ending = template.turn_ending
    if not ending:
        return template
    is_seen, end = False, "".join(tokenizer.stream([tokenizer.end_token]))
    for row in _until_enough(rows):
        cuts = [0, *(np.flatnonzero(row.mask[1:] != row.mask[:-1]) + 1).tolist(), len(row.tokens)]
        runs = [(row.mask[a], "".join(tokenizer.stream(row.tokens[a:b].tolist()))) for a, b in pairwise(cuts)]
        for (_, before), (is_trained, answer) in pairwise(runs):
            if is_trained and before.endswith(template.style.label("assistant")):
                if ending in answer.removesuffix(end).removesuffix(ending):
                    return template
                is_seen = is_seen or answer.endswith(ending)
    return replace(template, separator_ends_reply=is_seen)


def _until_enough(rows: Iterable[_Row]) -> Iterator[_Row]:
    tokens = 0
    for row in rows:
        yield row
        if (tokens := tokens + len(row.tokens)) >= _TOKENS:
            return
