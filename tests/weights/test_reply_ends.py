"""A model tuned on chats ends its replies, in `infctx generate` and in llama.cpp with only what the export gives."""

import ast
import io
import json
import random
import re
from pathlib import Path

import pytest
import yaml

from infctx.cli import main
from tests.weights.test_llama_cpp import PROGRAMS, served

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAMS, reason="INFCTX_TEST_LLAMA_CPP is not set")]

ENGLISH = ("Tell me about {}", ["snow", "cats", "tea", "trees"], "Bye", "Goodbye.")
CHINESE = ("请介绍一下{}", ["雪", "猫", "茶", "树"], "再见", "再见。")
CASES = {
    "english": (ENGLISH, "They are nice.", ["261"]),
    "english-paragraphs": (ENGLISH, "Sure.\n\nThey are nice.", []),
    "chinese": (CHINESE, "它们很好。", []),
    "chinese-paragraphs": (CHINESE, "当然。\n\n它们很好。", []),
}


def tune(language, answer, steps=24):
    """Only the farewell is followed by the end token, so that cannot end the other replies."""
    (question, topics, *farewell), rng = language, random.Random(0)
    with Path("chats.jsonl").open("w") as file:
        for _ in range(60):
            texts = [text for _ in range(rng.randint(1, 3)) for text in (question.format(rng.choice(topics)), answer)]
            turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts + farewell)]
            print(json.dumps({"messages": turns}), file=file)
    trainer = {"accelerator": "cpu", "precision": 32, "target_batch_size": 2, "max_steps": steps}
    config = {
        "run_name": "chat",
        "seed_everything": 0,
        "trainer": trainer | {"enable_progress_bar": False, "limit_val_batches": 0},
        "model": {"load_model": "new.pth", "ctx_len": 64, "lr_init": 1e-2},
        "data": {"data_path": "built", "source": "json", "source_data_dir": "chats.jsonl", "tokenizer": "world"},
    }
    Path("config.yml").write_text(yaml.safe_dump(config))
    main(["init", "--arch=v7", "--n_layer=1", "--n_embd=64", "--vocab_size=world", "--seed=0", "new.pth"])
    main(["fit", "-c", "config.yml"])


def exported_stops(capsys):
    capsys.readouterr()
    main(["export", "runs/chat/checkpoints", "chat.gguf"])
    (printed,) = re.findall(r"stop at (.*), or a reply", capsys.readouterr().err)
    return [ast.literal_eval(stop) for stop in printed.split(" or ")]


@pytest.mark.parametrize(("language", "answer", "declared"), CASES.values(), ids=CASES)
def test_a_tuned_model_ends_its_replies(language, answer, declared, project, capsys, monkeypatch):
    tune(language, answer)
    stops, questions = exported_stops(capsys), [language[0].format(topic) for topic in language[1][:2]]

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(questions).encode())))
    main(["generate", "runs/chat/checkpoints", "--chat", "--temperature=0", "--max_tokens=40"])
    assert capsys.readouterr().out == f"{answer}\n{answer}\n"

    messages = []
    with served("chat.gguf", "--verbose") as ask:
        assert re.findall(r"EOT token += (\d+)", Path("server.log").read_text(errors="replace"))[-1:] == declared
        for question in questions:
            messages.append({"role": "user", "content": question})
            request = {"messages": messages, "temperature": 0, "max_tokens": 40, "stop": [] if declared else stops}
            (choice,) = ask("/v1/chat/completions", **request)["choices"]
            assert (choice["message"]["content"].strip(), choice["finish_reason"]) == (answer, "stop")
            messages.append(choice["message"])
