"""A tokenizer that is not the model's stops every command, and one that keeps the model's ids stops none."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml

from infctx.cli import main
from infctx.data.metadata import TokenizerMetadata
from infctx.data.types import Sample
from infctx.errors import UserError
from infctx.tokenizer import load_tokenizer
from infctx.weights.metadata import (
    Candidate,
    ModelMetadata,
    describe,
    find_mismatch,
    read_metadata,
    tokenizer_for,
    write_metadata,
)
from tests.tokenizer.test_tokenizer import save_tokenizer
from tests.tokenizer.test_world_file import save_vocabulary

OWN = {257: "one", 258: "two"}
TINY = {"n_layer": 2, "n_embd": 8, "head_size": 8, "dim_ffn": 8}


@pytest.fixture
def work(project):
    """A model that records own.txt. other.txt has the same size and other ids, and more.txt adds a token."""
    project.use_model("v7", **TINY, vocab_size=259)
    save_vocabulary("other.txt", {257: "two", 258: "one"})
    save_vocabulary("more.txt", OWN | {259: "three"})
    write_metadata(describe(load_tokenizer(save_vocabulary("own.txt", OWN)), {}), "model.pth")
    Path("rows.jsonl").write_text("".join(json.dumps({"text": f"one two three {n}"}) + "\n" for n in range(5)))
    project.config["data"] = {"data_path": "built", "source": "json", "source_data_dir": "rows.jsonl"}
    return project


def run(project, command, *flags):
    others = {"generate": ["--prompt=one", "--max_tokens=1"], "evaluate": ["rows.jsonl"], "export": ["out.pth"]}
    if command in others:
        main([command, "model.pth", *others[command], *flags])
    else:
        main([command, *project.arguments()[: 2 if command in ("prepare", "preview") else 3], *flags])


def advised_flag(message):
    return re.search(r"--(data\.)?tokenizer=\S+", message)[0]


@pytest.mark.parametrize(
    "command", ["preview", "prepare", "check", "fit", "validate", "generate", "evaluate", "export"]
)
def test_every_command_stops_and_both_remedies_work(work, refusal, capsys, command):
    wrong = "--tokenizer=other.txt" if command in ("generate", "evaluate", "export") else "--data.tokenizer=other.txt"
    message = refusal(run, work, command, wrong)
    assert "'other.txt' has other tokens or ids" in message
    assert not Path("built").exists()
    run(work, command, wrong, advised_flag(message))
    assert "allow_mismatch" not in capsys.readouterr().err
    run(work, command, wrong, re.search(r"--allow_mismatch=\w+", message)[0])
    assert capsys.readouterr().err.count("allow_mismatch names tokenizer") == 1


def test_saved_data_a_stream_a_datapack_and_a_config_are_checked_too(work, refusal):
    run(work, "prepare", "--data.tokenizer=other.txt", "--model.load_model=null")
    assert "build the data again" in refusal(run, work, "fit", "--data.skip_datapath_setup=true")
    assert "build the data again" in refusal(main, ["evaluate", "model.pth", "built"])
    work.config["data"]["tokenizer"] = "other.txt"
    assert "other tokens" in refusal(run, work, "fit", "--data.streaming=true", "--trainer.max_steps=1")
    assert "other tokens" in refusal(run, work, "generate", "-c", "config.yml")
    assert "other tokens" in refusal(main, ["evaluate", "model.pth", "--passkey", "--tokenizer=other.txt"])

    default = work.config["data"] | {"data_path": "parts"}
    pack = {"datapack": {"data_path": "mix", "mixing_mode": "concat"}, "default": default, "dataset": [{}]}
    Path("pack.yml").write_text(yaml.safe_dump(pack))
    work.config["data"] = {"datapack_config_path": "pack.yml"}
    message = refusal(run, work, "prepare")
    assert not Path("parts").exists()
    default["tokenizer"] = re.search(r"under default, set tokenizer: (\S+)", message)[1]
    Path("pack.yml").write_text(yaml.safe_dump(pack))
    run(work, "prepare")


def test_added_tokens_need_room_and_are_then_the_models_own(work, refusal):
    message = refusal(run, work, "fit", "--data.tokenizer=more.txt")
    main(shlex.split(re.search(r"infctx (resize .*)", message)[1]))
    work.fit("--data.tokenizer=more.txt", "--model.load_model=grown.pth")
    assert read_metadata(work.last_checkpoint).vocabulary.size == 260

    main(["resize", "model.pth", "roomy.pth", "--add_tokens=900"])
    checkpoint = work.fit("--data.tokenizer=more.txt", "--model.load_model=roomy.pth").last_checkpoint
    # The checkpoint has learned the added token, whatever model its run began from.
    settings = ["--data.tokenizer=own.txt", "--model.load_model=roomy.pth", f"--ckpt_path={checkpoint}"]
    assert advised_flag(refusal(run, work, "validate", *settings)).endswith("more.txt")

    save_vocabulary("shifted.txt", {257: "zero", 258: "one", 259: "two"})
    assert "does not keep the ids" in refusal(main, ["resize", "model.pth", "new.pth", "--tokenizer=shifted.txt"])


def test_a_tokenizer_is_known_by_its_ids_and_not_by_its_file(work):
    Path("own").mkdir()
    record = describe(load_tokenizer(save_tokenizer(Path("own"))), {})
    Path("resaved.json").write_text(json.dumps(json.loads(Path("own/tokenizer.json").read_text()), indent=1))
    without_hash = TokenizerMetadata(record.tokenizer, {}, record.tokenizer_identity)  # As format 1 has it.
    assert tokenizer_for(ModelMetadata(263, without_hash), "resaved.json").identity != record.tokenizer_identity
    Path("own/tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    with pytest.raises(UserError, match="trained to end with id 2"):
        tokenizer_for(ModelMetadata(263, record))
    save_tokenizer(Path("own"), end="<eos>")
    for known in (record, without_hash):
        with pytest.raises(UserError, match="has changed since"):
            tokenizer_for(ModelMetadata(263, known))
    shutil.rmtree("own")
    assert tokenizer_for(ModelMetadata(263, record), "resaved.json").vocab_size == 263


@pytest.mark.parametrize(
    ("name", "size", "vocab_size", "stops"),
    [
        ("neox", 50277, 65536, True),
        ("neox", 50277, 65544, True),
        ("world", 65530, 50277, True),
        ("own", 60000, 65536, True),
        ("own", 50257, 50277, True),
        ("bytes", 256, 32000, True),
        ("neox", 50277, 50432, False),
        ("world", 65530, 65529, False),
        ("world", 65530, 70000, False),
        ("own", 65533, 65536, False),
        ("own", 50257, 50304, False),
        ("own", 32000, 32768, False),
        ("binidx", 0, 65536, False),
    ],
)
def test_without_a_record_the_sizes_decide(name, size, vocab_size, stops):
    assert bool(find_mismatch(ModelMetadata(vocab_size), Candidate(name, size, name, lambda: None))) == stops


def test_an_untrained_model_takes_any_tokenizer_that_fits(work, refusal):
    prepare = partial(run, work, "prepare", "--data.tokenizer=own.txt", "--model.load_model=large.pth")
    main(["init", "--n_layer=1", "--n_embd=8", "--head_size=8", "--vocab_size=2000", "large.pth"])
    prepare()
    work.use_model("v7", **TINY, vocab_size=2000)
    shutil.copy("model.pth", "large.pth")
    assert "259 tokens, and the model 2,000" in refusal(prepare)


def test_ready_made_ids_leave_the_model_its_tokenizer(work):
    work.config["data"] = {"data_path": "data", "tokenizer": "world"}  # Too large to have made them for this model.
    assert read_metadata(work.fit().last_checkpoint) == read_metadata("model.pth")


@pytest.mark.parametrize(
    ("largest", "key", "stops"),
    [(50200, None, True), (61000, None, False), (255, None, False), (255, "neox", True), (61000, "neox", False)],
)
def test_another_programs_data_for_a_world_model(project, refusal, largest, key, stops):
    project.use_model("v7", **TINY, vocab_size=65536)
    project.use_rows([Sample(0, np.array([1, largest]), np.ones(2, bool))])
    project.config["data"]["tokenizer"] = key
    if stops:
        assert advised_flag(refusal(run, project, "prepare")) == "--data.tokenizer=world"
    else:
        run(project, "prepare")


def test_the_tokenizer_in_a_models_directory_is_used(work, capsys):
    work.use_model("v4", **TINY, vocab_size=264)
    main(["export", "model.pth", "folder", "--format=hf"])
    save_tokenizer(Path("folder"))
    main(["evaluate", "folder", "rows.jsonl", "--json"])
    assert json.loads(capsys.readouterr().out.partition("\n")[2])["tokenizer"] == str(Path("folder").absolute())
