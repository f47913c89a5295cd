"""Fields that no layout reads, and the advice that errors about rows give."""

import json
from itertools import islice

import pytest
import yaml

from infctx.config.data import DataOptions
from infctx.data.stats import DatasetStats
from infctx.data.streaming import StreamedData
from infctx.errors import UserError
from tests.data.rows import shown

TURNS = [{"role": "user", "content": "How many legs?"}, {"role": "assistant", "content": "It has 8 legs."}]
CHAT, TEXT = {"messages": TURNS}, {"text": "A spider sat."}
PAIR = {"prompt": "How many legs?", "completion": " It has 8 legs."}
ALPACA = {"instruction": "How many legs?", "input": "", "output": "It has 8 legs."}

# The spare columns of well-known public datasets, with made-up values.
ORDINARY = {
    "web crawl": (TEXT, {"id": "<urn:1>", "url": "https://a.example", "dump": "CC", "language_score": 0.9}),
    "news": (TEXT, {"title": "Web", "description": "A web.", "image_url": "https://a.example/1.jpg", "date": "2020"}),
    "nested metadata": (TEXT, {"meta": {"set": "Books", "history": "x y"}, "attributes": {"spans": [[0, 1, 0.5]]}}),
    "synthetic": (TEXT, {"prompt": "Write of spiders.", "seed_data": "web", "text_token_length": 5}),
    "classes": (TEXT, {"label": False, "labels": [0, 3], "target": "positive", "is_correct": False, "weight": 2.5}),
    "numeric class": (TEXT, {"target": 0, "num_images": 0, "images": 0, "has_answer": False, "conversation": "c17"}),
    "citations": (TEXT, {"sources": [{"author": "A. Weaver", "text": "Silk"}], "top_image": "https://a.example/1.jpg"}),
    "counters": (PAIR, {"train_index": 0, "in_benchmark_train": False, "docker_image": "a:1", "target": 1}),
    "forum tree": (TEXT, {"role": "prompter", "deleted": False, "labels": {"name": ["spam"], "value": [0.0]}}),
    "written-out alpaca": (
        ALPACA,
        {"text": "### Instruction: How many legs?", "data_source": "x", "answer_from": "llm"},
    ),
    "scores": (PAIR, {"loss": 0.0, "train_loss": 1.5, "reward": -1, "score_chosen": 9, "response_length": "12"}),
    "mixture": (CHAT, {"skip_prompt_formatting": False, "avatarUrl": "a.png", "custom_instruction": True, "views": 3}),
    "chat logs": (
        CHAT,
        {"conversation_id": "c1", "turn": 1, "openai_moderation": [{"flagged": False}], "toxic": False},
    ),
    "math": (CHAT, {"problem": "How many legs?", "solution": "It has  8 legs.\n", "answer": 8, "source": "contest"}),
    "two forms": (CHAT, {"conversations": [{"from": "gpt", "value": "It has 8 legs."}], "prompt": "Legs?"}),
    "settings": (CHAT, {"reasoning": "off", "used_in_training": "Small, Large", "rejected_response": "Six."}),
    "objects": (CHAT, {"meta": {"split": "train", "val_loss": 0}, "chat_template_kwargs": {"a": "", "b": True}}),
    "origin": (CHAT, {"original_response": "Eight", "summary": "About legs.", "document": "spiders_2.pdf"}),
}


@pytest.mark.parametrize(("row", "spare"), ORDINARY.values(), ids=ORDINARY)
def test_metadata_passes_and_is_named_once(row, spare):
    account = DatasetStats()
    assert shown(row, row | spare, row | spare, account=account) == shown(row) * 3
    assert account.unread == list(spare)
    assert f"left unread: {', '.join(spare)};" in account.summary()


