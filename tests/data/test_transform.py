from itertools import repeat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infctx.config.data import DataOptions
from infctx.data import types
from infctx.data.holdout import split_rows
from infctx.data.sources.open import open_source
from infctx.data.sources.row import Source
from infctx.data.stats import DatasetStats
from infctx.data.transform import SourceRows, shape
from infctx.data.types import Tokenized
from infctx.errors import UserError
from infctx.tokenizer import load_tokenizer

# Each document is a list of pieces, and each piece a mask.
DOCUMENTS = st.lists(st.lists(st.lists(st.booleans(), max_size=9), min_size=1, max_size=3), max_size=8)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(DOCUMENTS, st.sampled_from([0, 2, 3, 7]), st.integers(0, 4), st.integers(-1, 6), st.sampled_from([-1, 6, 12]))
@pytest.mark.parametrize("join", [True, False])
def test_every_token_is_kept_once_under_its_mask_or_counted(join, documents, size, prefix, least, most):
    pieces, whole, position = [], [], 0
    for masks in documents:
        first = position
        for number, mask in enumerate(masks, 1):
            pieces.append(Tokenized(position + np.arange(len(mask)), np.array(mask, bool), number < len(masks)))
            position += len(mask)
        flat = [trained for mask in masks for trained in mask]
        whole.append([(first + at, trained and at >= prefix) for at, trained in enumerate(flat)])
    rows = [row for row in whole if least <= len(row) and not 0 < most < len(row)]
    outside_limits = len(whole) - len(rows)
    if size:
        texts = [[token for row in rows for token in row]] if join else rows
        chunks = (text[start : start + size] for text in texts for start in range(0, len(text), size))
        rows = [[(token, trained and at >= prefix) for at, (token, trained) in enumerate(chunk)] for chunk in chunks]
    kept = [row for row in rows if any(trained for _, trained in row[1:])]

    account = DatasetStats()
    limits = {"min_token_size": least, "max_token_size": most, "data_prefix_skip_mask": prefix}
    options = DataOptions(text_rechunk_force=True, text_rechunk_size=size, text_rechunk_join=join, **limits)
    shaped = shape(pieces, 0, options, account)
    assert [list(zip(row.tokens.tolist(), row.mask.tolist(), strict=True)) for row in shaped] == kept
    assert (account.kept, account.dropped.total()) == (len(kept), outside_limits + len(rows) - len(kept))


def test_books_are_cut_one_by_one(project):
    for name, text in enumerate(["abcdefghij", "klm", "nopqr", "stuv", "abcdefghij", "wx"]):
        project.write(f"{name}.txt", text)
    keys = {"source": "text", "text_rechunk_size": 4, "text_rechunk_join": False}
    first = ["abcd", "efgh", "ij$"]
    assert project.shown(**keys) == [*first, "klm$", "nopq", "r$", "stuv", *first, "wx$"]


def test_the_end_token_ends_a_book_within_a_text_file():
    tokens = np.array([1, 2, 0, 3, 4, 5, 6, 7, 0])
    options = DataOptions(source="text", text_rechunk_size=4, text_rechunk_join=False)
    rows = shape([Tokenized(tokens, np.ones(9, bool))], 0, options, DatasetStats())
    assert [row.tokens.tolist() for row in rows] == [[1, 2, 0], [3, 4, 5, 6], [7, 0]]


def test_an_excerpt_of_a_book_is_not_validated_on(project):
    book = "".join(f"{n} " for n in range(400))
    project.write("book.txt", book)
    (held_out := project.root / "held_out.txt").write_text(book[7:307] + "Other text.")
    keys = {"source": "text", "text_rechunk_size": 300, "text_rechunk_join": False}
    assert project.show(project.prepare(**keys, validation_data_dir=str(held_out)).test) == ["Other text.$"]


def test_an_endless_document_is_rechunked_as_it_arrives():
    pieces = repeat(Tokenized(np.arange(5), np.ones(5, bool), continues=True))
    options = DataOptions(data_path="x", text_rechunk_force=True, text_rechunk_size=7, min_token_size=12)
    assert next(shape(pieces, 0, options, DatasetStats())).tokens.tolist() == [0, 1, 2, 3, 4, 0, 1]


@pytest.mark.parametrize(
    ("offset", "length", "rows"),
    [
        (0.5, 0.25, range(50, 75)),
        (50, 20, range(50, 70)),
        (0.29, -1, range(29, 100)),
        (-1, 3.0, range(3)),
        (90, 0.5, range(90, 100)),
    ],
)
def test_offset_and_length_choose_source_rows_once(project, offset, length, rows):
    project.write_texts(*(f"r{n}" for n in range(100)))
    assert project.shown(dataset_offset=offset, dataset_length=length) == [f"r{n}$" for n in rows]


def test_no_row_after_dataset_length_is_read(project):
    project.write_texts("aa", "bb", "cc")
    options = DataOptions(**project.keys(dataset_length=2))
    rows = iter(open_source(options))
    source = Source([], lambda: rows)
    assert len(list(SourceRows(source, options, load_tokenizer("bytes")).train(DatasetStats()))) == 2
    assert len(list(rows)) == 1


