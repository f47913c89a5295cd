import json
import random
import re

import numpy as np
import pytest

from infctx.data.sources.row import Number
from infctx.data.stats import DatasetStats
from infctx.errors import UserError
from tests.data.rows import built_in, encoded, random_text, show, shown, tokenizer_called


def chat(*turns):
    return {"messages": [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]}


ROUND = ("user", "Hi"), ("assistant", "Yo")
SHOWN = "«User: Hi\n\nAssistant:» Yo$"


def test_only_answers_and_what_closes_them_are_trained():
    row = chat(("system", " Be\r\n\r\nkind. "), *ROUND, ("user", "More"), ("assistant", "a\n\nb"))
    assert shown(row) == ["«System: Be\nkind.\n\nUser: Hi\n\nAssistant:» Yo\n\nUser:« More\n\nAssistant:» a\n\nb$"]
    assert shown(chat(*ROUND), add_end_token=False) == ["«User: Hi\n\nAssistant:» Yo\n\n"]


@pytest.mark.parametrize(
    "row",
    [
        {"id": "1", "Conversations": [{"from": "human", "value": "Hi"}, {"From": "GPT", "value": "Yo"}]},
        {"messages": json.dumps(chat(*ROUND)["messages"])},
        {**chat(*ROUND), "text": "no", "instruction": "Hi", "output": "Yo", "system": "", "tools": "[]"},
        chat(("user", [{"type": "text", "text": "Hi"}]), ("assistant", ["Yo"])),
        chat(ROUND[0], {"role": "assistant", "content": "Yo", "tool_calls": None, "weight": "1"}),
    ],
)
def test_spellings_of_one_chat(row):
    assert shown(row) == [SHOWN]


def test_a_column_that_only_shares_the_name_is_no_chat():
    assert shown({"messages": "3", "text": "t"}) == ["t$"]


def test_no_stop_is_taught_after_a_question():
    account = DatasetStats()
    rows = chat(*ROUND, ("user", "Bye")), chat(ROUND[0]), chat(ROUND[0], ("assistant", None))
    assert shown(*rows, account=account) == ["«User: Hi\n\nAssistant:» Yo\n\nUser:« Bye$»"]
    assert account.dropped == {"chats with no assistant turn to train": 2}


def test_an_answer_of_weight_zero_is_masked():
    row = chat(ROUND[0], {"role": "assistant", "content": "Bad", "weight": "0"}, *ROUND)
    assert shown(row) == ["«User: Hi\n\nAssistant: Bad\n\nUser: Hi\n\nAssistant:» Yo$"]


@pytest.mark.parametrize("as_text", [True, False])
def test_tool_calls_are_trained_and_results_are_not(as_text):
    arguments = '{"n": 2, "to": "007"}' if as_text else {"n": Number("2"), "to": "007"}
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}]}
    row = {**chat(ROUND[0], call, ("tool", "4"), ROUND[1]), "system": "S", "tools": [{"name": "f"}]}
    assert shown(row) == [
        '«System: S\nTools:\n[\n{"name":"f"}\n]\nReturn only a JSON function call.\n\nUser: Hi\n\nAssistant:»'
        ' ```json\n{"name":"f","arguments":{"n":2,"to":"007"}}\n```\n\nUser:« Function output:\n4\n\nAssistant:» Yo$'
    ]


def test_reasoning_is_kept():
    row = chat(ROUND[0], {"role": "assistant", "reasoning_content": "Hm", "content": "Yo"})
    assert shown(row) == ["«User: Hi\n\nAssistant:» <think>Hm</think>\nYo$"]


def test_another_template():
    keys = {"chat_user_prefix": r"<u>\n", "chat_assistant_prefix": "<a>\n", "chat_suffix": "</>", "chat_separator": "|"}
    row = {"log": chat(("Client", " a"), ("agent", "b"), *ROUND)["messages"]}
    roles = {"client": "user", "agent": "assistant"}
    result = shown(row, **keys, chat_key="log", chat_role_map=roles, chat_clean_prompts=False)
    assert result == ["«<u>\n a</>|<a>\n»b</>|<u>\n«Hi</>|<a>\n»Yo</>$"]


def test_a_token_never_lies_across_a_label_and_an_answer():
    keys = {"chat_user_prefix": "", "chat_assistant_prefix": "Hel", "chat_separator": " "}
    (row,) = encoded([chat(("user", "a"), ("assistant", "lo"), ("user", "the"))], built_in("world"), **keys)
    assert show(row, built_in("world")) == "«a Hel»lo« the$»"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(ROUND[0], ("asistant", "a")), "(?s)in turn 2 of 'messages', .*Did you mean 'assistant'.*chat_role_map"),
        (chat({"left": "a", "right": "b"}), "data.conversation_format"),
        (chat({"role": "user", "says": "a"}), "needs role and content"),
        (chat(("user", [{"type": "image_url", "image_url": {}}])), "part 1 of turn 1 .*'image_url'"),
        (chat({"role": "assistant", "content": "a", "weight": "0.5"}), "the weight is '0.5'"),
        ({"messages": "[{'role': 'user'}]"}, "with double quotes"),
        ({"messages": ["a", "b"]}, "each an object"),
    ],
)
def test_mistakes(row, message):
    with pytest.raises(UserError, match=message):
        shown(row)


@pytest.mark.parametrize("name", ["bytes", "world", "bpe", "llama"])
def test_every_prompt_has_the_tokens_that_a_chat_program_makes(name, tmp_path):
    rng, tokenizer = random.Random(1), tokenizer_called(name, tmp_path)
    for _ in range(60):
        rounds = [(random_text(rng, 4), random_text(rng, 3) + rng.choice("。.a")) for _ in range(rng.randint(1, 3))]
        turns = [turn for question, answer in rounds for turn in (("user", question), ("assistant", answer))]
        (row,) = encoded([chat(*turns)], tokenizer, chat_clean_prompts=False)
        answer_starts = np.flatnonzero(row.mask[1:] & ~row.mask[:-1]) + 1
        label_starts = [*(np.flatnonzero(row.mask[:-1] & ~row.mask[1:]) + 1), None]
        history = ""
        for (question, answer), start, stop in zip(rounds, answer_starts, label_starts, strict=True):
            history += f"User: {question}\n\nAssistant:"
            assert row.tokens[:start].tolist() == tokenizer.encode(history)
            history += answer if re.match(" [^ ]", answer) else f" {answer}"
            closed = f"{history}\n\nUser:" if stop else history
            history += "\n\n"
            assert "".join(tokenizer.stream(row.tokens[: stop or -1])).strip(" ") == closed
        assert row.tokens[-1] == tokenizer.end_token
