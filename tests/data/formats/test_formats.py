import json
import random
import re
from itertools import count

import numpy as np
import pytest
import yaml
from jsonargparse import ArgumentParser

from infctx.config.data_format import ConversationOptions, MultiColumnOptions
from infctx.data.checks import check_columns
from infctx.data.stats import DatasetStats
from infctx.errors import UserError
from tests.data.rows import Row, built_in, documents, encoded, options, random_text, shown, tokenizer_called

PAIRS = [{"prompt": "2+2=", "completion": "4"}, {"prompt": "Hi", "completion": " there"}]
ABC = {"a": "do", "b": "ctx", "c": "ans"}
COLUMNS = {
    "multi_column_keys": ["a", "b", "c"],
    "multi_column_prefix": ["A:", "B:", "C:"],
    "multi_column_suffix": ["a;", "b;", "c;"],
    "multi_column_separator": "|",
    "multi_column_train_mask": [False, False, True],
}
IOPAIRS = {
    "conversation_format": "iopairs",
    "conversation_input_key_prefix_map": {"input": "U:", "output": "A:"},
    "conversation_input_key_mask": {"input": False},
}
SENDER = {
    "conversation_format": "sender",
    "conversation_key": "talk",
    "conversation_sender_key": "who",
    "conversation_input_key_map": {"say": "|{sender}:"},
    "conversation_sender_value_map": {"me": "U", "it": "A"},
    "conversation_sender_mask": {"me": 0, "it": 1},
}
TALK = [{"who": "me", "say": "hi"}, {"who": "it", "say": "yo"}]


def test_each_answer_is_trained_with_one_end_token():
    assert shown(*PAIRS) == ["«2+2=»4$", "«Hi» there$"]
    assert shown(*PAIRS, disable_prompt_completion_mask=True) == ["2+2=4$", "Hi there$"]
    assert shown(*PAIRS, add_end_token=False) == ["«2+2=»4", "«Hi» there"]


def test_a_written_end_token_is_not_doubled():
    (row,) = encoded([{"text": "Hello<|endoftext|>"}], built_in("world"))
    assert row.tokens.tolist() == [33155, 0]


def test_no_token_spans_prompt_and_completion():
    (row,) = encoded([{"prompt": "Hello ", "completion": "Hello"}], built_in("world"))
    assert (row.tokens.tolist(), row.mask.tolist()) == ([33155, 33, 33155, 0], [False, False, True, True])
    assert (row.tokens.dtype, row.mask.dtype) == (np.int32, bool)


def test_formats_mix_and_are_counted():
    account = DatasetStats()
    rows = [PAIRS[0], {"text": "plain"}, {**PAIRS[0], "text": "no"}, {"prompt": None, "completion": "", "text": "t"}]
    empty = [{"prompt": "a", "completion": ""}, {"text": None}, {"text": " "}, {}, {"id": "1", "messages": []}]
    assert shown(*rows, *empty, account=account) == ["«2+2=»4$", "plain$", "«2+2=»4$", "t$"]
    assert (account.rows_read, account.rows_by_format) == (9, {"prompt/completion": 2, "text": 2})
    assert account.dropped == {"rows whose text is empty": 4, "rows whose completion is empty": 1}


def test_custom_text_key_comes_first():
    rows = {"text": "a"}, {"code": "b", "text": "no", "instruction": "no", "output": "no"}
    assert shown(*rows, custom_text_key="code") == ["a$", "b$"]


def test_column_names_match_in_any_case():
    assert shown({" Prompt": "a", "COMPLETION ": "b", "id": "1", "ID": "2"}) == ["«a»b$"]
    assert shown({"a": "x", "B": "y"}, multi_column_keys=["A", "b"]) == ["xy$"]


def test_tokenized_rows_are_left_as_they_are():
    ids = np.array([97, 98, 99], np.uint16)
    rows = {"input_ids": ids}, {"input_ids": ids, "attention_mask": np.array([0, 1, 0])}
    assert shown(*rows) == ["abc", "«a»b«c»"]
    assert encoded(rows, built_in("binidx"))[0].tokens.dtype == np.int32


