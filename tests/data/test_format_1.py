"""Runs whose data was prepared or streamed in format version 1. The examples are what that release wrote."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import yaml

from infctx.config.data import DataOptions
from infctx.data import format_1
from infctx.data.format_1 import RowWatch
from infctx.data.prepare import prepare_data
from infctx.data.sources.row import Row, Source
from infctx.data.store.fingerprint import ResumedRun, partial_hash, stream_fingerprint
from infctx.data.streaming import StreamedData
from infctx.errors import Mismatch, UserError, allowing
from infctx.tokenizer import load_tokenizer
from tests.write_stored_formats import STORED, samples_of

RUNS = json.loads((STORED / "sources-1" / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _example(tmp_path, monkeypatch):
    shutil.copytree(STORED / "sources-1", tmp_path / "example")
    monkeypatch.chdir(tmp_path / "example")


def load(name, resumed=None, **keys):
    options = DataOptions(**RUNS[name]["config"] | keys)
    return (StreamedData if options.streaming else prepare_data)(options, 256, resumed=resumed)


def resume(name, **keys):
    return load(name, ResumedRun(RUNS[name]["fingerprint"]), **keys)


def assert_resumes(name, **keys):
    data = resume(name, **keys)
    assert (data.fingerprint, samples_of(data)) == (RUNS[name]["fingerprint"], RUNS[name]["samples"])


@pytest.mark.parametrize("name", ["prepared", "datapack"])
def test_a_run_keeps_its_data_while_new_runs_rebuild(name):
    assert_resumes(name)
    load("prepared")
    new = load(name)
    train, test = samples_of(new)
    assert new.fingerprint != RUNS[name]["fingerprint"]
    assert set(train).isdisjoint(test)
    assert_resumes(name)
    load("prepared", max_token_size=99)
    assert load(name, ResumedRun(new.fingerprint, trains=False)).manifest.format_version == 2
    assert_resumes(name)


def test_a_run_keeps_its_data_in_a_remote_store(tmp_path):
    keys = {"data_path": f"memory://{tmp_path.name}", "cache_dir": "cache"}
    fsspec.filesystem("memory").put("prepared/", f"/{tmp_path.name}", recursive=True)
    assert_resumes("prepared", **keys)
    assert load("prepared", **keys).manifest.format_version == 2
    assert_resumes("prepared", **keys | {"cache_dir": "another machine"})


def test_a_run_needs_no_source_files():
    shutil.rmtree("rows")
    assert_resumes("prepared")


def change_a_weight():
    pack = yaml.safe_load(Path("pack.yml").read_text())
    pack["dataset"][0]["dataset_weight"] = 3
    Path("pack.yml").write_text(yaml.safe_dump(pack))


@pytest.mark.parametrize(
    ("name", "change", "keys"),
    [
        ("prepared", lambda: shutil.copy("pairs.jsonl", "rows/train.jsonl"), {}),
        ("prepared", lambda: load("prepared"), {"min_token_size": 2}),
        ("prepared", lambda: None, {"alpaca_as_chat": True}),
        ("datapack", lambda: Path("pairs.jsonl").write_text('{"text": "other"}'), {}),
        ("datapack", change_a_weight, {}),
    ],
)
def test_a_run_whose_config_asks_for_other_data_stops(name, change, keys):
    change()
    with pytest.raises(UserError, match=r"(?s)--data.skip_datapath_setup=true.*--allow_mismatch=resume_data"):
        resume(name, **keys)
    assert_resumes(name, **keys, skip_datapath_setup=True)
    with allowing(Mismatch.RESUME_DATA):
        assert resume(name, **keys).manifest.format_version == 2


def test_a_new_run_without_a_source_validates_on_the_rows_that_are_not_trained(caplog):
    train, test = RUNS["prepared"]["samples"]
    assert (test, "two\0" in train) == (["five\0", "two\0"], True)
    new = load("prepared", source=None)
    assert samples_of(new) == [train, ["five\0"]]
    assert "Left out 1 of the 2 rows in the test split" in caplog.text
    load("prepared")
    assert samples_of(load("prepared", ResumedRun(new.fingerprint), source=None)) == [train, ["five\0"]]
    assert_resumes("prepared", source=None)


@pytest.mark.parametrize("name", ["text", "pairs", "one-answer"])
def test_a_stream_whose_samples_are_the_same_goes_on(name):
    assert_resumes(name)
    assert resume(name, max_token_size=99).fingerprint != RUNS[name]["fingerprint"]


def test_a_stream_keeps_the_spaces_of_its_csv_file():
    Path("a.csv").write_text("prompt, completion\na, b\n")
    options = DataOptions(source="csv", source_data_dir="a.csv", tokenizer="bytes", streaming=True)
    new = StreamedData(options, 256)
    rows = format_1.old_fingerprint([partial_hash(Path("a.csv")), ""], load_tokenizer(new.tokenizer), options)
    old = StreamedData(options, 256, ResumedRun(stream_fingerprint(rows, options)))
    assert [bytes(next(each.samples(None, 0)).tokens.tolist()) for each in (old, new)] == [b"a b\0", b"ab\0"]


def test_a_stream_whose_samples_have_changed_stops():
    with pytest.raises(UserError, match=r"(?s)two-answers.jsonl, line 1.*--allow_mismatch=resume_data"):
        resume("two-answers")
    with allowing(Mismatch.RESUME_DATA):
        assert resume("two-answers").fingerprint == load("two-answers").fingerprint


def test_a_changed_sample_further_on_stops_the_stream_when_it_is_read(monkeypatch):
    monkeypatch.setattr("infctx.data.format_1._FIRST_ROWS", 0)
    stream = resume("two-answers")
    with pytest.raises(UserError, match="--allow_mismatch=resume_data"):
        samples_of(stream)


@pytest.mark.parametrize(
    ("cells", "is_unchanged"),
    [
        ({"text": "a", "loss": "1.5", "train": True, "label": False}, True),
        ({"text": "a", "exclude": True}, False),
        ({"input_ids": [1], "weight": "0"}, False),
        ({"instruction": "a", "output": "b", "thinking": "c"}, False),
        ({"prompt": "a", "completion": "b", "system_message": "c"}, False),
    ],
)
def test_a_stream_is_watched_for_every_field_that_is_now_read(cells, is_unchanged):
    watch = RowWatch(Source([], lambda: iter([Row(cells, "a", 1)])), DataOptions(data_path="a"), ResumedRun(""))
    with allowing(Mismatch.RESUME_DATA):
        assert watch.first_rows_are_unchanged() == is_unchanged
