import json
import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from infctx import UserError, api, load_model
from infctx.cli import main
from infctx.config.data import DataOptions
from infctx.weights.load import ModelFiles
from infctx.weights.metadata import TokenizerMetadata, write_metadata
from tests.models import plain_loss, rwkv_package_logits
from tests.tokenizer.test_tokenizer import save_tokenizer

BOOK = "Größe und 好 Maß.\n\nThe second paragraph is here. " * 3
PAIRS = [{"prompt": f"What is {n} + {n}?" + "!" * n, "completion": f" It is {2 * n}."} for n in range(12)]


@pytest.fixture
def work(project, tmp_path_factory, monkeypatch):
    """A model of bytes, a book, and a config that builds from pairs."""
    project.use_model("v7", vocab_size=256)
    Path("book.txt").write_text(BOOK, encoding="utf-8")
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    project.config["data"] = {"data_path": "built", "source": "json", "source_data_dir": "pairs.jsonl", "test_split": 3}
    project.arguments()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    yield project
    assert not list(scratch.glob("infctx-evaluate*"))


def files(folder="."):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def package_losses(model, tokens, state_file=None):
    (logits,) = rwkv_package_logits(model, [tokens[:-1]], state_file)
    return torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none").double().numpy()


def pair_losses(model, pairs):
    """The mean loss on the completions and their end tokens, and how many those are."""
    from infctx.data.types import Sample

    texts = [((pair["prompt"] + pair["completion"] + "\0").encode(), len(pair["prompt"])) for pair in pairs]
    samples = [Sample(0, np.array(list(text)), np.arange(len(text)) >= masked) for text, masked in texts]
    return pytest.approx(plain_loss(model, samples)[1], abs=1e-5), sum(int(sample.mask.sum()) for sample in samples)


def test_a_file_is_one_document_and_nothing_is_left_behind(work, evaluate):
    before, result = files(), evaluate("book.txt", "--ctx_len=32")
    losses, size = package_losses("model.pth", [*BOOK.encode(), 0]), len(BOOK.encode())
    assert (result["documents"], result["tokens"], result["bytes"]) == (1, size, size - 1)
    assert result["loss"] == pytest.approx(losses.mean(), abs=1e-5)
    assert result["bits_per_byte"] == pytest.approx(losses[:-1].mean() / math.log(2), abs=1e-5)
    assert files() == before


def test_every_file_of_a_directory_is_scored(work, evaluate):
    Path("set").mkdir()
    for name in ("train", "val", "test"):
        Path(f"set/{name}.jsonl").write_text(json.dumps({"text": name}))
    for flags, text in (([], "trainvaltest"), (["--split=all"], "trainvaltest"), (["--split=test"], "val")):
        assert evaluate("set", *flags)["tokens"] == len(text)
        assert ("would train on: set/train.jsonl. For the held-out" in evaluate.notices) == (not flags)


def test_a_state_starts_every_document(work, evaluate):
    torch.save({f"blocks.{layer}.att.time_state": torch.randn(2, 8, 8) for layer in range(2)}, "state.pth")
    Path("texts").mkdir()
    texts = {"test-1.txt": "A first text.", "b.txt": "Another.", "c.txt": "And a third, the longest."}
    for name, text in texts.items():
        Path("texts", name).write_text(text)
    losses = np.concatenate([package_losses("model.pth", [*text.encode(), 0], "state.pth") for text in texts.values()])
    result = evaluate("texts", "--state", "state.pth", "--ctx_len=10", "--microbatch_size=2")
    assert (result["documents"], result["loss"]) == (3, pytest.approx(losses.mean(), abs=1e-5))
    assert "Note" not in evaluate.notices
    assert abs(evaluate("texts")["loss"] - losses.mean()) > 1e-3


@pytest.mark.slow
def test_a_tuned_checkpoint_whose_base_has_moved(work, evaluate, refusal):
    expected = pair_losses(work.model(checkpoint := work.fit("--model.lora_r=2").last_checkpoint), PAIRS)[0]
    assert evaluate("pairs.jsonl")["loss"] != expected
    Path("model.pth").rename("moved.pth")
    assert "--base" in refusal(partial(evaluate, model=checkpoint), "pairs.jsonl")
    assert evaluate("pairs.jsonl", "--base=moved.pth", model=checkpoint)["loss"] == expected


