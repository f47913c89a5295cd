"""Every adapter merges as `peft` merges it, or is refused by its name. So is every unsupported model."""

import json
import re
import shlex
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

import infctx
from infctx import UserError
from infctx.cli import main
from infctx.weights.adapters import CONFIG_FILE, TENSOR_FILE
from tests.models import random_model, worst_error
from tests.weights.exports import TOKENS, assert_same_logits, export, logits_of, make

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
VARIANTS = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True},
    "PiSSA": {"init_lora_weights": "pissa"},
    "OLoRA": {"init_lora_weights": "olora"},
    "rank_pattern": {"rank_pattern": {"att.key": 5, r"^blocks\.1\..*": 1, "ey": 7}},
    "alpha_pattern": {"alpha_pattern": {"value": 11}},
    "emb and head": {"target_modules": ["emb", "head", "key"]},
    "saved": {"modules_to_save": ["emb", "head", "ln_out"]},
    "biases": {"bias": "all"},
    "one layer": {"layers_to_transform": [1], "layers_pattern": "blocks", "target_modules": ["key"]},
    "gaussian": {"init_lora_weights": "gaussian"},
    "mica": {"init_lora_weights": "mica"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "all at once": {
        "use_dora": True,
        "use_rslora": True,
        "init_lora_weights": "pissa",
        "rank_pattern": {"value": 4},
        "target_modules": ["emb", "head", "value"],
    },
}


def train_with_peft(model, config=None, **settings):
    """Save an adapter whose trainable tensors have all moved, and return peft's model."""
    config = config or peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ["key", "value"], **settings})
    tuned = peft.get_peft_model(model, config)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained("adapter")
    return tuned


def edit_config(**changes):
    path = Path("adapter", CONFIG_FILE)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_merges_like(tuned, base="model.pth"):
    export(f"adapter merged.pth fp32 --base {base}")
    expected = tuned.merge_and_unload().state_dict()
    assert worst_error(expected, torch.load("model.pth")) > 0.05
    assert worst_error(torch.load("merged.pth"), expected) < 1e-5


@pytest.mark.parametrize("name", VARIANTS)
def test_an_adapter_merges_as_in_peft(name):
    assert_merges_like(train_with_peft(make("v6"), **VARIANTS[name]))


@pytest.mark.parametrize(
    "settings", [{"r": 4}, {"r": 5}, {"r": 3, "init_weights": "mini", "mini_r": 2}, {"r": 4, "init_weights": "bat"}]
)
def test_miss_merges_as_in_peft(settings):
    tuned = train_with_peft(make("v6"), peft.MissConfig(target_modules=["key", "value"], **settings))
    assert_merges_like(tuned)


def test_miss_trains_further_unless_it_is_a_variant(project, refusal):
    config = peft.MissConfig(r=5, target_modules=["key", "value"], modules_to_save=["head"])
    expected, load = logits_of(train_with_peft(infctx.load_model("model.pth"), config)), "--model.load_adapter=adapter"
    assert_same_logits(logits_of(str(project.fit(load, "--model.lr_init=0").last_checkpoint)), expected)
    assert "is MiSS. Set the key to 0" in refusal(project.fit, load, "--model.lora_r=5")
    assert "model.miss_r is 4, but the adapter 'adapter' has 5" in refusal(project.fit, load, "--model.miss_r=4")
    edit_config(init_weights="bat")
    assert "can merge it, but not train it" in refusal(project.fit, load)


def test_a_pickled_adapter_with_an_edited_alpha():
    train_with_peft(make("v7"))
    torch.save(safetensors.torch.load_file(f"adapter/{TENSOR_FILE}"), "adapter/adapter_model.bin")
    Path("adapter", TENSOR_FILE).unlink()
    edit_config(lora_alpha=9)
    assert_merges_like(peft.PeftModel.from_pretrained(infctx.load_model("model.pth"), "adapter"))


