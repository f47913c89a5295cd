"""LoRA, state tuning, freezing and quantization, against a plain loop on an ordinary model with merged weights."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch.func import functional_call

from infctx import load_model
from infctx.cli import main
from infctx.data.types import Sample
from infctx.ops import devices
from infctx.ops.quantized import dequantize, quantize
from infctx.weights.read import read_checkpoint, weights_in
from infctx.weights.write import save_model
from tests.models import plain_loss, random_sample, relative_error, rwkv_package_logits, worst_error
from tests.project import largest_difference, plain_update, slow

LORA, STATE = "--model.lora_r=2", "--model.state_tuning=true"
MISS = "--model.miss_r=5"  # It does not divide the layers' inputs.
TOKENS = torch.tensor([[3, 1, 4, 1, 5]])


def saved(project, folder=None):
    return dict(weights_in(read_checkpoint(folder or project.last_checkpoint), "last"))


class Tuned:
    """The base model with the tuned tensors worked in by plain autograd, one sample at a time."""

    def __init__(self, base, tensors, scale):
        self.base, self.tensors, self.scale, self.head = base, tensors, scale, base.head

    def __call__(self, tokens):
        weights = dict(self.base.named_parameters()) | self.tensors
        for name in [name for name in self.tensors if "lora_A" in name]:
            product = weights.pop(name.replace("lora_A", "lora_B")) @ weights.pop(name)
            weights[name.replace(".lora_A", "")] = weights[name.replace(".lora_A", "")] + self.scale * product
        for name in [name for name in self.tensors if "miss_block" in name]:
            block, matrix = weights.pop(name), name.replace("miss_block", "weight")
            weights[matrix] = weights[matrix] + block[torch.arange(weights[matrix].shape[1]) % len(block)].T
        state = [
            layer._replace(wkv=layer.wkv + weights.pop(f"blocks.{index}.att.time_state", 0))
            for index, layer in enumerate(self.base.empty_state(1, self.base.emb.weight))
        ]
        return functional_call(self.base, weights, (tokens, state))


def check_against_plain_loop(project, *options, base=None, scale=2.0, tolerance=1e-9, state_lr=None):
    """Two steps, since a pair's first matrix gets no gradient in the first."""
    start = saved(project.fit(*options, "--model.lr_init=0", "--trainer.precision=64"))
    tensors = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
    groups = [{"params": [tensors[name]], "lr": state_lr if state_lr and "state" in name else 50} for name in tensors]
    options += (f"--model.state_lr={state_lr}",) if state_lr else ()
    optimizer = torch.optim.AdamW(groups, eps=100, betas=(0.9, 0.99), weight_decay=0)
    for _ in range(2):
        plain_loss(Tuned(base or project.model(), tensors, scale), project.train)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    actual = saved(project.fit(*options, "--trainer.precision=64", "--trainer.max_epochs=2"))
    updates = [{name: end[name].detach() - start[name] for name in start} for end in (actual, tensors)]
    assert all(update.any() for update in updates[1].values())
    assert worst_error(*updates) < tolerance
    return actual


@pytest.mark.parametrize("arch", [slow("v4"), slow("v5.2"), "v6", "v7"])
def test_lora(project, arch, capsys):
    project.use_model(arch)
    tensors = check_against_plain_loop(project, LORA)
    linears = [
        key for key, value in torch.load("model.pth").items() if re.match(r"blocks.*\.weight", key) and value.dim() == 2
    ]
    assert len(tensors) == 2 * len(linears)
    counts = sum(map(torch.numel, tensors.values())), sum(map(torch.numel, project.model().parameters()))
    assert "{:,} trainable, {:,} frozen: LoRA of rank 2 and alpha 4".format(*counts) in capsys.readouterr().out
    main(["export", str(project.last_checkpoint), "out.pth", "fp32"])
    assert torch.load("out.pth").keys() == torch.load("model.pth").keys()
    expected = Tuned(project.model(), tensors, 2.0)(TOKENS)[0][0]
    assert relative_error(rwkv_package_logits("out.pth", TOKENS)[0], expected) < 1e-4


@pytest.mark.parametrize("layout", ["--trainer.microbatch_size=3", "--model.ctx_len=200", "--model.grad_cp=false"])
@pytest.mark.parametrize("arch", [slow("v5.2"), "v7"])
def test_state_tuning_segmented_or_not(project, arch, layout):
    project.use_model(arch)
    tensors = check_against_plain_loop(project, STATE, layout)
    assert sorted(tensors) == ["blocks.0.att.time_state", "blocks.1.att.time_state"]


