"""Which split a file belongs to, by its name: train.jsonl, test-00000-of-00002.parquet, dev/a.txt."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from infctx.data.sources.files import kind_of

TRAIN, VALIDATION, TEST = "train", "validation", "test"

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "训练"), TRAIN),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "eval", "evaluation", "验证"), VALIDATION),
    **dict.fromkeys(("test", "tests", "testing", "heldout", "holdout", "测试"), TEST),
}
_FILLERS = ("data", "dataset", "set", "split", "part", "shard", "of", "")
_SPLIT_WORD = re.compile(f"({'|'.join(_SPLIT_OF_WORD)})(?:{'|'.join(_FILLERS)})")
# Words end at anything but a letter, and at a capital as in myTestData. Chinese has no such ends.
_WORD = re.compile("[A-Z]?[a-zß-ÿ]+|[A-Z]+(?![a-z])|训练|验证|测试")


class _Name(NamedTuple):
    splits: tuple[str, ...]
    """The splits that the name mentions, in order."""
    other_words: tuple[str, ...]


def splits_by_name(paths: Sequence[PurePath], kind: str) -> list[str]:
    """The split of each path. All are training data unless one is named as such and another as held out."""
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
        tuple(word for word, match in matches if not match and word not in _FILLERS),
    )
