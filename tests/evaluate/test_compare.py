from pathlib import Path

import pytest
import torch

from infctx import UserError, api
from infctx.cli import main
from infctx.evaluate.compare import comparison_figure
from tests.evaluate.references import read_rows, write_rows
from tests.evaluate.test_command import package_losses
from tests.models import random_model

TEXTS = ["A first text.", "Größe und 好", "And a third, which is the longest of them."]


@pytest.fixture
def two_models(project):
    project.use_model("v7", vocab_size=256)
    torch.save(random_model("v6", vocab_size=256).state_dict(), "_$other$.pth")
    write_rows("texts.jsonl", [{"text": text} for text in TEXTS])
    return ["model.pth", "_$other$.pth"]


def test_each_model_and_each_row_has_its_own_loss(two_models, evaluate):
    results = evaluate(two_models[1], "texts.jsonl", "--row_scores=rows.jsonl", "--ctx_len=8", "--microbatch_size=2")
    assert [result["model"] for result in results] == two_models
    expected = [
        {"model": model, "document": number, "text": text, "tokens": len(text.encode())}
        | {"loss": pytest.approx(package_losses(model, [*text.encode(), 0]).mean(), abs=1e-5)}
        for model in two_models
        for number, text in enumerate(TEXTS, 1)
    ]
    assert read_rows("rows.jsonl") == expected
    alone = evaluate("texts.jsonl", "--row_scores=rows.jsonl", model=two_models[1])
    assert results[1]["loss"] == pytest.approx(alone["loss"], abs=1e-5)
    assert read_rows("rows.jsonl") == expected[3:]


def test_the_windows_of_a_row_add_up(two_models):
    result = api.evaluate("model.pth", "texts.jsonl", window=6, row_scores=True)
    assert [row["tokens"] for row in result.row_scores] == [len(text.encode()) for text in TEXTS]
    assert sum(row["loss"] * row["tokens"] for row in result.row_scores) == pytest.approx(result.loss * result.tokens)


def test_a_directory_is_a_model_if_it_has_a_checkpoint(two_models, evaluate, refusal):
    Path("saved").mkdir()
    Path(two_models[1]).rename("saved/last.ckpt")
    assert [one["model"] for one in evaluate("saved", "--lambada=texts.jsonl")] == ["model.pth", "saved"]
    assert "'absent.pth' does not exist" in refusal(evaluate, "absent.pth", "texts.jsonl")
    assert "named twice" in refusal(evaluate, "model.pth", "texts.jsonl")


def test_losses_on_other_tokens_get_a_warning(two_models, capsys):
    api.compare(results := {str(rows): api.evaluate("model.pth", "texts.jsonl", max_rows=rows) for rows in (1, 2)})
    assert "scored on different tokens" in capsys.readouterr().err
    with api.Config(log_level="error").applied():
        api.compare(results)
    assert not capsys.readouterr().err


def test_the_table_and_the_curves_hold_each_models_figures(two_models):
    results = {name: api.evaluate(name, "texts.jsonl") for name in two_models}
    header, losses, *_ = (line.split() for line in api.compare(results).splitlines())
    assert (header, losses) == (two_models, ["Loss", *(f"{result.loss:.4f}" for result in results.values())])
    curves = [list(line.get_ydata()) for line in comparison_figure(results).axes[0].lines]
    assert all([one.loss for one in result.by_position] in curves for result in results.values())
    with pytest.raises(UserError, match="of one kind"):
        api.compare(results | {"other": api.lambada("model.pth", "texts.jsonl")})


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["texts.jsonl", "--lambada=texts.jsonl", "--passkey --lengths=200,300 --trials=1"])
def test_one_plot_names_every_model(two_models, capsys, mode):
    main(["evaluate", *two_models, *mode.split(), "--plot=both.svg"])
    assert two_models in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert all(f">{name}<" in Path("both.svg").read_text() for name in two_models)
