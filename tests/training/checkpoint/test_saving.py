import shutil
import signal
import threading
from unittest import mock

import fsspec
import pytest
import torch
from lightning.pytorch import Callback

from infctx.cli import main
from infctx.data.store.dataset import Split
from infctx.files import cache_directory
from infctx.training.checkpoint.directory import BEING_REPLACED, archive, claimed
from tests.models import random_sample, worst_error
from tests.project import SAVER, slow


@pytest.fixture
def project(project):
    project.use_model("v7", n_layer=1)
    project.use_rows([random_sample(length) for length in range(12, 24)])
    project.config["trainer"] |= {"target_batch_size": 3, "max_epochs": 3, "microbatch_size": 3}
    project.config["model"] |= {"lr_init": 1e-2, "lr_final": 1e-3, "lr_period": 3, "adam_eps": 1e-8, "dropout": 0.1}
    return project


@pytest.mark.parametrize("save_last", [True, False, "link"])
def test_the_end_of_a_run_is_saved(project, save_last):
    project.save_to(monitor="step", mode="max", save_top_k=2, every_n_train_steps=2, save_last=save_last)
    project.fit("--trainer.max_steps=5")
    assert project.saved_steps() == {"epoch=0-step=4.ckpt": 4, "epoch=1-step=5.ckpt": 5, "last.ckpt": 5}


@pytest.mark.parametrize("save_last", [None, "link"])
def test_last_is_the_end_even_where_an_earlier_step_was_better(project, save_last):
    project.save_to(monitor="train/tok", mode="min", every_n_train_steps=1, save_last=save_last)
    project.fit("--trainer.max_steps=3")
    assert project.saved_steps() == {"epoch=0-step=1.ckpt": 1, "last.ckpt": 3}


def test_a_run_that_the_clock_ends_is_saved(project):
    project.save_to(every_n_train_steps=100)
    project.fit("--trainer.max_time=00:00:00:01", "--trainer.max_epochs=-1")
    assert project.saved_steps()["last.ckpt"] == len(project.logged("train/loss"))


def test_saving_by_the_clock(project):
    project.save_to(train_time_interval="0:00:00.000001", save_top_k=-1)
    project.fit("--trainer.max_steps=3")
    assert sorted(project.saved_steps().values()) == [1, 2, 3, 3]


