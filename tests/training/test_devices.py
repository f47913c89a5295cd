"""What fit, check, evaluate and generate do on machines that this one only imitates."""

import os
import re
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.fabric.utilities import optimizer as lightning_optimizer
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from torch.utils._python_dispatch import TorchDispatchMode

from infctx import load_model
from infctx.bptt.sweep import Sweep
from infctx.cli import launchers, main
from infctx.config.load import load_config
from infctx.errors import UserError
from infctx.generate import TextGenerator, sampler
from infctx.model.building import matrices
from infctx.model.rwkv import RWKV
from infctx.ops import devices
from infctx.training import hardware, lightning_compat
from infctx.training.callbacks import metrics
from infctx.training.flops import TokenFlops
from infctx.training.trainer import TrainerClasses, build_trainer
from infctx.weights import load
from infctx.weights.read import read_checkpoint
from infctx.weights.write import save_model
from tests.models import random_model, relative_error

GENERATE = ["generate", "model.pth", "--prompt=!", "--tokenizer=bytes", "--max_tokens=2"]
FP16 = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts an nvidia-smi that gives this answer on the path of a torch that finds no GPU."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)

    def install(answer="NVIDIA GeForce RTX 4090, 550.54", status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_every_command_tells_of_a_card_that_torch_cannot_see(project, nvidia_smi, capsys, refusal):
    nvidia_smi()
    project.use_model("v7", vocab_size=256)
    Path("text.txt").write_text("Some text.")
    told = "a GPU (NVIDIA GeForce RTX 4090), but this torch was built without CUDA. Install a CUDA build"
    run = project.arguments("--trainer.accelerator=auto")
    for command in (["fit", *run], GENERATE, ["evaluate", "model.pth", "text.txt"], ["check", *run]):
        main(command)
        output = capsys.readouterr()
        assert output.err.count(told) == 1
    assert re.search(f"GPUs: .*{re.escape(told)}", output.out)
    assert told in refusal(project.fit, "--trainer.accelerator=gpu")
    assert told in refusal(main, [*GENERATE, "--device=cuda:99"])
    main([*GENERATE, "--device=cpu"])
    assert told not in capsys.readouterr().err


def test_the_reasons_why_torch_sees_no_card(nvidia_smi, monkeypatch):
    nvidia_smi("No devices were found", status=6)
    assert devices.explain_unusable_gpu() is None
    nvidia_smi("Failed to initialize NVML: Driver/library version mismatch", status=18)
    assert "Restart the machine" in devices.explain_unusable_gpu()
    nvidia_smi()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "CUDA 13.0 cannot use it through driver 550.54. Update the driver" in devices.explain_unusable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "CUDA_VISIBLE_DEVICES is '3'" in devices.explain_unusable_gpu()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.explain_unusable_gpu() is None


@pytest.mark.filterwarnings("ignore:GPU available but not used")
@pytest.mark.parametrize("accelerator", [MPSAccelerator, CUDAAccelerator])
def test_auto_takes_neither_apples_gpu_nor_a_card_that_is_only_listed(project, monkeypatch, accelerator):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    fabric = f"lightning.fabric.accelerators.{accelerator.name()}.{accelerator.__name__}"
    monkeypatch.setattr(f"{fabric}.is_available", staticmethod(lambda: True))
    assert trainer_with(accelerator="auto", precision=32).strategy.root_device.type == "cpu"


def test_a_card_without_bf16_gets_fp16(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda card: (8, 6) if card.index == 1 else (7, 5))
    assert [devices.usable_precision(None, torch.device("cuda", index)) for index in (0, 1)] == ["16", "bf16"]
    assert [hardware.choose_precision(name, "auto") for name in ("bf16", 32)] == ["16-mixed", "32-true"]
    assert caplog.text.count("no bf16 instructions: using fp16") == 1
    assert hardware.choose_precision(64, "mps") == "32-true"


def trainer_with(**keys):
    return build_trainer(TrainerClasses(load_config({"trainer": keys})))


@pytest.fixture
def trained(monkeypatch):
    """The modules that have been trained."""
    modules = []
    monkeypatch.setattr(Callback, "on_train_end", lambda _, trainer, module: modules.append(module))
    return modules


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_a_frozen_base_is_held_in_the_compute_dtype(project, trained, stored):
    save_model(project.model(), Path("model.pth"), stored)
    project.config["trainer"]["plugins"] = FP16
    project.fit("--model.lora_r=2")
    model = trained[0].model
    dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
    frozen = {name for name in matrices(model) if "lora" not in name}
    assert {name for name, dtype in dtypes.items() if dtype == torch.float16} == frozen
    assert {"head.weight", "blocks.1.att.w1"} < frozen
    assert (dtypes["emb.weight"], dtypes["blocks.0.att.w0"]) == (stored, torch.float32)


def test_a_frozen_matrix_that_is_saved_keeps_its_values(project):
    weights = {name: tensor.bfloat16() for name, tensor in torch.load("model.pth").items()}
    weights["blocks.0.att.key.weight"][0] *= 1e-6  # fp16 would round these.
    torch.save(weights, "model.pth")
    project.config["trainer"] |= {"plugins": FP16, "max_epochs": 2}
    assert not project.fit("--model.freeze_layers=1").update()["blocks.0.att.key.weight"].any()


def test_fp16_keeps_the_fused_optimizer(project):
    project.config["trainer"]["plugins"] = FP16
    groups = read_checkpoint(project.fit().last_checkpoint)["optimizer_states"][0]["param_groups"]
    assert all(group["fused"] for group in groups)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_copied_to_the_host_at_the_end(project, monkeypatch, fails):
    moves, train = [], Sweep.train

    def watch_moves(*arguments):
        monkeypatch.setattr(lightning_optimizer, "_optimizer_to_device", lambda *_: moves.append("optimizer"))
        monkeypatch.setattr(RWKV, "_apply", lambda *_: moves.append("model"))
        if fails:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return train(*arguments)

    monkeypatch.setattr(Sweep, "train", watch_moves)
    with pytest.raises(SystemExit) if fails else nullcontext():
        project.fit()
    assert moves == []


@pytest.mark.parametrize(
    "strategy",
    ["auto", "ddp_find_unused_parameters_true", {"class_path": "DDPStrategy", "init_args": {"bucket_cap_mb": 7}}],
)
def test_ddp_is_built_on_the_default_stream(project, monkeypatch, strategy):
    strategy = trainer_with(strategy=strategy, accelerator="cpu", devices=2, precision=32).strategy
    monkeypatch.setattr(strategy, "determine_ddp_device_ids", lambda: [0])
    monkeypatch.setattr(torch.cuda, "Stream", lambda: pytest.fail("A side stream was made."))
    monkeypatch.setattr(lightning_compat, "DistributedDataParallel", lambda model, **settings: settings)
    assert strategy._setup_model(torch.nn.Identity()) == {"device_ids": [0], **strategy._ddp_kwargs}


def test_mfu_is_logged_where_the_peak_is_known(project, monkeypatch):
    assert project.fit().logged("perf/mfu") == []
    monkeypatch.setattr(metrics, "peak_flops", lambda name, dtype: 1e9)
    project.fit()
    tokens, targets = sum(len(row.tokens) - 1 for row in project.train), sum(row.mask.sum() for row in project.train)
    seconds = tokens / 1000 / project.logged("perf/cluster/kTokens_per_sec_step")[0]
    flops = TokenFlops.of(project.model())
    expected = tokens * (flops.forward + flops.backward) + targets * flops.head
    assert project.logged("perf/mfu") == [pytest.approx(expected / seconds / 1e9)]


@pytest.fixture
def writers(monkeypatch):
    """The writers that commands have made."""
    made, set_up = [], TextGenerator.__post_init__
    monkeypatch.setattr(TextGenerator, "__post_init__", lambda writer: made.append(writer) or set_up(writer))
    return made


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("16", torch.float16)])
def test_generating_in_16_bits(project, writers, precision, dtype):
    project.use_model("v7", vocab_size=256)
    save_model(project.model(), Path("model.pth"), torch.bfloat16)
    main([*GENERATE, "--device=cpu", f"--precision={precision}"])
    (writer,) = writers
    assert {matrix.dtype for matrix in matrices(writer.model).values()} == {dtype}
    assert (writer.model.emb.weight.dtype, writer.model.blocks[0].att.w0.dtype) == (torch.bfloat16, torch.float32)

    prompt, seen = list(b"Some words"), []
    writer.choose = lambda logits: seen.append(logits) or 0
    next(writer.tokens_after(prompt))
    exact = project.model()(torch.tensor([prompt]))[0][0, -1]
    in_fp32 = load_model("model.pth")
    with torch.autocast("cpu", dtype):
        rounded = in_fp32(torch.tensor([prompt]))[0][0, -1]
    assert 0 < relative_error(seen[0], exact) < 1.5 * relative_error(rounded, exact)