@pytest.mark.slow
def test_miss_beside_a_state_with_its_own_rate_goes_to_peft(project, capsys):
    from peft import PeftModel

    tensors = check_against_plain_loop(project, MISS, STATE, state_lr=300)
    assert "MiSS of rank 5 and the initial state (with its own learning rate, 300)" in capsys.readouterr().out
    main(["export", str(project.last_checkpoint), "adapter", "fp32", "--format=adapter"])
    assert "Only infctx" not in capsys.readouterr().err
    blocks = {name: tensor for name, tensor in tensors.items() if "miss_block" in name}
    expected = Tuned(project.model(), blocks, 1.0)(TOKENS)[0]
    assert relative_error(project.model()(TOKENS)[0], expected) > 0.01
    assert relative_error(PeftModel.from_pretrained(load_model("model.pth"), "adapter")(TOKENS)[0], expected) < 1e-5
    assert relative_error(load_model("model.pth", adapter="adapter")(TOKENS)[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([MISS, LORA], "set model.lora_r to 0"),
        ([MISS, "--model.lora_alpha=4"], "MiSS has no scale"),
        (["--model.miss_r=17"], "at most 16"),
        ([MISS, "--model.state_lr=1"], "no state is tuned"),
        ([STATE, "--model.state_lr=1"], "set model.lr_init instead"),
        ([MISS, STATE, "--model.state_lr=1", "--model.lr_init=0"], "Set that above 0"),
    ],
)
def test_keys_that_do_not_go_together(project, refusal, options, message):
    assert message in refusal(project.fit, *options)


def test_chosen_layers_and_whole_parts_with_a_state(project):
    options = ["--model.lora_target_modules=[att.key, blocks.1.ffn.*]", "--model.lora_modules_to_save=[emb, head]"]
    tensors = check_against_plain_loop(
        project, LORA, STATE, "--model.lora_alpha=1", "--model.ctx_len=99", *options, scale=0.5
    )
    layers = {name.removesuffix(".lora_A.weight") for name in tensors if "lora_A" in name}
    assert layers == {"blocks.0.att.key", "blocks.1.att.key", "blocks.1.ffn.key", "blocks.1.ffn.value"}
    assert {"emb.weight", "head.weight"} < tensors.keys()


def test_a_state_that_the_model_forgets_gets_a_warning_and_then_ends_the_run(project, capsys, refusal, monkeypatch):
    project.use_model("v5.2")
    weights = torch.load("model.pth")
    torch.save(weights | {key: value * 0 + 1 for key, value in weights.items() if "time_decay" in key}, "model.pth")
    project.use_rows([random_sample(40, masked=30)])
    project.fit(STATE)
    assert "HARDLY LEARN" in capsys.readouterr().err
    monkeypatch.setattr("infctx.training.callbacks.metrics._MOST_FAINT_STEPS", 2)
    assert "almost no gradient for 2 steps" in refusal(project.fit, STATE, "--trainer.max_epochs=3")


def test_a_list_can_be_added_to(project):
    project.config["model"] |= {"lora_r": 2, "lora_target_modules+": ["att.key"]}
    assert len(saved(project.fit())) == 4


@pytest.mark.slow
def test_lora_dropout_acts_and_resumes_exactly(project):
    project.config["trainer"]["max_epochs"] = 3
    plain, options = saved(project.fit(LORA)), [LORA, "--model.lora_dropout=0.3"]
    whole = saved(project.fit(*options))
    assert worst_error(whole, plain) > 0.01
    checkpoint = project.fit(*options, "--trainer.max_epochs=2").last_checkpoint
    assert largest_difference(saved(project.fit(*options, f"--ckpt_path={checkpoint}")), whole) == 0


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        (["--model.freeze_layers=1"], r"blocks\.0\."),
        (["--model.freeze_layers=1", "--model.freeze_patterns=[emb]"], r"blocks\.0\.|emb"),
        (["--model.freeze_layers=2", "--model.freeze_patterns=[emb, ln_out]"], r"blocks|emb|ln_out"),
        (["--model.freeze_patterns=[head, 'blocks.*.ffn', w0]"], r"head|.*ffn|.*\.w0"),
    ],
)
def test_freezing(project, options, frozen, capsys):
    update = project.fit(*options, "--trainer.precision=64", "--model.weight_decay=1e-3").update()
    expected = plain_update(project, [project.train], [50], weight_decay=1e-3)
    trained = [name for name in update if not re.match(frozen, name)]
    assert [name for name in update if update[name].any()] == trained
    assert max(relative_error(update[name], expected[name]) for name in trained) < 1e-10
    count = sum(update[name].numel() for name in trained)
    assert f"{count:,} trainable, {sum(map(torch.numel, update.values())) - count:,} frozen" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "method", "rounding"), [("int8", STATE, 0.01), ("nf4", LORA, 0.12)])
@pytest.mark.slow
def test_a_quantized_base(project, kind, method, rounding):
    rounded = project.model()
    for name, weight in rounded.blocks.named_parameters():
        if name.endswith(".weight") and weight.dim() == 2:
            packed = quantize(weight.detach(), kind)
            assert packed.codes.nbytes == weight.numel() // (2 if kind == "nf4" else 1)
            assert 1e-4 < relative_error(dequantize(packed, torch.float32), weight) < rounding
            weight.data = dequantize(packed, torch.float32).double()
    tensors = check_against_plain_loop(project, method, f"--model.quantization={kind}", base=rounded)
    unquantized = Tuned(project.model(), tensors, 2.0)(TOKENS)[0]
    assert relative_error(project.model(project.last_checkpoint)(TOKENS)[0], unquantized) < 1e-10