@pytest.mark.parametrize(
    "callbacks",
    [
        None,
        {"class_path": SAVER},
        [{"class_path": SAVER}, {"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}],
    ],
)
def test_an_override_reaches_the_checkpoint_callback(project, callbacks):
    project.config["trainer"]["callbacks"] = callbacks
    project.fit("--trainer.callbacks.init_args.dirpath=saved", "--trainer.max_steps", 1)
    assert project.saved_steps() == {"epoch=0-step=1.ckpt": 1, "last.ckpt": 1}


@pytest.mark.parametrize("ending", ["--trainer.max_epochs=3", slow("--trainer.max_steps=12")])
def test_a_resumed_run_is_the_unbroken_one(project, ending):
    """From saves in mid-epoch and on an epoch's last step, and from runs that ended at either."""
    project.config["trainer"] |= {"max_epochs": -1, "val_check_interval": 2}
    project.save_to("whole", every_n_train_steps=1, save_top_k=-1)
    expected = project.fit(ending).update("whole/last.ckpt")
    rates, losses = project.logged("trainer/learning_rate"), project.logged("train/loss")

    starts = [(step, f"whole/epoch={(step - 1) // 4}-step={step}.ckpt") for step in (4, 5, 6)]
    for step in (5, 8):
        project.save_to(f"stopped{step}")
        project.fit(f"--trainer.max_steps={step}")
        starts.append((step, f"stopped{step}/last.ckpt/"))
    for index, (step, checkpoint) in enumerate(starts):
        project.save_to(f"resumed{index}")
        project.fit(ending, f"--ckpt_path={checkpoint}", "--seed_everything=true")
        assert project.logged("trainer/learning_rate") == rates[step:]
        assert project.logged("train/loss") == losses[step:]
        assert sorted(set(project.logged("step"))) == list(range(step, 12))
        assert len(project.logged("validation/loss")) == 6 - step // 2
        assert worst_error(project.update(f"resumed{index}/last.ckpt"), expected) == 0


def test_auto_resume(project, capsys):
    project.save_to(every_n_train_steps=2, save_top_k=-1, save_last=True)
    project.fit("--auto-resume-ckpt-dir", "auto", "--trainer.max_steps=3")
    project.fit("--auto-resume-ckpt-dir=true", "--trainer.max_steps=4", "--model.lr_init=0.5", "--model.lr_final=-1")
    assert (project.logged("global_step"), project.logged("trainer/learning_rate")) == ([3], [0.5])
    assert project.saved_steps()["last.ckpt"] == 4
    project.fit("--auto-resume-ckpt-dir=saved", "--trainer.max_steps=4")
    assert "Nothing to train" in capsys.readouterr().out
    project.fit("--auto-resume-ckpt-dir=saved", "--auto-resume-ckpt-mode=2nd-last", "--trainer.max_steps=5")
    assert project.logged("global_step") == [3, 4]
    assert [name for name in project.saved_steps() if "last" in name] == ["last.ckpt"]


class Crash(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 7:
            raise ZeroDivisionError


def crash_after_step_7(project, *overrides):
    """As SIGKILL would end it, with no last save."""
    with pytest.raises(ZeroDivisionError), mock.patch("infctx.training.checkpoint.emergency.EmergencySave._rescue"):
        project.fit(*overrides, f"--trainer.callbacks+={__name__}.Crash")


def test_last_does_not_go_stale_in_a_resumed_run(project):
    project.save_to(every_n_train_steps=2)
    project.fit("--trainer.max_steps=2")
    crash_after_step_7(project, "--auto-resume-ckpt-dir=auto")
    assert project.saved_steps()["last.ckpt"] == 6


def test_steps_are_saved_before_the_monitored_loss_exists(project):
    project.save_to(every_n_train_steps=2, monitor="validation/loss")
    crash_after_step_7(project, "--trainer.target_batch_size=1")
    assert project.saved_steps() == {"last.ckpt": 6}


def test_going_back_sets_the_later_checkpoints_aside(project, capsys):
    project.save_to(every_n_train_steps=2, save_top_k=-1)
    project.fit("--trainer.max_steps=6")
    project.fit("--ckpt_path=saved/epoch=0-step=2.ckpt", "--trainer.max_steps=3")
    (aside,) = (project.folder / "saved").glob("set-aside-*")
    assert str(aside) in capsys.readouterr().err
    assert sorted(project.saved_steps(aside).values()) == [4, 6, 6]
    assert project.fit("--auto-resume-ckpt-dir=auto", "--trainer.max_steps=4").logged("global_step") == [3]


def test_an_export_names_its_step_and_spares_the_run_s_files(project, capsys, refusal):
    main(["export", str(project.fit("--trainer.max_steps=2").last_checkpoint), "out.pth"])
    assert "Exported step 2" in capsys.readouterr().err
    assert "the model that the run started from" in refusal(main, ["export", str(project.last_checkpoint), "model.pth"])
    assert "a file that is no model" in refusal(main, ["export", str(project.last_checkpoint), "config.yml"])


def test_a_rate_monitor_sees_the_rate_of_the_step(project):
    project.fit("--trainer.callbacks+=LearningRateMonitor", "--trainer.callbacks.logging_interval=step")
    assert project.logged("lr-AdamW/pg1") == pytest.approx(project.logged("trainer/learning_rate"))


def test_a_tilde_is_the_home_directory(project, monkeypatch):
    monkeypatch.setenv("INFCTX_CACHE_DIR", str(cache_directory()))
    monkeypatch.setenv("HOME", str(project.folder / "home"))
    project.fit("--trainer.default_root_dir=~/runs", "--trainer.max_steps=1")
    project.fit("--trainer.logger=CSVLogger", "--trainer.logger.save_dir=~/logs", "--trainer.max_steps=1")
    assert len(list(project.folder.glob("home/**/last.ckpt"))) == 2
    assert not (project.folder / "~").exists()


def test_what_cannot_be_resumed_says_why(project, refusal):
    project.save_to(save_weights_only=True)
    project.fit("--trainer.max_steps=1")
    assert "earlier run" in refusal(project.fit)
    assert "save_weights_only" in refusal(project.fit, "--ckpt_path=saved/last.ckpt")
    main(["export", "saved"])
    assert worst_error(project.model("saved/rwkv_model.pth").state_dict(), project.model("saved").state_dict()) < 0.01
    assert "give it as model.load_model" in refusal(project.fit, "--ckpt_path=saved/rwkv_model.pth")
    project.use_model("v7", n_embd=24)
    assert "of another model" in refusal(project.fit, "--ckpt_path=saved/last.ckpt")


def test_runs_that_save_nothing(project, capsys):
    for override in ("--trainer.enable_checkpointing=false", "--trainer.fast_dev_run=2", "--trainer.barebones=true"):
        project.fit(override, "--trainer.max_steps=2")
        assert "none will be saved" in capsys.readouterr().out
    assert not list(project.folder.rglob("*.ckpt"))


@pytest.mark.slow
def test_overwriting_waits_for_the_first_new_checkpoint(project, refusal, monkeypatch):
    project.save_to(every_n_train_steps=2, save_top_k=-1).fit("--trainer.max_steps=4")
    assert "--overwrite-checkpoints" in refusal(project.fit)
    assert "which this run starts from" in refusal(project.fit, "--overwrite-checkpoints", "--model.load_model=saved")
    project.fit("--overwrite-checkpoints", "--trainer.max_steps=1")
    assert sorted(path.name for path in project.folder.glob("saved/[!.]*")) == ["epoch=0-step=1.ckpt", "last.ckpt"]
    crash_after_step_7(project.save_to(every_n_train_steps=100), "--overwrite-checkpoints")
    assert project.saved_steps() == {"epoch=0-step=1.ckpt": 1, "last.ckpt": 1}
    archive(list(project.folder.glob("saved/*.ckpt")), BEING_REPLACED)  # As a kill would have left them.
    monkeypatch.setattr("infctx.training.checkpoint.directory._LOCK_SECONDS", 0)
    with claimed(project.folder / "saved"):  # As the run holds it while it lives.
        assert "Another run" in refusal(main, ["check", *project.arguments()])
    assert not project.saved_steps()
    assert "earlier run" in refusal(project.fit, "--auto-resume-ckpt-dir=auto")


def test_a_checkpoint_says_what_it_is_of_and_restores_the_generators(project):
    project.save_to("whole", ("Draw", {}), every_n_train_steps=2, save_top_k=-1).fit("--trainer.max_steps=4")
    record = torch.load("whole/last.ckpt", weights_only=True)["infctx"]
    assert (record["format_version"], record["model"]["arch"], record["model"]["n_embd"]) == (2, "v7", 16)
    assert (record["seed"], record["train_rows"]) == (3, 12)
    draws = project.logged("draw")
    project.save_to("resumed", ("Draw", {})).fit("--trainer.max_steps=4", "--ckpt_path=whole/epoch=0-step=2.ckpt")
    assert project.logged("draw") == draws[2:]


@pytest.mark.parametrize("workers", [1, 3])
def test_loader_workers_change_neither_the_run_nor_its_resuming(project, monkeypatch, workers):
    expected = project.save_to("whole").fit().update("whole")
    threads, read = set(), Split.__getitem__
    monkeypatch.setattr(Split, "__getitem__", lambda *args: threads.add(threading.current_thread().name) or read(*args))
    project.config["data"] |= {"dataloader_num_workers": workers, "dataloader_prefetch_factor": 2}
    project.save_to().fit("--trainer.max_steps=6")
    project.fit("--auto-resume-ckpt-dir=auto")
    assert worst_error(project.update("saved"), expected) == 0
    assert {name.partition("_")[0] for name in threads} == {"loader"}


def stop_in_step(project, step, *overrides):
    callback = {"class_path": "tests.callbacks.Signal", "init_args": {"number": int(signal.SIGTERM), "step": step}}
    with pytest.raises(SystemExit, match="143"):
        project.fit(*overrides, f"--trainer.callbacks+={callback}")


@pytest.mark.parametrize("folder", ["saved", "best"])
def test_a_second_saver_that_keeps_the_best_weights(project, folder):
    best = {"dirpath": folder, "monitor": "validation/loss", "save_weights_only": True, "save_last": True}
    savers = [best | {"filename": "best"}, {"dirpath": "saved", "every_n_train_steps": 5}]
    expected = project.fit().update()
    project.config["trainer"]["callbacks"] = [{"class_path": SAVER, "init_args": arguments} for arguments in savers]
    stop_in_step(project, 8)
    assert project.fit("--auto-resume-ckpt-dir=auto").logged("global_step")[0] == 7
    assert worst_error(project.update("saved"), expected) == 0
    assert "best.ckpt" in project.saved_steps(folder)


def test_a_stopped_run_can_resume_even_if_it_saves_only_weights(project):
    project.config["trainer"]["microbatch_size"] = 1  # So that the step has passes left to give up.
    stop_in_step(project.save_to(save_weights_only=True), 6)
    assert project.fit("--auto-resume-ckpt-dir=auto").logged("global_step")[0] == 5


def test_a_stop_is_not_ranked_by_an_earlier_validation(project):
    stop_in_step(project.save_to(monitor="validation/loss", save_top_k=2, filename="{step}-{validation/loss:.0f}"), 11)
    steps = project.saved_steps()
    assert (steps.pop("last.ckpt"), sorted(steps.values())) == (10, [4, 8])
    assert all(name.startswith(f"step={step}-validation_loss=") for name, step in steps.items())


def test_a_kill_before_the_end_became_last_is_mended(project, capsys):
    project.save_to(every_n_train_steps=2, save_top_k=-1, save_last=True).fit("--trainer.max_steps=4")
    (project.folder / "saved/last.ckpt").unlink()
    shutil.copy("saved/epoch=0-step=2.ckpt", "saved/last.ckpt")
    project.fit("--trainer.max_steps=4", "--auto-resume-ckpt-dir=auto")
    assert "Nothing to train" in capsys.readouterr().out
    assert project.saved_steps()["last.ckpt"] == 4


def test_resuming_keeps_no_more_checkpoints_than_asked(project):
    for steps in (2, 4, 6):
        project.save_to(every_n_train_steps=1).fit(f"--trainer.max_steps={steps}", "--auto-resume-ckpt-dir=auto")
    assert project.saved_steps() == {"epoch=1-step=6.ckpt": 6, "last.ckpt": 6}


def test_an_earlier_stage_in_a_subfolder_is_left_alone(project):
    before = project.save_to("saved/stage1").fit("--trainer.max_steps=1").saved_steps("saved/stage1")
    project.save_to().fit("--ckpt_path=saved/stage1/last.ckpt", "--trainer.max_steps=2")
    assert project.saved_steps("saved/stage1") == before


class Payload:
    def __reduce__(self):
        return open, ("was-run", "w")


@pytest.mark.parametrize("prefix", ["", "file://", "memory://", "simplecache::file://"])
@pytest.mark.parametrize("command", ["fit", "validate"])
def test_no_kind_of_ckpt_path_runs_a_files_code(project, refusal, prefix, command):
    torch.save({"state_dict": Payload()}, path := project.folder / "odd.ckpt")
    fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    message = refusal(getattr(project, command), f"--ckpt_path={prefix}{path}")
    assert ("Download it" in message) == bool(prefix)
    assert not (project.folder / "was-run").exists()
