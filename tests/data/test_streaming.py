"""A stream's samples are the same whatever its blocks, its ranks and the position that it resumes from."""

import gzip
import json
import pickle
import random
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks import streaming
from infctx.config.data import DataOptions
from infctx.data import parallel
from infctx.data.sources import blocks
from infctx.data.sources.json import _Scanner
from infctx.data.sources.open import open_source
from infctx.data.sources.row import START
from infctx.data.stats import DatasetStats
from infctx.data.streaming import Position, StreamedData
from infctx.data.transform import SourceRows
from infctx.errors import UserError
from infctx.tokenizer.base import ByteTokenizer

BUFFER = 5


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SIZE", 200)


@pytest.fixture
def encoded(monkeypatch):
    """The texts that have been tokenized, each with its thread."""
    texts, encode = [], ByteTokenizer.encode_arrays

    def noting(self, batch):
        texts.extend((threading.get_ident(), text) for text in batch)
        return encode(self, batch)

    monkeypatch.setattr(ByteTokenizer, "encode_arrays", noting)
    return texts


def texts(count, first=0):
    rng = random.Random(first)
    return [f"é{n} " + "}\n{"[: n % 4] + "x" * rng.randrange(60) for n in range(first, first + count)]


def lines(texts, ending="\n"):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + ending for text in texts)


def write_source(project, kind, monkeypatch):
    first, second = texts(25), texts(25, 25)
    if kind == "parquet":
        for name, part in (("a", first), ("b", second)):
            pq.write_table(pa.table({"text": part}), project.source / f"{name}.parquet", row_group_size=4)
        return {"source": "parquet"}
    if kind in ("long texts", "books"):
        monkeypatch.setattr("infctx.data.sources.readers._MAX_TEXT_IN_MEMORY", 300)
        monkeypatch.setattr("infctx.data.tokenize._PIECE", 600)
        for name, part in enumerate([first[:1], first + second * 2, first[1:2], first[2:3], second]):
            project.write(f"{name}.txt", "".join(part))
        return {"source": "text", "text_rechunk_size": 90, "text_rechunk_join": kind != "books"}
    project.write("a.jsonl", "\ufeff" + lines(first[:15], "\r\n\n"))
    project.write("b.jsonl.gz", gzip.compress(lines(first[15:]).encode()))
    with pa.CompressedOutputStream(project.source / "c.jsonl.zst", "zstd") as file:
        file.write(lines(second[:10]).encode())
    with zipfile.ZipFile(project.source / "d.zip", "w") as archive:
        archive.writestr("1.json", json.dumps([{"text": text} for text in second[10:17]], indent=1))
        archive.writestr("2.jsonl", lines(second[17:]))
    return {
        "rows": {"min_token_size": 15},
        "chunks": {"text_rechunk_force": True, "text_rechunk_size": 70, "data_prefix_skip_mask": 2},
        "range": {"dataset_offset": 3, "dataset_length": 40},
    }[kind]


def options(project, **keys):
    return DataOptions(**project.keys(streaming=True, streaming_shuffle_rows=BUFFER, **keys))


def plain(sample):
    return sample.row, sample.tokens.tolist(), sample.mask.tolist()


def in_one_piece(options, seed, count):
    """The stream by its definition: the source's rows through a shuffle buffer, pass after pass."""
    rows = SourceRows.open(options, 256).train(DatasetStats())
    rows, found = [(n, row.tokens.tolist(), row.mask.tolist()) for n, row in enumerate(rows)], []
    for number in range(count // len(rows) + 1):
        if seed is None:
            found += rows
            continue
        rng, waiting = np.random.default_rng([seed, number]), rows[:BUFFER]
        for row in rows[BUFFER:]:
            found.append(waiting[slot := rng.integers(BUFFER)])
            waiting[slot] = row
        found += [waiting[slot] for slot in rng.permutation(BUFFER)]
    return found[:count]


class ThreadRank(parallel.Ranks):
    def __init__(self, rank, values, barrier):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier

    def gather(self, own):
        self._values[self.rank] = pickle.dumps(own)
        self._barrier.wait()
        values = list(map(pickle.loads, self._values))
        self._barrier.wait()
        return values


def on_ranks(count, options, take):
    values, barrier = [None] * count, threading.Barrier(count, timeout=60)
    streams = [StreamedData(options, 256) for _ in range(count)]
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(take, streams, [ThreadRank(rank, values, barrier) for rank in range(count)]))


@pytest.mark.parametrize(
    ("kind", "seed"),
    [("rows", 1), ("rows", None), ("chunks", 2), ("range", 3), ("parquet", 4), ("long texts", 5), ("books", 6)],
)
def test_the_samples_depend_on_neither_the_ranks_nor_the_position(project, monkeypatch, kind, seed):
    settings = options(project, **write_source(project, kind, monkeypatch))
    expected, data = in_one_piece(settings, seed, 110), StreamedData(settings, 256)
    found = [(plain(sample), data.position.to_json()) for sample in islice(data.samples(seed, 0), 110)]
    assert [sample for sample, _ in found] == expected
    for saved in range(0, 100, 3):
        skip, position = saved + saved % 4, Position.from_json(found[saved][1])
        assert list(map(plain, islice(data.samples(seed, skip, position), 7))) == expected[skip : skip + 7]

    monkeypatch.setattr(blocks, "BLOCK_SIZE", 130)
    position = Position.from_json(found[20][1])
    by_rank = on_ranks(3, settings, lambda data, ranks: list(islice(data.samples(seed, 21, position, ranks), 60)))
    assert [list(map(plain, samples)) for samples in by_rank] == [expected[21:81]] * 3


