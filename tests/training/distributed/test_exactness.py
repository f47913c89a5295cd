"""Every strategy against a plain loop in float64, in one process, on whole samples."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed import get_accelerator

from infctx import load_model
from infctx.cli import main
from infctx.ops import devices
from infctx.training import hardware, trainer
from infctx.weights.read import read_checkpoint
from tests.models import plain_gradients, plain_loss, random_sample, relative_error, rwkv_package_logits, worst_error
from tests.project import STRATEGIES, clipped, deepspeed, joined, largest_difference, plain_update, quick


def check_update(project, steps=None, rate=200):
    expected = plain_update(project, steps or project.steps, [rate] * len(steps or project.steps), clip=clipped(0.5))
    assert largest_difference(project.update(), expected) < 1e-5
    assert joined(expected).abs().max() > 0.05
    assert min(project.logged("train/grad_norm")) > 0.5


@pytest.mark.parametrize("strategy", quick("ddp", "fsdp", "zero3"))
def test_two_ranks_give_the_weights_of_one(project, strategy, capsys):
    output = (
        project.start(strategy, "--trainer.target_batch_size=5", "--trainer.num_sanity_val_steps=null").wait().output
    )
    check_update(project)
    assert output.count("4 samples a step = 2 per device x 2 devices (target_batch_size is 5)") == 1
    assert not re.search("Warning|Traceback|c10d", output)
    assert project.logged("train/loss")[0] == pytest.approx(plain_loss(project.model(), project.steps[0])[1])
    trained = project.model(project.last_checkpoint)
    losses = [plain_loss(model, project.test)[1] for model in (project.model(), trained)]
    assert project.logged("validation/loss") == pytest.approx(losses)

    main(["export", f"{project.last_checkpoint}/", "out.pth", "fp32"])
    assert torch.load("out.pth").keys() == torch.load("model.pth").keys()
    (logits,) = rwkv_package_logits("out.pth", [[3, 1, 4]])
    assert relative_error(logits, trained(torch.tensor([[3, 1, 4]]))[0][0]) < 1e-4
    main(["generate", str(project.last_checkpoint), "--prompt=!", "--tokenizer=bytes", "--max_tokens=2"])


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_nodes(project, strategy):
    project.start(strategy, "--trainer.microbatch_size=2", "--model.grad_cp=false", devices=1, nodes=2).wait()
    check_update(project)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "arch"), [("zero3", "v4"), ("fsdp", "v5.0"), ("zero3", "v5.2"), ("zero3", "v6")])
def test_other_generations_in_lockstep(project, strategy, arch):
    project.use_model(arch)
    project.start(strategy, "--trainer.microbatch_size=2").wait()
    check_update(project)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero1", "zero2", "zero3"])
def test_three_ranks_whose_shards_are_uneven(project, strategy):
    tests = [random_sample(length, seed=8) for length in (5, 60, 9, 18, 7, 33, 20)]
    project.use_rows(project.train, tests)
    # At the usual rate, these steps magnify fp32's rounding to 1e-5 even in one process.
    project.start(strategy, "--trainer.target_batch_size=3", "--model.lr_init=50", devices=3).wait()
    check_update(project, [project.train[:3], project.train[3:6], project.train[6:]], rate=50)
    trained = project.model(project.last_checkpoint)
    assert project.logged("validation/loss") == [pytest.approx(plain_loss(trained, tests)[1])]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_passes_that_only_build_the_state(project, strategy):
    options = ["--model.bptt_learning_range=1", "--model.token_dropout_rate=0.2"]
    expected = project.fit(*options).update()
    project.start(strategy, *options).wait()
    assert largest_difference(project.update(), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_float64_and_clipping_by_value(project, strategy):
    clipping = ["--trainer.gradient_clip_val=0.01", "--trainer.gradient_clip_algorithm=value"]
    project.start(strategy, "--trainer.precision=64", *clipping).wait()
    expected = plain_update(
        project, project.steps, [200] * 3, clip=partial(torch.nn.utils.clip_grad_value_, clip_value=0.01)
    )
    assert worst_error(project.update(), expected) < 1e-10


def allow_16_bits():
    devices.cpu_has_bf16 = get_accelerator().is_fp16_supported = get_accelerator().is_bf16_supported = lambda: True
    choose = hardware.choose_precision
    trainer.choose_precision = lambda name, accelerator: "16-mixed" if str(name) == "16" else choose(name, accelerator)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero2_offload", "zero3"])
def test_bf16_gradients_add_up_in_fp32(project, strategy):
    """Each rank sums 300 equal gradients. In bf16 the sum would stop growing at 256 times one, and drift before."""
    project.use_model("v5.2", n_layer=1)
    project.use_rows([random_sample(5)] * 600)
    project.config["trainer"] |= {"precision": "bf16", "gradient_clip_val": None, "limit_val_batches": 0}
    project.config["model"] |= {"ctx_len": 4, "grad_cp": False}
    project.start(strategy, "--trainer.target_batch_size=2", "--trainer.max_steps=1", before=allow_16_bits).wait()
    one, exact = joined(project.update()), joined(plain_update(project, [project.train[:1]], [200]))
    rounded = joined(plain_gradients(load_model("model.pth", dtype=torch.bfloat16), project.train[:1])[0])
    rounding = relative_error(rounded, joined(plain_gradients(project.model(), project.train[:1])[0]))
    assert 1e-4 < relative_error(one, exact) < 1.5 * rounding
    project.start(strategy, "--trainer.target_batch_size=600", before=allow_16_bits).wait()
    assert relative_error(joined(project.update()), one) < 0.02


@pytest.mark.slow
def test_16_bit_accumulation_is_the_users_choice(project):
    project.use_model("v5.2", n_layer=1)
    project.use_rows([random_sample(5)] * 600)
    project.config["trainer"] |= {"precision": "bf16", "gradient_clip_val": None, "target_batch_size": 600}
    project.start("zero2", "--model.ctx_len=4", before=allow_16_bits).wait()
    in_fp32 = joined(project.update())
    project.start("zero2", "--model.ctx_len=4", "--trainer.grad_accum_dtype=16-bit", before=allow_16_bits).wait()
    assert relative_error(joined(project.update()), in_fp32) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3_offload"])
def test_bf16_starts_from_unrounded_weights(project, strategy):
    project.start(strategy, "--trainer.precision=bf16", "--model.lr_init=0", before=allow_16_bits).wait()
    assert not joined(project.update()).any()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero1", "zero2_offload", "zero3"])
def test_fp16_with_loss_scaling(project, strategy):
    project.use_model("v6")
    if strategy in ("ddp", "fsdp"):
        plugin = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}
        project.config["trainer"]["plugins"] = plugin
    project.start(strategy, "--trainer.precision=16", "--trainer.max_steps=1", before=allow_16_bits).wait()
    expected = plain_update(project, project.steps[:1], [200], clip=clipped(0.5))
    assert 1e-5 < relative_error(joined(project.update()), joined(expected)) < 0.02
    checkpoint = read_checkpoint(project.last_checkpoint)
    assert 65536 in (checkpoint.get("MixedPrecision") or checkpoint["ZeroPrecision"]).values()


def count_reductions():
    reduce = dist.all_reduce

    def counted(tensor, *arguments, **named):
        if tensor.numel() > 100:
            print(f"rank {dist.get_rank()} reduces {tensor.numel()}")
        return reduce(tensor, *arguments, **named)

    dist.all_reduce = counted


@pytest.mark.slow
def test_stage_1_reduces_once_a_step(project):
    output = project.start("deepspeed_stage_1", before=count_reductions).wait().output
    entries = sum(parameter.numel() for parameter in project.model().parameters())
    assert sum(map(int, re.findall(r"rank 0 reduces (\d+)", output))) == pytest.approx(3 * entries, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_no_rank_builds_the_whole_model(project, strategy):
    project.use_model("v5.2", n_layer=24, n_embd=512, head_size=64)
    project.save_to("saved", ("PeakMemory", {}))
    output = project.start(strategy, devices=4, command="validate").wait().output
    rises, starts = zip(*(map(int, pair) for pair in re.findall(r"rise (\d+) from (\d+)", output)), strict=True)
    size = Path("model.pth").stat().st_size
    assert len(rises) == 4
    assert max(rises) < 0.6 * size
    project.use_model("v5.2")
    small = project.start(strategy, command="validate").wait().output
    assert max(starts) - int(re.search(r"from (\d+)", small)[1]) < 0.2 * size


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2_offload", "zero3"])
def test_validate_reads_any_checkpoint(project, strategy):
    checkpoint = project.fit().last_checkpoint
    expected = project.logged("validation/loss")
    project.start(strategy, f"--ckpt_path={checkpoint}", command="validate").wait()
    assert project.logged("validation/loss") == pytest.approx(expected)


@pytest.mark.slow
def test_a_json_written_for_another_trainer(project):
    config = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.5,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {}},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 3000, "overlap_comm": True},
    }
    Path("ds.json").write_text(json.dumps(config))
    strategy = deepspeed(2) | {"init_args": {"config": "ds.json"}}
    output = project.start(strategy, "--trainer.gradient_clip_val=null").wait().output
    check_update(project)
    ignored = re.findall(r"Note: (\S+) in the DeepSpeed config has no effect", output)
    assert sorted(ignored) == ["bf16.enabled", "gradient_accumulation_steps", "optimizer", "scheduler"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [{"round_robin_gradients": True}, {"contiguous_gradients": False, "reduce_scatter": False}]
)
def test_other_layouts_of_stage_2(project, setting):
    strategy = deepspeed(2)
    strategy["init_args"]["config"]["zero_optimization"] |= setting
    project.start(strategy).wait()
    check_update(project)
