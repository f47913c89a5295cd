"""Writing each format and reading it back, and what is refused on either way."""

import errno
import json
import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import safetensors.torch
import torch

import infctx
from infctx import UserError
from infctx.cli import main
from infctx.data.formats.template import Template
from infctx.data.formats.types import Turn
from infctx.data.metadata import TokenizerMetadata
from infctx.model.adapters import add_initial_state
from infctx.model.rwkv import new_model
from infctx.model.spec import new_spec
from infctx.weights.metadata import read_metadata, write_metadata
from infctx.weights.read import fingerprint_of, read_weights
from infctx.weights.write import save_model
from tests.models import random_model
from tests.project import largest_difference
from tests.weights.exports import assert_same_logits, contents, export, logits_of, make

ROUND_TRIPS = [("safetensors", "v5.2"), ("safetensors", "v7"), ("hf", "v4"), ("fla", "v6"), ("fla", "v7")]
LLAMA = {"n_embd": 64, "head_size": 64, "vocab_size": 256}


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    path = Path(folder, "model.safetensors")
    safetensors.torch.save_file(change(safetensors.torch.load(path.read_bytes())), path)


@pytest.mark.parametrize(("format", "arch"), ROUND_TRIPS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_round_trip_keeps_every_bit_and_shape(format, arch, dtype):
    make(arch, dtype=torch.bfloat16, n_embd=32, head_size=16, dim_ffn=24)
    export(f"model.pth out {dtype} --format {format}")
    export("out back.pth")
    before, after = torch.load("model.pth"), torch.load("back.pth")
    unused = {f"blocks.0.att.v{part}" for part in range(3)} if (format, arch) == ("fla", "v7") else set()
    assert before.keys() ^ after.keys() == unused
    for name, tensor in read_weights(Path("out")).items():
        assert torch.equal(tensor, before[name]), name
        assert torch.equal(after[name], before[name]), name


def test_safetensors_has_the_official_names_and_the_usual_permissions(capsys):
    make("v7")
    export("model.pth out.safetensors fp32 --debug")
    assert "blocks.1.att.r_k" in capsys.readouterr().out
    assert largest_difference(safetensors.torch.load_file("out.safetensors"), torch.load("model.pth")) == 0
    assert os.stat("out.safetensors").st_mode == os.stat("model.pth").st_mode
    assert fingerprint_of("out.safetensors") == fingerprint_of("model.pth")


def test_the_default_names_and_naming_a_directory_by_its_weights(capsys):
    model = make("v7", **LLAMA)
    for format in ("safetensors", "fla", "gguf"):
        export(f"model.pth fp32 --format {format} --debug")
    assert "blk.1.time_mix_lerp_fused.weight" in capsys.readouterr().out
    assert {"rwkv_model.safetensors", "rwkv_model_fla", "rwkv_model.gguf"} < set(os.listdir())
    assert_same_logits(logits_of("rwkv_model_fla/model.safetensors"), logits_of(model))
    export("rwkv_model_fla fp32")
    assert_same_logits(logits_of("rwkv_model.pth"), logits_of(model))


@pytest.mark.parametrize(("dtype", "kind"), [("bf16", "BF16"), ("fp32", "F32")])
def test_gguf_has_the_matrices_in_the_chosen_dtype(dtype, kind):
    model = make("v7", dtype=torch.bfloat16, **LLAMA)
    export(f"model.pth out.gguf {dtype}")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader("out.gguf").tensors}
    for name, expected, expected_kind in [
        ("blk.1.channel_mix_key.weight", model.blocks[1].ffn.key.weight, kind),
        ("blk.1.time_mix_w1.weight", model.blocks[1].att.w1.T, "F32"),
    ]:
        assert tensors[name].tensor_type.name == expected_kind
        assert torch.equal(torch.tensor(gguf.dequantize(tensors[name].data, tensors[name].tensor_type)), expected)