def test_fields_of_turns_and_parts_are_named_and_empty_fields_are_not():
    account, part = DatasetStats(), {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    turns = [{"role": "user", "content": [part], "language": "en"}, {**TURNS[1], "language": "en", "audio": None}]
    empty = {"images": [], "history": "[]", "answer": " ", "video": {"bytes": None, "path": None}}
    shown({"messages": turns, **empty}, account=account)
    assert account.unread == ["language (in turns)", "cache_control (in parts)"]


def in_answer(**fields):
    return {"messages": [TURNS[0], TURNS[1] | fields]}


def advice(*rows, **keys):
    """The error's text, and the keys that it says to add."""
    with pytest.raises(UserError, match=r"^line \d") as error:
        shown(*rows, **keys)
    return str(error.value), yaml.safe_load("\n".join(x for x in str(error.value).splitlines() if x.startswith("  ")))


BEARING = [
    (CHAT, {"images": ["a.jpg"]}, "media"),
    (CHAT, {"imageUrl": "https://a.example/1.jpg"}, "media"),
    (TEXT, {"scan": {"bytes": "12", "path": "a.png"}}, "media"),
    (ALPACA, {"attachment": "data:image/png;base64,AAAA"}, "media"),
    (CHAT, {"loss_mask": [0, 0, 1]}, "mask"),
    (CHAT, {"mask": [1]}, "mask"),
    (TEXT, {"loss_spans": [[0, 4]]}, "mask"),
    (PAIR, {"exclude_from_training": True}, "flag"),
    (CHAT, {"metadata": {"id": 7, "sft": {"loss_mask": [0, 0]}}}, "mask"),
    (CHAT, {"train_turns": [3]}, "mask"),
    (TEXT, {"loss_start": 5}, "mask"),
    (CHAT, {"chat_template_kwargs": {"custom_instructions": "Be a pirate."}}, "depend"),
    (PAIR, {"is_correct": 0}, "flag"),
    (ALPACA, {"sample_weight": 0.25}, "flag"),
    (CHAT, {"history": [["Hi", "Hello"]]}, "turns"),
    (PAIR, {"followup": [{"from": "human", "value": "And ants?"}]}, "turns"),
    (CHAT, {"corrected_answer": "It has eight."}, "answer"),
    (ALPACA, {"response_b": "Six."}, "answer"),
    (CHAT, {"answer": "leg"}, "answer"),
    (CHAT, {"context": "Spiders"}, "depend"),
    (PAIR, {"choices": ["six", "eight"], "reasoning": "Count them."}, "depend"),
]


@pytest.mark.parametrize(("row", "spare", "kind"), BEARING, ids=[next(iter(each[1])) for each in BEARING])
def test_a_field_that_bears_on_training_stops_until_it_is_ignored(row, spare, kind):
    message, keys = advice(row, row | spare, ignore_fields=["other"])
    assert message.startswith(f"line 2: the column {next(iter(spare))!r} holds")
    assert kind in message
    assert "other" in keys["ignore_fields"]
    account = DatasetStats()
    assert shown(row | spare, account=account, **keys) == shown(row)
    assert account.unread == list(spare)
    named = {"messages": {"chat_key": "messages"}, "text": {"custom_text_key": "text"}}.get(next(iter(row)))
    named = named or {"multi_column_keys": list(row)}
    assert shown(row | spare, **named) == shown(row, **named)


@pytest.mark.parametrize(
    "row",
    [
        in_answer(mask=True),
        in_answer(weight=0.5),
        in_answer(metadata={"train": False}),
        in_answer(loss_mask=[1, 0]),
        in_answer(train_detail=[{"begin_offset": 0, "end_offset": 3, "train": False}]),
        in_answer(images=["a.png"]),
        in_answer(output="Something else."),
        {"messages": json.dumps(in_answer(output="Something else.")["messages"])},
        in_answer(content=[{"type": "image_url", "image_url": {"url": "a"}}, {"text": "It has 8 legs."}]),
        in_answer(content=[{"inlineData": {"data": "AAAA"}}, {"text": "It has 8 legs."}]),
        in_answer(content=[{"text": "It has 8 legs.", "loss_spans": [[0, 2]]}]),
        {**CHAT, "chosen": "Eight."},
        {"dialog": TURNS},
        {"context": TURNS[:1], "response": "It has 8 legs."},
        {"messages": [{"role": "cliënt: 1", "content": "How many legs?"}, {**TURNS[1], "role": "agent"}]},
    ],
)
def test_the_advice_for_a_chat_gives_the_plain_chat(row):
    assert shown(row, **advice(row)[1]) == shown(CHAT)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Long.", "summary": "Short."}, "Text:\n«Long.»\n\nSummary:\nShort.$"),
        ({"text": "A) or B)?", "answer": 2}, "Text:\n«A) or B)?»\n\nAnswer:\n2$"),
        ({"answer": "a", "qid": 7, "source": "s", "问题": "q"}, "问题:\n«q»\n\nAnswer:\na$"),
        ({"post": "p q", "chosen": "c", "rejected": "r"}, "Post:\n«p q»\n\nChosen:\nc$"),
        ({"instruction": "i", "input": "x", "gold": "g"}, "Instruction:\n«i»\n\nInput:\n«x»\n\nGold:\ng$"),
        ({"q": "a", "good_reply": "g", "bad_reply": "b", "why": "w"}, "Q:\n«a»\n\nGood_reply:\ng$"),
        ({"q": "a", "text_rejected": "b", "text_chosen": "g"}, "Q:\n«a»\n\nText_chosen:\ng$"),
        ({"source": "Hej", "target": "Hi"}, "Source:\n«Hej»\n\nTarget:\nHi$"),
        ({"q": "a", "answer": "b", "note": "c"}, "Q:\n«a»\n\nAnswer:\nb$"),
        ({"size": 3, "code": "x = 1", "tags": ["a"]}, "x = 1$"),
    ],
)
def test_the_advice_for_other_columns_trains_the_answer(row, expected):
    assert shown(row, **advice(row)[1]) == [expected]