@pytest.mark.parametrize("settings", [{}, {"init_lora_weights": "pissa", "target_modules": ["head", "key"]}])
def test_an_adapter_of_the_transformers_port(refusal, settings):
    from transformers import RwkvForCausalLM

    make("v4")
    export("model.pth port fp32 --format hf")
    tuned = train_with_peft(RwkvForCausalLM.from_pretrained("port"), **settings)
    assert "Give that model's directory as --base" in refusal(export, "adapter merged.pth --base model.pth")
    export("adapter merged.pth fp32 --base port")
    assert_same_logits(logits_of("merged.pth"), tuned.eval()(input_ids=TOKENS).logits.detach())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"init_lora_weights": "corda"}, "CorDA"),
        ({"init_lora_weights": "loftq", "loftq_config": {"loftq_bits": 4}}, "LoftQ"),
        ({"init_lora_weights": "pissa_niter_16"}, "PiSSA with a randomized SVD"),
        ({"init_lora_weights": "lora_ga"}, "LoRA-GA"),
        ({"init_lora_weights": "next_year"}, "next_year"),
        ({"use_next_year": True}, "use_next_year"),
        ({"lora_bias": True}, "lora_bias"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "replicated layers"),
        ({"peft_type": "ADALORA"}, "AdaLoRA"),
        ({"rank_pattern": {"(": 2}}, "damaged"),
    ],
)
def test_a_variant_that_cannot_be_merged_is_named(refusal, change, name):
    train_with_peft(make("v7"))
    edit_config(**change)
    assert name in refusal(export, "adapter merged.pth --base model.pth")


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda: peft.IA3Config(target_modules=["key"], feedforward_modules=[]), "is IA3"),
        (lambda: peft.LoHaConfig(r=4, target_modules=["key"]), "is LoHa"),
    ],
)
def test_another_method_is_named(refusal, config, name):
    train_with_peft(make("v7"), config())
    assert name in refusal(export, "adapter merged.pth --base model.pth")


def test_rslora_trains_further(project):
    expected = logits_of(train_with_peft(infctx.load_model("model.pth"), use_rslora=True))
    assert_same_logits(
        logits_of(str(project.fit("--model.load_adapter=adapter", "--model.lr_init=0").last_checkpoint)), expected
    )


@pytest.mark.parametrize("name", ["PiSSA", "OLoRA", "DoRA", "rank_pattern", "alpha_pattern", "emb and head"])
def test_what_cannot_be_trained_further_is_merged_as_advised(project, refusal, name):
    expected = train_with_peft(infctx.load_model("model.pth"), **VARIANTS[name]).merge_and_unload()
    message = refusal(project.fit, "--model.load_adapter=adapter")
    assert name in message
    main(shlex.split(re.search("infctx (export .*)", message)[1].replace("MODEL", "model.pth")))
    assert worst_error(infctx.load_model("merged.pth").state_dict(), expected.state_dict()) < 0.01


@pytest.mark.parametrize(
    ("tensor", "name"),
    [
        ("blocks.0.att.key.lora_A", "LoRA or PiSSA file of RWKV-PEFT"),
        ("blocks.0.att.key.init_lora_A", "RWKV-PEFT's PiSSA"),
        ("blocks.0.att.key.disha", "MiSS"),
        ("blocks.0.att.key.lora_A.default.weight", "LoRA adapter without its config"),
        ("blocks.0.rosa.rosa_qkv.emb", "RWKV-8"),
        ("blocks.0.tiny_q.weight", "RWKV-4a"),
        ("blocks.0.attn.qkv.weight", "not an RWKV model"),
        ("model.layers.0.self_attn.q_proj.weight", "a transformer"),
    ],
)
def test_a_file_of_another_program_is_named(tensor, name):
    torch.save({tensor: torch.zeros(2, 2)}, "alone.pth")
    torch.save(random_model("v7").state_dict() | {tensor: torch.zeros(2, 2)}, "whole.pth")
    for file in ["alone.pth"] if name == "not an RWKV model" else ["alone.pth", "whole.pth"]:
        with pytest.raises(UserError, match=name):
            infctx.load_model(file)


def test_a_file_of_rwkv_peft_is_no_adapter_directory(project, refusal):
    torch.save({"blocks.0.att.key.lora_A": torch.zeros(2, 16)}, "rwkv-0.pth")
    assert "RWKV-PEFT" in refusal(project.fit, "--model.load_adapter=rwkv-0.pth")
    assert "RWKV-PEFT" in refusal(export, "rwkv-0.pth merged.pth --base model.pth")
