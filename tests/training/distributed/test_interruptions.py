"""Signals, errors and non-finite steps, on one rank of several."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.project import clipped, largest_difference, plain_update, quick
from tests.training.distributed.test_exactness import allow_16_bits


@pytest.mark.parametrize("strategy", quick("ddp"))
@pytest.mark.slow
def test_a_signal_to_one_rank_saves_the_last_whole_step(real_adam, strategy):
    """The step that it arrives in has many more passes, of which none is run but a closing one."""
    project = real_adam
    project.config["trainer"]["max_epochs"] = 1
    project.config["data"]["dataloader_shuffle_training"] = False
    project.config["model"]["ctx_len"] = 12
    project.save_to("whole").start(strategy).wait()
    project.save_to("saved", ("Signal", {"number": int(signal.SIGTERM), "step": 2, "call": 2, "rank": 1}))
    output = project.start(strategy).wait(143).output
    assert "Stopped by SIGTERM. The run is unfinished, and saved up to step 1" in output
    assert f"with:\n  --auto-resume-ckpt-dir {project.folder / 'saved'}" in output
    assert output.count("one more pass") <= 1
    assert project.saved_steps() == {"epoch=0-step=1.ckpt": 1, "last.ckpt": 1}
    project.save_to().start(strategy, "--auto-resume-ckpt-dir=auto").wait()
    assert largest_difference(project.update("saved"), project.update("whole")) == 0


def test_a_command_that_resumes_by_itself_is_just_repeated(project):
    project.save_to("saved", ("Signal", {"number": int(signal.SIGINT), "step": 2, "call": 1, "rank": 0}))
    assert "run the same command again." in project.start("auto", "--auto-resume-ckpt-dir=auto").wait(130).output


@pytest.mark.parametrize(
    "strategy", ["auto", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero3"))]
)
def test_ctrl_c_during_validation(project, strategy):
    project.save_to("saved", ("Signal", {"number": int(signal.SIGINT), "step": 3, "in_validation": True}))
    output = project.start(strategy, "--trainer.max_epochs=2", devices=1 if strategy == "auto" else 2).wait(130).output
    assert "Stopped by Ctrl-C" in output
    assert "one more pass" not in output
    assert project.saved_steps()["last.ckpt"] == 3


def test_a_signal_before_the_first_step_saves_nothing(project):
    project.save_to("saved", ("Signal", {"number": int(signal.SIGTERM), "step": 1}))
    assert "Nothing was saved" in project.start("auto", devices=1).wait(143).output
    assert project.saved_steps() == {}


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(project):
    job = project.save_to("saved", ("Hang", {"step": 2})).start("ddp").wait_for("hanging")
    for _ in range(2):
        assert job.statuses == [None, None]
        os.kill(job.processes[1].pid, signal.SIGINT)
        time.sleep(0.5)
    assert job.wait(130, seconds=30).output.count("Stopped at once") == 1


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_an_error_on_one_rank_ends_a_rank_that_is_stuck(project, rank):
    project.save_to("saved", ("Hang", {"step": 2, "rank": 1 - rank}), ("Fail", {"step": 2, "rank": rank}))
    output = project.start("ddp").wait(1, seconds=90).output
    assert output.count("ZeroDivisionError: on purpose") == 1


@pytest.mark.parametrize("strategy", quick())
def test_an_error_on_one_rank_saves_the_last_whole_step(real_adam, strategy):
    """The other rank is then waiting in a collective. Frozen weights are saved in another way."""
    project = real_adam
    project.config["trainer"] |= {"max_epochs": 1, "precision": "bf16"}
    project.config["model"]["freeze_patterns"] = ["blocks.0.ffn"]

    def start(*overrides):
        return project.start(strategy, *overrides, before=allow_16_bits)

    project.save_to("whole")
    start().wait()
    project.save_to("saved", ("Fail", {"step": 3, "rank": 1}))
    output = start().wait(1).output
    assert (output.count("ZeroDivisionError: on purpose"), output.count("saved up to step 2")) == (1, 1)
    assert project.saved_steps() == {"last.ckpt": 2}
    project.save_to()
    start("--auto-resume-ckpt-dir=auto").wait()
    assert largest_difference(project.update("saved"), project.update("whole")) == 0


@pytest.mark.slow
def test_ddp_saves_when_another_rank_is_killed(project):
    kill = ("Signal", {"number": int(signal.SIGKILL), "step": 3, "rank": 1})
    assert project.save_to("saved", kill).start("ddp").wait(None).statuses == [1, -signal.SIGKILL]
    assert project.saved_steps() == {"last.ckpt": 2}


def other_model_on_the_second_node():
    if os.environ["NODE_RANK"] == "1":
        os.chdir("node1")


@pytest.mark.slow
def test_nodes_that_differ_do_not_train(project):
    Path("node1").mkdir()
    for name in ("config.yml", "data"):
        Path("node1", name).symlink_to(project.folder / name)

    def output(*overrides):
        return (
            project.start("ddp", *overrides, devices=1, nodes=2, before=other_model_on_the_second_node).wait(2).output
        )

    project.save_to().fit("--trainer.max_steps=1")
    assert "'model.pth' does not exist" in output("--auto-resume-ckpt-dir=saved")
    Path("node1/model.pth").write_bytes(Path("model.pth").read_bytes())
    assert "the step to resume from: it is 1 on rank 0 and None on rank 1" in output("--auto-resume-ckpt-dir=saved")


def slow_data_on_the_second_node():
    from infctx.training import planning

    prepare = planning.prepare_data
    if os.environ["NODE_RANK"] == "1":
        planning.prepare_data = lambda *arguments, **named: time.sleep(25) or prepare(*arguments, **named)


@pytest.mark.slow
def test_a_build_may_take_longer_than_the_time_out(project):
    strategy = {"class_path": "DDPStrategy", "init_args": {"timeout": "0:00:10"}}
    project.start(strategy, "--trainer.join_timeout=15", devices=1, nodes=2, before=slow_data_on_the_second_node).wait()


def typo_on_one_node():
    if os.environ["NODE_RANK"] == os.environ["BROKEN_NODE"]:
        os.chdir("broken")


@pytest.mark.slow
@pytest.mark.parametrize(("node", "absent"), [(0, "Rank 0 at 127.0.0.1"), (1, "1 of the 2 ranks did not join")])
def test_a_node_whose_config_is_broken_does_not_keep_the_others_waiting(project, node, absent):
    Path("broken").mkdir()
    Path("broken/config.yml").write_text("model: [")
    ranks = [{"NODE_RANK": rank, "BROKEN_NODE": node} for rank in range(2)]
    job = project.start("ddp", "--trainer.join_timeout=2", devices=1, nodes=2, ranks=ranks, before=typo_on_one_node)
    assert absent in job.wait(2).output
    assert "Traceback" not in job.output


@pytest.mark.parametrize("strategy", quick())
def test_a_step_that_is_not_finite_is_skipped(project, strategy):
    project.use_rows([*project.train[:8], *project.train])
    spoilers = ("Spoil", {"steps": [1], "rank": 1}), ("Spoil", {"steps": [3, 4], "loss": True})
    output = project.save_to("saved", *spoilers).start(strategy).wait().output
    assert "Step 1 is SKIPPED, because its gradient is not finite (training rows 0, 1, 2, 3)" in output
    assert "Step 3 is SKIPPED, because its loss is nan (training rows 8, 9, 10, 11)" in output
    assert "with 3 of the steps SKIPPED" in output
    assert project.logged("train/skipped_steps") == [1, 1, 2, 3, 3]
    expected = plain_update(project, project.steps[1:], [200, 200], clip=clipped(0.5))
    assert largest_difference(project.update("saved"), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero2_offload", "zero3"])
def test_a_few_in_a_row_stop_the_run(project, strategy):
    project.save_to("saved", ("Spoil", {"steps": [2, 3, 4], "rank": 1}), every_n_train_steps=1)
    job = project.start(strategy, "--trainer.max_epochs=2", "--trainer.precision=bf16", before=allow_16_bits).wait(2)
    assert job.output.count("The run stops at step 4: 3 step(s) in a row") == 1
    assert project.saved_steps() == {"epoch=0-step=3.ckpt": 3, "stopped-at-step=4.ckpt": 4}
    project.model("saved/epoch=0-step=3.ckpt")  # This refuses weights that are not finite.


@pytest.mark.parametrize(
    "strategy", ["auto", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fsdp", "zero2", "zero3"))]
)
@pytest.mark.slow
def test_fp16_overflows_count_only_at_the_lowest_scale(project, strategy):
    project.use_rows(project.train[3:4] * 4)
    if "zero" not in strategy:
        plugin = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}
        project.config["trainer"]["plugins"] = plugin
    project.config["trainer"] |= {"precision": 16, "max_epochs": 30, "limit_val_batches": 0}
    project.save_to("saved", ("Spoil", {"steps": list(range(1, 31))}), every_n_train_steps=100)
    output = project.start(strategy, devices=1 if strategy == "auto" else 2, before=allow_16_bits).wait(2).output
    scales = list(map(int, re.findall(r"overflowed in fp16 at the loss scale (\d+)", output)))
    assert sorted(set(scales)) == [2**power for power in range(1, 17)]
    assert f"The run stops at step {len(scales) + 3}" in output


@pytest.mark.slow
def test_the_last_validation_is_made_up_for_on_several_ranks(project):
    stop = ("Signal", {"number": int(signal.SIGTERM), "step": 3, "in_validation": True})
    project.save_to("saved", stop, monitor="validation/loss").start("zero2").wait(143)
    assert project.saved_steps() == {"last.ckpt": 3}
    output = project.save_to(monitor="validation/loss").start("zero2", "--auto-resume-ckpt-dir=auto").wait(0).output
    assert "Validation loss after step 3" in output
    assert project.saved_steps() == {"epoch=0-step=3.ckpt": 3, "last.ckpt": 3}
