"""A bf16 export keeps what a short fine-tune learned, and repeats bit for bit."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import infctx
from infctx.cli import main, models, run
from infctx.data.types import Sample
from infctx.model.lora import Lora
from infctx.weights.adapters import Adapter, read_adapter, write_adapter
from infctx.weights.load import ModelFiles
from infctx.weights.read import read_weights
from infctx.weights.write import rounded, save_model
from tests.weights.exports import contents, export, make

LLAMA = {"n_embd": 64, "head_size": 64, "vocab_size": 256}


def kept_share(start, exact, actual):
    """The mean share of each value's change from `start` to `exact` that is in `actual`. Nearest rounding gives 0."""
    names = [name for name in exact if name in actual]
    change, kept = (
        torch.cat([(end[name].double().flatten() - start[name].flatten()) for name in names]) for end in (exact, actual)
    )
    return (kept / change).nanmean().item()


def nudged(weights):
    """Each value moves by less than a quarter of a bf16 step."""
    return {name: value.float() * (1 + 9e-4 * torch.randn(value.shape).sign()) for name, value in weights.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_of_the_dtype_stays(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()]
    beside_an_inexact_one = torch.cat([values.float(), torch.tensor([0.1])])
    assert torch.equal(rounded(beside_an_inexact_one, dtype)[:-1].view(torch.int16), values.view(torch.int16))


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-8), (torch.float16, 2**-11)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_rounding_picks_a_neighbor_and_keeps_the_mean(dtype, step, sign, share):
    """Just below a power of two, where the step changes."""
    result = rounded(torch.full((300, 1000), sign * (1 - share * step), dtype=torch.float64).T, dtype).double()
    assert result.shape == (1000, 300)
    assert set(result.unique().tolist()) == {sign, sign * (1 - step)}
    assert (1 - result.abs().mean().item()) / step == pytest.approx(share, abs=0.004)


def test_small_updates_add_up_over_many_exports():
    weights = torch.ones(2000, dtype=torch.bfloat16)
    for _ in range(100):
        weights = rounded(weights.float() + 2**-7 / 10, torch.bfloat16)
    steps = (weights.float() - 1) * 2**7
    assert steps.mean().item() == pytest.approx(10, abs=0.3)
    assert steps.std() < 4


@pytest.mark.parametrize(
    ("arch", "target"),
    [("v7", "out.pth"), ("v7", "out.safetensors"), ("v4", "out --format hf"), ("v6", "out --format fla")],
)
def test_each_format_keeps_small_changes_and_repeats(arch, target):
    make(arch, dtype=torch.bfloat16, **LLAMA)
    start = torch.load("model.pth")
    torch.save(tuned := nudged(start), "tuned.pth")
    export(f"tuned.pth {target}")
    first, actual = contents(), read_weights(Path(target.split()[0]))
    assert {tensor.dtype for tensor in actual.values()} == {torch.bfloat16}
    assert kept_share(start, tuned, actual) == pytest.approx(1, abs=0.05)
    for seed in range(3):
        torch.manual_seed(seed)
        export(f"tuned.pth {target}")
        assert contents() == first


def test_gguf_rounds_its_matrices_like_a_pth_and_nothing_else():
    make("v7", **LLAMA)
    for target in ("out.pth", "out.gguf"):
        export(f"model.pth {target}")
    first, tensors = contents(), {tensor.name: tensor for tensor in gguf.GGUFReader("out.gguf").tensors}
    for theirs, file, ours in (
        ("output.weight", "out.pth", "head.weight"),
        ("output_norm.bias", "model.pth", "ln_out.bias"),
    ):
        values = torch.tensor(gguf.dequantize(tensors[theirs].data, tensors[theirs].tensor_type))
        assert torch.equal(values, torch.load(file)[ours].float())
    export("model.pth out.gguf")
    assert contents() == first


