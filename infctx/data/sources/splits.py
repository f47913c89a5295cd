"""Tell a file's split from its name, and choose the training and validation splits."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from infctx.config.data import DataOptions
from infctx.data.sources.files import kind_of
from infctx.data.sources.row import Source
from infctx.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

T = TypeVar("T")

TRAIN, VALIDATION, TEST = "train", "validation", "test"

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
HELD_OUT_SPLITS = (VALIDATION, "valid", "val", "dev", "eval", TEST)  # In order of preference.


class _Name(NamedTuple):
    splits: tuple[str, ...]
    """The splits that the name mentions, in order."""
    other_words: tuple[str, ...]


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


def group_by_split(parts: Sequence[T], paths: Sequence[PurePath], kind: str) -> dict[str, list[T]]:
    """Group `parts` by the splits of their `paths`, in order of first appearance."""
    groups: dict[str, list[T]] = {}
    for part, split in zip(parts, splits_by_name(paths, kind), strict=True):
        groups.setdefault(split, []).append(part)
    return groups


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
    start: int
    stop: int | None

    def overlaps(self, other: "_Choice") -> bool:
        return self.split == other.split and self.start < (other.stop or inf) and other.start < (self.stop or inf)


def choose_splits(splits: dict[str, Source], options: DataOptions, dataset: str) -> Source:
    """Return the training split with the validation split as its `test`. Messages use the name `dataset`."""
    train = _choice("source_dataset_split", options.source_dataset_split, splits, dataset)
    test = version_1_test = None
    if options.source_validation_split:
        test = version_1_test = _choice("source_validation_split", options.source_validation_split, splits, dataset)
        if test.overlaps(train):
            raise UserError(
                f"data.source_validation_split ({options.source_validation_split!r}) has rows that "
                f"data.source_dataset_split ({options.source_dataset_split!r}) trains on. Name another, or none."
            )
    elif not options.validation_data_dir:
        others = {name: _Choice(name, 0, None) for name in HELD_OUT_SPLITS if name in splits and name != train.split}
        test, version_1_test = next(iter(others.values()), None), others.get(TEST)
    if test:
        log.info(f"Of {dataset}, the split {train.split!r} is trained on and {test.split!r} is held out.")
    if unused := [name for name in splits if name not in (train.split, test and test.split)]:
        log.warning(
            f"These splits of {dataset} are not used: {', '.join(unused)}. "
            "data.source_dataset_split and data.source_validation_split choose the splits."
        )
    source = with_test(_chosen(splits, train), _chosen(splits, test) if test else None)
    if test == version_1_test:
        return source
    old = with_test(splits[train.split], splits[version_1_test.split] if version_1_test else None)
    return replace(source, version_1_identity=old.version_1_identity or old.identity, version_1_files=old.files)


def with_test(train: Source, test: Source | None) -> Source:
    if test is None:
        return train
    # The count marks where the test files start, so that moving one across is a change.
    middle = f"|test, {len(test.files)} files: "
    version_1 = train.version_1_identity and f"{train.version_1_identity}{middle}{test.version_1_identity or ''}"
    identity = f"{train.identity}{middle}{test.identity}"
    return replace(train, files=train.files + test.files, identity=identity, test=test, version_1_identity=version_1)


def _choice(key: str, text: str, splits: dict[str, Source], dataset: str) -> _Choice:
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


def _chosen(splits: dict[str, Source], choice: _Choice) -> Source:
    whole = splits[choice.split]
    cut = None if choice.start or choice.stop else whole.cut
    return replace(whole, read=partial(islice, whole, choice.start, choice.stop), cut=cut)
