"""The rows to score: a split of a prepared dataset, or rows streamed from their source. No data is ever modified."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from infctx.config.data import DataOptions
from infctx.config.load import Config, data_options
from infctx.data.datapack.config import read_datapack
from infctx.data.formats.template import Template
from infctx.data.preference import chosen_answers
from infctx.data.prepare import prepare_data
from infctx.data.sources.files import File, listed
from infctx.data.sources.splits import ALL, TRAIN, group_by_split
from infctx.data.stats import DatasetStats
from infctx.data.streaming import require_streamable_source
from infctx.data.transform import SourceRows
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError
from infctx.evaluate.options import keys_to_read
from infctx.tokenizer import Tokenizer, load_tokenizer
from infctx.weights.data_tokenizer import DataTokenizer
from infctx.weights.metadata import FLAG, ModelMetadata

log = logging.getLogger(__name__)

SPLIT_NAMES = {"test": "the validation rows", "train": "the training rows", "all": "all rows"}
_NO_VALIDATION = "The data has no validation rows. Score the others with --split train, and --rows N if they are many."


class Rows(NamedTuple):
    read: Callable[[], Iterable[Sample | Tokenized]]
    """Returns the same rows on each call."""
    split: str
    tokenizer: Tokenizer | None
    """It gives the text and the bytes of the ids."""


def open_rows(
    config: Config, path: str | None, model: ModelMetadata, scratch: Path, split: str | None, limit: int | None
) -> Rows:
    """Open the first `limit` rows of a split. A dataset that is missing or stale is built under `scratch`."""
    keys, tokenizer, options = keys_to_read(config, path, split), DataTokenizer(model, FLAG), None
    adjust_entry = partial(tokenizer.suit, in_datapack=True)
    prepare = partial(prepare_data, vocab_size=model.vocab_size, scratch=scratch, adjust_entry=adjust_entry)
    if config.datapack:
        data = prepare(read_datapack(config.datapack, config.data.skip_datapath_setup))
    else:
        if path and config.stated <= config.overridden:  # There is no config file.
            keys = _recorded_keys(keys, model) | keys
        options = data_options(keys | {"data_path": keys.get("data_path") or str(scratch / "data")})
        if options.streaming:
            require_streamable_source(options)
            return _streamed_rows(tokenizer.suit(options), model, split, limit, is_path=bool(path))
        data = prepare(options if options.datapack_config_path else tokenizer.suit(options))
    tokenizer.check(data, options)
    split = split or "test"
    if split == "test" and not data.test:
        raise UserError(_NO_VALIDATION)
    parts = {"test": [data.test], "train": [data.train], "all": [data.train, data.test]}[split]
    loaded = _text_tokenizer(tokenizer.name_for(data, options), options or config.data, model)
    if data.preference_rows:
        log.info("Only the chosen answers are scored. `infctx validate` gives the preference loss and accuracy.")
        return Rows(lambda: islice(chosen_answers(chain(*parts)), limit), split, loaded)
    return Rows(lambda: islice(chain(*parts), limit), split, loaded)


def _streamed_rows(
    options: DataOptions, model: ModelMetadata, split: str | None, limit: int | None, is_path: bool
) -> Rows:
    """`is_path` means that the user named a file or directory, which needs no validation rows."""
    with _explaining_data_keys(is_path):
        rows = SourceRows.open(options, model.vocab_size)
    options, has_test = rows.options, rows.source.test is not None
    if is_path and not split and options.source_data_dir and options.source_dataset_split == ALL:
        _warn_of_training_files(rows.source.files, options.source_data_dir, str(options.source))
    split = split or ("all" if is_path and not has_test else "test")
    if split == "test" and not has_test:
        raise UserError(_NO_VALIDATION)
    test_limit = None if is_path or split == "all" else options.streaming_validation_rows  # As in validation.
    is_first_pass = True

    def tokenized(stats: DatasetStats) -> Iterator[Tokenized]:
        with _explaining_data_keys(is_path):
            if split != "test":
                yield from rows.train(stats)
            if split != "train":
                yield from islice(rows.test(stats), test_limit)

    def read() -> Iterator[Tokenized]:
        nonlocal is_first_pass
        stats, count = DatasetStats(), 0
        for count, row in enumerate(islice(tokenized(stats), limit), 1):
            if (outside := row.tokens[(row.tokens < 0) | (row.tokens >= model.vocab_size)]).size:
                raise UserError(
                    f"The data's sample {count:,} holds the token id {outside[0]}, but the model's ids run from 0 to "
                    f"{model.vocab_size - 1}. Use the model's own tokenizer (--tokenizer), or ids that it made."
                )
            yield row
        if not count:
            raise UserError(f"Nothing is left to score: {stats.summary()}. Change the setting named, or add data.")
        if is_first_pass and (stats.has_omissions or stats.selection):
            log.warning(f"On the way to the scored rows: {stats.summary()}.")
        if is_first_pass and split == "test" and count == test_limit:
            log.info(f"Only the first {count:,} validation rows are scored (data.streaming_validation_rows).")
        is_first_pass = False

    has_ids = rows.tokenizer.name == "binidx" or (options.source == "binidx" and not options.tokenizer)
    return Rows(read, split, _text_tokenizer(None if has_ids else rows.tokenizer.name, options, model))


def _warn_of_training_files(files: list[Path], path: str, kind: str) -> None:
    """`fit` holds some files of this directory out by their names, so its loss could pass for the validation loss."""
    if len(splits := group_by_split(list(map(File.at, files)), os.path.expanduser(path), kind)) > 1:
        log.warning(
            f"All of {path!r} is scored, with the files that `fit` would train on: {listed(splits[TRAIN])}. "
            "For the held-out ones alone, add --split test."
        )


def _text_tokenizer(name: str | None, options: DataOptions, model: ModelMetadata) -> Tokenizer | None:
    """Load the tokenizer that made the data, or the model's if its name is not known."""
    try:
        if not (chosen := name or model.tokenizer_name):
            raise UserError("Name it with --tokenizer.")
        auto_tokenizer = options.autoTokenizer or model.settings_for(chosen).get("auto_tokenizer")
        tokenizer = load_tokenizer(chosen, auto_tokenizer=auto_tokenizer)
    except UserError as error:
        log.warning(f"Bits per byte is left out, since it needs the data's tokenizer. {error}")
        return None
    if not name:
        log.warning(f"Nothing says which tokenizer made the data. Its bytes are counted with the model's, {chosen!r}.")
    return tokenizer


def _recorded_keys(keys: dict[str, object], model: ModelMetadata) -> dict[str, object]:
    """Return the tokenizer settings and the template's keys that the model was trained with, where `keys` has none."""
    if keys.get("source") in (None, "binidx"):
        return {}
    settings = model.settings_for(str(keys.get("tokenizer") or model.tokenizer_name))
    trained = {"autoTokenizer" if key == "auto_tokenizer" else key: value for key, value in settings.items()}
    if model.recorded.template and keys["source"] != "text":
        trained |= Template.from_json(model.recorded.template).keys
    if used := {key: value for key, value in trained.items() if key not in keys and value != getattr(DataOptions, key)}:
        log.info(f"These data keys are as the model was trained with them: {', '.join(used)}.")
    return used


@contextmanager
def _explaining_data_keys(is_path: bool) -> Iterator[None]:
    """Add to an error how to set the data keys that it names, since a user who names a file may have no config."""
    try:
        yield
    except UserError as error:
        if not is_path:
            raise
        raise UserError(
            f"{error}\nTo set data keys, save them as YAML and add -c FILE, or give --data.KEY=VALUE."
        ) from error
