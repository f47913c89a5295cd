import bz2
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest

from infctx.data.sources.files import PIECE_SIZE
from infctx.data.sources.row import START
from infctx.errors import UserError

PAIRS = [{"prompt": "a, b", "completion": "c; d"}, {"prompt": "007", "completion": ""}]


def zipped(**members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": lambda data: zipped(**{"rows.jsonl": data}),
}


@pytest.mark.parametrize("packing", PACKERS)
def test_compressed_files_are_found_and_read_and_refused_when_cut(project, opened, packing):
    packed = PACKERS[packing]("".join(f'{{"text": {number}}}\n' for number in range(500)).encode("utf-16"))
    file = project.write(f"rows.jsonl.{packing}", packed)
    source = opened("json", {"source_data_dir": str(project.source)})
    assert [row.cells["text"] for row in source] == [str(number) for number in range(500)]
    file.write_bytes(packed[:-20])
    with pytest.raises(UserError, match=f"rows.jsonl.{packing} cannot be read"):
        list(source)


@pytest.mark.parametrize("packing", ["gz", "bz2", "xz", "zst"])
def test_joined_compressed_files_are_read_to_the_end(read, packing):
    assert read("text", PACKERS[packing](b"a") + PACKERS[packing](b"b")) == [{"text": "ab"}]


def test_a_zip_archive_is_read_like_a_directory(project, opened, caplog):
    project.write("all.zip", zipped(**{"b.txt": "b", "in/a.txt": "a", "__MACOSX/._b.txt": "x", "c.png": "x"}))
    project.write("photos.zip", zipped(**{"d.png": "x"}))
    rows = list(opened("text", {"source_data_dir": str(project.source)}))
    assert [row.cells["text"] for row in rows] == ["b", "a"]
    assert rows[1].place.endswith("all.zip/in/a.txt, line 1")
    assert "all.zip: c.png" in caplog.text
    assert ": photos.zip" in caplog.text


def test_a_file_beside_its_compressed_copy_is_refused(project, opened):
    project.write("a.txt", "a")
    project.write("a.txt.gz", gzip.compress(b"a"))
    with pytest.raises(UserError, match="trained twice"):
        opened("text", {"source_data_dir": str(project.source)})


def test_a_workbook_is_refused(read):
    with pytest.raises(UserError, match="Save it as CSV"):
        read("csv", zipped(**{"[Content_Types].xml": ""}), "a.xlsx")


@pytest.mark.parametrize(
    "content",
    [
        'prompt;completion\na, b;"c; d"\n007;\n',
        "prompt\tcompletion\na, b\tc; d\n007\t\n",
        "prompt|completion\na, b|c; d\n007|\n",
        "sep=:\nprompt:completion\na, b:c; d\n007:\n",
        '"sep=,"\nprompt,completion\n"a, b",c; d\n007,\n',
        'prompt,completion,,\n"a, b",c; d,,\n,,,\n007,,,\n',
        ',prompt,completion\n0,"a, b",c; d\n1,007,\n',
        'prompt,completion\n"a, b",c; d,\n\ufeffprompt,completion\n007,\n',
    ],
)
def test_tables_as_programs_save_them(read, content):
    assert read("csv", content) == PAIRS


@pytest.mark.parametrize("title", ["My data", "My data,", "Text", "Exported, 3 May, by me\n\nPage 1", "a;b;c"])
def test_a_title_is_skipped_with_a_warning(read, caplog, title):
    assert read("csv", f'{title}\nprompt,completion\n"a, b",c; d\n007,\n') == PAIRS
    assert f"Skipped as a title above it: '{title.splitlines()[0]}'" in caplog.text


def test_the_header_keeps_its_spelling_and_may_be_a_custom_one(read):
    assert read("csv", "Title\nid; Body \n1;a\n", keys={"custom_text_key": "body"}) == [{"id": "1", " Body ": "a"}]


def test_a_cell_that_holds_a_column_name_is_not_a_header(read):
    assert read("csv", "q,a\nname it,input\n") == [{"q": "name it", "a": "input"}]
    assert read("csv", "text\na\ntext\n") == [{"text": "a"}, {"text": "text"}]


def test_a_single_column_keeps_its_commas(read, caplog):
    assert read("csv", 'text\n"a, b"\nc, d;e\n') == [{"text": "a, b"}, {"text": "c, d;e"}]
    assert "line 3: the file has one column" in caplog.text


def test_text_in_an_unnamed_column_is_announced(read, caplog):
    assert read("csv", "text,id,\na,1,\nb,2, c\n") == [{"text": "a", "id": "1"}, {"text": "b", "id": "2"}]
    assert "line 3: a column with no name holds text" in caplog.text
    with pytest.raises(UserError, match=r"line 3: .* ' c', which may be the rest of 'text'"):
        read("csv", "text,\na,\nb, c\n")
    assert read("csv", 'text,\na,\n"b, c"\n')[1] == {"text": "b, c"}


