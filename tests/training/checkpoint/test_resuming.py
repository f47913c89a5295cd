"""Which checkpoint a run goes on from: damage, mismatches, early stopping and large directories."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from infctx.cli import main
from infctx.weights.read import find_model, read_checkpoint
from tests.models import random_sample, worst_error
from tests.project import SAVER

AUTO = "--auto-resume-ckpt-dir=auto"


@pytest.fixture
def project(project):
    """Three epochs of four steps."""
    project.use_model("v7", n_layer=1)
    project.use_rows([random_sample(length) for length in range(12, 24)])
    project.config["trainer"] |= {"target_batch_size": 3, "max_epochs": 3, "microbatch_size": 3}
    project.config["model"] |= {"lr_init": 1e-2, "lr_final": 1e-3, "lr_period": 3, "adam_eps": 1e-8, "dropout": 0.1}
    return project


def flip_a_weight_bit(path):
    """In place, so that every hard link is damaged too, as on a failing disk."""
    content = bytearray(Path(path).read_bytes())
    content[content.index(torch.load(path)["state_dict"]["model.head.weight"].numpy().tobytes()) + 5] ^= 1
    Path(path).write_bytes(content)


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def damaged_names():
    return sorted(path.name for path in Path("saved").glob("damaged-*/*"))


def test_auto_resume_takes_the_newest_whole_checkpoint(project, capsys, refusal):
    expected = project.save_to("whole").fit("--trainer.max_steps=4").update("whole")
    project.save_to(every_n_train_steps=1, save_top_k=2, save_last=True).fit("--trainer.max_steps=3")
    flip_a_weight_bit("saved/last.ckpt")
    assert "last.ckpt': it is truncated or damaged" in refusal(project.fit, "--ckpt_path=saved/last.ckpt")
    project.fit(AUTO, "--trainer.max_steps=4")
    assert "the newest whole checkpoint is epoch=0-step=2.ckpt" in capsys.readouterr().err
    assert damaged_names() == ["epoch=0-step=3.ckpt", "last.ckpt"]
    assert project.saved_steps() == {"epoch=0-step=3.ckpt": 3, "epoch=0-step=4.ckpt": 4, "last.ckpt": 4}
    assert worst_error(project.update("saved"), expected) == 0

    Path("saved/epoch=0-step=3.ckpt").write_bytes(b"")
    flip_a_weight_bit("saved/last.ckpt")
    before = files_in("saved")
    assert "No checkpoint in" in refusal(project.fit, AUTO)
    assert files_in("saved") == before


class DamagesStep2(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2:
            flip_a_weight_bit("saved/epoch=0-step=2.ckpt")


def test_rotation_keeps_a_good_checkpoint_rather_than_a_damaged_one(project):
    project.save_to(every_n_train_steps=1, save_top_k=2)
    project.fit("--trainer.max_steps=3", f"--trainer.callbacks+={__name__}.DamagesStep2")
    assert project.saved_steps() == {"epoch=0-step=1.ckpt": 1, "epoch=0-step=3.ckpt": 3, "last.ckpt": 3}
    flip_a_weight_bit("saved/epoch=0-step=1.ckpt")
    project.fit(AUTO, "--trainer.max_steps=4")
    assert damaged_names() == ["epoch=0-step=1.ckpt", "epoch=0-step=2.ckpt"]


def test_resuming_loads_no_more_beside_many_checkpoints_than_beside_few(project, monkeypatch):
    project.save_to(every_n_train_steps=1, save_top_k=-1, filename="run").fit("--trainer.max_steps=2")
    loads, load = [], torch.load
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: loads.append(args) or load(*args, **kwargs))
    counts = []
    for step, copies in ((2, 0), (3, 60)):
        for index in range(copies):
            shutil.copy("saved/run.ckpt", f"saved/with-no-step-in-its-name-{index}.ckpt")
        loads.clear()
        assert project.fit(AUTO, f"--trainer.max_steps={step + 1}").logged("global_step") == [step]
        counts.append(sum("saved" in str(arguments[0]) for arguments in loads))
    assert 0 < counts[1] <= counts[0]


def test_the_ranking_survives_a_moved_directory_and_a_changed_interval(project):
    project.save_to(every_n_train_steps=1, save_top_k=3).fit("--trainer.max_steps=3")
    Path("saved").rename("a*b[1]::c")
    project.save_to("a*b[1]::c", every_n_train_steps=2, save_top_k=2).fit(AUTO, "--trainer.max_steps=4")
    assert project.saved_steps("a*b[1]::c") == {"epoch=0-step=3.ckpt": 3, "epoch=0-step=4.ckpt": 4, "last.ckpt": 4}


def test_the_ranking_of_format_1_goes_on(project):
    """Format 1 holds the state of Lightning's own callback."""
    settings = {"monitor": "step", "mode": "max", "save_top_k": 2, "every_n_train_steps": 1}
    project.save_to(**settings).fit("--trainer.max_steps=2")
    stock, checkpoint = ModelCheckpoint("/elsewhere", **settings), torch.load("saved/last.ckpt")
    stock.best_k_models = {f"/elsewhere/epoch=0-step={step}.ckpt": torch.tensor(step) for step in (1, 2)}
    checkpoint["callbacks"] = {stock.state_key: stock.state_dict()}
    torch.save(checkpoint, "saved/last.ckpt")
    project.fit(AUTO, "--trainer.max_steps=3")
    assert project.saved_steps() == {"epoch=0-step=2.ckpt": 2, "epoch=0-step=3.ckpt": 3, "last.ckpt": 3}