class PrintDtypes(Callback):
    def on_train_end(self, trainer, module):
        print({name: str(parameter.dtype) for name, parameter in module.model.named_parameters()})


def test_frozen_matrices_stay_in_bf16(project, monkeypatch, capsys):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    save_model(project.model(), Path("model.pth"), torch.bfloat16)
    exact = saved(project.fit(LORA))
    rounded = saved(project.fit(LORA, "--trainer.precision=bf16", f"--trainer.callbacks+={__name__}.PrintDtypes"))
    dtypes = dict(re.findall(r"'(\S+)': 'torch\.(\w+)'", capsys.readouterr().out))
    narrow = {name for name, dtype in dtypes.items() if dtype == "bfloat16"}
    assert {"emb.weight", "head.weight", "blocks.0.att.key.weight"} <= narrow
    assert not any("lora" in name or ".ln" in name or "w0" in name for name in narrow)
    ups = [torch.cat([run[name].flatten() for name in run if "lora_B" in name]) for run in (rounded, exact)]
    assert 1e-4 < relative_error(*ups) < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.lora_alpha=8", "LoRA is off"),
        ("--model.quantization=nf4", "cannot be trained"),
        (f"{LORA} --model.lora_target_modules=[q_proj]", "'q_proj', which names no linear layer"),
        (f"{LORA} --model.lora_target_modules=[att.kye]", "Did you mean 'att.key'"),
        (f"{LORA} --model.lora_target_modules=[head]", "no linear layer of the blocks"),
        (f"{LORA} --model.lora_target_modules=[key] --model.lora_modules_to_save=[att]", "Pick one"),
        ("--model.freeze_patterns=[embedding]", "names no part"),
        (f"{STATE} --model.bptt_learning_range=1", "keeps the gradient from reaching the start"),
        (f"{STATE} --model.ctx_len_cutoffs=[40] --model.ctx_len_warmup_steps=[4]", "ctx_len_warmup_steps keeps"),
        ("--model.freeze_layers=3", "the model has 2"),
        (f"{STATE} --model.freeze_layers=2", "nothing to train"),
        ("--model.load_state=model.pth", "The state 'model.pth' has a tensor that has no place"),
        (f"{LORA} --model.quantization=nf4", "pip install bitsandbytes"),
    ],
)
def test_mistakes(project, refusal, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert message in refusal(project.fit, *options.split())


def test_rwkv_4_has_no_state_to_tune(project, refusal):
    project.use_model("v4")
    assert "needs RWKV-5, 6 or 7" in refusal(project.fit, STATE)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "state"])
@pytest.mark.parametrize("name", ["v5.2", "v7"])
def test_trained_models_get_better_in_the_rwkv_package(project, assets, name, method):
    """The rows are the openings of speeches, whose form a starting state can learn too."""
    speeches = [speech[:24] for speech in (assets / "data/tinyshakespeare.txt").read_bytes().split(b"\n\n")]
    rows = np.random.default_rng(0).permutation([[10, *speech] for speech in speeches if len(speech) == 24])
    shutil.copy(assets / f"models/{name}.pth", "model.pth")
    project.use_rows([Sample(0, row, row >= 0) for row in rows[:480]])
    project.config["model"] = {"load_model": "model.pth", "ctx_len": 24, "grad_cp": False}
    project.config["trainer"] |= {"target_batch_size": 16, "microbatch_size": 16}
    options = ["--model.lora_r=8", "--model.lr_init=2e-3"] if method == "lora" else [STATE, "--model.lr_init=0.1"]
    main(["export", str(project.fit(*options).last_checkpoint), "out.pth", *["--format=state"] * (method == "state")])
    held_out = torch.tensor(rows[-30:])

    def loss(model, state=None):
        logits = torch.stack(rwkv_package_logits(model, held_out[:, :-1], state))
        return F.cross_entropy(logits.flatten(0, 1), held_out[:, 1:].flatten()).item()

    before, after = loss("model.pth"), loss("out.pth") if method == "lora" else loss("model.pth", "out.pth")
    print(f"Held-out loss of {name} {method}: {before:.3f} to {after:.3f}")
    assert after < before
    if method == "state":
        torch.save({key: matrix.mT for key, matrix in torch.load("out.pth").items()}, "transposed.pth")
        assert loss("model.pth", "transposed.pth") > (after + before) / 2


def test_short_rows_on_one_batch_row_each_start_from_the_tuned_state(project):
    project.use_rows([random_sample(length, seed) for seed, length in enumerate((4, 2, 7, 3))])
    check_against_plain_loop(project, STATE)
