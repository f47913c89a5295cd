"""Whole runs through the command line, against a plain training loop in float64."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from infctx.model.spec import ARCHITECTURES
from infctx.ops import devices
from tests.models import plain_loss, random_sample, relative_error, worst_error
from tests.project import plain_update


@pytest.mark.parametrize("grad_cp", [True, False])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_segmented_gradient_in_float32(project, arch, grad_cp):
    project.use_model(arch)
    # A rate this large lifts every update far above the rounding of the weight that it is added to.
    project.fit(f"--model.grad_cp={grad_cp}", "--model.lr_init=1e6", "--trainer.limit_val_batches=0")
    assert worst_error(project.update(), plain_update(project, [project.train], [1e6])) < 1e-4
    assert project.logged("train/loss") == [pytest.approx(plain_loss(project.model(), project.train)[1], rel=1e-5)]


@pytest.mark.parametrize(
    "overrides",
    [
        ["--trainer.microbatch_size=3"],
        ["--model.ctx_len=7", "--model.wkv_backend=torch"],
        ["--model.bptt_learning=false"],
        ["--trainer.target_batch_size=-1", "--trainer.accumulate_grad_batches=4"],
        ["--trainer.target_batch_size=-1", "--trainer.accumulate_grad_batches=2", "--trainer.microbatch_size=2"],
        ["--trainer.use_distributed_sampler=true", "--trainer.devices=1", "--trainer.num_sanity_val_steps=2"],
    ],
)
def test_hardware_settings_leave_the_result_alone(project, overrides):
    project.fit("--trainer.precision=64", "--trainer.max_epochs=2", *overrides)
    assert worst_error(project.update(), plain_update(project, [project.train] * 2, [50, 50])) < 1e-10


@pytest.mark.parametrize(
    ("algorithm", "clip"),
    [
        ("norm", lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.05)),
        ("value", lambda parameters: torch.nn.utils.clip_grad_value_(parameters, 0.05)),
    ],
)
def test_schedule_clipping_and_adam_settings(project, algorithm, clip):
    project.config["trainer"] |= {"precision": 64, "target_batch_size": 3, "max_epochs": 2}
    project.config["trainer"] |= {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm}
    project.config["model"] |= {"lr_final": 10, "lr_type": "linear", "warmup_steps": 1, "lr_period": 1.5}
    project.config["model"] |= {"beta1": 0.5, "beta2": 0.7, "adam_eps": 30, "weight_decay": 1e-3}
    project.fit("--data.dataloader_shuffle_training=false")
    batches, rates = [project.train[:3], project.train[3:]] * 2, [10, 50, 30, 10]
    assert project.logged("trainer/learning_rate") == rates
    expected = plain_update(project, batches, rates, 1e-3, clip, betas=(0.5, 0.7), eps=30)
    assert worst_error(project.update(), expected) < 1e-10


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("16", torch.float16)])
@pytest.mark.parametrize("arch", ["v4", "v5.0", "v6", "v7"])
def test_mixed_precision(project, monkeypatch, arch, precision, dtype):
    """As near to the exact update as plain autocast on whole samples comes."""
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: True)
    project.use_model(arch)
    if precision == "16":  # Only a plugin brings fp16 and its loss scaling to a CPU.
        plugin = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}
        project.config["trainer"]["plugins"] = plugin
    project.fit(f"--trainer.precision={precision}", "--trainer.gradient_clip_val=0.5")
    checkpoint = torch.load(project.last_checkpoint)
    assert checkpoint.get("MixedPrecision", {}).get("scale") == (65536 if precision == "16" else None)
    settings = (project, [project.train], [50], 0, lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.5))
    actual, exact, autocast = (
        torch.cat([tensor.flatten() for tensor in update.values()])
        for update in (project.update(), plain_update(*settings), plain_update(*settings, autocast=dtype))
    )
    assert 1e-4 < relative_error(actual, exact) < 1.5 * relative_error(autocast, exact)
    assert {tensor.dtype for tensor in checkpoint["state_dict"].values()} == {torch.float32}


def test_a_step_that_overflows_in_fp16_is_reported(project, capsys):
    weights = torch.load("model.pth")
    torch.save(weights | {"ln_out.weight": 30 * weights["ln_out.weight"]}, "model.pth")
    plugin = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}
    project.config["trainer"]["plugins"] = plugin
    with pytest.raises(SystemExit):
        project.fit("--trainer.max_epochs=2")
    assert project.logged("train/skipped_steps") == [1, 2]
    assert "Step 2 overflowed in fp16 at the loss scale 32768" in capsys.readouterr().err
    assert not any(update.any() for update in project.update().values())


@pytest.mark.slow
def test_a_rank_that_alone_falls_back_says_so(project):
    Path("launch.py").write_text(
        "import os\nif os.environ.get('LOCAL_RANK') == '1':\n    os.environ['CXX'] = '/nowhere/c++'\n"
        "from infctx.cli import main\nmain()\n"
    )
    arguments = project.arguments("--trainer.devices=2", "--trainer.strategy=ddp")
    notices = project.script(project.folder / "launch.py", "fit", *arguments).stderr
    assert re.search("Rank 1 cannot use the kernel 'cpp', so no rank does.*/nowhere/c", notices)


def test_a_cpu_without_bf16_uses_fp32_and_says_so(project, monkeypatch, capsys):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: False)
    project.fit("--trainer.precision=bf16")
    output = capsys.readouterr()
    assert "no bf16 instructions" in output.err
    assert "precision fp32" in output.out


def test_ten_rows_in_twos_for_two_epochs(project, capsys):
    project.use_rows([random_sample(length) for length in range(3, 13)])
    project.fit("--trainer.target_batch_size=2", "--trainer.max_epochs=2", "--model.lr_final=1", "--model.lr_period=1")
    assert project.logged("global_step") == list(range(10))
    tokens = project.logged("train/tok")
    assert (tokens[4], tokens[9]) == (65, 130)
    assert project.logged("train/data_ctxlen")[:5] != project.logged("train/data_ctxlen")[5:]
    assert sorted(path.name for path in project.last_checkpoint.parent.glob("[!.]*")) == [
        "epoch=1-step=10.ckpt",
        "last.ckpt",
    ]
    output = capsys.readouterr().out
    for part in ("RWKV-7, 2 layers x 16", "backend cpp", "10 with 75 tokens", "2 samples a step", "10 in all", "10/10"):
        assert part in output


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        (["--trainer.limit_train_batches=3", "--trainer.max_epochs=2"], 6),
        (["--trainer.limit_train_batches=0.5"], 2),
        (["--trainer.max_epochs=-1", "--trainer.max_steps=9"], 9),
        (["--trainer.max_steps=9"], 4),
    ],
)
def test_the_plan_counts_the_steps_that_run(project, capsys, overrides, steps):
    project.fit("--trainer.target_batch_size=1", *overrides)
    assert len(project.logged("train/loss")) == steps
    assert f"{steps} in all" in capsys.readouterr().out


def test_overfit_batches_repeats_the_same_rows(project):
    project.fit("--trainer.target_batch_size=1", "--trainer.overfit_batches=2", "--trainer.max_epochs=3")
    assert project.logged("train/data_ctxlen") == [69, 5] * 3


def test_validation_is_weighted_by_tokens_and_sees_whole_samples(project):
    project.validate("--trainer.target_batch_size=1", "--model.bptt_learning_range=1", "--model.dropout=0.5")
    assert project.logged("validation/loss") == [pytest.approx(plain_loss(project.model(), project.test)[1], rel=1e-5)]
    checkpoint = project.fit().last_checkpoint
    expected = pytest.approx(plain_loss(project.model(checkpoint), project.test)[1], rel=1e-5)
    assert project.logged("validation/loss") == [expected]
    assert project.validate(f"--ckpt_path={checkpoint}").logged("validation/loss") == [expected]


def test_position_bias_counts_in_validation_only_on_request(project):
    plain = project.validate("--model.position_loss_bias=0").logged("validation/loss")
    assert plain == project.logged("validation/data_loss")
    project.validate("--model.position_loss_bias=0", "--model.position_loss_bias_in_validation=true")
    assert project.logged("validation/loss") != plain == project.logged("validation/data_loss")


def test_token_selection_leaves_the_denominator_alone(project):
    model, losses = project.model(), []
    for sample in project.train:
        tokens = torch.tensor(sample.tokens)
        logits = model(tokens[None, :-1])[0][0]
        losses += torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[sample.mask[1:]].tolist()
    losses = np.array(losses)
    project.fit("--model.token_loss_threshold=4.2")
    assert project.logged("train/data_loss") == [pytest.approx(losses.mean(), rel=1e-5)]
    assert project.logged("train/learn_loss") == [pytest.approx((losses * (losses > 4.2)).mean(), rel=1e-5)]
    assert project.logged("train/learn_tokens") == [(losses > 4.2).sum() / 4]
    assert not any(update.any() for update in project.fit("--model.token_loss_threshold=99").update().values())


@pytest.mark.parametrize(
    "override",
    [
        "--model.dropout=0.2",
        "--model.token_dropout_rate=0.5",
        "--model.position_loss_bias=0.2",
        "--model.bptt_truncated_learning=true",
        "--model.bptt_learning_range=1",
        "--model.ctx_len_cutoffs=[32]",
        "--model.layerwise_lr=false",
    ],
)
def test_an_option_changes_the_update_and_repeats_exactly(project, override):
    update = project.fit(override).update()
    assert worst_error(update, plain_update(project, [project.train], [50])) > 0.01
    assert worst_error(project.fit(override).update(), update) == 0


def test_shortcuts_are_counted(project, capsys):
    project.fit("--model.ctx_len_cutoffs=[20, 40]", "--model.ctx_len_warmup_steps=[0, 5]")
    assert "cutoffs discard 31 tokens of 2 rows; 10 leading tokens of 2 rows" in capsys.readouterr().out
    project.fit("--model.ctx_len_cutoffs=[20]")
    assert "skips 1 of its rows" in capsys.readouterr().err
    assert project.logged("train/skipped_rows") == [1]


def test_a_row_without_a_target_is_reported(project, capsys):
    project.use_rows([random_sample(length) for length in (1, 2, 16, 17, 33)])
    assert project.fit().logged("train/tok")[-1] == 1 + 15 + 16 + 32
    assert "Left out 1 of the 5 rows" in capsys.readouterr().err


@pytest.mark.slow
def test_a_random_seed_is_printed_and_reproduces_the_run(project, capsys, monkeypatch):
    project.config |= {"seed_everything": True}
    seeds = []
    for _ in range(2):
        monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
        update = project.fit("--model.dropout=0.1").update()
        seeds.append(capsys.readouterr().out.split("Seed:")[1].split()[0])
    assert seeds[0] != seeds[1]
    project.fit("-c", project.run_folder / "resolved-config.yaml", "--trainer.default_root_dir=again")
    assert worst_error(project.update("again/lightning_logs/version_0/checkpoints/last.ckpt"), update) == 0


def test_keys_that_only_print(project, capsys):
    project.fit("--model.substep_logging=true", "--model.substep_cuda_cache_clear=true")
    output = capsys.readouterr()
    assert "step 1: backward pass 9 done" in output.out
    assert "substep_cuda_cache_clear has no effect" in output.err
