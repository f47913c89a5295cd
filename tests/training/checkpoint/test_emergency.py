"""Whatever ends a run between updates saves its last whole step, from which it resumes as if it had never stopped."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch

from infctx.errors import UserError
from infctx.training.datamodule import RWKVDataModule
from tests.callbacks import AtPass
from tests.models import random_sample, worst_error


@pytest.fixture
def project(project):
    """Three epochs of four steps."""
    project.use_model("v7", n_layer=1)
    project.use_rows([random_sample(length) for length in range(12, 24)])
    project.config["trainer"] |= {"target_batch_size": 3, "max_epochs": 3}
    project.config["model"] |= {"lr_init": 1e-2, "lr_final": 1e-3, "lr_period": 3, "adam_eps": 1e-8, "dropout": 0.1}
    return project


class OutOfMemory(AtPass):
    def act(self, trainer, is_first):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


class Stuck(AtPass):
    """Is told to stop, and then does not return until the run has been saved."""

    def act(self, trainer, is_first):
        if is_first:
            os.kill(os.getpid(), signal.SIGTERM)
            deadline = time.monotonic() + 60
            while not Path("saved/last.ckpt").exists():
                assert time.monotonic() < deadline
                time.sleep(0.01)


@pytest.mark.slow
def test_every_kind_of_end_saves_and_the_run_goes_on_exactly(project, capsys, monkeypatch):
    expected = project.save_to("whole").fit().update("whole")
    monkeypatch.setattr("infctx.training.checkpoint.emergency._STUCK_SECONDS", 0.1)
    ends = [
        (1, 143, f"{__name__}.Stuck", {"step": 2}),
        (2, None, "FailIn", {"hook": "on_train_batch_end", "after_step": 2}),
        (3, None, "FailIn", {"hook": "on_after_backward", "after_step": 3}),
        (4, None, "Fail", {"step": 4, "in_validation": True}),
        (5, None, "FailIn", {"hook": "on_before_optimizer_step", "after_step": 5}),
        (6, 2, f"{__name__}.OutOfMemory", {"step": 7, "call": 2}),
        (7, 129, "Signal", {"number": int(signal.SIGHUP), "step": 8}),
        (9, None, "Fail", {"step": 10}),
    ]
    hangup = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        for step, status, name, arguments in ends:
            callback = {"class_path": name if "." in name else f"tests.callbacks.{name}", "init_args": arguments}
            with pytest.raises(SystemExit if status else ZeroDivisionError, match=str(status or "on purpose")):
                project.save_to(every_n_train_steps=100).fit(
                    "--auto-resume-ckpt-dir=auto", f"--trainer.callbacks+={callback}"
                )
            assert project.saved_steps()["last.ckpt"] == step
            assert f"saved up to step {step}" in "".join(capsys.readouterr())
    finally:
        signal.signal(signal.SIGHUP, hangup)
    project.fit("--auto-resume-ckpt-dir=auto")
    assert worst_error(project.update("saved"), expected) == 0


def test_a_bad_row_saves_the_steps_before_it_and_rotates_nothing_out(project, refusal, monkeypatch):
    steps = RWKVDataModule._rest_of_epoch

    def three_steps(self):
        yield from list(steps(self))[:3]
        raise UserError("Row 10 is bad.")

    monkeypatch.setattr(RWKVDataModule, "_rest_of_epoch", three_steps)
    assert refusal(project.save_to(every_n_train_steps=2).fit) == "Row 10 is bad.\n"
    assert project.saved_steps() == {"epoch=0-step=2.ckpt": 2, "last.ckpt": 3}


def test_an_error_within_an_update_saves_nothing(project, capsys):
    with pytest.raises(ZeroDivisionError):
        project.save_to("saved", ("FailInUpdate", {"step": 4}), every_n_train_steps=2, save_last=True).fit()
    assert "in the middle of an update" in capsys.readouterr().err
    assert project.saved_steps() == {"epoch=0-step=2.ckpt": 2, "last.ckpt": 2}


def test_a_run_that_diverges_is_saved_beside_its_last_good_checkpoint(project, refusal):
    spoil = ("Spoil", {"steps": [6, 7, 8]})
    assert "3 step(s) in a row" in refusal(project.save_to("saved", spoil, save_last=True, save_top_k=0).fit)
    assert project.saved_steps() == {"last.ckpt": 4, "stopped-at-step=8.ckpt": 8}


def test_a_hangup_that_is_ignored_does_not_end_the_run(project, monkeypatch):
    monkeypatch.setattr(OutOfMemory, "act", lambda *_, **__: os.kill(os.getpid(), signal.SIGHUP))
    callback = {"class_path": f"{__name__}.OutOfMemory", "init_args": {"step": 1}}
    hangup = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        project.save_to().fit("--trainer.max_steps=3", f"--trainer.callbacks+={callback}")
    finally:
        signal.signal(signal.SIGHUP, hangup)
    assert project.saved_steps()["last.ckpt"] == 3
