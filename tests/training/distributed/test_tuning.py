"""Fine-tuning a part of the model, under the strategies."""

from pathlib import Path

import pytest
import torch

from infctx.cli import main
from infctx.weights.write import save_model
from tests.project import largest_difference
from tests.training.distributed.test_exactness import allow_16_bits
from tests.training.test_finetune import LORA, MISS, STATE, saved

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", [LORA]),
        ("zero3", [LORA]),
        ("zero3_offload", [STATE, "--model.quantization=int8"]),
        ("zero3", [LORA, STATE, "--model.freeze_layers=1"]),
        ("zero2", [LORA, STATE, "--model.lora_modules_to_save=[head]"]),
        ("zero1", [LORA, "--model.quantization=nf4"]),
        ("zero3", [MISS, STATE, "--model.state_lr=400"]),
        ("fsdp", [MISS, STATE, "--model.state_lr=400", "--model.quantization=int8"]),
        ("fsdp", [LORA, STATE, "--model.quantization=nf4", "--model.freeze_layers=1"]),
    ],
)
def test_two_ranks_equal_one_process_and_resume_exactly(project, strategy, options):
    project.config["trainer"]["gradient_clip_val"] = 0.1
    alone = saved(project.fit(*options))
    project.save_to("whole", every_n_train_steps=2, save_top_k=-1).start(strategy, *options).wait()
    whole = saved(project, "whole")
    assert largest_difference(whole, alone) < 1e-5
    assert max(tensor.abs().max() for name, tensor in whole.items() if "lora_B" in name or "state" in name) > 0.01
    project.save_to("resumed").start(strategy, *options, "--ckpt_path=whole/epoch=0-step=2.ckpt").wait()
    assert largest_difference(saved(project, "resumed"), whole) == 0
    frozen = torch.load("model.pth")["emb.weight"].numpy().tobytes()[:64]
    assert not any(frozen in file.read_bytes() for file in Path("whole").rglob("*") if file.is_file())


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3", "fsdp"])
def test_a_frozen_embedding_is_exported(project, strategy):
    save_model(project.model(), Path("model.pth"), torch.bfloat16)
    options = ["--model.freeze_patterns=[emb]", "--model.freeze_layers=1", "--trainer.precision=bf16"]
    project.start(strategy, *options, before=allow_16_bits).wait()
    main(["export", str(project.last_checkpoint), "out.pth"])
    base, exported = torch.load("model.pth"), torch.load("out.pth")
    assert exported.keys() == base.keys()
    for name in ("emb.weight", "blocks.0.att.key.weight", "blocks.1.att.key.weight", "head.weight"):
        assert torch.equal(exported[name], base[name]) == name.startswith(("emb", "blocks.0"))


def test_another_optimizer_under_zero(project):
    project.config["model"] |= {"optimizer": {"class_path": "SGD", "init_args": {"momentum": 0.9}}, "lr_init": 1.0}
    expected = project.fit().update()
    project.save_to().start("zero2_offload", "--trainer.max_steps=2").wait()
    project.start("zero3", "--auto-resume-ckpt-dir=auto").wait()
    assert largest_difference(project.update("saved"), expected) < 1e-5
    project.config["model"]["optimizer"] = {"class_path": "torch.optim.Adafactor"}
    assert "another result on the shards" in project.save_to("other").start("fsdp").wait(2).output
