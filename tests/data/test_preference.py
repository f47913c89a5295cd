"""Rows for preference tuning: what is compared, what is dropped, and what is held out."""

import json
from itertools import groupby

import numpy as np
import pytest

from infctx.config.load import load_config
from infctx.data.datapack.config import read_datapack
from infctx.data.prepare import prepare_data
from infctx.data.preview import first_rows, render_answers
from infctx.errors import UserError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


START = [user("A?"), assistant("a"), user("B?")]
CHAT = "User: A?\n\nAssistant: a\n\nUser: B?\n\nAssistant:"
SHARE_GPT = [{"from": "human" if turn["role"] == "user" else "gpt", "value": turn["content"]} for turn in START]
ANSWERS = {"chosen": "It is so", "rejected": "It is not"}


@pytest.fixture
def options(tmp_path):
    def write(rows, objective="dpo", validation=None, **keys):
        for name, content in (("rows", rows), ("others", validation or [])):
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
        keys |= {"data_path": str(tmp_path / "data"), "source": "json", "tokenizer": "bytes"}
        keys |= {"source_data_dir": str(tmp_path / "rows.jsonl")}
        keys |= {"validation_data_dir": str(tmp_path / "others.jsonl")} if validation else {}
        return load_config({"model": {"objective": objective}, "data": keys}).data

    return write


def texts(row):
    """Each document's text, with what is trained in brackets and $ for the end token."""
    shown = []
    for tokens, mask in zip(np.split(row.tokens, row.starts), np.split(row.mask, row.starts), strict=True):
        runs = groupby(zip(tokens.tolist(), mask.tolist(), strict=True), key=lambda pair: pair[1])
        parts = [(bytes(token for token, _ in run).decode(), train) for train, run in runs]
        shown.append("".join(f"[{text}]" if train else text for text, train in parts).replace("\0", "$"))
    return shown


@pytest.mark.parametrize(
    ("row", "keys", "prompt"),
    [
        ({"prompt": START, **ANSWERS}, {}, CHAT),
        ({"prompt": START, **{key: [assistant(text)] for key, text in ANSWERS.items()}}, {}, CHAT),
        ({key: [*START, assistant(text)] for key, text in ANSWERS.items()}, {}, CHAT),
        ({"prompt": "B?", **{key: [*START, assistant(text)] for key, text in ANSWERS.items()}}, {}, CHAT),
        ({"conversations": SHARE_GPT, **{k: {"from": "gpt", "value": v} for k, v in ANSWERS.items()}}, {}, CHAT),
        ({"messages": [*START, assistant("It is so")], **ANSWERS}, {}, CHAT),
        ({"input": {"messages": START}, "preferred_output": "It is so", "non_preferred_output": "It is not"}, {}, CHAT),
        ({"question": "B?", **ANSWERS}, {}, "User: B?\n\nAssistant:"),
        ({"prompt": "B?", **ANSWERS}, {"alpaca_as_chat": True}, "User: B?\n\nAssistant:"),
        ({"prompt": CHAT, "chosen": " It is so", "rejected": " It is not"}, {"alpaca_as_chat": True}, CHAT),
        ({"Prompt": "B?", "Chosen": " It is so", "Rejected": " It is not"}, {}, "B?"),
        ({"instruction": "B?", "chosen": " It is so", "rejected": " It is not"}, {}, "Instruction:\nB?\n\nOutput:\n"),
        ({"q": "B?", "chosen": " It is so", "rejected": " It is not"}, {"multi_column_keys": ["q", "chosen"]}, "B?"),
    ],
)
def test_each_layout_gives_one_prompt_and_two_whole_answers(options, row, keys, prompt):
    (pair,), _, stats = first_rows(options([row], **keys), None, 9)
    assert texts(pair) == [f"{prompt}[ It is so$]", f"{prompt}[ It is not$]"]
    assert not stats.preferences


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("Q: Sky? Blue", "Q: Sky? Black", ["Q: Sky?[ Blue$]", "Q: Sky?[ Black$]"]),
        ("Sky? Blue", "Sky? Blue, no", ["Sky?[ Blue$]", "Sky?[ Blue, no$]"]),
        ("天是蓝的", "天是红的", ["天是[蓝的$]", "天是[红的$]"]),
    ],
)
def test_two_texts_have_their_common_start_as_the_prompt(options, chosen, rejected, expected):
    assert texts(first_rows(options([{"chosen": chosen, "rejected": rejected}]), None, 1)[0][0]) == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "B?", "completion": " b", "label": True}, [["B?[ b$]", "$"]]),
        ({"prompt": START, "completion": [assistant("b")], "label": 0}, [["$", f"{CHAT}[ b$]"]]),
        ({"messages": [*START, assistant("b")], "kto_tag": False}, [["$", f"{CHAT}[ b$]"]]),
        ({"instruction": "B?", "output": "b", "label": "false"}, [["$", "Instruction:\nB?\n\nOutput:\n[b$]"]]),
        ({"prompt": "B?", "chosen": " b", "rejected": " c"}, [["B?[ b$]", "$"], ["$", "B?[ c$]"]]),
    ],
)
def test_kto_reads_labels_and_takes_pairs_apart(options, row, expected):
    assert list(map(texts, first_rows(options([row], "kto"), None, 9)[0])) == expected


