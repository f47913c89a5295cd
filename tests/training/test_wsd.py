"""A run with `lr_type: wsd` keeps the checkpoint where its decay begins, and is extended from there."""

import re
import shlex

import pytest

from tests.models import random_sample
from tests.project import largest_difference, slow


@pytest.fixture
def project(project):
    project.use_rows([random_sample(length) for length in (20, 6, 9, 17, 5, 8)])
    project.config["trainer"] |= {"max_epochs": -1, "target_batch_size": 2}
    project.config["model"] |= {"lr_init": 1e-2, "lr_final": 1.3e-3, "adam_eps": 1e-3, "warmup_steps": 2}
    project.config["model"] |= {"lr_type": "wsd", "lr_decay_ratio": 0.3}
    return project


@pytest.mark.parametrize("strategy", [None, slow("fsdp")])
def test_an_extended_run_ends_with_the_bits_of_one_planned_so(project, refusal, strategy):
    def fit(*flags):
        project.start(strategy, *flags).wait() if strategy else project.fit(*flags)

    project.save_to("planned")
    fit("--trainer.max_steps=10")
    project.save_to("extended", every_n_train_steps=1)
    fit("--trainer.max_steps=6")
    assert project.saved_steps("extended") == {"decay-start-step=4.ckpt": 4, "epoch=1-step=6.ckpt": 6, "last.ckpt": 6}
    longer = ["--trainer.max_steps=10", "--auto-resume-ckpt-dir=auto"]
    message = project.start(strategy, *longer).wait(2).output if strategy else refusal(project.fit, *longer)
    remedy = re.search("--auto-resume.*", message)[0]
    fit(*longer, *shlex.split(remedy))
    assert largest_difference(project.update("extended"), project.update("planned")) == 0
    assert project.saved_steps("extended")["decay-start-step=7.ckpt"] == 7


def test_a_run_that_is_cut_short_keeps_the_step_that_it_resumed_from(project):
    project.save_to("long", every_n_train_steps=4, save_top_k=-1).fit(
        "--trainer.max_steps=6", "--model.lr_decay_ratio=0.1"
    )
    project.save_to("short").fit(
        "--trainer.max_steps=6", "--model.lr_decay_ratio=0.5", "--ckpt_path=long/epoch=1-step=4.ckpt"
    )
    assert project.saved_steps("short")["decay-start-step=4.ckpt"] == 4
    assert project.logged("trainer/learning_rate") == pytest.approx([1e-2, 5.65e-3])
