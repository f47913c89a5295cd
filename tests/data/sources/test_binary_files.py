import datetime
import gzip
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infctx.config.data import DataOptions
from infctx.data.formats.detect import RowReader
from infctx.data.sources import binidx
from infctx.data.sources.arrow import parquet_blocks
from infctx.data.sources.files import File
from infctx.data.sources.row import START, Row
from infctx.errors import UserError

ITEMS = [[1, 2, 100], [], [7, 0]]


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=300)
    return sink.getvalue().to_pybytes()


def write_binidx(stem, items=ITEMS, code=8, dtype="<u2"):
    sizes = np.array([len(item) for item in items], "<i4")
    offsets = (np.cumsum(sizes, dtype="<i8") - sizes) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(items), len(items) + 1)
    documents = np.arange(len(items) + 1, dtype="<i8")
    stem.with_name(f"{stem.name}.idx").write_bytes(header + sizes.tobytes() + offsets.tobytes() + documents.tobytes())
    stem.with_name(f"{stem.name}.bin").write_bytes(b"".join(np.array(item, dtype).tobytes() for item in items))
    return stem


def ids(source):
    return [row.cells["input_ids"].tolist() for row in source]


@pytest.fixture
def read_tokens(read):
    """The cells of a file's rows, as the formats get them."""
    reader = RowReader(DataOptions())
    return lambda *file: [cells.values for row in read(*file) for cells in reader.cells(Row(row, "file", 1))]


def as_lists(rows):
    return [{name: cell.tolist() for name, cell in cells.items()} for cells in rows]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_parquet_rows_keep_their_order(read, pack):
    assert read("parquet", pack(parquet(text=range(700)))) == [{"text": str(number)} for number in range(700)]


def test_parquet_cells_become_text(read):
    content = parquet(
        small=pa.array([0.1], pa.float32()),
        whole=[2.0],
        yes=[True],
        nothing=[None],
        day=[datetime.date(2024, 5, 3)],
        turns=[[{"role": "user", "content": 7}]],
        raw=["é".encode()],
        image=[b"\xff\xd8"],
        category=pa.array(["NA"]).dictionary_encode(),
        table=pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        mixed=pa.array(['{"a": 1.50}'], pa.json_()),
    )
    [cells] = read("parquet", content)
    assert list(cells.values()) == [
        *("0.1", "2.0", True, None, "2024-05-03", [{"role": "user", "content": "7"}]),
        *("é", {"bytes": "2"}, "NA", {"a": "1"}, {"a": "1.50"}),
    ]


def test_parquet_faults(read, limit_rows):
    with pytest.raises(UserError, match="file is not a Parquet file"):
        read("parquet", "text\na\n")
    with pytest.raises(UserError, match="file cannot be read"):
        read("parquet", parquet(text=["a"])[:-9])
    limit_rows(50)
    with pytest.raises(UserError, match="file, row 2: the row is longer than the limit"):
        read("parquet", parquet(text=["a", "b" * 51]))


@pytest.mark.parametrize("layout", ["flat", "turns", "delta"])
def test_a_repeated_long_string_is_not_unpacked_all_at_once(tmp_path, layout):
    long = pa.DictionaryArray.from_arrays([0] * 40, ["a" * 2_000_000])
    column = pa.concat_arrays([pa.array(["short"] * 300), long.cast(pa.string())])
    if layout == "turns":
        column = pa.ListArray.from_arrays(range(341), pa.StructArray.from_arrays([column], ["content"]))
    settings = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"} if layout == "delta" else {}
    pq.write_table(pa.table({"text": column}), tmp_path / "file", compression="zstd", **settings)
    sizes = [(len(list(block.rows())), block.size) for block in parquet_blocks(File.at(tmp_path / "file"), START)]
    assert sum(rows for rows, _ in sizes) == 340
    assert max(size for _, size in sizes) < 40_000_000


def test_a_row_of_repeated_strings_is_refused_before_it_is_unpacked(tmp_path):
    strings = pa.DictionaryArray.from_arrays([0] * 2001, ["a" * 1_000_000])
    table = pa.table({"turns": pa.ListArray.from_arrays([0, 1, 2001], strings)})
    pq.write_table(table, tmp_path / "file", store_schema=False)
    with pytest.raises(UserError, match="file, row 2: the row is longer than the limit"):
        next(parquet_blocks(File.at(tmp_path / "file"), START))


def test_struct_padding_is_left_out(read):
    turns = [[{"a": 7, "b": "x"}], [{"a": 7.5, "c": True}]]
    expected = [{"turns": [{"a": "7", "b": "x"}]}, {"turns": [{"a": "7.5", "c": True}]}]
    assert read("parquet", parquet(turns=turns)) == expected


