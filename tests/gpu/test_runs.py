"""The commands on the card, against the same commands in float64 with no kernel of ours."""

# ruff: noqa: E402
import importlib.util
import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from infctx.tokenizer import load_tokenizer
from tests.gpu.card import (
    CARDS,
    DEFAULT_DTYPE,
    DEVICE,
    DTYPES,
    EMULATED,
    HAS_BF16,
    NARROW_MODEL,
    cases,
    never_waiting,
    sized,
)

for package in ("datasets", "jsonargparse", "lightning"):
    pytest.importorskip(package)

from lightning.pytorch import Callback

from infctx import generate
from infctx.bptt.sweep import Sweep
from infctx.cli import main
from infctx.model.rwkv import RWKV
from infctx.model.spec import new_spec
from infctx.training.flops import peak_flops
from infctx.weights.read import read_weights
from infctx.weights.write import save_model
from tests.models import random_sample, relative_error
from tests.project import ROOT, joined

pytestmark = pytest.mark.gpu

WIDTH, VOCABULARY, CTX_LEN = NARROW_MODEL, 256, sized(96, 16)
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "16", torch.float32: "32"}
# Of the change in all trained weights together. On a card, fp32 matmuls are TF32 by default.
TOLERANCES = {torch.bfloat16: 0.1, torch.float16: 0.02, torch.float32: 0.02}
EXACT = ("--trainer.precision=64", "--model.wkv_backend=torch")
METHODS = {
    "full": [],
    "lora": ["--model.lora_r=8"],
    "int8": ["--model.lora_r=8", "--model.quantization=int8"],
    "nf4": ["--model.lora_r=8", "--model.quantization=nf4"],
    "state": ["--model.state_tuning=true", "--model.load_state=state.pth"],
}


class Watch(Callback):
    """Keeps what the latest run in this process has used and done."""

    def on_train_start(self, trainer, module):
        self.start = self.trained(module)

    def on_train_end(self, trainer, module):
        Watch.update = joined(self.trained(module)) - joined(self.start)
        Watch.steps_taken = trainer.global_step - module.record.skipped_steps
        Watch.device, Watch.backend = module.device, module.backend

    @staticmethod
    def trained(module):
        return {name: x.detach().cpu().double().clone() for name, x in module.named_parameters() if x.requires_grad}