def test_default_columns():
    full, short = {"instruction": "i", "input": "x", "output": "o"}, {"instruction": "i", "input": "", "output": "o"}
    assert shown(full, short) == ["Instruction:\ni\n\nInput:\n«x»\n\nOutput:\no$", "Instruction:\ni\n\nOutput:\no$"]
    assert shown(short, multi_column_train_mask=[0, 0, 1]) == ["Instruction:\n«i»\n\nOutput:\no$"]
    assert shown({**full, "text": "t"}, multi_column_keys=[]) == ["t$"]
    assert shown(full, {**full, "output": None}) == shown(full)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "A:«do»a;|B:«ctx»b;|C:ansc;$"),
        ({"multi_column_train_mask": [1, 0, 1]}, "A:doa;|B:«ctx»b;|C:ansc;$"),
        ({"multi_column_train_mask": None}, "A:doa;|B:ctxb;|C:ansc;$"),
        ({"multi_column_prefix": [None, "B:", "C:"], "multi_column_suffix": None}, "«do»|B:«ctx»|C:ans$"),
    ],
)
def test_named_columns(keys, expected):
    assert shown(ABC, **COLUMNS | keys) == [expected]


def test_rows_that_lack_columns_fall_back_or_are_counted():
    account = DatasetStats()
    rows = {"id": "1", "c": "x"}, {**ABC, "c": ""}, {"a": "x", "text": "t"}, {"a": "1.50", "c": True}
    assert shown(*rows, account=account, **COLUMNS) == ["t$", "A:«1.50»a;|C:truec;$"]
    assert list(account.dropped) == [
        "rows with fewer than two of data.multi_column_keys filled",
        "rows whose 'c' is empty",
    ]


def test_escapes_are_read_with_one_warning(caplog):
    keys = {"multi_column_keys": ["a", "b"], "multi_column_prefix": [r"A\t", r"\\n\d"], "multi_column_separator": r"\n"}
    assert shown({"a": r"\n", "b": "y"}, **keys) == ["A\t\\n\n\\n\\dy$"]
    (notice,) = caplog.messages
    assert "data.multi_column_prefix, data.multi_column_separator" in notice


def test_iopairs():
    row = {"conversation": [{"input": "hi", "output": "yo"}, {"output": "b", "input": None, "answer": "c"}]}
    assert shown(row, **IOPAIRS) == ["U:«hi»A:yoA:bc$"]
    keys = {"conversation_sender_suffix": {"input": ";", "output": "."}, "conversation_end_of_conversation": "END"}
    assert shown({"conversation": row["conversation"][:1]}, **IOPAIRS, **keys) == ["U:«hi»;A:yo.END$"]


@pytest.mark.parametrize("suffix", [None, {}, {"me": None}])
def test_sender_needs_no_suffix(suffix):
    assert shown({"talk": TALK}, **SENDER, conversation_sender_suffix=suffix) == ["|U:«hi»|A:yo$"]


def test_sender():
    account = DatasetStats()
    talks = [*TALK, {"who": "other", "say": "!"}], [*TALK, TALK[0]], TALK[:1], json.dumps(TALK)
    result = shown(*({"talk": talk} for talk in talks), {"text": "t"}, account=account, **SENDER)
    assert result == ["|U:«hi»|A:yo!$", "|U:«hi»|A:yo|U:«hi$»", "|U:«hi»|A:yo$", "t$"]
    assert account.dropped == {"conversations with no text that data.conversation_sender_mask trains": 1}


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"code": "a", "text": "b"}, {"custom_text_key": "cod"}, "custom_text_key is 'cod'.*Did you mean 'code'"),
        ({"code": "a"}, {"custom_text_key": "cod"}, "custom_text_key is 'cod'.*Did you mean 'code'"),
        ({"Text": "a", "text ": "b"}, {}, "'Text' and 'text ' differ only"),
        ({"text": ["a"]}, {}, "the column 'text' holds a list"),
        ({"text": "\ud83d"}, {}, "half of a character"),
        ({"a;b": "c;d"}, {}, "delimiter"),
        ({"input": "a", "target": "b"}, {}, r'multi_column_keys: \["input", "target"\]'),
        ({"instruction": "a", "input": "b", "gold": "c"}, {}, "no row has the column 'output'"),
        ({"a": "1", "bb": "2", "cc": "3"}, {"multi_column_keys": ["a", "bbb", "cc"]}, "Did you mean 'bb'"),
        ({"input_ids": np.arange(3), "attention_mask": np.ones(2)}, {}, "'attention_mask' has 2 entries for 3"),
        ({"input_ids": np.array([2**32])}, {}, "is not a token id"),
        (ABC, COLUMNS | {"multi_column_train_mask": [True, False]}, "data.multi_column_train_mask .* 2 entries"),
        (ABC, COLUMNS | {"multi_column_train_mask": []}, "data.multi_column_train_mask .* 0 entries"),
        (ABC, COLUMNS | {"multi_column_train_mask": [0, 0, 0]}, "no column would be trained"),
        (ABC, COLUMNS | {"multi_column_train_mask": [0, 2, 1]}, "data.multi_column_train_mask holds 2"),
        (ABC, COLUMNS | {"multi_column_prefix": ["A"]}, "data.multi_column_prefix"),
        ({}, {"conversation_key": "talk"}, "needs data.conversation_format"),
        ({}, {"conversation_format": "iopair"}, "Did you mean 'iopairs'"),
        ({}, {"conversation_format": "sender"}, "needs data.conversation_sender_key"),
        ({}, {"conversation_format": "iopairs", "conversation_sender_mask": {"a": 0}}, "masks nothing"),
        ({"talk": [{"from": "me", "say": "a"}]}, SENDER, "in turn 1 of 'talk', .*conversation_sender_key"),
        ({"talk": [{"who": "me", "value": "a"}]}, SENDER, "conversation_input_key_map"),
    ],
)
def test_a_row_is_never_trained_some_other_way(row, keys, message):
    with pytest.raises(UserError, match=message):
        shown(row, **keys)


