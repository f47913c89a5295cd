"""No content is both trained and validated on. Rows are compared here as text."""

import json
import random
import re
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from datasets import Dataset, DatasetDict

from infctx.config.data import DataOptions
from infctx.data.datapack.config import read_datapack
from infctx.data.holdout import COPIES
from infctx.data.overlap import WINDOW, copied_passages
from infctx.data.prepare import prepare_data
from infctx.data.streaming import StreamedData
from infctx.errors import UserError

CHUNKS = {"text_rechunk_force": True, "text_rechunk_size": 64}
PACKS = {"packing_enable": True, "packing_chunksize": 200}
SHAPES = {"rows": {}, "chunks": CHUNKS, "packs": PACKS, "run-on packs": PACKS | {"packing_reset_state": False}}


def prose(size, seed=0):
    return "".join(random.Random(seed).choices("abcdefghij ", k=size))


def documents(numbers):
    """A packed row hides each document's first byte, so the number comes after it."""
    return [f" <{number}>{prose(10 + number % 30, number)}" for number in numbers]


def numbers_in(rows):
    return Counter(map(int, re.findall(r"<(\d+)>", "".join(rows))))


def sides(project, data):
    return project.show(data.train), project.show(data.test)


def write(project, name, texts):
    file = project.root / name
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(file)


def dropped(data):
    return sum((account.dropped for account in data.stats.values()), Counter())


def write_epochs(project, epochs):
    """As RWKV-LM's make_data.py does: all documents once for each epoch, in a new order."""
    rng = random.Random(epochs)
    project.write_texts(*documents(number for _ in range(epochs) for number in rng.sample(range(60), 60)))


@pytest.mark.parametrize(("shape", "shuffle"), [*((shape, False) for shape in SHAPES), ("rows", True), ("packs", True)])
@pytest.mark.parametrize("epochs", [3, 40])
def test_every_copy_of_a_held_out_document_stays_out_of_training(project, epochs, shape, shuffle):
    write_epochs(project, epochs)
    data = project.prepare(**SHAPES[shape], test_split=0.1, test_split_shuffle=shuffle)
    train, test = map(numbers_in, sides(project, data))
    assert (5 <= len(test) <= 12, set(test.values())) == (True, {1})
    assert train == dict.fromkeys(set(range(60)) - set(test), epochs)
    assert dropped(data) == {COPIES: (epochs - 1) * len(test)}


def test_shuffling_holds_out_other_documents_of_rechunked_data(project):
    write_epochs(project, 3)
    last = project.show(project.prepare(**CHUNKS, test_split=0.1).test)
    train, test = sides(project, project.prepare(**CHUNKS, test_split=0.1, test_split_shuffle=True))
    assert Counter() != numbers_in(test) != numbers_in(last)
    assert not any(f"<{number}>" in row for number in numbers_in(test) for row in train)


def test_rows_of_token_ids_are_copies_whatever_their_masks(project):
    masks = ([1, 1, 1], [0, 0, 1])
    project.write_rows(*({"input_ids": [97, 98, last], "attention_mask": mask} for mask in masks for last in b"cd"))
    assert sides(project, project.prepare()) == (["abc", "__c"], ["__d"])


@pytest.mark.parametrize(
    ("texts", "keys", "train", "test"),
    [
        (["a"] * 300, {}, ["a$"] * 300, []),
        (["a", "b", "c"] * 100, {}, ["a$", "b$"] * 100, ["c$"]),
        (["a", "b", "c", "d"] * 10, {"test_split": 20}, ["a$", "b$"] * 10, ["c$", "d$"]),
        (["a"] * 4, {"test_split": 2}, ["a$"] * 4, []),
        (["a"] * 64, CHUNKS, ["a$" * 32] * 2, []),
        (["abc", "def"] * 32, CHUNKS, ["abc$" * 16] * 2, ["def$"]),
    ],
)
def test_a_file_of_nothing_but_copies_still_trains(project, caplog, texts, keys, train, test):
    project.write_texts(*texts)
    assert sides(project, project.prepare(**keys)) == (train, test)
    assert ("There is no validation" in caplog.text) == (not test)


