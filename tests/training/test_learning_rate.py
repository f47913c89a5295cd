"""The learning rate and the optimizer's defaults, through `fit`."""

import pytest
import torch

from infctx.cli import main
from tests.models import worst_error
from tests.project import clipped, plain_update


def test_rwkv7_gets_the_settings_of_rwkv_lm(project, capsys):
    del project.config["trainer"]["gradient_clip_val"]
    project.config["trainer"]["precision"] = 64
    project.fit()
    assert project.logged("train/grad_norm")[0] > 1.5
    assert worst_error(project.update(), plain_update(project, [project.train], [50], clip=clipped(1))) < 1e-10

    del project.config["model"]["adam_eps"]
    for arch, eps, clipping in (("v7", 1e-18, "clipped to norm 1"), ("v6", 1e-8, "not clipped")):
        project.use_model(arch)
        project.fit("--model.lr_init=1e-4")
        assert f"AdamW with adam_eps {eps}, gradient {clipping}" in capsys.readouterr().out
        groups = torch.load(project.last_checkpoint)["optimizer_states"][0]["param_groups"]
        assert {group["eps"] for group in groups} == {eps}


@pytest.mark.slow
def test_deepspeed_clips_rwkv7_by_default(project):
    del project.config["trainer"]["gradient_clip_val"]
    project.start("zero2").wait()
    assert worst_error(project.update(), plain_update(project, [project.train], [50], clip=clipped(1))) < 1e-4


@pytest.mark.slow
def test_a_lengthened_run_goes_on_from_its_rate(project, capsys):
    project.config["trainer"] |= {"max_epochs": 4, "limit_val_batches": 0}
    project.config["model"] |= {"lr_init": 10.0, "lr_final": 2.0, "lr_type": "linear"}
    project.save_to(filename="{step}", save_top_k=-1).fit()
    longer = ["--ckpt_path=saved/step=2.ckpt", "--trainer.max_epochs=6", "--model.warmup_steps=3"]
    capsys.readouterr()
    main(["check", *project.arguments(*longer)])
    project.fit(*longer)
    assert capsys.readouterr().out.count("6 now, linear decay to 2 at step 6") == 2
    assert project.logged("trainer/learning_rate") == pytest.approx([6, 5, 4, 3])
    project.fit("--ckpt_path=saved/step=4.ckpt", *longer[1:])
    assert project.logged("trainer/learning_rate") == pytest.approx([4, 3])


def test_a_rising_rate_stops_the_run_and_both_remedies_work(project, refusal):
    project.config["trainer"] |= {"max_epochs": 2, "limit_val_batches": 0}
    project.config["model"] |= {"lr_final": 60.0, "lr_type": "linear"}
    lower, allow = [word.rstrip(".") for word in refusal(project.fit).split() if word.startswith("--")]
    assert project.fit(lower).logged("trainer/learning_rate") == [50, 27.5]
    assert project.fit(allow).logged("trainer/learning_rate") == [50, 55]


def test_a_negative_rate_is_called_that(project, refusal):
    assert "model.lr_init is -0.001, below 0" in refusal(project.fit, "--model.lr_init=-1e-3")


def test_a_huge_microbatch_size_costs_nothing(project):
    project.fit("--trainer.microbatch_size=1000000000", "--trainer.target_batch_size=-1", "--trainer.precision=64")
    assert worst_error(project.update(), plain_update(project, [project.train], [50])) < 1e-10
