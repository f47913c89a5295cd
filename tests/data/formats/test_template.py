"""A prompt is a prefix of what training makes of the same conversation, and a reply ends where training's do."""

import json
import random
from pathlib import Path

import pytest
import yaml

from infctx.config.data import DataOptions
from infctx.data.formats.template import Template
from infctx.data.formats.types import Turn
from infctx.data.metadata import metadata_of_config, metadata_of_prepared, metadata_of_stream
from infctx.data.prepare import prepare_data
from infctx.errors import UserError
from infctx.generate.chat import within_bounds
from tests.data.rows import built_in, encoded, options, random_text, tokenizer_called

CHATML = {f"chat_{role}_prefix": f"<|im_start|>{role}\\n" for role in ("system", "user", "assistant")}
CHATML |= {"chat_suffix": "<|im_end|>", "chat_separator": "\\n"}
IOPAIRS = {
    "conversation_format": "iopairs",
    "conversation_input_key_prefix_map": {"q": "\n\nQ: ", "A": "\n\nA: "},
    "conversation_input_key_mask": {"q": False, "A": True},
    "conversation_end_of_conversation": "\n\nQ: ",
}
SENDER = {
    "conversation_format": "sender",
    "conversation_sender_key": "From",
    "conversation_input_key_map": {"context": "", "value": "[{sender}] "},
    "conversation_sender_value_map": {"system": "Rules", "human": "Me", "gpt": "It"},
    "conversation_sender_mask": {"system": False, "human": False, "gpt": True},
    "conversation_sender_suffix": {"system": "\n", "human": "\n", "gpt": "</s>"},
}
REASONED = {
    "multi_column_keys": ["context", "question", "reasoning", "answer"],
    "multi_column_prefix": ["C: ", "Q: ", "Think: ", "A: "],
    "multi_column_suffix": ["", "", "", "."],
    "multi_column_train_mask": [False, False, True, True],
    "multi_column_separator": "\n",
}


def messages(*turns):
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def as_saved(name, keys):
    return Template.from_json(json.loads(json.dumps(Template.of(name, options(**keys)).to_json())))


def random_turns(rng, has_system):
    roles = ["system"] * has_system + ["user", "assistant"] * rng.randint(1, 3)
    return [Turn.of(role, random_text(rng, 3) + "x" + random_text(rng, 3)) for role in roles]


@pytest.mark.parametrize("name", ["world", "bpe", "llama"])
def test_a_chat_prompt_is_all_that_training_has_before_that_answer(name, tmp_path):
    tokenizer, rng = tokenizer_called(name, tmp_path), random.Random(0)
    others = {"chat_user_prefix": "### Q:\n\n", "chat_assistant_prefix": "### A:\n\n", "chat_clean_prompts": False}
    for keys in ({}, CHATML, others, {"add_end_token": False, "chat_assistant_prefix": "Bot:"}):
        template, chats = as_saved("chat", keys), [random_turns(rng, index % 2) for index in range(20)]
        rows = [messages(*((turn.role, turn.text) for turn in turns)) for turns in chats]
        for turns, row in zip(chats, encoded(rows, tokenizer, **keys), strict=True):
            starts = [index for index in range(1, len(row.mask)) if row.mask[index] > row.mask[index - 1]]
            answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
            for start, answer in zip(starts, answers, strict=True):
                assert template.prompt_tokens(turns[:answer], tokenizer) == row.tokens[:start].tolist()


@pytest.mark.parametrize(
    ("name", "keys", "row"),
    [
        ("iopairs", IOPAIRS, {"conversation": [{"q": "Hi ", "a": "好。"}, {"q": "And?", "a": "Reply"}]}),
        (
            "sender",
            SENDER,
            {
                "conversation": [
                    {"from": speaker, "value": text}
                    for speaker, text in zip(
                        ("system", "human", "gpt", "human", "gpt"),
                        ("Be brief", "Hi ", "好。", "And?", "Reply"),
                        strict=True,
                    )
                ]
            },
        ),
        ("multi-column", {}, {"instruction": "And?", "output": "Reply"}),
        ("multi-column", {}, {"instruction": "Be brief", "input": "And?", "output": "Reply"}),
        ("multi-column", REASONED, {"question": "And?", "reasoning": "Reply", "answer": "4"}),
        ("multi-column", REASONED, {"context": "Be brief", "question": "And?", "reasoning": "Reply", "answer": "4"}),
        ("prompt/completion", {}, {"prompt": "And?", "completion": "Reply"}),
    ],
)
def test_the_prompts_of_the_other_formats(name, keys, row):
    world, template = built_in("world"), as_saved(name, keys)
    turns = [Turn.of("system", "Be brief")] * ("Be brief" in str(row))
    turns += [Turn.of("user", "Hi "), Turn.of("assistant", "好。")] * template.has_turns + [Turn.of("user", "And?")]
    tokens, (answer,) = encoded([row], world, **keys)[0].tokens.tolist(), world.encode("Reply")
    assert template.prompt_tokens(turns, world) == tokens[: tokens.index(answer)]