def test_of_a_long_text_with_copies_only_the_end_is_held_out(project):
    text = prose(2000)
    for name in "abc":
        project.write(f"{name}.txt", text)
    train, test = sides(project, project.prepare(source="text", text_rechunk_size=64, test_split=2))
    assert "".join(test) == text[-127:] + "$"
    assert "".join(train) == text[:-127] * 3
    assert [len(row) for row in train] == ([64] * 29 + [17]) * 3, "no chunk runs on across a cut"


def test_the_end_token_separates_documents_within_a_text_file(project):
    project.write("a.txt", "<|endoftext|>".join(documents([*range(40)] * 3)))
    data = project.prepare(source="text", tokenizer="world", text_rechunk_size=64)
    train, test = (
        {tuple(part[part != 0]) for part in np.split(tokens, np.flatnonzero(tokens == 0))} - {()}
        for tokens in (np.concatenate([row.tokens for row in split]) for split in (data.train, data.test))
    )
    assert (bool(test), len(train) + len(test), len(train | test)) == (True, 40, 40)


def test_a_stock_phrase_stays_in_the_training_text(project):
    project.write_texts(*(text for document in documents(range(50)) for text in ("HAMLET:", document)))
    train, test = map("".join, sides(project, project.prepare(**CHUNKS, test_split=2)))
    assert (train.count("HAMLET:"), test.count("HAMLET:"), "<49>" in test) == (50, 0, True)


@pytest.mark.parametrize("shape", SHAPES)
def test_overlap_leaves_the_users_validation_data(project, shape):
    project.write_texts(*documents(range(30)))
    keys = SHAPES[shape] | {"validation_data_dir": write(project, "other.jsonl", documents([3, 30, 17, 31]))}
    data = project.prepare(**keys)
    assert [set(numbers_in(side)) for side in sides(project, data)] == [set(range(30)), {30, 31}]
    assert dropped(data).total() == 2

    write(project, "other.jsonl", documents([17, 3]))
    with pytest.raises(UserError, match=r"(?s)All of the validation data is also training data.*remove that key"):
        project.prepare(**keys)
    assert len(project.prepare(**SHAPES[shape]).test) == 1


def test_an_excerpt_of_the_training_text_is_no_validation_data(project):
    project.write("a.txt", prose(5000))
    (project.root / "other.txt").write_text(prose(5000)[1001:1201] + prose(199, seed=1))
    data = project.prepare(source="text", text_rechunk_size=100, validation_data_dir=str(project.root / "other.txt"))
    assert "".join(project.show(data.test)) == prose(199, seed=1) + "$"


def test_passages_are_found_wherever_a_plain_search_finds_them():
    rng = np.random.default_rng(0)
    text = rng.integers(0, 65536, 140_000).astype(np.int32)
    starts = [0, 65_530, len(text) - WINDOW * 3, *rng.integers(0, 130_000, 20)]
    passages = [text[start : start + WINDOW * 3].copy() for start in starts]
    for passage in passages[3::2]:
        passage[rng.integers(len(passage))] += 1
    expected = [passage.tobytes() in text.tobytes() for passage in passages]
    assert copied_passages(passages, [text]).tolist() == expected
    assert 0 < sum(expected) < len(expected)


def mixed(project, *entries):
    default = {"data_path": str(project.root / "parts"), "tokenizer": "bytes", "source": "json"}
    config = {"datapack": {"data_path": str(project.data_path), "mixing_mode": "concat"}, "default": default}
    return prepare_data(read_datapack(config | {"dataset": list(entries)}))