def test_the_record_of_tokenizer_and_template_goes_along(capsys, refusal):
    make("v7", **LLAMA | {"vocab_size": 300})
    usage = TokenizerMetadata("bytes", {}, "bytes", {"format": "chat", "keys": {"chat_user_prefix": "Q: "}})
    write_metadata(usage, "model.pth")
    for target in ("a.pth", "a.safetensors", "a --format fla", "a.gguf"):
        export(f"model.pth {target}")
        assert read_metadata(target.split()[0]) == usage
    assert '"Q: "' in gguf.GGUFReader("a.gguf").fields["tokenizer.chat_template"].contents()
    main(["resize", "a.pth", "b.pth", "--add_tokens=2"])
    assert read_metadata("b.pth") == usage
    write_metadata(replace(usage, template={"format": "multi-column"}), "model.pth")
    export("model.pth a.gguf")
    assert "gets no chat template" in capsys.readouterr().err
    write_metadata(None, "model.pth")
    export("model.pth a --format fla")
    assert "NO tokenizer" in capsys.readouterr().err
    assert sorted(os.listdir("a")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("arch", "sizes", "arguments", "message"),
    [
        ("v6", {}, "out --format hf", "Use --format fla, gguf, pth or safetensors"),
        ("v7", {}, "out --format hf", "a head size other than 64"),
        ("v7", {}, "out.pth q8_0", "Only GGUF holds q8_0"),
        ("v4", {}, "out --format fla", "Use --format hf, pth"),
        ("v5.2", {}, "out.gguf", "this model is RWKV-5.2"),
        ("v7", {"n_layer": 1}, "out --format fla", "a single layer"),
        ("v4", {"n_layer": 1}, "out --format hf", "a single layer"),
        ("v7", {}, "out.gguf", "head size of 64 or 128"),
        ("v6", {}, "out.gguf", "Name it with --tokenizer"),
        ("v6", {}, "out.gguf --tokenizer bytes", "256 tokens, and the model only 50"),
        ("v6", {}, "out --format fla --tokenizer ./gone.json", "does not exist"),
        ("v6", {}, "out.pth --format gguf", "writes a .gguf file"),
        ("v6", {}, "out.safetensors --format fla", "writes a directory"),
        ("v6", {}, "hf://owner/repository/out.pth", "does not write to the hub"),
        ("v6", {}, "notes.txt --format fla", "could replace a file"),
        ("v6", {}, "notes.txt --format safetensors", "no earlier export"),
        ("v6", {}, "notes.txt/out --format fla", "Cannot write"),
    ],
)
def test_a_refusal_changes_nothing(refusal, arch, sizes, arguments, message):
    make(arch, **sizes)
    Path("notes.txt").write_text("notes")
    before = contents()
    assert message in refusal(export, f"model.pth {arguments}")
    assert contents() == before


@pytest.mark.parametrize(("arch", "format"), [("v4", "hf"), ("v7", "fla"), ("v6", "gguf")])
def test_another_attention_width_is_refused(refusal, arch, format):
    save_model(new_model(replace(new_spec(arch, 2, 16, 256, 8), dim_att=8)), Path("model.pth"), torch.float32)
    assert "attention width" in refusal(export, f"model.pth out --format {format}")


def test_a_tuned_state_is_never_dropped_in_silence(refusal):
    model = random_model("v6", vocab_size=256)
    add_initial_state(model)
    for block in model.blocks:
        torch.nn.init.normal_(block.att.time_state)
    save_model(model, Path("model.pth"), torch.float32)
    for format in ("fla", "gguf"):
        assert "has a tuned state" in refusal(export, f"model.pth out --format {format}")
    export("model.pth out.safetensors fp32")
    assert_same_logits(logits_of("out.safetensors"), logits_of("model.pth"))


def test_gguf_without_its_package(refusal, monkeypatch):
    make("v7", **LLAMA)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in refusal(export, "model.pth out.gguf")


def test_only_an_earlier_export_is_replaced(refusal):
    make("v7", "first.pth", **LLAMA)
    second = make("v7", "second.pth", seed=1, **LLAMA)
    Path("out").mkdir()
    Path("out/README.md").write_text("mine")
    for source in ("first.pth", "second.pth"):
        for target in ("out --format fla", "out.safetensors", "out.gguf"):
            export(f"{source} {target} fp32")
    assert Path("out/README.md").read_text() == "mine"
    assert_same_logits(logits_of("out"), logits_of(second))

    Path("theirs.gguf").write_bytes(b"GGUF\3\0\0\0")
    Path("run").mkdir()
    Path("run/last.ckpt").touch()
    before = contents()
    assert "the input" in refusal(export, "out out --format fla")
    assert "a part of the input" in refusal(export, "out out/model.safetensors")
    assert "no earlier export" in refusal(export, "first.pth out/model.safetensors")
    assert "no earlier export" in refusal(export, "first.pth theirs.gguf")
    assert "last.ckpt" in refusal(export, "first.pth run --format fla")
    assert contents() == before
    edit_tensors("out", dict)  # As if another program had trained it further, and saved it there.
    assert "could replace" in refusal(export, "first.pth out --format fla")