def test_an_adapter_a_state_and_a_merge_keep_small_changes():
    make("v7", dtype=torch.bfloat16, n_embd=128, head_size=64, vocab_size=500)
    start = torch.load("model.pth")
    tensors = {"head.weight": nudged(start)["head.weight"]}
    tensors["blocks.0.ffn.key.lora_A.weight"] = torch.full((1, 128), 2**-6)
    tensors["blocks.0.ffn.key.lora_B.weight"] = torch.full((512, 1), 2**-8)
    write_adapter(Adapter(Lora(1, 1.0), tensors), Path("adapter"), torch.bfloat16)
    head = {"head.weight": tensors["head.weight"]}
    assert kept_share(start, head, read_adapter("adapter").tensors) == pytest.approx(1, abs=0.1)
    export("adapter merged.pth --base model.pth")
    key = {"blocks.0.ffn.key.weight": start["blocks.0.ffn.key.weight"].float() + 2**-14}
    assert kept_share(start, key, torch.load("merged.pth")) == pytest.approx(1, abs=0.1)

    state = {f"blocks.{layer}.att.time_state": torch.randn(8, 64, 64).bfloat16() for layer in range(2)}
    torch.save(tuned := nudged(state), "wide.pth")
    export("wide.pth state.pth --format state")
    assert kept_share(state, tuned, torch.load("state.pth")) == pytest.approx(1, abs=0.1)

    torch.save(tuned := nudged(start), "tuned.pth")
    run(models.merge, ["tuned.pth", "model.pth", "mean.pth", "--write_mode=average"])
    assert kept_share(start, tuned, torch.load("mean.pth")) == pytest.approx(0.5, abs=0.05)


def test_generate_in_16_bits_has_the_matrices_of_the_default_export(monkeypatch):
    make("v7", **LLAMA)
    export("model.pth out.pth")
    loaded, load = [], ModelFiles.load
    monkeypatch.setattr("infctx.ops.devices.cpu_has_bf16", lambda: True)
    monkeypatch.setattr(ModelFiles, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[0])
    main(["generate", "model.pth", "--prompt=a", "--max_tokens=1", "--precision=bf16", "--device=cpu"])
    matrices = {name: value for name, value in loaded[0][0].state_dict().items() if value.dtype == torch.bfloat16}
    exported = torch.load("out.pth")
    assert "head.weight" in matrices
    assert all(torch.equal(value, exported[name]) for name, value in matrices.items())


@torch.no_grad()
def loss_of(path, rows):
    logits, _ = infctx.load_model(path)(rows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).double(), rows[:, 1:].flatten()).item()


@torch.no_grad()
def losses_of_roundings(path, rows, count):
    """The values seed the rounding, so each draw appends another one."""
    model, exact = infctx.load_model(path), infctx.load_model(path).state_dict()
    for draw in range(count):
        for name, weight in model.state_dict().items():
            values = torch.cat([exact[name].flatten(), torch.tensor([float(draw)])])
            weight.copy_(rounded(values, torch.bfloat16)[:-1].view(weight.shape))
        yield F.cross_entropy(model(rows[:, :-1])[0].flatten(0, 1).double(), rows[:, 1:].flatten()).item()


@pytest.mark.parametrize("name", ["random", *(pytest.param(name, marks=pytest.mark.slow) for name in ("v4", "v5.2"))])
def test_the_default_export_keeps_the_gain_of_ten_steps_at_a_low_rate(project, request, name):
    if name == "random":
        project.use_model("v7", n_embd=64, head_size=16, vocab_size=256)
        text = " ".join(f"{number} and {number} make {2 * number}." for number in range(400)).encode()
    else:
        assets = request.getfixturevalue("assets")
        shutil.copy(assets / f"models/{name}.pth", "model.pth")
        text = (assets / "data/tinyshakespeare.txt").read_bytes()
    save_model(project.model(), Path("model.pth"), torch.bfloat16)
    rows = np.random.default_rng(0).permutation(np.array(list(text[: 56 * 128])).reshape(56, 128))
    project.use_rows([Sample(0, row, row >= 0) for row in rows[:40]])
    project.config["model"] = {"load_model": "model.pth", "ctx_len": 128, "lr_init": 1e-5, "grad_cp": False}
    checkpoint = project.fit("--trainer.microbatch_size=4").last_checkpoint
    export(f"{checkpoint} default.pth")
    export(f"{checkpoint} exact.pth fp32")
    base, default, exact = (loss_of(f"{name}.pth", torch.tensor(rows[40:])) for name in ("model", "default", "exact"))
    assert base - exact > 0.002  # So that there is a gain to keep.
    if name == "v4":  # Its gain is only six times the noise of one rounding, so only the mean of many shows a loss.
        default = np.mean(list(losses_of_roundings("exact.pth", torch.tensor(rows[40:]), 300)))
    assert base - default >= 0.95 * (base - exact)