@pytest.mark.parametrize("second", SHAPES)
@pytest.mark.parametrize("first", ["rows", "chunks"])
def test_no_entry_of_a_datapack_trains_on_what_another_holds_out(project, first, second):
    entries = [
        {"source_data_dir": write(project, name, documents(numbers)), "test_split": 3, **SHAPES[shape]}
        for name, numbers, shape in [("a.jsonl", range(40), first), ("b.jsonl", range(39, -1, -1), second)]
    ]
    data = mixed(project, *entries)
    train, test = ("".join(side) for side in sides(project, data))
    held_out = [text for text in documents(range(40)) if text[1:] in test]
    assert {0, 39} <= numbers_in([test]).keys()
    assert not any(text[1:] in train for text in held_out)
    assert all(numbers_in([train])[number] == 2 for number in range(15, 30))
    assert dropped(data) == dropped(mixed(project, *entries)) != {}, "the count outlasts the build"


def test_overlap_with_another_entry_leaves_an_entrys_own_validation_data(project):
    first = {"source_data_dir": write(project, "a.jsonl", documents(range(5)))}
    second = {"source_data_dir": write(project, "b.jsonl", documents(range(5, 9)))}
    second["validation_data_dir"] = write(project, "c.jsonl", documents([1, 9]))
    train, test = map(numbers_in, sides(project, mixed(project, first, second)))
    assert (set(train), set(test)) == ({0, 1, 2, 3, 5, 6, 7, 8}, {4, 9})
    write(project, "c.jsonl", documents([1]))
    with pytest.raises(UserError, match="entry 1: All 1 of its validation rows are trained on by another entry"):
        mixed(project, first, second)


def test_the_end_of_a_long_text_is_no_validation_data_if_another_entry_trains_on_it(project):
    first = {"source_data_dir": write(project, "a.jsonl", [prose(999)]), **CHUNKS, "test_split": 2}
    second = {"source_data_dir": write(project, "b.jsonl", [prose(999)[7:] + prose(400, seed=1)]), **CHUNKS}
    (row,) = project.show(mixed(project, first, second).test)
    assert row[:-1] in prose(400, seed=1)


@pytest.mark.parametrize("shape", ["rows", "chunks"])
def test_a_stream_skips_copies_of_its_validation_data(project, caplog, shape):
    def stream(validation):
        keys = {"validation_data_dir": write(project, "other.jsonl", documents(validation)), "streaming": True}
        return StreamedData(DataOptions(**project.keys(**SHAPES[shape], **keys)), 256)

    project.write_texts(*documents([*range(30), 3]))
    data = stream([3, 30, 17])
    assert set(numbers_in(project.show(islice(data.samples(None, skip=0), 60)))) == set(range(30)) - {3, 17}
    assert set(numbers_in(project.show(data.test))) == {3, 30, 17}
    assert f"dropped 3 {COPIES}" in caplog.text
    with pytest.raises(UserError, match=r"Nothing is left to train on.*data.validation_data_dir"):
        next(stream(range(30)).samples(None, skip=0))


def test_a_stream_skips_the_chunks_of_an_excerpt(project):
    project.write("a.txt", prose(1000))
    (project.root / "other.txt").write_text(prose(1000)[290:610])
    keys = {"source": "text", "text_rechunk_size": 100, "validation_data_dir": str(project.root / "other.txt")}
    samples = StreamedData(DataOptions(**project.keys(**keys, streaming=True)), 256).samples(None, skip=0)
    assert "".join(project.show(islice(samples, 7))) == prose(1000)[:300] + prose(1000)[600:]


def save_foreign(project, **splits):
    def dataset(texts):
        rows = [list(text.encode()) for text in texts]
        return Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})

    DatasetDict({name: dataset(texts) for name, texts in splits.items()}).save_to_disk(project.data_path)


def test_overlap_leaves_the_test_rows_that_another_program_saved(project, caplog):
    almost = "X" + prose(40)[1:]
    save_foreign(project, train=["ab", "", prose(40)], test=["x", prose(40), almost, "cd", "ab"])
    data = project.prepare(source=None)
    assert (project.show(data.test), data.test.tokens, data.test.targets) == ([almost, "cd"], 42, 40)
    assert "Left out 2 of the 4 rows in the test split" in caplog.text
    theirs = project.data_path.rename(project.root / "theirs")
    assert project.show(mixed(project, {"data_path": str(theirs)}).test) == [almost, "cd"]