class LargestFp32Tensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        result = operator(*arguments, **named or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not result.is_meta:
            self.entries = max(self.entries, result.numel())
        return result


def test_loading_in_16_bits_makes_no_fp32_copy_on_the_way(tmp_path):
    tensors = random_model("v7", n_embd=64).bfloat16().state_dict()
    torch.save(tensors, tmp_path / "model.pth")
    with LargestFp32Tensor() as largest:
        load.ModelFiles(tmp_path / "model.pth").load("16", torch.device("cpu"))
    assert 0 < largest.entries < min(tensors[name].numel() for name in ("emb.weight", "blocks.0.att.key.weight"))


def test_dragon_test_takes_the_dtype_that_it_is_given(project, writers):
    project.use_model("v7", vocab_size=256)
    for device in ("cpu", "cpu fp32", "cpu bf16"):
        launchers.dragon_test(["model.pth", device, "1"])
    assert [writer.autocast for writer in writers] == [None, None, torch.bfloat16]


def test_generate_explains_a_lack_of_memory(project, monkeypatch, refusal, capsys):
    project.use_model("v7", vocab_size=256)
    command = [*GENERATE, "--device=cpu"]
    monkeypatch.setattr(load, "free_memory", lambda: 1000)
    main(command)
    assert "the system may kill this process. Try --precision bf16" in capsys.readouterr().err
    monkeypatch.setattr(RWKV, "forward", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))
    assert "the activations do not fit" in refusal(main, command)
    monkeypatch.setattr(load, "fill", lambda *_, **__: torch.empty(2**50, dtype=torch.uint8))
    assert re.search("The weights .* do not fit .* Try --precision bf16", refusal(main, command))


def test_an_overflow_in_fp16_is_not_blamed_on_the_weights(project, refusal):
    with pytest.raises(UserError, match="--precision 32"):
        sampler(0, 1, 0)(torch.tensor([1, torch.inf]).half())
    weights = torch.load("model.pth")
    torch.save(weights | {"ln_out.weight": 1e6 * weights["ln_out.weight"]}, "model.pth")
    project.config["trainer"]["plugins"] = FP16
    assert "--trainer.precision=32" in refusal(project.fit, "--trainer.max_nonfinite_steps=1")
