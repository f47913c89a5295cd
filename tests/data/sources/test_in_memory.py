import datetime
import json
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pytest

from infctx.data.in_memory import source_keys
from infctx.errors import UserError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("infctx.data.in_memory.cache_directory", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "rows"


@pytest.fixture
def source(opened):
    def open_it(*rows):
        keys = source_keys(*rows)
        return opened(keys.pop("source"), keys)

    return open_it


def cells(source):
    return source and [row.cells for row in source]


def dataset(*texts):
    return datasets.Dataset.from_dict({"text": texts})


def test_rows_are_read_as_from_a_json_file(source, read):
    rows = [
        {"text": "007", "n": 7, "x": 1.5, "flag": True, "none": None, "nan": float("nan"), "inf": float("inf")},
        {"text": "a\r\nb\0\u2028\ufeff好", "turns": [{"content": 1e-9}], "big": 10**30},
    ]
    given, from_file = cells(source(iter(rows))), read("json", json.dumps(rows))
    assert given == from_file
    assert list(map(type, given[0].values())) == list(map(type, from_file[0].values()))


def test_numpy_values_decimals_and_dates(source):
    row = {"a": np.float32(0.1), "b": np.arange(2), "c": Decimal("1.50"), "d": datetime.date(2024, 5, 3), "e": np.True_}
    assert cells(source([row])) == [{"a": "0.1", "b": ["0", "1"], "c": "1.50", "d": "2024-05-03", "e": True}]


def test_a_dataset_gives_the_same_file_as_its_rows():
    rows = [{"text": "a", "call": {"x": 7}, "input_ids": [1, 2]}, {"text": "b", "call": {"y": "z"}, "input_ids": [3]}]
    padded = [row | {"call": {"x": None, "y": None} | row["call"]} for row in rows]
    data = datasets.Dataset.from_list(padded)
    assert source_keys(data) == source_keys(data.with_format("numpy")) == source_keys(rows)
    assert source_keys(data.select([1, 0])) == source_keys(rows[::-1]) != source_keys(rows)


def test_a_transform_of_the_dataset_is_applied(source):
    shouting = dataset("a").with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert cells(source(shouting)) == [{"text": "A"}]


def test_the_splits_of_a_dataset_dict(source, caplog):
    data = datasets.DatasetDict(test=dataset("t"), train=dataset("a"), validation=dataset("v"))
    assert (cells(source(data)), cells(source(data).test)) == ([{"text": "a"}], [{"text": "v"}])
    assert "not used: test." in caplog.text
    assert cells(source(data, [{"text": "own"}]).test) == [{"text": "own"}]
    assert source({"train": dataset("a")}).test is None


def test_the_same_rows_keep_their_file_and_fingerprint(project, cache):
    rows = [{"text": "aa"}, {"text": "bb"}]
    keys = source_keys(rows)
    written = Path(keys["source_data_dir"]).stat()
    first = project.prepare(**keys).fingerprint
    assert project.prepare(**source_keys(rows)).fingerprint == first
    assert [file.stat().st_ino for file in cache.iterdir()] == [written.st_ino]
    assert project.prepare(**source_keys([*rows, {"text": "cc"}])).fingerprint != first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "no training rows"),
        (["rows.jsonl"], "Pass a datasets.Dataset or a list"),
        ([[{"text": "a"}, "b"]], "Row 2 of the training rows is 'b'"),
        ([[{"text": "a"}], [{"text": {"a"}}]], "Row 1 of the validation rows cannot be written as JSON.*set"),
        ([{"text": ["a", "b"]}], r"keys \['text'\], but no split 'train'"),
        ([[{"text": "a"}], [{"text": "a"}]], "the same as the training rows"),
    ],
)
def test_mistakes(cache, arguments, message):
    with pytest.raises(UserError, match=message):
        source_keys(*arguments)
    assert not list(cache.glob(".*"))