@pytest.fixture
def project(project):
    """Every step has the same rows, so a step that fp16 skips is made up for by the next."""
    project.use_model("v7", n_embd=WIDTH, head_size=64, vocab_size=VOCABULARY)
    # At a state of zeros, the gradient of the state is ill-conditioned: plain autocast to bf16 misses it by 17%.
    state = {f"blocks.{layer}.att.time_state": 0.2 * torch.randn(WIDTH // 64, 64, 64) for layer in range(2)}
    torch.save(state, project.folder / "state.pth")
    project.use_rows([random_sample(CTX_LEN * n // 4, masked=2, vocab_size=VOCABULARY) for n in (11, 3, 5, 2)])
    project.config["trainer"] = {
        "accelerator": DEVICE.type,
        "devices": 1,
        "max_epochs": -1,
        "max_steps": 2,
        "target_batch_size": 4,
        "microbatch_size": 2,
        "limit_val_batches": 0,
        "log_every_n_steps": 1,
    }
    project.config["model"] |= {"ctx_len": CTX_LEN, "lr_init": 1.0}
    return project


def precision(project, dtype):
    """Only a plugin brings fp16 and its loss scaling to a CPU."""
    if EMULATED and dtype == torch.float16:
        plugin = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}
        project.config["trainer"]["plugins"] = plugin
        return "--trainer.precision=32"
    return f"--trainer.precision={PRECISIONS[dtype]}"


def steps_for(dtype):
    """fp16 skips steps until its loss scale has come down."""
    return 8 if dtype == torch.float16 else 2


def exact_run(project, steps, *options):
    project.config["trainer"] |= {"devices": 1, "strategy": "auto", "plugins": None}
    return project.fit(*options, *EXACT, f"--trainer.max_steps={steps}")


@pytest.mark.parametrize(
    ("method", "dtype"),
    cases(dict.fromkeys([*product(METHODS, [DEFAULT_DTYPE]), *product(["full"], DTYPES)]), ("state", torch.bfloat16)),
)
def test_fit(project, monkeypatch, method, dtype):
    if method in ("int8", "nf4"):
        pytest.importorskip("bitsandbytes")
    options, train, calls = [*METHODS[method], f"--trainer.callbacks+={__name__}.Watch"], Sweep.train, []

    def train_without_waiting(*arguments):
        calls.append(None)
        if len(calls) == 1:  # Libraries set themselves up in the first step.
            return train(*arguments)
        with never_waiting():
            return train(*arguments)

    with monkeypatch.context() as patches:
        patches.setattr(Sweep, "train", train_without_waiting)
        project.fit(*options, precision(project, dtype), f"--trainer.max_steps={steps_for(dtype)}")
    assert (Watch.device, Watch.backend.dtype, Watch.backend.passed_over) == (DEVICE, dtype, {})
    assert Watch.backend.wkv.name.startswith("cuda")
    assert Watch.backend.fused
    assert len(calls) >= Watch.steps_taken >= 2
    if not EMULATED and peak_flops(torch.cuda.get_device_name(DEVICE), dtype):
        assert 0 < max(project.logged("perf/mfu")) < 1
    actual = Watch.update
    exact_run(project, Watch.steps_taken, *options)
    assert relative_error(actual, Watch.update) < TOLERANCES[dtype]


@pytest.mark.parametrize(("method", "dtype"), cases([*product(["full"], DTYPES[:-1]), ("lora", DEFAULT_DTYPE)]))
def test_a_resumed_run_ends_with_the_same_bits(project, method, dtype):
    steps = 2 * steps_for(dtype)
    project.config["model"] |= {"lr_init": 1e-3, "lr_final": 1e-4, "adam_eps": 1e-8, "dropout": 0.1}
    options = [*METHODS[method], precision(project, dtype), f"--trainer.max_steps={steps}"]
    options += ["--trainer.limit_val_batches=1", "--trainer.gradient_clip_val=1"]

    def run(folder, *more):
        project.save_to(folder, every_n_train_steps=steps // 2, save_top_k=-1).fit(*options, *more)
        return {step: project.folder / folder / name for name, step in project.saved_steps(folder).items()}

    unbroken = run("unbroken")
    resumed = run("resumed", f"--ckpt_path={unbroken[steps // 2]}")
    halfway, expected, actual = map(read_weights, (unbroken[steps // 2], unbroken[steps], resumed[steps]))
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
    assert not all(torch.equal(halfway[name], expected[name]) for name in expected)


@pytest.mark.parametrize(("method", "grad_cp"), cases([("full", False), ("full", True), ("lora", True)]))
def test_the_memory_estimate(project, monkeypatch, method, grad_cp):
    """Four layers of the 1.5B model, in which the weights and the activations both take gigabytes."""
    model, ctx_len = RWKV(new_spec("v7", sized(4, 2), sized(2048, 128), sized(8192, 256))), sized(2048, 16)
    for tensor in model.state_dict().values():
        tensor.uniform_(-0.02, 0.02)
    save_model(model, project.folder / "model.pth", torch.bfloat16)
    project.use_rows([random_sample(2 * ctx_len + 1, seed) for seed in range(4)])
    options = [*METHODS[method], precision(project, DEFAULT_DTYPE), f"--model.grad_cp={grad_cp}"]
    options += [f"--model.ctx_len={ctx_len}", "--trainer.enable_checkpointing=false"]

    check = importlib.import_module("infctx.check.run")
    choices, choose_sizes = [], check.choose_sizes
    monkeypatch.setattr(check, "choose_sizes", lambda *run: choices.append(choose_sizes(*run)) or choices[-1])
    main(["check", *project.arguments(*options)])
    estimate = choices[0][1].total - choices[0][1].device["program"]
    torch.cuda.empty_cache()
    before = sized(torch.cuda.memory_reserved, lambda _: 0)(DEVICE)
    sized(torch.cuda.reset_peak_memory_stats, lambda _: None)(DEVICE)
    project.fit(*options)
    measured = 1e9 * max(project.logged("perf/peak_memory_gb")) - before
    if EMULATED:
        pytest.skip("both commands ran, but the emulated GPU has no memory of its own to measure")
    assert 0.75 < measured / estimate < 1.15, f"{measured / 1e9:.2f} GB, for an estimate of {estimate / 1e9:.2f}"


@pytest.mark.parametrize(("arch", "dtype"), cases(product(["v4", "v6", "v7"], DTYPES[:-1])))
def test_generate_in_16_bits(project, monkeypatch, arch, dtype):
    project.use_model(arch, n_embd=WIDTH, head_size=64, vocab_size=VOCABULARY)
    prompt, drawn_from, sample_token = "Once upon a time, there", [], generate.sample_token
    monkeypatch.setattr(generate, "sample_token", lambda *given: drawn_from.append(given[0]) or sample_token(*given))
    sampling = [f"--prompt={prompt}", "--tokenizer=bytes", "--temperature=0", "--max_tokens=6", "--ignore_end"]
    main(["generate", "model.pth", *sampling, f"--device={DEVICE}", f"--precision={PRECISIONS[dtype]}"])
    logits = torch.stack(drawn_from)
    assert (len(logits), logits.dtype) == (6, dtype)
    tokens = load_tokenizer("bytes").encode(prompt) + logits[:-1].argmax(dim=1).tolist()
    exact, _ = project.model()(torch.tensor([tokens]))
    assert relative_error(logits, exact[0, -6:]) < 8 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("strategy", "devices"),
    cases([("deepspeed_stage_2", 1), ("ddp", 2), ("fsdp", 2), ("deepspeed_stage_2", 2)]),
)
def test_strategies(project, strategy, devices):
    if devices > CARDS:
        pytest.skip(f"it needs {devices} GPUs, and torch sees {CARDS}")
    if strategy.startswith("deepspeed") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("deepspeed is not installed")
    # Not fp16, which would skip steps. DeepSpeed refuses bf16 on a CPU without the instructions.
    dtype = torch.bfloat16 if HAS_BF16 and not (EMULATED and "deepspeed" in strategy) else torch.float32
    project.config["trainer"] |= {"devices": devices, "strategy": strategy}
    arguments = project.arguments(precision(project, dtype), "--trainer.limit_val_batches=1")
    # New processes, since a fork of this one could not use CUDA.
    paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": paths, "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.gpu.command", "fit", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=sized(120, 600))
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{devices} x {DEVICE.type}" in result.stdout
    assert "WKV backend cuda" in result.stdout
    assert "cannot be used" not in result.stdout + result.stderr
    actual = joined(project.update())
    assert relative_error(actual, joined(exact_run(project, 2).update())) < TOLERANCES[dtype]
