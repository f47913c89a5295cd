"""Checkpoints of several ranks: how they appear, and resuming from them on the same or on other hardware."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from infctx.cli import main
from tests.project import joined, largest_difference, quick
from tests.training.distributed.test_exactness import allow_16_bits


@pytest.mark.parametrize("strategy", quick())
def test_resuming_is_exact(real_adam, strategy):
    """In mid-epoch and at an epoch's end, in bf16, with dropout and a loader worker."""
    project = real_adam
    project.config["trainer"]["precision"] = "bf16"
    project.config["data"]["dataloader_num_workers"] = 1
    project.save_to("whole", every_n_train_steps=1, save_top_k=-1).start(strategy, before=allow_16_bits).wait()
    for index, start in enumerate(["whole/epoch=0-step=3.ckpt/", "whole/epoch=1-step=4.ckpt"]):
        project.save_to(f"resumed{index}").start(strategy, f"--ckpt_path={start}", before=allow_16_bits).wait()
        assert project.logged("global_step") == list(range(3 + index, 6))
        assert largest_difference(project.update(f"resumed{index}"), project.update("whole")) == 0


@pytest.mark.parametrize(
    "setups",
    [
        [("zero2", 2), ("auto", 1)],
        pytest.param(
            [("auto", 1), ("zero3", 3), ("zero3_offload", 2), ("zero1", 3), ("fsdp", 2), ("zero2_offload", 1)],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [("fsdp", 3), ("fsdp", 2), ("ddp", 3), ("fsdp", 1), ("zero2", 3), ("zero2", 2)], marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.slow
def test_resuming_on_other_hardware(real_adam, setups):
    project = real_adam
    project.config["trainer"] |= {"target_batch_size": 6, "max_epochs": -1}
    project.config["model"]["dropout"] = 0
    project.save_to("whole").fit(f"--trainer.max_steps={len(setups)}")
    project.save_to(monitor="step", mode="max", save_top_k=2, every_n_train_steps=1, save_last=True)
    for step, (strategy, devices) in enumerate(setups, 1):
        project.start(strategy, "--auto-resume-ckpt-dir=auto", f"--trainer.max_steps={step}", devices=devices).wait()
        assert project.saved_steps()["last.ckpt"] == step
    assert largest_difference(project.update("saved"), project.update("whole")) < 1e-5
    assert [name for name in os.listdir("saved") if not name.startswith(("epoch=", ".lock"))] == ["last.ckpt"]


@pytest.mark.parametrize("strategy", ["fsdp", "zero1", "zero3"])
@pytest.mark.slow
def test_weights_only(project, refusal, strategy):
    expected = project.fit().update()
    project.save_to(save_weights_only=True).start(strategy).wait()
    main(["export", "saved", "out.pth", "fp32"])
    assert largest_difference(project.update("out.pth"), expected) < 1e-5
    project.config["trainer"] |= {"strategy": "auto", "devices": 1}
    assert "save_weights_only" in refusal(project.fit, "--auto-resume-ckpt-dir=auto")


@pytest.mark.slow
def test_deepspeeds_own_script_reads_the_same_weights(project, refusal):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    project.save_to(train_time_interval="0:00:00.000001", save_last=True).start("zero3").wait()
    assert project.saved_steps() == {"epoch=0-step=3.ckpt": 3, "last.ckpt": 3}
    theirs = get_fp32_state_dict_from_zero_checkpoint("saved/last.ckpt")
    main(["export", "saved", "fp32"])
    assert largest_difference(torch.load("saved/last.ckpt/rwkv_model.pth"), theirs) == 0

    shutil.copytree("saved/epoch=0-step=3.ckpt", "copy.ckpt")
    (shard,) = Path("copy.ckpt").glob("*/zero_pp_rank_1_mp_rank_00_optim_states.pt")
    shard.write_bytes(shard.read_bytes()[:1000])
    assert "truncated or damaged" in refusal(main, ["export", "copy.ckpt"])
    shard.unlink()
    assert f"{shard.name}' is missing" in refusal(main, ["export", "copy.ckpt"])


@pytest.mark.slow
def test_fsdp_records_which_tensors_an_optimizer_without_state_trained(project, refusal):
    project.config["model"]["optimizer"] = {"class_path": "torch.optim.SGD"}
    project.save_to().start("fsdp", "--model.freeze_layers=1", "--trainer.max_steps=1").wait()
    resume = ["--auto-resume-ckpt-dir=auto", "--trainer.max_steps=2", "--trainer.strategy=auto", "--trainer.devices=1"]
    assert "with blocks.0.att.a0 frozen" in refusal(project.fit, *resume)
    assert project.fit(*resume, "--model.freeze_layers=1").logged("global_step") == [1]


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if os.environ["LOCAL_RANK"] == os.environ["FULL_ON"]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        rmtree = shutil.rmtree
        shutil.rmtree = lambda *arguments, **named: rmtree(*arguments, **named) or time.sleep(1)
    else:  # This rank goes on writing after the other has cleaned up, and is ended before it can do the same.
        shutil.rmtree = lambda *_, **__: None
        fsync = os.fsync
        os.fsync = lambda descriptor: time.sleep(0.3) or fsync(descriptor)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "rank"), [("ddp", "0"), ("zero2", "1"), ("fsdp", "1")])
def test_a_full_disk_leaves_the_last_good_checkpoint(project, monkeypatch, strategy, rank):
    monkeypatch.setenv("FULL_ON", rank)
    project.save_to(every_n_train_steps=1, save_last=True).start(strategy, "--trainer.max_steps=1").wait()
    before = project.saved_steps(), joined(project.update("saved"))
    output = project.start(strategy, "--auto-resume-ckpt-dir=auto", before=limit_file_size).wait(2).output
    assert output.count("Cannot write") == 1
    assert "File too large" in output
    assert "Traceback" not in output
    assert project.saved_steps() == before[0]
    assert torch.equal(joined(project.update("saved")), before[1])
    assert not list(Path("saved").glob(".*.tmp"))


def test_two_runs_cannot_share_a_directory(project, refusal, monkeypatch):
    monkeypatch.setattr("infctx.training.checkpoint.directory._LOCK_SECONDS", 0)
    job = project.save_to("saved", ("Hang", {"step": 1})).start("auto", devices=1).wait_for("hanging")
    try:
        assert "Another run is saving to" in refusal(project.save_to().fit)
    finally:
        job.kill()
    project.fit()
