"""Samples that are split over real ranks, against a plain loop in float64."""

import signal

import pytest

from tests.models import plain_loss, random_sample, relative_error, worst_error
from tests.project import clipped, joined, largest_difference, plain_update, slow
from tests.training.distributed.test_exactness import allow_16_bits, check_update
from tests.training.test_finetune import LORA, STATE, saved

SPLIT = "--trainer.sequence_parallel"


@pytest.mark.parametrize(
    ("strategy", "size", "devices", "nodes"),
    [
        ("ddp", 2, 2, 1),
        slow("fsdp", 3, 3, 1),
        slow("zero1", 2, 1, 2),
        slow("zero2", 2, 2, 2),
        slow("zero3", 2, 4, 1),
    ],
)
def test_three_clipped_steps(project, strategy, size, devices, nodes):
    batch = 3 if size == 3 else 4
    options = [f"{SPLIT}={size}", f"--trainer.target_batch_size={batch}", "--model.lr_init=50"]
    output = project.start(strategy, *options, devices=devices, nodes=nodes).wait().output
    check_update(project, [project.train[start : start + batch] for start in range(0, 9, batch)], rate=50)
    assert f"each sample over {size} devices" in output
    assert "Warning" not in output
    trained = project.model(project.last_checkpoint)
    assert project.logged("validation/loss") == [pytest.approx(plain_loss(trained, project.test)[1])]


@pytest.mark.slow
def test_auto_splits_one_long_sample_and_keeps_the_batch(project):
    project.use_rows([random_sample(3000), random_sample(9)])
    options = ["--trainer.target_batch_size=1", "--trainer.precision=64", "--model.ctx_len=600"]
    output = project.start("ddp", *options, devices=4).wait().output
    assert "1 sample a step on 4 devices" in output
    assert "each sample over 4 devices in 50% of the steps" in output
    expected = plain_update(project, [[sample] for sample in project.train], [200] * 2, clip=clipped(0.5))
    assert worst_error(project.update(), expected) < 1e-10


@pytest.mark.slow
def test_16_bit_weights_that_are_gathered_again_for_the_backward_pass(project):
    options = ["--trainer.precision=bf16", "--model.grad_cp=false", "--trainer.max_steps=1"]
    expected = joined(plain_update(project, project.steps[:1], [200], clip=clipped(0.5)))
    errors = []
    for size in (1, 2):
        project.start("zero3", f"{SPLIT}={size}", *options, before=allow_16_bits).wait()
        errors.append(relative_error(joined(project.update()), expected))
    assert 1e-4 < errors[1] < 1.5 * errors[0] < 0.1


@pytest.mark.slow
def test_lora_and_a_state(project):
    alone = saved(project.fit(LORA, STATE))
    project.start("zero3", LORA, STATE, f"{SPLIT}=2").wait()
    assert largest_difference(saved(project), alone) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "stop"), [("zero2", signal.SIGKILL), ("ddp", signal.SIGTERM)])
def test_a_stopped_run_resumes_to_the_same_bits(real_adam, strategy, stop):
    project, options = real_adam, [f"{SPLIT}=2", "--auto-resume-ckpt-dir=auto", "--trainer.max_steps=3"]
    project.save_to("whole", every_n_train_steps=1).start(strategy, *options).wait()
    project.save_to(
        "resumed", ("Signal", {"number": int(stop), "step": 2, "call": 2, "rank": 1}), every_n_train_steps=1
    )
    project.start(strategy, *options).wait(143 if stop == signal.SIGTERM else None)
    project.save_to("resumed", every_n_train_steps=1)
    assert "resuming after step 1" in project.start(strategy, *options).wait().output
    assert largest_difference(project.update("resumed"), project.update("whole")) == 0


@pytest.mark.slow
def test_a_run_resumes_with_its_own_batch_under_another_split(project):
    project.config["trainer"]["target_batch_size"] = 5
    project.save_to().start("ddp", f"{SPLIT}=2", "--trainer.max_steps=1").wait()
    project.config["trainer"]["devices"] = 1
    project.config["trainer"]["strategy"] = "auto"
    project.fit("--auto-resume-ckpt-dir=auto")
    expected = plain_update(project, project.steps, [200] * 3, clip=clipped(0.5))
    assert largest_difference(project.update("saved"), expected) < 1e-5
