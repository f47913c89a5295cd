"""Tell a file's split from its name, and choose the training and validation splits."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf
from pathlib import PurePath
from typing import NamedTuple

from infctx.config.data import DataOptions
from infctx.data.sources.files import File, kind_of
from infctx.data.sources.row import Source, all_rows
from infctx.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

TRAIN, VALIDATION, TEST = "train", "validation", "test"
ALL = "all"  # As in load_dataset, which lets no split have this name.
HELD_OUT_SPLITS = (VALIDATION, "valid", "val", "dev", "eval", TEST)  # In order of preference.

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "训练"), TRAIN),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "eval", "evaluation", "验证"), VALIDATION),
    **dict.fromkeys(("test", "tests", "testing", "heldout", "holdout", "测试"), TEST),
}
_GENERIC_WORDS = ("data", "dataset", "set", "split", "part", "shard", "of", "")
_SPLIT_WORD = re.compile(f"({'|'.join(_SPLIT_OF_WORD)})(?:{'|'.join(_GENERIC_WORDS)})")
# A word ends at a non-letter, or at a capital as in myTestData. Chinese words have no boundaries.
_WORD = re.compile("[A-Z]?[a-zß-ÿ]+|[A-Z]+(?![a-z])|训练|验证|测试")
_CHOICE = re.compile(r"([\w.-]+)(?:\[(\d*):(\d*)\])?")


class _Name(NamedTuple):
    splits: tuple[str, ...]
    """The splits that the name mentions, in order."""
    other_words: tuple[str, ...]


def group_by_split(files: list[File], root: str, kind: str, most_archives: float = inf) -> dict[str, list[File]]:
    """Group the files, and the members of zip archives, by the splits in their names below `root`."""
    archives = {file.name for file in files if file.name.lower().endswith(".zip")}
    opened = archives if len(archives) <= most_archives else ()
    parts = [part for file in files for part in (file.members(kind) if file.name in opened else [file])]
    paths = [PurePath(os.path.relpath(part.name, root), part.member or "") for part in parts]
    groups: dict[str, list[File]] = {}
    for part, split in zip(parts, splits_by_name(paths, kind), strict=True):
        groups.setdefault(split, []).append(part)
    return {TRAIN: files} if list(groups) == [TRAIN] else groups


def splits_by_name(paths: Sequence[PurePath], kind: str) -> list[str]:
    """Return the split of each path, such as train.jsonl, test-00000-of-00002.parquet or dev/a.txt.

    All are training data unless one is named as such and another as held out.
    """
    by_file = [_parse(path.name.rsplit(".", 1)[0] if kind_of(path) else "") for path in paths]
    by_directory = [
        next((name for name in map(_parse, path.parent.parts) if name.splits), own) if kind_of(path) else own
        for path, own in zip(paths, by_file, strict=True)
    ]
    for names in (by_directory, by_file):
        if set(splits := _splits(names, has_titles=kind == "text")) != {TRAIN}:
            return splits
    return [TRAIN] * len(paths)


def names_held_out_data(name: str) -> bool:
    return bool(set(_parse(name).splits) - {TRAIN})


def _splits(names: list[_Name], has_titles: bool) -> list[str]:
    # The last word decides, as in training_data_test. But train_val is training data if nothing else is.
    training = {name for name in names if name.splits[-1:] == (TRAIN,)} or {
        name for name in names if TRAIN in name.splits
    }
    stems = {name.other_words for name in training}
    has_plain_name = any(len(stem) < 2 for stem in stems)

    def is_held_out(name: _Name) -> bool:
        if not training or not name.splits or name in training:
            return False
        # "The Great Train Robbery.txt" does not make test data of "The Acid Test.txt".
        return not has_titles or has_plain_name or len(name.other_words) < 2 or name.other_words in stems

    return [name.splits[-1] if is_held_out(name) else TRAIN for name in names]


def _parse(name: str) -> _Name:
    words = map(str.lower, _WORD.findall(re.sub(r"([Hh][eo]ld)[-_ ]?[Oo]ut", r"\1out", name)))
    matches = [(word, _SPLIT_WORD.fullmatch(word)) for word in words]
    return _Name(
        tuple(_SPLIT_OF_WORD[match[1]] for _, match in matches if match),
        tuple(word for word, match in matches if not match and word not in _GENERIC_WORDS),
    )


class _Choice(NamedTuple):
    split: str
    start: int = 0
    stop: int | None = None

    def overlaps(self, other: "_Choice") -> bool:
        return self.split == other.split and self.start < (other.stop or inf) and other.start < (self.stop or inf)

    def of(self, splits: dict[str, Source]) -> Source:
        whole = splits[self.split]
        if self.start or self.stop:
            return replace(whole, read=partial(islice, whole, self.start, self.stop), cut=None)
        return whole


def choose_splits(splits: dict[str, Source], own_test: Source | None, options: DataOptions, dataset: str) -> Source:
    """Return the training split, with `own_test` or the validation split as its `test`. `dataset` is for messages."""
    if options.source_dataset_split == ALL and ALL not in splits:
        splits = {ALL: _joined(list(splits.values()))}
    train, test = _choice("source_dataset_split", options, splits, dataset), None
    if options.source_validation_split:
        test = _choice("source_validation_split", options, splits, dataset)
        if test.overlaps(train):
            raise UserError(
                f"data.source_validation_split ({options.source_validation_split!r}) has rows that "
                f"data.source_dataset_split ({options.source_dataset_split!r}) trains on. Name another, or none."
            )
    elif not own_test:
        test = next((_Choice(name) for name in HELD_OUT_SPLITS if name in splits and name != train.split), None)
    if test:
        log.info(f"Of {dataset}, the split {train.split!r} is trained on and {test.split!r} is held out.")
    if unused := [name for name in splits if name not in (train.split, test and test.split)]:
        log.warning(
            f"These splits of {dataset} are not used: {', '.join(unused)}. "
            "data.source_dataset_split and data.source_validation_split choose the splits."
        )
    held_out = old_held_out = test.of(splits) if test else own_test
    if not (own_test or options.source_validation_split):  # Version 1 chose no split but this one.
        old_held_out = splits.get(TEST) if train.split != TEST else None
    old = _with_test(_in_version_1(splits[train.split]), old_held_out and _in_version_1(old_held_out))
    return replace(_with_test(train.of(splits), held_out), version_1_identity=old.identity, version_1_files=old.files)


def _choice(key: str, options: DataOptions, splits: dict[str, Source], dataset: str) -> _Choice:
    text = getattr(options, key)
    match = _CHOICE.fullmatch(str(text).replace(" ", ""))
    if not match:
        raise UserError(
            f"data.{key} is {text!r}. It must name one split, with row numbers if wanted, as in train[:1000]. "
            "For a fraction of the rows, use data.dataset_offset and data.dataset_length."
        )
    name, start, stop = match.groups()
    if name not in splits:
        raise UserError(
            f"data.{key} is {text!r}, but the splits of {dataset} are {list(splits)}."
            f"{did_you_mean(name, splits)} Set data.{key} to one of them."
        )
    if stop and int(stop) <= int(start or 0):
        raise UserError(f"data.{key} is {text!r}, which is no rows. The second number must be the larger.")
    return _Choice(name, int(start or 0), int(stop) if stop else None)


def _joined(parts: list[Source]) -> Source:
    files, identity = [file for part in parts for file in part.files], "|".join(part.identity for part in parts)
    return Source(files, partial(all_rows, [part.read for part in parts]), identity, is_text=parts[0].is_text)


def _with_test(train: Source, test: Source | None) -> Source:
    if test is None:
        return train
    # The count marks where the test files start, so that moving one across is a change.
    identity = f"{train.identity}|test, {len(test.files)} files: {test.identity}"
    return replace(train, files=train.files + test.files, identity=identity, test=test)


def _in_version_1(source: Source) -> Source:
    return replace(source, identity=source.version_1_identity or source.identity)