@pytest.mark.parametrize("target", ["out --format fla", "new --format fla", "out.safetensors", "out.gguf"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_export_leaves_the_earlier_one(monkeypatch, target, failure):
    def fail(descriptor):
        raise failure

    make("v7", **LLAMA)
    export(f"model.pth {target.replace('new', 'out')}")
    before, entries = contents(), set(Path().rglob("*"))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SystemExit):
        export(f"model.pth {target} fp32")
    assert (contents(), set(Path().rglob("*"))) == (before, entries)


@pytest.mark.parametrize(
    ("format", "arch", "setting"),
    [
        ("hf", "v4", {"layer_norm_epsilon": 1e-6}),
        ("hf", "v4", {"tie_word_embeddings": True}),
        ("hf", "v4", {"model_type": "gpt2"}),
        ("hf", "v4", {"num_hidden_layers": 1}),
        ("fla", "v6", {"hidden_act": "swish"}),
        ("fla", "v6", {"norm_first": False}),
        ("fla", "v7", {"norm_eps": 1e-6}),
        ("fla", "v7", {"attn": {"layers": [1]}}),
    ],
)
def test_a_setting_that_changes_the_maths_is_refused(format, arch, setting):
    make(arch)
    export(f"model.pth out --format {format}")
    edit_config("out", **setting)
    with pytest.raises(UserError, match=f"Cannot load 'out'.*{next(iter(setting))}"):
        infctx.load_model("out")


def test_no_tensor_of_a_directory_is_ignored_or_made_up():
    make("v6")
    export("model.pth out --format fla")
    tensors = safetensors.torch.load(Path("out/model.safetensors").read_bytes())
    for name in [name for name in tensors if ".0.attn" in name]:
        edit_tensors("out", lambda _, name=name: {key: value for key, value in tensors.items() if key != name})
        with pytest.raises(UserError):
            infctx.load_model("out")
    for name, message in (("attn.x_bias", "misshapen"), ("attn.conv.weight", "no place.*conv")):
        edit_tensors("out", lambda _, name=name: tensors | {f"model.layers.1.{name}": torch.zeros(3)})
        with pytest.raises(UserError, match=message):
            infctx.load_model("out")


def test_files_that_are_no_whole_model():
    make("v7", **LLAMA)
    for target in ("out --format fla", "out.safetensors", "out.gguf"):
        export(f"model.pth {target}")
    os.truncate("out.safetensors", 20_000)
    os.link("out/model.safetensors", "alone.safetensors")
    Path("out/config.json").write_text("{")
    for path, message in [
        ("out.safetensors", "truncated or damaged"),
        ("out.gguf", "writes and does not read"),
        ("alone.safetensors", "Name its directory"),
        ("out", "Cannot read .*config.json"),
        ("https://example.invalid/model.pth", "write hf://"),
    ]:
        with pytest.raises(UserError, match=message):
            infctx.load_model(path)


def test_the_stacked_blends_of_early_fla_releases():
    def stacked(tensors):
        for place in ("model.layers.0.attn.x_", "model.layers.1.attn.x_"):
            tensors[place + "x"] = torch.cat([tensors.pop(place + name)[0] for name in "rwkvag"])
        return tensors

    model = make("v7")
    export("model.pth out fp32 --format fla")
    edit_tensors("out", stacked)
    assert_same_logits(logits_of("out"), logits_of(model))


@pytest.mark.parametrize("head_size", [64, 32])
def test_rwkv7_behind_a_prefix(head_size):
    model = make("v7", n_embd=64, head_size=head_size)
    Path("out").mkdir()
    tensors = {name if name == "head.weight" else f"rwkv7.{name}": value for name, value in model.state_dict().items()}
    safetensors.torch.save_file(tensors, "out/model.safetensors")
    Path("out/config.json").write_text('{"model_type": "rwkv7", "norm_eps": 1e-5}')
    if head_size != 64:
        with pytest.raises(UserError, match="group_norm_epsilon"):
            infctx.load_model("out")
        edit_config("out", group_norm_epsilon=64e-5)
    assert torch.equal(logits_of("out"), logits_of(model))


def test_rwkv7_for_transformers():
    """It needs layer 0's unused value mix, which some models lack."""
    weights = make("v7", **LLAMA, dim_ffn=96).state_dict()
    torch.save({name: tensor for name, tensor in weights.items() if not re.search(r"0.att.v\d", name)}, "model.pth")
    export("model.pth out fp32 --format hf")
    written, config = (
        safetensors.torch.load_file("out/model.safetensors"),
        json.loads(Path("out/config.json").read_text()),
    )
    assert written.keys() == {"head.weight"} | {f"rwkv7.{name}" for name in weights if name != "head.weight"}
    assert (config["architectures"], config["model_type"]) == (["Rwkv7ForCausalLM"], "rwkv7")
    assert (config["num_heads"], config["head_dim"], config["intermediate_size"]) == (1, 64, 96)
    for key, letter in {"decay": "w", "a": "a", "v": "v", "gate": "g"}.items():
        assert written[f"rwkv7.blocks.0.att.{letter}1"].shape == (64, config[f"{key}_low_rank_dim"])
    assert torch.equal(logits_of("out"), logits_of("model.pth"))


def test_an_adapter_is_merged_with_the_state_beside_it(project, refusal):
    project.use_model("v7", **LLAMA)
    project.save_to().fit("--model.lora_r=2", "--model.state_tuning=true", "--trainer.max_steps=1")
    export("saved direct.pth fp32")
    export("saved tuned fp32 --format adapter")
    export("tuned merged.pth fp32 --base model.pth")
    assert largest_difference(torch.load("merged-state.pth"), torch.load("direct-state.pth")) == 0
    assert "has a tuned state" in refusal(export, "tuned merged.gguf --base model.pth")
    export("tuned tuned.pth fp32 --base model.pth")  # Its state has the name of the adapter's, and serves both.
    export("tuned again.pth fp32 --base model.pth")
    assert largest_difference(torch.load("again-state.pth"), torch.load("direct-state.pth")) == 0


def test_what_only_resembles_an_export_is_not_replaced(project, refusal):
    project.save_to().fit("--trainer.max_steps=1")
    Path("model.pth").rename("moved.pth")
    shutil.make_archive("corpus", "zip", "saved")
    shutil.copy("saved/last.ckpt", "run.pt")
    assert "started from" in refusal(export, "saved moved.pth")
    for name in ("corpus.zip", "run.pt"):
        assert "no model" in refusal(export, f"saved {name}")
    assert "Add --format gguf" in refusal(export, "saved gguf")
    export("saved out.pt")
    export("saved out.pt fp32")
    assert torch.load("out.pt")["emb.weight"].dtype == torch.float32


def test_lora_trains_on_a_directory_and_exports_to_one(project, refusal):
    project.use_model("v6")
    export("model.pth base fp32 --format fla")
    expected = logits_of(str(project.fit("--model.lora_r=2").last_checkpoint))
    assert (expected - logits_of("model.pth")).abs().max() > 0.01
    checkpoint = project.fit("--model.lora_r=2", "--model.load_model=base").last_checkpoint
    export(f"{checkpoint} tuned fp32 --format fla")
    export(f"{checkpoint} adapter fp32 --format adapter")
    export("adapter merged.safetensors fp32 --base base")
    for path in ("tuned", "merged.safetensors"):
        assert_same_logits(logits_of(path), expected)
        assert (read_metadata(path) or TokenizerMetadata()) == read_metadata(checkpoint)
    assert "the model that the run started from" in refusal(export, f"{checkpoint} base --format fla")


@pytest.mark.parametrize(
    ("choice", "prompt"),
    [
        ("chat", "Q: Hi\n\nAssistant:"),
        ("alpaca", "Instruction:\nHi\n\nOutput:\n"),
        ("completion", "Hi"),
        ("keys.yml", "User: Hi\n\nBot:"),
    ],
)
def test_the_template_flag_overrides_the_recorded_template(choice, prompt):
    make("v7", vocab_size=256)
    write_metadata(
        TokenizerMetadata("bytes", template=Template(keys={"chat_user_prefix": "Q: "}).to_json()), "model.pth"
    )
    Path("keys.yml").write_text("data: {chat_assistant_prefix: 'Bot: '}")
    export(f"model.pth out.pth --template {choice}")
    recorded = read_metadata("out.pth")
    assert recorded.tokenizer == "bytes"
    assert Template.from_json(recorded.template).prompt_text([Turn.of("user", "Hi")]) == prompt


def test_a_template_that_is_neither_a_name_nor_a_file_is_refused(capsys):
    make("v7", vocab_size=256)
    with pytest.raises(SystemExit):
        export("model.pth out.pth --template chatml")
    assert "must be chat, alpaca, completion or a config file" in capsys.readouterr().err
    assert not Path("out.pth").exists()
