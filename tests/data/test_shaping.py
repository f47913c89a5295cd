import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.data import batching
from infctx.data.account import Account
from infctx.data.formats import Span
from infctx.data.shaping import rechunk, split_rows
from infctx.data.tokens import tokenize
from infctx.errors import UserError
from infctx.options.data import DataOptions
from infctx.tokenizer import load_tokenizer

# Capitals are trained and small letters masked, so that a token tells what its mask must be.
SPANS = st.builds(Span, st.text("ABC"), st.just(True)) | st.builds(Span, st.text("abc"), st.just(False))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(documents=st.lists(st.lists(SPANS, max_size=4), min_size=1, max_size=8), size=st.integers(2, 20))
def test_rechunking_keeps_every_token_once_and_under_its_mask(documents, size):
    chunks = list(rechunk(tokenize(documents, load_tokenizer("bytes"), True), size, Account()))
    expected = "".join("".join(span.text for span in spans) + "\0" for spans in documents)
    assert np.concatenate([chunk.tokens for chunk in chunks]).tolist() == list(expected.encode())
    assert np.concatenate([chunk.mask for chunk in chunks]).tolist() == [not c.islower() for c in expected]
    assert all(len(chunk.tokens) == size for chunk in chunks[:-1])
    assert 0 < len(chunks[-1].tokens) <= size


def test_the_result_does_not_depend_on_how_the_work_is_divided(project, monkeypatch):
    project.write_rows(*({"prompt": f"q{n}", "completion": "a" * (n % 7 + 1)} for n in range(60)))
    keys = {"text_rechunk_force": True, "text_rechunk_size": 16, "test_split_shuffle": True}
    at_once = project.shown(**keys)
    monkeypatch.setattr(batching, "_BATCH_SIZE", 20)
    assert project.shown(**keys, data_path=str(project.root / "other")) == at_once


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        ({}, ["abcd", "e$fg", "h$"]),
        ({"add_end_token": False}, ["abcd", "efgh"]),
        ({"text_rechunk_size": 3}, ["abc", "de$", "fgh"]),
        ({"text_rechunk_size": 0}, ["abcde$", "fgh$"]),
        ({"text_rechunk_auto": False}, ["abcde$", "fgh$"]),
        ({"text_rechunk_auto": False, "text_rechunk_force": True}, ["abcd", "e$fg", "h$"]),
        ({"min_token_size": 4, "max_token_size": 4}, ["abcd", "e$fg"]),
    ],
)
def test_text_is_rechunked_and_then_limited(project, keys, rows):
    project.write("a.txt", "abcde")
    project.write("b.txt", "fgh")
    assert project.shown(**{"source": "text", "text_rechunk_size": 4, **keys}) == rows


def test_rows_are_limited_and_then_rechunked(project, caplog):
    project.write_rows({"text": "a"}, {"prompt": "bbbb", "completion": "c"}, {"text": "dd"}, {"text": "eeeeee"})
    keys = {"min_token_size": 3, "max_token_size": 6}
    assert project.shown(**keys) == ["____c$", "dd$"]
    assert project.shown(**keys, text_rechunk_force=True, text_rechunk_size=3) == ["_c$", "dd$"]
    for reason in ("rows shorter than data.min_token_size (3)", "rows longer than data.max_token_size (6)", "chunks"):
        assert f"1 {reason}" in caplog.messages[-2]


def test_short_rows_are_all_kept(project):
    project.write_texts(*(f"row {n}" for n in range(18)))
    assert project.shown() == [f"row {n}$" for n in range(18)]


def test_a_corpus_shorter_than_one_chunk_trains_and_validates_on_its_one_row(project, caplog):
    project.write("a.txt", "tiny")
    assert project.shown(source="text") == ["tiny$", "tiny$"]
    assert "serves for both training and validation" in caplog.text


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("ab\ncd", {"min_token_size": 9}, r"shorter than data.min_token_size \(9\)"),
        (
            "abcdefg",
            {"text_rechunk_size": 4, "max_token_size": 3},
            "text_rechunk_size 4 longer than data.max_token_size",
        ),
        ("a", {"add_end_token": False}, "data.add_end_token is false"),
        ("", {}, "source_data_dir.*1 rows whose text is empty"),
        ("abcdefg", {"text_rechunk_size": 2, "test_split": 4}, "test_split is 4, which holds out 4 of 4"),
        ("abcdefg", {"text_rechunk_size": 2, "test_split": 1.0}, "test_split is 1.0, which holds out 4 of 4"),
    ],
)
def test_when_nothing_is_left_the_setting_is_named(project, content, keys, message):
    project.write("a.txt", content)
    with pytest.raises(UserError, match=message):
        project.prepare(source="text", **keys)


@pytest.mark.parametrize(
    ("test_split", "held_out"), [(0.07, 7), (0.011, 2), (1, 1), (30, 30), (0, 1), (0.0, 1), (-1, 1)]
)
def test_the_last_rows_are_held_out(test_split, held_out):
    train, test = split_rows(100, DataOptions(data_path="x", test_split=test_split))
    assert [*train, *test] == list(range(100))
    assert len(test) == held_out


def test_a_shuffled_split_is_that_of_the_datasets_library():
    from datasets import Dataset

    expected = Dataset.from_dict({"row": range(50)}).train_test_split(test_size=5, seed=42)
    train, test = split_rows(50, DataOptions(data_path="x", test_split=5, test_split_shuffle=True))
    assert (train.tolist(), test.tolist()) == (list(expected["train"]["row"]), list(expected["test"]["row"]))


def test_a_real_corpus_survives_whole(project, assets):
    corpus = assets / "data" / "tinyshakespeare.txt"
    data = project.prepare(source="text", source_data_dir=str(corpus), tokenizer="world")
    tokens = np.concatenate([sample.tokens for split in (data.train, data.test) for sample in split])
    assert "".join(load_tokenizer("world").stream(tokens)) == corpus.read_text() + "<|endoftext|>"
    assert set(data.train.lengths) == {2048}