def test_kto_puts_a_plain_prompt_in_the_template_and_drops_a_chat_without_an_answer(options):
    rows = [{"prompt": "B?", "completion": "b", "label": True}, {"messages": START, "label": True}]
    (row,), _, stats = first_rows(options(rows, "kto", alpaca_as_chat=True), None, 9)
    assert texts(row) == ["User: B?\n\nAssistant:[ b$]", "$"]
    assert stats.dropped == {"chats with no answer to train after the user's last turn": 1}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Q", "chosen": "a", "rejected": "a"}, "are the same"),
        ({"prompt": START, "chosen": "a", "rejected": " a"}, "are the same"),
        ({"prompt": "Q", "chosen": "a", "rejected": ""}, "an empty answer"),
        ({"prompt": "Q", "chosen": "a", "rejected": "b" * 99}, "longer than data.max_token_size"),
        ({"prompt": "", "chosen": "a", "rejected": "b"}, "no prompt"),
        ({"chosen": "a", "rejected": "b"}, "not two answers to one prompt"),
        ({"chosen": [user("Q"), assistant("a")], "rejected": [user("R"), assistant("b")]}, "not two answers"),
        ({"prompt": START, "chosen": "a", "rejected": [assistant("b") | {"weight": 0}]}, "nothing to train"),
        ({"prompt": "Q", "chosen": "a", "rejected": "b", "train": False}, "marked as not to be trained"),
    ],
)
def test_an_unfit_pair_is_dropped_whole_and_counted(options, row, reason):
    good = {"prompt": "Q" * 60, "chosen": "a", "rejected": "b"}
    rows, _, stats = first_rows(options([row, good], max_token_size=64), None, 9)
    assert list(map(texts, rows)) == [["Q" * 60 + "[a$]", "Q" * 60 + "[b$]"]]
    ((counted, count),) = stats.dropped.items()
    assert reason in counted
    assert count == 1


@pytest.mark.parametrize(
    ("row", "objective", "keys", "message"),
    [
        ({"text": "a b"}, "dpo", {}, "line 1: dpo, orpo or simpo needs the columns chosen and rejected"),
        ({"prompt": "Q", "completion": "a", "label": True}, "orpo", {}, "model.objective to kto"),
        ({"prompt": "Q", "completion": "a"}, "kto", {}, "kto needs a prompt"),
        ({"text": "a b", "label": True}, "kto", {}, "kto needs a prompt"),
        ({"prompt": "Q", "completion": "a", "label": 4}, "kto", {}, "needs true or false"),
        ({"body": "Q", **ANSWERS}, "dpo", {"custom_text_key": "body"}, "must be the row's one answer"),
    ],
)
def test_rows_without_the_columns_of_the_objective_are_refused(options, row, objective, keys, message):
    with pytest.raises(UserError, match=message):
        prepare_data(options([row], objective, **keys))


def several_answers(prompts):
    return [{"prompt": f"{n}?", "chosen": f"y{n}.{k}", "rejected": f"n{n}.{k}"} for k in range(3) for n in prompts]


def prompts_of(split):
    return {"".join(texts(row)[:2]).lstrip("$").partition("?")[0] for row in split}


@pytest.mark.parametrize("objective", ["dpo", "kto"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_no_prompt_is_on_both_sides_and_no_row_is_lost(options, objective, shuffle):
    data = prepare_data(options(several_answers(range(9)), objective, test_split=2, test_split_shuffle=shuffle))
    assert len(prompts_of(data.test)) == 2
    assert prompts_of(data.test).isdisjoint(prompts_of(data.train))
    assert len(data.train) + len(data.test) == (54 if objective == "kto" else 27)


def test_validation_data_loses_the_prompts_that_are_trained(options):
    others = [row | {"chosen": "new"} for row in several_answers([2, 3])]
    data = prepare_data(options(several_answers(range(3)), validation=others))
    assert prompts_of(data.test) == {"3"}
    assert "dropped 3 validation rows whose prompt is also in the training data" in data.describe()


def test_kto_mismatches_each_answer_once_with_another_prompt_of_its_split(options):
    data = prepare_data(options(several_answers(range(7)), "kto", test_split=2))
    for split in (data.train, data.test):
        own = [max(texts(row)[:2], key=len).split("?") for row in split]
        mismatched = [texts(row)[2].split("?") for row in split]
        assert [prompt for prompt, _ in mismatched] == [prompt for prompt, _ in own]
        assert sorted(answer for _, answer in mismatched) == sorted(answer for _, answer in own)
        assert all(answer[2] != prompt for prompt, answer in mismatched)


def test_preview_names_both_answers_and_shows_the_end_of_each(options):
    (row,), tokenizer, _ = first_rows(options([{"prompt": "Q" * 99, "chosen": "yes", "rejected": "no"}]), None, 1)
    chosen, rejected = render_answers(row, tokenizer, False, 20).split("⟨rejected")
    assert chosen.startswith("⟨chosen")
    assert "⟦yes⟨end⟩⟧" in chosen
    assert "⟦no⟨end⟩⟧" in rejected


def test_a_datapack_refuses_pairs(options, tmp_path):
    prepare_data(saved := options(several_answers(range(3))))
    own = {"data_path": str(tmp_path / "mix"), "mixing_mode": "shuffle"}
    with pytest.raises(UserError, match="a datapack cannot mix"):
        prepare_data(read_datapack({"datapack": own, "dataset": [{"data_path": saved.data_path}]}))
