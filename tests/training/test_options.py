"""The effect of each option that shapes a run: schedules, lengths, saving, validation, optimizers and logging."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

from infctx.bptt import sweep
from infctx.training import passes
from tests.models import plain_loss, random_sample, worst_error
from tests.project import largest_difference, moved, plain_update


@pytest.fixture
def tiny_steps(project):
    """Two quick steps to an epoch."""
    project.use_model("v4", n_layer=1)
    project.use_rows([random_sample(3), random_sample(4)])
    project.config["trainer"] |= {"target_batch_size": 1, "max_epochs": 5, "limit_val_batches": 0}
    project.config["model"] |= {"lr_init": 1.0}
    return project


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"warmup_ratio": 0.2}, [0.2, 0.6, *[1] * 8]),
        (
            {"lr_type": "linear", "lr_final": 0, "lr_period": 0.4, "lr_period_type": "run"},
            [1, 0.75, 0.5, 0.25, *[0] * 6],
        ),
        ({"lr_type": "constant", "lr_final": 0.1, "warmup_steps": 1}, [0.2, *[1] * 9]),
        (
            {"lr_type": "exponential", "lr_gamma": 0.5, "lr_final": 0.1},
            [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125, 0.1, 0.1],
        ),
    ],
)
def test_schedules(tiny_steps, options, rates, capsys):
    tiny_steps.config["model"] |= options
    assert tiny_steps.fit().logged("trainer/learning_rate") == pytest.approx(rates)
    assert ("lr_final has no effect" in capsys.readouterr().err) == (options.get("lr_type") == "constant")


def test_length_warm_up(project, capsys):
    project.config["trainer"] |= {"max_epochs": 4, "precision": 64}
    project.fit("--model.seq_len_warmup_ratio=0.5", "--model.seq_len_warmup_min=30")
    assert "cut to 30 tokens at first, rising to 70 over 2 steps" in capsys.readouterr().out
    steps = [
        [replace(sample, tokens=sample.tokens[:limit], mask=sample.mask[:limit]) for sample in project.train]
        for limit in (30, 50, 70, 70)
    ]
    assert worst_error(project.update(), plain_update(project, steps, [50] * 4)) < 1e-10
    assert project.logged("train/cut_tokens") == [51, 71, 71, 71]


@pytest.mark.parametrize(
    ("override", "steps"),
    [
        ("--trainer.checkpoint_tiers=[[1, 2], [2, 5], [3, 7]]", [1, 2, 4, 6, 9, 10]),
        ("--trainer.checkpoint_ratio=0.25", [3, 5, 8, 10]),
    ],
)
def test_saving_in_tiers_or_by_share(tiny_steps, override, steps):
    tiny_steps.fit(override)
    assert sorted(tiny_steps.saved_steps(tiny_steps.last_checkpoint.parent).values()) == [*steps, 10]
    tiny_steps.save_to(save_top_k=3, every_n_epochs=0).fit(override)
    assert sorted(tiny_steps.saved_steps().values()) == [*steps[-3:], 10]


def test_validation_every_few_steps_with_batches_of_its_own(project, monkeypatch):
    project.use_rows(project.train, [random_sample(16, seed) for seed in range(5)])
    project.config["trainer"] |= {"target_batch_size": 1, "max_epochs": 2, "check_val_every_n_epoch": None}
    lanes, total_loss = [], passes.total_loss
    monkeypatch.setattr(
        passes,
        "total_loss",
        lambda run, parts, sums: lanes.append([len(x.tokens) for x in parts]) or total_loss(run, parts, sums),
    )
    sizes = ["--trainer.val_batch_size=3", "--trainer.val_microbatch_size=2", "--trainer.limit_val_batches=1"]
    project.fit("--trainer.val_check_interval=3", "--model.lr_init=0", *sizes)
    assert lanes == [[2, 1]] * 3  # After the steps 3 and 6, and after the last.
    assert project.logged("validation/loss") == [pytest.approx(plain_loss(project.model(), project.test[:3])[1])] * 3


class Counting(torch.optim.SGD):
    """Keeps a running value in its groups, as Prodigy does."""

    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
        return super().step(closure)


@pytest.mark.slow
def test_another_optimizer(project, refusal):
    project.config["trainer"] |= {"max_epochs": 3, "precision": 64}
    project.config["model"] |= {"lr_init": 0.1, "layerwise_lr": False}
    project.config["model"]["optimizer"] = {"class_path": f"{__name__}.Counting", "init_args": {"momentum": 0.9}}
    model = project.model()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for count in (1, 2, 3):
        optimizer.param_groups[0]["lr"] = 0.1 / count
        plain_loss(model, project.train)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    resume = f"--ckpt_path={project.fit('--trainer.max_epochs=2').last_checkpoint}"
    assert worst_error(project.fit(resume).update(), moved(model, project.model())) < 1e-10
    del project.config["model"]["optimizer"]
    assert "set model.optimizer back to Counting" in refusal(project.fit, resume)


def test_adams_keys_reach_another_optimizer_unless_it_has_its_own(project):
    expected = project.fit().update()
    project.config["model"]["optimizer"] = {"class_path": "torch.optim.Adam"}
    assert largest_difference(project.fit().update(), expected) < 1e-6
    project.config["model"]["optimizer"]["init_args"] = {"eps": 1000}
    assert worst_error(project.fit().update(), plain_update(project, [project.train], [50], eps=1000)) < 0.01


def test_flags_reach_into_the_optimizer(project):
    project.config["model"]["optimizer"] = {"class_path": "torch.optim.SGD", "init_args": {"nesterov": False}}

    def settings(*flags):
        return torch.load(project.fit(*flags).last_checkpoint)["optimizer_states"][0]["param_groups"][0]

    assert settings("--model.optimizer.init_args.momentum=0.5")["momentum"] == 0.5
    assert settings("--model.optimizer.class_path=torch.optim.RMSprop", "--model.optimizer.alpha=0.7")["alpha"] == 0.7
    plugin = {"class_path": "MixedPrecision", "init_args": {"precision": "16-mixed", "device": "cpu"}}
    project.config["trainer"]["plugins"] = plugin
    project.config["trainer"]["gradient_clip_val"] = 0.1
    unfused = project.fit().update()
    assert worst_error(project.fit("--model.optimizer.fused=true").update(), unfused) < 1e-4


@pytest.mark.parametrize(
    "when", [["--trainer.checkpoint_ratio=0.5"], ["--trainer.callbacks.init_args.every_n_train_steps=2"]]
)
def test_a_step_is_ranked_by_its_own_validation(project, when):
    project.config["trainer"] |= {"target_batch_size": 1, "val_check_interval": 2}
    project.save_to(monitor="validation/loss", save_top_k=5, filename="{step}-{validation/loss:.5f}").fit(*when)
    names = [
        f"step={step}-validation_loss={loss:.5f}.ckpt"
        for step, loss in zip((2, 4), project.logged("validation/loss"), strict=True)
    ]
    assert sorted(project.saved_steps()) == ["last.ckpt", *names]


def test_tensorboard(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = project.fit("--trainer.max_epochs=2").logged("train/loss")
    project.fit("--trainer.max_epochs=2", "--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=board")
    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(expected)
    assert Path("board/lightning_logs/version_0/checkpoints/last.ckpt").exists()


def test_pinned_memory_can_be_turned_off(project, monkeypatch):
    asked, stack = set(), sweep.StateStack
    monkeypatch.setattr(sweep, "StateStack", lambda size, pinned, _: asked.add(pinned) or stack(size, pinned))
    project.fit("--data.dataloader_pin_memory=false")
    assert asked == {False}


def test_boundary_states_on_disk_give_the_same_update(project, monkeypatch):
    written, write = [], sweep.StateStack._write
    monkeypatch.setattr(sweep.StateStack, "_write", lambda *args: written.append(1) or write(*args))
    expected = project.fit("--trainer.microbatch_size=2").update()
    assert not written
    assert (
        worst_error(project.fit("--trainer.microbatch_size=2", "--model.boundary_memory_gb=6e-6").update(), expected)
        == 0
    )
    assert len(written) == 2  # Of four boundaries, at 2,560 bytes each.
    assert 0.1 < project.logged("perf/peak_memory_gb")[0] < 100


@pytest.mark.slow
def test_compiling_is_exact_and_happens_once_for_all_lengths(project, monkeypatch, capsys):
    monkeypatch.setenv("RWKV_TORCH_COMPILE", "1")
    project.use_model("v5.2", n_layer=1)
    project.use_rows([random_sample(length) for length in (27, 24, 30, 21, 25, 28)])
    project.config["trainer"] |= {"target_batch_size": 1, "limit_val_batches": 0}
    project.config["model"] |= {"dropout": 0.1}
    project.config["data"]["dataloader_shuffle_training"] = False
    expected = project.fit("--model.torch_compile=false").update()
    torch._dynamo.reset()
    counters.clear()
    project.fit("--trainer.max_steps=1")
    graphs = counters["stats"]["unique_graphs"]
    assert largest_difference(project.fit().update(), expected) < 1e-5
    assert counters["stats"]["unique_graphs"] == graphs > 0
    assert capsys.readouterr().out.count(", compiled") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model.warmup_ratio=0.1 --trainer.max_epochs=-1", "this run has no end"),
        ("--trainer.checkpoint_ratio=0.1 --trainer.max_epochs=-1", "this run has no end"),
        ("--model.warmup_ratio=0.1 --model.warmup_steps=5", "Set one of them"),
        ("--model.warmup_ratio=10", "between 0 and 1"),
        ("--model.seq_len_warmup_min=8", "seq_len_warmup_ratio"),
        ("--trainer.checkpoint_tiers=[[10,100],[2,10]]", "rising ends"),
        ("--trainer.target_batch_size=5 --trainer.devices=2 --trainer.strict_batch_size=true", "such as 4"),
        ('--model.optimizer={"class_path":"torch.optim.RMSProp"}', "Did you mean 'torch.optim.RMSprop'"),
        ('--model.optimizer={"class_path":"SGD","init_args":{"lr":1}}', "Set model.lr_init"),
        ('--model.optimizer={"class_path":"SGD","init_args":{"momentun":1}}', "momentun"),
        ("--model.optimizer=muonn", "Did you mean 'muon'"),
        ('--model.optimizer={"class_path":"pathlib.Path"}', "not a torch optimizer"),
    ],
)
def test_mistakes(project, refusal, options, message):
    assert message in refusal(project.fit, *options.split())