def test_the_keys_that_an_error_suggests_work():
    row = {"id": "1", "question": "q", "answer": "a", "source": "s"}
    with pytest.raises(UserError, match="line 2: ") as error:
        shown({"text": "t"}, row)
    keys = yaml.safe_load("\n".join(line for line in str(error.value).splitlines() if line.startswith("  ")))
    assert shown(row, **keys) == ["Question:\n«q»\n\nAnswer:\na$"]


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"text": "t"}, COLUMNS, "no row is read as multi-column: data.multi_column_keys"),
        ({"text": "t"}, SENDER, "no row is read as sender"),
        ({"text": "t"}, {"chat_user_prefix": "Q: "}, "data.chat_user_prefix"),
        ({"text": "t"}, {"disable_prompt_completion_mask": True}, "data.disable_prompt_completion_mask"),
        ({"a": "1", "bb": "2", "c": "3"}, COLUMNS, "no row has the column 'b'.*Did you mean 'bb'"),
        ({"talk": TALK}, SENDER | {"conversation_sender_mask": {"me": 0}}, r"does not list \['it'\]"),
        ({"talk": TALK}, SENDER | {"conversation_input_key_mask": {"a": 0}}, "input_key_mask has no effect"),
    ],
)
def test_idle_keys_warn(row, keys, message, caplog):
    shown(row, **keys)
    (warning,) = caplog.messages
    assert re.search(message, warning)


def test_an_endless_source_is_read_lazily(caplog):
    rows = (Row({"text": "t"}, line) for line in count())
    check_columns(rows, options())
    assert next(rows).line == 1
    check_columns(rows, options(custom_text_key="code"))
    assert "none of the first 10,000 rows" in caplog.text
    assert next(documents(rows)).tokens.tolist() == [116, 0]


@pytest.mark.parametrize("text", ["---", "\n### ", "User: ", ""])
def test_values_pass_the_parser_unchanged(text):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(MultiColumnOptions)
    parser.add_class_arguments(ConversationOptions)
    keys = {
        "multi_column_train_mask": [0, 1, True],
        "multi_column_prefix": [text, None],
        "multi_column_separator": text,
        "conversation_end_of_conversation": text,
        "conversation_sender_mask": {"me": 0},
    }
    parsed = parser.parse_string(yaml.safe_dump(keys))
    assert {key: parsed[key] for key in keys} == keys


@pytest.mark.parametrize("name", ["bytes", "world", "bpe"])
def test_masks_stay_on_their_tokens(name, tmp_path):
    rng, tokenizer = random.Random(0), tokenizer_called(name, tmp_path)
    for _ in range(20):
        mask = [rng.random() < 0.5, rng.random() < 0.5, True]
        rows = [{key: random_text(rng, rng.randrange(9)) + "x" for key in "abc"} for _ in range(5)]
        results = encoded(rows, tokenizer, **COLUMNS | {"multi_column_train_mask": mask})
        for row, result in zip(rows, results, strict=True):
            masked = [
                token
                for key, train in zip("abc", mask, strict=True)
                if not train
                for token in tokenizer.encode(row[key])
            ]
            assert result.tokens[~result.mask].tolist() == masked
            assert "".join(tokenizer.stream(result.tokens[:-1])) == "A:{a}a;|B:{b}b;|C:{c}c;".format(**row)
