"""Training and validating from Python."""

import os
import signal
import sys

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from infctx.bptt.objective import Objective
from infctx.config.load import load_config
from infctx.errors import RunStopped, UserError
from infctx.training.launch import train, validate
from tests.callbacks import Signal
from tests.models import worst_error


class Losses(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, *_):
        self.seen.append(float(trainer.callback_metrics["train/loss"]))


def test_a_run_from_python_is_the_commands_and_reports_its_results(project):
    project.config["trainer"]["max_epochs"] = 2
    expected, losses = project.fit().update(), Losses()
    best = ModelCheckpoint("saved", monitor="validation/loss")
    result = train(load_config(project.config), [losses, best])
    assert worst_error(project.update(result.last_checkpoint), expected) == 0
    assert (result.steps, result.is_main_rank) == (2, True)
    assert losses.seen == project.logged("train/loss")
    assert result.train_loss == losses.seen[-1]
    assert result.best_checkpoint.parent == project.folder / "saved"
    assert {"metrics.csv", "resolved-config.yaml"} <= set(os.listdir(result.log_dir))
    measured = validate(load_config(project.config, {"ckpt_path": result.last_checkpoint}))
    assert measured.loss == result.validation_loss == pytest.approx(measured.metrics["validation/loss"])


def test_an_objective_is_used(project):
    class Negated(Objective):
        def example_weights(self, examples, score):
            assert (score() > 0).all()
            return [-1] * len(examples)

    config = load_config(project.config, {"trainer.precision": 64})
    down, up = (
        project.update(train(config, objective=kind(l2wrap=0)).last_checkpoint) for kind in (Objective, Negated)
    )
    assert worst_error({name: -change for name, change in up.items()}, down) < 1e-10
    with pytest.raises(UserError, match="the objective decides"):
        train(load_config(config, {"model.token_loss_threshold": 0.1}), objective=Negated())


def test_a_stopped_run_raises_and_leaves_the_process_as_it_was(project):
    config = load_config(project.config, {"trainer.max_epochs": 3, "run_name": "a", "auto_resume_ckpt_dir": "auto"})
    before = signal.getsignal(signal.SIGINT), os.environ.get("PL_GLOBAL_SEED")
    with pytest.raises(RunStopped, match="SIGINT"):
        train(config, [Signal(signal.SIGINT, step=2)])
    assert (signal.getsignal(signal.SIGINT), os.environ.get("PL_GLOBAL_SEED")) == before
    assert train(config).steps == 3


def test_several_devices_are_refused_in_a_notebook(project, monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    with pytest.raises(UserError, match=r"notebook.*trainer\.devices to 1"):
        train(load_config(project.config, {"trainer.devices": 2}))