@pytest.mark.parametrize("spare", [{"choices": ["a", "b"], "answer": 1}, {"title": "t", "answers": {"text": ["a"]}}])
def test_no_advice_leaves_out_the_choices_or_the_answer(spare):
    message, keys = advice({"question": "Which?", **spare})
    assert (keys, "data.row_function" in message) == (None, True)


def test_a_row_without_its_answer_gets_no_advice_to_drop_all_answers():
    message, keys = advice(PAIR, {"id": 2, "prompt": "And ants?"})
    assert (keys, "No column holds an answer to 'prompt'" in message) == (None, True)


def test_more_spellings_of_flags_are_obeyed():
    for flag in ({"has_loss": 0}, {"do_train": False}, {"ignored": True}):
        assert shown({"messages": [*in_answer(**flag)["messages"], *TURNS]})[0].count("«") == 1
    rows = [{"q": "a", "model_reply": text, "label": text == "good"} for text in ("bad", "good")]
    assert shown(*rows, multi_column_keys=["q", "model_reply"]) == ["agood$"]


def test_the_advice_within_a_sentence_works_too():
    message, _ = advice({**TEXT, "dialog": TURNS})
    assert 'set data.chat_key: "dialog"' in message
    assert shown({**TEXT, "dialog": TURNS}, chat_key="dialog") == shown(CHAT)
    row = {"question": "How many legs?", "answer": "It has 8 legs."}
    assert "set data.alpaca_as_chat: true" in advice(row)[0]
    assert shown(row, alpaca_as_chat=True) == shown(CHAT)
    message, _ = advice({**TEXT, "Answer": "Eight"})
    keys = yaml.safe_load(message.rpartition("set data.")[2].removesuffix("."))
    assert shown({**TEXT, "Answer": "Eight"}, **keys) == shown(TEXT)


@pytest.mark.parametrize(
    ("turns", "keys"),
    [
        ([{"id": "7", "q": "a", "r": "b"}], {"conversation_input_key_mask": {"q": False, "r": True}}),
        ([{"human": "7a", "gpt": "b"}], {"conversation_input_key_mask": {"user": False, "gpt": True}}),
        ([{"q": "7a", "answer": "b"}], {"conversation_input_key_mask": {"input": False}}),
    ],
)
def test_a_mask_that_misses_the_question_stops(turns, keys):
    keys = keys | {"conversation_format": "iopairs"}
    assert shown({"conversation": turns}, **keys | advice({"conversation": turns}, **keys)[1]) == ["«7a»b$"]


def test_ignoring_a_column_leaves_the_turns_whole():
    row = in_answer(content=[{"type": "text", "text": "It has 8 legs."}])
    assert shown(row | TEXT, ignore_fields=["Text", "content"]) == shown(CHAT)


def test_prepared_and_streamed_data_name_unread_fields_and_stop(project, caplog):
    project.write_rows(*({"text": text, "author": "me"} for text in "abc"))
    project.prepare()
    assert project.prepare().describe().count("left unread: author") == 1
    caplog.clear()
    stream = StreamedData(DataOptions(**project.keys(streaming=True)), None)
    assert len(list(islice(stream.samples(None, 0), 3))) == 3
    assert caplog.text.count("author") == 1
    project.write_rows(CHAT, CHAT | {"images": ["a.png"]})
    with pytest.raises(UserError, match="line 2: the column 'images'"):
        project.prepare()
    with pytest.raises(UserError, match="line 2: the column 'images'"):
        list(islice(StreamedData(DataOptions(**project.keys(streaming=True)), None).samples(None, 0), 2))


IDS = {"input_ids": list(b"abcd")}


@pytest.mark.parametrize(
    "spare", [{"assistant_tokens_mask": [0, 0, 1, 1]}, {"weights": [0, 0, 1, 1]}, {"label": [-100, -100, 99, 100]}]
)
def test_an_unknown_mask_beside_token_ids_stops_until_it_is_ignored(project, spare):
    project.write_rows(IDS | spare)
    with pytest.raises(UserError, match="holds a mask"):
        project.prepare()
    assert project.shown(ignore_fields=list(spare)) == ["abcd"]


def test_token_rows_obey_flags_and_name_their_metadata(project):
    spare = {"token_type_ids": [0] * 4, "special_tokens_mask": [1, 0, 0, 0], "question": "a b", "answer": "c d"}
    project.write_rows(IDS | spare, {"input_ids": list(b"bad"), "train": False})
    assert project.shown() == ["abcd"]
    assert f"left unread: {', '.join(spare)}" in project.prepare().describe()


def test_ignore_fields_chooses_between_masked_ids_and_their_text(project):
    project.write_rows(IDS | {"text": "text", "labels": [-100, -100, 99, 100], "attention_mask": [1] * 4})
    with pytest.raises(UserError, match=r"'text' in data\.ignore_fields"):
        project.prepare()
    assert project.shown(ignore_fields=["text", "attention_mask"]) == ["__cd"]
    assert project.shown(ignore_fields=["labels"]) == ["text$"]