def test_the_prefix_mask_covers_every_format_and_every_chunk(project):
    project.write_rows({"code": "abcde"}, {"prompt": "f", "completion": "ghi"}, {"text": "jkl"})
    keys = {"custom_text_key": "code", "data_prefix_skip_mask": 2}
    assert project.shown(**keys) == ["__cde$", "__hi$", "__l$"]
    assert project.shown(**keys, text_rechunk_force=True, text_rechunk_size=9) == ["__cde$__h", "____l$"]


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        ({"sort_by_length": True}, ["b$", "aa$", "dd$", "ccc$"]),
        ({"sort_by_length": True, "sort_asc": False}, ["ccc$", "aa$", "dd$", "b$"]),
        ({"reverse_train_dataset_before_save": True}, ["dd$", "ccc$", "b$", "aa$"]),
        ({"reverse_train_dataset_before_save": True, "sort_by_length": True}, ["ccc$", "dd$", "aa$", "b$"]),
    ],
)
def test_only_the_training_rows_are_reordered(project, keys, rows):
    project.write_texts("aa", "b", "ccc", "dd", "yy", "z")
    assert project.shown(**keys, test_split=2) == [*rows, "yy$", "z$"]
    assert project.prepare(source=None).is_sorted == ("sort_by_length" in keys)


def test_the_splits_are_swapped_when_opened(project, caplog):
    project.write_texts("a", "b", "c")
    plain = project.prepare(sort_by_length=True)
    swapped = project.prepare(sort_by_length=True, dataloader_swap_train_test_split=True)
    assert (project.show(swapped.train), project.show(swapped.test)) == (["c$"], ["a$", "b$"])
    assert (swapped.is_sorted, caplog.text.count("Building")) == (False, 1)
    assert swapped.fingerprint != plain.fingerprint


def test_a_sources_own_test_rows_are_shaped_but_neither_skipped_nor_packed(project, caplog):
    project.write_texts("skip", "aa", "bb")
    held_out = project.root / "held_out.jsonl"
    held_out.write_text('{"text": "xx"}\n{"text": "far too long"}\n{"text": "yy"}\n')
    keys = {"validation_data_dir": str(held_out), "max_token_size": 5, "dataset_offset": 1, "test_split": 5}
    assert project.shown(**keys, packing_enable=True, packing_in_sequence=True) == ["aa$_b$", "xx$", "yy$"]
    assert "validation data: read 3 rows (3 as text); dropped 1 rows longer" in caplog.text
    assert "data.test_split has no effect" in caplog.text

    held_out.write_text('{"text": "far too long"}\n')
    assert project.shown(**keys | {"test_split": 1}) == ["aa$", "bb$"]
    assert "holds out training rows instead" in caplog.text


def test_the_account_survives_saving(project):
    project.write_rows({"text": "skip"}, {"prompt": "qq", "completion": "a"}, {"text": "far too long"}, {"text": "zz"})
    project.prepare(dataset_offset=1, max_token_size=5)
    assert project.prepare(source=None).describe().splitlines()[:10] == [
        "Source data:",
        "  skipped the first 1 rows (data.dataset_offset is 1)",
        "  read 3 rows (2 as text, 1 as prompt/completion)",
        "  dropped 1 rows longer than data.max_token_size (5)",
        "  kept 2 rows",
        "  held out 1 of them for validation (data.test_split)",
        "For training:",
        "  1 row",
        "  4 tokens: 2 trained, 2 masked (only read)",
        "  tokens in a row: shortest 4; 10% 4; median 4; 90% 4; 99% 4; longest 4",
    ]


def test_the_result_does_not_depend_on_how_the_work_is_divided(project, monkeypatch):
    project.write_rows(*({"prompt": f"q{n}", "completion": "a" * (n % 7 + 1)} for n in range(60)))
    keys = {"text_rechunk_force": True, "text_rechunk_size": 16, "test_split_shuffle": True}
    at_once = project.shown(**keys)
    monkeypatch.setattr(types, "_BATCH_SIZE", 20)
    assert project.shown(**keys, data_path=str(project.root / "other"), processing_max_batch_size=3) == at_once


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


def test_a_corpus_shorter_than_one_chunk_is_trained_without_validation(project, caplog):
    project.write("a.txt", "tiny")
    data = project.prepare(source="text")
    assert (project.show(data.train), len(data.test)) == (["tiny$"], 0)
    assert "There is no validation" in caplog.text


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
        ("abc", {"dataset_offset": 5}, "skipped the first 1 rows .data.dataset_offset is 5"),
        ("abc", {"dataset_length": 0.5}, "no more than 0 rows .data.dataset_length is 0.5"),
        ("abc", {"data_prefix_skip_mask": 9}, "after the first 9 .data.data_prefix_skip_mask"),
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
    train, test = split_rows(np.arange(100, dtype=np.uint64), DataOptions(data_path="x", test_split=test_split))
    assert [*train, *test] == list(range(100))
    assert len(test) == held_out


def test_a_shuffled_split_is_that_of_the_datasets_library():
    from datasets import Dataset

    expected = Dataset.from_dict({"row": range(50)}).train_test_split(test_size=5, seed=42)
    options = DataOptions(data_path="x", test_split=5, test_split_shuffle=True)
    train, test = split_rows(np.arange(50, dtype=np.uint64), options)
    assert (train.tolist(), test.tolist()) == (list(expected["train"]["row"]), list(expected["test"]["row"]))


def test_a_real_corpus_survives_whole(project, assets):
    corpus = assets / "data" / "tinyshakespeare.txt"
    data = project.prepare(source="text", source_data_dir=str(corpus), tokenizer="world")
    tokens = np.concatenate([sample.tokens for split in (data.train, data.test) for sample in split])
    assert "".join(load_tokenizer("world").stream(tokens)) == corpus.read_text() + "<|endoftext|>"
    assert set(data.train.lengths) == {2048}
