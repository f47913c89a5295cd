"""Choosing the training and validation rows among a data set's named splits."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf
from typing import NamedTuple

from infctx.data.readers import Row, Source
from infctx.errors import UserError, did_you_mean
from infctx.options.data import DataOptions

log = logging.getLogger(__name__)

_CHOICE = re.compile(r"([\w.-]+)(?:\[(\d*):(\d*)\])?")


class _Choice(NamedTuple):
    split: str
    start: int
    stop: int | None

    def overlaps(self, other: "_Choice") -> bool:
        return self.split == other.split and self.start < (other.stop or inf) and other.start < (self.stop or inf)


def choose_splits(splits: dict[str, Source], options: DataOptions) -> Source:
    train = _choice("source_dataset_split", options.source_dataset_split, splits, options)
    test = None
    if options.source_validation_split:
        test = _choice("source_validation_split", options.source_validation_split, splits, options)
        if test.overlaps(train):
            raise UserError(
                f"data.source_validation_split ({options.source_validation_split!r}) has rows that "
                f"data.source_dataset_split ({options.source_dataset_split!r}) trains on. Name another, or none."
            )
    elif "test" in splits and train.split != "test" and not options.validation_data_dir:
        test = _Choice("test", 0, None)
    if test:
        log.info(f"Of {options.source}, the split {train.split!r} is trained on and {test.split!r} is held out.")
    if unused := [name for name in splits if name not in (train.split, test and test.split)]:
        log.warning(
            f"These splits of {options.source} are not used: {', '.join(unused)}. "
            "data.source_dataset_split and data.source_validation_split choose the splits."
        )
    return with_test(_chosen(splits, train), _chosen(splits, test) if test else None)


def with_test(train: Source, test: Source | None) -> Source:
    if test is None:
        return train
    # The count marks where the test files start, so that moving one across is a change.
    identity = f"{train.identity}|test, {len(test.files)} files: {test.identity}"
    return Source(train.files + test.files, train.read, identity, test)


def _choice(key: str, text: str, splits: dict[str, Source], options: DataOptions) -> _Choice:
    match = _CHOICE.fullmatch(str(text).replace(" ", ""))
    if not match:
        raise UserError(
            f"data.{key} is {text!r}. It must name one split, with row numbers if wanted, as in train[:1000]. "
            "For a fraction of the rows, use data.dataset_offset and data.dataset_length."
        )
    name, start, stop = match.groups()
    if name not in splits:
        raise UserError(
            f"data.{key} is {text!r}, but the splits of {options.source} are {list(splits)}."
            f"{did_you_mean(name, splits)} Set data.{key} to one of them."
        )
    if stop and int(stop) <= int(start or 0):
        raise UserError(f"data.{key} is {text!r}, which is no rows. The second number must be the larger.")
    return _Choice(name, int(start or 0), int(stop) if stop else None)


def _chosen(splits: dict[str, Source], choice: _Choice) -> Source:
    whole = splits[choice.split]
    return replace(whole, read=partial(_between, whole, choice.start, choice.stop))


def _between(rows: Source, start: int, stop: int | None) -> Iterator[Row]:
    return islice(rows, start, stop)
