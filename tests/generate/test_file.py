"""generate --prompts: the prompts that rows give, and the file of answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from infctx import api
from infctx.cli import main
from infctx.data.formats.template import Template
from infctx.generate.api import TextModel
from infctx.generate.batch import Answer
from infctx.weights.metadata import TokenizerMetadata, write_metadata
from infctx.weights.write import save_model
from tests.data.formats.test_template import IOPAIRS, SENDER
from tests.data.rows import built_in, encoded, options
from tests.models import random_model

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "SECRET"}
ASKED = "User: Hi\n\nAssistant:"
COLUMNS = {
    "multi_column_keys": ["q", "why", "a"],
    "multi_column_prefix": ["Q: ", "\nWhy: ", "\nA: "],
    "multi_column_train_mask": [False, True, True],
}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(random_model("v7", vocab_size=256, n_layer=1), Path("model.pth"), torch.float32)


def answered(rows, *flags, file="in.jsonl"):
    Path(file).write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
    main(["generate", "model.pth", f"--prompts={file}", "--output=out.jsonl", "--force", *flags])
    return [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]


@pytest.fixture
def prompts(monkeypatch):
    """Returns the prompt of each row, without running the model."""

    def echo(self, requests, batch_size):
        seen[:] = [bytes(request.prompt).decode() for request in requests]
        return [Answer("", 0, False)] * len(requests)

    seen = []
    monkeypatch.setattr(TextModel, "answers", echo)
    return lambda *arguments, **keywords: answered(*arguments, **keywords) and list(seen)


def record(format, **keys):
    write_metadata(TokenizerMetadata("bytes", template=Template.of(format, options(**keys)).to_json()), "model.pth")


def test_each_layout_with_its_answer_and_without(prompts):
    cases = [
        ({"text": "Once"}, "Once"),
        ({"prompt": "2+2="}, "2+2="),
        ({"Prompt": "2+2=", "Completion": "SECRET"}, "2+2="),
        ({"prompt": "2+2=", "answer": 4}, "2+2="),
        ({"prompt": "2+2=", "chosen": "SECRET", "rejected": "5"}, "2+2="),
        ({"prompt": "2+2=", "completions": ["SECRET"], "labels": [True]}, "2+2="),
        ({"instruction": "Add"}, "Instruction:\nAdd\n\nOutput:\n"),
        ({"instruction": "Add", "input": "1", "output": "SECRET"}, "Instruction:\nAdd\n\nInput:\n1\n\nOutput:\n"),
        ({"instruction": "Add", "reasoning": "SECRET", "response": ""}, "Instruction:\nAdd\n\nOutput:\n"),
        ({"question": "Hi", "answer": "SECRET"}, ASKED),
        ({"messages": [USER]}, ASKED),
        ({"messages": [USER, REPLY], "prompt": "Hi"}, ASKED),
        ({"prompt": [USER]}, ASKED),
        ({"prompt": [USER], "completion": [REPLY]}, ASKED),
        ({"chosen": [USER, REPLY], "rejected": [USER, USER]}, ASKED),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "SECRET"}]}, ASKED),
        ({"messages": [USER, {"role": "assistant", "content": "Yes"}, USER, REPLY]}, f"{ASKED} Yes\n\n{ASKED}"),
        ({"segments": [{"text": "a", "label": False}, {"text": "SECRET", "label": True}]}, "a"),
        ({"input_ids": [97, 98, 99], "attention_mask": [0, 0, 1]}, "ab"),
        ({"input_ids": [97, 98, 0]}, "ab"),
    ]
    assert prompts([row for row, _ in cases]) == [prompt for _, prompt in cases]


def test_messages_go_into_the_model_s_template(prompts):
    Path("tools.json").write_text('[{"type": "function", "function": {"name": "add", "parameters": {"max": 1.50}}}]')
    tool = {"name": "add", "parameters": {"max": 1.5}}
    (trained,) = encoded([{"system": "Be brief", "tools": [tool], "messages": [USER, REPLY]}], built_in("bytes"))
    expected = bytes(trained.tokens.tolist()).decode().partition(" SECRET")[0].replace("1.5", "1.50") + " <think"
    flags = ["--chat", "--system=Be brief", "--tools=tools.json", "--think=on"]
    assert (
        prompts([{"prompt": "Hi"}, {"text": "Hi"}, {"instruction": "Hi"}, {"messages": [USER]}], *flags)
        == [expected] * 4
    )
    assert prompts("Hi\n\nHi\n", "--chat", file="in.txt") == [ASKED] * 2
    Path("keys.yml").write_text("data: {custom_text_key: odd}")
    assert prompts([{"odd": "Hi"}], "--chat", "--config=keys.yml") == [ASKED]
    record("chat", chat_user_prefix="Q> ")
    assert prompts("instruction,output\nHi,SECRET\n", file="in.csv") == ["Q> Hi\n\nAssistant:"]
    record("multi-column", **COLUMNS)
    rows = [{"q": "Hi", "why": "SECRET", "a": "SECRET"}, {"q": "Hi"}, {"messages": [USER]}]
    assert prompts(rows) == ["Q: Hi\nWhy: "] * 3


@pytest.mark.parametrize("from_config", [False, True])
@pytest.mark.parametrize("keys", [IOPAIRS, SENDER], ids=["iopairs", "sender"])
def test_described_conversations(prompts, keys, from_config):
    turns = [
        {"From": ("human", "gpt")[n % 2], "value": text} if keys is SENDER else {"qA"[n % 2]: text}
        for n, text in enumerate(["Hi", "Yes", "And?", "SECRET"])
    ]
    (trained,) = encoded([{"conversation": turns}], built_in("bytes"), **keys)
    Path("keys.yml").write_text(yaml.safe_dump({"data": keys}))
    if not from_config:
        record(keys["conversation_format"], **keys)
    seen = prompts([{"conversation": turns}, {"conversation": turns[:-1]}], *["--config=keys.yml"] * from_config)
    assert seen == [bytes(trained.tokens.tolist()).decode().partition("SECRET")[0]] * 2


@pytest.mark.parametrize("flags", [[], ["--chat"], ["--chat", "--think=off"]])
def test_a_row_s_seed_gives_its_answer_alone(capsys, flags):
    flags = [*flags, "--max_tokens=12", "--presence_penalty=2"]
    rows = [{"id": n, "prompt": "ab"[: 1 + n % 2], "tags": [1.5, None]} for n in range(3)]
    written = answered(rows, *flags, "--seed=1", "--batch_size=2")
    assert written == answered(rows, *flags, "--seed=1")
    assert len({row["generated"] for row in written}) == 3
    for row, result in zip(rows, written, strict=True):
        assert row.items() <= result.items()
        capsys.readouterr()
        main(["generate", "model.pth", f"--prompt={row['prompt']}", f"--seed={result['generated_seed']}", *flags])
        assert capsys.readouterr().out == row["prompt"] * ("--chat" not in flags) + result["generated"] + "\n"


@pytest.mark.parametrize("keys", [{}, {"source": "text"}])
def test_the_remedy_for_another_encoding_keeps_a_prompt_on_each_line(refusal, keys):
    Path("in.txt").write_bytes("Größe\r\nMaß\r\n".encode("cp1252"))
    command = ["generate", "model.pth", "--prompts=in.txt", "--output=out.jsonl", "--max_tokens=1"]
    assert "-c FILE" in refusal(main, command)
    Path("keys.yml").write_text(yaml.safe_dump({"data": keys | {"source_dataset_params": {"encoding": "cp1252"}}}))
    main([*command, "--config=keys.yml"])
    assert [json.loads(line)["text"] for line in Path("out.jsonl").read_bytes().splitlines()] == ["Größe", "Maß"]


def test_every_file_of_a_directory_is_answered(prompts):
    Path("set").mkdir()
    for name in ("train", "val", "test"):
        Path(f"set/{name}.jsonl").write_text(json.dumps({"text": name}))
    assert prompts([], "--prompts=set") == ["test", "train", "val"]


def test_a_link_to_the_prompts_is_not_replaced(refusal):
    Path("in.jsonl").touch()
    Path("out.jsonl").hardlink_to("in.jsonl")
    assert "which is the input" in refusal(answered, [{"text": "a"}])


def test_the_api_has_the_penalties_and_thinking():
    flags = ["--think=on", "--presence_penalty=2", "--frequency_penalty=1", "--temperature=0", "--max_tokens=20"]
    (row,) = answered([{"messages": [USER]}], "--chat", *flags)
    options = {"think": True, "presence_penalty": 2, "frequency_penalty": 1, "temperature": 0, "max_tokens": 20}
    assert api.generate("model.pth", [USER], **options) == row["generated"]


def test_a_reply_ends_at_the_next_label(monkeypatch, capsys):
    tokens = iter(b" One\n\nUser: Two\n\nThree")
    monkeypatch.setattr("infctx.generate.sample_token", lambda *_: next(tokens))
    written = answered([{"messages": [USER]}] * 2, "--batch_size=1", "--max_tokens=11")
    assert [(row["generated"], row["finish_reason"]) for row in written] == [
        ("One", "stop"),
        ("Two\n\nThree", "length"),
    ]
    assert "cut off 1 of the replies" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"text": "a"}, {"text": ""}], [], "in.jsonl, line 2: there is no prompt"),
        ([{"text": "a"}, {"prompt": "", "completion": "b"}], [], "in.jsonl, line 2: there is no prompt"),
        ([{"messages": [REPLY]}], [], "no message from the user"),
        ([{"odd": "a"}], [], "-c FILE"),
        (
            [{"id": 1, "question": ""}],
            [],
            "in.jsonl, line 1: the row has the columns ['id', 'question'], but no prompt",
        ),
        ([{"text": "a"}], ["--prompts=."], "Name a file outside it"),
        ([{"input_ids": [300]}], [], "token 300"),
        ([{"text": "a"}], ["--output=in.jsonl"], "which is the input"),
        ([{"text": "a"}], ["--output=model.pth"], ".jsonl file"),
        ([{"text": "a"}], ["--prompt=a"], "Remove one"),
        ([{"text": "a"}], ["--chat", "--tools=in.jsonl"], "must list tools"),
        ([{"text": "a"}], ["--chat", "--tools=gone.json"], "Cannot read 'gone.json'"),
    ],
)
def test_a_mistake_leaves_the_earlier_answers(refusal, rows, flags, message):
    Path("out.jsonl").write_text("earlier")
    assert message in refusal(answered, rows, *flags)
    assert Path("out.jsonl").read_text() == "earlier"
    assert "--force" in refusal(main, ["generate", "model.pth", "--prompts=in.jsonl", "--output=out.jsonl"])


@pytest.mark.slow
def test_the_benchmark():
    script = Path(__file__).parents[2] / "benchmarks/generation.py"
    result = subprocess.run(
        [sys.executable, script, "--toy", "--prompts=3", "--tokens=2"], capture_output=True, text=True
    )
    assert "3 of 3 answers are the same" in result.stdout, result.stdout + result.stderr