def test_a_space_after_each_separator_is_layout_if_the_header_has_it(read):
    assert read("csv", 'a, b\n1, "2, 3"\n') == [{"a": "1", "b": "2, 3"}]
    assert read("csv", "a,b\n1, 2\n") == [{"a": "1", "b": " 2"}]
    assert read("csv", "a, b\n1, 2\n", skipinitialspace=False) == [{"a": "1", " b": " 2"}]


def test_a_file_without_rows_is_announced(read, caplog):
    assert read("csv", "text\n", "export.csv") == []
    assert "export.csv holds no rows" in caplog.text


def test_parameters(read):
    stray_quotes = 'a\tb\n"1\t2\n3"\t4\n'
    assert read("tsv", stray_quotes, quoting="none") == [{"a": '"1', "b": "2"}, {"a": '3"', "b": "4"}]
    assert read("tsv", stray_quotes, quoting="minimal") == [{"a": "1\t2\n3", "b": "4"}]
    assert read("csv", "1;2\n", column_names=["a", "b"]) == [{"a": "1", "b": "2"}]
    assert read("text", "café".encode("cp1252"), encoding="cp1252") == [{"text": "café"}]
    assert read("text", "\na\nb\n \n\nc\n", sample_by="paragraph") == [{"text": "a\nb"}, {"text": "c"}]
    assert read("json", '{"v": 1.5, "data": [{"text": "a"}], "z": []}', field="data") == [{"text": "a"}]
    with pytest.raises(UserError, match=r"field is 'dat', but the keys are \['data'\]"):
        read("json", '{"data": []}', field="dat")


def test_json_with_spare_commas_and_marks(read):
    assert read("json", '{"a": 1},\n\ufeff[{"a": [2]},]') == [{"a": "1"}, {"a": ["2"]}]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一个问题\n两个回答\n", "Привет, мир\nПока\n"])
def test_utf16_without_a_mark_needs_its_encoding_unless_it_starts_with_ascii(read, text, encoding):
    with pytest.raises(UserError, match=r"line 1: .*name its encoding"):
        read("text", text.encode(encoding))
    assert read("text", text.encode(encoding), encoding=encoding) == [{"text": text}]
    assert read("text", f"# {text}".encode(encoding)) == [{"text": f"# {text}"}]


def test_a_byte_order_mark_overrides_the_stated_encoding(read):
    assert read("text", "café".encode("utf-8-sig"), encoding="cp1252") == [{"text": "café"}]
    with pytest.raises(UserError, match=r"line 1: .*BOM"):
        read("text", "café".encode("utf-16-le"), encoding="utf-16")


def test_a_bad_byte_in_a_later_block_is_named_with_its_line(read):
    with pytest.raises(UserError, match="line 100001: the bytes after 'caf' are not UTF-8"):
        read("text", b"a line\r\n" * 100_000 + b"caf\xe9\r\n")


def test_a_long_file_comes_in_pieces_even_if_it_is_small_on_disk(read):
    [cells] = read("text", gzip.compress("é😀\r\n".encode() * 400_000, 1))
    for _ in range(2):
        pieces = list(cells["text"].pieces())
        assert "".join(pieces) == "é😀\n" * 400_000
        assert max(map(len, pieces)) <= PIECE_SIZE


@pytest.mark.parametrize(
    ("kind", "start", "filler", "parameters"),
    [
        ("json", '\n{"text": "', "a", {}),
        ("csv", 'text\n"', "a\n", {}),
        ("text", "\n", "a", {"sample_by": "line"}),
        ("text", "\n", "a\n", {"sample_by": "paragraph"}),
    ],
)
def test_a_long_row_is_refused_before_its_end_is_read(read, limit_rows, kind, start, filler, parameters):
    limit_rows(10_000)
    with pytest.raises(UserError, match="line 2: the row is longer than the limit of 10,000 characters"):
        read(kind, (start + filler * 2_000_000).encode() + b"\xff", **parameters)


def test_json_lines_are_not_cut_around_a_row_that_is_too_long(project, opened, limit_rows, monkeypatch):
    limit_rows(1000)
    monkeypatch.setattr("infctx.data.sources.blocks.BLOCK_SIZE", 100)
    start, source = '{"a": 1}\n' * 2, {"source_data_dir": str(project.source)}
    project.write("a.jsonl", start + '{"a": "' + "a" * 99_999 + '"}\n' + start)
    with pytest.raises(UserError, match="line 3: the row is longer than the limit"):
        list(opened("json", source).cut(START))
    project.write("a.jsonl", start + '{"a": "é"}, ' * 500 + '{"a": "' + "好" * 990 + '"}')
    assert sum(len(list(block.rows())) for block in opened("json", source).cut(START)) == 503


def test_the_nesting_limit_is_exact(read):
    assert len(read("json", '{"a":' * 100 + "1" + "}" * 100)) == 1
    with pytest.raises(UserError, match="the limit is 100 levels"):
        read("json", '{"a":' * 101 + "1" + "}" * 101)