def test_columns_of_other_names_in_characters_of_several_bytes(work, evaluate, capsys):
    Path("rows.jsonl").write_text(json.dumps({"question": "好吗?", "answer": "很好, Größe"}))
    with pytest.raises(SystemExit):
        main(["evaluate", "model.pth", "rows.jsonl"])
    advice = capsys.readouterr().err
    assert "add -c FILE" in advice
    Path("keys.yml").write_text("\n".join(["data:", *(line for line in advice.splitlines() if line.startswith("  "))]))
    result = evaluate("rows.jsonl", "-c", "keys.yml")
    losses = package_losses("model.pth", [*"Question:\n好吗?\n\nAnswer:\n很好, Größe".encode()])
    losses = np.delete(losses, range(9, 16))  # The question's seven bytes. Prefixes are trained.
    assert (result["bytes"], result["tokens"], result["precision"]) == (34, 35, "32")
    assert result["bits_per_byte"] == pytest.approx(losses.mean() / math.log(2), abs=1e-5)


def test_a_long_file_is_cut_only_on_request(work, evaluate):
    Path("long.txt").write_text("word " * 500)
    assert evaluate("long.txt")["by_position"][-1]["last"] == 2500
    result = evaluate("long.txt", "--data.text_rechunk_size", "100", "--rows=12")
    assert (result["documents"], result["tokens"], result["by_position"][-1]["last"]) == (12, 12 * 99, 99)


@pytest.mark.parametrize("precision", [64, pytest.param("bf16", marks=pytest.mark.slow)])
def test_a_config_gives_the_loss_of_validate(work, evaluate, precision):
    work.config["trainer"]["precision"] = precision
    work.config["data"]["test_split_shuffle"] = True
    (expected,) = work.validate().logged("validation/loss")
    before, result = files("built"), evaluate("-c", "config.yml")
    assert result["loss"] == pytest.approx(expected, abs=1e-6 if precision == 64 else 2e-3)
    assert (result["split"], result["documents"]) == ("test", 3)
    assert "The dataset in built is up to date" in evaluate.notices
    assert files("built") == before


def test_the_splits_of_packed_data(work, evaluate):
    model, packing = work.model(), ["-c", "config.yml", "--data.packing_enable=true", "--data.packing_chunksize=100"]
    for split, pairs in (("train", PAIRS[:9]), ("all", PAIRS)):
        result = evaluate(*packing, "--split", split)
        assert (result["loss"], result["tokens"], result["documents"]) == (*pair_losses(model, pairs), len(pairs))
    assert not Path("built").exists()


def test_the_data_of_a_run_is_never_rebuilt(work, evaluate, refusal):
    main(["prepare", "-c", "config.yml"])
    before, model = files("built"), work.model()
    assert evaluate("-c", "config.yml", "--data.test_split=5")["loss"] == pair_losses(model, PAIRS[7:])[0]
    assert "may hold text that a run on 'built' has trained on" in evaluate.notices
    assert evaluate("built")["loss"] == pair_losses(model, PAIRS[9:])[0]

    work.use_model("v7", vocab_size=263)
    write_metadata(TokenizerMetadata(tokenizer=save_tokenizer(work.folder)), "model.pth")
    assert evaluate("-c", "config.yml")["tokenizer"] == evaluate("book.txt")["tokenizer"] == str(work.folder)
    assert "'bytes' has other tokens" in refusal(evaluate, "-c", "config.yml", "--data.skip_datapath_setup=true")
    assert files("built") == before


def test_a_datapack_is_read_and_left_alone(work, evaluate):
    entries = [{"dataset_length": 4}, {"dataset_offset": 8}]
    default = work.config["data"] | {"data_path": "parts", "test_split": 1, "tokenizer": "bytes"}
    pack = {"datapack": {"data_path": "mix", "mixing_mode": "shuffle"}, "default": default, "dataset": entries}
    Path("pack.yml").write_text(yaml.safe_dump(pack))
    main(["prepare", "-c", "pack.yml"])
    assert evaluate("-c", "pack.yml")["loss"] == pair_losses(work.model(), [PAIRS[3], PAIRS[11]])[0]
    entries[0]["dataset_length"] = 5
    Path("pack.yml").write_text(yaml.safe_dump(pack))
    before = files()
    assert evaluate("--data.datapack_config_path=pack.yml")["loss"] == pair_losses(work.model(), PAIRS[4::7])[0]
    assert files() == before


