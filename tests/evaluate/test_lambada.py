import math
from pathlib import Path

import numpy as np
import pytest
import torch

from infctx import UserError, api
from tests.evaluate.references import package_scores, read_rows, write_rows

PASSAGES = ["One two three", "Größe und\n好 Maß", "a b", "Two  spaces and a long tail: " * 3 + "end."]


def check(evaluate, model, passages, *flags, state_file=None):
    write_rows("lambada.jsonl", [{"text": text} for text in passages])
    pairs = [(text[: text.rindex(" ")], text[text.rindex(" ") :]) for text in passages]
    log_probabilities, correct = zip(*package_scores(model, pairs, state_file), strict=True)
    result = evaluate("--lambada=lambada.jsonl", "--row_scores=rows.jsonl", *flags, model=model)
    assert result["perplexity"] == pytest.approx(math.exp(-np.mean(log_probabilities)), rel=1e-4)
    assert (result["accuracy"], result["passages"]) == (np.mean(correct), len(passages))
    rows = read_rows("rows.jsonl")
    assert [row["log_probability"] for row in rows] == pytest.approx(log_probabilities, abs=1e-4)
    assert [(row["word"], row["correct"]) for row in rows] == [
        (word[1:], hit) for (_, word), hit in zip(pairs, correct, strict=True)
    ]
    return result


def test_the_figures_are_the_rwkv_packages(project, evaluate):
    project.use_model("v7", vocab_size=256)
    check(evaluate, "model.pth", PASSAGES, "--ctx_len=16", "--microbatch_size=3")
    torch.save({f"blocks.{layer}.att.time_state": torch.randn(2, 8, 8) for layer in range(2)}, "state.pth")
    check(evaluate, "model.pth", PASSAGES, "--state=state.pth", state_file="state.pth")
    assert [row["word"] for row in api.lambada("model.pth", "lambada.jsonl", max_rows=2).row_scores] == ["three", "Maß"]
    write_rows("spaces.jsonl", [{"text": "a b\n"}, {"text": "a c "}])
    assert [row["word"] for row in api.lambada("model.pth", "spaces.jsonl").row_scores] == ["b", "c"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v4", "v5.2", "v7"])
def test_trained_models_get_some_words_right(project, assets, evaluate, name):
    text = (assets / "data/tinyshakespeare.txt").read_text()
    ends = [place + 4 for place in range(1000, 9000) if text[place : place + 5] in (" the ", " you ")]
    passages = [text[end - 40 : end] for end in ends[:16]]
    result = check(evaluate, assets / f"models/{name}.pth", passages, "--ctx_len=64")
    assert 0 < result["accuracy"] < 1


def test_mistakes(project, evaluate, refusal):
    project.use_model("v7", vocab_size=256)
    write_rows("good.jsonl", [{"text": "a b"}])
    write_rows("bad.jsonl", [{"text": "a b"}, {"text": "word"}])
    Path("empty.jsonl").touch()
    for arguments, message in (
        ("--lambada absent.jsonl", "RWKV-v7/misc/lambada_test.jsonl"),
        ("--lambada bad.jsonl", "bad.jsonl, line 2: Each row needs"),
        ("--lambada empty.jsonl", "is empty"),
        ("--lambada good.jsonl --passkey", "separate measurements"),
        ("--lambada good.jsonl --chat", "--chat has no effect with --lambada"),
        ("--lambada good.jsonl --data.source=json", "--data.source has no effect"),
        ("--lambada good.jsonl --row_scores good.jsonl", "which is the input"),
        ("--lambada good.jsonl --row_scores bad.jsonl", "holds no scores"),
        ("--lambada good.jsonl --row_scores scores.csv", "Name a .jsonl file"),
        (". --data.source=json --row_scores scores.jsonl", "Name a file outside it"),
        ("--lambada good.jsonl --row_scores good.jsonl/rows.jsonl", "Cannot write"),
        ("good.jsonl --num_fewshot 0", "Add --tasks"),
    ):
        assert message in refusal(evaluate, *arguments.split()), arguments
    assert read_rows("good.jsonl") == [{"text": "a b"}]
    with pytest.raises(UserError, match="max_rows"):
        api.lambada("model.pth", "good.jsonl", max_rows=0)
