"""Datasets on the hub, with the real clients and a stand-in for the hub on loopback."""

import io
import json
import zipfile
from itertools import islice

import datasets
import pytest
import yaml
from huggingface_hub import HfFileSystem

from infctx import network
from infctx.config.data import DataOptions
from infctx.data.sources.open import open_source
from infctx.data.sources.row import START
from infctx.errors import UserError
from tests.data.sources.test_binary_files import parquet


def texts(source):
    return source and [row.cells["text"] for row in source]


def rows(*contents):
    return "".join(json.dumps({"text": text}) + "\n" for text in contents)


def named(*names):
    return {name: rows(name) for name in names}


def card(**entry):
    return f"---\n{yaml.safe_dump({'configs': [{'config_name': 'default', **entry}]})}---\n"


def downloads(hub):
    return [request for request in hub.requests if request.startswith("GET") and request.endswith(".jsonl")]


def test_files_are_downloaded_when_they_are_read(hub, opened, tmp_path):
    hub.publish("me/set", named("train-1.jsonl", "train-2.jsonl", "validation.jsonl", "test.jsonl"))
    cache = tmp_path / "big-disk"
    streamed = opened("me/set", {"cache_dir": str(cache)}, streaming=True)
    assert (texts(streamed), texts(streamed.test)) == (["train-1.jsonl", "train-2.jsonl"], ["validation.jsonl"])
    assert not list(tmp_path.rglob("*.jsonl"))
    assert next(iter(opened("me/set", {"cache_dir": str(cache)}))).cells == {"text": "train-1.jsonl"}
    assert [file.name for file in cache.rglob("*.jsonl")] == ["train-1.jsonl"]


def test_only_a_commit_that_changes_the_data_rebuilds(hub, project):
    def prepare(**files):
        hub.publish("me/set", {"train.jsonl": rows("aa"), "test.jsonl": rows("bb")} | files)
        return project.prepare(source="me/set", source_data_dir=None)

    first = prepare().fingerprint
    hub.requests.clear()
    assert prepare(**{"README.md": "A new card."}).fingerprint == first
    assert not downloads(hub)
    assert project.show(prepare(**{"train.jsonl": rows("cc")}).train) == ["cc$"]


@pytest.mark.parametrize("parameters", [None, {"sample_by": "line"}])
def test_a_text_file_gives_the_same_samples_as_on_disk(hub, project, parameters):
    text = "The first line.\n\nA second paragraph,\nof two lines.\n"
    hub.publish("me/set", {"book.txt": text})
    project.write("book.txt", text)
    keys = {"text_rechunk_size": 12, "source_dataset_params": parameters}
    on_disk = project.shown(source="text", **keys)
    assert ("\n" in "".join(on_disk)) == (parameters is None)
    for name in ("me/set", str(project.source)):
        assert project.shown(source=name, source_data_dir=None, **keys) == on_disk


def test_a_card_may_say_how_to_read_text(hub, opened):
    hub.publish("me/set", {"a.txt": "a\nb\n", "README.md": card(data_files="a.txt", sample_by="line")})
    assert texts(opened("me/set")) == ["a", "b"]


def test_names_that_only_the_rule_for_local_files_knows(hub, opened):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in named("train.jsonl", "test.jsonl").items():
            archive.writestr(name, text)
    hub.publish("me/zipped", {"all.zip": content.getvalue()})
    hub.publish("me/capitals", {"Train.jsonl": rows("train.jsonl"), "Test.jsonl": rows("test.jsonl")})
    for source in (opened("me/zipped"), opened("me/capitals")):
        assert (texts(source), texts(source.test)) == (["train.jsonl"], ["test.jsonl"])


def test_files_in_no_split_stop_the_build_unless_someone_chose(hub, opened):
    files = named("train.jsonl", "test.jsonl", "more[1].jsonl") | {"LICENSE.txt": "Free.", "dataset_info.json": "{}"}
    hub.publish("me/set", files)
    with pytest.raises(UserError, match=r"none of its splits.*: more\[1\]\.jsonl\.\n") as caught:
        opened("me/set")
    source = opened("me/set", **yaml.safe_load(str(caught.value).partition("source_dataset_params: ")[2]))
    assert (texts(source), texts(source.test)) == (["train.jsonl", "more[1].jsonl"], ["test.jsonl"])
    hub.publish("me/set", files | {"README.md": card(data_files="train.jsonl")})
    assert texts(opened("me/set")) == ["train.jsonl"]