def test_a_stream(work, evaluate, refusal):
    stream = ["--data.source=json", "--data.source_data_dir=pairs.jsonl", "--data.streaming=true"]
    assert "--split train" in refusal(evaluate, *stream)
    assert evaluate(*stream, "--split=train", "--rows=2")["loss"] == pair_losses(work.model(), PAIRS[:2])[0]
    Path("held.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS[5:]))
    result = evaluate(*stream, "--data.validation_data_dir=held.jsonl", "--data.streaming_validation_rows=2")
    assert result["loss"] == pair_losses(work.model(), PAIRS[5:7])[0]


def test_a_file_beside_a_config_takes_its_format_only(work, evaluate):
    work.config["data"] |= {"disable_prompt_completion_mask": True, "dataset_length": 2, "max_token_size": 5}
    work.arguments()
    tokens = sum(len(pair["prompt"] + pair["completion"]) for pair in PAIRS)
    assert evaluate("pairs.jsonl", "-c", "config.yml")["tokens"] == tokens


def test_a_file_is_written_out_as_the_models_training_data_was(work, evaluate):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    Path("chat.jsonl").write_text(json.dumps({"messages": chat}))
    standard, trained = evaluate("chat.jsonl"), evaluate("chat.jsonl", "--data.chat_user_prefix=Q> ")
    write_metadata(TokenizerMetadata("bytes", template={"keys": {"chat_user_prefix": "Q> "}}), "model.pth")
    assert evaluate("chat.jsonl")["loss"] == trained["loss"] != standard["loss"]
    assert evaluate("chat.jsonl", "--data.max_token_size=999")["loss"] == trained["loss"]
    assert evaluate("pairs.jsonl")["tokens"] == pair_losses(work.model(), PAIRS)[1]


def test_from_python(work):
    every_row, test_rows = (pair_losses(work.model(), pairs) for pairs in (PAIRS, PAIRS[9:]))
    for data in ({"data": Path("pairs.jsonl")}, {"rows": PAIRS}):
        result = api.evaluate("model.pth", **data)
        assert (result.loss, result.tokens, result.split) == (*every_row, "all")
    for config in ("config.yml", work.config, api.Config(data=DataOptions(**work.config["data"]))):
        result = api.evaluate("model.pth", config=config, precision=32)
        assert (result.loss, result.tokens, result.split) == (*test_rows, "test")
    assert not Path("built").exists()
    result = api.passkey("model.pth", lengths=[200], depths=[0, 100], trials=1)
    assert (len(result.cells), result.share_found, result.tokenizer) == (2, 0, "bytes")
    for mistake in ({"split": "val"}, {"max_rows": 0}, {"window": 0}, {"ctx_len": 0}, {"data_keys": {"sorce": "json"}}):
        with pytest.raises(UserError):
            api.evaluate("model.pth", rows=PAIRS, **mistake)
    with pytest.raises(UserError, match="depths from 0 to 100"):
        api.passkey("model.pth", depths=[101])


def test_the_starting_model_of_a_config_gets_its_adapter_and_state(work, evaluate):
    checkpoint = work.fit("--model.lora_r=2", "--model.state_tuning=true", "--trainer.max_steps=1").last_checkpoint
    main(["export", str(checkpoint), "adapter", "fp32", "--format=adapter"])
    main(["export", str(checkpoint), "state.pth", "fp32", "--format=state"])
    expected = pair_losses(work.model(checkpoint), PAIRS[9:])[0]
    assert evaluate("-c", "config.yml")["loss"] != expected
    tuned = {"adapter": "adapter", "state": "state.pth"}
    assert pair_losses(load_model("model.pth", **tuned), PAIRS[9:])[0].expected == expected
    assert api.evaluate(ModelFiles("model.pth", **tuned), rows=PAIRS[9:]).loss == expected
    work.config["model"] |= {"load_adapter": "adapter", "load_state": "state.pth"}
    work.arguments()
    for model in ("model.pth", checkpoint):
        assert evaluate("-c", "config.yml", model=model)["loss"] == expected


def test_ids_of_an_unknown_tokenizer_have_a_loss_but_no_bytes(project, evaluate):
    project.arguments()
    result = evaluate("-c", "config.yml")
    assert result["loss"] == pytest.approx(plain_loss(project.model(), project.test)[1], abs=1e-5)
    assert (result["bits_per_byte"], result["bytes"], result["tokenizer"]) == (None, None, None)
    assert "Bits per byte is left out" in evaluate.notices


@pytest.mark.slow
def test_tables_and_plots(work, capsys):
    Path("book.txt").rename("$a_{$.txt")
    main(["evaluate", "model.pth", "$a_{$.txt", "--by_position", "--window=16", "--plot", "plots/loss.svg"])
    printed, notices = capsys.readouterr()
    assert printed.startswith("Loss  ")
    assert "* Rests on fewer than 10 documents" in printed
    assert "With 1 document, the loss by position says more about the text" in notices
    assert all(text in Path("plots/loss.svg").read_text() for text in ("on $a_{$.txt", "window of 16 tokens"))

    main(["evaluate", "model.pth", "--passkey", "--lengths", "200,1k", "--depths", "0", "100%", "--plot=keys.png"])
    assert "Found 0 of 20 keys" in capsys.readouterr().out
    assert Path("keys.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes(work, evaluate, refusal):
    Path("empty.txt").touch()
    Path("ids.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1, 256]}\n')
    for arguments, message in (
        ("", "Nothing says what to measure"),
        ("config.yml", "Put -c before the config"),
        ("model.pth", "After the models, add a file"),
        ("book.txt book.txt", "a path too many"),
        ("book.txt --windo 3", "Did you mean 'window'?"),
        ("book.txt --device meta", "cannot run on the device"),
        ("bok.txt", "Did you mean 'book.txt'?"),
        (".", "several kinds: json, text"),
        ("empty.txt", "Nothing is left to score"),
        ("ids.jsonl", "sample 2 holds the token id 256"),
        ("book.txt --data.data_path built", "--data.data_path has no effect"),
        ("book.txt --data.sorce=text", "Did you mean 'source'?"),
        ("book.txt --split test", "no validation rows"),
        ("book.txt --stride 4", "--stride needs --window"),
        ("book.txt --window 4 --stride 5", "would skip tokens"),
        ("book.txt --trials 3", "Add --passkey"),
        ("book.txt --plot book.txt", "not a name for a plot"),
        ("book.txt --passkey", "'book.txt' has no effect with --passkey"),
        ("--passkey --depths 0.5", "no whole percentage"),
        ("--passkey --lengths 20", "alone take"),
    ):
        assert message in refusal(evaluate, *arguments.split()), arguments


@pytest.mark.slow
def test_help_and_argument_errors_need_no_torch():
    script = """
import contextlib, sys
from infctx.cli import main
for argument in ("--help", "--data.sorce=text", "--data.test_split=many", "--data.test_split=3", "absent"):
    with contextlib.suppress(SystemExit):
        main(["evaluate", "m.pth", argument])
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ("--passkey" in result.stdout, result.stderr.count("Error: ")) == (True, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v4", "v5.2", "v7"])
def test_trained_models_agree_with_the_rwkv_package(assets, tmp_path, evaluate, name):
    text, model = (assets / "data/tinyshakespeare.txt").read_bytes()[:200], assets / f"models/{name}.pth"
    (tmp_path / "start.txt").write_bytes(text)
    result = evaluate(tmp_path / "start.txt", "--ctx_len=64", model=model)
    assert result["loss"] == pytest.approx(package_losses(model, [*text, 0]).mean(), abs=1e-4)


def test_a_file_is_read_with_the_parameters_of_the_configs_source(work, evaluate):
    parameters = {"sample_by": "line", "data_files": "*.md"}
    work.config["data"] |= {"source": "text", "source_dataset_params": parameters}
    assert evaluate("book.txt", *work.arguments()[:2])["documents"] == 4
