"""The rows to score: a split of a prepared dataset, or rows streamed from their source. No data is ever modified."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from infctx.config.data import DataOptions
from infctx.config.load import data_options
from infctx.data.datapack.config import read_datapack
from infctx.data.formats.template import Template
from infctx.data.preference import chosen_answers
from infctx.data.prepare import prepare_data
from infctx.data.stats import DatasetStats
from infctx.data.streaming import require_streamable_source
from infctx.data.transform import SourceRows
from infctx.data.types import Sample, Tokenized
from infctx.errors import UserError
from infctx.evaluate.options import EvaluationConfig
from infctx.weights.data_tokenizer import DataTokenizer
from infctx.weights.metadata import FLAG, ModelMetadata

log = logging.getLogger(__name__)

_NO_TEST_ROWS = "The data has no test rows. Score the others with --split train, and --rows N if they are many."


@dataclass(frozen=True)
class Rows:
    read: Callable[[], Iterable[Sample | Tokenized]]
    """Returns the same rows on each call."""
    split: str
    """test, train or all."""
    tokenizer: str | None
    """The name of the tokenizer that made the ids, if known."""
    auto_tokenizer: dict[str, Any] | None


def open_rows(
    config: EvaluationConfig, model: ModelMetadata, scratch: Path, split: str | None, limit: int | None
) -> Rows:
    """Open the first `limit` rows of a split. A dataset that is missing or stale is built under `scratch`."""
    tokenizer, options = DataTokenizer(model, FLAG), None
    adjust_entry = partial(tokenizer.suit, in_datapack=True)
    prepare = partial(prepare_data, vocab_size=model.vocab_size, scratch=scratch, adjust_entry=adjust_entry)
    if config.datapack:
        data = prepare(read_datapack(config.datapack, config.data.get("skip_datapath_setup", False)))
    else:
        keys = _with_recorded_keys(config.data, model) if config.path and not config.has_config else config.data
        options = data_options(keys | {"data_path": keys.get("data_path") or str(scratch / "data")})
        if options.streaming:
            require_streamable_source(options)
            return _streamed_rows(tokenizer.suit(options), model.vocab_size, split, limit, is_path=bool(config.path))
        data = prepare(options if options.datapack_config_path else tokenizer.suit(options))
    tokenizer.check(data, options)
    split = split or "test"
    if split == "test" and not data.test:
        raise UserError(_NO_TEST_ROWS)
    parts = {"test": [data.test], "train": [data.train], "all": [data.train, data.test]}[split]
    name, settings = tokenizer.name_for(data, options), config.data.get("autoTokenizer")
    if data.preference_rows:
        log.info("Only the chosen answers are scored. `infctx validate` gives the preference loss and accuracy.")
        return Rows(lambda: islice(chosen_answers(chain(*parts)), limit), split, name, settings)
    return Rows(lambda: islice(chain(*parts), limit), split, name, settings)


def _streamed_rows(options: DataOptions, vocab_size: int, split: str | None, limit: int | None, is_path: bool) -> Rows:
    """`is_path` means that the user named a file or directory, which needs no test rows."""
    with _explaining_data_keys(is_path):
        rows = SourceRows.open(options, vocab_size)
    options, has_test = rows.options, rows.source.test is not None
    split = split or ("all" if is_path and not has_test else "test")
    if split == "test" and not has_test:
        raise UserError(_NO_TEST_ROWS)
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
            _check_ids(row, count, vocab_size)
            yield row
        if not count:
            raise UserError(f"Nothing is left to score: {stats.summary()}. Change the setting named, or add data.")
        if is_first_pass and (stats.has_omissions or stats.selection):
            log.warning(f"On the way to the scored rows: {stats.summary()}.")
        if is_first_pass and split == "test" and count == test_limit:
            log.info(f"Only the first {count:,} test rows are scored (data.streaming_validation_rows).")
        is_first_pass = False

    has_ids = rows.tokenizer.name == "binidx" or (options.source == "binidx" and not options.tokenizer)
    return Rows(read, split, None if has_ids else rows.tokenizer.name, options.autoTokenizer)


def _with_recorded_keys(keys: dict[str, Any], model: ModelMetadata) -> dict[str, Any]:
    """Fill in the tokenizer settings and the template that the model was trained with, where `keys` has none."""
    if keys.get("source") in (None, "binidx"):
        return keys
    settings = model.settings_for(keys.get("tokenizer") or model.tokenizer_name or "")
    trained = {"autoTokenizer" if key == "auto_tokenizer" else key: value for key, value in settings.items()}
    if model.recorded.template and keys["source"] != "text":
        known = {field.name for field in fields(DataOptions)}
        template = Template.from_json(model.recorded.template).keys
        trained |= {key: value for key, value in template.items() if key in known}
    if used := [key for key, value in trained.items() if key not in keys and value != getattr(DataOptions, key)]:
        log.info(f"These data keys are as the model was trained with them: {', '.join(used)}.")
    return {key: trained[key] for key in used} | keys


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


def _check_ids(row: Tokenized, number: int, vocab_size: int) -> None:
    for token in (row.tokens.min(), row.tokens.max()):
        if not 0 <= token < vocab_size:
            raise UserError(
                f"The data's sample {number:,} holds the token id {token}, but the model's ids run from 0 to "
                f"{vocab_size - 1}. Use the model's own tokenizer (--tokenizer), or ids that it made."
            )