def test_a_position_holds_with_copies_of_the_validation_data(project):
    project.write("a.jsonl", lines(texts(60)))
    (project.root / "held.jsonl").write_text(lines(texts(60)[::7]))
    keys = {"validation_data_dir": str(project.root / "held.jsonl"), "text_rechunk_force": True}
    data = StreamedData(options(project, text_rechunk_size=50, **keys), 256)
    found = [(plain(sample), data.position) for sample in islice(data.samples(1, 0), 60)]
    assert [plain(next(data.samples(1, n, position))) for n, (_, position) in enumerate(found)] == [s for s, _ in found]


def test_json_is_cut_only_between_rows(project, monkeypatch):
    rng = random.Random(0)
    values = ["}\n{", "好", {"a": {}}, [{"b": 1}, {"c": [{}]}], 1.5]
    for _ in range(30):
        monkeypatch.setattr(blocks, "BLOCK_SIZE", rng.randrange(1, 99))
        rows = [{"text": str(n), "extra": rng.choice(values)} for n in range(20)]
        written = [json.dumps(row, indent=rng.choice([None, None, 0, 1]), ensure_ascii=False) for row in rows]
        gaps = rng.choices(["\n", "\n", "\n", "\r\n", " \n\n", "", ",\n", "\n\ufeff"], k=20)
        project.write("a.jsonl", lines(["a", "b"]) + "".join(map(str.__add__, written, gaps)))
        source = open_source(options(project))
        assert [row for block in source.cut(START) for row in block.rows()] == list(source)
        assert [row.cells["text"] for row in source][2:] == [row["text"] for row in rows]


@pytest.mark.slow
def test_the_benchmark(capsys):
    streaming.main(["--megabytes=0.1", "--json-rows=200", "--tokenizer=bytes"])
    assert "400 samples, on one of 8 ranks" in capsys.readouterr().out


def test_each_rank_tokenizes_its_share_of_the_rows(project, encoded):
    project.write("a.jsonl", lines(texts(400)))
    on_ranks(4, options(project), lambda data, ranks: list(islice(data.samples(None, 0, None, ranks), 400)))
    assert sorted(text for _, text in encoded) == sorted(texts(400))
    threads = [thread for thread, _ in encoded]
    assert max(map(threads.count, set(threads))) < 120


def test_resuming_neither_parses_nor_tokenizes_the_trained_rows(project, encoded, monkeypatch):
    project.write("a.jsonl", lines(texts(600)))
    data = StreamedData(options(project), 256)
    *_, expected = islice(data.samples(1, 0), 1151)
    position, parsed, parse = data.position, [], _Scanner._object
    monkeypatch.setattr(_Scanner, "_object", lambda *pairs: parsed.append(1) or parse(*pairs))
    encoded.clear()
    assert plain(next(data.samples(1, 1150, position))) == plain(expected)
    assert 0 < len(encoded) <= len(parsed) < 10 * BUFFER


def test_a_position_in_another_stream_is_not_used(project):
    project.write("a.jsonl", lines(texts(60)))
    data = StreamedData(options(project), 256)
    next(data.samples(1, 40))
    project.write("a.jsonl", lines(texts(60, 7)))
    changed = StreamedData(options(project), 256).samples(1, 41, data.position)
    assert plain(next(changed)) == in_one_piece(options(project), 1, 42)[41]


def test_every_rank_names_the_line_of_a_bad_row(project, monkeypatch):
    project.write("a.jsonl", lines(texts(30)))
    monkeypatch.setattr("infctx.data.transform.check_columns", lambda *_: None)
    project.write("b.jsonl", lines(texts(30)) + '{"text": oops}\n' + lines(texts(30)))

    def error(data, ranks):
        with pytest.raises(UserError) as raised:
            list(islice(data.samples(None, 0, None, ranks), 90))
        return str(raised.value)

    assert all("b.jsonl, line 31: the row is not valid JSON" in text for text in on_ranks(2, options(project), error))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_processes_prepare_what_one_does(project, monkeypatch, caplog):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "mood": "glad"}]
    others = [{"text": ""}, {"text": "both", "input_ids": [1]}, {"input_ids": [5, 6]}, {"messages": chat, "id": 1}]
    project.write_rows(*(row for n, text in enumerate(texts(40)) for row in ({"text": text}, others[n // 10])))
    expected = project.prepare(data_path=str(project.root / "one"))
    caplog.clear()
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr(parallel, "_MANY_ROWS", 2)
    monkeypatch.setattr("infctx.data.transform.tokenized_documents", None)
    found = project.prepare()
    assert (project.show(found.train), found.stats) == (project.show(expected.train), expected.stats)
    assert found.manifest.template == expected.manifest.template
    assert caplog.text.count("are tokenized anew") == 1
    project.write("z.jsonl", lines(texts(30)) + '{"text": "a", "answer": "unread"}\n')
    monkeypatch.setattr("infctx.data.build.check_columns", lambda *_: None)
    with pytest.raises(UserError, match=r"z\.jsonl, line 31"):
        project.prepare()
