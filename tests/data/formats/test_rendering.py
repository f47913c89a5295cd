"""Typed turns to tokens and a mask, the end token, and the record of what ends a reply."""

import json

import pytest
import yaml

from infctx.config.data import DataOptions
from infctx.data.formats.rendering import ChatStyle
from infctx.data.formats.template import Template
from infctx.data.formats.types import Conversation, Span, ToolCall, Turn
from infctx.data.metadata import metadata_of_config, metadata_of_prepared, metadata_of_stream, template_of
from infctx.data.prepare import prepare_data
from infctx.data.stats import DatasetStats
from infctx.data.tokenize import tokenize
from tests.data.rows import built_in, encoded, options, show, shown, tokenizer_called

HI, YO, END = Turn.of("user", "Hi"), Turn.of("assistant", "Yo"), "<|endoftext|>"
CALL = Turn("assistant", (), True, "Hm", (ToolCall("f", {"a": "好"}), ToolCall("g", {})))


def rendered(*turns, tools=(), tokenizer="bytes", **keys):
    spans = ChatStyle.of(options(**keys)).spans(Conversation(turns, tools), True)
    return show(next(tokenize([spans], built_in(tokenizer), True)), built_in(tokenizer))


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def test_only_the_label_after_a_trained_answer_is_trained():
    assert rendered(HI, YO, Turn.of("system", "S"), HI, YO._replace(train=False), HI, YO, YO) == (
        "«User: Hi\n\nAssistant:» Yo\n\nSystem:« S\n\nUser: Hi\n\nAssistant: Yo\n\nUser: Hi\n\nAssistant:»"
        " Yo\n\nAssistant: Yo$"
    )


@pytest.mark.parametrize(
    ("parts", "answer"),
    [
        ([("bad ", False), ("good", True)], " bad» good$"),
        ([("good ", True), ("bad", False), (" end", True)], "» good« bad» end$"),
        ([("He", False), ("llo there", True)], " Hello» there$"),
        ([("He", True), ("llo", False), (" there", True)], " Hello» there$"),
    ],
)
def test_untrained_parts_are_masked_and_leave_the_tokens_as_they_are(parts, answer):
    turn = Turn("assistant", tuple(Span(*part) for part in parts), True)
    assert rendered(HI, turn, tokenizer="world") == f"«User: Hi\n\nAssistant:{answer}"


def test_an_answer_of_untrained_parts_teaches_no_stop():
    untrained = Turn("assistant", (Span("No", False),), True)
    assert rendered(HI, YO, HI, untrained) == "«User: Hi\n\nAssistant:» Yo\n\nUser:« Hi\n\nAssistant: No$»"


def test_keys_change_the_form_of_tools():
    keys = {"chat_call_prefix": "<c>", "chat_call_suffix": "</c>", "chat_tools_prefix": "", "chat_tools_suffix": "!"}
    tools = ({"name": "f"}, {"name": "g"})
    assert rendered(
        CALL, Turn.of("tool", "4"), tools=tools, chat_compact_tools=False, chat_user_prefix="Q ", **keys
    ) == (
        '«System: [{"name": "f"}, {"name": "g"}]!\n\nAssistant:» <think>Hm</think>\n'
        '<c>{"name": "f", "arguments": {"a": "好"}}</c>\n<c>{"name": "g", "arguments": {}}</c>\n\n'
        "Q« Function output:\n4$»"
    )
    assert rendered(YO, tools=("- f(a)",)).startswith("«System: Tools:\n- f(a)\nReturn only")


def test_a_record_of_version_1_keeps_its_form_of_tools():
    template = Template.from_json({"format": "chat", "keys": {"chat_tool_prefix": "User: "}})
    for each in (template, Template.from_json(json.loads(json.dumps(template.to_json())))):
        assert each.prompt_text([HI, CALL, Turn.of("tool", "4")], [{"name": "f"}]) == (
            'System: Tools:\n[{"name": "f"}]\n\nUser: Hi\n\nAssistant: <think>Hm</think>\n\n'
            '<tool_call>\n{"name": "f", "arguments": {"a": "好"}}\n</tool_call>\n'
            '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>\n\nUser: 4\n\nAssistant:'
        )


@pytest.mark.parametrize("name", ["world", "bpe"])
def test_a_quoted_end_token_stays_text(name, tmp_path):
    tokenizer = tokenizer_called(name, tmp_path)
    row = chat(f"Why {END}", f"a{END}", "And?", f"It is {END}")
    (plain,), (closed,) = encoded([row], tokenizer), encoded([row], tokenizer, chat_suffix=END)
    assert "".join(tokenizer.stream(plain.tokens[:-1])).count(END) == 3
    assert plain.tokens.tolist().index(0) == len(plain.tokens) - 1
    assert closed.tokens.tolist().count(0) == 4
    assert 0 not in Template().prompt_tokens([Turn.of("user", f"Why {END}")], tokenizer)