def advised_flags(message):
    return re.findall(r"--[\w.]+=\w+", message)


def test_another_model_or_other_samples_stop_a_resumed_run(project, refusal):
    project.save_to().fit("--trainer.max_steps=1")
    before, resume = files_in("saved"), [AUTO, "--trainer.max_steps=2"]
    Path("model.pth").rename("moved.pth")
    project.use_model("v7", n_layer=1, seed=1)
    other_model = refusal(project.fit, *resume)
    assert "model.load_model is another model" in other_model

    resume.append("--model.load_model=moved.pth")
    changes = ["--trainer.target_batch_size=2", "--data.dataloader_shuffle_training=false"]
    advice = [flag for change in changes for flag in advised_flags(refusal(project.fit, *resume, change))[:-1]]
    shutil.move("data", "moved")
    project.use_rows(project.train[:8])
    other_data = refusal(project.fit, *resume)
    assert "The data has changed" in other_data == refusal(main, ["check", *project.arguments(*resume)])
    assert files_in("saved") == before

    assert project.fit(*resume, "--data.data_path=moved", *changes, *advice).logged("global_step") == [1]
    allowed = advised_flags(other_model + other_data)
    assert "now has 1 steps" in refusal(
        project.fit, AUTO, *allowed, "--trainer.target_batch_size=8", "--trainer.max_epochs=1"
    )
    assert project.fit(AUTO, "--trainer.max_steps=3", *allowed).logged("global_step") == [2]


def test_another_optimizer_stops_a_resumed_run(project, refusal, capsys):
    project.config["trainer"]["max_steps"] = 2
    expected = project.save_to("whole", every_n_train_steps=1, save_top_k=-1).fit().update("whole")
    resume = "--ckpt_path=whole/epoch=0-step=1.ckpt"
    project.config["model"]["optimizer"] = "muon"
    message = refusal(project.save_to().fit, resume)
    assert "trained with AdamW, so Muon would start without its state" in message
    assert message == refusal(main, ["check", *project.arguments(resume)])
    old_optimizer, allowed = advised_flags(message)
    assert worst_error(project.fit(resume, old_optimizer).update("saved"), expected) == 0
    assert project.save_to("switched").fit(resume, allowed).logged("global_step") == [1]
    assert "would start without its state" in capsys.readouterr().err


def test_freezing_other_tensors_stops_a_resumed_run(project, refusal):
    project.save_to().fit("--model.freeze_layers=1", "--trainer.max_steps=1")
    more = ["--model.freeze_layers=1", "--model.freeze_patterns=[head]"]
    assert "with head.weight not frozen" in refusal(project.fit, AUTO, *more)
    message = refusal(project.fit, AUTO)
    assert "with blocks.0.att.a0 frozen" in message
    assert project.fit(AUTO, "--trainer.max_steps=2", *advised_flags(message)).logged("global_step") == [1]


def test_another_starting_state_stops_a_resumed_run(project, refusal):
    project.save_to().fit("--model.state_tuning=true", "--trainer.max_steps=1")
    main(["export", "saved", "state.pth", "--format=state"])
    assert "did not begin from this" in refusal(project.fit, AUTO, "--model.load_state=state.pth")


@pytest.mark.parametrize(
    "saving",
    [
        {},
        pytest.param({"every_n_train_steps": 2}, marks=pytest.mark.slow),
        pytest.param({"every_n_train_steps": 100, "monitor": "validation/loss"}, marks=pytest.mark.slow),
    ],
)
def test_a_run_that_stopped_early_stays_stopped_until_its_config_changes(project, capsys, saving):
    project.config["trainer"] |= {"max_epochs": 9, "target_batch_size": 6}
    project.config["model"] |= {"lr_init": 0.05, "lr_final": -1}

    def fit(patience, *overrides):
        arguments = {"monitor": "validation/loss", "patience": patience, "min_delta": 10}
        stopper = {"class_path": "EarlyStopping", "init_args": arguments}
        project.save_to(**saving).fit(AUTO, *overrides, f"--trainer.callbacks+={stopper}")
        return capsys.readouterr().out

    output = fit(2)
    assert "Stopped early at step 6 of 18, by EarlyStopping: validation/loss did not improve" in output
    losses = project.logged("validation/loss")
    best = re.search(r"infctx export '?([^'\n]+)", output)[1]
    assert read_checkpoint(Path(best))["global_step"] == 2 * (losses.index(min(losses)) + 1) < 6
    before = files_in("saved")
    output = fit(2, "--log_level=warning", "--model.ctx_len=8")
    assert "Nothing to train: the run stopped early at step 6" in output
    assert best in output
    assert "raise its patience above 2" in output
    assert files_in("saved") == before
    assert "Stopped early at step 10" in fit(4)
    assert "Stopped early at step 12" in fit(4, "--model.lr_init=0.01")