@pytest.mark.parametrize(
    ("template", "written", "reply"),
    [
        (Template(), " One.\n\nTwo.\n\nUser: more", "One.\n\nTwo."),
        (Template(), " One.\n\nSystem: more", "One."),
        (Template(), " Ask a User: why <", "Ask a User: why <"),
        (Template(separator_ends_reply=True), " One.\nTwo.\n\nmore", "One.\nTwo."),
        (as_saved("chat", CHATML), " a\n\nb<|im<|im_end|>more", " a\n\nb<|im"),
        (as_saved("chat", {"add_end_token": False}), " a\n\n", "a"),
        (as_saved("iopairs", IOPAIRS), "a\n\nb\n\nQ: more", "a\n\nb"),
        (as_saved("sender", SENDER), "a</s>more", "a"),
        (as_saved("multi-column", REASONED), "So. Yes\nA: 4.", "So. Yes\nA: 4"),
        (as_saved("multi-column", REASONED | {"multi_column_train_mask": [0, 0, 1, 0]}), "So\nA: 4", "So"),
        (as_saved("multi-column", REASONED | {"add_end_token": False}), "So. More", "So"),
    ],
)
def test_a_reply_is_the_same_however_it_is_cut_into_pieces(template, written, reply):
    for size in range(1, len(written) + 1):
        pieces = [written[start : start + size] for start in range(0, len(written), size)]
        assert "".join(within_bounds(pieces, template.bounds())) == reply


def test_keys_that_tell_of_no_question_give_no_template():
    assert Template.of("multi-column", options(multi_column_keys=["body"])) is None
    assert Template.of("sender", options(**SENDER | {"conversation_sender_value_map": None})) is None
    with pytest.raises(UserError, match="template cannot be read"):
        Template.from_json({"format": "chat", "keys": {"chat_unheard_of": 1}})


def surveyed(project, **keys):
    """Saved data, a stream and the config alone must agree."""
    settings = DataOptions(**project.keys(**keys))
    found = metadata_of_prepared(settings, prepare_data(settings, None))
    assert metadata_of_stream(settings, "bytes") == found
    assert metadata_of_config(settings).template == found.template
    return found


@pytest.mark.parametrize(
    ("first", "second", "ends"), [("a", "b", True), ("a\n\nb", "c", False), ("a", "b\n\nc", False), ("a", "", False)]
)
def test_whether_a_blank_line_ends_a_reply(project, first, second, ends):
    turns = [("user", "Hi"), ("assistant", first), *[("user", "And?"), ("assistant", second)] * bool(second)]
    project.write_rows(*[messages(*turns), {"text": "Plain text\n\nhas no say."}] * 3)
    assert surveyed(project).template["separator_ends_reply"] == ends


def test_chats_decide_the_template_and_otherwise_the_most_frequent_format_with_answers(project):
    pairs = [{"prompt": prompt, "completion": "b"} for prompt in "abc"]
    project.write_rows({"instruction": "a", "output": "b"}, *pairs, *[{"text": text} for text in "abcd"])
    assert surveyed(project).template["format"] == "prompt/completion"
    project.write_rows(*pairs, messages(("user", "a"), ("assistant", "b")))
    assert surveyed(project).template["format"] == "chat"
    project.write_rows(*[{"chat": "plain"}] * 2)
    assert surveyed(project, custom_text_key="chat").template is None


def test_a_config_does_not_speak_for_data_that_it_did_not_build(project):
    project.write_rows(*[messages(("user", "a"), ("assistant", "b"))] * 2)
    built = surveyed(project, chat_suffix="</s>")
    settings = DataOptions(**project.keys(skip_datapath_setup=True, tokenizer="world", **CHATML))
    assert metadata_of_prepared(settings, prepare_data(settings, None)) == metadata_of_config(settings) == built
    assert (built.tokenizer, built.template["keys"]["chat_suffix"]) == ("bytes", "</s>")


@pytest.mark.parametrize(("weight", "suffix"), [(0.5, "<|im_end|>"), (2, "</s>")])
def test_a_datapack_records_the_template_of_most_of_its_rows(project, weight, suffix):
    project.write_rows(*[messages(("user", "a"), ("assistant", "b"))] * 3)
    pack = {
        "datapack": {"mixing_mode": "shuffle", "data_path": str(project.root / "pack")},
        "default": project.keys(),
        "dataset": [{"chat_suffix": "</s>", "dataset_weight": weight}, CHATML],
    }
    (file := project.root / "pack.yml").write_text(yaml.safe_dump(pack))
    settings = DataOptions(datapack_config_path=str(file))
    found = metadata_of_prepared(settings, prepare_data(settings, None))
    assert found.template["keys"]["chat_suffix"] == suffix
    assert metadata_of_config(settings) == found


def test_a_config_without_its_data_goes_by_its_keys(project, caplog):
    absent = project.keys(source_data_dir="absent")
    assert metadata_of_config(DataOptions(**absent | SENDER)).template["format"] == "sender"
    assert "its keys alone" in caplog.text
    pack = {
        "datapack": {"mixing_mode": "shuffle", "data_path": str(project.root / "pack")},
        "default": absent,
        "dataset": [{"source": "text"}, CHATML],
    }
    (file := project.root / "pack.yml").write_text(yaml.safe_dump(pack))
    found = metadata_of_config(DataOptions(datapack_config_path=str(file)))
    assert (found.tokenizer, found.template["keys"]["chat_suffix"]) == ("bytes", "<|im_end|>")


def test_a_tokenizer_is_recorded_by_its_full_path_and_without_this_machines_settings(project, monkeypatch):
    monkeypatch.chdir(project.root)
    Path("own").mkdir()
    tokenizer_called("bpe", Path("own"))
    project.write_texts("the a", "a b")
    kwargs = {"add_prefix_space": True, "cache_dir": "/somewhere"}
    settings = DataOptions(**project.keys(tokenizer="own", autoTokenizer={"kwargs": kwargs}))
    found = metadata_of_prepared(settings, prepare_data(settings, None))
    assert found.tokenizer == str(Path("own").resolve())
    assert found.tokenizer_settings == {"auto_tokenizer": {"kwargs": {"add_prefix_space": True}}}
