"""Each layout, against the same conversation written as plain OpenAI messages or against literal text."""

import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infctx.data.formats.layouts import Column, Layout, Layouts
from infctx.data.formats.types import CHAT
from infctx.data.sources.row import AS_TYPED
from infctx.data.stats import DatasetStats
from infctx.errors import UserError
from tests.data.rows import built_in, encoded, read, shown


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def share(*texts):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]


def trained(row, **keys):
    """The words that are trained, apart from labels."""
    (result,) = encoded([row], **keys)
    text = bytes(token if train else 32 for token, train in zip(result.tokens, result.mask, strict=True)).decode()
    return [word for word in text.replace("\0", " ").split() if not word.endswith(":")]


SYSTEM = {"role": "system", "content": "Be kind."}
TWO_ROUNDS = [user("One?"), assistant("Red"), user("Two?"), assistant("Blue")]
WHOLE = {"messages": [SYSTEM, *TWO_ROUNDS]}
LAST_ONLY = {"messages": [SYSTEM, user("One?"), assistant("Red", weight=0), *TWO_ROUNDS[2:]]}
PROMPT = [SYSTEM, *TWO_ROUNDS[:3]]

SAME_AS_WHOLE = {
    "sharegpt": {"system": "Be kind.", "conversations": share("One?", "Red", "Two?", "Blue")},
    "typed parts": {
        "messages": [{**m, "content": [{"type": "text", "value": m["content"]}]} for m in WHOLE["messages"]]
    },
    "anthropic": {"system": [{"type": "text", "text": "Be kind."}], "messages": TWO_ROUNDS},
    "bedrock": {
        "system": [{"text": "Be kind."}],
        "messages": [{**m, "content": [{"text": m["content"]}]} for m in TWO_ROUNDS],
    },
    "gemini": {
        "systemInstruction": {"role": "user", "parts": [{"text": "Be kind."}]},
        "contents": [
            {"role": m["role"].replace("assistant", "model"), "parts": [{"text": m["content"]}]} for m in TWO_ROUNDS
        ],
    },
    "xtuner": {
        "conversation": [{"system": "Be kind.", "input": "One?", "output": "Red"}, {"input": "Two?", "output": "Blue"}]
    },
    "swift": {"system": "Be kind.", "query": "Two?", "response": "Blue", "history": [["One?", "Red"]]},
}
SAME_AS_LAST_ONLY = {
    "trl completion": {"prompt": PROMPT, "completion": [assistant("Blue")]},
    "trl completion in a table": {"prompt": json.dumps(PROMPT), "completion": json.dumps([assistant("Blue")])},
    "trl unpaired": {"prompt": PROMPT, "completion": [assistant("Blue")], "label": True},
    "trl preference": {"prompt": PROMPT, "chosen": [assistant("Blue")], "rejected": [assistant("No")]},
    "trl implicit": {"chosen": WHOLE["messages"], "rejected": [*PROMPT, assistant("No")]},
    "ultrafeedback": {"prompt": "One?", **WHOLE, "chosen": WHOLE["messages"], "rejected": [*PROMPT, assistant("No")]},
    "llama-factory": {
        "system": "Be kind.",
        "conversations": share("One?", "Red", "Two?"),
        "chosen": {"from": "gpt", "value": "Blue"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    "chat that ends in the rejected answer": {
        "messages": [*PROMPT, assistant("No")],
        "chosen": "Blue",
        "rejected": "No",
    },
    "openai preference": {
        "input": {"messages": PROMPT},
        "preferred_output": [assistant("Blue")],
        "non_preferred_output": [assistant("No")],
    },
    "answer in a column": {"messages": PROMPT, "answer": "Blue"},
    "nemotron": {"input": PROMPT[1:], "output": "Blue", "system_prompt": "Be kind.", "reasoning": "off"},
    "mask for each turn": {**WHOLE, "loss_mask": [0, 0, 0, 0, 1]},
    "mask for each answer": {**WHOLE, "weights": [0.0, 1.0]},
    "mask in a table": {**WHOLE, "train": "[false, true]"},
    "mask whose 1 trains": {**WHOLE, "mask": [0, 0, 0, 0, 1]},
    "mask whose 1 hides": {"messages": [{**m, "mask": m["content"] != "Blue"} for m in WHOLE["messages"]]},
}


@pytest.mark.parametrize(
    ("layouts", "plain"), [(SAME_AS_WHOLE, WHOLE), (SAME_AS_LAST_ONLY, LAST_ONLY)], ids=["all", "last"]
)
def test_every_layout_of_one_chat_gives_the_same_row(layouts, plain):
    assert {name: shown(row) for name, row in layouts.items()} == dict.fromkeys(layouts, shown(plain))
    assert trained(plain) == (["Red", "Blue"] if plain is WHOLE else ["Blue"])


@pytest.mark.parametrize(
    ("field", "off", "on"),
    [("loss_mask", 0, 1), ("loss_weight", 0.0, 1.0), ("trainable", False, True), ("masked", True, False)],
)
def test_a_flag_masks_a_turn_or_a_part(field, off, on):
    turns = [user("One?"), assistant("Red", **{field: off}), user("Two?"), assistant("Blue", **{field: on})]
    assert trained({"messages": turns}) == ["Blue"]
    parts = [{"type": "text", "text": "Red", field: off}, {"type": "text", "text": "Blue", field: on}]
    assert trained({"messages": [user("One?"), assistant(parts)]}) == ["Blue"]
    keys = {"conversation_sender_key": "role", "conversation_input_key_map": {"content": "\n{sender}: "}}
    keys |= {"conversation_format": "sender", "conversation_sender_mask": {"user": False, "assistant": True}}
    assert trained({"messages": turns}, **keys) == ["Blue"]


def test_rows_marked_as_bad_are_dropped_and_counted():
    account, pair = DatasetStats(), {"prompt": "a", "completion": "b"}
    bad = {**WHOLE, "label": False}, {**pair, "label": False}, {**pair, "label": "False"}
    others = {"instruction": "a", "output": "b", "kto_tag": False}, {"text": "t", "train": False}
    assert shown(*bad, *others, account=account) == []
    assert list(account.dropped.values()) == [3, 1, 1]
    assert "3 rows marked as not to be trained (label: false)" in account.summary()


def test_any_other_label_is_a_class():
    pair = {"prompt": "a", "completion": "false"}
    rows = {"text": "t", "label": False}, {**pair, "label": 0}, {**pair, "label": "sport"}, {**pair, "label": "false"}
    assert shown(*rows) == ["t$", *["«a»false$"] * 3]
    assert shown({"claim": "c", "label": False}, multi_column_keys=["claim", "label"]) == ["cfalse$"]
    assert shown({**pair, "label": False}, ignore_fields=["label"]) == ["«a»false$"]


def test_plain_preference_rows_train_the_chosen_text():
    account, answers = DatasetStats(), {"chosen": "Q good", "rejected": "Q bad"}
    rows = answers, {"prompt": "P", **answers}, {"instruction": "I", **answers}, {"question": "Why?", **answers}
    assert shown(*rows, account=account) == [
        "Q good$",
        "«P»Q good$",
        "Instruction:\nI\n\nOutput:\nQ good$",
        *shown({"messages": [user("Why?"), assistant("Q good")]}),
    ]
    assert "and not the rejected one, of 4 rows (model.objective: dpo learns from both)" in account.summary()


def test_steps_and_segments_follow_their_labels():
    steps = {"prompt": "P", "completions": ["a", "b", "c"], "labels": [True, False, False]}
    segments = {"segments": [{"label": False, "text": "a"}, {"label": True, "text": "b"}]}
    assert shown(steps, segments) == ["«P»a\n«b\nc$»", "«a»b$"]


ALPACA = {"system": "S", "history": [["q", "a"]], "instruction": "i", "context": "c", "reasoning": "r", "output": "o"}


def test_alpaca_rows_keep_all_that_the_answer_depends_on():
    assert shown(ALPACA) == [
        "System:\n«S»\n\nInstruction:\nq\n\nOutput:\na\n\nInstruction:\ni\n\nInput:\n«c»\n\nOutput:\n<think>r</think>\no$"
    ]
    dolly = {"instruction": "i", "context": "c", "response": "o", "category": "qa"}
    assert shown(dolly) == shown({"instruction": "i", "input": "c", "output": "o"})
    assert shown({"system": "S", "prompt": "p", "completion": "c"}) == ["«S\n\np»c$"]
    assert shown(ALPACA, multi_column_keys=["system", "history", "instruction", "output"]) == ["Sq\naio$"]


def test_alpaca_rows_as_chats_have_the_tokens_of_a_prompt():
    world, row = built_in("world"), {"instruction": "Translate.\n\n", "input": "你好。", "output": "Hello"}
    (result,) = encoded([row], world, alpaca_as_chat=True)
    assert result.tokens[~result.mask].tolist() == world.encode("User: Translate.\n你好。\n\nAssistant:")
    assert result.tokens[result.mask].tolist() == [*world.encode(" Hello"), 0]
    turns = [{"role": "system", "content": "S"}, user("q"), assistant("a"), user("i\nc"), assistant("o", reasoning="r")]
    assert shown(ALPACA, alpaca_as_chat=True) == shown({"messages": turns})
    rows = {"question": "q", "answer": "a"}, {"question": "q", "answer": ""}, {"prompt": "p", "completion": "c"}
    assert shown(*rows, alpaca_as_chat=True) == [*shown({"messages": turns[1:3]}), "«p»c$"]


@pytest.mark.parametrize("last", ["", None])
def test_without_a_mask_no_column_is_the_answer(last):
    assert shown({"a": "x", "b": "y", "c": last}, multi_column_keys=["a", "b", "c"]) == ["xy$"]


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOL, ARGUMENTS = {"name": "roll", "description": "Roll dice."}, {"n": 2, "kind": "6"}
CALL, RESULT = {"name": "roll", "arguments": ARGUMENTS}, {"sum": 7}
RESULT_TEXT = json.dumps(RESULT)
TOOL_USE = {
    "openai": {
        "tools": [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}],
        "messages": [
            user("Go"),
            assistant(
                "Wait",
                reasoning_content="Hm",
                tool_calls=[{"id": "1", "type": "function", "function": {**CALL, "arguments": json.dumps(ARGUMENTS)}}],
            ),
            {"role": "tool", "tool_call_id": "1", "content": RESULT_TEXT},
            assistant("7"),
        ],
    },
    "sharegpt": {
        "tools": json.dumps([{**TOOL, "parameters": SCHEMA}]),
        "conversations": [
            {"from": "human", "value": "Go"},
            {"from": "gpt", "value": "Wait", "reasoning": "Hm"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": RESULT_TEXT},
            {"from": "gpt", "value": "7"},
        ],
    },
    "anthropic": {
        "tools": [{**TOOL, "input_schema": SCHEMA}],
        "messages": [
            user("Go"),
            assistant(
                [
                    {"type": "thinking", "thinking": "Hm", "signature": "x"},
                    {"type": "text", "text": "Wait"},
                    {"type": "tool_use", "id": "1", "name": "roll", "input": ARGUMENTS},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": RESULT_TEXT}]}]),
            assistant("7"),
        ],
    },
    "gemini": {
        "tools": [{"functionDeclarations": [{**TOOL, "parameters": SCHEMA}]}],
        "contents": [
            {"parts": [{"text": "Go"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Hm", "thought": True},
                    {"text": "Wait"},
                    {"functionCall": {"name": "roll", "args": ARGUMENTS}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "roll", "response": RESULT}}]},
            {"role": "model", "parts": [{"text": "7"}]},
        ],
    },
    "bedrock": {
        "toolConfig": {"tools": [{"toolSpec": {**TOOL, "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            user([{"text": "Go"}]),
            assistant(
                [
                    {"reasoningContent": {"reasoningText": {"text": "Hm"}}},
                    {"text": "Wait"},
                    {"toolUse": {"toolUseId": "1", "name": "roll", "input": ARGUMENTS}},
                ]
            ),
            user([{"toolResult": {"toolUseId": "1", "content": [{"json": RESULT}]}}]),
            assistant([{"text": "7"}]),
        ],
    },
    "responses, with the tools in the system turn": {
        "messages": [
            {
                "role": "system",
                "content": "",
                "tools": json.dumps([{"type": "function", **TOOL, "parameters": SCHEMA}]),
            },
            user("Go"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            assistant([{"type": "output_text", "text": "Wait"}]),
            {"type": "function_call", "call_id": "1", "name": "roll", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "1", "output": RESULT},
            assistant("7"),
        ]
    },
}


@pytest.mark.parametrize("row", TOOL_USE.values(), ids=TOOL_USE)
def test_tool_use_from_every_source_has_the_same_typed_values(row):
    turns, tools = read(row)
    assert tools == ({**TOOL, "parameters": SCHEMA},)
    assert [(turn.role, turn.text, turn.train, turn.reasoning, turn.calls) for turn in turns] == [
        ("user", "Go", False, "", ()),
        ("assistant", "Wait", True, "Hm", (("roll", json.loads(json.dumps(ARGUMENTS), **AS_TYPED)),)),
        ("tool", RESULT_TEXT, False, "", ()),
        ("assistant", "7", True, "", ()),
    ]
    assert shown(row) == shown(TOOL_USE["openai"])


def test_parquet_a_saved_dataset_and_json_give_the_same_tokens(project):
    rng, values = random.Random(0), {"city": ["Oslo", "Lima"], "hour": [7, 7.5], "loud": [True, False], "tags": [["a"]]}
    rows = []
    for number in range(20):
        arguments = {key: rng.choice(choices) for key, choices in values.items() if rng.random() < 0.5}
        schema = {"properties": {key: {"type": "any"} for key in arguments}}
        call = {"function": {"name": f"f{number}", "arguments": arguments}}
        messages = [user("Go"), {"role": "assistant", "tool_calls": [call]}]
        rows.append({"messages": messages, "tools": [{"function": {"name": f"f{number}", "parameters": schema}}]})
    # Arrow orders a struct's fields as it first meets them, so the first row has them all.
    rows[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] = {key: each[0] for key, each in values.items()}
    rows[0]["tools"][0]["function"]["parameters"] = {"properties": {key: {"type": "any"} for key in values}}
    project.write_rows(*rows)
    expected = project.shown()
    assert not any("null" in row for row in expected)
    tokens = [row.tokens.tolist() for row in project.prepare().train]
    pq.write_table(pa.Table.from_pylist(rows), project.source / "rows.parquet")
    datasets.Dataset.from_list(rows).save_to_disk(project.root / "saved")
    for keys in ({"source": "parquet"}, {"source": str(project.root / "saved"), "source_data_dir": None}):
        assert [row.tokens.tolist() for row in project.prepare(**keys).train] == tokens


def test_a_null_that_json_holds_is_trained():
    call = {"name": "f", "arguments": {"until": None}}
    assert "null" in shown({"messages": [user("Go"), assistant(None, function_call=call)]})[0]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (assistant({"city": "Oslo"}), "holds an object"),
        (assistant([{"type": "text", "body": "a"}]), "needs its content in text or value"),
        (assistant(None, tool_calls=[{"name": "f", "kwargs": {"a": 1}}]), "needs a name and arguments"),
        (
            assistant([{"type": "thinking", "thinking": "a", "train": False}, {"text": "b"}]),
            "untrained call or reasoning",
        ),
        (user([{"type": "tool_use", "name": "f"}]), "only the assistant's turns can"),
    ],
)
def test_content_is_never_left_out_silently(turn, message):
    with pytest.raises(UserError, match=message):
        shown({"messages": [user("Go"), turn]})


@pytest.mark.parametrize(
    ("kind", "content"), [("json", '{"ask": "Hi", "reply": "Ho", "id": 1}\n'), ("csv", "ask;reply;id\nHi;Ho;1\n")]
)
def test_a_new_layout_needs_one_line_in_the_table(project, monkeypatch, kind, content):
    table = Layouts.table

    def longer(self):
        return [Layout(CHAT, (Column(("ask",)), Column(("reply",))), self._exchange), *table(self)]

    monkeypatch.setattr(Layouts, "table", longer)
    project.write(f"rows.{kind}", content)
    data = project.prepare(source=kind)
    assert project.show(data.train) == ["_" * len("User: Hi\n\nAssistant:") + " Ho$"]
    assert data.manifest.template["format"] == "chat"