def test_a_subdirectory_is_a_name(hub, opened):
    hub.publish("me/set", named("part[1]/a.jsonl", "part1/a.jsonl"))
    assert texts(opened("me/set", {"source_data_dir": "part[1]"})) == ["part[1]/a.jsonl"]


@pytest.mark.parametrize(("name", "failure"), [("a.jsonl", 503), ("a.parquet", "hang up")])
def test_a_stream_goes_on_at_the_same_row(hub, opened, monkeypatch, name, failure):
    monkeypatch.setattr("fsspec.spec.AbstractBufferedFile.DEFAULT_BLOCK_SIZE", 1000)
    expected = [f"{number} {'abc' * 300}" for number in range(1500)]
    hub.publish("me/set", {name: rows(*expected) if name.endswith("l") else parquet(text=expected)})
    stream = iter(opened("me/set", streaming=True))
    read = list(islice(stream, 3))
    hub.failure, hub.recovers_after = failure, 300
    assert texts([*read, *stream]) == expected
    assert hub.waited >= 300


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_stream_starts_at_the_place_of_any_block(hub, opened, monkeypatch, name):
    monkeypatch.setattr("infctx.data.sources.blocks.BLOCK_SIZE", 2000)
    expected = [f"row {number}" for number in range(600)]
    hub.publish("me/set", {name: rows(*expected) if name.endswith("l") else parquet(text=expected)})
    source = opened("me/set", streaming=True)
    place = list(source.cut(START))[2].place
    assert 0 < place.row < 600
    assert texts(row for block in source.cut(place) for row in block.rows()) == expected[place.row :]


def test_the_library_s_readers_go_on_at_the_same_row(hub, opened, monkeypatch):
    monkeypatch.setattr("datasets.config.STREAMING_OPEN_MAX_RETRIES", 1)
    monkeypatch.setattr("datasets.config.STREAMING_READ_MAX_RETRIES", 1)
    monkeypatch.setattr("datasets.utils.file_utils.time.sleep", hub.pause)
    expected = list(map(str, range(600)))
    hub.publish("me/set", {"a.parquet": parquet(text=expected[:300]), "b.parquet": parquet(text=expected[300:])})
    stream = iter(opened("me/set", streaming=True, columns=["text"]))
    read = list(islice(stream, 3))
    hub.failure, hub.recovers_after = "hang up", 300
    assert texts([*read, *stream]) == expected
    assert hub.waited >= 300


@pytest.mark.parametrize("streaming", [False, True])
def test_how_long_a_read_waits(hub, opened, streaming):
    hub.publish("me/set", named("a.jsonl"))
    hub.failure, hub.recovers_after = 502, 60
    source = opened("me/set", streaming=streaming)
    hub.failure, hub.waited, hub.recovers_after = 403, 0, None
    with pytest.raises(UserError, match="cannot be loaded"):
        texts(source)
    assert hub.waited == 0
    hub.failure = 503
    with pytest.raises(network.Unreachable, match="HTTP status 503"):
        texts(source)
    assert 600 <= hub.waited < 700


def test_in_offline_mode_the_cache_of_load_dataset_serves(hub, opened, monkeypatch):
    hub.publish("me/set", {"train.parquet": parquet(text=["a"]), "test.parquet": parquet(text=["b"])})
    datasets.load_dataset("me/set")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    for source in (opened("me/set"), opened("me/set", streaming=True)):
        assert (texts(source), texts(source.test)) == (["a"], ["b"])
    with pytest.raises(UserError, match="cannot be loaded"):
        opened("me/other")
    assert (hub.requests, hub.waited) == ([], 0)


def test_a_wrong_name_fails_at_once(hub, opened):
    with pytest.raises(UserError, match="Repository Not Found"):
        opened("me/typo")
    assert hub.waited == 0


def test_downloaded_files_are_read_without_the_hub(hub, opened):
    hub.publish("me/set", named("a.jsonl"))
    assert texts(online := opened("me/set")) == ["a.jsonl"]
    hub.failure = "hang up"
    HfFileSystem.clear_instance_cache()
    for streaming in (False, True):
        source = opened("me/set", streaming=streaming)
        assert (texts(source), source.identity) == (["a.jsonl"], online.identity)
    with pytest.raises(network.Unreachable):
        open_source(DataOptions(source="me/set", data_path="unused"), wait=False)
    assert hub.waited == 0