@pytest.mark.parametrize("ending", [END, f"{END}\n", f"{END}{END}", f"{END}\n\n {END} "])
def test_a_document_with_its_own_end_token_ends_in_one(ending):
    world = built_in("world")
    rows = [{"text": f"a{END}b{ending}"}, {"prompt": "a", "completion": f"b{ending}"}, chat("a", f"b.{ending}")]
    assert [show(row, world) for row in encoded(rows, world)] == ["a$b$", "«a»b$", "«User: a\n\nAssistant:» b.$"]
    assert [row.tokens.tolist().count(0) for row in encoded(rows, world)] == [2, 1, 1]


def test_an_answer_that_brings_the_space_of_its_label_gets_no_second_one():
    assert shown(chat("a", " b"), chat("a", "  b")) == ["«User: a\n\nAssistant:» b$", "«User: a\n\nAssistant:»   b$"]


ENGLISH, CHINESE = chat("a", "One.", "b", "Two."), chat("a", "好。", "b", "好。")


@pytest.mark.parametrize(
    ("rows", "keys", "token", "stops"),
    [
        ([ENGLISH, chat("a", "One.", "b", "好。"), {"text": "No\n\nanswer"}], {}, 261, ["\n\n"]),
        ([*[ENGLISH] * 600, CHINESE], {}, None, ["\n\n"]),
        ([*[ENGLISH] * 600, chat("a", "One.\n\nTwo.")], {}, None, ["\n\nUser:"]),
        ([ENGLISH, {"instruction": "a", "output": "One.\n\nTwo."}], {}, None, ["\n\nUser:"]),
        ([ENGLISH, {"instruction": "a", "output": "One."}], {}, 261, ["\n\n"]),
        ([chat("a", "One.")], {}, None, ["\n\nUser:"]),
        ([chat("a", "One.")], {"add_end_token": False}, 261, ["\n\n"]),
        ([chat("a", "b\n\nc", "d", "e")], {"chat_suffix": "</s>"}, None, ["</s>"]),
        ([chat("a", "b\n\nc", "d", "e")], {"chat_suffix": "✿"}, 10060, ["✿\n\n"]),
        (
            [{"messages": [*chat("a", "b\n\nc")["messages"], {"role": "assistant", "content": "d"}]}],
            {},
            None,
            ["\n\nUser:", "\n\nAssistant:"],
        ),
    ],
)
def test_what_ended_the_replies_is_recorded(rows, keys, token, stops):
    account = DatasetStats()
    encoded(rows, built_in("world"), account=account, **keys)
    template = template_of(options(**keys), [DatasetStats.from_json(json.loads(json.dumps(account.to_json())))])
    assert (template.reply_end_token, template.trained_stops()) == (token, stops)


def test_a_stream_that_was_not_all_seen_ends_its_replies_at_the_label(project):
    for count, token in ((3, 261), (501, None)):
        project.write_rows(*[ENGLISH] * count)
        template = metadata_of_stream(DataOptions(**project.keys()), "world").template
        assert (template["reply_end_token"], template["separator_ends_reply"]) == (token, token is not None)


@pytest.mark.parametrize(("answer", "token"), [("One.", 261), ("好。", None), ("One.\n\nTwo.", None)])
def test_a_datapack_records_its_chats_and_what_ends_the_replies_of_all_entries(project, answer, token):
    entries = [
        [{"instruction": str(number), "output": "b"} for number in range(20)],
        [chat(str(number), "One.", "b", "c") for number in range(5)],
        [chat(str(number), answer, "d", "e") for number in range(3)],
    ]
    for number, rows in enumerate(entries):
        (project.root / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pack = {
        "datapack": {"mixing_mode": "shuffle", "data_path": str(project.root / "pack")},
        "default": project.keys(tokenizer="world"),
        "dataset": [{"source_data_dir": str(project.root / f"{number}.jsonl")} for number in range(3)],
    }
    (file := project.root / "pack.yml").write_text(yaml.safe_dump(pack))
    settings = DataOptions(datapack_config_path=str(file))
    assert metadata_of_config(settings).template["format"] == "chat"
    template = metadata_of_prepared(settings, prepare_data(settings, None)).template
    assert (template["format"], template["reply_end_token"]) == ("chat", token)
