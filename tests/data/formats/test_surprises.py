"""Data that could be trained in another way than was meant, with nothing to show it."""

import gzip
import json
import lzma
import zipfile
from collections import Counter
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infctx.config.data import DataOptions
from infctx.data.stats import DatasetStats
from infctx.data.streaming import StreamedData
from infctx.errors import UserError
from tests.data.rows import shown

TWO_ROWS = b'{"text": "a"}\n{"text": "b"}\n'
ROUND = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


def test_a_row_without_its_answer_is_a_pair_or_is_dropped():
    account, asked = DatasetStats(), {"instruction": "i", "input": "x"}
    lacking = asked, {**asked, "output": " "}, {"instruction": "i", "output": "", "text": "i"}
    assert shown({**asked, "output": "", "prompt": "p", "completion": "c"}, *lacking, account=account) == ["«p»c$"]
    assert account.dropped == {"rows whose 'output' is empty": 3}


@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks", "loss_mask"])
def test_masks_beside_token_ids(project, column):
    row = {"input_ids": [97, 98, 99, 100], "attention_mask": [1, 1, 1, 0]}
    project.write_rows({**row, column: [0, 0, 1, 1]}, {**row, column: [0.0, 1.0, 0.0, 1.0]})
    assert project.shown() == ["__c_", "_b__"]


@pytest.mark.parametrize("field", ["train", "loss"])
def test_an_answer_marked_as_not_trained(field):
    turns = [ROUND[0], {**ROUND[1], field: False}, ROUND[0], {**ROUND[1], field: True}]
    assert shown({"messages": turns}) == ["«User: q\n\nAssistant: a\n\nUser: q\n\nAssistant:» a$"]


def test_names_that_a_mask_lacks_are_named_once(caplog):
    row, late = {"conversation": [{"q": "a", "r": "b"}]}, {"conversation": [{"answer": "7", "q": "a", "r": "b"}]}
    keys = {"conversation_format": "iopairs", "conversation_input_key_mask": {"q": False, "r": True}}
    assert shown(row, late, late, **keys)[1] == "7«a»b$"
    (warning,) = caplog.messages
    assert warning.startswith("line 2: data.conversation_input_key_mask does not list ['answer']")


def test_nan_is_an_empty_cell(project):
    project.write_texts("a", float("nan"), "NaN")
    assert project.shown() == ["a$", "NaN$"]
    pq.write_table(pa.table({"text": [1.5, float("nan"), 2.5]}), project.source / "a.parquet")
    assert project.shown(source="parquet") == ["1.5$", "2.5$"]


@pytest.mark.parametrize("copy", ["zip", "xz", "link"])
def test_a_file_is_not_read_twice(project, copy):
    if copy == "xz":
        project.write("a.jsonl.gz", gzip.compress(TWO_ROWS))
        project.write("a.jsonl.xz", lzma.compress(TWO_ROWS))
    elif copy == "link":
        (project.source / "latest.jsonl").symlink_to(project.write("a.jsonl", TWO_ROWS))
    else:
        with zipfile.ZipFile(project.source / "a.zip", "w") as archive:
            archive.write(project.write("a.jsonl", TWO_ROWS), "a.jsonl")
    with pytest.raises(UserError, match="trained twice"):
        project.prepare()


def test_archives_may_hold_other_files_of_the_same_name(project):
    project.write("a.jsonl", TWO_ROWS)
    for name in "cd":
        with zipfile.ZipFile(project.source / f"{name}.zip", "w") as archive:
            archive.writestr("a.jsonl", json.dumps({"text": name}))
    assert project.shown() == ["a$", "b$", "c$", "d$"]


@pytest.mark.parametrize("length", [-1, 5])
def test_a_misspelt_column_in_a_long_source(project, length):
    project.write_rows(*[{"text": "t", "body": "b"}] * 10_001)
    with pytest.raises(UserError, match="Did you mean 'body'"):
        project.prepare(custom_text_key="bdy", dataset_length=length)


def test_numbers_and_texts_of_digits_stay_as_typed(project):
    call = {"role": "assistant", "function_call": {"name": "1", "arguments": {"zip": "12345", "n": 2}}}
    project.write_rows({"messages": '[{"role": "assistant", "content": 1.50}]'}, {"messages": [call]})
    price, called = project.shown()
    assert price.endswith(" 1.50$")
    assert '{"name":"1","arguments":{"zip":"12345","n":2}}' in called


def test_a_completion_of_spaces_is_empty():
    assert shown({"prompt": "a", "completion": " "}) == []


def test_what_a_file_manager_leaves_does_not_block_a_build(project):
    project.data_path.mkdir()
    for texts in ("ab", "cde"):
        (project.data_path / ".DS_Store").touch()
        (project.data_path / "Thumbs.db").touch()
        project.write_texts(*texts)
        assert len(project.shown()) == len(texts)


@pytest.mark.parametrize(("train", "test"), [("part-1.txt", "held.txt"), ("part-1.py", "part-2.py")])
def test_data_files_and_a_validation_directory(project, train, test):
    project.write(train, "a")
    held = project.write(f"held/{test}", "b").parent
    keys = {"source": "text", "source_dataset_params": {"data_files": "part-*"}, "validation_data_dir": str(held)}
    assert project.shown(**keys) == ["a$", "b$"]


@pytest.mark.parametrize(("column", "keys"), [("conversation", {}), ("log", {"chat_key": "log"})])
def test_a_chat_column_marks_the_header(project, column, keys):
    cell = json.dumps(ROUND).replace('"', '""')
    project.write("a.csv", f'My chats\nid,{column}\n1,"{cell}"\n2,"{cell}"\n')
    assert len(project.shown(source="csv", **keys)) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"dataset_length": 0}, "all rows are used"), ({"multi_column_keys": ["prompt", "completion"]}, "[false, true]")],
)
def test_keys_that_surprise(keys, message, caplog):
    shown({"prompt": "a", "completion": "b"}, **keys)
    (warning,) = caplog.messages
    assert message in warning


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("kind", "content", "warning"),
    [
        ("csv", "My title\ntext,id\n" + "a,1\n" * 4, "Skipped as a title"),
        ("json", '{"text": "a", "input_ids": [1]}\n' * 4, "tokenized anew"),
    ],
)
def test_a_warning_is_given_once_however_often_the_source_is_read(project, caplog, streaming, kind, content, warning):
    project.write(f"a.{kind}", "")
    project.write(f"b.{kind}", content)
    if streaming:
        stream = StreamedData(DataOptions(**project.keys(source=kind, streaming=True)), None)
        assert len(list(islice(stream.samples(None, 0), 12))) == 12
    else:
        project.prepare(source=kind, dataset_length=0.9)
    assert warning in caplog.text
    assert "holds no rows" in caplog.text
    assert set(Counter(caplog.messages).values()) == {1}
