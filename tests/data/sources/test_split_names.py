"""Files that are named as test or validation data, on disk."""

import json
import zipfile
from pathlib import PurePath

import pytest

from infctx.data.sources.splits import splits_by_name
from infctx.errors import UserError
from tests.data.sources.test_binary_files import ids, write_binidx


def texts(source):
    return source and [row.cells["text"] for row in source]


@pytest.fixture
def directory(project, opened):
    """Opens a directory of these files, each of which holds its own name."""

    def open_it(names, keys=None, **parameters):
        for name in names.split():
            project.write(name, json.dumps({"text": name}))
        return opened("json", {"source_data_dir": str(project.source), **(keys or {})}, **parameters)

    return open_it


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["train.jsonl", "more.jsonl", "latest.jsonl", "contest.jsonl"], ["test.jsonl"]),
        (["train-00000-of-00002.parquet"], ["test-00000-of-00001.parquet", "validation-00000.parquet"]),
        (["train/a.jsonl", "train/unit_test_questions.jsonl"], ["test/a.jsonl", "dev.jsonl"]),
        (["train/train.jsonl"], ["train/test.jsonl"]),
        (["dev/train.jsonl"], ["dev/val.jsonl"]),
        (["my_chat_Training.CSV"], ["gsm8k-test.csv.gz", "EvalData.csv", "testset.csv", "valid2.csv"]),
        (["training_data_train.json"], ["training_data_test.json"]),
        (["train.json", "household_output.json"], ["tests.json", "held-out.json", "hold_out.json", "myHoldout.json"]),
        (["train_val.json"], ["test.json"]),
        (["训练集.json"], ["测试集.json", "验证集.json"]),
        (["wiki.train.raw.txt"], ["wiki.valid.raw.txt"]),
        (["TinyStoriesV2-GPT4-train.txt"], ["TinyStoriesV2-GPT4-valid.txt"]),
        (["gsm8k-test.jsonl", "alpaca.jsonl", "constraints.jsonl"], []),
        (["test/a.jsonl", "test/b.jsonl"], []),
        (["The Great Train Robbery.txt", "The Acid Test.txt"], []),
        (["train.py", "test_model.py", "test/conftest.py"], []),
    ],
)
def test_which_names_are_held_out(training, held_out):
    names = training + held_out
    splits = splits_by_name(list(map(PurePath, names)), "text" if names[0].endswith(".txt") else "json")
    assert [name for name, split in zip(names, splits, strict=True) if split != "train"] == held_out


@pytest.mark.parametrize(
    ("keys", "parameters", "train", "test"),
    [
        ({}, {}, ["a.json", "train.json"], ["val.json"]),
        ({}, {"data_files": "*.json"}, ["a.json", "train.json"], ["val.json"]),
        ({"source_validation_split": "test"}, {}, ["a.json", "train.json"], ["test.json"]),
        ({}, {"data_files": ["train.json", "test.json"]}, ["test.json", "train.json"], None),
        ({"source_dataset_split": "all"}, {}, ["a.json", "test.json", "train.json", "val.json"], None),
    ],
)
def test_validation_is_preferred_and_test_is_not_trained(directory, keys, parameters, train, test):
    source = directory("a.json train.json test.json val.json", keys, **parameters)
    assert (texts(source), texts(source.test)) == (train, test)


def test_a_test_file_stays_out_beside_validation_data_dir(project, directory):
    source = directory("train.json test.json own.json", {"validation_data_dir": str(project.source / "own.json")})
    assert (texts(source), texts(source.test)) == (["train.json"], ["own.json"])


def test_only_names_below_the_source_directory_count(project, opened):
    for name in ("train/a.txt", "train/b-test.txt"):
        project.write(name, name)
    assert opened("text", {"source_data_dir": str(project.source / "train")}).test is None


def test_the_members_of_an_archive(project, opened):
    with zipfile.ZipFile(project.source / "archive.zip", "w") as archive:
        archive.writestr("train.csv", "text\na\n")
        archive.writestr("test.csv", "text\nb\n")
    for location in (project.source, project.source / "archive.zip"):
        source = opened("csv", {"source_data_dir": str(location)})
        assert (texts(source), texts(source.test)) == (["a"], ["b"])


def test_binidx_pairs(project, opened):
    write_binidx(project.source / "train_text_document", [[1, 2]])
    write_binidx(project.source / "val_text_document", [[3, 4]])
    source = opened("binidx", {"source_data_dir": str(project.source)})
    assert (ids(source), ids(source.test)) == ([[1, 2]], [[3, 4]])


def test_a_pattern_that_matches_nothing_is_an_error(directory):
    with pytest.raises(UserError, match=r"matches 'b\.json'"):
        directory("a.json", data_files=["a.json", "b.json"])