def test_a_mask_is_not_lost_to_the_text_beside_it(read_tokens):
    row = {"text": "abc", "input_ids": [5, 6, 7, 0, 0], "attention_mask": [1, 1, 1, 0, 0]}
    assert read_tokens("json", json.dumps(row | {"labels": [5, 6, 7, -100, -100]})) == [{"text": "abc"}]
    with pytest.raises(UserError, match="'labels' masks some tokens"):
        read_tokens("json", json.dumps(row | {"labels": [-100, -100, 7, -100, -100]}))


def test_tokenized_rows(read_tokens):
    expected = [{"input_ids": [5, 6], "attention_mask": [0, 1]}]
    assert as_lists(read_tokens("parquet", parquet(input_ids=[[5, 6]], attention_mask=[[0, 1]]))) == expected
    assert as_lists(read_tokens("parquet", parquet(input_ids=[[5, 6]], attention_mask=[[False, True]]))) == expected
    assert (
        as_lists(read_tokens("json", '{"Input_IDs": [5, 6], "attention_mask": [1, 1], "labels": [-100, 6]}'))
        == expected
    )
    [row] = read_tokens("json", '{"input_ids": [5, 6], "labels": [-100, 6]}')
    assert json.dumps(row["attention_mask"].tolist()) == "[0, 1]"  # As `generate` writes the row back.


def test_text_wins_over_ids_of_an_unknown_tokenizer(read_tokens, caplog):
    assert read_tokens("parquet", parquet(text=["a"], input_ids=[[5]])) == [{"text": "a"}]
    assert "tokenized anew" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"input_ids": [1.5]}', "list of whole numbers"),
        ('{"input_ids": "12"}', "list of whole numbers"),
        ('{"input_ids": [1, null]}', "list of whole numbers"),
        ('{"input_ids": [-1]}', "-1 is not a token id"),
        ('{"input_ids": [4294967297]}', "4294967297 is not a token id"),
        ('{"input_ids": [1, 2], "attention_mask": [1]}', "1 entries for 2 tokens"),
        ('{"input_ids": [1], "attention_mask": [2]}', "'attention_mask' holds 2"),
        ('{"input_ids": [1, 2], "labels": [2, -100]}', "each of 'labels' must be"),
    ],
)
def test_faulty_tokenized_rows(read_tokens, row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        read_tokens("json", row)


@pytest.mark.parametrize(("code", "dtype"), [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2")])
def test_binidx_types(tmp_path, opened, monkeypatch, code, dtype):
    monkeypatch.setattr(binidx, "_ITEMS_AT_ONCE", 2)
    source = opened(write_binidx(tmp_path / "corpus.v1", ITEMS, code, dtype), {"tokenizer": "binidx"})
    assert ids(source) == ids(source) == ITEMS
    assert [file.name for file in source.files] == ["corpus.v1.idx", "corpus.v1.bin"]


def test_binidx_as_a_kind(project, opened):
    first, second = write_binidx(project.source / "a"), write_binidx(project.source / "b", [[65535]])
    assert ids(opened("binidx", {"source_data_dir": str(project.source)})) == [*ITEMS, [65535]]
    assert ids(opened("binidx", {"source_data_dir": f"{first}.bin"})) == ITEMS
    divided = opened("binidx", {"source_data_dir": str(project.source), "validation_data_dir": str(second)})
    assert (ids(divided), ids(divided.test)) == (ITEMS, [[65535]])
    with pytest.raises(UserError, match="Set `tokenizer: binidx`"):
        opened(first)
    (project.source / "b.idx").unlink()
    with pytest.raises(UserError, match=r"b\.idx does not exist"):
        opened("binidx", {"source_data_dir": str(project.source)})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.idx", lambda data: b"X" + data[1:], "does not start as"),
        ("a.idx", lambda data: data[:9] + b"\2" + data[10:], "version is 2"),
        ("a.idx", lambda data: data[:17] + b"\6" + data[18:], "type code 6"),
        ("a.idx", lambda data: data[:-1], "3 items need 102"),
        ("a.idx", lambda data: data[:34] + b"\2" + data[35:], "item 2 does not lie"),
        ("a.bin", lambda data: data[:-2], "it has 8 bytes, but a.idx describes 10"),
        ("a.bin", lambda data: data + b"ab", "it has 12 bytes"),
    ],
)
def test_damaged_binidx(tmp_path, opened, name, damage, message):
    stem = write_binidx(tmp_path / "a")
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=f"{name} cannot be read as binidx: .*{message}"):
        next(iter(opened(stem, {"tokenizer": "binidx"})))