@pytest.mark.parametrize(
    "saving", [{}, pytest.param({"every_n_train_steps": 1, "save_last": True}, marks=pytest.mark.slow)]
)
def test_a_weights_only_run_that_stopped_early_means_its_best_step(project, saving):
    project.config["trainer"] |= {"max_epochs": 9, "target_batch_size": 6}
    project.config["model"] |= {"lr_init": 0.05, "lr_final": -1}
    arguments = {"monitor": "validation/loss", "patience": 2, "min_delta": 10}
    stopper = {"class_path": "EarlyStopping", "init_args": arguments}
    project.save_to(save_weights_only=True, **saving).fit(f"--trainer.callbacks+={stopper}")
    losses = project.logged("validation/loss")
    assert read_checkpoint(find_model("saved"))["global_step"] == 2 * (losses.index(min(losses)) + 1) < 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "flags"),
    [
        (4, []),
        (1, ["--trainer.val_check_interval=1"]),
        (3, ["--trainer.max_steps=3"]),
    ],
    ids=["end of an epoch", "within an epoch", "last step"],
)
def test_a_validation_that_was_cut_short_is_made_up_for(project, capsys, step, flags):
    project.config["trainer"] |= {"max_epochs": 9, "target_batch_size": 6}
    stopper = {
        "class_path": "EarlyStopping",
        "init_args": {"monitor": "validation/loss", "patience": 2, "min_delta": 9},
    }
    average = {"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.5}}
    flags = [AUTO, *flags, f"--trainer.callbacks+={stopper}", f"--trainer.callbacks+={average}"]
    expected = project.save_to("whole").fit(*flags).update("whole")
    steps, losses = project.saved_steps("whole"), project.logged("validation/loss")
    with pytest.raises(ZeroDivisionError):
        project.save_to("saved", ("Fail", {"step": step, "in_validation": True})).fit(*flags)
    before = project.logged("validation/loss")
    assert before + project.save_to().fit(*flags).logged("validation/loss") == losses
    assert worst_error(project.update("saved"), expected) == 0
    assert project.saved_steps() == steps
    capsys.readouterr()
    project.fit(*flags)
    assert "Nothing to train" in capsys.readouterr().out


def test_early_stopping_without_validation_is_refused_before_training(project, refusal):
    project.config["trainer"]["callbacks"] = {
        "class_path": "EarlyStopping",
        "init_args": {"monitor": "validation/loss"},
    }
    assert "Remove trainer.limit_val_batches" in refusal(project.fit, "--trainer.limit_val_batches=0")
    assert not list(Path().rglob("*.ckpt"))


def test_a_trial_run_leaves_nothing(project):
    project.save_to(save_last=True, every_n_train_steps=1)
    before = set(Path().rglob("*"))
    project.fit("--trainer.fast_dev_run=2", "--run_name=trial", AUTO)
    assert set(Path().rglob("*")) - before == {Path("config.yml"), Path(".data.infctx-lock")}


def test_a_remote_directory_is_refused_with_advice_that_works(project, refusal):
    for flag in ("--run_dir", "--trainer.callbacks.init_args.dirpath"):
        assert "Set it to a local or mounted directory" in refusal(project.fit, f"{flag}=memory://bucket/run")
    project.fit("--run_dir=mounted", "--trainer.max_steps=1")
    assert project.saved_steps("mounted/checkpoints")["last.ckpt"] == 1


def test_the_defaults_of_an_entry_lose_no_work(project):
    project.save_to("latest", monitor="step", save_top_k=2, every_n_train_steps=1).fit("--trainer.max_steps=3")
    assert sorted(project.saved_steps("latest").values()) == [2, 3, 3]
    project.save_to("tiers").fit("--trainer.max_steps=3", "--trainer.checkpoint_tiers=[[1, 3]]")
    assert sorted(project.saved_steps("tiers").values()) == [1, 2, 3, 3]


class OwnSaver(ModelCheckpoint):
    pass


def test_a_users_subclass_runs_beside_our_callback(project):
    project.save_to(every_n_train_steps=2, save_last=True)
    assert project.config["trainer"]["callbacks"]["class_path"] == SAVER
    project.config["trainer"]["callbacks"]["class_path"] = f"{__name__}.OwnSaver"
    project.fit("--trainer.max_steps=3")
    assert project.saved_steps() == {"epoch=0-step=2.ckpt": 2, "last.ckpt": 3}
