import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.data.sources import files
from infctx.data.sources.files import File
from infctx.data.sources.json import read_json
from infctx.errors import UserError

ROWS = [{"prompt": "问", "completion": "好,\n的"}, {"prompt": "Q", "completion": 'a "b"'}]
CLEAN = {
    "rows.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "rows.csv": 'prompt,completion\n问,"好,\n的"\nQ,"a ""b"""\n',
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n{text}\n \n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def kind_of(name):
    return {"csv": "csv", "txt": "text"}.get(name.rpartition(".")[2], "json")


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_ordinary_files_read_like_clean_ones(project, name, saved_as):
    project.write(name, SAVED_AS[saved_as](CLEAN[name]))
    assert project.shown(source=kind_of(name)) == ["___好,\n的$", '_a "b"$']


def test_csv_cells_are_not_retyped(project):
    cells = ["007", "NA", "null", "1.50", "1e3", "True", " padded ", "x" * 200_000]
    project.write("rows.csv", "\n".join(["text", *cells]))
    assert project.shown(source="csv") == [f"{cell}$" for cell in cells]


def test_json_cells_are_not_retyped(project):
    cells = ["1.50", "1e3", "-0", "true", "9" * 5000]
    project.write("rows.json", "\n".join(f'{{"text": {cell}}}' for cell in cells))
    assert project.shown() == [f"{cell}$" for cell in cells]


def test_only_a_line_feed_ends_a_line(project):
    project.write("a.txt", "a\u2028b\x0cc\r\nd\x85e")
    lines = project.shown(source="text", text_rechunk_size=0, source_dataset_params={"sample_by": "line"})
    assert lines == ["a\u2028b\x0cc$", "d\x85e$"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text":"a"}\n\n{"text":"b}\n{"text":"c"}\n', "line 3: .*quote is not closed"),
        ("a.jsonl", '{"text":"a"}\n{"text":"b"\n{"text":"c"}\n', "line 2: .*not valid JSON.*shows on line 3"),
        ("a.jsonl", '{"text":"a"}\n{"text":"b', "line 2: .*the file ends before the row does"),
        ("a.jsonl", '{"text":"a"}\n"b"\n', "line 2: expected a row.*'\"b\"'"),
        ("a.jsonl", '{"text":"a","text":"b"}', "line 1: the key 'text' appears twice"),
        ("a.jsonl", '{"text":' + "[" * 100_000, "line 1: .*nested too deeply"),
        ("a.jsonl", '{"text":"a"}\n{"text":"b\\ud83d"}', "line 2: .*half of a character"),
        ("a.jsonl", '{"text":["a"]}', "line 1: the column 'text' holds a list"),
        ("a.json", '[{"text":"a"},\n{"text":"b"}', "line 2: expected a comma.*end of the file"),
        ("a.csv", 'text\nfine\n"open\nmore\n', "line 3: a quote in this row is not closed"),
        ("a.csv", 'text\nfine\n"open\n"next"\n', "line 3: a quote in this row is not closed"),
        ("a.csv", 'text,id\n"two\nlines",1\na,b,2\n', "line 4: the row has 3 cell"),
        ("a.csv", "prompt,completion\na\n", "line 2: the row has 1 cell"),
        ("a.csv", "text,text\na,b\n", "line 1: the column 'text' appears twice"),
        ("a.csv", 'prompt\tcompletion\n"a\tb\nc"\td\n', "line 2: this may be one row.* or 2 rows"),
        ("a.txt", "one\ntwo\ncafé".encode("latin-1"), "line 3: the bytes after 'caf' are not UTF-8"),
        ("a.txt", b"one\ntwo\0three\n", "line 2: the bytes after 'two' are not UTF-8"),
        ("a.txt", "abc".encode("utf-16")[:-1], "line 1: the bytes after 'ab' are not UTF-16"),
        ("a.txt", b"PAR1\x15\x04", "is a Parquet file"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\noid sha256:0", "is only a Git LFS pointer"),
        ("a.json", '{"data": [{"text": "a"}]}', "line 1: the file is one object around a list.*field: data"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_named_with_its_line(project, name, content, message):
    project.write(name, content)
    with pytest.raises(UserError, match=f"{name},? {message}"):
        project.prepare(source=kind_of(name))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.dictionaries(st.text(max_size=3), st.text() | st.none() | st.booleans()), max_size=5),
    block=st.integers(1, 40),
    as_array=st.booleans(),
)
def test_json_is_the_same_wherever_the_blocks_end(tmp_path_factory, rows, block, as_array):
    lines = [json.dumps(row) for row in rows]
    file = tmp_path_factory.getbasetemp() / "blocks.json"
    file.write_text("[" + ",\n".join(lines) + "]" if as_array else "\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "PIECE_SIZE", block)
        assert [(row.line, row.cells) for row in read_json(File.at(file))] == list(enumerate(rows, start=1))
        assert list(File.at(file).lines()) == file.read_text().splitlines(keepends=True)


def test_files_are_utf8_under_any_locale(project):
    project.write("rows.jsonl", CLEAN["rows.jsonl"])
    script = (
        "from infctx.data.prepare import prepare_data; from infctx.config.data import DataOptions;"
        f"prepare_data(DataOptions(**{project.keys()!a}), None)"
    )
    ascii_locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script], env=ascii_locale, check=True)
    assert project.shown(skip_datapath_setup=True)[0] == "___好,\n的$"
