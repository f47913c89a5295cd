import json
import pickle

import datasets
import pytest

from infctx.errors import UserError

CARD = """---
configs:
- config_name: first
  data_files: one.tsv
  sep: "\\t"
- config_name: second
  data_files: two.tsv
  sep: "\\t"
---
"""


def texts(source):
    return [row.cells["text"] for row in source]


@pytest.fixture
def repository(project, opened):
    def open_it(streaming=False, keys=None, **parameters):
        keys = {"cache_dir": str(project.root / "cache"), **(keys or {})}
        return opened(project.source, keys, streaming, **parameters)

    return open_it


@pytest.fixture
def saved(tmp_path):
    splits = {"train": ["a", "b", "c"], "validation": ["v"], "test": ["t"]}
    data = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()})
    data.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "validation": 1, "test": 1})
    return tmp_path / "saved"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_repository_keeps_its_cells_and_its_test_split(project, repository, caplog, streaming):
    files = [project.write("train.csv", "text\n007\nNA\n1.50\n"), project.write("test.csv", "text\n1e3\n")]
    source = pickle.loads(pickle.dumps(repository(streaming)))
    assert texts(source) == texts(source) == ["007", "NA", "1.50"]
    assert texts(source.test) == ["1e3"]
    assert source.files == files
    project.write("more.csv", "text\nx\n")
    with pytest.raises(UserError, match=r"none of its splits.*: more\.csv"):
        repository(streaming)


@pytest.mark.parametrize("name", ["data[1]", "a*b", "x::y"])
def test_a_path_is_a_name(project, opened, name):
    for file in (f"{name}/{name}/{name}.jsonl", "data1/data1/a.jsonl", "ab/ab/a.jsonl", f"{name}/ab/a.jsonl"):
        project.write(file, json.dumps({"text": file}))
    expected, root = [f"{name}/{name}/{name}.jsonl"], project.source / name
    assert texts(opened(root, {"source_data_dir": name})) == expected
    assert texts(opened(root / name)) == expected
    assert texts(opened("json", {"source_data_dir": str(root / name)})) == expected
    assert texts(opened(root / name, streaming=True, encoding_errors="strict")) == expected


def test_a_subdirectory_of_a_repository(project, repository):
    project.write("en/a.jsonl", '{"text": 1.50}\n{"prompt": "p", "completion": "c"}')
    project.write("fr/a.jsonl", '{"text": "non"}')
    source = repository(keys={"source_data_dir": "en"})
    assert [row.cells for row in source] == [{"text": "1.50"}, {"prompt": "p", "completion": "c"}]
    assert source.test is None


def test_a_subset_by_name(project, repository):
    project.write("README.md", CARD)
    project.write("one.tsv", "id\ttext\n1\t01\n")
    project.write("two.tsv", "id\ttext\n2\t02\n")
    assert texts(repository(name="second")) == ["02"]
    with pytest.raises(UserError, match=r"cannot be loaded.*'first', 'second'"):
        repository()


@pytest.mark.parametrize("streaming", [False, True])
def test_settings_that_only_the_library_knows(project, repository, caplog, streaming):
    project.write("train.csv", "text,n\n#note\na,1\n")
    assert [row.cells for row in repository(streaming, comment="#")] == [{"text": "a", "n": "1"}]
    assert "may retype cells" in caplog.text
    assert bool(list((project.root / "cache").rglob("*.arrow"))) != streaming


def test_a_repository_with_only_a_test_split(project, repository):
    project.write("test.txt", "a\nb\n")
    with pytest.raises(UserError, match=r"source_dataset_split is 'train', but the splits .* are \['test'\]"):
        repository()
    source = repository(keys={"source_dataset_split": "test"})
    assert (texts(source), source.test) == (["a\nb\n"], None)


def test_failures_are_short(repository):
    with pytest.raises(UserError, match="cannot be loaded as a Hugging Face dataset") as caught:
        repository()
    assert len(str(caught.value).splitlines()) == 2
    with pytest.raises(UserError, match=r"set data\.source_dataset_split instead"):
        repository(split="train")


@pytest.mark.parametrize(
    ("keys", "train", "test"),
    [
        ({}, "abc", "v"),
        ({"source_validation_split": "test"}, "abc", "t"),
        ({"source_dataset_split": "train[1:]", "source_validation_split": "train[:1]"}, "bc", "a"),
    ],
)
def test_splits_of_a_saved_dataset(saved, opened, caplog, keys, train, test):
    source = opened(saved, keys)
    assert (texts(source), texts(source.test)) == (list(train), list(test))
    assert "are not used" in caplog.text


def test_all_joins_the_splits(saved, opened, caplog):
    source = opened(saved, {"source_dataset_split": "all"})
    assert (texts(source), source.test) == (list("abcvt"), None)
    assert "are not used" not in caplog.text


def test_a_saved_dataset_validates_on_other_data(saved, opened, project):
    for location, expected in ((project.write_texts("x"), ["x"]), (saved / "validation", ["v"])):
        assert texts(opened(saved, {"validation_data_dir": str(location)}).test) == expected


def test_a_saved_dataset_of_tokens(tmp_path, opened):
    columns = {"input_ids": [[5, 6]], "token_type_ids": [[0, 0]], "attention_mask": [[0, 1]]}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "single")
    [row] = opened(tmp_path / "single")
    assert [row.cells[name].tolist() for name in ("input_ids", "attention_mask")] == [[5, 6], [0, 1]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"source_validation_split": "train"}, "has rows that data.source_dataset_split"),
        ({"source_validation_split": "validaton"}, "Did you mean 'validation'"),
        ({"source_dataset_split": "train[:10%]"}, "dataset_length"),
        ({"source_dataset_split": "train[2:2]"}, "no rows"),
    ],
)
def test_mistaken_splits(saved, opened, keys, message):
    with pytest.raises(UserError, match=message):
        opened(saved, keys)


def test_a_source_is_not_built_over(saved, opened):
    with pytest.raises(UserError, match="the same directory"):
        opened(saved, {"data_path": str(saved)})
